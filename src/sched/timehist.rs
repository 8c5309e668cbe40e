//! Each stay of a task on a CPU, and the wait before it.

use rustc_hash::FxHashMap;

use super::events::{Event, What};
use super::tasks::{PerTask, TaskId};

/// One stay of a task on a CPU. Times that the recording does not cover are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slice {
    /// The task.
    pub task: TaskId,
    /// The CPU.
    pub cpu: u32,
    /// When the task left it.
    pub end_ns: u64,
    /// How long it had stayed.
    pub run_ns: u64,
    /// How long it had been off all CPUs before.
    pub wait_ns: u64,
    /// For how much of that it was ready to run.
    pub delay_ns: u64,
    /// The state that it left in.
    pub state: char,
}

#[derive(Debug, Default)]
struct History {
    left: Option<u64>,
    ready: Option<u64>,
}

/// Turns events into slices.
#[derive(Debug, Default)]
pub struct Timehist {
    tasks: PerTask<History>,
    /// Each CPU's last switch, and its own idle task.
    cpus: FxHashMap<u32, (Option<u64>, History)>,
}

impl Timehist {
    /// Takes the next event, and returns the slice that it ends, if any.
    pub fn follow(&mut self, event: &Event) -> Option<Slice> {
        let now = event.time;
        if let What::Wakeup { task, .. } = event.what {
            self.tasks.get(task).ready.get_or_insert(now);
        }
        let What::Switch { from, state, .. } = event.what else {
            return None;
        };
        let (last_switch, idle) = self.cpus.entry(event.cpu).or_default();
        // Only a damaged file goes back in time.
        let start = last_switch.replace(now).filter(|&start| start <= now);
        let history = match from {
            TaskId::IDLE => idle,
            _ => self.tasks.get(from),
        };
        let until_start = |since: Option<u64>| start?.checked_sub(since?);
        let slice = Slice {
            task: from,
            cpu: event.cpu,
            end_ns: now,
            run_ns: now - start.unwrap_or(now),
            wait_ns: until_start(history.left).unwrap_or(0),
            delay_ns: until_start(history.ready).unwrap_or(0),
            state: if from == TaskId::IDLE { 'I' } else { state },
        };
        history.left = Some(now);
        history.ready = (state == 'R').then_some(now);
        Some(slice)
    }
}
