//! What makes a recording less than complete.

use std::fmt;
use std::path::PathBuf;

use crate::cpu::CpuSet;

/// Something that a user of the results should know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// This many records did not fit into the ring buffers.
    Lost(u64),
    /// The kernel keeps its addresses from this process.
    HiddenAddresses,
    /// BPF programs are missing from the recording, for this reason.
    NoPrograms(String),
    /// This event was recorded in user space only, for lack of privilege.
    UserSpaceOnly(String),
    /// These CPUs came online during the recording.
    NewCpus(CpuSet),
    /// The file ends early.
    Truncated,
    /// The file's writer was stopped before it could complete the header.
    Unfinished,
    /// The records stop making sense at some point.
    Damaged,
    /// This many records were too short for their type, or belong to no event.
    Malformed(u64),
    /// This many records came too late in the file to be put in time order.
    OutOfOrder(u64),
    /// The file does not say where the kernel lay.
    NoKernelMapping,
    /// The running kernel is not the recorded one.
    OtherKernel,
    /// This file is not the one that was mapped during the recording.
    OtherBuild(PathBuf),
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lost(count) => write!(
                f,
                "{count} events were lost; record with larger buffers (-m) or fewer events"
            ),
            Self::HiddenAddresses => f.write_str(
                "kernel addresses are hidden, so kernel functions and BPF programs have no names; \
                 that takes CAP_SYSLOG, and the sysctl kernel.kptr_restrict below 2",
            ),
            Self::NoPrograms(why) => write!(f, "BPF programs are left out: {why}"),
            Self::UserSpaceOnly(event) => write!(
                f,
                "{event} is sampled in user space only; the kernel takes CAP_PERFMON, \
                 or the sysctl kernel.perf_event_paranoid at 1 or lower"
            ),
            Self::NewCpus(cpus) => write!(
                f,
                "CPUs that came online during the recording are not in it: {cpus}"
            ),
            Self::Truncated => f.write_str("the file is truncated; only what is whole was read"),
            Self::Unfinished => f.write_str(
                "the recording was never finished, so the file is truncated; \
                 only what is whole was read",
            ),
            Self::Damaged => f.write_str("the file is damaged; it was read up to the damage"),
            Self::Malformed(count) => write!(f, "{count} malformed records were skipped"),
            Self::OutOfOrder(count) => write!(f, "{count} records are out of time order"),
            Self::NoKernelMapping => f.write_str(
                "kernel functions have no names: the recording was made with kernel addresses \
                 hidden, or by `sched record` without -g",
            ),
            Self::OtherKernel => f.write_str(
                "the recorded kernel is not the running one, so its functions have no names",
            ),
            Self::OtherBuild(path) => write!(
                f,
                "{} has changed since the recording, so its functions have no names",
                path.display()
            ),
        }
    }
}
