//! The decisions of a hunt: which machine to try, which failure to trust, and how to shrink it.
//!
//! They follow from the seed and from the trials' results alone, whatever order those arrive in. A
//! step that lacks a result guesses it, to learn which trials could run meanwhile, and is made again later.

mod explain;
mod shrink;
mod space;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use shrink::Condition;
pub use space::{LAYOUTS, Machine, Space};

use crate::spec::SAMPLE_STEP;
use crate::verdict::{Outcome, signature};

/// A suite, with one of its tests or with none for all of it.
pub type TestId = (String, Option<String>);

/// Some tests on one machine.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Probe {
    pub machine: Machine,
    /// None stands for all that the user chose.
    pub tests: BTreeSet<TestId>,
    /// Which sample of those runs, if not all do.
    pub sample: Option<usize>,
    /// Tells a repetition from the first trial.
    pub round: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub test: TestId,
    pub outcome: Outcome,
    /// One line.
    pub reason: String,
}

/// What a probe showed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trial {
    pub failures: Vec<Failure>,
    /// Whether any named test passed.
    pub has_pass: bool,
    /// Why nothing could be judged.
    pub skipped: Option<String>,
    /// A digest of each test's output, if it has to be the control's.
    pub outputs: Vec<(TestId, String)>,
}

#[derive(Clone, Serialize)]
pub struct Finding {
    /// As first seen. `tests` has any others that fail on the smallest machine alike.
    pub failure: Failure,
    pub tests: BTreeSet<TestId>,
    pub smallest: Probe,
    /// The nearest machine that passes, or else the control.
    pub nearest: Probe,
    /// Each follows "where". There are none if the failure did not hold while it was shrunk.
    pub conditions: Vec<String>,
}

/// A machine that was searched, or whose failure did not count.
#[derive(Clone, Serialize)]
pub struct Visit {
    pub machine: Machine,
    /// Why it was skipped, or why its failure did not count.
    pub remark: Option<String>,
}

#[derive(Clone, Default, Serialize)]
pub struct Findings {
    pub found: Vec<Finding>,
    pub tried: Vec<Visit>,
    /// The machines that have had only a sample of the tests.
    pub sampled: Vec<Machine>,
    pub dismissed: Vec<Visit>,
    /// The tests that fail on the control while others pass. They say nothing about any machine.
    pub set_aside: Vec<Failure>,
    /// How many of the known kinds of machine have not been tried.
    pub unreached: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Control,
    Search,
    Shrink,
}

pub enum Next {
    /// The first is needed, and the others may be.
    Try(Phase, Vec<Probe>),
    /// Every machine has been tried, or the first fault was all that was wanted.
    Over,
    /// No hunt makes sense, for this reason.
    Refused(String),
}

#[derive(Clone, Copy, Default)]
pub struct Manner {
    /// Whether output that differs from the control's is a failure.
    pub same_output: bool,
    /// Whether the judge has tests, of which a sample can be taken.
    pub has_samples: bool,
    /// Whether the first fault ends the hunt.
    pub first: bool,
}

pub struct Hunt<'a> {
    space: Space<'a>,
    known: Vec<Machine>,
    manner: Manner,
    trials: HashMap<Probe, Trial>,
    /// A fault mostly breaks many tests, so a sample on each known machine comes before any whole suite.
    is_sampling: bool,
    /// Of the next machine. The control is the first.
    position: usize,
    /// The search's trials that have finished before their turn.
    early: Vec<Probe>,
    /// The search's latest trial, and its failures that have yet to be explained.
    last: Probe,
    pending: Vec<Failure>,
    /// How many findings have been tried as their explanation.
    consulted: usize,
    /// Those of each finding.
    conditions: Vec<Vec<Condition>>,
    pub findings: Findings,
}

impl Probe {
    fn of(machine: &Machine, sample: Option<usize>, round: u8) -> Self {
        Self {
            machine: machine.clone(),
            tests: BTreeSet::new(),
            sample,
            round,
        }
    }
}

impl Failure {
    fn is_like(&self, other: &Self) -> bool {
        let [own, theirs] = [self, other].map(|failure| signature(&failure.reason));
        // A machine on the way may have an `expect` entry, whose reason is put around the test's.
        let is_alike = match (self.outcome, other.outcome) {
            (Outcome::Xfail, Outcome::Fail) => own.contains(&theirs),
            (outcome, other) => outcome == other && own == theirs,
        };
        self.test == other.test && is_alike
    }
}

impl<'a> Hunt<'a> {
    /// Nothing if the space has no machine.
    pub fn new(space: Space<'a>, manner: Manner) -> Option<Self> {
        let known = Some(space.known()).filter(|known| !known.is_empty())?;
        Some(Self {
            space,
            manner,
            trials: HashMap::new(),
            // Outputs are compared with those of the whole control.
            is_sampling: manner.has_samples && !manner.same_output,
            position: 1,
            early: Vec::new(),
            last: Probe::of(&known[0], None, 0),
            pending: Vec::new(),
            consulted: 0,
            conditions: Vec::new(),
            findings: Findings {
                unreached: known.len() - 1,
                ..Findings::default()
            },
            known,
        })
    }

    pub fn control(&self) -> &Machine {
        &self.known[0]
    }

    pub fn record(&mut self, probe: Probe, trial: Trial) {
        if probe.round == 0 && probe.machine != *self.control() {
            self.early.push(probe.clone());
        }
        self.trials.insert(probe, trial);
    }

