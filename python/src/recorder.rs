//! Recording, in a thread of its own.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use bpfperf::event::Event;
use bpfperf::record::{self, Options, Rate, Summary, Target};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::cpu::CpuSet;
use crate::{InvalidError, detached, warn};

/// A message tells the thread to finish. If the sender is dropped without one, it leaves no file.
type Worker = (Sender<()>, JoinHandle<bpfperf::Result<Summary>>);

/// Samples events into a perf.data file, from now until `finish` or the end of its block: for the
/// threads that this process has and starts, or for `pids`, `tids` or all that runs on `cpus`.
#[pyclass(module = "bpfperf", frozen)]
pub struct Recorder(Mutex<Result<Worker, u64>>);

#[pymethods]
impl Recorder {
    #[new]
    #[pyo3(signature = (path, events="cpu-clock", *, cpus=None, pids=None, tids=None, frequency=None, period=None, call_graph=None))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        events: &str,
        cpus: Option<&Bound<'_, PyAny>>,
        pids: Option<Vec<u32>>,
        tids: Option<Vec<u32>>,
        frequency: Option<NonZeroU64>,
        period: Option<NonZeroU64>,
        call_graph: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = Options::new(detached(py, || Event::parse_list(events))?, Target::Tasks);
        match (pids, tids) {
            (None, None) if cpus.is_some() => options.target = Target::System,
            (None, None) => options.pids.push(std::process::id()),
            (pids, tids) => {
                (options.pids, options.tids) = (pids.unwrap_or_default(), tids.unwrap_or_default());
            }
        }
        options.cpus = cpus.map(CpuSet::new).transpose()?.map(|own| own.0);
        if frequency.and(period).is_some() {
            return Err(InvalidError::new_err("give frequency or period, not both"));
        }
        options.rate = frequency.map(Rate::Frequency).or(period.map(Rate::Period));
        options.call_chains = call_graph.is_some();
        options.stack_bytes = match call_graph {
            None | Some("fp") => None,
            Some("dwarf") => Some(8192),
            Some(other) => {
                return Err(InvalidError::new_err(format!(
                    "call_graph is 'fp' or 'dwarf', not {other:?}"
                )));
            }
        };
        let mut recorder = detached(py, || record::Recorder::start(&options, path))?;
        let (stop, stopped) = mpsc::channel();
        let worker = thread::Builder::new()
            .name("bpfperf-record".into())
            .spawn(move || {
                loop {
                    match stopped.try_recv() {
                        Ok(()) => return recorder.finish(),
                        Err(TryRecvError::Empty) => recorder.poll(None)?,
                        Err(TryRecvError::Disconnected) => return Ok(Summary::default()),
                    }
                }
            })?;
        Ok(Self(Mutex::new(Ok((stop, worker)))))
    }

    /// Completes the file, and gives its number of samples. What it lacks is an `IncompleteWarning`.
    fn finish(&self, py: Python<'_>) -> PyResult<u64> {
        let (samples, warnings) = detached(py, || {
            let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            let (samples, warnings) = match std::mem::replace(&mut *state, Err(0)) {
                Err(samples) => (samples, Vec::new()),
                Ok((stop, worker)) => {
                    // After an error it has ended already.
                    let _ = stop.send(());
                    let summary = worker
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                    (summary.samples, summary.warnings)
                }
            };
            *state = Err(samples);
            Ok((samples, warnings))
        })?;
        warn(py, warnings).map(|()| samples)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.finish(py).map(drop)
    }
}
