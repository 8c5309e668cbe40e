//! One event's count, and how its parts add up.

use std::ops::{Add, Sub};
use std::time::Duration;

use super::request::EventRequest;
use crate::cpu::{CpuId, CpuSet, PerCpu};
use crate::event::Event;

/// One event's count.
#[derive(Clone, Debug)]
pub struct Count {
    request: EventRequest,
    parts: Parts,
}

/// Each part is multiplexed on its own, so each is scaled on its own.
#[derive(Clone, Debug)]
enum Parts {
    Cpus(PerCpu<Raw>),
    Tasks(Vec<(u32, Raw)>),
}

impl Count {
    pub(super) fn per_cpu(request: &EventRequest, totals: PerCpu<Raw>) -> Self {
        let (request, parts) = (request.clone(), Parts::Cpus(totals));
        Self { request, parts }
    }

    pub(super) fn per_task(request: &EventRequest, totals: Vec<(u32, Raw)>) -> Self {
        let (request, parts) = (request.clone(), Parts::Tasks(totals));
        Self { request, parts }
    }

    /// Adds or subtracts a count of the same counter.
    pub(super) fn merge(&self, other: &Self, add: bool) -> Self {
        let raw = |a: Raw, b: Raw| if add { a + b } else { a - b };
        let parts = match (&self.parts, &other.parts) {
            (Parts::Cpus(a), Parts::Cpus(b)) => Parts::Cpus(a.combine(b, raw)),
            (Parts::Tasks(a), Parts::Tasks(b)) => {
                Parts::Tasks(a.iter().zip(b).map(|(a, b)| (a.0, raw(a.1, b.1))).collect())
            }
            (parts, _) => parts.clone(),
        };
        let request = self.request.clone();
        Self { request, parts }
    }

    /// The event.
    pub fn event(&self) -> &Event {
        &self.request.event
    }

    /// The count on all CPUs, also those that have since gone offline.
    pub fn total(&self) -> Amount {
        match &self.parts {
            Parts::Cpus(totals) => self.on_cpus(&totals.iter().map(|(cpu, _)| cpu).collect()),
            Parts::Tasks(tasks) => self.of_tasks(tasks),
        }
    }

    fn of_tasks(&self, tasks: &[(u32, Raw)]) -> Amount {
        let tasks: Vec<_> = tasks.iter().map(|task| task.1).collect();
        // Time in which no event ran may have been spent on a core that lacks it.
        let elsewhere = tasks.iter().any(|task| task.running < task.enabled);
        let unseen = tasks.iter().all(|task| task.enabled == 0);
        Amount::of(&tasks, self.request.refused && (elsewhere || unseen))
    }

    /// The threads that existed when a direct counter of tasks was opened. Other counters have none.
    pub fn threads(&self) -> impl Iterator<Item = u32> {
        self.tasks().iter().map(|task| task.0)
    }

    /// The count of one of the [`threads`](Self::threads), with the tasks that it has started since.
    pub fn of_thread(&self, tid: u32) -> Option<Amount> {
        let at = self
            .tasks()
            .binary_search_by_key(&tid, |task| task.0)
            .ok()?;
        Some(self.of_tasks(&self.tasks()[at..=at]))
    }

    fn tasks(&self) -> &[(u32, Raw)] {
        match &self.parts {
            Parts::Tasks(tasks) => tasks,
            Parts::Cpus(_) => &[],
        }
    }

    /// The CPUs on which the event was counted for some time.
    pub fn cpus(&self) -> CpuSet {
        self.cpus_where(|part| part != Raw::default())
    }

    /// The CPUs that lack the event. On hybrid CPUs, one type of core can.
    pub fn lacking(&self) -> &CpuSet {
        &self.request.lacking
    }

    /// The CPUs on which the event never got a hardware counter. A sum estimates their share from
    /// the other CPUs.
    pub fn never_scheduled(&self) -> CpuSet {
        self.cpus_where(|part| part.unscheduled() > 0)
    }

    fn cpus_where(&self, holds: impl Fn(Raw) -> bool) -> CpuSet {
        let Parts::Cpus(totals) = &self.parts else {
            return CpuSet::default();
        };
        let found = totals
            .iter()
            .filter(|&(cpu, &part)| holds(part) && !self.lacking().contains(cpu));
        found.map(|(cpu, _)| cpu).collect()
    }

