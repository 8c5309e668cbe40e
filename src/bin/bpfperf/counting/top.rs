//! `bpfperf top`.

use std::io::{self, IsTerminal};
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bpfperf::counter::{Activity, Monitor, Value};
use bpfperf::event::Event;
use bpfperf::workload::{Supervisor, Wake};
use serde_json::json;

use super::screen::{INTERRUPT, Screen};
use crate::recording::output::{self, JSON_FORMAT, float, printable};
use crate::tools::common::nanoseconds;

/// The position of the columns' names among the lines.
const HEADING: usize = 2;

#[derive(clap::Args)]
pub struct Top {
    /// Also count these events in each run, which makes the runs slower
    #[arg(short, long, value_name = "EVENTS")]
    event: Vec<String>,
    /// The seconds from one display to the next
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    delay: Duration,
    /// Stop after N displays
    #[arg(short = 'n', long, value_name = "N")]
    iterations: Option<NonZeroU32>,
    /// Show only the first N programs
    #[arg(short = 'E', long, value_name = "N")]
    entries: Option<usize>,
    /// Sort by this column
    #[arg(short, long, value_enum, default_value = "cpu", ignore_case = true)]
    sort: Key,
    /// Print one table after the other [default unless on a terminal]
    #[arg(short, long, visible_alias = "stdio")]
    batch: bool,
    /// Print a line of JSON for each interval
    #[arg(short, long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Key {
    Cpu,
    Runs,
    Time,
    Id,
    Name,
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().parse()?;
    ensure!(
        (0.01..=86_400.0).contains(&seconds),
        "it must be from 0.01 to 86400"
    );
    Ok(Duration::from_secs_f64(seconds))
}

fn time_per_run(program: &Activity) -> u64 {
    nanoseconds(program.usage.time) / program.usage.runs.max(1)
}

/// An event's count, and the runs that it is for.
fn count(program: &Activity, event: usize) -> Option<(Value, u64)> {
    let row = program.counts.as_ref()?;
    let runs = row.runs()?;
    Some((
        row.counts()[event].total().value,
        runs.total().saturating_sub(runs.unmeasured()),
    ))
}

fn per_run(program: &Activity, event: usize) -> Option<f64> {
    match count(program, event)? {
        (Value::Counted(total), runs @ 1..) => Some(float(total) / float(runs)),
        _ => None,
    }
}

impl Top {
    pub fn run(mut self) -> Result<ExitCode> {
        let mut events = Vec::new();
        for list in &self.event {
            events.extend(Event::parse_list(list)?);
        }
        // A program that cannot be profiled is shown as such, and libbpf would write over the screen.
        libbpf_rs::set_print(None);
        crate::hold(&[])?;
        let mut supervisor =
            Supervisor::new(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT])?;
        let mut monitor = Monitor::start(&events)?;
        let is_live =
            !self.batch && !self.json && io::stdout().is_terminal() && io::stdin().is_terminal();
        let screen = is_live.then(Screen::enter).transpose()?;
        let mut shown = (self.delay, Vec::new());
        for _ in 0..self.iterations.map_or(u64::MAX, |count| count.get().into()) {
            let due = Instant::now() + self.delay;
            while let Some(screen) = &screen
                && Instant::now() < due
            {
                self.order(&mut shown.1);
                let mut lines = self.table(&shown, &events);
                "sort by: c cpu, r runs, t time, i id, n name;  q quits".clone_into(&mut lines[1]);
                screen.draw(&lines, HEADING)?;
                self.sort = match screen.key(&supervisor, due) {
                    Some(b'q' | INTERRUPT) => return Ok(ExitCode::SUCCESS),
                    Some(b'c') => Key::Cpu,
                    Some(b'r') => Key::Runs,
                    Some(b't') => Key::Time,
                    Some(b'i') => Key::Id,
                    Some(b'n') => Key::Name,
                    Some(_) => self.sort,
                    None => break,
                };
            }
            if supervisor.wait(Some(due))? == Wake::Signal {
                break;
            }
            shown = monitor.sample()?;
            self.order(&mut shown.1);
            if self.json {
                output::print(|out| writeln!(out, "{}", self.to_json(&shown, &events)))?;
            } else if screen.is_none() {
                output::print(|out| writeln!(out, "{}\n", self.table(&shown, &events).join("\n")))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn order(&self, programs: &mut [Activity]) {
        programs.sort_by(|a, b| {
            match self.sort {
                Key::Cpu => b.usage.time.cmp(&a.usage.time),
                Key::Runs => b.usage.runs.cmp(&a.usage.runs),
                Key::Time => time_per_run(b).cmp(&time_per_run(a)),
                Key::Name => a.name.cmp(&b.name),
                Key::Id => a.id.cmp(&b.id),
            }
            .then(a.id.cmp(&b.id))
        });
    }

    fn first<'a>(&self, programs: &'a [Activity]) -> impl Iterator<Item = &'a Activity> {
        programs.iter().take(self.entries.unwrap_or(usize::MAX))
    }

