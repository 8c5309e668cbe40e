//! The command line.

mod bisect;
mod cache;
mod compiler;
mod doctor;
mod flags;
mod hunt;
mod init;
mod lock;
mod matrix;
mod plan;
mod pool;
mod report;
mod run;
mod shell;
mod signals;
mod topology;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use kmatrix_engine::{Engine, Environment, Error, Event};
use kmatrix_model::results::status;
use kmatrix_model::secret::{Url, without_credentials};

use crate::progress::Progress;
use crate::ui;

/// Run tests on real kernels, architectures and CPU layouts under QEMU.
#[derive(Parser)]
#[command(name = "kmatrix", version)]
enum Command {
    /// Run the suites of matrix.yaml in every cell of a profile
    Matrix(matrix::MatrixArgs),
    /// Run one command in a guest, or in several and compare them
    Run(run::RunArgs),
    /// Keep guests running for the `kmatrix run` calls within a command of the host
    Pool(pool::PoolArgs),
    /// Open a terminal in a guest
    Shell(shell::ShellArgs),
    /// Find the first bad commit or kernel
    Bisect(bisect::BisectArgs),
    /// Find the machines on which a command or a suite fails, and shrink them
    Hunt(hunt::HuntArgs),
    /// Merge, render or compare result folders
    Report(report::ReportArgs),
    /// List the cells that `matrix` would run, and those that no machine can be
    Plan(plan::PlanArgs),
    /// Write a matrix.yaml for the project in this folder
    Init,
    /// Pin the project's kernels and packages in kernels.lock
    Lock(lock::LockArgs),
    /// Download all that the cells need, for working offline
    Fetch(flags::Choice),
    /// Show, prune, export or import the cache
    Cache(cache::CacheArgs),
    /// Check this host, and say how to install what it lacks
    Doctor(doctor::DoctorArgs),
    /// Print the path of a C compiler that makes static programs for an architecture
    Compiler(compiler::CompilerArgs),
    /// Print the JSON Schema of matrix.yaml
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self) -> Result<u8> {
        match self {
            Self::Matrix(args) => return matrix::run(&args),
            Self::Run(args) => return run::run(&args),
            Self::Pool(args) => return pool::run(&args),
            Self::Shell(args) => return shell::run(&args),
            Self::Bisect(args) => return bisect::run(&args),
            Self::Hunt(args) => return hunt::run(&args),
            Self::Report(args) => return report::run(&args),
            Self::Doctor(args) => return doctor::run(&args),
            Self::Plan(args) => plan::run(&args)?,
            Self::Init => init::run()?,
            Self::Lock(args) => lock::lock(&args)?,
            Self::Fetch(args) => lock::fetch(&args)?,
            Self::Cache(args) => cache::run(&args)?,
            Self::Compiler(args) => compiler::run(&args)?,
            Self::Schema => ui::print(&format!("{:#}\n", kmatrix_engine::schema())),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "kmatrix", &mut script);
                ui::print(&String::from_utf8_lossy(&script));
            }
        }
        Ok(status::AS_EXPECTED)
    }
}

fn engine(mirrors: &[Url], qemu: Option<std::path::PathBuf>) -> Result<Engine> {
    Ok(Engine::new(Environment {
        variables: std::env::vars_os().collect(),
        folder: std::env::current_dir()?,
        program: std::env::current_exe().ok(),
        mirrors: mirrors.into(),
        qemu,
    })?)
}

/// A subscriber for a command that has no events of its own to show.
fn remarks() -> impl FnMut(Event) + Send {
    let mut progress = Progress::default();
    move |event| progress.show(event)
}

/// How the user calls kmatrix. A wrapper such as `cargo xtask` says so itself.
fn program() -> String {
    std::env::var("KMATRIX_INVOKED_AS").unwrap_or("kmatrix".into())
}

/// Runs the `kmatrix` command with this process's arguments.
pub fn main() -> ExitCode {
    // Any other status could be the guest command's own.
    let wraps_command = std::env::args_os()
        .nth(1)
        .is_some_and(|name| name == "run" || name == "shell" || name == "pool");
    let usage_status = if wraps_command {
        status::HARNESS_FAILED
    } else if std::env::args_os().any(|word| word == "--git-bisect") {
        matrix::BISECT_ABORT
    } else {
        status::USAGE
    };
    let status = match Command::try_parse() {
        Ok(command) => command.run().unwrap_or_else(|error| {
            if signals::STATUS.get().is_none() {
                ui::note(format_args!("{error:#}"));
            }
            match Error::from(error) {
                Error::Usage(_) | Error::Untestable(_) => usage_status,
                _ => status::HARNESS_FAILED,
            }
        }),
        Err(error) if error.use_stderr() => {
            ui::line(without_credentials(error.to_string().trim_end()));
            usage_status
        }
        Err(help) => {
            ui::print(&help.to_string());
            status::AS_EXPECTED
        }
    };
    ExitCode::from(match ui::PRINT_FAILURE.get() {
        Some(error) => {
            ui::note(format_args!("writing the output: {error}"));
            usage_status.max(status::HARNESS_FAILED)
        }
        None => *signals::STATUS.get().unwrap_or(&status),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        <super::Command as clap::CommandFactory>::command().debug_assert();
    }
}
