//! The recording commands.

mod dump;
pub mod flamegraph;
pub mod output;
mod record;
mod report;
mod sched;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Sample events into a perf.data file, with the BPF programs that are loaded
    Record(Box<record::Record>),
    /// Show where the samples of a perf.data file fell, or list its records
    Report(report::Report),
    /// Record the scheduler, and analyse or replay what it did
    #[command(subcommand)]
    Sched(sched::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Record(command) => command.run(),
            Self::Report(command) => command.run().map(|()| ExitCode::SUCCESS),
            Self::Sched(command) => command.run(),
        }
    }
}
