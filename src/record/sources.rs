//! The perf events of a recording, and one ring buffer for each CPU that they all write to.
//!
//! A CPU-wide event ends when its CPU goes offline, so it is opened again when the CPU returns. A
//! workload's events live on. They are opened at the start for every possible CPU, since later they
//! could not reach the descendants that exist by then.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;

use perf_event_open_sys::bindings as abi;
use rustc_hash::FxHashMap;
use rustix::time::ClockId;

use super::attrs::{sampling_attr, task_attr, tracking_attr};
use super::buffer::Buffer;
use super::file::writer::Declaration;
use super::source::Source;
use super::{Options, Target, Warning};
use crate::cpu::hotplug::{CpuEvents, Heartbeat, Heartbeats, Opened};
use crate::cpu::{CpuId, CpuSet};
use crate::error::{Context, Error, Result};
use crate::event::{Attr, Event, PerfEvent, Scope};
use crate::sys::{self, perf::attr_bytes, ring::Ring};

const DEFAULT_BUFFER: usize = 4 << 20;
const MAX_BUFFER: usize = 1 << 30;
/// What every user may lock for each CPU, by the default of `perf_event_mlock_kb`.
const UNPRIVILEGED_BUFFER: usize = 512 << 10;

/// How often a process's threads are listed, for those that began while the others' events were opened.
const MAX_LISTINGS: usize = 8;

pub(super) struct Sources {
    pub(super) buffers: BTreeMap<CpuId, Buffer>,
    /// The sampled events in the user's order, then the tracker of tasks, then that of programs.
    list: Vec<Source>,
    buffer_bytes: usize,
    /// The file's header is written first. So an event that is opened later has its id replaced, in
    /// each record, by one that the header lists.
    pub(super) listed_ids: FxHashMap<u64, u64>,
    /// Whether a thread may have both events of its own and inherited ones.
    pub(super) may_have_twins: bool,
    /// The CPUs on which the last attempt to open the events failed.
    pub(super) failed: CpuSet,
    /// How often each CPU's events have been replaced.
    generations: BTreeMap<CpuId, u64>,
}

impl Sources {
    /// Opens everything, disabled.
    pub(super) fn open(options: &Options, warnings: &mut Vec<Warning>) -> Result<Self> {
        let (possible, online) = (CpuSet::possible()?, CpuSet::online()?);
        if let Some(chosen) = &options.cpus {
            chosen.check_possible()?;
            ensure!(
                chosen.iter().any(|cpu| online.contains(cpu)),
                "cannot record on CPUs {chosen}: the online ones are {online}"
            );
        }
        // Tasks and programs are tracked on all CPUs, wherever they are sampled.
        let programs = open_program_tracker(options.target, &possible, warnings)?;
        let mut sources = Vec::new();
        for event in &options.events {
            let chosen = options.cpus.as_ref();
            let chosen = chosen.filter(|_| !options.on_every_cpu.contains(event));
            let open = |event: &Event| {
                let attr = sampling_attr(event, options)?;
                Source::open(event, attr, options.target, chosen.unwrap_or(&possible))
            };
            let (mut opened, narrow) = (open(event), event.in_user_mode()?);
            let may_narrow = narrow != *event && options.target != Target::System;
            if may_narrow && matches!(opened, Err(Error::Permission { .. })) {
                opened = open(&narrow);
                warnings.push(Warning::UserSpaceOnly(event.name().to_owned()));
            }
            sources.push(opened?);
        }
        // Only its mappings show that a task's events have survived its exec.
        let tasks = task_attr(options.mappings || options.target != Target::System);
        sources.extend([
            Source::open(&tracker_event("dummy:u")?, tasks, options.target, &possible)?,
            programs,
        ]);
        let mut all = Self {
            buffers: BTreeMap::new(),
            list: sources,
            buffer_bytes: options.buffer_bytes.unwrap_or(DEFAULT_BUFFER),
            listed_ids: FxHashMap::default(),
            may_have_twins: false,
            failed: CpuSet::default(),
            generations: BTreeMap::new(),
        };
        ensure!(
            all.buffer_bytes <= MAX_BUFFER,
            "a ring buffer can have 1 GiB at most"
        );
        if options.target == Target::Tasks {
            all.follow_tasks(options)?;
        }
        let mut mapped = all.connect_all(&online);
        if mapped.is_err() && options.buffer_bytes.is_none() {
            all.buffers.clear();
            all.buffer_bytes = UNPRIVILEGED_BUFFER;
            mapped = all.connect_all(&online);
        }
        mapped.map(|()| all)
    }

