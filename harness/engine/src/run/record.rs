//! Collects a run's results, and keeps its results.json up to date as they arrive.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use kmatrix_model::plan::Cell;
use kmatrix_model::results::{self, Results};
use kmatrix_model::spec::RunSpec;
use kmatrix_model::usage;
use rustix::fs::{FallocateFlags, fallocate};

use crate::event::Event;
use crate::host::{Host, private};
use crate::store::files::{lock, read_text, replace_with};
use crate::store::output::OutputFolder;

/// The file in an output folder that a subscriber may write a `JUnit` report to.
pub const JUNIT_FILE: &str = "junit.xml";
/// The same for an HTML report.
pub const HTML_FILE: &str = "report.html";
/// The same for the coverage of all cells.
pub const LCOV_FILE: &str = "lcov.info";
/// Bytes held back during a run, so that its results can be written when the disk is full.
const RESERVE: u64 = 16 << 20;
const MAX_MEBIBYTES: u64 = 2048;

/// The folder that holds the results at `path`, which is that folder or its results.json.
pub fn folder_at(path: &Path) -> PathBuf {
    if path.is_dir() {
        path.into()
    } else {
        path.with_file_name(".")
    }
}

pub fn file_at(path: &Path) -> PathBuf {
    if path.is_dir() {
        path.join(results::FILE)
    } else {
        path.into()
    }
}

/// Reads a results file, or the one in a folder.
pub fn read_results(path: &Path) -> Result<Results> {
    let file = file_at(path);
    Results::parse(&read_text(&file, MAX_MEBIBYTES)?)
        .map_err(|error| usage!("{}: {error}", file.display()))
}

/// The least that marks a results.json as a run's, of any version, and its times.
#[derive(serde::Deserialize)]
struct Earlier {
    #[serde(rename = "kmatrix")]
    _version: String,
    #[serde(default)]
    cells: Vec<Timed>,
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Timed {
    id: String,
    suites: Vec<String>,
    seconds: f64,
}

/// Takes an output folder for a run, and with `is_new_run` moves the last run's files aside.
pub fn open_results(path: &Path, is_new_run: bool) -> Result<OutputFolder> {
    Ok(open_with_times(path, is_new_run)?.0)
}

fn open_with_times(path: &Path, is_new_run: bool) -> Result<(OutputFolder, Vec<Timed>)> {
    let mut folder = OutputFolder::lock(
        path,
        &[
            results::LOGS,
            JUNIT_FILE,
            HTML_FILE,
            LCOV_FILE,
            results::FILE,
        ],
    )?;
    let mut earlier = None;
    if is_new_run {
        let old = read_text(&path.join(results::FILE), MAX_MEBIBYTES).ok();
        earlier = old.and_then(|json| serde_json::from_str::<Earlier>(&json).ok());
        folder.start_run(earlier.is_some())?;
    }
    Ok((folder, earlier.map(|run| run.cells).unwrap_or_default()))
}

pub struct Record<'a> {
    host: Host<'a>,
    folder: OutputFolder,
    started: Instant,
    /// The cells of the run that was in this folder before.
    earlier: HashMap<String, Timed>,
    /// The results, and when their file is next due, if they have changed since it was written.
    state: Mutex<(Results, Option<Instant>)>,
    /// How long the last write took.
    cost: Mutex<Duration>,
    reserve: Option<File>,
}

impl<'a> Record<'a> {
    /// Moves an earlier run's results aside at once, so that they are never taken for this one's.
    pub fn start(host: Host<'a>, spec: &RunSpec) -> Result<Self> {
        let ((folder, earlier), out) = (open_with_times(&spec.out, true)?, &spec.out);
        let results =
            spec.not_run(humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
        write(&results, out)?;
        if let Err(error) = private::save(host.environment, spec, &results.started) {
            host.remark(format_args!(
                "--failed will need this run's flags again: {error:#}"
            ));
        }
        host.emit(Event::RunStarted {
            out,
            results: &results,
        });
        // With less room than this, the run may still fit.
        let reserve = tempfile::tempfile_in(out)
            .ok()
            .filter(|file| fallocate(file, FallocateFlags::empty(), 0, RESERVE).is_ok());
        Ok(Self {
            host,
            folder,
            started: Instant::now(),
            earlier: earlier
                .into_iter()
                .map(|cell| (cell.id.clone(), cell))
                .collect(),
            state: Mutex::new((results, None)),
            cost: Mutex::default(),
            reserve,
        })
    }

    /// How long the cell took last time, if it had the same suites.
    pub fn earlier_time(&self, cell: &Cell) -> Option<Duration> {
        let old = self
            .earlier
            .get(&cell.id.to_string())
            .filter(|old| old.suites == cell.suites)?;
        Duration::try_from_secs_f64(old.seconds)
            .ok()
            .filter(|time| !time.is_zero())
    }

    /// Once the run is cancelled nothing counts, since a signal may have broken the test.
    pub fn update(&self, change: impl FnOnce(&mut Results)) {
        let (results, due) = &mut *lock(&self.state);
        if self.host.cancel.check().is_ok() {
            change(results);
            // At most a twentieth of the time goes into writing.
            due.get_or_insert(
                Instant::now() + (*lock(&self.cost) * 20).max(Duration::from_secs(1)),
            );
        }
    }

    pub fn checkpoint(&self) {
        let (results, due) = &mut *lock(&self.state);
        let now = Instant::now();
        if due.take_if(|due| *due <= now).is_some() {
            // On a full disk the last whole file stays, and `finish` reports the failure.
            let _ = write(results, &self.folder.path);
            *lock(&self.cost) = now.elapsed();
        }
    }

    pub fn exit_status(&self) -> u8 {
        lock(&self.state).0.exit_status(false)
    }

    /// Puts the earlier run's results back, since this one was refused.
    pub fn undo(self) -> Result<()> {
        self.folder.undo_run()
    }

    /// Subscribers hear of the results even if the file cannot be written.
    pub fn finish(self) -> Result<Results> {
        drop(self.reserve);
        let (out, mut results) = (&self.folder.path, std::mem::take(&mut lock(&self.state).0));
        results.seconds = results::seconds(self.started.elapsed());
        let written = write(&results, out);
        self.host.emit(Event::RunFinished {
            out,
            results: &results,
        });
        written
            .and_then(|()| self.folder.finish_run())
            .map(|()| results)
    }
}

fn write(results: &Results, folder: &Path) -> Result<()> {
    replace_with(&folder.join(results::FILE), 0o666, |out| results.write(out))
}
