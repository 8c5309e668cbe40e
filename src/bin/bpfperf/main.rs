//! The bpfperf command: flags and output. The library does the measuring.

mod counting;
mod loading;
mod recording;
mod spread;
mod tools;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::LazyLock;

use bpfperf::workload::Workload;
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Count, record and filter perf events with BPF, correctly on any CPU layout.
#[derive(Parser)]
#[command(name = "bpfperf", version)]
enum Command {
    /// Count events for a command, CPUs, tasks, cgroups or BPF programs
    Stat(Box<counting::stat::Stat>),
    /// Show the loaded BPF programs live, with their runs and CPU time
    Top(counting::top::Top),
    /// List the events and the BPF programs of this machine
    List(counting::list::List),
    /// Count the instructions of one run of a BPF program
    Cost(counting::cost::Cost),
    /// Show what this kernel can do, found by trying
    Features(counting::features::Features),
    /// Sample events into a perf.data file, with the BPF programs that are loaded
    Record(Box<recording::record::Record>),
    /// Show where the samples of a perf.data file fell, or list its records
    Report(recording::report::Report),
    /// Print each sample of a perf.data file, as flame graph tools and profile viewers read them
    Script(recording::script::Script),
    /// Record the scheduler, and analyse or replay what it did
    #[command(subcommand)]
    Sched(recording::sched::Command),
    /// Load a BPF object or C source; run it, pin it, or reopen or remove its pins
    Load(Box<loading::load::Load>),
    /// Put each program of each object before the verifier, and report in TAP
    Verify(Box<loading::verify::Verify>),
    /// Show a histogram of the time that a kernel function takes
    Latency(tools::latency::Arguments),
    /// Show where threads block, and for how long
    Offcpu(tools::offcpu::Arguments),
    /// Show the waits for kernel locks
    Lock(Box<tools::lock::Command>),
    /// Show the run time and latency of interrupts, softirqs and work items
    Kwork(tools::kwork::Arguments),
    /// Show system calls, with their arguments decoded
    Trace(tools::trace::Arguments),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Stat(command) => command.run(),
        Command::Top(command) => command.run(),
        Command::List(command) => command.run(),
        Command::Script(command) => command.run().map(|()| ExitCode::SUCCESS),
        Command::Cost(command) => command.run(),
        Command::Features(command) => command.run(),
        Command::Record(command) => command.run(),
        Command::Report(command) => command.run().map(|()| ExitCode::SUCCESS),
        Command::Sched(command) => command.run(),
        Command::Load(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Latency(command) => command.run(),
        Command::Offcpu(command) => command.run(),
        Command::Lock(command) => command.run(),
        Command::Kwork(command) => command.run(),
        Command::Trace(command) => command.run(),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` that has seen enough is no fault.
        let closed_pipe = error
            .chain()
            .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
            .any(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe);
        if closed_pipe {
            return ExitCode::from(128 + 13);
        }
        eprintln!("bpfperf: {error:#}");
        ExitCode::FAILURE
    })
}

/// Forks the user's command, if there is one, and then allows this process all descriptors, since
/// each event takes one for each CPU or thread. The command keeps the limit that it had.
fn hold(command: &[OsString]) -> bpfperf::Result<Option<Workload>> {
    static INHERITED: LazyLock<Rlimit> = LazyLock::new(|| getrlimit(Resource::Nofile));
    let mut limit = *INHERITED;
    // `stat -r` comes here again.
    let _ = setrlimit(Resource::Nofile, limit);
    let held = (!command.is_empty()).then(|| Workload::fork(command));
    limit.current = limit.maximum;
    // If this fails and matters, the error of the open names the limit.
    let _ = setrlimit(Resource::Nofile, limit);
    held.transpose()
}
