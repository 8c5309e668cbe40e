//! What a file says about its events and about the machine that recorded it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_event_open_sys::bindings as abi;
use rustc_hash::FxHashMap;

use super::bytes::{Cursor, text, until_nul};
use super::record::{kind, misc};
use super::{Format, Layout, tracing};

/// The numbers of the feature sections.
pub(crate) mod feature {
    pub(crate) const TRACING_DATA: u8 = 1;
    pub(crate) const BUILD_ID: u8 = 2;
    pub(crate) const HOSTNAME: u8 = 3;
    pub(crate) const OS_RELEASE: u8 = 4;
    pub(crate) const ARCH: u8 = 6;
    pub(crate) const CPU_COUNTS: u8 = 7;
    pub(crate) const EVENT_NAMES: u8 = 12;
    pub(crate) const DIRECTORY: u8 = 24;
    pub(crate) const BPF_PROGRAMS: u8 = 25;
    pub(crate) const BPF_BTF: u8 = 26;

    /// The sections that [`Metadata`](super::Metadata) takes in.
    pub(crate) const READ: [u8; 5] = [TRACING_DATA, BUILD_ID, OS_RELEASE, ARCH, EVENT_NAMES];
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
    pub(super) layout: Layout,
}

impl EventInfo {
    /// Whether it is a tracepoint. If so and it has no format, the file has lost that.
    pub fn is_tracepoint(&self) -> bool {
        self.tracepoint.is_some()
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
    pub(crate) build_ids: FxHashMap<PathBuf, Vec<u8>>,
    positions: FxHashMap<u64, usize>,
}

impl Metadata {
    pub(super) fn add_event(&mut self, attr: Cursor<'_>, mut ids: Cursor<'_>) -> Option<()> {
        if self.events.len() == MAX_EVENTS {
            return None;
        }
        let mut start = attr;
        let (kind, _size, config) = (start.u32()?, start.u32()?, start.u64()?);
        self.events.push(EventInfo {
            name: provisional_name(kind, config),
            format: None,
            tracepoint: (kind == abi::PERF_TYPE_TRACEPOINT).then_some(config),
            layout: Layout::of_attr(attr)?,
        });
        while let Some(id) = ids.u64() {
            self.positions.insert(id, self.events.len() - 1);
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
                    self.positions.get(&id).copied().or(otherwise)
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
                if event.name == provisional_name(abi::PERF_TYPE_TRACEPOINT, id) {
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
        let path = OsStr::from_bytes(path).into();
        self.build_ids.insert(path, id[..length].to_vec());
        Some(())
    }
}

/// Names lie at a file's end, so a truncated one has only numbers.
fn provisional_name(kind: u32, config: u64) -> String {
    match (kind, config) {
        (abi::PERF_TYPE_HARDWARE, 0) => "cycles".to_owned(),
        (abi::PERF_TYPE_SOFTWARE, 0) => "cpu-clock".to_owned(),
        (abi::PERF_TYPE_TRACEPOINT, id) => format!("tracepoint {id}"),
        _ => format!("type {kind}, config {config:#x}"),
    }
}
