//! A patch that plants a bug, and what its head says must catch it.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::repository::Repository;

pub struct Bug {
    pub number: u32,
    pub patch: PathBuf,
    pub title: String,
    pub cell: String,
    /// `SUITE::TEST`.
    pub test: String,
    /// A cell in which that whole suite passes, bug and all.
    pub missed_in: Option<String>,
}

impl Bug {
    pub fn all(repository: &Repository) -> Result<Vec<Self>> {
        let mut patches = repository.shell.read_dir("tests/regressions")?;
        patches.retain(|path| path.extension().is_some_and(|end| end == "patch"));
        let read = |patch: &PathBuf| Self::read(patch.clone()).context(patch.display().to_string());
        patches.iter().map(read).collect()
    }

    fn read(patch: PathBuf) -> Result<Self> {
        let text = std::fs::read_to_string(&patch)?;
        let field = |name: &str| {
            let mut head = text.lines().take_while(|line| !line.starts_with("--- "));
            let value = head.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
            (value.map(|value| value.trim().to_owned()))
                .with_context(|| format!("its head lacks a line `{name}: ...`"))
        };
        let name = patch.file_name().unwrap_or_default().to_string_lossy();
        let number = name.split('-').next().unwrap_or_default().parse();
        Ok(Self {
            number: number.context("its name must start with a number and a dash")?,
            title: field("Bug")?,
            cell: field("Cell")?,
            test: field("Test")?,
            missed_in: field("Missed-in").ok(),
            patch,
        })
    }

    pub fn suite(&self) -> &str {
        self.test.split("::").next().unwrap_or_default()
    }

    /// Its line of the table in the docs.
    pub fn row(&self) -> String {
        let Self {
            number,
            title,
            cell,
            test,
            ..
        } = self;
        let missed_in = self.missed_in.as_ref();
        let missed_in = missed_in
            .map(|cell| format!("`{cell}` "))
            .unwrap_or_default();
        format!("| {number} | {title} | `{cell}` | `{test}` | {missed_in}|")
    }
}
