//! Finds the machines on which a command or a suite fails. The model decides, `trial` runs what
//! it asks for, and `journal` keeps the answers.

mod journal;
mod setup;
mod trial;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use journal::Journal;
use kmatrix_model::config::Project;
use kmatrix_model::search::hunt::{Findings, Hunt, Machine, Manner, Next, Phase, Probe};
use kmatrix_model::text::Pattern;
use kmatrix_model::usage;
use setup::Ground;

use crate::event::{Cancel, Event};
use crate::host::{Host, TICK};
use crate::run::command::Command;
use crate::run::resolve::{self, Request};

/// The file in a hunt's folder that a subscriber may write a report to.
pub const REPORT_FILE: &str = "report.md";

/// What to hunt with, and for how long.
#[derive(Default)]
pub struct Chase {
    /// Judges in place of the request's suites.
    pub command: Option<Command>,
    /// Each must match a line of that command's output.
    pub require: Vec<Pattern>,
    /// None may match one.
    pub forbid: Vec<Pattern>,
    /// After this no further machine is searched. A failure that has been seen is still shrunk.
    pub budget: Duration,
    /// Whether the search ends once it has found a fault.
    pub first: bool,
    /// Chooses the machines that follow the known ones.
    pub seed: u64,
    /// Whether output that differs from the control's is a failure.
    pub same_output: bool,
    /// Whether an unfinished hunt is dropped instead of resumed.
    pub restart: bool,
}

/// How a hunt ended.
#[derive(serde::Serialize)]
#[serde(tag = "event", rename = "hunt-finished")]
pub struct Catch {
    /// What was found and tried.
    #[serde(flatten)]
    pub findings: Findings,
    /// For each finding, its smallest and its nearest machine.
    pub evidence: Vec<[Evidence; 2]>,
    /// The folder with the trials' logs.
    pub out: PathBuf,
}

/// What one trial ran on, and what it printed.
#[derive(serde::Serialize)]
pub struct Evidence {
    /// The flags that choose its machine.
    pub flags: Vec<String>,
    /// The file names of its kernel's packages, and of those that the tests named.
    pub packages: Vec<String>,
    /// The head and tail of its output.
    pub output: String,
    /// The folder with its logs.
    pub logs: PathBuf,
}

/// `report` makes the text of [`REPORT_FILE`].
pub fn run(
    host: Host,
    project: &Project,
    request: &Request,
    chase: &Chase,
    report: &dyn Fn(&Catch) -> String,
) -> Result<Catch> {
    let ground = Ground::new(host, project, request, chase)?;
    let can_be = |machine: &Machine| ground.cell(machine).is_ok();
    let manner = Manner {
        same_output: chase.same_output,
        has_samples: chase.command.is_none(),
        first: chase.first,
    };
    let mut hunt = Hunt::new(ground.space(&can_be), manner)
        .ok_or_else(|| usage!("no machine has that kernel, architecture and topology"))?;
    let out =
        (request.out.clone()).unwrap_or_else(|| resolve::beside(host, project, "kmatrix-hunt"));
    let mut journal = Journal::open(host, &out, ground.inputs(&out)?, chase.restart)?;
    for (probe, trial) in journal.trials() {
        hunt.record(probe.clone(), trial.clone());
    }
    host.remark(format_args!(
        "the control is {}, and the logs are in {}",
        hunt.control(),
        out.display()
    ));
    let refusal = supervise(&ground, &mut hunt, &mut journal)?;
    let evidence = hunt.findings.found.iter().map(|own| {
        [&own.smallest, &own.nearest].map(|probe| ground.evidence(probe, journal.logs(probe)))
    });
    let catch = Catch {
        evidence: evidence.collect(),
        findings: hunt.findings,
        out,
    };
    journal.finish(refusal.is_none().then(|| report(&catch)))?;
    let tried = &catch.findings.tried;
    let is_void = catch.findings.found.is_empty() && tried.iter().all(|own| own.remark.is_some());
    match (refusal, is_void) {
        (Some(problem), _) => Err(usage!("{problem}")),
        (None, true) => Err(usage!(
            "no machine beside the control was judged: {}",
            tried
                .first()
                .and_then(|own| own.remark.as_deref())
                .unwrap_or("the flags leave no other")
        )),
        (None, false) => Ok(catch),
    }
}

/// Keeps every core busy with the trials that the hunt wants. Returns why it was refused, if it was.
fn supervise(ground: &Ground, hunt: &mut Hunt, journal: &mut Journal) -> Result<Option<String>> {
    let (host, jobs, started) = (ground.host, ground.spec.jobs, Instant::now());
    let (stop, earlier) = (Cancel::default(), journal.spent());
    let (sender, finished) = mpsc::channel();
    let (mut running, mut arches, mut announced) = (HashSet::<Probe>::new(), HashSet::new(), 0);
    std::thread::scope(|threads| {
        let mut follow = || 'decide: loop {
            let next = hunt.advance(jobs);
            for finding in &hunt.findings.found[announced..] {
                host.emit(Event::Found { finding });
            }
            announced = hunt.findings.found.len();
            let (phase, wanted) = match next {
                Next::Try(phase, wanted) => (phase, wanted),
                Next::Over => return Ok(None),
                Next::Refused(problem) => return Ok(Some(problem)),
            };
            let may_end = phase == Phase::Search && !hunt.findings.tried.is_empty();
            let (spent, budget) = (|| earlier + started.elapsed(), ground.chase.budget);
            if phase == Phase::Search && spent() >= budget / 2 && hunt.end_samples() {
                continue;
            }
            let (probe, trial) = loop {
                host.cancel.check()?;
                if may_end && spent() >= budget {
                    if hunt.visit_early_failure() {
                        continue 'decide;
                    }
                    return Ok(None);
                }
                for probe in &wanted {
                    if running.len() < jobs && running.insert(probe.clone()) {
                        let (probe, sender, stop) = (probe.clone(), sender.clone(), &stop);
                        let (logs, is_first) =
                            (journal.logs(&probe), arches.insert(probe.machine.arch));
                        threads.spawn(move || {
                            let trial = ground.try_on(&probe, &logs, stop, is_first);
                            let _ = sender.send((probe, trial));
                        });
                    }
                }
                if let Ok(done) = finished.recv_timeout(TICK) {
                    break done;
                }
            };
            // A signal may have broken the trial, so it is never recorded.
            let trial = host.cancel.check().and(trial)?;
            host.emit(Event::Tried {
                phase,
                machine: &probe.machine,
                is_sample: probe.sample.is_some(),
                failures: &hunt.failures(&trial),
                skipped: trial.skipped.as_deref(),
            });
            running.remove(&probe);
            journal.add(&probe, &trial, spent())?;
            hunt.record(probe, trial);
        };
        let ended = follow();
        stop.cancel();
        ended
    })
}