    fn table(
        &self,
        (length, programs): &(Duration, Vec<Activity>),
        events: &[Event],
    ) -> Vec<String> {
        let share = |time: Duration| 100.0 * time.div_duration_f64(*length);
        let (total, seconds) = (
            share(programs.iter().map(|own| own.usage.time).sum()),
            length.as_secs_f64(),
        );
        let columns: Vec<_> = events
            .iter()
            .map(|event| format!("{:>15} ", format!("{event}/run")))
            .collect();
        let mut lines = vec![
            format!(
                "{} BPF programs took {total:.2}% of one CPU in {seconds:.2} s",
                programs.len()
            ),
            String::new(),
            format!(
                "{:>7} {:>7} {:>10} {:>9} {}{:16} NAME",
                "ID",
                "CPU%",
                "RUNS/s",
                "ns/RUN",
                columns.concat(),
                "TYPE"
            ),
        ];
        let mut notes = Vec::new();
        for program in self.first(programs) {
            let Activity {
                id,
                usage,
                type_name,
                ..
            } = program;
            let cells = columns.iter().enumerate().map(|(event, heading)| {
                let cell = match (per_run(program, event), count(program, event)) {
                    (Some(number), _) => format!("{number:.1}"),
                    (_, Some((value @ Value::NotSupported, _))) => value.to_string(),
                    _ => "-".to_owned(),
                };
                format!("{cell:>0$} ", heading.len() - 1)
            });
            let (cells, name) = (cells.collect::<Vec<_>>().concat(), printable(&program.name));
            let (share, rate, time) = (
                share(usage.time),
                float(usage.runs) / seconds,
                time_per_run(program),
            );
            lines.push(format!(
                "{id:7} {share:7.2} {rate:10.0} {time:9} {cells}{type_name:16} {name}"
            ));
            notes.extend(
                (usage.skipped > 0)
                    .then(|| format!("# the kernel skipped {} runs of {id}", usage.skipped)),
            );
            let obstacle = program.obstacle.as_ref().filter(|_| usage.runs > 0);
            notes.extend(obstacle.map(|why| format!("# {}", printable(why))));
        }
        [lines, notes].concat()
    }

    fn to_json(
        &self,
        (length, programs): &(Duration, Vec<Activity>),
        events: &[Event],
    ) -> serde_json::Value {
        let programs = self.first(programs).map(|program| {
            let counts = events.iter().enumerate().filter_map(|(index, event)| {
                let (value, runs) = count(program, index)?;
                let total = if let Value::Counted(total) = value { Some(total) } else { None };
                Some(json!({ "name": event.name(), "count": total, "runs": runs, "per_run": per_run(program, index) }))
            });
            json!({
                "id": program.id,
                "name": program.name,
                "type": program.type_name,
                "runs": program.usage.runs,
                "skipped": program.usage.skipped,
                "time_ns": nanoseconds(program.usage.time),
                "cpu_percent": 100.0 * program.usage.time.div_duration_f64(*length),
                "events": counts.collect::<Vec<_>>(),
                "obstacle": program.obstacle,
            })
        });
        json!({ "format": JSON_FORMAT, "interval_ns": nanoseconds(*length), "programs": programs.collect::<Vec<_>>() })
    }
}
