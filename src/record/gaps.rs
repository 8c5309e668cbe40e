//! Keeps a recording's events on the online CPUs, and writes down when a CPU ran without them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::time::ClockId;

use super::buffer::perf_clock;
use super::processor::Processor;
use super::sources::Sources;
use super::synth::tasks;
use super::{Options, Target, Warning};
use crate::cpu::hotplug::Hotplug;
use crate::cpu::{CpuId, CpuSet};
use crate::error::Result;
use crate::sys::{clock, nanoseconds};

pub(super) struct Gaps {
    pub(super) hotplug: Hotplug,
    target: Target,
    /// The processes whose descendants are recorded, unless all are.
    roots: Vec<u32>,
    mappings: bool,
    /// When the CPUs were last looked at.
    checked: Instant,
    /// The CPUs whose events could not be opened, and since when.
    failed: BTreeMap<CpuId, Instant>,
    totals: BTreeMap<CpuId, Duration>,
}

impl Gaps {
    /// Call it once the trackers run, and before the sampling starts.
    pub(super) fn start(options: &Options, sources: &mut Sources) -> Result<Self> {
        let hotplug = Hotplug::start(sources)?;
        let checked = Instant::now();
        Ok(Self {
            hotplug,
            target: options.target,
            roots: options.processes(),
            mappings: options.mappings,
            checked,
            failed: sources.failed.iter().map(|cpu| (cpu, checked)).collect(),
            totals: BTreeMap::new(),
        })
    }

    /// Opens the events of CPUs that have come online, if any have.
    pub(super) fn check(&mut self, sources: &mut Sources, processor: &mut Processor) -> Result<()> {
        let now = Instant::now();
        if self.hotplug.has_changed() {
            self.sync(sources, processor)?;
        }
        self.checked = now;
        Ok(())
    }

    fn sync(&mut self, sources: &mut Sources, processor: &mut Processor) -> Result<()> {
        // A workload's events need no reopening, so they miss nothing where they had a buffer.
        let buffered = sources.buffers.keys().copied();
        let unbroken: CpuSet = buffered.filter(|_| self.target != Target::System).collect();
        self.hotplug.sync(vec![sources])?;
        for cpu in &sources.failed {
            self.failed.entry(cpu).or_insert(self.checked);
        }
        let mut starts = Vec::new();
        for gap in self.hotplug.take_gaps() {
            if !unbroken.contains(gap.cpu) && !self.failed.contains_key(&gap.cpu) {
                let start = gap.end.checked_sub(gap.at_most).unwrap_or(self.checked);
                starts.push((gap.cpu, start));
            }
        }
        starts.extend(
            self.failed
                .extract_if(.., |&cpu, _| !sources.failed.contains(cpu)),
        );
        if !starts.is_empty() {
            processor.out.time = self.write(&starts, processor);
            self.describe_tasks(&starts.iter().map(|start| start.0).collect(), processor);
            processor.out.time = 0;
        }
        Ok(())
    }

    /// Writes gaps that last from the given times until now. Returns the time of their records.
    pub(super) fn write(&mut self, starts: &[(CpuId, Instant)], processor: &mut Processor) -> u64 {
        // The monotonic clock is close to perf's, if that cannot be read.
        let end = perf_clock().unwrap_or_else(|| nanoseconds(clock(ClockId::Monotonic)));
        for &(cpu, start) in starts {
            let length = start.elapsed();
            processor.out.gap(cpu.get(), end, length);
            *self.totals.entry(cpu).or_default() += length;
        }
        end
    }

    /// A process that started during a gap would have no name and no code for the rest of its life.
    fn describe_tasks(&self, cpus: &CpuSet, processor: &mut Processor) {
        let is_recorded = |pid| match self.target {
            Target::System => true,
            _ => self
                .roots
                .iter()
                .any(|&root| tasks::descends_from(pid, root)),
        };
        let all = tasks::processes().into_iter();
        let ours = tasks::proc_is_ours();
        for pid in all.filter(|&pid| ours && tasks::ran_on(pid, cpus) && is_recorded(pid)) {
            tasks::threads(pid).for_each(|(_, comm)| processor.out.comm(&comm));
            if self.mappings {
                processor.describe_mappings(pid);
            }
        }
    }

    /// Ends the gaps that are still open. Call it before the events are stopped.
    pub(super) fn close(&mut self, sources: &mut Sources, processor: &mut Processor) -> Result<()> {
        self.sync(sources, processor)?;
        if !self.failed.is_empty() {
            let failed = Vec::from_iter(std::mem::take(&mut self.failed));
            self.write(&failed, processor);
            processor
                .summary
                .warnings
                .push(Warning::NewCpus(sources.failed.clone()));
        }
        Ok(())
    }

    pub(super) fn warnings(self) -> impl Iterator<Item = Warning> {
        (self.totals.into_iter()).map(|(cpu, at_most)| Warning::Gap { cpu, at_most })
    }
}
