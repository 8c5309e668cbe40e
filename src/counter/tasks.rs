//! The processes or threads of a scope.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::{fs, io};

use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::Scope;
use super::object::{Draft, built_in, require_kernel_btf};
use crate::error::{Context, Error, Result};
use crate::sys::Namespace;

// `enum task_filter` of `bpf/tasks.h`.
const ALL_TASKS: u32 = 0;
const PROCESSES: u32 = 1;
const THREADS: u32 = 2;

/// The threads that a scope has now, each once. An id that names nothing is an error.
pub(super) fn threads(scope: &Scope) -> Result<Vec<u32>> {
    let mut threads = Vec::new();
    match scope {
        Scope::System | Scope::Cpus(_) => return Ok(threads),
        Scope::Threads(tids) => {
            for &tid in tids {
                process_of(tid, "thread")?;
                threads.push(tid);
            }
        }
        Scope::Processes(pids) => {
            for &pid in pids {
                threads.extend(threads_of(pid)?);
            }
        }
    }
    if threads.is_empty() {
        return Err(Error::invalid("there are no tasks to count for"));
    }
    threads.sort_unstable();
    threads.dedup();
    Ok(threads)
}

fn threads_of(pid: u32) -> Result<Vec<u32>> {
    let process = process_of(pid, "process")?;
    if process != pid {
        return Err(Error::invalid(format!(
            "{pid} is not a process, but a thread of process {process}"
        )));
    }
    let entries = fs::read_dir(format!("/proc/{pid}/task"))
        .context(format_args!("list the threads of process {pid}"))?;
    let tid = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    Ok(entries.flatten().filter_map(tid).collect())
}

fn process_of(tid: u32, kind: &str) -> Result<u32> {
    let missing = || Error::invalid(format!("there is no {kind} {tid}"));
    let status = match fs::read(format!("/proc/{tid}/status")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(missing()),
        status => status.context(format_args!("inspect {kind} {tid}"))?,
    };
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
        .ok_or_else(missing)
}

/// The tasks whose time slices a follower takes: `watched_tasks` of `bpf/tasks.h`.
pub(crate) struct TaskFilter {
    pub kind: u32,
    watched: Option<(MapHandle, OwnedFd)>,
}

impl TaskFilter {
    pub(super) const ALL: Self = Self {
        kind: ALL_TASKS,
        watched: None,
    };

    pub(crate) fn open(scope: &Scope) -> Result<Self> {
        let (kind, ids) = match scope {
            Scope::System | Scope::Cpus(_) => return Ok(Self::ALL),
            Scope::Processes(pids) => (PROCESSES, pids),
            Scope::Threads(tids) => (THREADS, tids),
        };
        threads(scope)?;
        let mut draft = Draft::open(built_in!("count_forks"), &["bpfperf_fork"])?;
        if Namespace::Pid.is_nested() {
            return Err(Error::unsupported(
                "shared counting of tasks inside a PID namespace, since BPF sees the host's ids",
            ));
        }
        require_kernel_btf()?;
        draft.configure(0, kind)?;
        let object = draft.load("follow forks")?;
        let map = object.map("watched_tasks")?;
        let mut words = BTreeMap::<u32, u64>::new();
        for id in ids {
            *words.entry(id / 64).or_default() |= 1 << (id % 64);
        }
        for (word, bits) in words {
            map.update(&word.to_ne_bytes(), &bits.to_ne_bytes(), MapFlags::ANY)
                .context("store the tasks to count for")?;
        }
        let watched = Some((map, object.attach("bpfperf_fork", None)?));
        Ok(Self { kind, watched })
    }

    /// Gives an object this filter's map.
    pub(crate) fn install(&self, draft: &mut Draft) -> Result<()> {
        match &self.watched {
            Some((map, _link)) => draft.reuse("watched_tasks", map),
            None => draft.resize("watched_tasks", 1),
        }
    }
}
