//! All that a run is to do, resolved once from matrix.yaml, the flags and any previous results.

mod baseline;
mod filter;
mod previous;

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::PathBuf;

pub use baseline::{Baseline, missing, tolerance_for};
pub use filter::Filter;
pub use previous::PreviousRun;
use serde::Serialize;
use serde_json::json;

use crate::config::{GuestSettings, KernelSource, Project, Suite};
use crate::lock::{Lock, PackageRequest};
use crate::plan::{Cell, GuestOptions};
use crate::results::{self, CellResult, Results, Shard};
use crate::secret::{Mask, Secret};
use crate::text::{TimeSpan, digest, shell_line};

#[derive(Clone, Serialize)]
pub struct RunSpec {
    pub project: Project,
    pub git_commit: Option<String>,
    /// The project's lock, as it was at the start.
    pub lock: Lock,
    /// What the project's files ask for. Anything else is pinned in the cache instead.
    pub project_packages: BTreeSet<PackageRequest>,
    /// Whether a package that has no pin is an error.
    pub is_locked: bool,
    pub cells: Vec<Cell>,
    pub guests: GuestOptions,
    /// The values of `guests.variables`.
    #[serde(skip)]
    pub variables: Vec<(String, Secret)>,
    pub tests: TestOptions,
    pub baseline: Baseline,
    pub shard: Option<Shard>,
    /// A previous run's failures that this one leaves out.
    pub outstanding: Vec<CellResult>,
    pub out: PathBuf,
    /// Where suites are built, if not in the project's own build folder.
    pub build_folder: Option<PathBuf>,
    /// Whether earlier results may stand for a suite whose inputs are the same.
    pub may_reuse: bool,
    pub jobs: usize,
    /// Whether a job may start its next guest while its last one settles.
    pub may_overlap: bool,
    pub rerun: Rerun,
}

#[derive(Clone, Default, Serialize)]
pub struct TestOptions {
    pub filter: Filter,
    pub repeat: Option<NonZeroU32>,
    pub retries: u32,
    /// Whether each process runs pinned to every CPU that it may use, in turn.
    pub each_cpu: bool,
    /// Replaces each suite's own.
    pub timeout: Option<TimeSpan>,
    /// Whether exit statuses 77 and 125 mean "cannot tell", as for `git bisect run`.
    pub may_be_inconclusive: bool,
    /// Whether the lines that the tests run are recorded.
    pub coverage: bool,
    /// Of the chosen tests, counted from 1, only those run whose number leaves this rest by [`SAMPLE_STEP`].
    pub sample: Option<usize>,
}

pub const SAMPLE_STEP: usize = 8;

/// How the commands are made that run a failure again.
#[derive(Clone, Serialize)]
pub enum Rerun {
    /// `program`, then the flags of the cell, `shared`, and the suite and test.
    Narrowed {
        program: String,
        /// The flags that define a kernel or a topology, by its name.
        definitions: Vec<(String, Vec<String>)>,
        shared: Vec<String>,
    },
    Fixed(String),
}

