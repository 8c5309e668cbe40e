//! Finds and reads a project's files. The rest of `config` does no I/O.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::yaml::Document;
use super::{Config, built_in_kernels, parse_catalogue};
use crate::error::usage;

const FILE_NAME: &str = "matrix.yaml";
const LOCK_NAME: &str = "kernels.lock";

#[derive(Clone)]
pub struct Project {
    pub config: Config,
    /// Where matrix.yaml is; without one, the current folder.
    pub folder: PathBuf,
    /// Beside the catalogue file if there is one, else beside matrix.yaml.
    pub lock: Option<PathBuf>,
}

impl Project {
    /// Reads `file`, or else the nearest matrix.yaml in the current folder or above.
    pub fn open(file: Option<&Path>) -> Result<Self> {
        let project = Self::open_or_built_in(file)?;
        match project.lock {
            Some(_) => Ok(project),
            None => Err(usage!(
                "there is no {FILE_NAME} here or above; `kmatrix init` writes one"
            )),
        }
    }

    pub fn open_or_built_in(file: Option<&Path>) -> Result<Self> {
        let here = std::env::current_dir()?;
        let nearest = || {
            here.ancestors()
                .map(|folder| folder.join(FILE_NAME))
                .find(|path| path.exists())
        };
        match file.map(Path::to_owned).or_else(nearest) {
            Some(file) => Self::read(file.strip_prefix(&here).unwrap_or(&file)),
            None => Ok(Self {
                config: Config::without_file(built_in_kernels()?),
                folder: here,
                lock: None,
            }),
        }
    }

    fn read(file: &Path) -> Result<Self> {
        let document = Document::read(file)?;
        let folder = folder_of(file)?;
        let mut lock = folder.join(LOCK_NAME);
        let config = Config::parse(document, &folder, |catalogue| {
            let path = file.with_file_name(catalogue);
            let document = Document::read(&path)?;
            let folder = folder_of(&path)?;
            lock = folder.join(LOCK_NAME);
            parse_catalogue(document, &folder)
        })?;
        Ok(Self {
            config,
            folder,
            lock: Some(lock),
        })
    }
}

fn folder_of(file: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(file)?
        .with_file_name("")
        .canonicalize()?)
}
