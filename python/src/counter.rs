//! Counters and their readings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use bpfperf::counter::{self, Amount, Cgroup, Scope, Target, Value};
use bpfperf::event::Event;
use bpfperf::workload::{Supervisor, Wake, Workload};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::cpu::CpuSet;
use crate::{InvalidError, SIGNAL_CHECK, detached, raise, warn};

fn number(amount: Amount) -> Option<u64> {
    match amount.value {
        Value::Counted(number) => Some(number),
        Value::NotCounted | Value::NotSupported => None,
    }
}

/// One event's count.
#[pyclass(module = "bpfperf", frozen)]
pub struct Count(counter::Count);

#[pymethods]
impl Count {
    /// The event's name.
    #[getter]
    fn event(&self) -> &str {
        self.0.event().name()
    }

    /// The total, scaled up if the event shared a hardware counter. None if it was not counted.
    #[getter]
    fn value(&self) -> Option<u64> {
        number(self.0.total())
    }

    /// Whether this machine has the event.
    #[getter]
    fn supported(&self) -> bool {
        self.0.total().value != Value::NotSupported
    }

    /// The total as it was counted.
    #[getter]
    fn raw(&self) -> u64 {
        self.0.total().raw
    }

    /// For how long it was to be counted.
    #[getter]
    fn enabled_ns(&self) -> u128 {
        self.0.total().enabled.as_nanos()
    }

    /// For how long it was.
    #[getter]
    fn running_ns(&self) -> u128 {
        self.0.total().running.as_nanos()
    }

    /// By CPU id. It is empty for an unshared counter of tasks.
    #[getter]
    fn per_cpu(&self) -> BTreeMap<u32, Option<u64>> {
        let cpus = self.0.cpus();
        cpus.iter()
            .map(|cpu| (cpu.get(), number(self.0.on(cpu))))
            .collect()
    }

    /// By thread id, for an unshared counter of tasks.
    #[getter]
    fn per_thread(&self) -> BTreeMap<u32, Option<u64>> {
        (self
            .0
            .threads()
            .map(|tid| (tid, self.0.of_thread(tid).and_then(number))))
        .collect()
    }

    fn __repr__(&self) -> String {
        format!("<Count {}: {}>", self.0.event(), self.0.total().value)
    }
}

/// The counts of one program, one cgroup or a whole scope, by event name.
#[pyclass(module = "bpfperf", frozen)]
pub struct Row(counter::Row);

#[pymethods]
impl Row {
    /// The program as ID:NAME, or the cgroup; otherwise empty.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// A count for each event, in the order given.
    #[getter]
    fn counts(&self) -> Vec<Count> {
        self.0.counts().iter().cloned().map(Count).collect()
    }

    /// How often the program ran.
    #[getter]
    fn runs(&self) -> Option<u64> {
        self.0.runs().map(counter::Runs::total)
    }

    fn __getitem__(&self, event: String) -> PyResult<Count> {
        let found = self
            .0
            .counts()
            .iter()
            .find(|own| own.event().name() == event);
        found
            .cloned()
            .map(Count)
            .ok_or_else(|| PyKeyError::new_err(event))
    }
}

/// A counter's totals at one moment. An event's name gives its sum over all rows.
#[pyclass(module = "bpfperf", frozen)]
pub struct Reading(counter::Reading, u64);

#[pymethods]
impl Reading {
    /// A row for each program or cgroup; otherwise one row.
    #[getter]
    fn rows(&self) -> Vec<Row> {
        self.0.rows().iter().cloned().map(Row).collect()
    }

    /// What the counts may lack.
    #[getter]
    fn warnings(&self) -> Vec<String> {
        let gaps = self.0.gaps().iter().map(|gap| {
            format!(
                "CPU {} came online and was not counted for up to {:?}",
                gap.cpu, gap.at_most
            )
        });
        let unmeasured = self.0.rows().iter().filter_map(|row| {
            let runs = row.runs()?.unmeasured();
            (runs > 0).then(|| format!("{runs} runs of program {} were not measured", row.name()))
        });
        let others = self
            .0
            .shortfalls()
            .map(|(what, times)| what.describe(times));
        gaps.chain(unmeasured).chain(others).collect()
    }

    fn __getitem__(&self, event: String) -> PyResult<Count> {
        Row(self.0.sum()).__getitem__(event)
    }

    fn __sub__(&self, earlier: &Self) -> PyResult<Self> {
        if self.1 != earlier.1 {
            return Err(InvalidError::new_err(
                "the readings are of different counters",
            ));
        }
        Ok(Self(self.0.since(&earlier.0), self.1))
    }
}

impl Reading {
    /// Warns of what it lacks.
    fn new(py: Python<'_>, reading: counter::Reading, counter: u64) -> PyResult<Self> {
        let reading = Self(reading, counter);
        warn(py, reading.warnings()).map(|()| reading)
    }
}

fn next_serial() -> u64 {
    static SERIAL: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    SERIAL.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

enum State {
    Open(counter::Counter),
    Closed(counter::Reading),
}

/// Counts events, as `perf stat -e` names them: for this process, or for one of `cpus`, `pids`,
/// `tids`, `programs` and `cgroups`. As a context manager it counts during the block, and then
/// keeps only its last reading.
#[pyclass(module = "bpfperf", frozen)]
pub struct Counter(Mutex<State>, u64);

impl Counter {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> bpfperf::Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || {
            work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
        })
    }
}

