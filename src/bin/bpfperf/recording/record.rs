//! `bpfperf record`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::num::{NonZeroU64, NonZeroUsize};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bpfperf::cpu::CpuSet;
use bpfperf::record::{Options, Rate, Recorder, Summary, Target};
use bpfperf::workload::{Supervisor, Wake};

use super::output::{float, warn};
use crate::loading::{EventFiles, EventFlags};

#[derive(clap::Args)]
#[command(
    after_help = "Without -e it samples cycles, or cpu-clock if the machine has no counter for those."
)]
pub struct Record {
    #[command(flatten)]
    events: EventFlags,
    /// Record these running processes, with the threads and children that they start
    #[arg(
        short,
        long,
        value_name = "PIDS",
        value_delimiter = ',',
        conflicts_with = "all_cpus"
    )]
    pid: Vec<u32>,
    /// Record these running threads
    #[arg(
        short,
        long,
        value_name = "TIDS",
        value_delimiter = ',',
        conflicts_with = "all_cpus"
    )]
    tid: Vec<u32>,
    /// Record everything that runs, not only the command [default without a command]
    #[arg(short, long)]
    all_cpus: bool,
    /// Take about this many samples a second, or `max` [default: 4000; for tracepoints, every firing]
    #[arg(short = 'F', long, value_name = "HZ", conflicts_with = "count", value_parser = frequency)]
    freq: Option<NonZeroU64>,
    /// Take one sample in this many events
    #[arg(short, long, value_name = "N")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    files: EventFiles,
    #[command(flatten)]
    session: Session,
}

/// The library lowers it to what the kernel allows.
fn frequency(text: &str) -> Result<NonZeroU64> {
    Ok(if text.eq_ignore_ascii_case("max") {
        NonZeroU64::MAX
    } else {
        text.parse()?
    })
}

/// Bytes, from a number of pages or a size with a unit.
fn buffer_size(text: &str) -> Result<usize> {
    let text = text.trim().to_uppercase();
    let (digits, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit = match unit.trim() {
        "" => rustix::param::page_size(),
        "B" => 1,
        "K" | "KB" | "KIB" => 1 << 10,
        "M" | "MB" | "MIB" => 1 << 20,
        "G" | "GB" | "GIB" => 1 << 30,
        _ => bail!("give a number of pages, or a size such as 512K or 8M"),
    };
    Ok(digits.parse::<NonZeroUsize>()?.get().saturating_mul(unit))
}

/// How much of the stack to copy, if any.
#[derive(Clone, Copy)]
struct CallGraph(Option<u32>);

fn call_graph(text: &str) -> Result<CallGraph> {
    let text = text.to_lowercase();
    Ok(CallGraph(
        match text.split(',').map(str::trim).collect::<Vec<_>>()[..] {
            ["fp"] => None,
            ["dwarf"] => Some(8192),
            ["dwarf", bytes] => Some(bytes.parse()?),
            _ => bail!("{text} is not supported; there are fp, dwarf and dwarf,BYTES"),
        },
    ))
}

impl Record {
    pub fn run(self) -> Result<ExitCode> {
        let (events, _filters) = self.files.events(&self.events)?;
        let mut options = Options::new(events, Target::System);
        options.rate = (self.freq.map(Rate::Frequency)).or(self.count.map(Rate::Period));
        if self.pid.len() + self.tid.len() > 0 {
            (options.target, options.pids, options.tids) = (Target::Tasks, self.pid, self.tid);
        }
        self.session.run(options, self.all_cpus)
    }
}

/// What `record` and `sched record` have in common.
#[derive(clap::Args)]
pub struct Session {
    /// The file to write, or - for standard output. An earlier one is kept, with .old added to its name
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,
    /// Record everything that runs on these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST")]
    cpu: Option<CpuSet>,
    /// Record call chains, from frame pointers
    #[arg(short = 'g', long)]
    call_chains: bool,
    /// Record call chains: fp from frame pointers, or dwarf[,BYTES] from a copy of the stack
    #[arg(long, value_name = "HOW", value_parser = call_graph)]
    call_graph: Option<CallGraph>,
    /// The size of each CPU's ring buffer, in pages or such as 8M [default: 4M]
    #[arg(short, long, value_name = "SIZE", value_parser = buffer_size)]
    mmap_pages: Option<usize>,
    /// Do not copy the sampled programs to ~/.debug, where they keep their names after a rebuild
    #[arg(short = 'N', long)]
    no_buildid_cache: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
    /// The command to run. Without one, the recording goes on until Ctrl-C
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Session {
    pub fn run(self, mut options: Options, system_wide: bool) -> Result<ExitCode> {
        let pipe = (self.output.as_os_str() == "-")
            .then(take_stdout)
            .transpose()?;
        let held = crate::hold(&self.command)?;
        let mut supervisor = Supervisor::new(&[libc::SIGINT, libc::SIGTERM])?;
        let is_alone = !system_wide && self.cpu.is_none() && options.target == Target::System;
        if let Some(held) = held.as_ref().filter(|_| is_alone) {
            options.target = Target::Workload(held.pid());
        }
        options.buffer_bytes = self.mmap_pages;
        options.cache_builds = !self.no_buildid_cache;
        options.cpus.clone_from(&self.cpu);
        options.call_chains = self.call_chains || self.call_graph.is_some();
        options.stack_bytes = self.call_graph.and_then(|how| how.0);
        options.mappings |= options.call_chains;

        let recorder = self.start(&mut options, pipe.as_ref())?;
        supervisor.watch(&options.pids, &options.tids)?;
        if let Some(held) = held {
            if !supervisor.release(held)? {
                // A signal came first, so the command never ran and there is nothing to keep.
                return Ok(supervisor.finish()?.into());
            }
        } else if !self.quiet {
            eprintln!("bpfperf: recording; Ctrl-C ends it");
        }
        let summary = record(recorder, &mut supervisor);
        let status = supervisor.finish();
        let summary = summary?;
        warn(&summary.warnings);
        if !self.quiet {
            eprintln!(
                "bpfperf: wrote {} samples ({:.3} MB) to {}",
                summary.samples,
                float(summary.bytes) / 1e6,
                self.output.display()
            );
        }
        Ok(status?.into())
    }

    fn start(&self, options: &mut Options, pipe: Option<&File>) -> Result<Recorder> {
        let start = |options: &Options| match pipe {
            Some(pipe) => Ok(Recorder::stream(options, pipe.try_clone()?)?),
            None => anyhow::Ok(Recorder::start(options, &self.output)?),
        };
        if options.events.is_empty() {
            options.events = vec!["cycles".parse()?];
            match start(options) {
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(bpfperf::Error::Unsupported { .. })
                    ) => {}
                started => return started,
            }
            options.events = vec!["cpu-clock".parse()?];
        }
        start(options)
    }
}

/// Keeps standard output for the recording. What the command prints goes to standard error.
fn take_stdout() -> Result<File> {
    ensure!(
        !io::stdout().is_terminal(),
        "cannot record to a terminal; name a file, or pipe the output"
    );
    let pipe = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok(pipe.into())
}

/// Records until the command ends or a signal is caught.
fn record(mut recorder: Recorder, supervisor: &mut Supervisor) -> bpfperf::Result<Summary> {
    while supervisor.wait(Some(Instant::now()))? == Wake::Deadline {
        recorder.poll(Some(supervisor.as_fd()))?;
    }
    recorder.finish()
}
