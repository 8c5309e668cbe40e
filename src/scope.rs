//! The CPUs or tasks that a counter or a tool watches.

use std::{fs, io};

use crate::cpu::CpuSet;
use crate::error::{Context, Error, Result};

/// The part of the machine that is watched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Everything.
    System,
    /// Everything on these CPUs, whenever they are online.
    Cpus(CpuSet),
    /// These processes, all their threads, and the descendants that they fork from now on.
    Processes(Vec<u32>),
    /// These threads alone.
    Threads(Vec<u32>),
}

impl Scope {
    /// The CPUs that can contribute.
    pub(crate) fn cpus(&self) -> Result<CpuSet> {
        match self {
            Self::Cpus(wanted) => wanted.check_possible().map(|()| wanted.clone()),
            _ => CpuSet::possible(),
        }
    }
}

/// The threads that a scope has now, each once. An id that names nothing is an error.
pub(crate) fn threads(scope: &Scope) -> Result<Vec<u32>> {
    let each: Result<Vec<_>> = match scope {
        Scope::System | Scope::Cpus(_) => return Ok(Vec::new()),
        Scope::Threads(tids) => tids
            .iter()
            .map(|&tid| process_of(tid, "thread").map(|_| vec![tid]))
            .collect(),
        Scope::Processes(pids) => pids.iter().map(|&pid| threads_of(pid)).collect(),
    };
    let mut threads = each?.concat();
    ensure!(!threads.is_empty(), "there are no tasks to count for");
    threads.sort_unstable();
    threads.dedup();
    Ok(threads)
}

fn threads_of(pid: u32) -> Result<Vec<u32>> {
    let process = process_of(pid, "process")?;
    ensure!(
        process == pid,
        "{pid} is not a process, but a thread of process {process}"
    );
    let entries = fs::read_dir(format!("/proc/{pid}/task"))
        .context(format_args!("list the threads of process {pid}"))?;
    let tid = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    Ok(entries.flatten().filter_map(tid).collect())
}

pub(crate) fn process_of(tid: u32, kind: &str) -> Result<u32> {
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
