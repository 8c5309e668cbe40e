//! Puts a machine's failures down to a known finding, or confirms and shrinks them to a new one.

use std::collections::BTreeSet;

use super::shrink::{Condition, Seen, Shrinker};
use super::{Failure, Finding, Hunt, Machine, Probe, TestId, Visit};

/// Why a failure is no finding.
enum Doubt {
    NotRepeated,
    /// The control did not pass this probe.
    Control(Box<Probe>),
}

impl Hunt<'_> {
    /// Settles at least one pending failure or one finding, or returns the trials that this takes.
    pub(super) fn explain(&mut self) -> Result<(), Vec<Probe>> {
        let machine = self.last.machine.clone();
        let Some(finding) = self.findings.found.get(self.consulted) else {
            return self.examine(&machine);
        };
        let is_alike = |own: &Failure| own.outcome == finding.failure.outcome;
        if self.conditions[self.consulted]
            .iter()
            .all(|own| own.holds(&machine))
        {
            let mut explained = finding.tests.clone();
            let others = self
                .pending
                .iter()
                .filter(|own| is_alike(own))
                .map(|own| own.test.clone());
            let probe = Probe {
                tests: &others.collect() - &explained,
                sample: None,
                ..finding.smallest.clone()
            };
            if !probe.tests.is_empty() {
                let trial = self.trials.get(&probe).ok_or_else(|| vec![probe.clone()])?;
                explained.extend(
                    self.failures(trial)
                        .into_iter()
                        .filter(is_alike)
                        .map(|own| own.test),
                );
            }
            // The same test may fail here for a reason of its own.
            let is_other =
                |own: &Failure| own.test == finding.failure.test && !own.is_like(&finding.failure);
            self.pending
                .retain(|own| !is_alike(own) || !explained.contains(&own.test) || is_other(own));
            self.findings.found[self.consulted].tests = explained;
        }
        self.consulted += 1;
        Ok(())
    }

    /// Confirms and shrinks the first pending failure.
    fn examine(&mut self, machine: &Machine) -> Result<(), Vec<Probe>> {
        let (failure, mut wanted) = (self.pending[0].clone(), Vec::new());
        let mut see = |probe: Probe, guess: Seen| {
            let Some(trial) = self.trials.get(&probe) else {
                wanted.push(probe);
                return guess;
            };
            let failures = self.failures(trial);
            if failures.iter().any(|own| own.is_like(&failure)) {
                Seen::Fails
            } else if trial.skipped.is_some() || failures.iter().any(|own| own.test == failure.test)
            {
                Seen::Other
            } else {
                Seen::Passes
            }
        };
        let conclusion = self.conclude(machine, &failure, &mut see);
        if !wanted.is_empty() {
            return Err(wanted);
        }
        self.pending.remove(0);
        match conclusion {
            Ok((finding, conditions)) => {
                let found = &mut self.findings.found;
                let is_same = |own: &&mut Finding| {
                    own.smallest.machine == finding.smallest.machine
                        && own.failure.outcome == failure.outcome
                };
                if let Some(same) = found.iter_mut().find(is_same) {
                    same.tests.insert(failure.test);
                } else {
                    found.push(finding);
                    self.conditions.push(conditions);
                }
            }
            // The control's own sample had other tests.
            Err(Doubt::Control(probe))
                if self.last.sample.is_some() && self.has_failed(&probe, &failure.test) =>
            {
                self.findings.set_aside.push(failure);
            }
            Err(doubt) => {
                let why = match doubt {
                    Doubt::NotRepeated => "it did not fail so again",
                    Doubt::Control(_) => "the control then did not pass either",
                };
                self.findings.dismissed.push(Visit {
                    machine: machine.clone(),
                    remark: Some(format!("{}; {why}", failure.describe())),
                });
            }
        }
        Ok(())
    }

    fn has_failed(&self, probe: &Probe, test: &TestId) -> bool {
        let trial = self.trials.get(probe);
        test.1.is_some() && trial.is_some_and(|own| own.failures.iter().any(|f| f.test == *test))
    }

    /// `see` takes a probe, and what to assume if it has not run.
    fn conclude(
        &self,
        machine: &Machine,
        failure: &Failure,
        see: &mut dyn FnMut(Probe, Seen) -> Seen,
    ) -> Result<(Finding, Vec<Condition>), Doubt> {
        let on = |machine: &Machine, tests: &BTreeSet<TestId>, round| Probe {
            machine: machine.clone(),
            tests: tests.clone(),
            sample: None,
            round,
        };
        // A test may fail only after the others. A sample leaves such a failure to the whole suite.
        let together = self.last.sample.is_none().then(BTreeSet::new);
        let tests = std::iter::once(BTreeSet::from([failure.test.clone()]))
            .chain(together)
            .find(|tests| see(on(machine, tests, 1), Seen::Fails) == Seen::Fails)
            .ok_or(Doubt::NotRepeated)?;
        let control = on(self.control(), &tests, 2);
        if see(control.clone(), Seen::Passes) != Seen::Passes {
            return Err(Doubt::Control(control.into()));
        }
        let shrinker = Shrinker {
            control: self.control(),
            is_layout_fixed: self.space.is_layout_fixed,
            can_be: self.space.can_be,
            try_on: &mut |own| {
                see(
                    on(own, &tests, if own == self.control() { 2 } else { 1 }),
                    Seen::Passes,
                )
            },
        };
        let shrunk = shrinker.shrink(machine.clone());
        let nearest = shrunk.nearest.as_ref().unwrap_or(self.control());
        let (mut smallest, mut nearest) = (on(&shrunk.smallest, &tests, 2), on(nearest, &tests, 2));
        let mut conditions = shrunk.conditions;
        // One stray result on the way would have led it astray.
        let again = [(&smallest, Seen::Fails), (&nearest, Seen::Passes)];
        if again.map(|(probe, hoped)| see(probe.clone(), hoped) == hoped) != [true; 2] {
            (smallest, nearest) = (on(machine, &tests, 1), on(self.control(), &tests, 2));
            conditions.clear();
        }
        let finding = Finding {
            failure: failure.clone(),
            tests: [failure.test.clone()].into(),
            smallest,
            nearest,
            conditions: conditions.iter().map(|own| own.words.clone()).collect(),
        };
        Ok((finding, conditions))
    }
}
