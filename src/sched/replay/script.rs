//! Turns events into each task's steps.
//!
//! A wakeup is a meeting of two tasks, and every task has its meetings in the recording's order.
//! So both parties to the earliest outstanding meeting always reach it: no recording, however
//! incomplete, can make the replay deadlock.

use std::path::Path;

use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::record::Warning;
use crate::sched::{Event, Task, TaskId, Timehist, What, for_each_event};

/// A longer stretch without any event is cut to this.
const MAX_SILENCE_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Compute until the thread has had this much CPU time in all.
    RunUntil(u64),
    /// Sleep until this long after the start. It stands for a wakeup by an interrupt.
    SleepUntil(u64),
    /// Sleep until the other role of this meeting wakes the thread.
    Wait { meeting: u64, role: usize },
    /// Wake the other role, once it is asleep at this meeting.
    Wake { meeting: u64, role: usize },
}

#[derive(Debug)]
pub(super) struct Role {
    pub(super) task: Task,
    pub(super) steps: Vec<Step>,
    pub(super) cpu_ns: u64,
    pub(super) wakeups: u64,
}

#[derive(Debug)]
pub(super) struct Script {
    pub(super) roles: Vec<Role>,
    pub(super) recorded_ns: u64,
    pub(super) warnings: Vec<Warning>,
}

#[derive(Default)]
struct Draft {
    steps: Vec<Step>,
    /// CPU time as the scheduler charged it, and as the switches show it.
    charged: u64,
    on_cpu: u64,
    wakeups: u64,
}

impl Draft {
    /// Older kernels do not charge real-time tasks, and a recording may lack the event.
    fn cpu_ns(&self) -> u64 {
        match self.charged {
            0 => self.on_cpu,
            charged => charged,
        }
    }

    fn run(&mut self) {
        self.steps.pop_if(|last| matches!(last, Step::RunUntil(_)));
        self.steps.push(Step::RunUntil(self.cpu_ns()));
    }
}

#[derive(Default)]
struct Author {
    roles: FxHashMap<TaskId, usize>,
    drafts: Vec<(TaskId, Draft)>,
    slices: Timehist,
    meetings: u64,
    /// The times of the first and the latest event.
    span: Option<(u64, u64)>,
    /// The time since the first event, less long silences.
    clock: u64,
}

impl Author {
    fn role(&mut self, task: TaskId) -> usize {
        *self.roles.entry(task).or_insert_with(|| {
            self.drafts.push((task, Draft::default()));
            self.drafts.len() - 1
        })
    }

    fn draft(&mut self, task: TaskId) -> &mut Draft {
        let role = self.role(task);
        &mut self.drafts[role].1
    }

    fn follow(&mut self, event: &Event) {
        let (_, latest) = self.span.get_or_insert((event.time, event.time));
        self.clock += event.time.saturating_sub(*latest).min(MAX_SILENCE_NS);
        *latest = event.time.max(*latest);
        if let Some(slice) = self.slices.follow(event)
            && slice.task != TaskId::IDLE
        {
            let draft = self.draft(slice.task);
            draft.on_cpu = draft.on_cpu.saturating_add(slice.run_ns);
            draft.run();
        }
        match event.what {
            What::Runtime { task, .. } | What::Wakeup { task, .. } if task == TaskId::IDLE => {}
            What::Runtime { task, nanoseconds } => {
                let draft = self.draft(task);
                draft.charged = draft.charged.saturating_add(nanoseconds);
                draft.run();
            }
            What::Wakeup { by: None, task, .. } => {
                let step = Step::SleepUntil(self.clock);
                self.draft(task).steps.push(step);
            }
            What::Wakeup {
                by: Some(by), task, ..
            } if by != task => {
                self.meetings += 1;
                let (meeting, waker, sleeper) = (self.meetings, self.role(by), self.role(task));
                let role = waker;
                self.draft(task).steps.push(Step::Wait { meeting, role });
                let role = sleeper;
                self.draft(by).steps.push(Step::Wake { meeting, role });
                self.draft(by).wakeups += 1;
            }
            _ => {}
        }
    }
}

impl Script {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let mut author = Author::default();
        let trace = for_each_event(path, |event, _| {
            author.follow(event);
            Ok::<(), Error>(())
        })?;
        let roles = author.drafts.into_iter().map(|(id, draft)| Role {
            task: trace.tasks[id].clone(),
            cpu_ns: draft.cpu_ns(),
            wakeups: draft.wakeups,
            steps: draft.steps,
        });
        Ok(Self {
            roles: roles.collect(),
            recorded_ns: author.span.map_or(0, |(first, last)| last - first),
            warnings: trace.warnings,
        })
    }
}
