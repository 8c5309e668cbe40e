//! `bpfperf lock`.

use std::cmp::Reverse;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use bpfperf::tools::lock::{Contention, Group, Grouping, Locks, TYPES};
use serde_json::{Value, json};

use super::common::{self, Columns, Common, Tasks};
use crate::recording::output::printable;

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Key {
    Contended,
    WaitTotal,
    WaitMax,
    AvgWait,
}

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Command {
    #[command(subcommand)]
    named: Option<Named>,
    #[command(flatten)]
    arguments: Arguments,
}

#[derive(clap::Subcommand)]
enum Named {
    /// The same, under perf's name
    #[command(alias = "con")]
    Contention(Arguments),
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        self.named
            .map_or(self.arguments, |Named::Contention(own)| own)
            .run()
    }
}

#[derive(clap::Args)]
struct Arguments {
    /// Add up by thread, not by caller
    #[arg(short, long)]
    threads: bool,
    /// Add up by the lock's address, not by caller
    #[arg(short, long, conflicts_with = "threads")]
    lock_addr: bool,
    /// Show only these types of lock, such as mutex,rwsem:W
    #[arg(short = 'Y', long, value_name = "TYPES", value_delimiter = ',')]
    #[arg(value_parser = known_type)]
    type_filter: Vec<String>,
    /// Sort by this column
    #[arg(
        short,
        long,
        value_enum,
        default_value = "wait_total",
        ignore_case = true
    )]
    key: Key,
    /// Print only the first N lines
    #[arg(short = 'E', long, value_name = "N")]
    entries: Option<usize>,
    #[command(flatten)]
    tasks: Tasks,
    #[command(flatten)]
    common: Common,
}

/// `rwsem` stands for both `rwsem:R` and `rwsem:W`.
fn selects(wanted: &str, lock_type: &str) -> bool {
    let family = lock_type.split(':').next().unwrap_or_default();
    [lock_type, family]
        .iter()
        .any(|name| name.eq_ignore_ascii_case(wanted.trim()))
}

fn known_type(wanted: &str) -> Result<String, String> {
    if TYPES.iter().any(|name| selects(wanted, name)) {
        return Ok(wanted.to_owned());
    }
    Err(format!("the types are {}", TYPES.join(", ")))
}

impl Arguments {
    fn run(self) -> Result<ExitCode> {
        let (grouping, column) = match (self.threads, self.lock_addr) {
            (true, _) => (Grouping::Thread, "thread"),
            (_, true) => (Grouping::Lock, "address"),
            _ => (Grouping::Caller, "caller"),
        };
        self.common.with_output(&self.tasks, |run, out| {
            let tool = Locks::start(grouping, &run.options)?;
            let (report, status) = run.watch(tool, None, Locks::finish)?;
            common::warn(report.losses, false);
            let all = report.contentions.len();
            let rows = self.select(report.contentions);
            let json = || json!({ "contentions": rows.iter().map(row_json).collect::<Value>() });
            let text = |out: &mut dyn Write| print(out, &rows, all, column);
            (self.common).print(out, ("lock", report.losses), json, text)?;
            Ok(status)
        })
    }

    fn select(&self, mut rows: Vec<Contention>) -> Vec<Contention> {
        let types = &self.type_filter;
        rows.retain(|row| types.is_empty() || types.iter().any(|t| selects(t, row.lock_type)));
        rows.sort_by_key(|Contention { times, .. }| {
            Reverse(match self.key {
                Key::Contended => times.count.into(),
                Key::WaitTotal => times.total.as_nanos(),
                Key::WaitMax => times.max.as_nanos(),
                Key::AvgWait => times.average().as_nanos(),
            })
        });
        rows.truncate(self.entries.unwrap_or(usize::MAX));
        rows
    }
}

fn label(group: &Group) -> String {
    match group {
        Group::Caller(Some(function)) => function.to_string(),
        Group::Thread(thread) => {
            format!("{} {}/{}", printable(&thread.name), thread.pid, thread.tid)
        }
        Group::Lock(address) => format!("{address:#x}"),
        _ => "[unknown]".to_owned(),
    }
}

fn row_json(row: &Contention) -> Value {
    let (field, group) = match &row.group {
        Group::Caller(function) => ("caller", function.as_deref().into()),
        Group::Thread(thread) => ("thread", json!(thread)),
        lock => ("address", label(lock).into()),
    };
    json!({ field: group, "type": row.lock_type, "times": row.times })
}

fn print(out: &mut dyn Write, rows: &[Contention], all: usize, column: &str) -> Result<()> {
    if all == 0 {
        return Ok(writeln!(out, "No wait for a lock was seen.")?);
    }
    let heading = common::heading(["contended", "total wait", "max wait", "avg wait"]);
    writeln!(out, "{heading} {:>12}  {column}", "type")?;
    for row in rows {
        let (times, group) = (Columns(row.times), label(&row.group));
        writeln!(out, "{times} {:>12}  {group}", row.lock_type)?;
    }
    if rows.len() < all {
        writeln!(out, "\n# lines not shown: {}", all - rows.len())?;
    }
    Ok(())
}
