//! Decides the [`Outcome`] of what happened in a guest.

pub mod expect;
mod scan;
mod splat;
mod tap;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub use scan::{Parsed, Parser, Scan, brief, failure_for};
pub use splat::{KernelLog, Splat, describe_crash, functions, signature};
pub use tap::Tap;

use crate::capture::Capture;
use crate::config::Config;
use crate::keywords;
use crate::plan::CellId;
use crate::protocol::{State, Status};
use crate::topology::Topology;

keywords!(Outcome "outcome" {
    Pass = "pass",
    Skip = "skip",
    Xfail = "xfail",
    Ignored = "ignored",
    Fail = "fail",
    Flaky = "flaky",
    Timeout = "timeout",
    Splat = "splat",
    Crash = "crash",
    Error = "error",
});

impl Outcome {
    pub fn is_as_expected(self) -> bool {
        matches!(self, Self::Pass | Self::Skip | Self::Xfail | Self::Ignored)
    }
}

/// Why a result is no plain pass, where its outcome alone does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Cause {
    ExitStatus {
        status: u8,
    },
    Signal {
        signal: u8,
    },
    /// Its program was not found, or could not be executed.
    NotStarted,
    /// Its producer said `not ok`.
    Reported,
    /// Its output or its metrics are cut short or malformed.
    BrokenOutput,
    /// `require` or `forbid`.
    Pattern,
    Skipped,
    /// It passed, and an `expect` entry says otherwise.
    UnexpectedPass,
    Metric,
    /// An `expect` entry, a baseline or an earlier run names a test that is not there.
    Missing,
    OutOfMemory,
}

const MAX_METRICS_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    /// The first line is a summary.
    pub message: String,
}

impl Verdict {
    pub fn new(outcome: Outcome, message: impl Into<String>) -> Self {
        Self {
            outcome,
            cause: None,
            message: message.into(),
        }
    }

    pub fn fail(cause: Cause, message: impl Into<String>) -> Self {
        Self::new(Outcome::Fail, message).because(cause)
    }

    pub fn skip(reason: impl Into<String>) -> Self {
        Self::new(Outcome::Skip, reason).because(Cause::Skipped)
    }

    pub fn because(self, cause: Cause) -> Self {
        Self {
            cause: Some(cause),
            ..self
        }
    }

