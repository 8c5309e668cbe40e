//! `bpfperf report`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bpfperf::record::file::EventInfo;
use bpfperf::record::{Detail, EventProfile, Profile};
use serde_json::json;

use super::flamegraph::Flamegraph;
use super::graph::Graph;
use super::output::{self, Input, percent, printable};
use super::rows::{self, Key, Row, Weight, frame_name};
use super::{dump, header};

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are perf's flags")]
pub struct Report {
    #[command(flatten)]
    input: Input,
    /// List every record
    #[arg(short = 'D', long, conflicts_with_all = ["sort", "event", "flamegraph", "json"])]
    dump_raw_trace: bool,
    /// The columns to add samples up by
    #[arg(
        short,
        long,
        value_name = "KEYS",
        value_delimiter = ',',
        ignore_case = true
    )]
    #[arg(default_value = "comm,dso,symbol")]
    sort: Vec<Key>,
    /// Also give each function the samples of all that it calls, and sort by that
    #[arg(long, overrides_with = "no_children")]
    children: bool,
    /// Give each function only its own samples [default]
    #[arg(long, overrides_with = "children")]
    no_children: bool,
    /// Show the call chains under each row: graph, flat, folded or none; the least percentage; caller or callee
    #[arg(short = 'g', long, value_name = "HOW", num_args = 0..=1, default_missing_value = "graph")]
    #[arg(conflicts_with_all = ["json", "flamegraph"])]
    call_graph: Option<Graph>,
    /// Leave out the rows below this percentage
    #[arg(
        long,
        value_name = "PERCENT",
        default_value = "0",
        hide_default_value = true
    )]
    percent_limit: f64,
    /// Start with where and how the recording was made
    #[arg(long, conflicts_with_all = ["json", "flamegraph"])]
    header: bool,
    /// Print only that
    #[arg(long, conflicts_with_all = ["json", "flamegraph"])]
    header_only: bool,
    /// Accepted as perf does; the number of samples is always shown
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
    /// Show only this event, on whichever PMUs [default: all; for a flame graph, the first]
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
    /// Write a flame graph in place of the table; - is standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, conflicts_with_all = ["sort", "json"])]
    #[arg(default_missing_value = "flamegraph.svg")]
    flamegraph: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Accepted as perf does; the output is always plain
    #[arg(long, hide = true)]
    stdio: bool,
}

impl Report {
    pub fn run(self) -> Result<()> {
        if self.dump_raw_trace {
            return dump::run(self.input.path());
        }
        let mut profile = Profile::read_with(self.input.path(), self.detail())?;
        if self.header || self.header_only {
            output::print(|out| header::print(&profile.metadata, out))?;
        }
        if self.header_only {
            return Ok(());
        }
        output::warn(&profile.warnings);
        let mut events = profile.metadata.events.iter();
        if (self.children || self.graph().is_some()) && !events.any(EventInfo::has_call_chains) {
            eprintln!("bpfperf: warning: the recording has no call chains; record with -g");
        }
        if let Some(wanted) = &self.event {
            let names: Vec<_> = profile.events.iter().map(|e| printable(&e.name)).collect();
            profile
                .events
                .retain(|event| event.name == *wanted || event.name_without_pmu() == *wanted);
            if profile.events.is_empty() {
                bail!(
                    "no samples of {wanted}; the recording has [{}]",
                    names.join(", ")
                );
            }
        }
        if let Some(path) = &self.flamegraph {
            self.input.ensure_is_not(path)?;
            return draw(&profile, path);
        }
        Ok(if self.json {
            output::print_json(self.to_json(&profile), &profile.warnings)
        } else if profile.events.is_empty() {
            output::print(|out| writeln!(out, "# The recording has no samples."))
        } else {
            output::print(|out| profile.events.iter().try_for_each(|e| self.print(e, out)))
        }?)
    }

    fn graph(&self) -> Option<Graph> {
        self.call_graph.filter(|graph| graph.is_shown())
    }

    fn detail(&self) -> Detail {
        let mut detail = Detail::default();
        detail.tasks = self.sort.contains(&Key::Pid) || self.sort.contains(&Key::Tgid);
        detail.cpus = self.sort.contains(&Key::Cpu);
        detail.lines = self.sort.contains(&Key::Srcline);
        detail.without_callers =
            !self.children && self.graph().is_none() && self.flamegraph.is_none();
        detail
    }

