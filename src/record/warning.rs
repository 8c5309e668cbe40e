//! What makes a recording less than complete.

use std::path::PathBuf;
use std::time::Duration;

use crate::cpu::{CpuId, CpuSet};

/// Something that a user of the results should know.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Warning {
    /// This many records did not fit into the ring buffers.
    #[error("{0} events were lost; record with larger buffers (-m) or fewer events")]
    Lost(u64),
    /// The hardware dropped samples of an event.
    #[error("{count} samples of {event} were lost in the hardware")]
    #[non_exhaustive]
    Dropped {
        /// The event's name.
        event: String,
        /// The number of samples.
        count: u64,
    },
    /// A CPU ran unrecorded, as it does from coming online until its events are open.
    #[error(
        "CPU {cpu} went offline or came online, and was not recorded for up to {} ms",
        at_most.as_micros().div_ceil(1000)
    )]
    #[non_exhaustive]
    Gap {
        /// The CPU.
        cpu: CpuId,
        /// A bound on all such times together.
        at_most: Duration,
    },
    /// The kernel stopped the events of tasks that executed a set-user-id, set-group-id or
    /// unreadable program.
    #[error(
        "{tasks} tasks and their children were not recorded after their exec of {program:?}, \
         which is set-user-id, set-group-id or unreadable; -a records them"
    )]
    #[non_exhaustive]
    Detached {
        /// The program's name.
        program: String,
        /// The number of tasks.
        tasks: u64,
    },
    /// The file holds data of this kind, in this many records, which a profile does not use.
    #[error("{1} records hold data that only perf decodes: {0}")]
    Skipped(Skipped, u64),
    /// This many stacks were deeper than their copies.
    #[error(
        "{0} call chains lack their outermost callers, because too little of the stack was copied; record with a larger --call-graph dwarf,SIZE"
    )]
    ShortStacks(u64),
    /// The sampled programs could not be copied to the build-id cache, for this reason.
    #[error(
        "the sampled programs are not in the build-id cache, so they lose their names once they change: {0}"
    )]
    NotCached(String),
    /// The recording was made in a nested PID namespace, so tasks outside it have no names.
    #[error(
        "the recording was made in a PID namespace; the tasks outside it and the idle task are \
         all [outside], and their user functions have no names"
    )]
    OutsideTasks,
    /// The scheduler was recorded in a nested PID namespace, and its tracepoints give host ids.
    #[error(
        "the recording was made in a PID namespace; thread ids are the host's, and process ids \
         are not known"
    )]
    HostIds,
    /// `/proc` belongs to another PID namespace, so the tasks that existed are not described.
    #[error(
        "/proc belongs to another PID namespace, so tasks that were already running have no \
         names; mount this namespace's own"
    )]
    ForeignProc,
    /// Only some of the online CPUs were recorded, and so were only their migrations.
    #[error(
        "only some CPUs were recorded, so a delay can include time that its task spent on \
         another; `bpfperf sched record -C` follows tasks there"
    )]
    UnseenMigrations,
    /// This many waits for a CPU are left out, because the recording lacks a part of each.
    #[error("{0} delays are left out: they overlap lost events or unrecorded CPUs")]
    UnmeasuredDelays(u64),
    /// This many times began before the recording or before their task, and count as 0.
    #[error("{0} times began before the recording or before their task, and count as 0")]
    EarlierTimes(u64),
    /// A replay is shorter by this much, because it cuts long silences.
    #[error("the replay leaves out {} ms, by cutting each silence to one second", .0.as_millis())]
    CutSilences(Duration),
    /// The kernel keeps its addresses from this process.
    #[error(
        "kernel addresses are hidden, so kernel functions and BPF programs have no names; that \
         takes CAP_SYSLOG, and the sysctl kernel.kptr_restrict below 2"
    )]
    HiddenAddresses,
    /// BPF programs are missing from the recording, for this reason.
    #[error("BPF programs are left out: {0}")]
    NoPrograms(String),
    /// This event was recorded in user space only, for lack of privilege.
    #[error(
        "{0} is sampled in user space only; the kernel takes CAP_PERFMON, or the sysctl \
         kernel.perf_event_paranoid at 1 or lower"
    )]
    UserSpaceOnly(String),
    /// These CPUs came online, and their events could not be opened. Each has a [`Warning::Gap`].
    #[error("the events could not be opened on CPUs that came online: {0}")]
    NewCpus(CpuSet),
    /// The file ends early.
    #[error("the file is truncated; only what is whole was read")]
    Truncated,
    /// The file's writer was stopped before it could complete the header.
    #[error(
        "the recording was never finished, so the file is truncated; only what is whole was read"
    )]
    Unfinished,
    /// The records stop making sense at some point.
    #[error("the file is damaged; it was read up to the damage")]
    Damaged,
    /// This many records were too short for their type, or belong to no event.
    #[error("{0} malformed records were skipped")]
    Malformed(u64),
    /// This many records came too late in the file to be put in time order.
    #[error("{0} records are out of time order")]
    OutOfOrder(u64),
    /// The file does not say where the kernel lay.
    #[error(
        "kernel functions have no names: the recording was made with kernel addresses hidden, \
         or by `sched record` without -g"
    )]
    NoKernelMapping,
    /// The running kernel is not the recorded one.
    #[error("the recorded kernel is not the running one, so its functions have no names")]
    OtherKernel,
    /// This file is not the one that was mapped during the recording.
    #[error(
        "{0} has changed since the recording, or was a container's file, so its functions have \
         no names"
    )]
    OtherBuild(PathBuf),
    /// This file changed at about the time at which a short process ran it.
    #[error("{0} has changed just before or after it ran, so that run's functions have no names")]
    Overwritten(PathBuf),
    /// This file was mapped during the recording, and cannot be found or read.
    #[error("{0} cannot be found or read, so its functions have no names")]
    MissingFile(PathBuf),
}

/// Data that perf can record, and that a [`Profile`](super::Profile) does not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[non_exhaustive]
pub enum Skipped {
    /// Intel PT, Arm SPE and the like.
    #[error("a hardware trace (AUXTRACE), whose samples are not counted")]
    HardwareTrace,
    /// The copies of user stacks that `--call-graph dwarf` takes, unless they are of a 64-bit
    /// program on x86-64 or arm64.
    #[error("user stacks (--call-graph dwarf), so call chains lack user callers")]
    UserStacks,
    /// User call chains that the kernel wrote apart from their samples.
    #[error("deferred call chains, so call chains lack user callers")]
    DeferredChains,
    /// The last branches before a sample, from `-b` or `--call-graph lbr`.
    #[error("branch stacks (-b, --call-graph lbr)")]
    BranchStacks,
    /// The counts of `perf stat record`.
    #[error("the counts of `perf stat record`")]
    Counts,
}
