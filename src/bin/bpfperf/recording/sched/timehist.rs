//! `bpfperf sched timehist`.

use std::io::{self, Write};

use bpfperf::cpu::{CpuId, CpuSet};
use bpfperf::record::Warning;
use bpfperf::sched::{Slice, Task, TaskId, Timehist, What, for_each_event};
use serde_json::json;

use super::summary::Summary;
use crate::recording::output::{self, Input, JSON_FORMAT, Seconds, Thousandths, printable};

const HEADING: &str = "
           time    cpu  task name                       wait time  sch delay   run time
                        [tid/pid]                          (msec)     (msec)     (msec)
--------------- ------  ------------------------------  ---------  ---------  ---------";

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are perf's flags")]
pub struct Command {
    #[command(flatten)]
    input: Input,
    /// Show only these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST")]
    cpu: Option<CpuSet>,
    /// Show only these processes
    #[arg(short, long, value_name = "PIDS", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Show only these threads
    #[arg(short, long, value_name = "TIDS", value_delimiter = ',')]
    tid: Vec<u32>,
    /// Add the state that each task left the CPU in
    #[arg(long)]
    state: bool,
    /// Show only each task's totals
    #[arg(short, long)]
    summary: bool,
    /// Show each task's totals after the list
    #[arg(short = 'S', long)]
    with_summary: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        let mut out = output::stdout();
        let mut history = Timehist::default();
        // Rows are printed as they come, so that memory stays flat. The heading waits for the
        // first, so that an unreadable file prints nothing.
        let (mut started, mut earlier) = (false, 0);
        let mut summary = (self.summary || self.with_summary).then(Summary::default);
        let mut trace = for_each_event(self.input.path(), |event, tasks| {
            let slice = history.follow(event);
            let slice = slice.filter(|slice| self.shows(slice.cpu, &tasks[slice.task]));
            earlier += slice.map_or(0, |slice| slice.earlier);
            match (&mut summary, slice, event.what) {
                (Some(summary), Some(slice), _) => summary.add(&slice),
                (Some(summary), _, What::Migration { task, to_cpu, .. })
                    if self.shows(to_cpu, &tasks[task]) =>
                {
                    summary.migrate(task);
                }
                _ => {}
            }
            if let Some(slice) = slice.filter(|_| !self.summary) {
                match (std::mem::replace(&mut started, true), self.json) {
                    (false, _) => self.heading(&mut out)?,
                    (true, true) => writeln!(out, ",")?,
                    (true, false) => {}
                }
                self.row(&slice, &tasks[slice.task], &mut out)?;
            }
            anyhow::Ok(())
        })?;
        trace
            .warnings
            .extend((earlier > 0).then_some(Warning::EarlierTimes(earlier)));
        if !started && (self.json || !self.summary) {
            self.heading(&mut out)?;
        }
        if self.json {
            let warnings = output::warnings_json(&trace.warnings);
            let summary = summary.map(|own| format!(",\"summary\":{}", own.to_json(&trace.tasks)));
            writeln!(
                out,
                "\n]{},\"warnings\":{warnings}}}",
                summary.unwrap_or_default()
            )?;
        } else if let Some(summary) = summary {
            summary.print(&trace.tasks, &mut out)?;
        }
        out.flush()?;
        output::warn(&trace.warnings);
        Ok(())
    }

    fn shows(&self, cpu: u32, task: &Task) -> bool {
        let any_task = self.pid.is_empty() && self.tid.is_empty();
        let in_process = task.pid.is_some_and(|pid| self.pid.contains(&pid));
        (any_task || in_process || self.tid.contains(&task.tid))
            && (self.cpu.as_ref()).is_none_or(|cpus| cpus.contains(CpuId::new(cpu)))
    }

    fn heading(&self, out: &mut impl Write) -> io::Result<()> {
        if self.json {
            return writeln!(out, "{{\"format\":{JSON_FORMAT},\"slices\":[");
        }
        for (line, state) in HEADING.lines().skip(1).zip(["  state", "", "  -----"]) {
            writeln!(out, "{line}{}", if self.state { state } else { "" })?;
        }
        Ok(())
    }

    fn row(&self, slice: &Slice, task: &Task, out: &mut impl Write) -> io::Result<()> {
        let times = [
            ("wait_ns", slice.wait_ns, slice.unknown.wait),
            ("delay_ns", slice.delay_ns, slice.unknown.delay),
            ("run_ns", slice.run_ns, slice.unknown.run),
        ];
        if self.json {
            let unknown = times.iter().filter(|time| time.2).map(|time| time.0);
            let row = json!({
                "unknown": unknown.collect::<Vec<_>>(),
                "time_ns": slice.end_ns,
                "cpu": slice.cpu,
                "name": task.name,
                "tid": task.tid,
                "pid": task.pid,
                "wait_ns": slice.wait_ns,
                "delay_ns": slice.delay_ns,
                "run_ns": slice.run_ns,
                "state": slice.state,
            });
            return write!(out, "{row}");
        }
        let label = label(slice.task, task);
        let (time, cpu) = (Seconds(slice.end_ns), slice.cpu);
        write!(out, "{time:15} [{cpu:04}]  {label:30}")?;
        for (_, nanoseconds, unknown) in times {
            if unknown {
                write!(out, " {:>10}", "?")?;
            } else {
                write!(out, " {:10}", Thousandths(nanoseconds / 1000))?;
            }
        }
        if self.state {
            write!(out, "      {}", slice.state.escape_default())?;
        }
        writeln!(out)
    }
}

pub fn label(id: TaskId, task: &Task) -> String {
    let (name, tid) = (printable(&task.name), task.tid);
    match task.pid {
        _ if id == TaskId::IDLE => "<idle>".to_owned(),
        Some(pid) if pid != tid => format!("{name}[{tid}/{pid}]"),
        _ => format!("{name}[{tid}]"),
    }
}
