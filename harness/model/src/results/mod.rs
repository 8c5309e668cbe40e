//! results.json. Fields may be added with a default; none is ever renamed or removed.

mod coverage;
mod merge;
mod migrate;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
pub use coverage::{Coverage, Lines};
pub use merge::merge;
use serde::{Deserialize, Serialize};

use crate::arch::Arch;
use crate::config::{KernelSource, Launcher, is_plain_name};
use crate::keywords;
use crate::plan::{Accelerator, Cell, CellId, GuestOptions};
use crate::text::Format;
use crate::topology::Topology;
use crate::verdict::{Cause, Outcome, Verdict};

pub const FILE: &str = "results.json";
/// The folder beside it with the cells' logs.
pub const LOGS: &str = "cells";

/// The suite of results that concern a whole cell. No real suite can have this name.
pub const WHOLE_CELL: &str = "(cell)";
/// The name of a result that concerns a whole suite.
pub const WHOLE_SUITE: &str = "(suite)";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Results {
    pub format: Format,
    #[serde(default)]
    pub kmatrix: String,
    /// RFC 3339, in UTC.
    #[serde(default)]
    pub started: String,
    #[serde(default)]
    pub seconds: f64,
    pub git_commit: Option<String>,
    /// What the command line said about its guests. Only release 0.1.0 left this out.
    pub guests: Option<GuestOptions>,
    /// The same as flags, for people.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub guest_flags: Vec<String>,
    /// Its `--repeat`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeat: Option<NonZeroU32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub each_cpu: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    pub cells: Vec<CellResult>,
    /// Failures outside what this run chose: an earlier run's that it did not run again, and those
    /// that a producer printed beside the chosen tests. `--failed` takes them up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outstanding: Vec<CellResult>,
}

/// Marks results as one part of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard {
    /// From 1.
    pub index: usize,
    pub count: usize,
    /// A hash of what the whole run does and how it is split.
    pub plan: String,
    /// The ids of the whole run's cells, in order.
    pub cells: Vec<String>,
    /// Hashes of the files and pins that this shard knew, by name. No other may differ in one.
    #[serde(default)]
    pub inputs: BTreeMap<String, String>,
}

/// Where a cell's kernel came from. Other kinds have none: a URL may hold a password, and a built
/// kernel's pin is in its provenance.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Debian {
        suite: String,
        packages: Vec<String>,
    },
    Local {
        path: String,
        modules: Option<String>,
    },
}

