//! The threads of a replay.
//!
//! The kernel sees a wakeup only if its target is asleep, so a waker first makes sure of that.
//! Threads sleep on eventfds: unlike a futex, one cannot be taken by a thread that is only about
//! to sleep. They share no lock and allocate nothing, either of which would add wakeups.

use std::cmp::Reverse;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{OnceLock, mpsc};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use super::script::{Role, Script, Step};
use super::{ReplayOutcome, ReplayedTask};
use crate::error::{Context, Result};

/// Beyond this, the tasks with the least CPU time get no thread.
const MAX_THREADS: u64 = 8192;
const STACK_BYTES: usize = 128 << 10;
const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// How long a thread sleeps at most before it looks whether time is up.
const LONGEST_NAP: Duration = Duration::from_millis(100);

/// What other threads may know of one.
struct Seat {
    bell: OwnedFd,
    /// The meeting at which the thread is, or is about to be, asleep.
    waiting_at: AtomicU64,
    /// Its `stat` file in `/proc`.
    status: OnceLock<File>,
    dismissed: AtomicBool,
}

impl Seat {
    fn ring(&self) {
        // This fails only if the counter overflows.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn sleep(&self) {
        let _ = retry_on_intr(|| rustix::io::read(&self.bell, &mut [0; 8]));
    }

    /// The letter of the thread's state, while there is a thread.
    fn state(&self) -> Option<u8> {
        // `TID (NAME) STATE`, and then numbers.
        let mut start = [0; 40];
        self.status.get()?.read_at(&mut start, 0).ok()?;
        let name_end = start.iter().rposition(|&byte| byte == b')')?;
        start.get(name_end + 2).copied()
    }

    fn is_asleep_at(&self, meeting: u64) -> bool {
        self.waiting_at.load(SeqCst) == meeting && self.state() == Some(b'S')
    }

    /// Waits until the thread is asleep or gone, and so past any use of the address space's lock.
    fn wait_for_rest(&self) {
        while matches!(self.state(), Some(b'R' | b'D')) {
            thread::sleep(SHORTEST_NAP);
        }
    }
}

struct Stage {
    /// One for each role that has a thread.
    seats: Vec<Option<Seat>>,
    start: OnceLock<Instant>,
    finished: AtomicUsize,
    stop: AtomicBool,
}

/// What one thread did.
#[derive(Default)]
struct Performance {
    tid: u32,
    cpu_ns: u64,
    wakeups: u64,
    ended: Duration,
}

fn cpu_time() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec.unsigned_abs() * 1_000_000_000 + time.tv_nsec.unsigned_abs()
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Stage {
    fn is_open(&self) -> bool {
        !self.stop.load(SeqCst)
    }

    /// Returns whether the other thread was woken.
    fn wake(&self, other: &Seat, meeting: u64) -> bool {
        let (mut yields, mut nap) = (0..4, SHORTEST_NAP);
        while !other.is_asleep_at(meeting) {
            if !self.is_open() {
                return false;
            }
            // Usually it is nearly there. If not, spinning would add CPU time.
            if yields.next().is_some() {
                thread::yield_now();
            } else {
                thread::sleep(nap);
                nap = (nap + nap / 3).min(LONGEST_NAP);
            }
        }
        other.ring();
        true
    }

    fn compute_until(&self, cpu_ns: u64) {
        while let left @ 1.. = cpu_ns.saturating_sub(cpu_time())
            && self.is_open()
        {
            // Each look at the CPU clock is a system call and a scheduler event; the wall clock is
            // neither, and cannot run slower.
            let start = Instant::now();
            while nanoseconds(start.elapsed()) < left && self.is_open() {}
        }
    }

    fn act(&self, role: &Role, seat: &Seat) -> Performance {
        let mut done = Performance::default();
        let Some(start) = self.start.get() else {
            return done;
        };
        let cpu_at_start = cpu_time();
        for step in role.steps.iter().take_while(|_| self.is_open()) {
            match *step {
                Step::RunUntil(total) => self.compute_until(total.saturating_add(cpu_at_start)),
                Step::SleepUntil(time) => {
                    while let Some(left) = Duration::from_nanos(time).checked_sub(start.elapsed())
                        && self.is_open()
                    {
                        thread::sleep(left.min(LONGEST_NAP));
                    }
                }
                Step::Wait { meeting, role } if self.seats[role].is_some() => {
                    seat.waiting_at.store(meeting, SeqCst);
                    seat.sleep();
                }
                Step::Wait { .. } => {}
                Step::Wake { meeting, role } => {
                    let other = self.seats[role].as_ref();
                    done.wakeups += u64::from(other.is_some_and(|other| self.wake(other, meeting)));
                }
            }
        }
        done.cpu_ns = cpu_time() - cpu_at_start;
        done.ended = start.elapsed();
        done
    }

    /// Starts a role's thread, and returns once that has nothing left to set up.
    fn cast<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        role: &'scope Role,
        seat: &'scope Seat,
    ) -> io::Result<ScopedJoinHandle<'scope, Performance>> {
        let (ready, is_ready) = mpsc::sync_channel(1);
        let name = CString::new(role.task.name.as_str()).unwrap_or_default();
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        let handle = builder.spawn_scoped(scope, move || {
            let status = File::open("/proc/thread-self/stat");
            let status = status.map(|status| drop(seat.status.set(status)));
            let _ = rustix::thread::set_name(&name);
            let _ = ready.send(status);
            // Parking may end by itself; the flags say when it is meant.
            while self.start.get().is_none() && self.is_open() {
                thread::park();
            }
            let mut done = self.act(role, seat);
            done.tid = rustix::thread::gettid().as_raw_pid().cast_unsigned();
            self.finished.fetch_add(1, SeqCst);
            // Exiting takes the address space's lock, so the threads do it one by one.
            while !seat.dismissed.load(SeqCst) {
                thread::park();
            }
            done
        })?;
        let status = is_ready.recv().map_err(io::Error::other).flatten();
        seat.wait_for_rest();
        if status.is_err() {
            self.stop.store(true, SeqCst);
            dismiss(seat, &handle);
        }
        status.map(|()| handle)
    }
}

