//! `cargo xtask bench`: speed and memory against their targets, as ratios within one run.
//! A missed target is reported and fails nothing; these are benchmarks, not tests.

mod bare_qemu;
mod busy;
mod counting;
mod first_run;
mod kmatrix;
mod pool;
mod readers;
mod release;
mod results;
mod scaling;
mod start_up;

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::repository::Repository;
use crate::setup::Need;

type Group = fn(&Repository) -> Result<()>;

const GROUPS: [(&str, Group); 14] = [
    ("start-up", start_up::run),
    ("pool", pool::run),
    ("nextest", pool::nextest),
    ("changed", pool::changed),
    ("installed", first_run::installed),
    ("release", release::run),
    ("results", results::run),
    ("root", start_up::large_root),
    ("scaling", scaling::run),
    ("parallel", busy::parallel),
    ("soak", busy::soak),
    ("counting", counting::run),
    ("sched", readers::sched),
    ("report", readers::profile),
];

#[derive(clap::Args)]
pub struct Args {
    /// Only these groups
    #[arg(value_parser = GROUPS.map(|(name, _)| name))]
    groups: Vec<String>,
}

impl Args {
    fn chooses(&self, group: &str) -> bool {
        self.groups.is_empty() || self.groups.iter().any(|chosen| chosen == group)
    }

    pub fn needs(&self) -> Vec<Need> {
        let perf = Need(&["perf", "--version"], ["linux-perf", "perf", "perf"]);
        let for_perf = (self.chooses("sched") || self.chooses("report")).then_some(perf);
        let for_browser = crate::reports::NEEDS
            .iter()
            .filter(|_| self.chooses("results"));
        let for_curl = self.chooses("installed").then_some(crate::projects::CURL);
        for_browser
            .copied()
            .chain(for_perf)
            .chain(for_curl)
            .collect()
    }
}

/// A limit, and its unit.
pub enum Target {
    AtMost(f64, &'static str),
    AtLeast(f64, &'static str),
}

impl Target {
    /// Prints a row of the Markdown table. `basis` has the figures that `value` was made from.
    pub fn report(&self, what: &str, basis: &str, value: f64) {
        let (relation, limit, unit, is_met) = match *self {
            Self::AtMost(limit, unit) => ("≤", limit, unit, value <= limit),
            Self::AtLeast(limit, unit) => ("≥", limit, unit, value >= limit),
        };
        let verdict = if is_met { "met" } else { "**missed**" };
        println!("| {what} | {basis} | {value:.2}{unit} | {relation} {limit}{unit} | {verdict} |");
    }
}

/// Each job's median time in seconds. They take turns, so that a drifting machine hits all alike.
pub fn medians<const N: usize>(
    rounds: usize,
    jobs: [&dyn Fn() -> Result<()>; N],
) -> Result<[f64; N]> {
    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..rounds {
        for (job, times) in jobs.iter().zip(&mut times) {
            let started = Instant::now();
            job()?;
            times.push(started.elapsed().as_secs_f64());
        }
    }
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    }))
}

/// Waits for a process that must succeed. Returns the peak of its own resident memory in bytes, as
/// last seen before its end.
pub fn peak_memory(command: &mut Command) -> Result<f64> {
    let mut child = command.spawn()?;
    let mut kibibytes: Option<f64> = None;
    let status = loop {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let now = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
        kibibytes = now.or(kibibytes);
        if let Some(status) = child.try_wait()? {
            break status;
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    ensure!(status.success(), "{command:?}: {status}");
    Ok(kibibytes.context("the process ended before it was measured")? * 1024.0)
}

pub fn run(repository: &Repository, args: &Args) -> Result<()> {
    println!("| Work | Figures | Result | Target | |\n|---|---|---|---|---|");
    for (name, group) in GROUPS {
        if args.chooses(name) {
            group(repository)?;
        }
    }
    Ok(())
}
