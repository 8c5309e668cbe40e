//! A recording as an iterator. A thread reads ahead by a few samples.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use bpfperf::record::file::{Format, Value};
use bpfperf::record::{NamedSample, Place, Warning, for_each_sample};
use pyo3::prelude::*;

use crate::{SIGNAL_CHECK, raise, warn};

const READ_AHEAD: usize = 1024;

/// An address on a stack.
#[pyclass(module = "bpfperf", frozen)]
#[derive(Clone)]
pub struct Frame {
    /// The sampled instruction, or a return address.
    #[pyo3(get)]
    address: u64,
    place: Arc<Place>,
}

#[pymethods]
impl Frame {
    /// The function, if it has a name.
    #[getter]
    fn symbol(&self) -> Option<&str> {
        self.place.location.as_ref()?.symbol.as_deref()
    }

    /// The file's name, `[kernel.kallsyms]`, `[MODULE]` or `[bpf]`.
    #[getter]
    fn object(&self) -> Option<&str> {
        Some(&self.place.location.as_ref()?.object)
    }

    /// Whether it is in the kernel.
    #[getter]
    fn kernel(&self) -> bool {
        self.place.kernel
    }

    /// In a BPF program: the source file, the line's number and its text.
    #[getter]
    fn line(&self) -> Option<(&str, u32, &str)> {
        (self.place.line.as_ref()).map(|line| (&*line.file, line.number, &*line.text))
    }

    fn __repr__(&self) -> String {
        format!(
            "<Frame {:#x} {}>",
            self.address,
            self.symbol().unwrap_or("[unknown]")
        )
    }
}

#[derive(Clone, IntoPyObject)]
enum Field {
    Number(i128),
    Text(String),
    Bytes(Vec<u8>),
}

/// One firing of an event. `stack` starts at the sampled address, and `fields` are a tracepoint's.
#[pyclass(module = "bpfperf", frozen, get_all)]
pub struct Sample {
    event: String,
    time_ns: u64,
    pid: u32,
    tid: u32,
    cpu: Option<u32>,
    command: String,
    period: u64,
    stack: Vec<Frame>,
    fields: BTreeMap<String, Field>,
}

#[pymethods]
impl Sample {
    fn __repr__(&self) -> String {
        format!(
            "<Sample {} of {}/{} at {} ns>",
            self.event, self.command, self.tid, self.time_ns
        )
    }
}

impl Sample {
    fn new(named: &NamedSample<'_>, (event, period): (usize, u64), places: &[Arc<Place>]) -> Self {
        let (origin, events) = (named.origin, &named.metadata.events);
        let fields = events[named.sample.event]
            .format
            .iter()
            .flat_map(Format::fields);
        let fields = fields
            .filter(|field| !field.name().starts_with("common_"))
            .filter_map(|field| {
                let value = match field.value(named.sample)? {
                    Value::Signed(number) => Field::Number(number.into()),
                    Value::Unsigned(number) => Field::Number(number.into()),
                    Value::Text(text) => Field::Text(text),
                    Value::Bytes(bytes) => Field::Bytes(bytes.into()),
                    other => Field::Text(other.to_string()),
                };
                Some((field.name().to_owned(), value))
            });
        let frames = named.stack.iter().map(|site| Frame {
            address: site.address,
            place: places[site.place].clone(),
        });
        Self {
            event: events[event].name.clone(),
            time_ns: origin.time,
            pid: origin.pid,
            tid: origin.tid,
            cpu: origin.cpu,
            command: named.command.to_string(),
            period,
            stack: frames.collect(),
            fields: fields.collect(),
        }
    }
}

enum Item {
    Sample(Sample),
    End(bpfperf::Result<Vec<Warning>>),
}

/// Iterates over the samples of a perf.data file, in time order. What the file lacks is an
/// `IncompleteWarning` at the end.
#[pyclass(module = "bpfperf", frozen)]
pub struct Recording(Mutex<Receiver<Item>>);

#[pymethods]
impl Recording {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let ((send, receive), path) = (mpsc::sync_channel(READ_AHEAD), std::path::absolute(path)?);
        thread::Builder::new()
            .name("bpfperf-read".into())
            .spawn(move || {
                let mut places = Vec::new();
                let contents = for_each_sample(path, |named| {
                    places.extend(named.places[places.len()..].iter().cloned().map(Arc::new));
                    let mut samples = named
                        .sample
                        .periods()
                        .map(|share| Sample::new(&named, share, &places));
                    samples.try_for_each(|sample| {
                        send.send(Item::Sample(sample))
                            .map_err(|gone| gone.to_string().into())
                    })
                });
                // Nobody may be listening any more.
                let _ = send.send(Item::End(contents.map(|contents| contents.warnings)));
            })?;
        Ok(Self(Mutex::new(receive)))
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Sample>> {
        loop {
            // A loop in C, as in `list`, would not look at signals.
            py.check_signals()?;
            let wait = || {
                (self.0.lock().unwrap_or_else(PoisonError::into_inner)).recv_timeout(SIGNAL_CHECK)
            };
            // Giving up the GIL for a sample that is ready would cost a turn of each other thread.
            let ready = self
                .0
                .try_lock()
                .ok()
                .and_then(|items| items.try_recv().ok());
            match ready.map_or_else(|| py.detach(wait), Ok) {
                Ok(Item::Sample(sample)) => return Ok(Some(sample)),
                Ok(Item::End(warnings)) => {
                    return warn(py, warnings.map_err(raise)?).map(|()| None);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
            }
        }
    }
}
