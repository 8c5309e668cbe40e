//! The summary of `bpfperf trace`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use bpfperf::tools::trace::Call;
use serde_json::{Value, json};

use super::common::nanoseconds;
use crate::recording::output::{float, percent, printable};
use crate::spread::Spread;

const HEADING: &str = "
   syscall            calls  errors  total       min       avg       max       stddev
                                     (msec)    (msec)    (msec)    (msec)        (%)
   --------------- --------  ------ -------- --------- --------- ---------     ------";

/// By thread id.
#[derive(Default)]
pub struct Summary(BTreeMap<u32, Thread>);

#[derive(Default)]
struct Thread {
    name: String,
    /// Entries and returns.
    events: u64,
    /// The times and the errors of the calls that returned.
    calls: BTreeMap<String, (Spread, u64)>,
}

impl Thread {
    fn longest_first(&self) -> Vec<(&String, &(Spread, u64))> {
        let mut calls: Vec<_> = self.calls.iter().collect();
        calls.sort_by_key(|(_, (times, _))| Reverse(times.total));
        calls
    }
}

impl Summary {
    pub fn add(&mut self, call: &Call) {
        let thread = self.0.entry(call.thread.tid).or_default();
        thread.name.clone_from(&call.thread.name);
        thread.events += u64::from(call.entry_seen) + u64::from(call.result.is_some());
        if call.result.is_some() {
            let (times, errors) = thread.calls.entry(call.name.to_string()).or_default();
            times.add(call.duration.map_or(0, nanoseconds));
            *errors += u64::from(call.error().is_some());
        }
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut threads: Vec<_> = self.0.iter().collect();
        threads.sort_by_key(|(_, thread)| thread.events);
        let all = self.0.values().map(|thread| thread.events).sum();
        writeln!(out, "\n Summary of events:")?;
        for (tid, thread) in threads {
            let (name, events) = (printable(&thread.name), thread.events);
            writeln!(
                out,
                "\n {name} ({tid}), {events} events, {:.1}%\n{HEADING}",
                percent(events, all)
            )?;
            for (name, (times, errors)) in thread.longest_first() {
                let [total, min, mean, max] = [
                    float(times.total),
                    float(times.min),
                    times.mean(),
                    float(times.max),
                ]
                .map(|ns| ns / 1e6);
                let (calls, error) = (times.count, times.error_percent());
                writeln!(
                    out,
                    "   {name:15} {calls:8} {errors:6} {total:9.3} {min:9.3} {mean:9.3} {max:9.3} {error:9.2}%"
                )?;
            }
        }
        Ok(())
    }

    pub fn to_json(&self) -> Value {
        let threads = self.0.iter().map(|(tid, thread)| {
            let calls = thread.longest_first().into_iter().map(|(name, (times, errors))| {
                json!({
                    "syscall": name,
                    "calls": times.count,
                    "errors": errors,
                    "total_ns": times.total,
                    "min_ns": times.min,
                    "max_ns": times.max,
                    "stddev_percent": times.error_percent(),
                })
            });
            json!({ "tid": tid, "name": thread.name, "events": thread.events, "calls": calls.collect::<Vec<_>>() })
        });
        threads.collect()
    }
}
