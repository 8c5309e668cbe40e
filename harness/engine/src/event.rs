//! How the engine and its caller talk: events out, a cancel token in, and typed errors.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kmatrix_model::arch::Arch;
use kmatrix_model::error::is_usage;
use kmatrix_model::plan::Accelerator;
use kmatrix_model::results::{CellResult, Results, TestResult};
use kmatrix_model::search::hunt::{Failure, Finding, Machine, Phase};
use kmatrix_model::search::{Candidate, Reading};

/// Something that has happened. As JSON, its kind is in the field `event`.
#[derive(Clone, Copy, serde::Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Event<'a> {
    /// For people alone: its wording may change.
    Remark { text: &'a str },
    /// A file has `bytes` of `total` so far. It starts at 0, and its last event is `is_over`.
    Downloading {
        file: &'a str,
        bytes: u64,
        total: Option<u64>,
        is_over: bool,
    },
    /// A line that a build tool wrote about its progress.
    BuildOutput { line: &'a str },
    /// The host's own architecture is emulated, since KVM cannot be used.
    KvmUnusable { arch: Arch, reason: &'a str },
    /// `results` has every cell, marked as not run, and has been written to `out`.
    RunStarted { out: &'a Path, results: &'a Results },
    /// A worker has taken the cell with this id.
    CellStarted { cell: &'a str },
    /// A cell's first guest is up.
    GuestBooted {
        cell: &'a str,
        arch: Arch,
        accelerator: Accelerator,
    },
    /// A result is final, after any repeats and retries.
    TestFinished { cell: &'a str, test: &'a TestResult },
    /// All of a cell's results are in.
    CellFinished { cell: &'a CellResult },
    /// The run is over, also if it was cancelled. `results` is as it stands in `out`.
    RunFinished { out: &'a Path, results: &'a Results },
    /// A command's guest is ready, and the command is about to start.
    CommandStarting,
    /// A bisection tries a candidate.
    StepStarted {
        number: usize,
        candidate: &'a Candidate,
        progress: &'a str,
    },
    /// What the candidate showed.
    StepFinished {
        candidate: &'a Candidate,
        reading: &'a Reading,
    },
    /// A hunt's trial has ended, while it was in this phase. It passed if it has no failure and was not skipped.
    Tried {
        phase: Phase,
        machine: &'a Machine,
        is_sample: bool,
        failures: &'a [Failure],
        skipped: Option<&'a str>,
    },
    /// A hunt has confirmed and shrunk a failure.
    #[serde(rename = "fault-found")]
    Found { finding: &'a Finding },
    /// A sweep has found that the behaviour changes at one of these candidates.
    Flipped {
        candidates: &'a [Candidate],
        reading: &'a Reading,
    },
}

/// Stops a call of the engine from another thread. The call ends its guests, writes what it has,
/// and returns [`Error::Cancelled`].
#[derive(Clone, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Cancels every call that has a clone of this token.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(!self.0.load(Ordering::Relaxed), Error::Cancelled);
        Ok(())
    }
}

/// Why a call could not be carried out. A test that fails is a result, not an error.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request or a file is wrong.
    #[error("{0}")]
    Usage(String),
    /// The project lacks the tests that were asked for, as an older commit of it may.
    #[error("{0}")]
    Untestable(String),
    /// The host or the harness has failed.
    #[error("{0}")]
    Host(String),
    /// The reader of a command's output has gone.
    #[error("the output's reader has gone")]
    OutputClosed,
    /// The caller has cancelled.
    #[error("interrupted")]
    Cancelled,
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref::<Self>() {
            Some(own) => own.clone(),
            None if is_usage(&error) => Self::Usage(format!("{error:#}")),
            None => Self::Host(format!("{error:#}")),
        }
    }
}

/// Marks a wrong request as one that another commit of the project might meet.
pub fn untestable(error: anyhow::Error) -> anyhow::Error {
    if is_usage(&error) {
        Error::Untestable(format!("{error:#}")).into()
    } else {
        error
    }
}
