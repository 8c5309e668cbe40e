//! What the kernel announces of tasks and their code, read live and in time order.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::Duration;

use perf_event_open_sys::bindings as abi;
use rustix::time::ClockId;

use super::attrs::task_attr;
use super::buffer::decoded;
use super::file::Body;
use crate::cpu::hotplug::{CpuEvents, Heartbeat, Heartbeats, Hotplug, Opened};
use crate::cpu::notices::Unwatched;
use crate::cpu::{CpuId, CpuSet};
use crate::error::{Context, Result};
use crate::event::{Attr, PerfEvent, Scope};
use crate::sys::ring::Ring;

/// For each CPU. Every user may lock this much.
const BUFFER: usize = 256 << 10;
/// A record with the longest path.
const LARGEST_RECORD: usize = 4096 + 128;

/// Events that share a ring buffer, by the place of the first.
struct Trackers {
    attr: Attr,
    rings: BTreeMap<Scope, (Ring, Vec<PerfEvent>)>,
    /// Records that have been taken from the rings.
    batch: Vec<u8>,
}

impl Trackers {
    fn open(&mut self, scopes: impl IntoIterator<Item = Scope>, bytes: usize) -> Result<()> {
        let mut shared: Option<&mut (Ring, Vec<PerfEvent>)> = None;
        for scope in scopes {
            let event = match PerfEvent::open("dummy:u", &self.attr, scope) {
                Err(ended) if ended.errno() == Some(libc::ESRCH) => continue,
                event => event?,
            };
            if let Some((_, events)) = &mut shared {
                event.set_output(&events[0])?;
                events.push(event);
            } else {
                let pages = bytes.div_ceil(rustix::param::page_size());
                let ring = Ring::map(event.as_fd(), pages).context("map the ring buffers")?;
                shared = Some(self.rings.entry(scope).or_insert((ring, vec![event])));
            }
        }
        Ok(())
    }
}

impl CpuEvents for Trackers {
    fn heartbeats(&mut self, cpus: &CpuSet) -> Result<Heartbeats> {
        let mut heartbeats = Heartbeats::new();
        for cpu in cpus {
            if let Some((_, events)) = self.rings.get(&Scope::Cpu(cpu)) {
                let [_, enabled, generation] = events[0].read()?;
                heartbeats.insert(
                    cpu,
                    Heartbeat {
                        enabled,
                        generation,
                    },
                );
            }
        }
        Ok(heartbeats)
    }

    fn reopen(&mut self, cpu: CpuId) -> Result<Opened> {
        if let Some((mut ring, _)) = self.rings.remove(&Scope::Cpu(cpu)) {
            ring.drain(&mut self.batch);
        }
        match self.open([Scope::Cpu(cpu)], BUFFER) {
            Err(error) if error.errno() == Some(libc::ENODEV) => Ok(Opened::Offline),
            opened => opened.map(|()| Opened::Events),
        }
    }
}

/// Forks, execs, exits and mappings. A [`Body::Lost`] stands where some may be missing.
pub(crate) struct SideBand {
    trackers: Trackers,
    hotplug: Option<Hotplug>,
    unwatched: Option<Unwatched>,
    /// Collected and not yet taken, the latest first.
    records: Vec<(Duration, Body<'static>)>,
}

impl SideBand {
    fn new(inherit: bool) -> Self {
        let mut attr = task_attr(true);
        attr.set_disabled(0);
        attr.set_inherit(inherit.into());
        attr.set_use_clockid(1);
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.read_format = (abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_ID).into();
        let (rings, batch) = Default::default();
        Self {
            trackers: Trackers { attr, rings, batch },
            hotplug: None,
            unwatched: None,
            records: Vec::new(),
        }
    }

    /// Of all tasks.
    pub(crate) fn of_system() -> Result<Self> {
        let mut all = Self::new(false);
        all.hotplug = Some(Hotplug::start(&mut all.trackers)?);
        Ok(all)
    }

    /// Of these threads, and with `inherit` of the tasks that they start.
    pub(crate) fn of_threads(tids: &[u32], inherit: bool) -> Result<Self> {
        let mut all = Self::new(inherit);
        if inherit {
            // The kernel maps a ring buffer for inherited events only if they are on one CPU.
            let online = CpuSet::online()?;
            let possible = CpuSet::possible()?;
            let offline: CpuSet = possible
                .iter()
                .filter(|&cpu| !online.contains(cpu))
                .collect();
            let mut open = |cpus: &CpuSet, bytes| {
                cpus.iter().try_for_each(|cpu| {
                    let scopes = tids.iter().map(|&tid| Scope::TaskOnCpu(tid, cpu));
                    all.trackers.open(scopes, bytes)
                })
            };
            open(&online, BUFFER / 2)?;
            // A user's allowance of locked memory grows only with the online CPUs.
            if open(&offline, BUFFER / 16).is_err() {
                all.trackers.rings.retain(
                    |scope, _| matches!(scope, Scope::TaskOnCpu(_, cpu) if online.contains(*cpu)),
                );
                all.unwatched = Some(Unwatched::new(offline)?);
            }
        } else {
            for &tid in tids {
                all.trackers.open([Scope::Task(tid)], BUFFER / 4)?;
            }
        }
        Ok(all)
    }

    /// Takes in what the kernel has announced.
    pub(crate) fn collect(&mut self) {
        let now = || crate::sys::clock(ClockId::Monotonic);
        if let Some(hotplug) = &mut self.hotplug
            && hotplug.has_changed()
        {
            // If this fails it is tried again.
            let failed = hotplug.sync(vec![&mut self.trackers]).is_err();
            let gaps = hotplug.take_gaps();
            if failed || !gaps.is_empty() {
                let longest = gaps.iter().map(|gap| gap.at_most).max().unwrap_or_default();
                let times = [now().saturating_sub(longest), now()];
                self.records.extend(times.map(|time| (time, Body::Lost(0))));
            }
        }
        if self.unwatched.as_mut().is_some_and(Unwatched::may_have_run) {
            self.records.push((now(), Body::Lost(0)));
        }
        let mut batch = std::mem::take(&mut self.trackers.batch);
        for (ring, _) in self.trackers.rings.values_mut() {
            let (start, time) = (batch.len(), now());
            ring.drain(&mut batch);
            // The kernel tells of a loss only with its next record, which may never come.
            if batch.len() - start + LARGEST_RECORD > ring.size() {
                self.records.push((time, Body::Lost(0)));
            }
        }
        for record in decoded(&batch) {
            let time = Duration::from_nanos(record.origin.time);
            self.records
                .extend(record.body.of_tasks().map(|body| (time, body)));
        }
        self.records
            .sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    }

    /// The next record up to `time`, by the monotonic clock, with its own time.
    pub(crate) fn next(&mut self, time: Duration) -> Option<(Duration, Body<'static>)> {
        self.records.pop_if(|(at, _)| *at <= time)
    }
}