    fn rows<'a>(&self, event: &'a EventProfile) -> Vec<Row<'a>> {
        let (mut rows, total) = (
            rows::add_up(event, &self.sort, self.children, !self.json),
            Weight::of(event),
        );
        rows.retain(|row| percent(row.children.period, total.period) >= self.percent_limit);
        rows
    }

    fn print(&self, event: &EventProfile, out: &mut dyn Write) -> io::Result<()> {
        let (total, rows) = (Weight::of(event), self.rows(event));
        let texts = |row: &Row<'_>| row.cells.iter().map(|cell| cell.text()).collect();
        let texts: Vec<Vec<_>> = rows.iter().map(texts).collect();
        let headings: Vec<_> = self.sort.iter().map(|k| k.names().0.to_owned()).collect();
        let all = || texts.iter().chain([&headings]);
        let width = |column: usize| all().map(|cells| cells[column].len()).max().unwrap_or(0);
        let widths: Vec<_> = (0..headings.len()).map(|c| width(c).min(80)).collect();
        let line = |cells: &[String]| {
            let cells = cells.iter().zip(&widths);
            let cells = cells.map(|(cell, &width)| format!("{:width$}", printable(cell)));
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        let name = printable(&event.name);
        writeln!(out, "# Samples: {} of event '{name}'", total.samples)?;
        writeln!(out, "# Event count (approx.): {}", total.period)?;
        if event.throttled > 0 {
            writeln!(out, "# {}", throttling(event))?;
        }
        let shares = if self.children {
            "Children       Self"
        } else {
            "Overhead"
        };
        writeln!(out, "#\n# {shares}    Samples  {}", line(&headings))?;
        for (row, cells) in rows.iter().zip(&texts) {
            if self.children {
                write!(out, "{:9.2}% ", percent(row.children.period, total.period))?;
            }
            let share = percent(row.own.period, total.period);
            writeln!(out, "{share:9.2}% {:10}  {}", row.own.samples, line(cells))?;
            if let Some(graph) = self.graph() {
                graph.print(row, self.children, total.period, out)?;
            }
        }
        writeln!(out)
    }

    fn to_json(&self, profile: &Profile) -> serde_json::Value {
        let events = profile.events.iter().map(|event| {
            let total = Weight::of(event);
            let rows = self.rows(event).into_iter().map(|Row { cells, own: weight, children, .. }| {
                let mut row = json!({
                    "overhead": percent(weight.period, total.period),
                    "samples": weight.samples,
                    "period": weight.period,
                });
                if self.children {
                    let overhead = percent(children.period, total.period);
                    row["children"] = json!({ "overhead": overhead, "samples": children.samples, "period": children.period });
                }
                for (key, cell) in self.sort.iter().zip(cells) {
                    row[key.names().1] = cell.json();
                }
                row
            });
            json!({
                "name": event.name,
                "samples": total.samples,
                "period": total.period,
                "throttled": event.throttled,
                "rows": rows.collect::<Vec<_>>(),
            })
        });
        json!({ "events": events.collect::<Vec<_>>() })
    }
}

fn throttling(event: &EventProfile) -> String {
    format!(
        "The kernel throttled {} {} times, and took no samples until the next tick",
        printable(&event.name),
        event.throttled
    )
}

/// Draws the first event, from every PMU that has it.
fn draw(profile: &Profile, path: &Path) -> Result<()> {
    let first = (profile.events.first()).context("the recording has no samples")?;
    let (mut graph, mut drawn) = (Flamegraph::default(), Vec::new());
    graph
        .notes
        .extend(profile.warnings.iter().map(ToString::to_string));
    for event in &profile.events {
        if event.name_without_pmu() != first.name_without_pmu() || drawn.contains(&&*event.name) {
            let name = printable(&event.name);
            eprintln!("bpfperf: warning: {name} is not in the flame graph; -e chooses an event");
            continue;
        }
        drawn.push(&*event.name);
        graph
            .notes
            .extend((event.throttled > 0).then(|| throttling(event)));
        for stack in &event.stacks {
            let frames = stack.frames.iter().rev();
            let frames = frames.map(frame_name);
            graph.add([&*stack.command].into_iter().chain(frames), stack.period);
        }
    }
    graph.write(path, &drawn.join(" + "), "events")
}
