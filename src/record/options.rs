//! What to record.

use std::num::NonZeroU64;

use crate::cpu::CpuSet;
use crate::event::Event;

/// Whose events are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Everything that runs.
    System,
    /// A held [`Workload`](crate::workload::Workload) with this process id, from its exec on,
    /// and all its descendants.
    Workload(u32),
    /// The running tasks in [`Options::pids`] and [`Options::tids`].
    Tasks,
}

/// How often to sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rate {
    /// About this many times a second, or as often as the kernel allows.
    Frequency(NonZeroU64),
    /// Once in this many events.
    Period(NonZeroU64),
}

/// What a [`Recorder`](super::Recorder) records.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The events to sample. With none, only tasks and BPF programs are recorded.
    pub events: Vec<Event>,
    /// Whose events.
    pub target: Target,
    /// For [`Target::Tasks`]: these processes, with the threads and descendants that they start.
    pub pids: Vec<u32>,
    /// For [`Target::Tasks`]: these threads alone.
    pub tids: Vec<u32>,
    /// On which CPUs. By default all, including those that come online later.
    pub cpus: Option<CpuSet>,
    /// By default every firing of a tracepoint, and other events at 4000 Hz.
    pub rate: Option<Rate>,
    /// Whether samples carry a call chain, from frame pointers.
    pub call_chains: bool,
    /// With `call_chains`: copy this much of the user stack into each sample, from which a reader finds
    /// the callers without frame pointers. It is at most 65,528, and only for x86-64 and arm64.
    pub stack_bytes: Option<u32>,
    /// Whether the sampled programs are copied to the build-id cache at the end, so that they keep
    /// their names when they are rebuilt. That is `$PERF_BUILDID_DIR` or `~/.debug`. Off by default.
    pub cache_builds: bool,
    /// Whether to record where the kernel and the processes have their code, which readers need
    /// in order to name functions. On by default.
    pub mappings: bool,
    /// The size of each CPU's ring buffer, which is rounded up to a power of two of pages. By
    /// default 4 MiB, or less if no more may be locked.
    pub buffer_bytes: Option<usize>,
    /// Those of the events that `cpus` does not limit.
    pub(crate) on_every_cpu: Vec<Event>,
}

impl Options {
    /// The defaults for recording `events` of `target`.
    pub fn new(events: Vec<Event>, target: Target) -> Self {
        Self {
            events,
            target,
            pids: Vec::new(),
            tids: Vec::new(),
            stack_bytes: None,
            cache_builds: false,
            cpus: None,
            rate: None,
            call_chains: false,
            mappings: true,
            buffer_bytes: None,
            on_every_cpu: Vec::new(),
        }
    }

    /// The processes that the target names, or has threads of.
    pub(super) fn processes(&self) -> Vec<u32> {
        let owners = self
            .tids
            .iter()
            .filter_map(|&tid| crate::scope::process_of(tid, "thread").ok());
        let all: std::collections::BTreeSet<_> = match self.target {
            Target::System => return Vec::new(),
            Target::Workload(pid) => return vec![pid],
            Target::Tasks => owners.chain(self.pids.iter().copied()).collect(),
        };
        all.into_iter().collect()
    }
}
