//! Keeps CPU-wide events open on the online CPUs, and notes when they were not.
//!
//! When a CPU goes offline its events stop for good, yet read without error. The only sign is that
//! their enabled time stands still.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use super::reading::Gap;
use super::registry::Lock;
use crate::cpu::{CpuId, CpuSet, PerCpu};
use crate::error::{Error, Result};
use crate::event::{self, Attr, Event, PerfEvent};

/// Longer than a step of the coarsest clock that perf can run on, a jiffy at 100 Hz.
const CLOCK_STEP: Duration = Duration::from_millis(20);

/// A sign of life from one CPU's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pulse {
    /// Nanoseconds enabled, over all generations.
    pub enabled: u64,
    /// Changes when the events are replaced, by whichever process.
    pub generation: u64,
}

/// What came of opening events on a CPU.
pub(super) enum Opened {
    Events,
    /// The CPU has none of these events.
    Nothing,
    /// The CPU is on its way down, or not yet fully up.
    Offline,
}

/// Some events, each opened once for every CPU.
pub(super) trait CpuEvents {
    /// Brings the totals of `cpus` up to date. A CPU with no open events has no pulse.
    fn pulses(&mut self, cpus: &CpuSet) -> Result<PerCpu<Option<Pulse>>>;

    /// Replaces the events of `cpu`, if it has any, by new ones.
    fn reopen(&mut self, cpu: CpuId) -> Result<Opened>;

    /// Keeps other processes from reopening these events.
    fn lock(&self) -> Result<Option<Lock>> {
        Ok(None)
    }
}

/// An event, and whether some CPU has turned out to lack it.
#[derive(Clone)]
pub(super) struct Wanted {
    pub event: Event,
    pub refused: bool,
}

impl Wanted {
    pub(super) fn all(events: &[Event]) -> Vec<Self> {
        let wanted = |event| Self {
            event,
            refused: false,
        };
        events.iter().cloned().map(wanted).collect()
    }

