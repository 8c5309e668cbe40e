//! `bpfperf sched`.

mod latency;
mod map;
mod replay;
mod summary;
mod timehist;
mod timeline;

use std::process::ExitCode;

use super::record::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record the scheduler's events on all CPUs
    Record {
        /// Accepted as perf does; the whole system is always recorded
        #[arg(short, long, hide = true)]
        all_cpus: bool,
        #[command(flatten)]
        session: Session,
    },
    /// Show how long each task waited for a CPU
    #[command(alias = "lat")]
    Latency(latency::Command),
    /// List each stay of a task on a CPU, with the wait before it
    Timehist(timehist::Command),
    /// Show what each CPU ran, at each context switch
    Map(map::Command),
    /// Reproduce the recorded CPU time and wakeups, with one thread for each task
    Replay(replay::Command),
    /// Write a trace that Perfetto opens
    Timeline(timeline::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Record { session, .. } => return session.run(bpfperf::sched::options()?, true),
            Self::Latency(command) => command.run(),
            Self::Timehist(command) => command.run(),
            Self::Map(command) => command.run(),
            Self::Replay(command) => command.run(),
            Self::Timeline(command) => command.run(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
