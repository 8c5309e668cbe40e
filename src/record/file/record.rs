//! Records, as readers see them.

use std::path::PathBuf;

use super::bytes::Cursor;

/// Record types. The kernel's are below 64; perf itself writes the others.
pub(crate) mod kind {
    pub(crate) const MMAP: u32 = 1;
    pub(crate) const LOST: u32 = 2;
    pub(crate) const COMM: u32 = 3;
    pub(crate) const EXIT: u32 = 4;
    pub(crate) const FORK: u32 = 7;
    pub(crate) const SAMPLE: u32 = 9;
    pub(crate) const MMAP2: u32 = 10;
    pub(crate) const KSYMBOL: u32 = 17;
    pub(crate) const BPF_EVENT: u32 = 18;
    pub(crate) const ATTR: u32 = 64;
    pub(crate) const TRACING_DATA: u32 = 66;
    pub(crate) const BUILD_ID: u32 = 67;
    pub(crate) const FINISHED_ROUND: u32 = 68;
    pub(crate) const AUXTRACE: u32 = 71;
    pub(crate) const FEATURE: u32 = 80;
    pub(crate) const COMPRESSED: u32 = 81;
    pub(crate) const COMPRESSED2: u32 = 83;
}

/// Bits of a record header's `misc` field.
pub(crate) mod misc {
    pub(crate) const MODE: u16 = 7;
    pub(crate) const KERNEL: u16 = 1;
    pub(crate) const USER: u16 = 2;
    /// A COMM caused by an exec; a FORK whose child does not share the parent's mappings.
    pub(crate) const EXEC: u16 = 1 << 13;
    pub(crate) const MMAP_DATA: u16 = 1 << 13;
    pub(crate) const MMAP_BUILD_ID: u16 = 1 << 14;
    pub(crate) const BUILD_ID_SIZE: u16 = 1 << 15;
}

/// perf's names for the types from 1 on.
const KERNEL_NAMES: &str = "MMAP LOST COMM EXIT THROTTLE UNTHROTTLE FORK READ SAMPLE MMAP2 AUX \
    ITRACE_START LOST_SAMPLES SWITCH SWITCH_CPU_WIDE NAMESPACES KSYMBOL BPF_EVENT CGROUP \
    TEXT_POKE AUX_OUTPUT_HW_ID CALLCHAIN_DEFERRED";

/// perf's names for the types from 64 on.
const TOOL_NAMES: &str = "ATTR EVENT_TYPE TRACING_DATA BUILD_ID FINISHED_ROUND ID_INDEX \
    AUXTRACE_INFO AUXTRACE AUXTRACE_ERROR THREAD_MAP CPU_MAP STAT_CONFIG STAT STAT_ROUND \
    EVENT_UPDATE TIME_CONV FEATURE COMPRESSED FINISHED_INIT COMPRESSED2 BPF_METADATA \
    SCHEDSTAT_CPU SCHEDSTAT_DOMAIN";

/// One record of a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record<'a> {
    /// The type number, such as 9 for a sample.
    pub kind: u32,
    /// The size in bytes, header included.
    pub size: usize,
    /// Who wrote it, when and where.
    pub origin: Origin,
    /// What it says.
    pub body: Body<'a>,
}

impl Record<'_> {
    /// What follows `PERF_RECORD_` in perf's name for this type, or `UNKNOWN`.
    pub fn name(&self) -> &'static str {
        let (names, first) = match self.kind {
            ..kind::ATTR => (KERNEL_NAMES, 1),
            _ => (TOOL_NAMES, kind::ATTR),
        };
        let position = self.kind.checked_sub(first);
        let name = position.and_then(|position| names.split(' ').nth(position as usize));
        name.unwrap_or("UNKNOWN")
    }
}

/// The task, time and CPU of a record, as far as its event asked for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The process that was running.
    pub pid: u32,
    /// The thread that was running.
    pub tid: u32,
    /// Nanoseconds on the kernel's perf clock. Synthesized records have 0.
    pub time: u64,
    /// The CPU's id.
    pub cpu: Option<u32>,
}

/// A record's content.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Body<'a> {
    /// An event fired.
    Sample(Sample<'a>),
    /// Something was mapped into an address space.
    Mapping(Mapping),
    /// A task got a name.
    Comm(Comm),
    /// A task was created.
    Fork(Task),
    /// A task ended.
    Exit(Task),
    /// This many records did not fit into a ring buffer.
    Lost(u64),
    /// Code appeared in the kernel or left it.
    Ksymbol(Ksymbol),
    /// A BPF program was loaded or unloaded.
    Bpf(BpfEvent),
    /// A type that is not decoded.
    Other,
}

/// One firing of an event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample<'a> {
    /// The event's position in [`Metadata::events`](super::Metadata::events).
    pub event: usize,
    /// The instruction that was running.
    pub at: Frame,
    /// How many events the sample stands for.
    pub period: u64,
    pub(crate) chain: Cursor<'a>,
    pub(crate) raw: Cursor<'a>,
}

impl Sample<'_> {
    /// The call chain, innermost frame first. It is empty unless chains were recorded.
    pub fn call_chain(&self) -> impl Iterator<Item = Frame> {
        // The highest values are markers, which say in what context the next frames lie.
        const FIRST_MARKER: u64 = 4095u64.wrapping_neg();
        const KERNEL_MARKER: u64 = 128u64.wrapping_neg();
        let (mut chain, mut kernel) = (self.chain, self.at.kernel);
        std::iter::from_fn(move || {
            loop {
                match chain.u64()? {
                    marker @ FIRST_MARKER.. => kernel = marker == KERNEL_MARKER,
                    address => return Some(Frame { address, kernel }),
                }
            }
        })
    }
}

/// A code address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The address.
    pub address: u64,
    /// Whether it lies in the kernel's address space.
    pub kernel: bool,
}

/// An MMAP or MMAP2 record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mapping {
    /// The process, or `u32::MAX` for the kernel.
    pub pid: u32,
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub length: u64,
    /// Where in the file it starts.
    pub offset: u64,
    /// The file, or a name in brackets.
    pub path: PathBuf,
    /// Whether it holds code.
    pub executable: bool,
    /// The file's build id, if the record has one.
    pub build_id: Option<Vec<u8>>,
}

impl Mapping {
    pub(crate) const KERNEL_PID: u32 = u32::MAX;
    /// How the kernel's own mapping is named. The symbol at its start follows.
    pub(crate) const KERNEL_NAME: &str = "[kernel.kallsyms]";
}

/// A COMM record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Comm {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// Its name from now on.
    pub name: String,
    /// Whether an exec gave the name.
    pub exec: bool,
}

/// A FORK or EXIT record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The parent's process.
    pub parent_pid: u32,
    /// The parent's thread.
    pub parent_tid: u32,
    /// Whether the task is older than the recording, so that its mappings follow as records.
    pub preexisting: bool,
}

/// A KSYMBOL record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ksymbol {
    /// Where the code starts.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// Whether it belongs to BPF; otherwise it is out-of-line code such as a kprobe's.
    pub bpf: bool,
    /// Whether the code is leaving.
    pub unregister: bool,
    /// Its name, as in kallsyms.
    pub name: String,
}

/// A `BPF_EVENT` record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BpfEvent {
    /// The program's id. Some kernels give 0 on unload.
    pub id: u32,
    /// The hash of its instructions.
    pub tag: [u8; 8],
    /// Whether it is leaving.
    pub unload: bool,
}
