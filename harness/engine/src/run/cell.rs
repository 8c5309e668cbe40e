//! One cell of a run, where the workers that run it put their results and logs.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::sync::Mutex;

use anyhow::{Context, Result};
use kmatrix_model::plan::Cell;
use kmatrix_model::results::{self, Stage, Subject, TestResult};

use super::Runner;
use super::parts::Parts;
use super::record::Record;
use super::session::Starts;
use crate::event::Event;
use crate::framework::Failure;
use crate::store::files::lock;

pub struct CellRun<'a> {
    pub runner: &'a Runner<'a>,
    pub record: &'a Record<'a>,
    pub index: usize,
    pub cell: &'a Cell,
    pub parts: Mutex<Parts<'a>>,
    pub starts: Starts,
    /// How many results there are, by their suite's position and whether they are about its guests.
    counts: Mutex<BTreeMap<(Option<usize>, bool), usize>>,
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
    pub fn new(runner: &'a Runner<'a>, record: &'a Record<'a>, index: usize) -> Self {
        let cell = &runner.spec.cells[index];
        Self {
            runner,
            record,
            index,
            cell,
            parts: Mutex::new(Parts::of(runner.spec, cell)),
            starts: Starts::default(),
            counts: Mutex::default(),
        }
    }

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
            // In one write, since another guest may end at the same time.
            let heading = format!("=== a guest for {suite}\n");
            file.write_all(&[heading.as_bytes(), &mask.bytes(content)].concat())
        };
        write().with_context(|| format!("writing {}", path.display()))
    }

    /// Gives a failure the command that reruns `suite`, or with `alone` only itself.
    fn complete(&self, result: TestResult, suite: &str, alone: bool) -> TestResult {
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

    /// Results stay in the order of the suites, whichever ends first.
    pub fn add(&self, test: TestResult, suite: &str) {
        let position = self.cell.suites.iter().position(|own| own == suite);
        let place = (position, test.subject == Subject::Cell);
        self.record.update(|results| {
            let (cell, mut counts) = (&mut results.cells[self.index], lock(&self.counts));
            (self.runner.host).emit(Event::TestFinished {
                cell: &cell.id,
                test: &test,
            });
            *counts.entry(place).or_default() += 1;
            let later: usize = counts.range(place..).skip(1).map(|own| own.1).sum();
            cell.tests.insert(cell.tests.len() - later, test);
        });
    }

    /// Reports a result that takes a whole suite to reproduce.
    pub fn report(&self, result: TestResult, suite: &str) {
        self.add(self.complete(result, suite, false), suite);
    }

    /// A failure that a producer printed beside the chosen tests is kept apart from theirs.
    pub fn report_test(&self, result: TestResult, suite: &str, is_chosen: bool) {
        let test = self.complete(result, suite, true);
        if is_chosen {
            return self.add(test, suite);
        }
        self.record.update(|all| {
            results::add_results(
                &mut all.outstanding,
                all.cells[self.index].with_only([test]),
            );
        });
    }
}