fn dismiss(seat: &Seat, handle: &ScopedJoinHandle<'_, Performance>) {
    seat.dismissed.store(true, SeqCst);
    handle.thread().unpark();
}

fn seats(roles: &[Role]) -> io::Result<Vec<Option<Seat>>> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // A third of the descriptors is left to the rest of the process.
    let threads = MAX_THREADS.min(descriptors / 3);
    let mut busiest: Vec<_> = (0..roles.len()).collect();
    busiest.sort_by_key(|&role| Reverse(roles[role].cpu_ns));
    let mut seats: Vec<_> = roles.iter().map(|_| None).collect();
    for (role, _) in busiest.into_iter().zip(0..threads) {
        seats[role] = Some(Seat {
            bell: eventfd(0, EventfdFlags::CLOEXEC)?,
            waiting_at: AtomicU64::new(0),
            status: OnceLock::new(),
            dismissed: AtomicBool::new(false),
        });
    }
    Ok(seats)
}

pub(super) fn perform(script: &Script, time_limit: Duration) -> Result<ReplayOutcome> {
    let stage = Stage {
        seats: seats(&script.roles).context("create the replay's eventfds")?,
        start: OnceLock::new(),
        finished: AtomicUsize::new(0),
        stop: AtomicBool::new(false),
    };
    let tasks = script.roles.iter().map(|role| ReplayedTask {
        name: role.task.name.clone(),
        recorded_tid: role.task.tid,
        replayed_tid: None,
        recorded_cpu_ns: role.cpu_ns,
        replayed_cpu_ns: 0,
        recorded_wakeups: role.wakeups,
        replayed_wakeups: 0,
    });
    let mut outcome = ReplayOutcome {
        tasks: tasks.collect(),
        recorded_ns: script.recorded_ns,
        replayed_ns: 0,
        completed: false,
    };
    let started = thread::scope(|scope| {
        let mut actors = Vec::new();
        let seated = stage.seats.iter().enumerate();
        let mut seated = seated.filter_map(|(index, seat)| Some((index, seat.as_ref()?)));
        let started = seated.try_for_each(|(index, seat)| {
            let handle = stage.cast(scope, &script.roles[index], seat);
            handle.map(|handle| actors.push((index, seat, handle)))
        });
        if started.is_ok() {
            let start = stage.start.get_or_init(Instant::now);
            for (_, _, handle) in &actors {
                handle.thread().unpark();
            }
            while !outcome.completed && start.elapsed() < time_limit {
                thread::sleep(Duration::from_millis(10));
                outcome.completed = stage.finished.load(SeqCst) == actors.len();
            }
        }
        stage.stop.store(true, SeqCst);
        for (_, seat, _) in &actors {
            seat.ring();
        }
        for (index, seat, handle) in actors {
            dismiss(seat, &handle);
            let done = handle
                .join()
                .unwrap_or_else(|p| std::panic::resume_unwind(p));
            // The kernel lets a joiner go before the thread has left the address space.
            seat.wait_for_rest();
            let task = &mut outcome.tasks[index];
            task.replayed_tid = Some(done.tid);
            (task.replayed_cpu_ns, task.replayed_wakeups) = (done.cpu_ns, done.wakeups);
            outcome.replayed_ns = outcome.replayed_ns.max(nanoseconds(done.ended));
        }
        started
    });
    started.context("start a thread for each recorded task")?;
    Ok(outcome)
}
