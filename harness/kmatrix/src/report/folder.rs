//! Result folders: the one that is written, and those whose logs are read.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::FILES;
use crate::capture::Capture;
use crate::error::usage;
use crate::results::{self, LOGS};

/// The least that marks a results.json as a run's, of any version.
#[derive(serde::Deserialize)]
struct Ours {
    #[serde(rename = "kmatrix")]
    _version: String,
}

/// Makes the folder, and keeps other runs out of it while the returned file is open.
pub fn lock(folder: &Path) -> Result<File> {
    let in_use = fs::create_dir_all(folder)
        .and_then(|()| File::open(folder))
        .with_context(|| format!("making {}", folder.display()))?;
    match in_use.try_lock() {
        Ok(()) => Ok(in_use),
        Err(_) => Err(usage!(
            "another run is writing to {}; choose a different --out",
            folder.display()
        )),
    }
}

/// Removes an earlier run's logs and renderings. Its results.json stays until it is replaced.
pub fn clear(folder: &Path) -> Result<()> {
    let logs = folder.join(LOGS);
    let is_ours = || {
        fs::read(folder.join(results::FILE))
            .is_ok_and(|json| serde_json::from_slice::<Ours>(&json).is_ok())
    };
    if (logs.exists() || FILES.iter().any(|name| folder.join(name).exists())) && !is_ours() {
        return Err(usage!(
            "{} has files that kmatrix did not write and would replace; choose a different --out",
            folder.display()
        ));
    }
    if logs.exists() {
        fs::remove_dir_all(&logs).with_context(|| format!("removing {}", logs.display()))?;
    }
    for name in FILES.into_iter().filter(|name| *name != results::FILE) {
        // One that cannot be removed cannot be replaced either, which is then reported.
        let _ = fs::remove_file(folder.join(name));
    }
    Ok(())
}

/// The folders behind some results. They may be anyone's, so no link in them is followed out.
#[derive(Default)]
pub struct Logs(Vec<PathBuf>);

impl Logs {
    pub fn new<'a>(folders: impl IntoIterator<Item = &'a Path>) -> Self {
        Self(
            folders
                .into_iter()
                .filter_map(|folder| folder.canonicalize().ok())
                .collect(),
        )
    }

    /// The head and tail of a log, if it is there.
    pub fn read(&self, log: &str, limit: usize) -> Option<String> {
        let mut capture = Capture::new(limit);
        let mut buffer = [0; 8192];
        for folder in &self.0 {
            let path = folder.join(log).canonicalize().ok();
            let path = path.filter(|path| path.starts_with(folder) && path.is_file());
            if let Some(mut file) = path.and_then(|path| File::open(path).ok()) {
                while let Ok(length @ 1..) = file.read(&mut buffer) {
                    capture.push(&buffer[..length]);
                }
            }
        }
        (!capture.is_empty()).then(|| capture.text())
    }

    /// Where two folders have suites of one cell, its console and kernel logs are joined.
    pub fn copy_to(&self, out: &Path) -> Result<()> {
        for folder in self.0.iter().filter(|folder| folder.join(LOGS).exists()) {
            for entry in walkdir::WalkDir::new(folder.join(LOGS)).follow_root_links(false) {
                let entry = entry?;
                let copy = out.join(entry.path().strip_prefix(folder)?);
                let write = || {
                    fs::create_dir_all(copy.with_file_name(""))?;
                    let mut to = File::options().create(true).append(true).open(&copy)?;
                    io::copy(&mut File::open(entry.path())?, &mut to)
                };
                if entry.file_type().is_file() {
                    write().with_context(|| format!("writing {}", copy.display()))?;
                }
            }
        }
        Ok(())
    }
}
