//! Keeps each suite's last clean results in the cache, under a hash of all that shaped them.

use std::fs;

use anyhow::Result;
use kmatrix_model::config::{GuestSettings, Suite};
use kmatrix_model::results::{CellResult, Subject, TestResult};
use kmatrix_model::spec::Filter;
use kmatrix_model::text::digest;
use serde::{Deserialize, Serialize};

use super::cell::CellRun;
use super::prepare::PreparedSuite;
use crate::store::cache::{self, Cache, Kind};

const FILE: &str = "suite.json";

#[derive(Serialize, Deserialize)]
pub struct Kept {
    /// A hash of how the tests were run and judged.
    options: String,
    /// With the results of this suite alone, marked as reused.
    pub cell: CellResult,
    pub names: Vec<String>,
}

/// One suite's place in the cache.
pub struct Slot<'a> {
    run: &'a CellRun<'a>,
    suite: &'a str,
    key: String,
}

impl<'a> Slot<'a> {
    /// `None` if a result can depend on something that cannot be hashed, as with a network or a share.
    /// An error is left for the guest's start to report.
    pub fn of(
        run: &'a CellRun<'a>,
        (name, suite): (&'a str, &Suite),
        settings: &GuestSettings,
        prepared: &PreparedSuite,
    ) -> Option<Self> {
        let (runner, spec) = (run.runner, run.runner.spec);
        (settings.network != Some(true) && !spec.tests.coverage).then_some(())?;
        let machine = runner
            .hypervisor
            .identity(run.cell, settings, &prepared.files)
            .ok()??;
        let harness = cache::file_identity(runner.host.environment.program.as_ref()?).ok()?;
        let programs = prepared.programs.iter();
        let programs: Vec<_> = programs
            .map(|own| {
                (
                    &own.argv,
                    &own.folder,
                    &own.env,
                    own.timeout,
                    &own.name_prefix,
                )
            })
            .collect();
        let variables: Vec<_> = (spec.variables.iter())
            .map(|(name, value)| (name, value.expose()))
            .collect();
        let texts = digest(&(&run.cell.id, name, suite, &settings.env, spec.guests.cold));
        let key = cache::key((
            machine,
            harness,
            prepared.content()?,
            programs,
            variables,
            texts,
        ));
        Some(Self {
            run,
            suite: name,
            key,
        })
    }

    /// `None` unless all of the suite is run.
    fn options(&self) -> Option<String> {
        let (spec, cell) = (self.run.runner.spec, self.run.cell);
        let (tests, config) = (&spec.tests, &spec.project.config);
        let is_whole =
            tests.filter == Filter::All && tests.sample.is_none() && cell.has_whole(self.suite);
        is_whole.then(|| {
            digest(&(
                tests,
                &config.expect,
                &config.allow_splats,
                &config.tolerances,
                &spec.baseline,
            ))
        })
    }

    pub fn load(&self) -> Option<Kept> {
        let entry = self.run.runner.host.cache.find(Kind::Result, &self.key)?;
        let kept: Kept = serde_json::from_slice(&fs::read(entry.join(FILE)).ok()?).ok()?;
        (kept.options == self.options()?).then_some(kept)
    }

    /// Any failure, also of a part of the suite, ends the reuse of an earlier pass. `names` are
    /// those of all its tests, and `cells` has the cell's results and its outstanding failures.
    pub fn store(
        &self,
        cells: &[CellResult],
        names: Option<&Vec<String>>,
        started: &str,
    ) -> Result<()> {
        let cache = self.run.runner.host.cache;
        let is_own = |test: &&TestResult| test.suite == self.suite || test.subject == Subject::Cell;
        let own = || cells.iter().flat_map(|cell| &cell.tests).filter(is_own);
        let is_clean = own().all(|test| test.outcome.is_as_expected());
        // Artifacts are not kept, so a suite that has any always runs.
        let whole = self
            .options()
            .zip(names)
            .filter(|_| is_clean && own().all(|test| test.artifacts.is_none()));
        if !is_clean || whole.is_some() {
            cache
                .find(Kind::Result, &self.key)
                .map(Cache::discard)
                .transpose()?;
        }
        let Some((options, names)) = whole else {
            return Ok(());
        };
        let marked = own().map(|test| TestResult {
            reused: Some(started.into()),
            ..test.clone()
        });
        let kept = Kept {
            options,
            cell: cells[0].with_only(marked),
            names: names.clone(),
        };
        let write = |folder: &std::path::Path| {
            Ok(fs::write(folder.join(FILE), serde_json::to_vec(&kept)?)?)
        };
        cache.entry(Kind::Result, &self.key, write).map(drop)
    }
}
