//! The summary of `bpfperf sched timehist`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use bpfperf::sched::{Slice, TaskId, Tasks};
use serde_json::{Value, json};

use super::timehist::label;
use crate::recording::output::{Thousandths, percent};
use crate::spread::Spread;

const HEADING: &str = "
Runtime summary
                          comm  parent   sched-in     run-time    min-run     avg-run     max-run  stddev  migrations
                                          (count)       (msec)     (msec)      (msec)      (msec)       %
---------------------------------------------------------------------------------------------------------------------";

#[derive(Default)]
pub struct Summary {
    tasks: BTreeMap<TaskId, Stays>,
    /// Each CPU's idle time.
    idle: BTreeMap<u32, u64>,
    switches: u64,
    /// The first and the last switch.
    span: Option<(u64, u64)>,
}

#[derive(Default)]
struct Stays {
    count: u64,
    /// Those whose start was recorded.
    measured: Spread,
    migrations: u64,
}

fn milliseconds(nanoseconds: u64) -> Thousandths {
    Thousandths(nanoseconds / 1000)
}

impl Summary {
    pub fn add(&mut self, slice: &Slice) {
        self.span.get_or_insert((slice.end_ns, 0)).1 = slice.end_ns;
        self.switches += 1;
        let idle = self.idle.entry(slice.cpu).or_default();
        if slice.task == TaskId::IDLE {
            *idle += slice.run_ns;
            return;
        }
        let stays = self.tasks.entry(slice.task).or_default();
        stays.count += 1;
        if slice.run_ns > 0 {
            stays.measured.add(slice.run_ns);
        }
    }

    pub fn migrate(&mut self, task: TaskId) {
        self.tasks.entry(task).or_default().migrations += 1;
    }

    fn ran(&self) -> impl Iterator<Item = (TaskId, &Stays)> {
        let all = self.tasks.iter();
        all.filter_map(|(id, stays)| (stays.count > 0).then_some((*id, stays)))
    }

    fn length(&self) -> u64 {
        self.span
            .map_or(0, |(first, last)| last.saturating_sub(first))
    }

    pub fn print(&self, tasks: &Tasks, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{HEADING}")?;
        for (
            id,
            Stays {
                count,
                measured,
                migrations,
            },
        ) in self.ran()
        {
            let (name, parent) = (
                label(id, &tasks[id]),
                tasks[id].parent.map_or(-1, i64::from),
            );
            let times = [
                measured.total,
                measured.min,
                measured.total / measured.count.max(1),
                measured.max,
            ];
            let ([total, min, mean, max], error) =
                (times.map(milliseconds), measured.error_percent());
            writeln!(
                out,
                "{name:>30} {parent:7} {count:10} {total:12} {min:10} {mean:11} {max:11} {error:7.2} {migrations:11}"
            )?;
        }
        writeln!(out, "\nIdle stats:")?;
        for (cpu, &idle) in &self.idle {
            let (time, share) = (milliseconds(idle), percent(idle, self.length()));
            writeln!(
                out,
                "    CPU {cpu:2} idle for {time:10}  msec  ({share:6.2}%)"
            )?;
        }
        let run = self.ran().map(|(_, stays)| stays.measured.total).sum();
        writeln!(
            out,
            "\n    Total number of unique tasks: {}",
            self.ran().count()
        )?;
        writeln!(out, "Total number of context switches: {}", self.switches)?;
        writeln!(
            out,
            "           Total run time (msec): {}",
            milliseconds(run)
        )?;
        writeln!(
            out,
            "    Total scheduling time (msec): {}  (x {})",
            milliseconds(self.length()),
            self.idle.len()
        )
    }

    pub fn to_json(&self, tasks: &Tasks) -> Value {
        let rows = self.ran().map(|(id, stays)| {
            json!({
                "name": tasks[id].name,
                "tid": tasks[id].tid,
                "pid": tasks[id].pid,
                "parent": tasks[id].parent,
                "sched_in": stays.count,
                "run_ns": stays.measured.total,
                "min_run_ns": stays.measured.min,
                "avg_run_ns": stays.measured.mean(),
                "max_run_ns": stays.measured.max,
                "stddev_percent": stays.measured.error_percent(),
                "migrations": stays.migrations,
            })
        });
        json!({ "tasks": rows.collect::<Vec<_>>(), "idle_ns": self.idle, "length_ns": self.length() })
    }
}
