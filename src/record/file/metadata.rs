//! What a file says about its events and about the machine that recorded it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_event_open_sys::bindings as abi;
use rustc_hash::FxHashMap;

use super::bytes::{Cursor, text, until_nul};
use super::lines::Lines;
use super::record::{kind, misc};
use super::{Format, Layout, Mode, Outage, tracing};
use crate::event::names::name_of;

/// The numbers of the feature sections.
pub(crate) mod feature {
    pub(crate) const TRACING_DATA: u8 = 1;
    pub(crate) const BUILD_ID: u8 = 2;
    pub(crate) const HOSTNAME: u8 = 3;
    pub(crate) const OS_RELEASE: u8 = 4;
    pub(crate) const ARCH: u8 = 6;
    pub(crate) const CPU_COUNTS: u8 = 7;
    pub(crate) const COMMAND_LINE: u8 = 11;
    pub(crate) const EVENT_NAMES: u8 = 12;
    pub(crate) const DIRECTORY: u8 = 24;
    pub(crate) const BPF_PROGRAMS: u8 = 25;
    pub(crate) const BPF_BTF: u8 = 26;

    /// The sections that [`Metadata`](super::Metadata) takes in.
    pub(crate) const READ: [u8; 10] = [
        HOSTNAME,
        COMMAND_LINE,
        BPF_PROGRAMS,
        BPF_BTF,
        TRACING_DATA,
        BUILD_ID,
        OS_RELEASE,
        ARCH,
        CPU_COUNTS,
        EVENT_NAMES,
    ];
}

/// The most events that a file may have. A kernel has a few thousand tracepoints.
const MAX_EVENTS: usize = 65_536;
const MAX_NAME: usize = 256;

/// One recorded event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventInfo {
    /// Its name, such as `cycles:u` or `sched:sched_switch`.
    pub name: String,
    /// For a tracepoint, its fields.
    pub format: Option<Format>,
    tracepoint: Option<u64>,
    pub(crate) layout: Layout,
    /// How many times it was opened: once for each CPU, if it watched CPUs.
    pub(crate) instances: usize,
}

impl EventInfo {
    /// Whether it is a tracepoint. If so and it has no format, the file has lost that.
    pub fn is_tracepoint(&self) -> bool {
        self.tracepoint.is_some()
    }

    /// Whether its samples have call chains.
    pub fn has_call_chains(&self) -> bool {
        self.layout.has(abi::PERF_SAMPLE_CALLCHAIN)
    }

    /// Whether its samples have times.
    pub fn has_times(&self) -> bool {
        self.layout.has(abi::PERF_SAMPLE_TIME)
    }
}

/// A file's events and origin. In pipe mode it fills up as the first records are read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Metadata {
    /// The recorded events.
    pub events: Vec<EventInfo>,
    /// The recording kernel's release.
    pub os_release: Option<String>,
    /// The recording machine's architecture.
    pub arch: Option<String>,
    /// The recording machine's name.
    pub hostname: Option<String>,
    /// The recorder's arguments.
    pub command_line: Vec<String>,
    /// One more than the highest id of a CPU that was present.
    pub present_cpus: Option<u32>,
    pub(crate) lines: Lines,
    /// A path has several if containers had different files there.
    pub(crate) build_ids: FxHashMap<PathBuf, Vec<Vec<u8>>>,
    /// How many CPUs were online at the start.
    pub online_cpus: Option<u32>,
    /// It grows as the file is read, ahead of the records that have been put in time order.
    pub(crate) outages: Vec<Outage>,
    positions: FxHashMap<u64, usize>,
}

impl Metadata {
    pub(super) fn add_event(&mut self, attr: Cursor<'_>, mut ids: Cursor<'_>) -> Option<()> {
        if self.events.len() == MAX_EVENTS {
            return None;
        }
        let mut start = attr;
        let (kind, _size, config) = (start.u32()?, start.u32()?, start.u64()?);
        let layout = Layout::of_attr(attr)?;
        self.events.push(EventInfo {
            name: name_from_attr(kind, config, layout.flags),
            instances: ids.rest.len() / 8,
            format: None,
            tracepoint: (kind == abi::PERF_TYPE_TRACEPOINT).then_some(config),
            layout,
        });
        while let Some(id) = ids.u64() {
            self.positions.insert(id, self.events.len() - 1);
        }
        Some(())
    }

    pub(super) fn event_with_id(&self, id: u64) -> Option<usize> {
        self.positions.get(&id).copied()
    }

    /// Takes in an `EVENT_UPDATE` record, by which pipe mode names events.
    pub(super) fn update_event(&mut self, mut bytes: Cursor<'_>) -> Option<()> {
        const NAME: u64 = 2;
        if let (NAME, Some(event)) = (bytes.u64()?, self.event_with_id(bytes.u64()?)) {
            self.events[event].name = text(bytes.rest);
        }
        Some(())
    }

