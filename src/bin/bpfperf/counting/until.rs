//! Waiting for the end of a count.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bpfperf::workload::{Running, shell_status};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use signal_hook::consts::{SIGINT, SIGTERM};

/// Linux before 6.9 has no descriptor that tells when a thread ends.
const THREAD_CHECK: Duration = Duration::from_millis(200);

/// How long a command gets to act on a Ctrl-C of its own, before it is sent SIGTERM.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wake {
    /// The command, or the last of the tasks, has ended.
    Ended,
    /// SIGINT or SIGTERM arrived.
    Signal,
    Time,
}

pub struct Until {
    signals: UnixStream,
    processes: Vec<OwnedFd>,
    threads: Vec<PathBuf>,
}

impl Until {
    /// Takes over SIGINT and SIGTERM, and watches these tasks.
    pub fn new(pids: &[u32], tids: &[u32]) -> Result<Self> {
        let (signals, notifier) = UnixStream::pair()?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, notifier.try_clone()?)?;
        }
        let open = |&pid: &u32| {
            let id = i32::try_from(pid).ok().and_then(Pid::from_raw);
            let process = id
                .ok_or(Errno::SRCH)
                .and_then(|id| pidfd_open(id, PidfdFlags::empty()));
            process.with_context(|| format!("cannot watch process {pid}"))
        };
        Ok(Self {
            signals,
            processes: pids.iter().map(open).collect::<Result<_>>()?,
            threads: tids
                .iter()
                .map(|tid| format!("/proc/{tid}/stat").into())
                .collect(),
        })
    }

    pub fn wait(&self, workload: Option<&Running>, deadline: Option<Instant>) -> Result<Wake> {
        let processes = self.processes.iter().map(AsFd::as_fd);
        let mut processes = processes.chain(workload.map(AsFd::as_fd)).peekable();
        loop {
            let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            let check = (!self.threads.is_empty()).then_some(THREAD_CHECK);
            let timeout = left.into_iter().chain(check).min();
            // All must end, so they can be waited for in turn.
            let mut ready = vec![PollFd::new(&self.signals, PollFlags::IN)];
            let next = processes.peek().copied();
            ready.extend(next.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            match poll(
                &mut ready,
                timeout.map(Timespec::try_from).transpose()?.as_ref(),
            ) {
                Err(Errno::INTR) => continue,
                polled => polled.context("cannot wait")?,
            };
            if !ready[0].revents().is_empty() {
                return Ok(Wake::Signal);
            }
            if ready.get(1).is_some_and(|exit| !exit.revents().is_empty()) {
                processes.next();
                if processes.peek().is_none() {
                    return Ok(Wake::Ended);
                }
            } else if check.is_some() && !self.threads.iter().any(is_alive) {
                return Ok(Wake::Ended);
            } else if deadline.is_some_and(|end| end <= Instant::now()) {
                return Ok(Wake::Time);
            }
        }
    }
}

/// A thread that has ended keeps its folder until it is reaped.
fn is_alive(stat: &PathBuf) -> bool {
    let stat = std::fs::read(stat).unwrap_or_default();
    let after_name = stat.rsplit(|&byte| byte == b')').next();
    !matches!(after_name, None | Some([] | [b' ', b'Z' | b'X', ..]))
}

/// Ends the command if it still runs, and gives the status to exit with. After a failure of ours
/// too, the command gets its chance to clean up.
pub fn finish(workload: Option<Running>, wake: Result<Wake>) -> Result<ExitCode> {
    let reason = wake.as_ref().copied().unwrap_or(Wake::Time);
    let status = workload.map_or(Ok(ExitCode::SUCCESS), |workload| end(workload, reason));
    wake.and(status)
}

fn end(mut workload: Running, wake: Wake) -> Result<ExitCode> {
    if wake == Wake::Signal {
        Until::new(&[], &[])?.wait(Some(&workload), Some(Instant::now() + GRACE))?;
    }
    if workload.try_wait()?.is_none() {
        workload.terminate()?;
        // A further signal gives up on it, and the drop kills it.
        if Until::new(&[], &[])?.wait(Some(&workload), None)? == Wake::Signal {
            return Ok(ExitCode::from(128 + 9));
        }
        if wake == Wake::Time {
            return Ok(ExitCode::SUCCESS);
        }
    }
    Ok(shell_status(workload.wait()?).into())
}
