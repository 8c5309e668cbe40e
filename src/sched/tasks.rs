//! The tasks of a recording. A thread id can be reused, so tasks have numbers of their own.

use std::ops::Index;

use rustc_hash::FxHashMap;

use crate::record::file;

/// One task of one recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId(usize);

impl TaskId {
    /// The idle task, of whichever CPU.
    pub const IDLE: Self = Self(0);
}

/// A thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task {
    /// Its id.
    pub tid: u32,
    /// Its process, if the recording tells.
    pub pid: Option<u32>,
    /// The process that started it, if the recording tells.
    pub parent: Option<u32>,
    /// Its latest name.
    pub name: String,
}

/// All tasks met so far.
#[derive(Clone, Debug)]
pub struct Tasks {
    all: Vec<Task>,
    by_tid: FxHashMap<u32, TaskId>,
    /// Whether COMM and FORK records have the ids of a PID namespace, and so say nothing about the
    /// tasks in tracepoints.
    pub(super) ignores_records: bool,
}

impl Index<TaskId> for Tasks {
    type Output = Task;

    fn index(&self, id: TaskId) -> &Task {
        &self.all[id.0]
    }
}

impl Tasks {
    pub(super) fn new() -> Self {
        let mut tasks = Self {
            all: Vec::new(),
            by_tid: FxHashMap::default(),
            ignores_records: false,
        };
        tasks.create(0, Some(0), "swapper".to_owned());
        tasks
    }

    /// Every task, the idle one first.
    pub fn iter(&self) -> impl Iterator<Item = (TaskId, &Task)> {
        (0..).map(TaskId).zip(&self.all)
    }

    fn create(&mut self, tid: u32, pid: Option<u32>, name: String) -> TaskId {
        let id = TaskId(self.all.len());
        self.all.push(Task {
            tid,
            pid,
            parent: None,
            name,
        });
        self.by_tid.insert(tid, id);
        id
    }

    /// The task that has `tid` now. If no record has named it, `name` does.
    pub(super) fn find(&mut self, tid: u32, name: impl FnOnce() -> Option<String>) -> TaskId {
        let known = self.by_tid.get(&tid).copied();
        let id = known.unwrap_or_else(|| self.create(tid, None, String::new()));
        let task = &mut self.all[id.0];
        if (task.name.is_empty() || self.ignores_records && id != TaskId::IDLE)
            && let Some(name) = name()
        {
            task.name = name;
        }
        id
    }

    /// Forgets what COMM and FORK records have said, and names tasks from tracepoints alone.
    pub(super) fn ignore_records(&mut self) {
        if !std::mem::replace(&mut self.ignores_records, true) {
            for task in &mut self.all[1..] {
                (task.pid, task.parent, task.name) = (None, None, String::new());
            }
        }
    }

    /// A tracepoint has told of a new thread. Usually a FORK record has told of it already.
    pub(super) fn start(&mut self, tid: u32) {
        if self.ignores_records && tid != 0 {
            self.create(tid, None, String::new());
        }
    }

    pub(super) fn rename(&mut self, comm: &file::Comm) {
        if comm.tid != 0 && !self.ignores_records {
            let id = self.find(comm.tid, || None);
            self.all[id.0].pid = Some(comm.pid);
            self.all[id.0].name.clone_from(&comm.name);
        }
    }

    pub(super) fn fork(&mut self, child: &file::Task) {
        if child.tid != 0 && !self.ignores_records {
            let parent = self.by_tid.get(&child.parent_tid);
            let parent = parent.filter(|&&parent| parent != TaskId::IDLE);
            let name = parent.map(|&parent| self[parent].name.clone());
            let id = self.create(child.tid, Some(child.pid), name.unwrap_or_default());
            self.all[id.0].parent = Some(child.parent_pid);
        }
    }
}

/// A value for each task, which starts as the default.
#[derive(Debug, Default)]
pub(super) struct PerTask<T>(Vec<T>);

impl<T: Default> PerTask<T> {
    pub(super) fn get(&mut self, id: TaskId) -> &mut T {
        if id.0 >= self.0.len() {
            self.0.resize_with(id.0 + 1, T::default);
        }
        &mut self.0[id.0]
    }

    /// The values of all tasks but the idle one.
    pub(super) fn into_entries(self) -> impl Iterator<Item = (TaskId, T)> {
        (0..).map(TaskId).zip(self.0).skip(1)
    }
}
