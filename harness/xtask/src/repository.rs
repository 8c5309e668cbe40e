//! The checkout, and the commands that run in it.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

pub const ARCHES: [&str; 2] = ["x86_64", "aarch64"];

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
        let two_up = |path: &Path| path.ancestors().nth(2).map(Path::to_owned);
        let root = two_up(manifest.as_ref()).context("no repository")?;
        let target = two_up(&std::env::current_exe()?).context("no build folder")?;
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

    /// What `cmd!` calls. There `kmatrix` is the checkout's own.
    pub fn cmd(&self, program: impl AsRef<Path>) -> Cmd<'_> {
        match program.as_ref().to_str() {
            Some("kmatrix") => self.kmatrix(),
            _ => self.command(program),
        }
    }

    pub fn succeeds(&self, words: &[&str]) -> bool {
        self.command(words[0]).args(&words[1..]).output().is_ok()
    }

    pub fn is_root(&self) -> Result<bool> {
        Ok(cmd!(self, "id -u").read()? == "0")
    }

    /// A value for `PATH` that starts with `folder`.
    pub fn path_with(&self, folder: &Path) -> Result<String> {
        Ok(format!("{}:{}", folder.display(), self.shell.var("PATH")?))
    }

    pub fn install_from_conda(&self, prefix: &Path, packages: &[String]) -> Result<()> {
        let create = cmd!(
            self,
            "micromamba create --yes --quiet --channel conda-forge"
        );
        Ok(create.arg("--prefix").arg(prefix).args(packages).run()?)
    }

    /// The cells of the results.json in `folder`.
    pub fn cells(&self, folder: impl AsRef<Path>) -> Result<Vec<Value>> {
        let text = self.shell.read_file(folder.as_ref().join("results.json"))?;
        Ok(serde_json::from_value(
            text.parse::<Value>()?["cells"].take(),
        )?)
    }

    /// Built by the set-up.
    pub fn kmatrix_path(&self) -> PathBuf {
        self.target.join("debug/kmatrix")
    }

    pub fn kmatrix(&self) -> Cmd<'_> {
        self.command(self.kmatrix_path())
            .env("KMATRIX_INVOKED_AS", "cargo xtask")
            .env("KMATRIX_BUILT_IN", &self.target)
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

/// Shows what the command prints only if it fails.
pub fn quietly(command: Cmd) -> Result<Output> {
    let command = command.ignore_status();
    let output = command.output()?;
    let said = [&output.stderr, &output.stdout].map(|text| String::from_utf8_lossy(text));
    ensure!(
        output.status.success(),
        "{command}: {}\n{}",
        output.status,
        said.concat()
    );
    Ok(output)
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn has_one_pass(cell: &Value) -> bool {
    matches!(list(&cell["tests"]), [only] if only["outcome"] == "pass")
}