    fn follow_tasks(&mut self, options: &Options) -> Result<()> {
        use crate::scope::{Scope, threads};
        ensure!(
            options.pids.len() + options.tids.len() > 0,
            "there are no tasks to record"
        );
        let mut opened = BTreeSet::new();
        let mut open = |scope: Scope| -> Result<bool> {
            let mut tids = threads(&scope)?;
            tids.retain(|&tid| opened.insert(tid));
            for &tid in &tids {
                let mut sources = self
                    .list
                    .iter_mut()
                    .filter(|own| own.target == Target::Tasks);
                sources
                    .try_for_each(|own| own.add(Some(tid), matches!(scope, Scope::Processes(_))))?;
            }
            Ok(!tids.is_empty())
        };
        let mut is_late = false;
        for &pid in &options.pids {
            open(Scope::Processes(vec![pid]))?;
            for _ in 1..MAX_LISTINGS {
                match open(Scope::Processes(vec![pid])) {
                    Ok(true) => is_late = true,
                    // That is a process that has ended.
                    Ok(false) | Err(Error::Invalid { .. }) => break,
                    Err(error) => return Err(error),
                }
            }
        }
        for &tid in &options.tids {
            open(Scope::Threads(vec![tid]))?;
        }
        self.may_have_twins = is_late || options.pids.len() + options.tids.len() > 1;
        for events in self.list.iter().flat_map(|source| source.events.values()) {
            let listed = events[0].id()?;
            for event in events {
                self.listed_ids.insert(event.id()?, listed);
            }
        }
        ensure!(
            !self.listed_ids.is_empty(),
            "the tasks to record have ended"
        );
        Ok(())
    }

    fn program_tracker(&self) -> &Source {
        &self.list[self.list.len() - 1]
    }

    fn connect_all(&mut self, online: &CpuSet) -> Result<()> {
        for cpu in online {
            match self.connect(cpu) {
                Err(error) if error.errno() != Some(libc::ENODEV) => return Err(error),
                // If the CPU has just gone, its return is noticed like any other.
                _ => {}
            }
        }
        Ok(())
    }

    /// Sends the records of a CPU's events to its buffer, which lasts while the CPU is offline.
    fn connect(&mut self, cpu: CpuId) -> Result<()> {
        let scope = match self.program_tracker().target {
            Target::System => Scope::Cpu(cpu),
            Target::Workload(pid) => Scope::TaskOnCpu(pid, cpu),
            // Any of them may end.
            Target::Tasks => Scope::TaskOnCpu(std::process::id(), cpu),
        };
        let buffer = match self.buffers.entry(cpu) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let owner = PerfEvent::open("events", &tracking_attr(), scope)?;
                let pages = self.buffer_bytes.div_ceil(rustix::param::page_size());
                let ring = match Ring::map(owner.as_fd(), pages.next_power_of_two()) {
                    Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                        Err(Error::permission(
                            "map ring buffers of this size",
                            "CAP_IPC_LOCK, a higher `ulimit -l`, \
                         or a higher sysctl kernel.perf_event_mlock_kb",
                        ))
                    }
                    ring => ring.context("map the ring buffers"),
                }?;
                entry.insert(Buffer {
                    ring,
                    owner,
                    half_full_since: None,
                })
            }
        };
        let mut events = self
            .list
            .iter()
            .filter_map(|source| source.events.get(&cpu))
            .flatten();
        events.try_for_each(|event| event.set_output(&buffer.owner))
    }

    /// Replaces a CPU's CPU-wide events. Returns whether it has all its events now.
    fn replace(&mut self, cpu: CpuId) -> Result<bool> {
        *self.generations.entry(cpu).or_default() += 1;
        let (mut fresh, mut complete) = (Vec::new(), true);
        // The tracker of programs is first, so that it stops if the CPU goes again meanwhile.
        for (position, source) in self.list.iter_mut().enumerate().rev() {
            if source.target == Target::System && source.cpus.contains(cpu) {
                source.events.remove(&cpu);
                let event = source.event.open(&source.attr, Scope::Cpu(cpu), None)?;
                self.listed_ids
                    .insert(event.id()?, source.ids.first().copied().unwrap_or(0));
                source.events.insert(cpu, vec![event]);
                fresh.extend(source.enabled.then_some(position));
            }
            complete &= source.events.contains_key(&cpu) == source.cpus.contains(cpu);
        }
        self.connect(cpu)?;
        // The trackers start before the sampled events, and those in the user's order.
        let trackers = self.list.len() - 2;
        fresh.sort_by_key(|&position| (position < trackers, position));
        for position in fresh {
            self.list[position].events[&cpu][0].enable()?;
        }
        Ok(complete)
    }

    pub(super) fn declarations(&self) -> Vec<Declaration> {
        let declare = |source: &Source| Declaration {
            name: source.event.name().to_owned(),
            // Older perfs want one read format in a file, and no sample here holds a counter.
            attr: attr_bytes(&Attr {
                read_format: 0,
                ..source.attr
            }),
            ids: source.ids.clone(),
        };
        self.list.iter().map(declare).collect()
    }

    pub(super) fn start_tracking(&mut self) -> Result<()> {
        self.list
            .iter_mut()
            .rev()
            .take(2)
            .try_for_each(Source::enable)
    }

    pub(super) fn start_sampling(&mut self) -> Result<()> {
        let sampled = self.list.len() - 2;
        self.list[..sampled].iter_mut().try_for_each(Source::enable)
    }

    pub(super) fn stop(&self) -> Result<()> {
        let mut all = self.list.iter().flat_map(Source::all);
        all.try_for_each(PerfEvent::disable)
    }
}

