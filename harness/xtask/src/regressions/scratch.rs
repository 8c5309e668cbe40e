//! A copy of the checkout, uncommitted work included, in which bugs are planted.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::cmd;

use super::bug::Bug;
use crate::repository::{Repository, list, text};

pub struct Scratch<'a> {
    repository: &'a Repository,
    folder: PathBuf,
    tree: PathBuf,
    /// Read once, so that editing the checkout during a run changes nothing in it.
    files: Vec<(PathBuf, Vec<u8>)>,
    _turn: File,
}

#[derive(Debug)]
pub struct Test {
    /// `SUITE::TEST`.
    pub name: String,
    pub outcome: String,
    pub message: String,
}

impl<'a> Scratch<'a> {
    pub fn open(repository: &'a Repository) -> Result<Self> {
        let shell = &repository.shell;
        let folder = shell.create_dir(repository.target.join("regressions"))?;
        let turn = File::open(&folder)?;
        turn.try_lock().context("another run is planting bugs")?;
        // Dependencies come compiled from the checkout's build folder. Cargo would take the two
        // workspaces' own crates for the same ones there, but a wrapper gives these other hashes.
        let build = serde_json::to_string(&repository.target)?;
        shell.write_file(
            folder.join(".cargo/config.toml"),
            format!("[build]\nbuild-dir = {build}\ntarget-dir = 'target'\nrustc-workspace-wrapper = 'env'\n"),
        )?;

        let names = cmd!(
            repository,
            "git ls-files -z --cached --others --exclude-standard"
        )
        .read()?;
        let mut files = Vec::new();
        for name in names.split_terminator('\0').map(Path::new) {
            let path = repository.root.join(name);
            if path.is_file() {
                files.push((name.to_owned(), shell.read_binary_file(path)?));
            }
        }
        let scratch = Self {
            repository,
            tree: shell.create_dir(folder.join("tree"))?,
            folder,
            files,
            _turn: turn,
        };
        scratch.restore()?;
        Ok(scratch)
    }

    /// Writes only the files that differ, so that builds stay incremental.
    pub fn restore(&self) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for (name, content) in &self.files {
            let path = self.tree.join(name);
            wanted.extend(path.ancestors().map(Path::to_owned));
            if !fs::read(&path).is_ok_and(|old| old == *content) {
                self.repository.shell.write_file(&path, content)?;
                if let Ok(original) = self.repository.root.join(name).metadata() {
                    fs::set_permissions(path, original.permissions())?;
                }
            }
        }
        self.remove_others(&self.tree, &wanted)
    }

    fn remove_others(&self, folder: &Path, wanted: &BTreeSet<PathBuf>) -> Result<()> {
        for path in self.repository.shell.read_dir(folder)? {
            if !wanted.contains(&path) {
                self.repository.shell.remove_path(path)?;
            } else if path.is_dir() {
                self.remove_others(&path, wanted)?;
            }
        }
        Ok(())
    }

    pub fn apply(&self, bug: &Bug, flags: &[&str]) -> Result<()> {
        let _inside = self.repository.shell.push_dir(&self.tree);
        // Were git to find the repository above, it would pass over every file in silence.
        let git = self.repository.command("git").env("GIT_DIR", "/dev/null");
        Ok(git.arg("apply").args(flags).arg(&bug.patch).quiet().run()?)
    }

    /// kmatrix in the copy, with its output in a fresh folder of the name `out`.
    fn kmatrix(&self, verb: &str, out: &str) -> Result<(xshell::Cmd<'_>, PathBuf)> {
        let out = self.folder.join("results").join(out);
        self.repository.shell.remove_path(&out)?;
        let overriding = [
            "CARGO_TARGET_DIR",
            "CARGO_BUILD_TARGET_DIR",
            "RUSTC_WORKSPACE_WRAPPER",
        ];
        let command = (overriding.into_iter())
            .fold(self.repository.kmatrix(), xshell::Cmd::env_remove)
            .args([verb, "--locked", "--out"])
            .arg(&out);
        Ok((command.quiet().ignore_status(), out))
    }

    /// The last event of a hunt through the bug's suite.
    pub fn hunt(&self, bug: &Bug) -> Result<Value> {
        let _inside = self.repository.shell.push_dir(&self.tree);
        let (hunt, _) = self.kmatrix("hunt", &format!("{}-hunt", bug.number))?;
        let events = hunt
            .args(["--first", "--message-format=json", "--suite", bug.suite()])
            .read()?;
        Ok(events.lines().last().unwrap_or_default().parse()?)
    }

    /// Runs one cell.
    pub fn matrix(&self, out: &str, machine: &[&str], choice: &[&str]) -> Result<Vec<Test>> {
        let _inside = self.repository.shell.push_dir(&self.tree);
        let (matrix, out) = self.kmatrix("matrix", out)?;
        matrix.args(machine).args(choice).ignore_stdout().run()?;
        let test = |test: &Value| Test {
            name: format!("{}::{}", text(&test["suite"]), text(&test["name"])),
            outcome: text(&test["outcome"]).into(),
            message: text(&test["message"]).into(),
        };
        let cells = self.repository.cells(out)?;
        let tests = cells.iter().flat_map(|cell| list(&cell["tests"]));
        Ok(tests.map(test).collect())
    }
}