fn find_all<T>(
    names: &[String],
    find: fn(&str) -> bpfperf::Result<Vec<T>>,
) -> bpfperf::Result<Vec<T>> {
    let found: bpfperf::Result<Vec<_>> = names.iter().map(|name| find(name)).collect();
    Ok(found?.into_iter().flatten().collect())
}

#[pymethods]
impl Counter {
    #[new]
    #[pyo3(signature = (events, *, cpus=None, pids=None, tids=None, programs=None, cgroups=None, shared=false))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        events: &str,
        cpus: Option<&Bound<'_, PyAny>>,
        pids: Option<Vec<u32>>,
        tids: Option<Vec<u32>>,
        programs: Option<Vec<Bound<'_, PyAny>>>,
        cgroups: Option<Vec<String>>,
        shared: bool,
    ) -> PyResult<Self> {
        let cpus = cpus
            .map(CpuSet::new)
            .transpose()?
            .map(|own| Scope::Cpus(own.0));
        let mut scopes = [cpus, pids.map(Scope::Processes), tids.map(Scope::Threads)]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>();
        let programs = programs.map(|all| all.iter().map(ToString::to_string).collect::<Vec<_>>());
        if scopes.len() + usize::from(programs.is_some()) + usize::from(cgroups.is_some()) > 1 {
            return Err(InvalidError::new_err(
                "give only one of cpus, pids, tids, programs and cgroups",
            ));
        }
        let scope = scopes
            .pop()
            .unwrap_or(Scope::Processes(vec![std::process::id()]));
        let counter = detached(py, || {
            let target = match (programs, cgroups) {
                (Some(names), _) => {
                    let mut programs = find_all(&names, counter::Program::find)?;
                    // A program that was named twice would be in the sum twice.
                    let mut seen = std::collections::HashSet::new();
                    programs.retain(|program| seen.insert(program.id()));
                    Target::Programs(programs)
                }
                (_, Some(names)) => Target::Cgroups(find_all(&names, Cgroup::find)?),
                _ if shared => Target::Shared(scope),
                _ => Target::Direct(scope),
            };
            counter::Counter::open(&Event::parse_list(events)?, &target)
        })?;
        Ok(Self(Mutex::new(State::Open(counter)), next_serial()))
    }

    /// Starts or resumes counting.
    fn enable(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |state| match state {
            State::Open(counter) => counter.enable(),
            State::Closed(_) => Err("the counter is closed".to_owned().into()),
        })
    }

    /// Pauses.
    fn disable(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |state| match state {
            State::Open(counter) => counter.disable(),
            State::Closed(_) => Ok(()),
        })
    }

    /// The counts so far. What they may lack is also an `IncompleteWarning`.
    fn read(&self, py: Python<'_>) -> PyResult<Reading> {
        let reading = self.with(py, |state| match state {
            State::Open(counter) => counter.read(),
            State::Closed(last) => Ok(last.clone()),
        });
        Reading::new(py, reading?, self.1)
    }

    /// Stops for good, and releases all that it holds in the kernel. It can still be read.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |state| {
            if let State::Open(counter) = state {
                counter.disable()?;
                *state = State::Closed(counter.read()?);
            }
            Ok(())
        })
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        this.get().enable(this.py()).map(|()| this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}

/// Counts `events` for a command and its descendants, and gives its exit status and the reading. If
/// the wait is interrupted, the command is ended first.
#[pyfunction]
pub fn run(py: Python<'_>, command: Vec<PathBuf>, events: &str) -> PyResult<(u8, Reading)> {
    let (counter, mut supervisor) = detached(py, || {
        let (events, held) = (Event::parse_list(events)?, Workload::fork(&command)?);
        let counter = counter::Counter::open(&events, &Target::FromExec(held.pid()))?;
        let mut supervisor = Supervisor::new(&[])?;
        supervisor.release(held).map(|_| (counter, supervisor))
    })?;
    let mut wait = || {
        while detached(py, || supervisor.wait(Some(Instant::now() + SIGNAL_CHECK)))?
            == Wake::Deadline
        {
            py.check_signals()?;
        }
        py.check_signals()
    };
    let (waited, status) = (wait(), detached(py, || supervisor.finish()));
    waited?;
    Ok((
        status?,
        Reading::new(py, counter.read().map_err(raise)?, next_serial())?,
    ))
}

/// A loaded BPF program. This value does not keep it loaded.
#[pyclass(module = "bpfperf", frozen, get_all)]
pub struct Program {
    id: u32,
    name: String,
    r#type: &'static str,
    tag: String,
}

#[pymethods]
impl Program {
    fn __repr__(&self) -> String {
        format!("<Program {}:{}>", self.id, self.name)
    }
}

/// Every loaded BPF program.
#[pyfunction]
pub fn programs(py: Python<'_>) -> PyResult<Vec<Program>> {
    let describe = |own: &counter::Program| Program {
        id: own.id(),
        name: own.name().to_owned(),
        r#type: own.type_name(),
        tag: own.tag().to_owned(),
    };
    Ok(detached(py, counter::Program::all)?
        .iter()
        .map(describe)
        .collect())
}
