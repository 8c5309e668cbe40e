//! The checkout, and the commands that run in it.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell};

pub struct Repository {
    /// Works in `root`.
    pub shell: Shell,
    pub root: PathBuf,
    /// Cargo's build folder.
    pub target: PathBuf,
}

impl Repository {
    pub fn open() -> Result<Self> {
        let manifest =
            std::env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        let root = Path::new(&manifest)
            .ancestors()
            .nth(2)
            .context("no repository")?
            .to_owned();
        let target = std::env::current_exe()?
            .ancestors()
            .nth(2)
            .context("no build folder")?
            .to_owned();
        let shell = Shell::new()?;
        shell.change_dir(&root);
        Ok(Self {
            shell,
            root,
            target,
        })
    }

    /// A command without the variables that `cargo run` set for xtask. Build scripts watch them,
    /// and would run again whenever cargo is next called by hand.
    pub fn command(&self, program: impl AsRef<Path>) -> Cmd<'_> {
        let is_from_cargo = |name: &OsStr| {
            let name = name.to_string_lossy();
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        };
        let names = std::env::vars_os()
            .map(|(name, _)| name)
            .filter(|name| is_from_cargo(name));
        names.fold(self.shell.cmd(program), Cmd::env_remove)
    }

    pub fn cargo(&self) -> Cmd<'_> {
        self.command("cargo")
    }

    /// Built by the set-up.
    pub fn kmatrix_path(&self) -> PathBuf {
        self.target.join("debug/kmatrix")
    }

    pub fn kmatrix(&self) -> Cmd<'_> {
        self.command(self.kmatrix_path())
            .env("KMATRIX_INVOKED_AS", "cargo xtask")
    }

    /// Replaces this process, so that kmatrix gets the signals, the input and the user's folder.
    pub fn become_kmatrix(
        &self,
        subcommand: Option<&str>,
        arguments: &[OsString],
    ) -> Result<ExitCode> {
        let mut command = Command::from(self.kmatrix().args(subcommand).args(arguments));
        Err(command.current_dir(std::env::current_dir()?).exec()).context("starting kmatrix")
    }
}
