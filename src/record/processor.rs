//! Looks at each live record on its way to the file.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::attrs::TRACKING;
use super::buffer::{perf_clock, split};
use super::builds::Builds;
use super::detached::Detached;
use super::file::encode::Records;
use super::file::{Body, kind};
use super::synth::dedup::{Change, Deduplicator};
use super::synth::programs::Programs;
use super::synth::tasks;
use super::{Summary, Warning};
use crate::error::Error;

/// How long one reading of perf's clock is carried forward by the monotonic one.
const CLOCK_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Processor {
    pub(super) out: Records,
    pub(super) dedup: Deduplicator,
    pub(super) programs: Programs,
    pub(super) builds: Builds,
    /// A reading of perf's clock, and when it was taken.
    clock: Option<(u64, Instant)>,
    /// For a workload, its tasks' records that wait for their turn, and what the earlier ones showed.
    pub(super) execs: Option<(Vec<(u64, Body<'static>)>, Detached)>,
    /// The latest time of any record that waits for its turn.
    pub(super) latest: u64,
    /// If a thread can have two events that fire alike, the one whose samples count. The key is the
    /// thread and their listed id.
    pub(super) twins: Option<BTreeMap<(u32, u64), u64>>,
    /// When threads ended that may still be among `twins`.
    ended: Vec<(u64, u32)>,
    pub(super) lost: u64,
    pub(super) summary: Summary,
}

impl Processor {
    /// Takes one buffer's records, and replaces the event ids that are keys of `listed_ids`.
    pub(super) fn take_all(&mut self, batch: &[u8], listed_ids: &FxHashMap<u64, u64>) {
        let mut copy = Vec::new();
        for (kind, mut record) in split(batch) {
            // A sample starts with its id, and every other record ends with it.
            let at = if kind == kind::SAMPLE {
                8
            } else {
                record.len() - 8
            };
            let id = record[at..].first_chunk().copied().map(u64::from_ne_bytes);
            if let Some(listed) = id.and_then(|id| listed_ids.get(&id)) {
                // A sample's id is followed by its address, its process and its thread.
                if let (kind::SAMPLE, Some(twins), Some(id)) = (kind, &mut self.twins, id)
                    && let Some(tid) = record.get(28..).and_then(<[u8]>::first_chunk)
                    && *twins
                        .entry((u32::from_ne_bytes(*tid), *listed))
                        .or_insert(id)
                        != id
                {
                    continue;
                }
                record.clone_into(&mut copy);
                copy[at..at + 8].copy_from_slice(&listed.to_ne_bytes());
                record = &copy;
            }
            self.take(kind, record);
        }
    }

    fn take(&mut self, kind: u32, bytes: &[u8]) {
        if kind == kind::SAMPLE {
            self.summary.samples += 1;
        } else if let Some(record) = TRACKING.decode(0, bytes) {
            let time = record.origin.time;
            if let Some((held, _)) = &mut self.execs
                && let Some(body) = record.body.of_tasks()
            {
                held.push((time, body));
                self.latest = self.latest.max(time);
            }
            if let (Body::Exit(task), Some(_)) = (&record.body, &self.twins) {
                self.ended.push((time, task.tid));
            }
            match record.body {
                Body::Ksymbol(symbol) => return self.hold(time, Change::Symbol(symbol), bytes),
                Body::Bpf(event) => {
                    if !event.unload
                        && let Err(error) = self.programs.add(event.id)
                    {
                        self.leave_out_programs(&error);
                    }
                    return self.hold(time, Change::Program(event), bytes);
                }
                Body::Lost(count) => self.lost += count,
                // All tasks outside our PID namespace have id 0. perf would take them for one.
                Body::Comm(comm) if comm.tid == 0 => return,
                Body::Fork(task) | Body::Exit(task) if task.tid == 0 => return,
                Body::Mapping(mapping) if mapping.pid == 0 => return,
                Body::Mapping(mut mapping) if kind == kind::MMAP2 => {
                    let age = self.age(time);
                    self.builds.identify(&mut mapping, age);
                    return self.out.identified(bytes, &mapping);
                }
                _ => {}
            }
        }
        self.out.bytes.extend_from_slice(bytes);
    }

    /// How long ago it was `time` by perf's clock.
    fn age(&mut self, time: u64) -> Option<Duration> {
        self.clock
            .take_if(|(_, read)| read.elapsed() > CLOCK_LIFETIME);
        self.clock = self.clock.or_else(|| Some((perf_clock()?, Instant::now())));
        let (then, read) = self.clock?;
        let now = Duration::from_nanos(then) + read.elapsed();
        Some(now.saturating_sub(Duration::from_nanos(time)))
    }

    fn hold(&mut self, time: u64, change: Change, bytes: &[u8]) {
        self.latest = self.latest.max(time);
        self.dedup.hold(time, change, bytes);
    }

    /// Deals with the records up to `time`, before which no more can arrive.
    pub(super) fn release(&mut self, time: u64) {
        self.dedup.release(time, &mut self.out);
        if let Some(twins) = &mut self.twins {
            for (_, tid) in self.ended.extract_if(.., |ended| ended.0 <= time) {
                twins
                    .extract_if((tid, 0)..=(tid, u64::MAX), |_, _| true)
                    .count();
            }
        }
        if let Some((held, detached)) = &mut self.execs {
            held.sort_by_key(|held| held.0);
            for (_, body) in held.extract_if(.., |held| held.0 <= time) {
                detached.follow(&body);
            }
        }
    }

    /// Makes up the MMAP2 records of a running process.
    pub(super) fn describe_mappings(&mut self, pid: u32) {
        for mut mapping in tasks::mappings(pid) {
            self.builds.identify(&mut mapping, None);
            self.out.mapping(&mapping);
        }
    }

    pub(super) fn leave_out_programs(&mut self, why: &Error) {
        let warnings = &mut self.summary.warnings;
        if !warnings.iter().any(|w| matches!(w, Warning::NoPrograms(_))) {
            warnings.push(Warning::NoPrograms(why.to_string()));
        }
    }
}
