//! Opening the events that a counter was asked for.

use std::collections::BTreeMap;
use std::path::Path;

use perf_event_open_sys::bindings::PERF_TYPE_RAW;

use crate::cpu::hotplug::Opened;
use crate::cpu::{CpuId, CpuSet};
use crate::error::{Error, Result};
use crate::event::pmu::{self, CorePmu};
use crate::event::{Attr, Event, PerfEvent, Role, Scope};

/// The leaders of the group that is being opened. A group cannot span the PMUs of a hybrid CPU, so
/// each of those has its own.
pub(super) type Leaders = BTreeMap<(Option<u32>, Scope), PerfEvent>;

/// An event, and where it has turned out to be lacking.
#[derive(Clone, Debug)]
pub(super) struct EventRequest {
    pub event: Event,
    /// Whether it is lacking anywhere.
    pub refused: bool,
    pub lacking: CpuSet,
    /// Empty, unless the CPUs are hybrid and it is a hardware event.
    pmus: Vec<CorePmu>,
}

impl EventRequest {
    pub(super) fn new(event: &Event) -> Self {
        let pmus = event
            .is_hardware()
            .then(|| CorePmu::hybrid(Path::new(pmu::ROOT)));
        Self {
            event: event.clone(),
            refused: false,
            lacking: CpuSet::default(),
            pmus: pmus.unwrap_or_default(),
        }
    }

    /// `None` if the event is not supported there. The first of a group that is, leads it.
    fn open(
        &self,
        attr: &Attr,
        place: (Option<u32>, Scope),
        leaders: &mut Leaders,
    ) -> Result<Option<PerfEvent>> {
        let leader = leaders.get(&place);
        let event = match self.event.open(attr, place.1, leader) {
            Err(Error::Unsupported { .. }) => return Ok(None),
            opened => opened?,
        };
        if leader.is_none() && self.event.role != Role::Alone {
            leaders.insert(place, event.try_clone()?);
        }
        Ok(Some(event))
    }

    fn leave_group(&self, leaders: &mut Leaders) {
        if self.event.role != Role::Member {
            leaders.clear();
        }
    }

    fn note_lacking(&mut self, cpus: impl IntoIterator<Item = CpuId>) {
        self.refused = true;
        self.lacking = self.lacking.iter().chain(cpus).collect();
    }

    /// Opens `attr` for `scope`, which is on `cpu`.
    fn open_on(
        &mut self,
        mut attr: Attr,
        cpu: CpuId,
        scope: Scope,
        leaders: &mut Leaders,
    ) -> Result<Option<PerfEvent>> {
        // The kernel finds the CPU's PMU by itself, except for a raw event on x86.
        let own = self.pmus.iter().find(|pmu| pmu.cpus.contains(cpu));
        if let Some(pmu) = own.filter(|_| attr.type_ == PERF_TYPE_RAW) {
            attr = pmu.select(attr);
        }
        let opened = self.open(&attr, (None, scope), leaders)?;
        if opened.is_none() {
            self.note_lacking([cpu]);
        }
        Ok(opened)
    }

    /// The events that follow a thread over all CPUs. At any time, at most one of them counts.
    pub(super) fn open_for_thread(
        &mut self,
        attr: Attr,
        tid: u32,
        leaders: &mut Leaders,
    ) -> Result<Vec<PerfEvent>> {
        self.leave_group(leaders);
        let (pmus, mut opened) = (self.pmus.clone(), Vec::new());
        if pmus.is_empty() {
            opened.extend(self.open(&attr, (None, Scope::Task(tid)), leaders)?);
            self.refused |= opened.is_empty();
        }
        for pmu in pmus {
            if let Some(event) = self.open(
                &pmu.select(attr),
                (Some(pmu.kind), Scope::Task(tid)),
                leaders,
            )? {
                opened.push(event);
                continue;
            }
            // Before Linux 6.6, only a CPU selects an Arm PMU for a named event.
            for cpu in &pmu.cpus {
                opened.extend(self.open_on(attr, cpu, Scope::TaskOnCpu(tid, cpu), leaders)?);
            }
            // Its CPUs are all offline. If they return, the count is not whole.
            self.refused |= pmu.cpus.is_empty();
        }
        Ok(opened)
    }
}

/// Opens all that `cpu` has of `events`.
pub(super) fn open_on(
    events: &mut [EventRequest],
    cpu: CpuId,
) -> Result<(Opened, Vec<Option<PerfEvent>>)> {
    let mut leaders = Leaders::new();
    let open = |request: &mut EventRequest| {
        request.leave_group(&mut leaders);
        if !request.event.belongs_on(cpu) {
            return Ok(None);
        }
        // Nothing may count before its filter is set, or before its group is whole.
        let mut attr = request.event.counting_attr();
        attr.set_disabled(1);
        request.open_on(attr, cpu, Scope::Cpu(cpu), &mut leaders)
    };
    let opened: Result<Vec<_>> = events.iter_mut().map(open).collect();
    for event in opened.iter().flatten().flatten().rev() {
        event.enable()?;
    }
    match opened {
        Ok(opened) if opened.iter().all(Option::is_none) => Ok((Opened::Nothing, opened)),
        Ok(opened) => Ok((Opened::Events, opened)),
        Err(error) if error.errno() == Some(libc::ENODEV) => Ok((Opened::Offline, Vec::new())),
        Err(error) => Err(error),
    }
}