    /// `None` if the event is not supported there.
    pub(super) fn open(&mut self, attr: &Attr, scope: event::Scope) -> Result<Option<PerfEvent>> {
        match PerfEvent::open(self.event.name(), attr, scope) {
            Err(Error::Unsupported { .. }) => {
                self.refused = true;
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }
}

/// Opens all that `cpu` has of `events`.
pub(super) fn open_on(
    events: &mut [Wanted],
    cpu: CpuId,
) -> Result<(Opened, Vec<Option<PerfEvent>>)> {
    let opened: Result<Vec<_>> = events
        .iter_mut()
        .map(|wanted| wanted.open(&wanted.event.counting_attr(), event::Scope::Cpu(cpu)))
        .collect();
    match opened {
        Ok(opened) if opened.iter().all(Option::is_none) => Ok((Opened::Nothing, opened)),
        Ok(opened) => Ok((Opened::Events, opened)),
        Err(error) if error.errno() == Some(libc::ENODEV) => Ok((Opened::Offline, Vec::new())),
        Err(error) => Err(error),
    }
}

/// The last time at which nothing was being missed on a CPU, and why.
#[derive(Clone, Copy)]
enum Seen {
    /// With the generation of the events that stopped when the CPU went, if it had any.
    Offline(Instant, Option<u64>),
    Counting(Instant, Pulse),
    WithoutEvents,
}

impl Seen {
    /// The most that can have been missed from then until `pulse`, if anything.
    fn missed(self, pulse: Option<Pulse>) -> Option<Duration> {
        match (self, pulse) {
            (Self::WithoutEvents, _) => None,
            (Self::Counting(_, then), Some(now)) if then.generation == now.generation => None,
            (Self::Counting(at, then), Some(now)) => {
                let counted = Duration::from_nanos(now.enabled.saturating_sub(then.enabled));
                Some(at.elapsed().saturating_sub(counted))
            }
            (Self::Offline(at, _) | Self::Counting(at, _), _) => Some(at.elapsed()),
        }
    }

    fn then_offline(self, now: Instant) -> Self {
        let stopped = match self {
            Self::Offline(_, stopped) => stopped,
            Self::Counting(_, pulse) => Some(pulse.generation),
            Self::WithoutEvents => None,
        };
        Self::Offline(now, stopped)
    }

    /// Whether the events behind `pulse` are known to have stopped with their CPU.
    fn saw_the_end_of(self, pulse: Pulse) -> bool {
        matches!(self, Self::Offline(_, stopped) if stopped == Some(pulse.generation))
    }
}

/// The state of a counter's sets of events on each of its CPUs.
pub(super) struct Tracker {
    wanted: CpuSet,
    /// The online CPUs at the last settling, unless that left something to do.
    settled: Option<CpuSet>,
    announced: BTreeSet<CpuId>,
    sets: Vec<BTreeMap<CpuId, Seen>>,
    gaps: BTreeMap<CpuId, Duration>,
}

impl Tracker {
    pub(super) fn new(wanted: CpuSet, sets: usize) -> Self {
        let start = Seen::Offline(Instant::now(), None);
        Self {
            sets: vec![wanted.iter().map(|cpu| (cpu, start)).collect(); sets],
            wanted,
            settled: None,
            announced: BTreeSet::new(),
            gaps: BTreeMap::new(),
        }
    }

    /// The CPUs on which events belong. Opening one on any other CPU fails at best.
    fn countable(&self) -> Result<CpuSet> {
        let online = CpuSet::online()?;
        let wanted = online.iter().filter(|&cpu| self.wanted.contains(cpu));
        Ok(wanted.collect())
    }

    /// Notes CPUs that have come online. They may be gone again by now.
    pub(super) fn expect(&mut self, onlined: Vec<CpuId>) {
        self.announced.extend(onlined);
    }

    /// Whether no CPU has come or gone since the last settling.
    pub(super) fn is_unchanged(&mut self) -> bool {
        let now = Instant::now();
        let same = |cpus| self.settled == Some(cpus);
        let unchanged = self.announced.is_empty() && self.countable().is_ok_and(same);
        if unchanged {
            for seen in self.sets.iter_mut().flat_map(BTreeMap::values_mut) {
                if let Seen::Offline(at, _) = seen {
                    *at = now;
                }
            }
        }
        unchanged
    }

    /// Updates the totals, and reopens the events of every online CPU on which they do not run.
    pub(super) fn settle(&mut self, sets: Vec<&mut dyn CpuEvents>) -> Result<()> {
        let now = Instant::now();
        self.settled = None;
        let online = self.countable()?;
        let mut complete = true;
        for (events, cpus) in sets.into_iter().zip(&mut self.sets) {
            let pulses = revive(events, &online, cpus)?;
            for (&cpu, seen) in cpus {
                let pulse = pulses.get(cpu).copied().flatten();
                let (missed, next) = match pulse {
                    _ if !online.contains(cpu) => {
                        let came_and_went = self.announced.contains(&cpu);
                        let missed = seen.missed(None).filter(|_| came_and_went);
                        (missed, seen.then_offline(now))
                    }
                    Some(pulse) => (seen.missed(Some(pulse)), Seen::Counting(now, pulse)),
                    None if matches!(seen, Seen::WithoutEvents) => continue,
                    // It is between up and down, and may have been running tasks until just now.
                    None => {
                        complete = false;
                        let announced = self.announced.contains(&cpu);
                        (seen.missed(None).filter(|_| announced), *seen)
                    }
                };
                *seen = next;
                if let Some(missed) = missed {
                    let longest = self.gaps.entry(cpu).or_default();
                    // perf's clock can run ahead of ours, but this repair was certainly missed.
                    *longest = missed.max(now.elapsed()).max(*longest);
                }
            }
        }
        self.announced.clear();
        self.settled = complete.then_some(online);
        Ok(())
    }

    /// The gaps found since the last call.
    pub(super) fn take_gaps(&mut self) -> Vec<Gap> {
        let end = Instant::now();
        let gap = |(cpu, at_most)| Gap { cpu, at_most, end };
        let gaps = std::mem::take(&mut self.gaps);
        gaps.into_iter().map(gap).collect()
    }
}

/// Reopens what has stopped, and returns the pulses after that.
fn revive(
    events: &mut dyn CpuEvents,
    online: &CpuSet,
    seen: &mut BTreeMap<CpuId, Seen>,
) -> Result<PerCpu<Option<Pulse>>> {
    let (stopped, pulses) = find_stopped(events, online, seen, Duration::ZERO)?;
    if stopped.is_empty() {
        return Ok(pulses);
    }
    // Look again: another process may have been here first, or the clock may be coarse.
    let _lock = events.lock()?;
    for cpu in &find_stopped(events, &stopped, seen, CLOCK_STEP)?.0 {
        if let Opened::Nothing = events.reopen(cpu)? {
            seen.insert(cpu, Seen::WithoutEvents);
        }
    }
    events.pulses(online)
}

fn find_stopped(
    events: &mut dyn CpuEvents,
    cpus: &CpuSet,
    seen: &BTreeMap<CpuId, Seen>,
    pause: Duration,
) -> Result<(CpuSet, PerCpu<Option<Pulse>>)> {
    let before = events.pulses(cpus)?;
    // A CPU that has no live events goes uncounted during the pause.
    let may_be_alive = |cpu| match before.get(cpu) {
        Some(&Some(pulse)) => !seen[&cpu].saw_the_end_of(pulse),
        _ => false,
    };
    if cpus.iter().any(may_be_alive) {
        thread::sleep(pause);
    }
    let after = events.pulses(cpus)?;
    let stopped = cpus.iter().filter(|&cpu| match after.get(cpu) {
        Some(Some(_)) => before.get(cpu) == after.get(cpu),
        _ => !matches!(seen[&cpu], Seen::WithoutEvents),
    });
    Ok((stopped.collect(), after))
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    /// Live events of the second generation, on a clock that moves in jiffies.
    struct Coarse(Instant);

    impl CpuEvents for Coarse {
        fn pulses(&mut self, cpus: &CpuSet) -> Result<PerCpu<Option<Pulse>>> {
            let jiffies = u64::try_from(self.0.elapsed().as_millis() / 10).unwrap();
            let pulse = Pulse {
                enabled: jiffies * 10_000_000,
                generation: 2,
            };
            Ok(PerCpu::from_fn(cpus, |_| Some(pulse)))
        }

        fn reopen(&mut self, _: CpuId) -> Result<Opened> {
            panic!("live events were replaced")
        }
    }

    #[rstest]
    #[case::never_seen(None)]
    #[case::reopened_by_another_user(Some(1))]
    fn live_events_on_a_coarse_clock_are_kept(#[case] stopped: Option<u64>) {
        let online: CpuSet = "3".parse().unwrap();
        let offline = Seen::Offline(Instant::now(), stopped);
        let mut seen = online.iter().map(|cpu| (cpu, offline)).collect();
        let pulses = revive(&mut Coarse(Instant::now()), &online, &mut seen).unwrap();
        assert!(matches!(pulses.values().next(), Some(Some(_))));
    }
}