    pub fn pass() -> Self {
        Self::new(Outcome::Pass, "")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Stream {
    Out,
    Err,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum End {
    Exited(Status),
    TimedOut(Duration),
    Crashed(String),
}

/// One process's run in a guest.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Execution {
    pub end: End,
    pub duration: Duration,
    pub metrics: Vec<u8>,
    pub splats: Vec<Splat>,
}

/// A result that a process printed.
#[derive(Debug)]
pub struct Reported {
    pub name: String,
    pub verdict: Verdict,
    /// The comments and other lines that belong to it.
    pub output: Capture,
}

pub struct Judgement {
    pub process: Verdict,
    pub output: Capture,

    pub reported: Vec<Reported>,
    pub metrics: BTreeMap<String, f64>,
}

/// Why the guest is not the planned machine, if it is not.
pub fn wrong_machine(planned: &Topology, state: &State) -> Option<String> {
    let Topology {
        possible, online, ..
    } = planned;
    let difference = if state.possible == possible.to_string() && state.online == online.to_string()
    {
        let seen = state
            .watched
            .iter()
            .map(String::as_str)
            .chain(std::iter::repeat(""));
        let mut files = planned.observations().into_iter().zip(seen);
        let ((path, wanted), seen) = files.find(|((_, wanted), seen)| wanted != seen)?;
        format!("{path} has `{seen}`, not `{wanted}`")
    } else {
        format!(
            "it has CPUs {} possible and {} online, not {possible} and {online}",
            state.possible, state.online
        )
    };
    Some(format!(
        "the guest is not the planned machine: {difference}"
    ))
}

/// Drops the splats that matrix.yaml allows here.
pub fn retain_unknown(
    splats: &mut Vec<Splat>,
    config: &Config,
    cell: &CellId,
    suite: Option<&str>,
) {
    let allowed = || cell.entries(&config.allow_splats, suite);
    splats.retain(|splat| !allowed().any(|entry| entry.pattern.0.is_match(splat.text.as_bytes())));
}

pub fn of_splats(splats: &[Splat]) -> Option<Verdict> {
    const SHOWN: usize = 3;
    let first = splats.iter().min_by_key(|splat| splat.is_out_of_memory)?;
    let mut lines = vec![first.headline().to_owned()];
    let shown = splats.iter().take(SHOWN).map(|splat| splat.text.trim_end());
    lines.extend(
        shown
            .filter(|text| *text != first.headline())
            .map(String::from),
    );
    if splats.len() > SHOWN {
        lines.push(format!("and {} more in kernel.log", splats.len() - SHOWN));
    }
    Some(if first.is_out_of_memory {
        let message = format!(
            "the guest ran out of memory (see --memory): {}",
            lines.join("\n")
        );
        Verdict::new(Outcome::Splat, message).because(Cause::OutOfMemory)
    } else {
        Verdict::new(Outcome::Splat, lines.join("\n"))
    })
}

/// What the kernel or the clock has to say against a run, whatever the process did.
pub fn of_kernel(execution: &Execution) -> Option<Verdict> {
    match (&execution.end, of_splats(&execution.splats)) {
        (End::Crashed(text), _) => Some(Verdict::new(Outcome::Crash, text)),
        (_, Some(splat)) => Some(splat),
        (End::TimedOut(limit), _) => Some(Verdict::new(
            Outcome::Timeout,
            format!("no end within {}", humantime::format_duration(*limit)),
        )),
        (End::Exited(_), None) => None,
    }
}

/// Lines of `NAME VALUE`. A name may have spaces, and its last value stands.
fn parse_metrics(file: &[u8]) -> Result<BTreeMap<String, f64>, String> {
    if file.len() > MAX_METRICS_BYTES {
        return Err("its metrics are larger than the limit of 1 MiB".into());
    }
    let text = String::from_utf8_lossy(file);
    let metric = |line: &str| {
        let (name, value) = line.rsplit_once(char::is_whitespace)?;
        Some((
            name.trim_end().to_owned(),
            value.parse().ok().filter(|value: &f64| value.is_finite())?,
        ))
    };
    (text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty()))
    .map(|line| metric(line).ok_or_else(|| format!("the metric line `{line}` is not NAME VALUE")))
    .collect()
}

/// One verdict for a test's attempts, and the index of the attempt that shows it best.
pub fn of_attempts(attempts: &[Verdict]) -> (Verdict, usize) {
    // A good attempt makes up for none of these, so they are never just flaky.
    let is_final = |attempt: &Verdict| {
        matches!(attempt.outcome, Outcome::Crash | Outcome::Splat)
            || attempt.cause == Some(Cause::Metric)
    };
    let rank = |&(_, attempt): &(usize, &Verdict)| {
        (
            !is_final(attempt),
            attempt.outcome.is_as_expected(),
            attempt.outcome == Outcome::Error,
        )
    };
    let shown = attempts
        .iter()
        .enumerate()
        .min_by_key(rank)
        .map_or(0, |(index, _)| index);
    let mut verdict = attempts[shown].clone();
    let has = |outcomes: &[Outcome]| {
        attempts
            .iter()
            .any(|attempt| outcomes.contains(&attempt.outcome))
    };
    if attempts
        .iter()
        .any(|attempt| attempt.outcome != verdict.outcome)
    {
        let outcomes: Vec<_> = attempts
            .iter()
            .map(|attempt| attempt.outcome.to_string())
            .collect();
        let differ = format!("its attempts differ: {}", outcomes.join(", "));
        // What never went well is no flake, and neither is the harness's own failure.
        if has(&[Outcome::Pass, Outcome::Xfail]) && !has(&[Outcome::Error]) && !is_final(&verdict) {
            verdict.outcome = Outcome::Flaky;
            verdict.message = format!("{differ}\n{}", verdict.message).trim_end().into();
        } else {
            // A long report's end is not shown, so this stands right under the summary.
            let end = verdict.message.find('\n').unwrap_or(verdict.message.len());
            verdict.message.insert_str(end, &format!("\n{differ}"));
        }
    }
    (verdict, shown)
}
