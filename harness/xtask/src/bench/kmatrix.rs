//! kmatrix as the benchmarks call it: a release build, under emulation, in a scratch project.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::{Bench, medians, peak_memory};
use crate::dist;

pub const ARCHES: [&str; 2] = ["x86_64", "aarch64"];

pub struct Kmatrix<'a> {
    pub bench: &'a Bench<'a>,
    program: PathBuf,
    pub peak_bytes: Cell<f64>,
}

impl<'a> Kmatrix<'a> {
    pub fn new(bench: &'a Bench) -> Result<Self> {
        let kmatrix = Self {
            bench,
            program: dist::build_kmatrix(bench.repository)?,
            peak_bytes: Cell::new(0.0),
        };
        kmatrix.suites("empty: { command: [true] }", "")?;
        Ok(kmatrix)
    }

    pub fn results(&self) -> Result<serde_json::Value> {
        let path = self.bench.scratch.join("kmatrix-results/results.json");
        Ok(serde_json::from_slice(&std::fs::read(path)?)?)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(self
            .bench
            .repository
            .shell
            .write_file(self.bench.scratch.join(name), content)?)
    }

    pub fn suites(&self, suites: &str, more: &str) -> Result<()> {
        self.write(
            "matrix.yaml",
            format!("format: 1\nsuites: {{ {suites} }}\n{more}"),
        )
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::from(
            self.bench
                .repository
                .command(&self.program)
                .args(words.split(' '))
                .env("KMATRIX_ACCEL", "tcg"),
        );
        command
            .current_dir(&self.bench.scratch)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        command
    }

    pub fn run(&self, words: &str) -> Result<()> {
        succeed(&mut self.command(words))
    }

    /// Also notes the peak memory of kmatrix itself, without its QEMUs.
    pub fn run_watching_memory(&self, words: &str) -> Result<()> {
        let peak = peak_memory(self.command(words).stderr(Stdio::null()))?;
        self.peak_bytes.set(self.peak_bytes.get().max(peak));
        Ok(())
    }

    /// Medians of two calls, after one untimed round that fills the cache.
    pub fn compare(&self, rounds: usize, calls: [&str; 2]) -> Result<[f64; 2]> {
        calls.iter().try_for_each(|call| self.run(call))?;
        medians(
            rounds,
            [&|| self.run_watching_memory(calls[0]), &|| {
                self.run_watching_memory(calls[1])
            }],
        )
    }
}

pub fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

pub fn against(ours: f64, theirs: f64) -> String {
    format!("{ours:.3} s against {theirs:.3} s")
}
