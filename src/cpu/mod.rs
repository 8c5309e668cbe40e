//! CPU ids, masks and per-CPU values.
//!
//! A CPU's id, its rank in the possible mask and a number of CPUs are equal on most machines and
//! different on some, so each has its own type.
//!
//! ```
//! use bpfperf::cpu::{CpuId, CpuSet};
//!
//! let possible: CpuSet = "0-1,4-31".parse()?;
//! assert_eq!(possible.count().get(), 30);
//! assert_eq!(possible.rank(CpuId::new(5)).unwrap().get(), 3);
//! # Ok::<(), bpfperf::Error>(())
//! ```

pub(crate) mod hotplug;
pub(crate) mod notices;
mod per_cpu;
mod set;
pub(crate) mod watcher;

use derive_more::Display;
pub use hotplug::Gap;
pub use per_cpu::PerCpu;
use serde::Serialize;
pub use set::CpuSet;

/// The kernel's number for a CPU, as in `/sys/devices/system/cpu/cpuN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, Serialize)]
pub struct CpuId(u32);

impl CpuId {
    /// The CPU with this number.
    pub const fn new(id: u32) -> Self {
        Self(id)
    }

    /// The number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// A CPU's position in a mask. The kernel packs per-CPU values by rank in the possible mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuRank(usize);

impl CpuRank {
    /// The position, from 0.
    pub const fn get(self) -> usize {
        self.0
    }
}

/// A number of CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuCount(usize);

impl CpuCount {
    /// The number.
    pub const fn get(self) -> usize {
        self.0
    }
}
