//! A recording's samples one by one, with the functions on their stacks.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use perf_event_open_sys::bindings as abi;

use super::chain::Chain;
use super::file::{
    Body, Contents, Extras, Metadata, Mode, Order, Origin, Reader, Record, Sample, SourceLine, kind,
};
use super::resolver::Resolver;
use super::symbols::Location;
use super::{Skipped, Warning};
use crate::error::Error;

/// A function, or the object around an address that has no name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Place {
    /// Whether it is in the kernel.
    pub kernel: bool,
    /// Whose code it is.
    pub mode: Mode,
    /// `None` if the recording maps nothing there.
    pub location: Option<Location>,
    /// The whole path of a process's file.
    pub path: Option<Arc<str>>,
    /// In a BPF program, if lines were asked for and the recording has them.
    pub line: Option<Arc<SourceLine>>,
}

/// An address on a stack.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Site {
    /// The sampled instruction, or a return address.
    pub address: u64,
    /// How far that lies from the start of its function, if that has a name.
    pub offset: u64,
    /// Its position in [`NamedSample::places`].
    pub place: usize,
}

/// A sample, with its names.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NamedSample<'a> {
    /// The sample as it was recorded.
    pub sample: &'a Sample<'a>,
    /// Its task, time and CPU. If tasks were not recorded, their ids are `u32::MAX`.
    pub origin: Origin,
    /// The thread's name at the time.
    pub command: &'a Arc<str>,
    /// The sampled address, then its callers if they were recorded. Never empty.
    pub stack: &'a [Site],
    /// Every place so far. A later sample's list starts with this one.
    pub places: &'a [Place],
    /// The events, and the machine.
    pub metadata: &'a Metadata,
}

/// Calls `visit` for each sample in time order, and keeps none. Functions are named from the files
/// and the kernel of this machine, where those are the recorded ones; BPF programs and their lines
/// from the recording itself.
pub fn for_each_sample<E: From<Error>>(
    path: impl AsRef<Path>,
    visit: impl FnMut(NamedSample<'_>) -> Result<(), E>,
) -> Result<Contents, E> {
    Namer::default().read(path.as_ref(), visit)
}

#[derive(Default)]
pub(super) struct Namer {
    pub(super) resolver: Resolver,
    /// How often each event was throttled.
    pub(super) throttled: BTreeMap<usize, u64>,
    pub(super) chain: Chain,
    skipped: BTreeMap<Skipped, u64>,
}

impl Namer {
    pub(super) fn read<E: From<Error>>(
        &mut self,
        path: &Path,
        mut visit: impl FnMut(NamedSample<'_>) -> Result<(), E>,
    ) -> Result<Contents, E> {
        let status = fs::metadata(path).ok().filter(fs::Metadata::is_file);
        (self.resolver.objects).set_recorded(status.and_then(|status| status.modified().ok()));
        let mut contents = Reader::open(path)?.for_each(Order::Time, |record, metadata| {
            let Body::Sample(sample) = &record.body else {
                self.follow(record, metadata);
                return Ok(());
            };
            let origin = self.walk(sample, record.origin, metadata);
            visit(NamedSample {
                sample,
                origin,
                command: &self.resolver.command(origin.tid),
                stack: &self.chain.sites,
                places: &self.resolver.places,
                metadata,
            })
        })?;
        let (warnings, cut) = (&mut contents.warnings, self.chain.cut_short);
        warnings.extend((self.skipped.iter()).map(|(&what, &count)| Warning::Skipped(what, count)));
        warnings.extend((cut > 0).then_some(Warning::ShortStacks(cut)));
        warnings.extend(self.resolver.warnings());
        Ok(contents)
    }

    fn follow(&mut self, record: &Record<'_>, metadata: &Metadata) {
        match (&record.body, record.kind) {
            (&Body::Throttle(event), _) => *self.throttled.entry(event).or_default() += 1,
            (_, kind::AUXTRACE) => self.skip(Skipped::HardwareTrace),
            (_, kind::CALLCHAIN_DEFERRED) => self.skip(Skipped::DeferredChains),
            (_, kind::STAT) => self.skip(Skipped::Counts),
            _ => self.resolver.follow(record, metadata),
        }
    }

    fn skip(&mut self, what: Skipped) {
        *self.skipped.entry(what).or_default() += 1;
    }

    /// Fills the chain.
    fn walk(&mut self, sample: &Sample<'_>, mut origin: Origin, metadata: &Metadata) -> Origin {
        let layout = &metadata.events[sample.event].layout;
        let mut extras = layout.extras(sample, metadata);
        // Without registers it is only the few bytes that our own call chains come with.
        let is_dwarf = layout.has(abi::PERF_SAMPLE_REGS_USER) && extras.user_stack.is_some();
        let walk = extras.walk(metadata);
        for (present, what) in [
            (is_dwarf && walk.is_none(), Skipped::UserStacks),
            (extras.has_branches, Skipped::BranchStacks),
            (layout.has(abi::PERF_SAMPLE_AUX), Skipped::HardwareTrace),
        ] {
            if present {
                self.skip(what);
            }
        }
        if layout.is_precise() && walk.is_none() {
            // The stack and the registers are those of a later instruction.
            extras = Extras::default();
        }
        if !layout.has(abi::PERF_SAMPLE_TID) {
            (origin.pid, origin.tid) = (u32::MAX, u32::MAX);
        }
        (self.chain).fill(
            sample,
            (extras, walk),
            origin.pid,
            &mut self.resolver,
            metadata,
        );
        origin
    }
}
