//! This repository's chores. Each one first sets up what it needs.

mod bench;
mod byte_order;
mod consumer;
mod cross;
mod dist;
mod ecosystem;
mod hosts;
mod kernels;
#[cfg(test)]
mod layers;
mod nested;
mod projects;
mod proxy;
mod regressions;
mod reports;
mod repository;
mod root;
mod setup;
mod test;
mod verify;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use repository::Repository;
use setup::Scope;

/// Set-up, tests, benchmarks and releases of bpfperf and kmatrix.
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
struct Cli {
    /// Install what is missing without asking
    #[arg(long, short, global = true)]
    yes: bool,
    #[command(subcommand)]
    chore: Chore,
}

#[derive(Args)]
#[command(disable_help_flag = true)]
struct PassedOn {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

#[derive(Subcommand)]
enum Chore {
    /// Run the matrix: `kmatrix matrix` with these arguments
    Matrix(PassedOn),
    /// Find the commit or kernel that broke a test: `kmatrix bisect` with these arguments
    Bisect(PassedOn),
    /// Run any other command of kmatrix, such as `run` or `shell`
    Kmatrix(PassedOn),
    /// Run the project's checks and tests
    Test(test::Args),
    /// Load BPF objects on every kernel and architecture
    Verify(verify::Args),
    /// Measure speed and memory
    Bench(bench::Args),
    /// Plant each historical bug, and show that the matrix catches it
    Regressions(regressions::Args),
    /// Make an archive for each architecture, with static programs and prebuilt agents
    Dist,
    /// Only install what is missing
    Setup,
}

fn run(Cli { yes, mut chore }: Cli) -> Result<ExitCode> {
    let yes = match &mut chore {
        Chore::Matrix(words) | Chore::Bisect(words) | Chore::Kmatrix(words) => {
            take_yes(&mut words.arguments) || yes
        }
        _ => yes,
    };
    let repository = Repository::open()?;
    let scope = match &chore {
        Chore::Kmatrix(words) => Scope::of(&words.arguments),
        Chore::Test(args) => Scope::Suites(args.needs()),
        Chore::Bench(args) => Scope::Suites(args.needs()),
        Chore::Regressions(_) => Scope::Suites(regressions::NEEDS.into()),
        _ => Scope::Suites(Vec::new()),
    };
    setup::ensure(&repository, yes, &scope)?;
    match chore {
        Chore::Matrix(words) => return repository.become_kmatrix(Some("matrix"), &words.arguments),
        Chore::Bisect(words) => return repository.become_kmatrix(Some("bisect"), &words.arguments),
        Chore::Kmatrix(words) => return repository.become_kmatrix(None, &words.arguments),
        Chore::Verify(args) => return verify::run(&repository, &args),
        Chore::Test(args) => test::run(&repository, &args)?,
        Chore::Bench(args) => bench::run(&repository, &args)?,
        Chore::Regressions(args) => regressions::run(&repository, &args)?,
        Chore::Dist => {
            for arch in repository::ARCHES {
                println!("{}", dist::archive(&repository, arch)?.display());
            }
        }
        Chore::Setup => {}
    }
    Ok(ExitCode::SUCCESS)
}

/// `--yes` may stand anywhere among the arguments that go on to kmatrix, up to a `--`.
fn take_yes(arguments: &mut Vec<OsString>) -> bool {
    let mut own = arguments.iter().take_while(|word| *word != "--");
    let position = own.position(|word| word == "--yes");
    position.map(|at| arguments.remove(at)).is_some()
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        // As for kmatrix: a failure of the tooling, not of a test in the matrix.
        let is_bisecting = std::env::args_os().any(|word| word == "--git-bisect");
        ExitCode::from(if is_bisecting { 128 } else { 125 })
    })
}
