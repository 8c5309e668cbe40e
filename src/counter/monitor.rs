//! What all loaded BPF programs cost, interval by interval.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::{Counter, Program, Reading, Row, Target, Usage};
use crate::error::Result;
use crate::event::Event;
use crate::sys;

/// Events are counted for this many programs at most, the busiest ones.
const MAX_PROFILED: usize = 32;
/// A counter keeps its programs loaded, so it lets go of one that has not run for this many intervals.
const MAX_IDLE: u32 = 3;

/// What one program did in one interval.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Activity {
    /// The kernel's id for it.
    pub id: u32,
    /// See [`Program::name`].
    pub name: String,
    /// See [`Program::type_name`].
    pub type_name: &'static str,
    /// Its runs in the interval.
    pub usage: Usage,
    /// Its events, if they were counted for it.
    pub counts: Option<Row>,
    /// Why they cannot be.
    pub obstacle: Option<String>,
}

/// Watches every loaded program. The kernel's statistics are on while it lives, and no longer,
/// however its process ends.
#[derive(Debug)]
pub struct Monitor {
    _statistics: OwnedFd,
    events: Vec<Event>,
    /// Each program's totals at the last look, and for how many intervals it had not run.
    seen: BTreeMap<u32, (Usage, u32)>,
    looked: Instant,
    /// The profiled programs, their counter and its last reading.
    profile: Option<(Vec<u32>, Counter, Reading)>,
    obstacles: BTreeMap<u32, String>,
    /// The programs that this monitor's counters consist of.
    own: BTreeSet<u32>,
}

impl Monitor {
    /// Starts the first interval. `events` are counted in each run, which makes the runs slower.
    pub fn start(events: &[Event]) -> Result<Self> {
        let mut monitor = Self {
            _statistics: sys::bpf::enable_statistics()?,
            events: events.to_vec(),
            seen: BTreeMap::new(),
            looked: Instant::now(),
            profile: None,
            obstacles: BTreeMap::new(),
            own: BTreeSet::new(),
        };
        monitor.sample()?;
        // Attaching took a while, which is no part of the first interval.
        monitor.sample().map(|_| monitor)
    }

    /// Ends an interval and starts the next. Gives its length, and the programs, the busiest first.
    pub fn sample(&mut self) -> Result<(Duration, Vec<Activity>)> {
        let mut programs = Program::all()?;
        programs.retain(|program| !self.own.contains(&program.id()));
        let mut counts = BTreeMap::new();
        if let Some((ids, counter, last)) = &mut self.profile {
            let before = std::mem::replace(last, counter.read()?);
            counts.extend(ids.iter().copied().zip(last.since(&before).rows));
        }
        let length = self.looked.elapsed();
        self.looked += length;
        let (earlier, mut all) = (std::mem::take(&mut self.seen), Vec::new());
        for program in programs {
            let (id, total) = (program.id(), program.usage()?);
            let (before, idle) = earlier.get(&id).copied().unwrap_or_default();
            let usage = Usage {
                runs: total.runs - before.runs,
                time: total.time.saturating_sub(before.time),
                skipped: total.skipped - before.skipped,
            };
            self.seen
                .insert(id, (total, if usage.runs > 0 { 0 } else { idle + 1 }));
            let activity = Activity {
                id,
                name: program.name().to_owned(),
                type_name: program.type_name(),
                usage,
                counts: counts.remove(&id),
                obstacle: self.obstacles.get(&id).cloned(),
            };
            all.push((activity, program));
        }
        all.sort_by_key(|(activity, _)| std::cmp::Reverse(activity.usage.time));
        let (activities, programs) = all.into_iter().unzip();
        if !self.events.is_empty() {
            self.choose(programs)?;
        }
        Ok((length, activities))
    }

    /// Moves the counter to those of `programs` that run, if it is not on them.
    fn choose(&mut self, mut programs: Vec<Program>) -> Result<()> {
        programs.retain(|program| {
            if let Err(why) = program.attach_point() {
                self.obstacles.insert(program.id(), why.to_string());
            }
            self.seen[&program.id()].1 <= MAX_IDLE && !self.obstacles.contains_key(&program.id())
        });
        programs.truncate(MAX_PROFILED);
        programs.sort_by_key(Program::id);
        let ids: Vec<_> = programs.iter().map(Program::id).collect();
        if self.profile.as_ref().is_some_and(|own| own.0 == ids) {
            return Ok(());
        }
        self.profile = None;
        let before = sys::bpf::program_ids()?;
        let mut counter = self.open(&programs);
        if counter.is_err() {
            // Only trying shows which of them the kernel refuses.
            programs.retain(|program| {
                let refusal = self.open(std::slice::from_ref(program)).err();
                self.obstacles
                    .extend(refusal.map(|why| (program.id(), why.to_string())));
                !self.obstacles.contains_key(&program.id())
            });
            counter = self.open(&programs);
        }
        let is_own =
            |new: &&Program| !before.contains(&new.id()) && new.name().starts_with("bpfperf_");
        self.own
            .extend(Program::all()?.iter().filter(is_own).map(Program::id));
        if let Some(mut counter) = counter? {
            counter.enable()?;
            let start = counter.read()?;
            self.profile = Some((programs.iter().map(Program::id).collect(), counter, start));
        }
        Ok(())
    }

    fn open(&self, programs: &[Program]) -> Result<Option<Counter>> {
        let copies = programs
            .iter()
            .map(Program::from_fd)
            .collect::<Result<_>>()?;
        let open = || Counter::open(&self.events, &Target::Programs(copies));
        (!programs.is_empty()).then(open).transpose()
    }
}
