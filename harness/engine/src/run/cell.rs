//! One cell's turn on a worker: its suites, and the checks that span them.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use kmatrix_model::plan::Cell;
use kmatrix_model::results::{self, Stage, Subject, TestResult, WHOLE_SUITE};
use kmatrix_model::spec::{self, Filter};
use kmatrix_model::verdict::{Cause, Verdict, expect};

use super::Runner;
use super::prepare::Prepared;
use super::profiles::Profiles;
use super::record::Record;
use super::reuse::{Kept, Slot};
use super::session::Session;
use super::suite::SuiteRun;
use super::workers::Background;
use crate::event::Event;
use crate::framework::Failure;

pub struct CellRun<'a> {
    pub runner: &'a Runner<'a>,
    pub record: &'a Record<'a>,
    pub index: usize,
    pub cell: &'a Cell,
}

impl Failure {
    pub fn result(&self, suite: &str, name: &str, subject: Subject) -> TestResult {
        TestResult::error(
            suite,
            name,
            self.stage.unwrap_or(Stage::Host),
            &self.message,
        )
        .about(subject)
    }
}

impl<'a> CellRun<'a> {
    /// The folder with its logs, relative to the output folder.
    pub fn logs(&self) -> String {
        format!("{}/{}", results::LOGS, self.cell.id.file_name())
    }

    pub fn append_log(&self, name: &str, suite: &str, content: &[u8]) -> Result<()> {
        let Runner { spec, mask, .. } = self.runner;
        let path = spec.out.join(self.logs()).join(name);
        let write = || {
            fs::create_dir_all(path.with_file_name(""))?;
            let mut file = fs::File::options().create(true).append(true).open(&path)?;
            writeln!(file, "=== a guest for {suite}")?;
            file.write_all(&mask.bytes(content))
        };
        write().with_context(|| format!("writing {}", path.display()))
    }

    /// Gives a failure the command that reruns `suite` or all the cell, or with `alone` only itself.
    fn complete(&self, result: TestResult, suite: Option<&str>, alone: bool) -> TestResult {
        let rerun = || {
            self.runner
                .spec
                .rerun(self.cell, suite, alone.then_some(&result.name))
        };
        TestResult {
            rerun: (!result.outcome.is_as_expected()).then(rerun),
            // It may quote the console or the kernel's log.
            message: self.runner.mask.text(&result.message),
            ..result
        }
    }

    fn add(&self, test: TestResult, place: Option<usize>) {
        self.record.update(|results| {
            let cell = &mut results.cells[self.index];
            (self.runner.host).emit(Event::TestFinished {
                cell: &cell.id,
                test: &test,
            });
            cell.tests.insert(place.unwrap_or(cell.tests.len()), test);
        });
    }

    /// Reports a result that takes a whole suite, or the whole cell, to reproduce.
    pub fn report(&self, result: TestResult, suite: Option<&str>) {
        self.report_at(None, result, suite);
    }

    /// The same, at `place` among the cell's results instead of after them.
    pub fn report_at(&self, place: Option<usize>, result: TestResult, suite: Option<&str>) {
        self.add(self.complete(result, suite, false), place);
    }

    /// A failure that a producer printed beside the chosen tests is kept apart from theirs.
    pub fn report_test(&self, result: TestResult, suite: &str, is_chosen: bool) {
        let test = self.complete(result, Some(suite), true);
        if is_chosen {
            return self.add(test, None);
        }
        self.record.update(|all| {
            results::add_results(
                &mut all.outstanding,
                all.cells[self.index].with_only([test]),
            );
        });
    }

    pub fn run(&'a self, prepared: &'a Prepared, background: Background<'a>) {
        let (started, Runner { host, spec, .. }) = (Instant::now(), self.runner);
        host.emit(Event::CellStarted {
            cell: &self.cell.id.to_string(),
        });
        let mut session = Session::new(self, background);
        let (mut complete, mut slots) = (Vec::new(), Vec::new());
        for (name, suite) in spec.suites(self.cell) {
            match &prepared[&(name, self.cell.id.arch)] {
                Ok(prepared) => {
                    let settings = spec.settings(self.cell, Some(name));
                    let slot = Slot::of(self, (name, suite), &settings, prepared);
                    if let Some(kept) = slot
                        .as_ref()
                        .filter(|_| spec.may_reuse)
                        .and_then(Slot::load)
                    {
                        complete.push((name, self.reuse(kept)));
                        continue;
                    }
                    slots.extend(slot.map(|slot| (name, slot)));
                    let session = &mut session;
                    let mut run = SuiteRun {
                        run: self,
                        session,
                        name,
                        suite,
                        prepared,
                        settings,
                        profiles: Profiles::default(),
                    };
                    complete.extend(run.all().map(|tests| (name, tests)));
                }
                Err(failure) => self.report(
                    failure.result(name, WHOLE_SUITE, Subject::Suite),
                    Some(name),
                ),
            }
        }
        session.retire_then(move || self.finish(started, &complete, slots));
    }

    /// `complete` has the tests of each suite that ran to its end.
    fn finish(&self, started: Instant, complete: &[(&str, Vec<String>)], slots: Vec<(&str, Slot)>) {
        let host = self.runner.host;
        self.report_missing(complete);
        let mut outcome = None;
        self.record.update(|results| {
            let cell = &mut results.cells[self.index];
            cell.seconds = results::seconds(started.elapsed());
            cell.tests.retain(|test| test.stage != Some(Stage::NotRun));
            host.emit(Event::CellFinished { cell });
            let aside = results
                .outstanding
                .iter()
                .filter(|other| other.id == cell.id);
            let cells: Vec<_> = [&*cell].into_iter().chain(aside).cloned().collect();
            outcome = Some((cells, results.started.clone()));
        });
        for ((cells, started), (name, slot)) in outcome.iter().cycle().zip(slots) {
            let names = complete.iter().find(|own| own.0 == name).map(|own| &own.1);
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
        Kept {
            cell: old, names, ..
        }: Kept,
    ) -> Vec<String> {
        self.record.update(|results| {
            let cell = &mut results.cells[self.index];
            cell.observed = cell.observed.take().or(old.observed);
            cell.provenance = cell.provenance.take().or(old.provenance);
        });
        old.tests.into_iter().for_each(|test| self.add(test, None));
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
                self.report(result, Some(suite));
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
                self.report(result.about(Subject::Expectation), Some(suite));
            }
        }
    }
}