    /// Its own failures, and each output that is not the control's, but none that is set aside.
    pub fn failures(&self, trial: &Trial) -> Vec<Failure> {
        let control = self.trials.get(&Probe::of(self.control(), None, 0));
        let expected = control.map_or(&[][..], |own| &own.outputs);
        let differs = |(test, digest): &&(TestId, String)| {
            let has_failed = trial.failures.iter().any(|own| own.test == *test);
            !has_failed
                && expected
                    .iter()
                    .any(|own| own.0 == *test && own.1 != *digest)
        };
        let different = trial
            .outputs
            .iter()
            .filter(differs)
            .map(|(test, _)| Failure {
                test: test.clone(),
                outcome: Outcome::Fail,
                reason: "its output is not the control's".into(),
            });
        let mut failures: Vec<_> = trial.failures.iter().cloned().chain(different).collect();
        failures.retain(|own| {
            self.findings
                .set_aside
                .iter()
                .all(|aside| aside.test != own.test)
        });
        failures
    }

    /// Goes as far as the results allow. `width` is how many trials can run at a time.
    pub fn advance(&mut self, width: usize) -> Next {
        loop {
            if let Some(next) = self.check_control(width) {
                return next;
            }
            loop {
                if self.manner.first && !self.findings.found.is_empty() {
                    return Next::Over;
                } else if self.pending.is_empty() {
                    break;
                } else if let Err(wanted) = self.explain() {
                    return Next::Try(Phase::Shrink, wanted);
                }
            }
            match self.search(self.position) {
                Some(probe) if self.trials.contains_key(&probe) => {
                    self.position += 1;
                    self.visit(probe);
                }
                Some(_) => return Next::Try(Phase::Search, self.ahead(width)),
                None if self.end_samples() => {}
                None => return Next::Over,
            }
        }
    }

    /// Goes on to whole suites, and returns whether it had not done so yet.
    pub fn end_samples(&mut self) -> bool {
        if self.is_sampling {
            self.position = 1;
        }
        std::mem::take(&mut self.is_sampling)
    }

    /// Takes up a failure that waits behind a slower machine, and returns whether there was one. A search
    /// that is cut short must not report that it found nothing after it has seen one.
    pub fn visit_early_failure(&mut self) -> bool {
        let has_failed = |probe: &&Probe| !self.failures(&self.trials[*probe]).is_empty();
        let probe = self.early.iter().find(has_failed).cloned();
        probe.map(|probe| self.visit(probe)).is_some()
    }

    /// Nothing once the control has passed the tests that the search is to run.
    fn check_control(&mut self, width: usize) -> Option<Next> {
        let rounds = (0..=u8::from(self.manner.same_output))
            .map(|round| Probe::of(self.control(), self.is_sampling.then_some(0), round));
        let (done, mut wanted): (Vec<_>, Vec<_>) =
            rounds.partition(|own| self.trials.contains_key(own));
        if let Some(first) = done.iter().find(|own| own.round == 0) {
            let trial = &self.trials[first];
            if trial.has_pass {
                let named = self.failures(trial).into_iter();
                (self.findings.set_aside).extend(named.filter(|own| own.test.1.is_some()));
            } else if self.end_samples() {
                return self.check_control(width);
            }
        }
        if let Some(problem) = done.iter().find_map(|probe| self.objection(probe)) {
            return Some(Next::Refused(problem));
        }
        (!wanted.is_empty()).then(|| {
            wanted.extend(self.ahead(width));
            Next::Try(Phase::Control, wanted)
        })
    }

    fn visit(&mut self, probe: Probe) {
        self.early.retain(|own| *own != probe);
        let (trial, machine) = (&self.trials[&probe], probe.machine.clone());
        if self.findings.tried.iter().any(|own| own.machine == machine) {
            return;
        }
        (self.pending, self.consulted) = (self.failures(trial), 0);
        let (findings, remark) = (&mut self.findings, trial.skipped.clone());
        if probe.sample.is_some() {
            findings.sampled.extend(remark.is_none().then_some(machine));
        } else {
            findings.unreached -= usize::from(self.known[1..].contains(&machine));
            findings.sampled.retain(|own| *own != machine);
            findings.tried.push(Visit { machine, remark });
        }
        self.last = probe;
    }

    fn objection(&self, control: &Probe) -> Option<String> {
        let (trial, machine) = (&self.trials[control], &control.machine);
        let failure = self.failures(trial).into_iter().next();
        Some(match (failure, &trial.skipped) {
            (Some(_), _) if trial.failures.is_empty() => {
                "the control's output differs from run to run, so --same-output can tell nothing"
                    .into()
            }
            (Some(failure), _) => format!("the control, {machine}, fails: {}", failure.describe()),
            (None, reason) => format!(
                "the control, {machine}, cannot be judged: {}",
                reason.as_ref()?
            ),
        })
    }

    fn search(&self, position: usize) -> Option<Probe> {
        let machine = match self.known.get(position) {
            Some(known) => known.clone(),
            None if self.is_sampling => return None,
            None => self.space.mix(position - self.known.len())?,
        };
        // The samples take turns, since some faults break one test on nearly any odd machine.
        let sample = self.is_sampling.then_some(position % SAMPLE_STEP);
        Some(Probe::of(&machine, sample, 0))
    }

    fn ahead(&self, width: usize) -> Vec<Probe> {
        let probes = (self.position..).map_while(|position| self.search(position));
        probes
            .filter(|own| !self.trials.contains_key(own))
            .take(width)
            .collect()
    }
}

impl Failure {
    /// A command has no name.
    pub fn describe(&self) -> String {
        let name = match &self.test {
            (suite, _) if suite.is_empty() => String::new(),
            (suite, Some(test)) => format!("{suite}::{test}: "),
            (suite, None) => format!("{suite}: "),
        };
        format!("{name}{}: {}", self.outcome, self.reason)
    }
}
