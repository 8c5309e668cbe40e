//! Collects the coverage profiles that tests leave among their artifacts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kmatrix_model::results::Subject;

use super::Runner;
use super::suite::SuiteRun;
use crate::framework::{Failure, PROFILE_PREFIX, Program};

/// They go when this is dropped.
#[derive(Default)]
pub struct Profiles {
    folder: Option<tempfile::TempDir>,
    files: Vec<PathBuf>,
}

impl Profiles {
    /// Moves them out of `artifacts`, which is in the folder `out`.
    pub fn take_from(&mut self, out: &Path, artifacts: &Path) -> Result<()> {
        for file in fs::read_dir(artifacts).into_iter().flatten() {
            let file = file?;
            if file
                .file_name()
                .to_string_lossy()
                .starts_with(PROFILE_PREFIX)
            {
                let folder = self
                    .folder
                    .take()
                    .map_or_else(|| tempfile::tempdir_in(out), Ok)?;
                let path = self
                    .folder
                    .insert(folder)
                    .path()
                    .join(self.files.len().to_string());
                fs::rename(file.path(), &path)?;
                self.files.push(std::path::absolute(path)?);
            }
        }
        // It stays if the test has artifacts of its own.
        let _ = fs::remove_dir(artifacts);
        Ok(())
    }
}

impl SuiteRun<'_, '_> {
    pub(super) fn record_coverage(&mut self, program: &Program) {
        let (profiles, Runner { host, spec, .. }) =
            (std::mem::take(&mut self.profiles), self.run.runner);
        if profiles.files.is_empty() {
            return;
        }
        match program
            .driver
            .coverage(*host, program, &profiles.files, &spec.project.folder)
        {
            Ok(lines) => self
                .run
                .record
                .update(|all| all.cells[self.run.index].coverage.add(&lines)),
            Err(error) => {
                let name = format!("{}(coverage)", program.name_prefix);
                self.run.report(
                    Failure::from(error).result(self.name, &name, Subject::Suite),
                    self.name,
                );
            }
        }
    }
}