impl Source {
    fn of(source: &KernelSource) -> Option<Self> {
        let text = |path: &PathBuf| path.display().to_string();
        match source {
            KernelSource::Debian(request) => Some(Self::Debian {
                suite: request.suite.clone(),
                packages: request.packages.iter().cloned().collect(),
            }),
            KernelSource::Local { path, modules } => Some(Self::Local {
                path: text(path),
                modules: modules.as_ref().map(text),
            }),
            KernelSource::Url { .. } | KernelSource::Files(_) | KernelSource::Built { .. } => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CellResult {
    pub id: String,
    pub kernel: String,
    pub arch: Arch,
    pub topology: String,
    pub launcher: Launcher,
    #[serde(default)]
    pub icount: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub parallel: bool,
    pub planned: Option<Topology>,
    /// The suites that it was to run.
    #[serde(default)]
    pub suites: Vec<String>,
    pub source: Option<Source>,
    /// What its kernel needs for its topology.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernel_args: Vec<String>,
    /// Missing if no guest booted.
    pub observed: Option<Observed>,
    pub provenance: Option<Provenance>,
    /// The folder with its console and kernel logs, relative to results.json.
    #[serde(default)]
    pub logs: String,
    #[serde(default)]
    pub seconds: f64,
    pub tests: Vec<TestResult>,
    #[serde(default, skip_serializing_if = "Coverage::is_empty")]
    pub coverage: Coverage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observed {
    pub release: String,
    pub possible: String,
    pub online: String,
}

/// What reproduces a cell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Provenance {
    pub kernel_sha256: String,
    pub initramfs_sha256: String,
    /// The Debian packages of its kernel, tools, suites and QEMU, as in kernels.lock.
    pub pins: Vec<crate::lock::Pin>,
    pub qemu_version: String,
    /// Of its program. Release 0.1.0 did not record it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub qemu_sha256: String,
    /// The command that booted its first guest.
    pub command_line: Vec<String>,
    pub accelerator: Accelerator,
    /// Whether that guest came from a snapshot.
    pub restored: bool,
    pub git_commit: Option<String>,
}

keywords!(
    /// What an `error` kept from happening.
    Stage "stage" { Build = "build", Boot = "boot", Host = "host", NotRun = "not-run" }
);

keywords!(
    /// What a result is about. A process is a `command` suite's own.
    #[derive(Default)]
    Subject "subject" { #[default] Test = "test", Process = "process", Suite = "suite", Cell = "cell", Expectation = "expectation" }
);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestResult {
    pub suite: String,
    pub name: String,
    #[serde(default)]
    pub subject: Subject,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    pub seconds: f64,
    #[serde(default)]
    pub metrics: BTreeMap<String, f64>,
    /// Why it is not a pass. The first line is a summary.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    /// The head and tail of its output, if it fails the run.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub output: String,
    /// The file with its output, and the folder with its artifacts, relative to results.json.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifacts: Option<String>,
    /// The shell command that runs it again, if it fails the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rerun: Option<String>,
    /// If it did not run again under `--changed`, when the run that gave it started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reused: Option<String>,
}

impl TestResult {
    pub fn new(
        suite: &str,
        name: &str,
        Verdict {
            outcome,
            cause,
            message,
        }: Verdict,
    ) -> Self {
        Self {
            suite: suite.into(),
            name: name.into(),
            subject: if suite == WHOLE_CELL {
                Subject::Cell
            } else {
                Subject::Test
            },
            outcome,
            cause,
            seconds: 0.0,
            metrics: BTreeMap::new(),
            message,
            stage: None,
            output: String::new(),
            log: None,
            artifacts: None,
            rerun: None,
            reused: None,
        }
    }

    pub fn error(suite: &str, name: &str, stage: Stage, message: impl Into<String>) -> Self {
        Self {
            stage: Some(stage),
            ..Self::new(suite, name, Verdict::new(Outcome::Error, message))
        }
    }

    pub fn about(self, subject: Subject) -> Self {
        Self { subject, ..self }
    }

    pub fn verdict(&self) -> Verdict {
        Verdict {
            outcome: self.outcome,
            cause: self.cause,
            message: self.message.clone(),
        }
    }

    /// Whether it ended with 77 or 125, by which a command tells `git bisect run` that it cannot say.
    pub fn is_inconclusive(&self) -> bool {
        matches!(
            self.cause,
            Some(Cause::Skipped | Cause::ExitStatus { status: 125 })
        )
    }

    pub fn full_name(&self) -> String {
        format!("{}::{}", self.suite, self.name)
    }

    pub fn summary(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }
}

/// Leaves out the results about a whole cell, and a TAP producer's own where it has reported any.
pub fn tests_only<'a>(
    tests: impl Iterator<Item = &'a TestResult> + Clone,
) -> impl Iterator<Item = &'a TestResult> {
    let named = tests.clone().filter(|test| test.subject == Subject::Test);
    let reporting: HashSet<_> = named.map(|test| &test.suite).collect();
    tests.filter(move |test| {
        test.subject != Subject::Cell
            && (test.subject != Subject::Process || !reporting.contains(&test.suite))
    })
}

impl CellResult {
    /// A cell starts with this error and loses it only by finishing, so that a missing result is
    /// never a pass.
    pub fn not_run(cell: &Cell) -> Self {
        let id = &cell.id;
        Self {
            id: id.to_string(),
            kernel: id.kernel.clone(),
            arch: id.arch,
            topology: id.topology.clone(),
            launcher: id.launcher,
            icount: id.icount,
            parallel: id.parallel,
            planned: Some(cell.cpus.clone()),
            suites: cell.suites.clone(),
            source: Source::of(&cell.source),
            kernel_args: cell.kernel_args.clone(),
            observed: None,
            provenance: None,
            logs: format!("{LOGS}/{}", id.file_name()),
            seconds: 0.0,
            coverage: Coverage::default(),
            tests: vec![TestResult::error(
                WHOLE_CELL,
                "not run",
                Stage::NotRun,
                "the run ended before this cell did",
            )],
        }
    }

    /// Its results that fail the run.
    pub fn failures(&self) -> impl Iterator<Item = &TestResult> {
        (self.tests.iter()).filter(|test| !test.outcome.is_as_expected())
    }

    /// The same cell with only these results, and none of the logs that they had.
    pub fn with_only(&self, tests: impl IntoIterator<Item = TestResult>) -> Self {
        let bare = |test| TestResult {
            log: None,
            artifacts: None,
            ..test
        };
        Self {
            logs: String::new(),
            seconds: 0.0,
            tests: tests.into_iter().map(bare).collect(),
            coverage: Coverage::default(),
            ..self.clone()
        }
    }

    /// The suites that it was to run, and any others that it has results of.
    pub fn all_suites(&self) -> BTreeSet<&String> {
        let own = self
            .tests
            .iter()
            .filter(|test| test.subject != Subject::Cell);
        self.suites
            .iter()
            .chain(own.map(|test| &test.suite))
            .collect()
    }

    pub fn cpus(&self) -> Option<Topology> {
        self.planned.clone().or_else(|| {
            let observed = self.observed.as_ref()?;
            Some(Topology::flat(
                observed.possible.parse().ok()?,
                observed.online.parse().ok()?,
            ))
        })
    }

    pub fn place(&self) -> CellId {
        CellId {
            kernel: self.kernel.clone(),
            arch: self.arch,
            topology: self.topology.clone(),
            launcher: self.launcher,
            icount: self.icount,
            parallel: self.parallel,
        }
    }

    /// The file may be anyone's, and its names become paths and its paths are read.
    fn check(&mut self) -> Result<(), String> {
        self.icount |= self.id.split('/').skip(3).any(|suffix| suffix == "icount");
        let is_named_well = is_plain_name(&self.kernel) && is_plain_name(&self.topology);
        if !is_named_well || self.id != self.place().to_string() {
            return Err(format!("{:?} is not the id of its cell", self.id));
        }
        let is_inside = |path: &&String| {
            let mut parts = Path::new(path).components();
            path.starts_with(&format!("{LOGS}/"))
                && parts.all(|part| matches!(part, Component::Normal(_)))
        };
        let of_tests = (self.tests.iter()).flat_map(|test| test.log.iter().chain(&test.artifacts));
        let own = Some(&self.logs).filter(|path| !path.is_empty());
        match of_tests.chain(own).find(|path| !is_inside(path)) {
            Some(path) => Err(format!("{path:?} is not a path under {LOGS}/")),
            None => Ok(()),
        }
    }
}

/// Adds a cell's results to those that `cells` has of it, but none of the same name.
pub fn add_results(cells: &mut Vec<CellResult>, mut more: CellResult) {
    match cells.iter_mut().find(|cell| cell.id == more.id) {
        Some(cell) => {
            let known: HashSet<_> = cell.tests.iter().map(TestResult::full_name).collect();
            more.tests.retain(|test| !known.contains(&test.full_name()));
            more.suites.retain(|suite| !cell.suites.contains(suite));
            cell.tests.extend(more.tests);
            cell.suites.extend(more.suites);
        }
        None if more.tests.is_empty() => {}
        None => cells.push(more),
    }
}

/// Exit statuses of `kmatrix matrix`.
pub mod status {
    pub const AS_EXPECTED: u8 = 0;
    pub const TEST_FAILED: u8 = 1;
    pub const USAGE: u8 = 2;
    pub const HARNESS_FAILED: u8 = 125;
}

impl Results {
    /// The text may be anyone's.
    pub fn parse(text: &str) -> Result<Self> {
        let mut results: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        if results.guests.is_none() {
            migrate::from_first_release(&mut results);
        }
        for cells in [&mut results.cells, &mut results.outstanding] {
            let mut seen = HashSet::new();
            for cell in cells {
                cell.check().map_err(anyhow::Error::msg)?;
                anyhow::ensure!(seen.insert(&cell.id), "it has {} twice", cell.id);
            }
        }
        Ok(results)
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    /// As [`Self::to_json`], without holding all of the text.
    pub fn write(&self, out: &mut dyn std::io::Write) -> Result<()> {
        serde_json::to_writer_pretty(&mut *out, self)?;
        Ok(writeln!(out)?)
    }

    pub fn tests(&self) -> impl Iterator<Item = (&CellResult, &TestResult)> {
        self.cells
            .iter()
            .flat_map(|cell| cell.tests.iter().map(move |test| (cell, test)))
    }

    /// That of all its cells.
    pub fn coverage(&self) -> Coverage {
        let mut all = Coverage::default();
        self.cells.iter().for_each(|cell| all.add(&cell.coverage));
        all
    }

    pub fn exit_status(&self, allow_flaky: bool) -> u8 {
        let outcomes = || self.tests().map(|(_, test)| test.outcome);
        let is_allowed = |outcome: &Outcome| {
            outcome.is_as_expected() || (allow_flaky && *outcome == Outcome::Flaky)
        };
        let mut bad = outcomes().filter(|outcome| !is_allowed(outcome)).peekable();
        if outcomes().next().is_none() {
            status::USAGE
        } else if bad.peek().is_none() {
            status::AS_EXPECTED
        } else if bad.all(|outcome| outcome == Outcome::Error) {
            status::HARNESS_FAILED
        } else {
            status::TEST_FAILED
        }
    }
}

/// Seconds to the millisecond, which keeps the file readable.
pub fn seconds(duration: std::time::Duration) -> f64 {
    (duration.as_secs_f64() * 1000.0).round() / 1000.0
}
