//! From what happened in a guest to an [`Outcome`]. No I/O.

pub mod expect;
mod scan;
mod splat;
mod tap;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub use scan::{Scan, listed_tests};
pub use splat::{KernelLog, describe_crash};
pub use tap::TapResult;

use crate::config::{AllowedSplat, HasAxes, keywords};
use crate::cpus::Topology;
use crate::plan::CellId;
use crate::protocol::{State, Status};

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

const SKIP_STATUS: u8 = 77;
const MAX_METRICS_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The first line is a summary.
    pub message: String,
}

impl Verdict {
    pub fn new(outcome: Outcome, message: impl Into<String>) -> Self {
        Self {
            outcome,
            message: message.into(),
        }
    }

    pub fn pass() -> Self {
        Self::new(Outcome::Pass, "")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Out,
    Err,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Exited(Status),
    TimedOut(Duration),
    Crashed(String),
}

/// One process's run in a guest.
#[derive(Clone, Debug)]
pub struct Execution {
    pub end: End,
    pub duration: Duration,
    pub metrics: Vec<u8>,
    pub splats: Vec<String>,
    /// The kernel's line about a process that it killed for memory.
    pub out_of_memory: Option<String>,
}

pub struct Judgement {
    pub process: Verdict,
    /// The results that the process reported, if its suite speaks TAP.
    pub reported: Vec<TapResult>,
    pub metrics: BTreeMap<String, f64>,
}

/// Why the guest is not the planned machine, if it is not.
pub fn wrong_machine(planned: &Topology, state: &State) -> Option<String> {
    let Topology { possible, online } = planned;
    (state.possible != possible.to_string() || state.online != online.to_string()).then(|| {
        format!(
            "the guest is not the planned machine: it has CPUs {} possible and {} online, not {possible} and {online}",
            state.possible, state.online
        )
    })
}

/// Drops the splats that matrix.yaml allows here.
pub fn retain_unknown(
    splats: &mut Vec<String>,
    allowed: &[AllowedSplat],
    cell: &CellId,
    suite: Option<&str>,
) {
    let allows = |entry: &AllowedSplat, splat: &String| {
        cell.matches(entry.axes(), suite) && entry.pattern.0.is_match(splat.as_bytes())
    };
    splats.retain(|splat| !allowed.iter().any(|entry| allows(entry, splat)));
}

pub fn of_splats(splats: &[String]) -> Option<Verdict> {
    const SHOWN: usize = 3;
    let headline = splat::headline(splats.first()?);
    let more = if splats.len() > SHOWN {
        format!("and {} more in kernel.log", splats.len() - SHOWN)
    } else {
        String::new()
    };
    let text = splats[..splats.len().min(SHOWN)].concat();
    Some(Verdict::new(
        Outcome::Splat,
        format!("{headline}\n{text}{more}").trim_end(),
    ))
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

pub fn judge(execution: &Execution, scan: &mut Scan) -> Judgement {
    scan.finish();
    let (reported, stream) = scan.tap.take().map(tap::Tap::finish).unzip();
    let reported: Vec<_> = reported.unwrap_or_default();
    let metrics = parse_metrics(&execution.metrics);
    let mut process = of_kernel(execution).unwrap_or_else(|| {
        // A producer exits 1 when a result is `not ok`. Counting that again would defeat `expect`.
        let explained = reported
            .iter()
            .any(|result| result.verdict.outcome == Outcome::Fail);
        let by_status = match &execution.end {
            End::Exited(Status::Code(1..=76 | 78..=125)) if explained => Verdict::pass(),
            // kselftest's status for a skip.
            End::Exited(Status::Code(4))
                if stream
                    .as_ref()
                    .is_some_and(|stream| stream.outcome == Outcome::Skip) =>
            {
                Verdict::pass()
            }
            End::Exited(status) => of_status(status, scan),
            _ => Verdict::pass(),
        };
        let bad_metrics = metrics
            .as_ref()
            .err()
            .map(|problem| Verdict::new(Outcome::Fail, problem));
        let fail = |problem| Verdict::new(Outcome::Fail, problem);
        // A skip excuses output that is missing, and none that is wrong.
        let broken_stream = (stream.clone()).filter(|_| !reported.is_empty());
        let wrong = [broken_stream, scan.forbidden.clone().map(fail), bad_metrics];
        let missing = [stream, missing_pattern(scan).map(fail)];
        let (failed, excused) = match by_status.outcome {
            Outcome::Skip | Outcome::Ignored => (None, Some(by_status)),
            _ => (Some(by_status), None),
        };
        ([failed]
            .into_iter()
            .chain(wrong)
            .chain([excused])
            .chain(missing))
        .flatten()
        .find(|verdict| verdict.outcome != Outcome::Pass)
        .unwrap_or_else(Verdict::pass)
    });
    if let Some(line) = execution
        .out_of_memory
        .as_ref()
        .filter(|_| !process.outcome.is_as_expected())
    {
        process.message = format!("the guest ran out of memory; {}\n{line}", process.message);
    }
    Judgement {
        process,
        reported,
        metrics: metrics.unwrap_or_default(),
    }
}

fn of_status(status: &Status, scan: &Scan) -> Verdict {
    let fail = |message: String| Verdict::new(Outcome::Fail, message);
    match (status, scan.libtest_summary.as_deref()) {
        (Status::NotFound(reason) | Status::CannotExecute(reason), _) => {
            Verdict::new(Outcome::Error, reason)
        }
        (Status::Signal(signal), _) => fail(format!("killed by signal {signal}")),
        (Status::Code(SKIP_STATUS), _) => Verdict::new(Outcome::Skip, &scan.last_stderr_line),
        (Status::Code(101), _) if !scan.panic.is_empty() => fail(scan.panic.join(" ")),
        (Status::Code(code @ 1..), _) => fail(format!("exit status {code}")),
        (Status::Code(0), _) if scan.suite.cargo.is_none() => Verdict::pass(),
        // libtest also exits 0 for a name that matches nothing, and so does a test that calls exit.
        (_, Some(summary)) if summary.starts_with("ok. 1 passed; 0 failed;") => Verdict::pass(),
        (_, Some(summary)) if summary.starts_with("ok. 0 passed; 0 failed; 1 ignored;") => {
            Verdict::new(Outcome::Ignored, "marked as ignored in its source")
        }
        _ => fail("exit status 0, but libtest did not say that one test passed".into()),
    }
}

fn missing_pattern(scan: &Scan) -> Option<String> {
    let (pattern, _) =
        std::iter::zip(scan.suite.require.iter(), &scan.required_seen).find(|(_, seen)| !**seen)?;
    Some(format!("its output lacks the required `{pattern}`"))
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
pub fn of_attempts(attempts: &[&Verdict]) -> (Verdict, usize) {
    let good = attempts
        .iter()
        .filter(|attempt| attempt.outcome.is_as_expected())
        .count();
    let rank = |attempt: &Verdict| {
        (
            attempt.outcome.is_as_expected(),
            attempt.outcome == Outcome::Error,
        )
    };
    let shown = (0..attempts.len())
        .min_by_key(|&index| rank(attempts[index]))
        .unwrap_or(0);
    let Verdict { outcome, message } = attempts[shown];
    // What never went well is no flake, and neither is the harness's own failure.
    if good == 0
        || *outcome == Outcome::Error
        || attempts.iter().all(|attempt| attempt.outcome == *outcome)
    {
        return (attempts[shown].clone(), shown);
    }
    let outcomes: Vec<_> = attempts
        .iter()
        .map(|attempt| attempt.outcome.to_string())
        .collect();
    (
        Verdict::new(
            Outcome::Flaky,
            format!("its attempts differ: {}\n{message}", outcomes.join(", ")).trim_end(),
        ),
        shown,
    )
}
