//! Counting without BPF, by reading perf events.

use std::collections::BTreeMap;

use super::count::{Count, Raw};
use super::execs::Execs;
use super::reading::Row;
use super::request::{self, EventRequest};
use super::{Backend, Scope, Shortfall};
use crate::cpu::hotplug::{CpuEvents, Heartbeat, Heartbeats, Opened};
use crate::cpu::{CpuId, CpuSet, PerCpu};
use crate::error::Result;
use crate::event::{Event, PerfEvent};

/// With `from_exec` the scope is a held workload, whose exec enables its events.
pub(super) fn open(events: &[Event], scope: &Scope, from_exec: bool) -> Result<Box<dyn Backend>> {
    Ok(match scope {
        Scope::System | Scope::Cpus(_) => Box::new(OnCpus::new(events)?),
        _ => Box::new(OnTasks::open(events, scope, from_exec)?),
    })
}

fn read(event: &PerfEvent) -> Result<Raw> {
    Ok(Raw::new(event.read()?, 0))
}

/// Each event, opened for every thread. Such events follow their thread, and survive hotplug.
struct OnTasks {
    requests: Vec<EventRequest>,
    threads: Vec<Thread>,
    execs: Result<Execs>,
    enabled: bool,
}

struct Thread {
    tid: u32,
    /// For each request, an event for each type of core.
    events: Vec<Vec<PerfEvent>>,
    /// Its context switches at the last look, unless it had gone.
    switches: Option<u64>,
    slices: u64,
}

impl Thread {
    /// Notes whether the thread has run since the last look, which a coarse clock does not show.
    fn look(&mut self, counting: bool) {
        let status = std::fs::read(format!("/proc/{}/status", self.tid)).ok();
        let status = status.as_deref().map(String::from_utf8_lossy);
        let switches = status.as_deref().map(|status| {
            let counts = status
                .lines()
                .filter_map(|line| line.split_once("_ctxt_switches:"));
            counts
                .filter_map(|(_, n)| n.trim().parse::<u64>().ok())
                .sum()
        });
        let has_run = std::mem::replace(&mut self.switches, switches) != switches
            || status.is_some_and(|status| status.contains("\nState:\tR"));
        self.slices += u64::from(counting && has_run);
    }

    fn total(&self, request: usize) -> Result<Raw> {
        let events = self.events[request]
            .iter()
            .map(read)
            .collect::<Result<Vec<_>>>()?;
        Ok(Raw {
            slices: self.slices,
            ..Raw::over_cores(&events)
        })
    }
}

impl OnTasks {
    fn open(events: &[Event], scope: &Scope, from_exec: bool) -> Result<Self> {
        let mut requests: Vec<_> = events.iter().map(EventRequest::new).collect();
        let mut threads = Vec::new();
        let tids = crate::scope::threads(scope)?;
        let execs = Execs::watch(scope, &tids);
        for tid in tids {
            let mut leaders = request::Leaders::new();
            let open = |request: &mut EventRequest| {
                let mut attr = request.event.counting_attr();
                attr.set_disabled(1);
                attr.set_inherit(matches!(scope, Scope::Processes(_)).into());
                attr.set_enable_on_exec(from_exec.into());
                request.open_for_thread(attr, tid, &mut leaders)
            };
            match requests.iter_mut().map(open).collect::<Result<_>>() {
                Err(ended) if ended.errno() == Some(libc::ESRCH) => {}
                events => threads.push(Thread {
                    tid,
                    events: events?,
                    switches: Some(0),
                    slices: 0,
                }),
            }
        }
        Ok(Self {
            requests,
            threads,
            execs,
            enabled: from_exec,
        })
    }

    fn look(&mut self) {
        for thread in &mut self.threads {
            thread.look(self.enabled);
        }
    }
}

impl Backend for OnTasks {
    fn cpu_events(&mut self) -> Vec<&mut dyn CpuEvents> {
        Vec::new()
    }

    fn shortfalls(&self) -> Result<BTreeMap<Shortfall, u64>> {
        Ok(match &self.execs {
            Ok(execs) => execs.shortfalls(),
            Err(why) => [(Shortfall::UnseenExecs(why.to_string()), 1)].into(),
        })
    }

    fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        // The caller may be among the threads, so the look is kept out of the counted time.
        if enabled {
            self.look();
        }
        let mut events = self
            .threads
            .iter()
            .flat_map(|thread| &thread.events)
            .flatten();
        // A group runs while its leader does, so that starts last and stops first.
        if enabled {
            events.rev().try_for_each(PerfEvent::enable)?;
        } else {
            events.try_for_each(PerfEvent::disable)?;
        }
        if !enabled {
            self.look();
        }
        self.enabled = enabled;
        Ok(())
    }

    fn rows(&mut self) -> Result<Vec<Row>> {
        if self.enabled {
            self.look();
        }
        let counts = self.requests.iter().enumerate().map(|(index, request)| {
            let totals = self
                .threads
                .iter()
                .map(|thread| Ok((thread.tid, thread.total(index)?)));
            Ok(Count::per_task(request, totals.collect::<Result<_>>()?))
        });
        Ok(vec![Row::new("", counts.collect::<Result<_>>()?)])
    }
}

/// Each event, opened on every CPU. They keep running while the counter is disabled, because a
/// disabled event cannot be told from one that hotplug has killed.
struct OnCpus {
    wanted: Vec<EventRequest>,
    cpus: PerCpu<OneCpu>,
    enabled: bool,
}

struct OneCpu {
    slots: Vec<Slot>,
    generation: u64,
}

#[derive(Default)]
struct Slot {
    event: Option<PerfEvent>,
    last: Raw,
    total: Raw,
    /// Nanoseconds for which any event in this slot has run.
    alive: u64,
}

impl OnCpus {
    fn new(events: &[Event]) -> Result<Self> {
        Ok(Self {
            wanted: events.iter().map(EventRequest::new).collect(),
            cpus: PerCpu::from_fn(&CpuSet::possible()?, |_| OneCpu {
                slots: events.iter().map(|_| Slot::default()).collect(),
                generation: 0,
            }),
            enabled: false,
        })
    }
}

impl OneCpu {
    fn advance(&mut self, counting: bool, online: bool) -> Result<Option<Heartbeat>> {
        let mut heartbeat = None;
        for slot in &mut self.slots {
            slot.total.slices += u64::from(counting && online);
            let Some(event) = &slot.event else { continue };
            let now = read(event)?;
            let step = now - std::mem::replace(&mut slot.last, now);
            if counting {
                slot.total = slot.total + step;
            }
            slot.alive += step.enabled;
            heartbeat.get_or_insert(Heartbeat {
                enabled: slot.alive,
                generation: self.generation,
            });
        }
        Ok(heartbeat)
    }
}

impl CpuEvents for OnCpus {
    // All CPUs are read: one that has gone offline still gives its last counts.
    fn heartbeats(&mut self, online: &CpuSet) -> Result<Heartbeats> {
        let mut heartbeats = Heartbeats::new();
        for (cpu, state) in self.cpus.iter_mut() {
            let heartbeat = state.advance(self.enabled, online.contains(cpu))?;
            heartbeats.extend(heartbeat.map(|heartbeat| (cpu, heartbeat)));
        }
        Ok(heartbeats)
    }

    fn reopen(&mut self, cpu: CpuId) -> Result<Opened> {
        let Some(state) = self.cpus.get_mut(cpu) else {
            return Ok(Opened::Offline);
        };
        for slot in &mut state.slots {
            (slot.event, slot.last) = (None, Raw::default());
        }
        let (outcome, opened) = request::open_on(&mut self.wanted, cpu)?;
        for (slot, event) in state.slots.iter_mut().zip(opened) {
            slot.event = event;
        }
        state.generation += 1;
        Ok(outcome)
    }
}

impl Backend for OnCpus {
    fn cpu_events(&mut self) -> Vec<&mut dyn CpuEvents> {
        vec![self]
    }

    fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        self.enabled = enabled;
        Ok(())
    }

    fn rows(&mut self) -> Result<Vec<Row>> {
        let counts = self.wanted.iter().enumerate().map(|(event, wanted)| {
            Count::per_cpu(wanted, self.cpus.map(|cpu| cpu.slots[event].total))
        });
        Ok(vec![Row::new("", counts.collect())])
    }
}