    /// The count on one CPU. Direct counting of tasks does not tell CPUs apart, and gives
    /// [`Value::NotCounted`].
    pub fn on(&self, cpu: CpuId) -> Amount {
        self.on_cpus(&CpuSet::from_iter([cpu]))
    }

    /// The count on some CPUs; see [`on`](Self::on).
    pub fn on_cpus(&self, cpus: &CpuSet) -> Amount {
        let Parts::Cpus(totals) = &self.parts else {
            return Amount::of(&[], self.request.refused);
        };
        let parts = cpus.iter().filter_map(|cpu| Some((cpu, *totals.get(cpu)?)));
        let (without, with): (Vec<_>, Vec<_>) =
            parts.partition(|&(cpu, _)| self.lacking().contains(cpu));
        let with: Vec<_> = with.into_iter().map(|(_, part)| part).collect();
        let is_lacking = if with.iter().any(|&part| part != Raw::default()) {
            without.iter().any(|(_, part)| part.slices > 0)
        } else {
            !without.is_empty() || self.request.refused && self.cpus().is_empty()
        };
        Amount::of(&with, is_lacking)
    }
}

/// A number of events, and how well it was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Amount {
    /// The number, scaled up for the time in which the event had no hardware counter.
    pub value: Value,
    /// The number as it was counted, on the CPUs that have the event.
    pub raw: u64,
    /// For how long the event was to be counted.
    pub enabled: Duration,
    /// For how long it was.
    pub running: Duration,
}

impl Amount {
    fn of(parts: &[Raw], is_lacking: bool) -> Self {
        let sum = parts.iter().fold(Raw::default(), |sum, &part| sum + part);
        let scaled = parts
            .iter()
            .map(|part| scale(part.count, part.enabled, part.running));
        let scaled = scaled.fold(0, u64::saturating_add);
        let unscheduled: u64 = parts.iter().map(|part| part.unscheduled()).sum();
        // A coarse clock shows no time for a target that ran briefly.
        let within_a_clock_step = sum.enabled == 0 && sum.slices > 0;
        let value = if is_lacking {
            Value::NotSupported
        } else if sum.running == 0 && sum.count == 0 && !within_a_clock_step {
            Value::NotCounted
        } else {
            Value::Counted(scale(scaled, sum.enabled, sum.enabled - unscheduled))
        };
        Self {
            value,
            raw: sum.count,
            enabled: Duration::from_nanos(sum.enabled),
            running: Duration::from_nanos(sum.running),
        }
    }
}

/// What `count` would be over all of `whole`, having been counted for `part` of it.
fn scale(count: u64, whole: u64, part: u64) -> u64 {
    if part == 0 || part >= whole {
        return count;
    }
    let scaled = u128::from(count) * u128::from(whole) / u128::from(part);
    scaled.try_into().unwrap_or(u64::MAX)
}

/// A count, or why there is none. It prints as in `perf stat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Value {
    /// The event happened this often.
    Counted(u64),
    /// The target never ran, or never got a hardware counter.
    #[display("{}", "<not counted>")]
    NotCounted,
    /// This machine lacks the event, or [a CPU](Count::lacking) on which the target ran does.
    #[display("{}", "<not supported>")]
    NotSupported,
}

/// A count with its enabled and running nanoseconds, as the kernel gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Raw {
    pub count: u64,
    pub enabled: u64,
    pub running: u64,
    /// How often the target was seen to have run, with or without the event.
    pub slices: u64,
}

impl Raw {
    pub(super) fn new([count, enabled, running]: [u64; 3], slices: u64) -> Self {
        Self {
            count,
            enabled,
            running,
            slices,
        }
    }

    /// Joins the events that follow one thread over different cores. All are enabled for as long as
    /// the thread runs anywhere, and each runs only while it is on that event's cores.
    pub(super) fn over_cores(events: &[Self]) -> Self {
        let sum = events
            .iter()
            .fold(Self::default(), |sum, &event| sum + event);
        // They are read one by one. The shortest time keeps that from looking like multiplexing.
        let enabled = events.iter().map(|event| event.enabled).min().unwrap_or(0);
        Self::new([sum.count, enabled, sum.running.min(enabled)], 0)
    }

