//! CPU masks.

use bpfperf::cpu::{self, CpuId};
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyList};

use crate::raise;

/// A set of CPUs, from a list such as "0,2-3" or from ids. It can have holes.
#[pyclass(module = "bpfperf", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct CpuSet(pub cpu::CpuSet);

#[pymethods]
impl CpuSet {
    #[new]
    pub fn new(cpus: &Bound<'_, PyAny>) -> PyResult<Self> {
        let list = cpus.extract::<String>().or_else(|_| {
            let ids = cpus
                .try_iter()?
                .map(|id| Ok(id?.extract::<u32>()?.to_string()));
            ids.collect::<PyResult<Vec<_>>>().map(|ids| ids.join(","))
        })?;
        list.parse().map(Self).map_err(raise)
    }

    /// The CPUs that the kernel could ever run on.
    #[staticmethod]
    fn possible() -> PyResult<Self> {
        cpu::CpuSet::possible().map(Self).map_err(raise)
    }

    /// The CPUs that the machine has now.
    #[staticmethod]
    fn present() -> PyResult<Self> {
        cpu::CpuSet::present().map(Self).map_err(raise)
    }

    /// The CPUs that run now.
    #[staticmethod]
    fn online() -> PyResult<Self> {
        cpu::CpuSet::online().map(Self).map_err(raise)
    }

    /// A CPU's position in the set. Per-CPU BPF maps go by the position among the possible CPUs.
    fn rank(&self, cpu: u32) -> Option<usize> {
        self.0.rank(CpuId::new(cpu)).map(cpu::CpuRank::get)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyList::new(py, self.0.iter().map(CpuId::get))?.try_iter()
    }

    fn __len__(&self) -> usize {
        self.0.count().get()
    }

    fn __contains__(&self, cpu: &Bound<'_, PyAny>) -> bool {
        cpu.extract()
            .is_ok_and(|id| self.0.contains(CpuId::new(id)))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("CpuSet('{}')", self.0)
    }
}
