//! `bpfperf record`.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroU64};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use bpfperf::cpu::CpuSet;
use bpfperf::record::{Options, Rate, Recorder, Summary, Target};
use bpfperf::workload::{Running, Workload, shell_status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::output::{float, warn};
use crate::loading::EventFiles;

/// How long a command gets to end by itself once the recording has been interrupted.
const GRACE: Timespec = Timespec {
    tv_sec: 5,
    tv_nsec: 0,
};

#[derive(clap::Args)]
pub struct Record {
    /// Events to sample, or a BPF filter's .c or .o file [default: cycles, else cpu-clock]
    #[arg(short, long, value_name = "EVENTS")]
    event: Vec<String>,
    /// Record everything that runs, not only the command [default without a command]
    #[arg(short, long)]
    all_cpus: bool,
    /// Take about this many samples a second [default: 4000; for tracepoints, every firing]
    #[arg(short = 'F', long, value_name = "HZ", conflicts_with = "count")]
    freq: Option<NonZeroU64>,
    /// Take one sample in this many events
    #[arg(short, long, value_name = "N")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    files: EventFiles,
    #[command(flatten)]
    session: Session,
}

impl Record {
    pub fn run(self) -> Result<ExitCode> {
        let (events, _filters) = self.files.events(&self.event)?;
        let mut options = Options::new(events, Target::System);
        options.rate = (self.freq.map(Rate::Frequency)).or(self.count.map(Rate::Period));
        self.session.run(options, self.all_cpus)
    }
}

/// What `record` and `sched record` have in common.
#[derive(clap::Args)]
pub struct Session {
    /// The file to write. An earlier one is kept, with .old added to its name
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,
    /// Record everything that runs on these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST")]
    cpu: Option<CpuSet>,
    /// Record call chains, from frame pointers
    #[arg(short = 'g', long)]
    call_chains: bool,
    /// The size of each CPU's ring buffer [default: 4 MiB]
    #[arg(short, long, value_name = "PAGES")]
    mmap_pages: Option<NonZeroU32>,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
    /// The command to run. Without one, the recording goes on until Ctrl-C
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Session {
    pub fn run(self, mut options: Options, system_wide: bool) -> Result<ExitCode> {
        ensure!(
            self.output.as_os_str() != "-",
            "cannot record to standard output; name a file"
        );
        let held = (!self.command.is_empty()).then(|| Workload::fork(&self.command));
        let held = held.transpose()?;
        // Each event takes a descriptor on each CPU. The command keeps the limit that it had.
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        let _ = setrlimit(Resource::Nofile, descriptors);
        let caught = Arc::new(AtomicUsize::new(0));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(signal, caught.clone(), signal.try_into()?)?;
        }
        if let Some(held) = held.as_ref().filter(|_| !system_wide && self.cpu.is_none()) {
            options.target = Target::Workload(held.pid());
        }
        let page = rustix::param::page_size();
        options.buffer_bytes = (self.mmap_pages).map(|n| page.saturating_mul(n.get() as usize));
        options.cpus.clone_from(&self.cpu);
        options.call_chains = self.call_chains;
        options.mappings |= self.call_chains;

        let recorder = self.start(options)?;
        if let (Some(_), signal @ 1..) = (&held, caught.load(Ordering::Relaxed)) {
            // The command never ran, so there is neither its success nor a recording to keep.
            return Ok(u8::try_from(128 + signal)?.into());
        }
        let mut running = held.map(Workload::release).transpose()?;
        if running.is_none() && !self.quiet {
            eprintln!("bpfperf: recording; Ctrl-C ends it");
        }
        let summary = record(recorder, running.as_mut(), &caught);
        let status = running.map_or(Ok(0), end);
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

    fn start(&self, mut options: Options) -> bpfperf::Result<Recorder> {
        if options.events.is_empty() {
            options.events = vec!["cycles".parse()?];
            match Recorder::start(&options, &self.output) {
                Err(bpfperf::Error::Unsupported { .. }) => {}
                started => return started,
            }
            options.events = vec!["cpu-clock".parse()?];
        }
        Recorder::start(&options, &self.output)
    }
}

/// Records until the command ends or a signal is caught.
fn record(
    mut recorder: Recorder,
    mut running: Option<&mut Running>,
    caught: &AtomicUsize,
) -> bpfperf::Result<Summary> {
    let mut status = None;
    while status.is_none() && caught.load(Ordering::Relaxed) == 0 {
        recorder.poll(running.as_deref().map(AsFd::as_fd))?;
        status = running.as_deref_mut().map_or(Ok(None), Running::try_wait)?;
    }
    recorder.finish()
}

/// Ends the command, unless it has ended already, and returns its status.
fn end(mut command: Running) -> Result<u8> {
    const KILLED: u8 = 128 + 9;
    if command.try_wait()?.is_none() {
        command.terminate()?;
        // A second Ctrl-C cuts this short. Dropping the command then kills it.
        let _ = poll(&mut [PollFd::new(&command, PollFlags::IN)], Some(&GRACE));
    }
    Ok(command.try_wait()?.map_or(KILLED, shell_status))
}
