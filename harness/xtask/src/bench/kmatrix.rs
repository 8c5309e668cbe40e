//! kmatrix as the benchmarks call it: a release build, under emulation, in a scratch project.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use xshell::{Cmd, PushDir};

use super::{medians, peak_memory};
use crate::dist;
use crate::repository::{Repository, quietly};

/// While it lives, the repository's commands and files are in `scratch`.
pub struct Kmatrix<'a> {
    pub repository: &'a Repository,
    pub program: PathBuf,
    pub peak_bytes: Cell<f64>,
    _inside: PushDir<'a>,
    pub scratch: tempfile::TempDir,
}

impl<'a> Kmatrix<'a> {
    pub fn new(repository: &'a Repository) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let kmatrix = Self {
            repository,
            program: dist::build(repository, std::env::consts::ARCH)?.join("kmatrix"),
            peak_bytes: Cell::new(0.0),
            _inside: repository.shell.push_dir(scratch.path()),
            scratch,
        };
        kmatrix.project("", 0)?;
        Ok(kmatrix)
    }

    /// Has the suite `empty` and these, and as many copies of `hole`.
    pub fn project(&self, suites: &str, copies: usize) -> Result<()> {
        let copies = (0..copies).map(|n| format!("t{n}: {{ possible: 0-7, online: '0,2,5' }}"));
        let topologies = copies.collect::<Vec<_>>().join(", ");
        let text = format!(
            "format: 1\nsuites: {{ empty: {{ command: [true] }}, {suites} }}\ntopologies: {{ {topologies} }}"
        );
        Ok(self.repository.shell.write_file("matrix.yaml", text)?)
    }

    pub fn command(&self, words: &str) -> Cmd<'a> {
        let command = self.repository.command(&self.program);
        command.args(words.split(' ')).env("KMATRIX_ACCEL", "tcg")
    }

    pub fn run(&self, words: &str) -> Result<()> {
        quietly(self.command(words)).map(drop)
    }

    /// The command that starts a guest of this architecture.
    pub fn qemu_line(&self, arch: &str) -> Result<Vec<String>> {
        self.run(&format!("matrix --cell 6.12/{arch}/hole"))?;
        let mut cell = self
            .repository
            .cells("kmatrix-results")?
            .pop()
            .context("no cell")?;
        Ok(serde_json::from_value(
            cell["provenance"]["command_line"].take(),
        )?)
    }

    /// Medians of two calls, after one untimed round that fills the cache. Also notes the peak
    /// memory of kmatrix itself, without its QEMUs.
    pub fn compare(&self, rounds: usize, calls: &[String; 2]) -> Result<[f64; 2]> {
        calls.iter().try_for_each(|call| self.run(call))?;
        let watch = |words| {
            let mut command = Command::from(self.command(words));
            command.stdin(Stdio::null()).stdout(Stdio::null());
            let peak = peak_memory(command.stderr(Stdio::null()))?;
            self.peak_bytes.set(self.peak_bytes.get().max(peak));
            Ok(())
        };
        medians(rounds, [&|| watch(&calls[0]), &|| watch(&calls[1])])
    }
}

/// Runs `empty` in the first copies of `hole`.
pub fn in_copies(count: usize) -> String {
    let names = (0..count)
        .map(|n| format!("t{n}"))
        .collect::<Vec<_>>()
        .join(",");
    format!("matrix --kernel 6.12 --suite empty --topology {names}")
}

pub fn against(ours: f64, theirs: f64) -> String {
    format!("{ours:.3} s against {theirs:.3} s")
}
