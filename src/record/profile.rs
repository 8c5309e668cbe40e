//! Where a recording's samples fell.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::file::Metadata;
use super::samples::Namer;
use super::{Place, Warning};
use crate::error::{Error, Result};

/// A recording's samples, added up by command and call stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The events that have samples, in the file's order.
    pub events: Vec<EventProfile>,
    /// All events, and the machine.
    pub metadata: Metadata,
    /// What the file or the names lack.
    pub warnings: Vec<Warning>,
}

/// The samples of one event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventProfile {
    /// The event's name.
    pub name: String,
    /// Its distinct stacks, the heaviest first.
    pub stacks: Vec<Stack>,
    /// How often the kernel paused it until the next tick, because it sampled too often.
    pub throttled: u64,
}

impl EventProfile {
    /// The name without its PMU. A hybrid CPU has one event for each core type, such as
    /// `cpu_core/cycles/u` and `cpu_atom/cycles/u`, and this is `cycles:u` for both.
    pub fn name_without_pmu(&self) -> String {
        match self.name.split('/').collect::<Vec<_>>()[..] {
            [_, "", _] => self.name.clone(),
            [_, event, "" | ":"] => event.to_owned(),
            [_, event, modifiers] => format!("{event}:{}", modifiers.trim_start_matches(':')),
            _ => self.name.clone(),
        }
    }
}

/// The samples that one command took with one call stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stack {
    /// The thread's name at the time.
    pub command: Arc<str>,
    /// The process and the thread, with [`Detail::tasks`].
    pub task: Option<(u32, u32)>,
    /// With [`Detail::tasks`], the last name that the thread had. Otherwise it is `command`.
    pub last_command: Arc<str>,
    /// The CPU, with [`Detail::cpus`] and if it was recorded.
    pub cpu: Option<u32>,
    /// The sampled place, then its callers if they were recorded. Never empty.
    pub frames: Vec<Place>,
    /// The number of samples.
    pub samples: u64,
    /// The number of events that they stand for.
    pub period: u64,
}

/// What keeps two stacks apart, besides their commands and their functions.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[expect(clippy::struct_excessive_bools, reason = "each is chosen alone")]
pub struct Detail {
    /// Their threads.
    pub tasks: bool,
    /// Their CPUs.
    pub cpus: bool,
    /// Their lines in BPF programs.
    pub lines: bool,
    /// Not their callers, which are left out.
    pub without_callers: bool,
}

/// An event, a command unless it is that of task 0, a task and a CPU.
type Context = (usize, Option<Arc<str>>, Option<(u32, u32)>, Option<u32>);

impl Profile {
    /// Reads a recording. Functions are named from the files and the kernel of this machine,
    /// where those are the recorded ones; BPF programs from the recording itself.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::read_with(path, Detail::default())
    }

    /// As [`read`](Self::read), with other detail.
    pub fn read_with(path: impl AsRef<Path>, detail: Detail) -> Result<Self> {
        let mut namer = Namer::default();
        namer.resolver.skips_lines = !detail.lines;
        namer.chain.skips_callers = detail.without_callers;
        // Samples and period, by the positions of a stack's places.
        let mut totals = FxHashMap::<Context, FxHashMap<Box<[usize]>, (u64, u64)>>::default();
        let (mut key, depth) = (
            Vec::new(),
            if detail.without_callers {
                1
            } else {
                usize::MAX
            },
        );
        let contents = namer.read(path.as_ref(), |named| {
            let origin = named.origin;
            key.clear();
            key.extend(named.stack.iter().take(depth).map(|site| site.place));
            for (event, period) in named.sample.periods() {
                let command = (origin.tid != 0).then(|| named.command.clone());
                let task = detail.tasks.then_some((origin.pid, origin.tid));
                let stacks = totals
                    .entry((event, command, task, origin.cpu.filter(|_| detail.cpus)))
                    .or_default();
                match stacks.get_mut(&key[..]) {
                    Some(total) => *total = (total.0 + 1, total.1.saturating_add(period)),
                    None => drop(stacks.insert(key[..].into(), (1, period))),
                }
            }
            Ok::<(), Error>(())
        })?;
        let events = contents.metadata.events.iter().enumerate();
        let events = events.map(|(position, event)| EventProfile {
            name: event.name.clone(),
            stacks: Vec::new(),
            throttled: namer.throttled.get(&position).copied().unwrap_or(0),
        });
        let (mut events, mut resolver) = (events.collect::<Vec<_>>(), namer.resolver);
        for ((event, command, task, cpu), stacks) in totals {
            let command = command.unwrap_or_else(|| resolver.task_0());
            let last_command = task.map_or(command.clone(), |task| resolver.command(task.1));
            events[event]
                .stacks
                .extend(stacks.into_iter().map(|(places, (samples, period))| {
                    Stack {
                        command: command.clone(),
                        last_command: last_command.clone(),
                        task,
                        cpu,
                        frames: places
                            .iter()
                            .map(|&at| resolver.places[at].clone())
                            .collect(),
                        samples,
                        period,
                    }
                }));
        }
        events.retain(|event| !event.stacks.is_empty());
        for event in &mut events {
            (event.stacks).sort_by_key(|stack| std::cmp::Reverse(stack.period));
        }
        Ok(Self {
            events,
            metadata: contents.metadata,
            warnings: contents.warnings,
        })
    }
}
