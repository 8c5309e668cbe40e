//! The events that this machine offers.

use std::path::Path;

use perf_event_open_sys::bindings as abi;

use super::terms::Pmu;
use super::{Event, PerfEvent, Scope, names, pmu, tracefs};
use crate::error::{Error, Result};

/// A kind of event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Such as `cycles`.
    Hardware,
    /// Such as `page-faults`.
    Software,
    /// Such as `L1-dcache-load-misses`.
    Cache,
    /// The aliases in sysfs, such as `msr/tsc/`.
    Pmu,
    /// Such as `sched:sched_switch`.
    Tracepoint,
}

impl Kind {
    /// The names of the events of this kind. A generic one is left out if the kernel says that it
    /// lacks it.
    pub fn available(self) -> Result<Vec<String>> {
        let kind = match self {
            Self::Hardware => abi::PERF_TYPE_HARDWARE,
            Self::Software => abi::PERF_TYPE_SOFTWARE,
            Self::Cache => abi::PERF_TYPE_HW_CACHE,
            Self::Tracepoint => return tracefs::matching("*", "*"),
            Self::Pmu => {
                let aliases = |pmu: Pmu| {
                    let aliases = pmu.aliases().into_iter();
                    aliases.map(move |alias| format!("{}/{alias}/", pmu.name))
                };
                return Ok(Pmu::all(Path::new(pmu::ROOT)).flat_map(aliases).collect());
            }
        };
        let mut found = Vec::new();
        for name in names::of_kind(kind) {
            let attr = format!("{name}:u").parse::<Event>()?.attr();
            match PerfEvent::open(&name, &attr, Scope::Task(0)) {
                Err(Error::Unsupported { .. }) => {}
                opened => found.push(opened.map(|_| name)?),
            }
        }
        Ok(found)
    }
}
