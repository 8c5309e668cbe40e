//! The Python module `bpfperf._native`. `bpfperf/_native.pyi` has its types.
#![expect(
    clippy::needless_pass_by_value,
    reason = "PyO3 hands over owned arguments"
)]

mod counter;
mod cpu;
mod recorder;
mod recording;

use std::ffi::CString;
use std::time::Duration;

use bpfperf::Error;
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(bpfperf.errors, UnsupportedError);
import_exception!(bpfperf.errors, PrivilegeError);
import_exception!(bpfperf.errors, SystemCallError);
import_exception!(bpfperf.errors, BpfError);
import_exception!(bpfperf.errors, InvalidError);
import_exception!(bpfperf.errors, IncompleteWarning);

/// How long a wait goes on before Python's signal handlers get their turn.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

fn raise(error: Error) -> PyErr {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |own| own.source());
    let message = causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ");
    match error {
        Error::Unsupported { .. } => UnsupportedError::new_err(message),
        Error::Permission { .. } => PrivilegeError::new_err(message),
        Error::Os { source, .. } => SystemCallError::new_err((source.raw_os_error(), message)),
        Error::Bpf { .. } => BpfError::new_err(message),
        _ => InvalidError::new_err(message),
    }
}

/// Runs `work` while other Python threads run.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> bpfperf::Result<T> + Send,
) -> PyResult<T> {
    py.detach(work).map_err(raise)
}

fn warn(py: Python<'_>, warnings: impl IntoIterator<Item = impl ToString>) -> PyResult<()> {
    warnings.into_iter().try_for_each(|warning| {
        let text = CString::new(warning.to_string().replace('\0', ""))?;
        PyErr::warn(py, &py.get_type::<IncompleteWarning>(), &text, 1)
    })
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::counter::{Count, Counter, Program, Reading, Row, programs, run};
    #[pymodule_export]
    use super::cpu::CpuSet;
    #[pymodule_export]
    use super::recorder::Recorder;
    #[pymodule_export]
    use super::recording::{Frame, Recording, Sample};
}
