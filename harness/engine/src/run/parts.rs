//! Runs a cell in parts that several workers can take, and makes the checks that span its suites.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use kmatrix_model::config::Suite;
use kmatrix_model::plan::Cell;
use kmatrix_model::results::{self, Stage, Subject, TestResult, WHOLE_SUITE};
use kmatrix_model::spec::{self, Filter, RunSpec};
use kmatrix_model::verdict::{Cause, Verdict, expect};

use super::cell::CellRun;
use super::prepare::Prepared;
use super::profiles::Profiles;
use super::reuse::{Kept, Slot};
use super::session::Session;
use super::suite::SuiteRun;
use super::workers::Background;
use crate::event::Event;
use crate::store::files::lock;
use crate::vm::launcher;

/// Suites that run in turn.
type Part<'a> = Vec<(&'a str, &'a Suite)>;

pub struct Parts<'a> {
    /// With their positions in the cell.
    waiting: VecDeque<(usize, Part<'a>)>,
    unfinished: usize,
    /// The sum over the finished parts, so that a cell that had help counts no less next time.
    time: Duration,
    /// The tests of each suite that ran to its end.
    complete: Vec<(&'a str, Vec<String>)>,
    slots: Vec<(&'a str, Slot<'a>)>,
}

impl<'a> Parts<'a> {
    /// One for each suite, unless the suites share a guest, could meet on the host, or want its cores.
    pub fn of(spec: &'a RunSpec, cell: &'a Cell) -> Self {
        let suites: Part = spec.suites(cell).collect();
        let is_closed = |(name, _): &(&str, _)| {
            let settings = spec.settings(cell, Some(name));
            !settings.uses_host_resources() && settings.network != Some(true)
        };
        let is_divided = suites.len() > 1
            && !cell.id.parallel
            && !launcher::of(cell.id.launcher).is_slow()
            && suites.iter().all(is_closed);
        let waiting = if is_divided {
            let parts = suites.into_iter().map(|suite| vec![suite]);
            parts.enumerate().collect()
        } else {
            VecDeque::from([(0, suites)])
        };
        Self {
            unfinished: waiting.len(),
            waiting,
            time: Duration::ZERO,
            complete: Vec::new(),
            slots: Vec::new(),
        }
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }
}

impl<'a> CellRun<'a> {
    /// Returns whether a part was still waiting.
    pub fn run_next_part(&'a self, prepared: &'a Prepared, background: &Background<'a>) -> bool {
        let Some((position, suites)) = lock(&self.parts).waiting.pop_front() else {
            return false;
        };
        let mut session = Session::new(self, background.clone());
        if position == 0 {
            let cell = &self.cell.id.to_string();
            self.runner.host.emit(Event::CellStarted { cell });
        } else {
            self.starts.await_first();
        }
        let started = Instant::now();
        for (name, suite) in suites {
            let tests = self.run_suite(&mut session, (name, suite), prepared);
            (lock(&self.parts).complete).extend(tests.map(|tests| (name, tests)));
        }
        session.retire_then(move || {
            let mut parts = lock(&self.parts);
            parts.time += started.elapsed();
            parts.unfinished -= 1;
            if parts.unfinished == 0 {
                self.finish(&mut parts);
            }
        });
        true
    }

    /// Returns the names of all its tests, if it found them out.
    fn run_suite(
        &'a self,
        session: &mut Session<'a>,
        (name, suite): (&'a str, &'a Suite),
        prepared: &'a Prepared,
    ) -> Option<Vec<String>> {
        let prepared = match &prepared[&(name, self.cell.id.arch)] {
            Ok(prepared) => prepared,
            Err(failure) => {
                self.report(failure.result(name, WHOLE_SUITE, Subject::Suite), name);
                return None;
            }
        };
        let spec = self.runner.spec;
        let settings = spec.settings(self.cell, Some(name));
        if let Some(slot) = Slot::of(self, (name, suite), &settings, prepared) {
            if let Some(kept) = spec.may_reuse.then(|| slot.load()).flatten() {
                return Some(self.reuse(name, kept));
            }
            lock(&self.parts).slots.push((name, slot));
        }
        let mut run = SuiteRun {
            run: self,
            session,
            name,
            suite,
            prepared,
            settings,
            profiles: Profiles::default(),
        };
        run.all()
    }

    fn finish(&self, parts: &mut Parts) {
        let (host, complete) = (self.runner.host, std::mem::take(&mut parts.complete));
        self.report_missing(&complete);
        let mut outcome = None;
        self.record.update(|results| {
            let cell = &mut results.cells[self.index];
            cell.seconds = results::seconds(parts.time);
            cell.tests.retain(|test| test.stage != Some(Stage::NotRun));
            host.emit(Event::CellFinished { cell });
            let aside = results
                .outstanding
                .iter()
                .filter(|other| other.id == cell.id);
            let cells: Vec<_> = [&*cell].into_iter().chain(aside).cloned().collect();
            outcome = Some((cells, results.started.clone()));
        });
        for ((cells, started), (name, slot)) in outcome.iter().cycle().zip(&parts.slots) {
            let names = complete.iter().find(|own| own.0 == *name).map(|own| &own.1);
            if let Err(error) = slot.store(cells, names, started) {
                host.remark(format_args!(
                    "--changed cannot rely on {name}'s results: {error:#}"
                ));
            }
        }
    }

    /// Reports earlier results as this run's, and gives the names of the suite's tests.
    fn reuse(
        &self,
        suite: &str,
        Kept {
            cell: old, names, ..
        }: Kept,
    ) -> Vec<String> {
        self.record.update(|results| {
            let cell = &mut results.cells[self.index];
            cell.observed = cell.observed.take().or(old.observed);
            cell.provenance = cell.provenance.take().or(old.provenance);
        });
        old.tests.into_iter().for_each(|test| self.add(test, suite));
        names
    }

    /// Fails the tests that something names, and that a suite which ran whole lacks.
    fn report_missing(&self, complete: &[(&str, Vec<String>)]) {
        let (spec, cell) = (self.runner.spec, self.cell);
        let present: BTreeSet<_> = (complete.iter())
            .flat_map(|(suite, tests)| tests.iter().map(|test| (*suite, &**test)))
            .collect();
        let measured: BTreeSet<_> = spec.baseline.tests(&cell.id).collect();
        let failed = cell
            .failed
            .iter()
            .filter_map(|(suite, test)| Some((&**suite, test.as_deref()?)));
        for &(suite, test) in measured
            .union(&failed.collect())
            .filter(|own| !present.contains(own))
        {
            if complete.iter().any(|(name, _)| *name == suite) && spec.chooses(cell, suite, test) {
                let gone = Verdict::fail(
                    Cause::Missing,
                    "it failed before, and now the suite has no test of this name",
                );
                let result = if measured.contains(&(suite, test)) {
                    spec::missing(suite, test, "test")
                } else {
                    TestResult::new(suite, test, gone)
                };
                self.report(result, suite);
            }
        }
        if spec.tests.filter == Filter::All {
            // Subtests are known only where their tests have run.
            let whole: Vec<_> = complete
                .iter()
                .filter(|(suite, _)| cell.has_whole(suite))
                .cloned()
                .collect();
            for (suite, pattern) in expect::unmatched(&spec.project.config, &cell.id, &whole) {
                let stale = Verdict::fail(
                    Cause::Missing,
                    "no test here has this name, so its `expect` entry is stale",
                );
                let result = TestResult::new(suite, &format!("(expect {pattern})"), stale);
                self.report(result.about(Subject::Expectation), suite);
            }
        }
    }
}