impl CpuEvents for Sources {
    fn heartbeats(&mut self, cpus: &CpuSet) -> Result<Heartbeats> {
        let tracker = self.program_tracker();
        let mut heartbeats = Heartbeats::new();
        for cpu in cpus.iter().filter(|cpu| self.buffers.contains_key(cpu)) {
            let enabled = match tracker.events.get(&cpu) {
                None => continue,
                Some(events) if tracker.target == Target::System => events[0].read::<2>()?[1],
                // Only tasks' events exist, and those never stop.
                Some(_) => sys::nanoseconds(sys::clock(ClockId::Monotonic)),
            };
            let generation = self.generations.get(&cpu).copied().unwrap_or(0);
            heartbeats.insert(
                cpu,
                Heartbeat {
                    enabled,
                    generation,
                },
            );
        }
        Ok(heartbeats)
    }

    /// A failure does not end the recording, which is whole on the other CPUs.
    fn reopen(&mut self, cpu: CpuId) -> Result<Opened> {
        let complete = match self.replace(cpu) {
            Err(error) if error.errno() == Some(libc::ENODEV) => return Ok(Opened::Offline),
            replaced => replaced.unwrap_or(false),
        };
        let others = self.failed.iter().filter(|&other| other != cpu);
        self.failed = others.chain((!complete).then_some(cpu)).collect();
        Ok(if complete {
            Opened::Events
        } else {
            Opened::Nothing
        })
    }
}

/// Only its name is used, in messages and in the file.
fn tracker_event(name: &str) -> Result<Event> {
    Ok("dummy:u".parse::<Event>()?.named(name))
}

/// Opens the events that report BPF programs. Their clocks also tell that a CPU's events run.
fn open_program_tracker(
    target: Target,
    cpus: &CpuSet,
    warnings: &mut Vec<Warning>,
) -> Result<Source> {
    let mut attr = tracking_attr();
    attr.set_ksymbol(1);
    attr.set_bpf_event(1);
    attr.read_format = abi::PERF_FORMAT_TOTAL_TIME_ENABLED.into();
    let event = tracker_event("events")?;
    // Programs that others load also run inside a workload, so all loads are of interest.
    let mut tracker = match Source::open(&event, attr, Target::System, cpus) {
        Err(error @ Error::Permission { .. }) if target != Target::System => {
            warnings.push(Warning::NoPrograms(error.to_string()));
            Source::open(&event, attr, target, cpus)
        }
        opened => opened,
    }?;
    tracker.event = tracker_event("dummy:u")?;
    Ok(tracker)
}
