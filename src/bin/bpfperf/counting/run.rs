//! One count of `bpfperf stat`, from its start to its report.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfperf::counter::{Counter, Reading};
use bpfperf::workload::{Supervisor, Wake};

use super::output::Output;
use super::report::{Report, View};
use crate::loading::Filters;

/// A count that is under way.
pub struct Run<'a> {
    pub counter: Counter,
    pub filters: &'a mut Filters,
    pub view: View,
    pub start: Instant,
    pub deadline: Option<Instant>,
}

impl Run<'_> {
    /// Starts to count after `delay`, unless the count ends before.
    pub fn delay(&mut self, supervisor: &mut Supervisor, delay: Duration) -> Result<()> {
        let due = self.start + delay;
        let wake = supervisor.wait(Some(self.deadline.map_or(due, |end| end.min(due))))?;
        self.start = Instant::now();
        if wake == Wake::Deadline && self.start >= due {
            self.counter.enable()?;
        }
        Ok(())
    }

    fn report(&mut self, reading: &Reading, elapsed: Duration) -> Report {
        let mut report = self.view.report(reading, elapsed, self.start);
        report.warnings.extend(self.filters.warnings());
        report
    }

    /// Gives the report, and the time that it covers.
    pub fn count_once(&mut self, supervisor: &mut Supervisor) -> Result<(Report, Duration)> {
        supervisor.wait(self.deadline)?;
        self.counter.disable()?;
        let elapsed = self.start.elapsed();
        Ok((self.report(&self.counter.read()?, elapsed), elapsed))
    }

    pub fn count_intervals(
        &mut self,
        supervisor: &mut Supervisor,
        output: &mut Output,
        interval: NonZeroU32,
        most: Option<NonZeroU32>,
    ) -> Result<()> {
        let (start, interval, deadline) = (self.start, milliseconds(interval), self.deadline);
        let mut previous = None;
        let (mut last, mut due, mut printed) = (Duration::ZERO, start, 0);
        loop {
            // Ticks keep to the grid, and those that were overslept are left out.
            while due <= start + last {
                due += interval;
            }
            let wake = supervisor.wait(Some(deadline.map_or(due, |end| end.min(due))))?;
            let now = start.elapsed();
            let reading = self.counter.read()?;
            let step = previous.map_or_else(|| reading.clone(), |before| reading.since(&before));
            let report = self.report(&step, now.saturating_sub(last));
            output.interval(now, &report)?;
            (previous, last, printed) = (Some(reading), now, printed + 1);
            let enough = most.is_some_and(|count| printed == u64::from(count.get()));
            if wake != Wake::Deadline || enough || deadline.is_some_and(|end| end <= start + now) {
                return Ok(());
            }
        }
    }
}

pub fn milliseconds(count: NonZeroU32) -> Duration {
    Duration::from_millis(count.get().into())
}
