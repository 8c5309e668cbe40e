//! System calls, with the paths, socket addresses and `perf_event_attr` that they point to.
//!
//! ```no_run
//! use bpfperf::tools::Options;
//! use bpfperf::tools::trace::{Filter, Tracer};
//! use bpfperf::workload::Workload;
//!
//! let held = Workload::fork(&["ls"])?;
//! let tracer = Tracer::start(&Filter::default(), &Options::for_workload(&held))?;
//! held.release()?.wait()?;
//! let (calls, _losses) = tracer.finish()?;
//! for call in calls {
//!     println!("{call}");
//! }
//! # Ok::<(), bpfperf::Error>(())
//! ```

mod call;
mod decode;
mod errno;
mod table;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::call::{Argument, Call, EventAttr, SocketAddress, Value};
use self::table::{CAPTURES, Table};
use super::session::{self, Parts, Session, set, words};
use super::stream::Stream;
use super::{Losses, Options, Thread};
use crate::counter::Scope;
use crate::counter::object::built_in;
use crate::cpu::CpuId;
use crate::error::Result;

/// The words of `struct call`, and of `struct record` before its memory.
const CALL_WORDS: usize = 14;
const HEADER_WORDS: usize = CALL_WORDS + 3 + CAPTURES;

// `enum stage`.
const ENTERED: u64 = 0;
const RETURNED: u64 = 1;

type Memory = [Vec<u8>; CAPTURES];

/// Which calls to leave out, in the kernel. By default none is.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// If there are any, only these calls. `*` and `?` are wildcards.
    pub only: Vec<String>,
    /// Not these calls.
    pub except: Vec<String>,
    /// Not these processes. Unless its scope names tasks, the tracer adds its own.
    pub ignored_pids: Vec<u32>,
}

/// Traces until it is finished or dropped.
pub struct Tracer {
    session: Session,
    stream: Stream,
    joiner: Joiner,
}

impl Tracer {
    /// Starts. A scope of CPUs selects by where a call is entered.
    pub fn start(filter: &Filter, options: &Options) -> Result<Self> {
        let table = Table::native()?;
        let plans = table.plans(filter)?;
        session::require_host_ids()?;
        let mut ignored = filter.ignored_pids.clone();
        if matches!(options.scope, Scope::System | Scope::Cpus(_)) {
            // Showing a call takes calls.
            ignored.push(std::process::id());
        }
        let parts = Parts {
            elf: built_in!("tool_trace"),
            purpose: "trace system calls",
            programs: &["bpfperf_enter", "bpfperf_exit", "bpfperf_die"],
            tables: &["pending"],
        };
        let mut session = Session::load(&parts, options, |draft| {
            draft.resize("ignored_pids", ignored.len().max(1))?;
            Stream::prepare(draft, options)
        })?;
        session.configure(&table.registers)?;
        let map = session.map("plans")?;
        (plans.iter()).try_for_each(|(number, plan)| set(&map, *number, plan))?;
        let map = session.map("ignored_pids")?;
        (ignored.iter()).try_for_each(|&pid| set(&map, pid, &[1]))?;
        for (program, tracepoint) in [
            ("bpfperf_enter", "raw_syscalls:sys_enter"),
            ("bpfperf_exit", "raw_syscalls:sys_exit"),
            ("bpfperf_die", "sched:sched_process_exit"),
        ] {
            session.attach(program, tracepoint, "CONFIG_TRACEPOINTS")?;
        }
        let stream = Stream::open(&session)?;
        let joiner = Joiner {
            table,
            start: session::now(),
            entered: BTreeMap::new(),
            room: options.max_entries as usize,
        };
        session.begin()?;
        Ok(Self {
            session,
            stream,
            joiner,
        })
    }

    /// The calls that have ended since the last time, in that order. It never waits; call it many
    /// times a second, or the buffer fills and calls are dropped.
    pub fn poll(&mut self) -> impl Iterator<Item = Call> {
        let joiner = &mut self.joiner;
        (self.stream.drain()).filter_map(|record| joiner.take(&record))
    }

    /// Stops, and gives the remaining calls. The unfinished ones come last, without a result.
    pub fn finish(mut self) -> Result<(Vec<Call>, Losses)> {
        let losses = self.session.stop()?;
        let mut calls: Vec<_> = self.poll().collect();
        let mut unfinished = self.session.entries("pending")?;
        unfinished.sort_by_key(|(_, call)| call[0]);
        for (_, call) in unfinished {
            calls.push(self.joiner.complete(&call, Memory::default(), None));
        }
        Ok((calls, losses))
    }
}

/// Joins the memory that was copied at a call's entry to its end.
struct Joiner {
    table: Table,
    start: Duration,
    /// By the time of entry and the thread.
    entered: BTreeMap<[u64; 2], Memory>,
    room: usize,
}

impl Joiner {
    fn take(&mut self, record: &[u8]) -> Option<Call> {
        let (header, mut rest) = record.split_at(HEADER_WORDS * 8);
        let header = words(header);
        let (call, &[stage, ended, result, first, second]) = header.split_last_chunk()?;
        let memory = [first, second].map(|length| {
            let piece = usize::try_from(length).map(|length| rest.split_off(..length));
            piece.ok().flatten().unwrap_or_default().to_vec()
        });
        if stage != ENTERED {
            let end = (stage == RETURNED).then_some((ended, result.cast_signed()));
            return Some(self.complete(call, memory, end));
        }
        self.entered.insert([call[0], call[1]], memory);
        // More than the kernel's table holds are left over from ends that were dropped.
        if self.entered.len() > 2 * self.room {
            self.entered.pop_first();
        }
        None
    }

    fn complete(&mut self, call: &[u64], late: Memory, end: Option<(u64, i64)>) -> Call {
        let &[started, ids, cpu, number, compat, ..] = call else {
            unreachable!("a call has {CALL_WORDS} words");
        };
        let mut memory = self.entered.remove(&[started, ids]).unwrap_or_default();
        for (early, late) in memory.iter_mut().zip(late) {
            if early.is_empty() {
                *early = late;
            }
        }
        let syscall = self.table.find(number, compat != 0);
        Call {
            thread: Thread::from_words(ids, &call[11..13]),
            cpu: CpuId::new(session::low_half(cpu)),
            time: Duration::from_nanos(started).saturating_sub(self.start),
            duration: end.map(|(ended, _)| Duration::from_nanos(ended.saturating_sub(started))),
            arguments: decode::arguments(&syscall, &call[5..11], &memory),
            name: syscall.name.clone(),
            result: end.map(|(_, result)| result),
        }
    }
}