    /// The position of the event that wrote a record. `None` for a sample that no event claims.
    pub(super) fn event_of(&self, kind: u32, record: &[u8]) -> Option<usize> {
        match &self.events[..] {
            [] => None,
            [first, _, ..] if kind < kind::ATTR => match first.layout.id(kind, record) {
                None | Some(0) => Some(0),
                Some(id) => {
                    let otherwise = (kind != kind::SAMPLE).then_some(0);
                    self.event_with_id(id).or(otherwise)
                }
            },
            _ => Some(0),
        }
    }

    /// Takes in a feature section. `None` if it is damaged.
    pub(super) fn add_feature(&mut self, number: u8, mut bytes: Cursor<'_>) -> Option<()> {
        match number {
            feature::TRACING_DATA => self.add_formats(tracing::parse(bytes.rest)?),
            feature::BUILD_ID => {
                while !bytes.rest.is_empty() {
                    self.add_build_id(&mut bytes)?;
                }
            }
            feature::OS_RELEASE => self.os_release = Some(text(bytes.block32()?)),
            feature::ARCH => self.arch = Some(text(bytes.block32()?)),
            feature::CPU_COUNTS => {
                (self.present_cpus, self.online_cpus) = (bytes.u32(), bytes.u32());
            }
            feature::HOSTNAME => self.hostname = Some(text(bytes.block32()?)),
            feature::COMMAND_LINE => {
                let words = (0..bytes.u32()?).map(|_| bytes.block32().map(text));
                self.command_line = words.collect::<Option<_>>()?;
            }
            feature::BPF_PROGRAMS => self.lines.add_programs(bytes)?,
            feature::BPF_BTF => self.lines.add_btf(bytes)?,
            feature::EVENT_NAMES => {
                let (count, attr_size) = (bytes.u32()?, bytes.u32()?);
                for event in self.events.iter_mut().take(count as usize) {
                    bytes.take(attr_size.into())?;
                    let ids = bytes.u32()?;
                    event.name = text(bytes.block32()?);
                    bytes.take(u64::from(ids) * 8)?;
                }
            }
            _ => {}
        }
        Some(())
    }

    fn add_formats(&mut self, formats: Vec<Format>) {
        let by_id: FxHashMap<_, _> = formats.into_iter().map(|f| (f.id, f)).collect();
        for event in &mut self.events {
            let Some(id) = event.tracepoint else { continue };
            if let Some(format) = by_id.get(&id) {
                if event.name == name_from_attr(abi::PERF_TYPE_TRACEPOINT, id, 0) {
                    event.name = format.name.chars().take(MAX_NAME).collect();
                }
                event.format = Some(format.clone());
            }
        }
    }

    /// Takes in one entry of the build-id section, which has the shape of a record.
    pub(super) fn add_build_id(&mut self, bytes: &mut Cursor<'_>) -> Option<()> {
        let (_kind, misc, size) = (bytes.u32()?, bytes.u16()?, bytes.u16()?);
        let (_pid, id) = (bytes.u32()?, bytes.take(24)?);
        let path = until_nul(bytes.take(size.checked_sub(36)?.into())?);
        let length = match misc & misc::BUILD_ID_SIZE {
            0 => 20,
            _ => id[20].min(20).into(),
        };
        let (path, id) = (OsStr::from_bytes(path).into(), id[..length].to_vec());
        if !Mode::of(misc).is_guest() {
            let ids = self.build_ids.entry(path).or_default();
            if ids.last() != Some(&id) {
                ids.push(id);
            }
        }
        Some(())
    }
}

/// An event's name for a file that has none, as when it is old, truncated or in pipe mode.
fn name_from_attr(kind: u32, config: u64, flags: u64) -> String {
    // A generic event of a hybrid CPU has its PMU's number in the upper half.
    let (pmu, generic) = match kind {
        abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE => (config >> 32, config & 0xffff_ffff),
        _ => (0, config),
    };
    let name = match kind {
        abi::PERF_TYPE_TRACEPOINT => return format!("tracepoint {config}"),
        abi::PERF_TYPE_RAW => Some(format!("r{config:x}")),
        ..abi::PERF_TYPE_RAW => name_of(kind, generic),
        _ => None,
    };
    let name = name.unwrap_or_else(|| format!("type {kind}, config {generic:#x}"));
    // Bits 4 to 6 exclude user space, the kernel and the hypervisor. Bits 15 and 16 are precise_ip.
    let excluded = flags >> 4 & 7;
    let levels = (0..).zip("ukh".chars());
    let levels = levels.filter(|(bit, _)| excluded != 0 && excluded >> bit & 1 == 0);
    let modifiers: String = (levels.map(|level| level.1))
        .chain((0..flags >> 15 & 3).map(|_| 'p'))
        .collect();
    match pmu {
        0 if modifiers.is_empty() => name,
        0 => format!("{name}:{modifiers}"),
        _ => format!("pmu{pmu}/{name}/{modifiers}"),
    }
}