impl RunSpec {
    pub fn suites<'a>(&'a self, cell: &'a Cell) -> impl Iterator<Item = (&'a str, &'a Suite)> {
        let suites = &self.project.config.suites;
        cell.suites
            .iter()
            .filter_map(|name| Some((name.as_str(), suites.get(name)?)))
    }

    pub fn settings(&self, cell: &Cell, suite: Option<&str>) -> GuestSettings {
        let mut settings = cell.settings(&self.project.config, suite);
        for share in &mut settings.shares {
            share.host = self.project.folder.join(&share.host);
        }
        settings.add(&self.guests.settings);
        settings.env = settings
            .variables()
            .into_iter()
            .chain(settings.env)
            .collect();
        settings
    }

    /// The CPU that each run of a process is pinned to.
    pub fn pins(&self, cell: &Cell) -> Vec<Option<u32>> {
        if !self.tests.each_cpu {
            return vec![None];
        }
        cell.cpus
            .steady()
            .within(cell.cpus.allowed())
            .iter()
            .map(Some)
            .collect()
    }

    pub fn chooses(&self, cell: &Cell, suite: &str, test: &str) -> bool {
        (cell.has_whole(suite) || cell.failed.contains(&(suite.into(), Some(test.into()))))
            && self.tests.filter.matches(suite, test)
    }

    /// Whether a test has to run for the sake of a subtest, whose name goes on with `separator`.
    pub fn chooses_below(&self, cell: &Cell, suite: &str, test: &str, separator: &str) -> bool {
        let start = format!("{test}{separator}");
        if cell.has_whole(suite) {
            return self.tests.filter.reaches_below(suite, test, separator);
        }
        let failed = cell.failed.iter().filter(|(own, _)| own == suite);
        failed
            .flat_map(|(_, name)| name)
            .any(|name| name.starts_with(&start) && self.tests.filter.matches(suite, name))
    }

    pub fn mask(&self) -> Result<Mask, regex::Error> {
        let entries = self.project.config.guests.iter().map(|entry| &entry.own);
        let words = entries
            .chain([&self.guests.settings])
            .flat_map(GuestSettings::words);
        Mask::new(self.variables.iter().map(|(_, value)| value), words)
    }

    /// Stands for all that shapes the results, as far as it is the same on every host. So it has
    /// no local kernel's path, and no accelerator.
    pub fn fingerprint(&self) -> String {
        let (config, version) = (&self.project.config, env!("CARGO_PKG_VERSION"));
        let cell = |cell: &Cell| {
            let source =
                Some(&cell.source).filter(|own| !matches!(own, KernelSource::Local { .. }));
            json!([
                cell.id,
                cell.cpus,
                cell.kernel_args,
                cell.suites,
                cell.failed,
                source
            ])
        };
        let cells: Vec<_> = self.cells.iter().map(cell).collect();
        let values: Vec<_> = self
            .variables
            .iter()
            .map(|(name, value)| (name, value.expose()))
            .collect();
        let rules = (
            &config.expect,
            &config.allow_splats,
            &config.guests,
            &config.tolerances,
        );
        let flags = (
            &self.guests.settings,
            values,
            &self.tests,
            &self.baseline.limits,
        );
        digest(&(version, cells, &config.suites, rules, flags))
    }

    /// The results of a run that starts at `time`, with every cell marked as not run.
    pub fn not_run(&self, time: String) -> Results {
        let mut cells = self.cells.iter().map(CellResult::not_run).collect();
        for gone in self
            .baseline
            .gone
            .iter()
            .filter(|_| self.shard.as_ref().is_none_or(|shard| shard.index == 1))
        {
            results::add_results(&mut cells, gone.clone());
        }
        Results {
            kmatrix: env!("CARGO_PKG_VERSION").into(),
            started: time,
            git_commit: self.git_commit.clone(),
            guests: Some(self.guests.clone()),
            guest_flags: self.guests.words(),
            repeat: self.tests.repeat,
            each_cpu: self.tests.each_cpu,
            baseline: self
                .baseline
                .path
                .as_ref()
                .map(|path| path.display().to_string()),
            shard: self.shard.clone(),
            cells,
            outstanding: self.outstanding.clone(),
            ..Results::default()
        }
    }

    /// The command that reruns a suite of a cell, or one of its tests.
    pub fn rerun(&self, cell: &Cell, suite: &str, test: Option<&str>) -> String {
        let (program, definitions, shared) = match &self.rerun {
            Rerun::Narrowed {
                program,
                definitions,
                shared,
            } => (program, definitions, shared),
            Rerun::Fixed(command) => return command.clone(),
        };
        let used = definitions
            .iter()
            .filter(|(name, _)| [&cell.id.kernel, &cell.id.topology].contains(&name));
        let mut words: Vec<_> = used.flat_map(|(_, flags)| flags.clone()).collect();
        words.extend(["--cell".into(), cell.id.to_string()]);
        words.extend_from_slice(shared);
        words.extend(["--suite".into(), suite.into()]);
        if let Some(test) = test {
            // Reports show these as escapes, which a shell would not turn back.
            let plain = test.replace(char::is_control, "?").replace("##[", "##?");
            words.extend((plain == test).then(|| "--exact".into()));
            words.push(format!("{suite}::{plain}"));
        }
        format!("{program} {}", shell_line(words))
    }
}