    /// The enabled time, if the event never got a hardware counter in it.
    fn unscheduled(self) -> u64 {
        if self.running == 0 && self.count == 0 {
            self.enabled
        } else {
            0
        }
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            count: operation(self.count, other.count),
            enabled: operation(self.enabled, other.enabled),
            running: operation(self.running, other.running),
            slices: operation(self.slices, other.slices),
        }
    }
}

/// The [`Raw`] of a `struct bpf_perf_event_value`, of which each skeleton has its own copy.
macro_rules! raw {
    ($value:expr, $slices:expr) => {
        $crate::counter::count::Raw::new([$value.counter, $value.enabled, $value.running], $slices)
    };
}
pub(super) use raw;

impl Add for Raw {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Raw {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::Value::{Counted, NotCounted, NotSupported};
    use super::*;

    fn request(lacking: &str) -> EventRequest {
        let mut request = EventRequest::new(&"cycles".parse().unwrap());
        (request.refused, request.lacking) = (!lacking.is_empty(), lacking.parse().unwrap());
        request
    }

    /// A CPU is its count, enabled time, running time and slices.
    #[rstest]
    #[case::whole(&[[7, 10, 10, 1]], "", Counted(7))]
    #[case::true_zero(&[[0, 10, 10, 1]], "", Counted(0))]
    #[case::each_cpu_scaled_alone(&[[100, 10, 5, 1], [1, 10, 10, 1]], "", Counted(201))]
    #[case::large(&[[1 << 60, 1 << 41, 1 << 40, 1]], "", Counted(1 << 61))]
    #[case::within_a_clock_step(&[[3, 0, 0, 1]], "", Counted(3))]
    #[case::zero_within_a_clock_step(&[[0, 0, 0, 1]], "", Counted(0))]
    #[case::never_scheduled(&[[0, 10, 0, 1]], "", NotCounted)]
    #[case::never_scheduled_on_one_cpu(&[[100, 10, 10, 1], [0, 10, 0, 1]], "", Counted(200))]
    #[case::never_ran(&[[0, 0, 0, 0]], "", NotCounted)]
    #[case::lacking(&[[0, 0, 0, 0]], "0", NotSupported)]
    #[case::lacking_where_it_ran(&[[0, 0, 0, 1], [4, 9, 9, 1]], "0", NotSupported)]
    #[case::lacking_where_it_never_ran(&[[0, 0, 0, 0], [4, 9, 9, 1]], "0", Counted(4))]
    fn value_over_cpus(#[case] parts: &[[u64; 4]], #[case] lacking: &str, #[case] expected: Value) {
        let cpus = format!("0-{}", parts.len() - 1).parse().unwrap();
        let totals = PerCpu::from_fn(&cpus, |cpu| {
            let [reading @ .., slices] = parts[cpu.get() as usize];
            Raw::new(reading, slices)
        });
        assert_eq!(
            Count::per_cpu(&request(lacking), totals).total().value,
            expected
        );
    }

    /// The first case has the shares of the run that perf's intel-hybrid.txt shows: 0.43% of the
    /// time on a P-core, and the rest on an E-core.
    #[rstest]
    #[case::on_both(&[[1_002_187, 10_000, 43], [601_499_463, 10_000, 9957]], "", Counted(602_501_650))]
    #[case::on_the_second_only(&[[0, 50, 0], [900, 50, 50]], "", Counted(900))]
    #[case::read_while_it_runs(&[[100, 50, 20], [300, 51, 31]], "", Counted(400))]
    #[case::multiplexed(&[[100, 80, 10], [300, 80, 30]], "", Counted(800))]
    #[case::also_where_it_is_lacking(&[[100, 50, 20]], "16-23", NotSupported)]
    #[case::never_where_it_is_lacking(&[[100, 50, 50]], "16-23", Counted(100))]
    fn value_of_a_thread_on_hybrid_cpus(
        #[case] events: &[[u64; 3]],
        #[case] lacking: &str,
        #[case] expected: Value,
    ) {
        let events: Vec<_> = events.iter().map(|&event| Raw::new(event, 0)).collect();
        let count = Count::per_task(&request(lacking), vec![(1, Raw::over_cores(&events))]);
        assert_eq!(count.total().value, expected);
    }
}
