//! One machine of the matrix, and the settings of its guests.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::arch::{Arch, CpuThreads};
use crate::config::{Axes, Config, GuestSettings, KernelSource, Launcher, Scoped, lookup};
use crate::error::unknown;
use crate::protocol::{ARTIFACTS_FOLDER, METRICS_FILE};
use crate::topology::{CpuList, Topology};

/// A cell's place on the axes. It prints as the cell's id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CellId {
    pub kernel: String,
    pub arch: Arch,
    pub topology: String,
    pub launcher: Launcher,
    pub icount: bool,
    pub parallel: bool,
}

impl fmt::Display for CellId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{}/{}/{}", self.kernel, self.arch, self.column()))
    }
}

impl CellId {
    /// The topology, with a suffix for anything unusual.
    pub fn column(&self) -> String {
        let launcher = if self.launcher == Launcher::Qemu {
            String::new()
        } else {
            format!("/{}", self.launcher)
        };
        let icount = if self.icount { "/icount" } else { "" };
        let parallel = if self.parallel { "/parallel" } else { "" };
        format!("{}{launcher}{icount}{parallel}", self.topology)
    }

    pub fn parse(text: &str, config: &Config) -> Result<Self, String> {
        let [kernel, arch, topology, suffixes @ ..] = &text.split('/').collect::<Vec<_>>()[..]
        else {
            return Err(format!(
                "`{text}` is not a cell; write KERNEL/ARCH/TOPOLOGY, such as 6.12/aarch64/hole"
            ));
        };
        let mut id = Self {
            kernel: lookup(&config.kernels, "kernel", kernel)?.0.clone(),
            arch: arch.parse()?,
            topology: lookup(&config.topologies, "topology", topology)?.0.clone(),
            launcher: Launcher::Qemu,
            icount: false,
            parallel: false,
        };
        for &suffix in suffixes {
            match suffix.parse() {
                Ok(launcher) => id.launcher = launcher,
                Err(_) if suffix.eq_ignore_ascii_case("icount") => id.icount = true,
                Err(_) if suffix.eq_ignore_ascii_case("parallel") => id.parallel = true,
                Err(_) => {
                    return Err(unknown(
                        "suffix",
                        suffix,
                        ["virtme-ng", "icount", "parallel"],
                    ));
                }
            }
        }
        Ok(id)
    }

    /// Axes that have this cell alone.
    pub fn axes(self) -> Axes {
        Axes {
            kernels: Some(vec![self.kernel]),
            arches: Some(vec![self.arch]),
            topologies: Some(vec![self.topology]),
            launchers: Some(vec![self.launcher]),
            icount: Some(vec![self.icount]),
            parallel: Some(vec![self.parallel]),
            suites: None,
        }
    }

    /// With no suite, only axes that name no suites match.
    pub fn matches(&self, axes: &Axes, suite: Option<&str>) -> bool {
        fn allows<T: PartialEq>(values: Option<&Vec<T>>, value: &T) -> bool {
            values.is_none_or(|values| values.contains(value))
        }
        allows(axes.kernels.as_ref(), &self.kernel)
            && allows(axes.arches.as_ref(), &self.arch)
            && allows(axes.topologies.as_ref(), &self.topology)
            && allows(axes.launchers.as_ref(), &self.launcher)
            && allows(axes.icount.as_ref(), &self.icount)
            && allows(axes.parallel.as_ref(), &self.parallel)
            && allows(axes.suites.as_ref(), &suite.unwrap_or_default().into())
    }

    /// The entries that hold for a suite in this cell.
    pub fn entries<'a, T>(
        &self,
        all: &'a [Scoped<T>],
        suite: Option<&str>,
    ) -> impl DoubleEndedIterator<Item = &'a T> {
        all.iter()
            .filter(move |entry| self.matches(&entry.axes, suite))
            .map(|entry| &entry.own)
    }

    /// The id as the name of one folder.
    pub fn file_name(&self) -> String {
        self.to_string().replace('/', "=")
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Cell {
    pub id: CellId,
    pub source: KernelSource,
    pub cpus: Topology,
    /// What this kernel needs for this topology.
    pub kernel_args: Vec<String>,
    pub suites: Vec<String>,
    /// If it is run again: the suites, each with a test or with none for all of it.
    pub failed: BTreeSet<(String, Option<String>)>,
}

impl Cell {
    /// Fails with the reason if no machine can be this cell.
    pub fn new(id: CellId, config: &Config) -> Result<Self, String> {
        let (_, kernel) = lookup(&config.kernels, "kernel", &id.kernel)?;
        let (_, cpus) = lookup(&config.topologies, "topology", &id.topology)?;
        if !kernel.exists_for(id.arch) {
            return Err(format!(
                "kernel {} does not exist for {}",
                id.kernel, id.arch
            ));
        } else if let Some(obstacle) = (id.arch.obstacle)(cpus, kernel.cpu0_hotplug) {
            return Err(obstacle.into());
        } else if let Some(most) = kernel
            .max_cpus(id.arch)
            .filter(|&most| cpus.possible.highest() >= most)
        {
            return Err(format!(
                "kernel {} has up to {most} CPUs on {}",
                id.kernel, id.arch
            ));
        } else if id.launcher == Launcher::VirtmeNg && !Arch::DEFAULT.contains(&id.arch) {
            return Err("kmatrix runs virtme-ng only for x86_64 and aarch64".into());
        } else if id.icount && id.parallel {
            return Err("under icount QEMU runs all CPUs in one thread".into());
        } else if id.parallel && id.arch.cpu_threads == CpuThreads::Shared {
            return Err(format!(
                "QEMU can crash an emulated {} with parallel CPUs, so use aarch64; under KVM they are always parallel",
                id.arch
            ));
        } else if id.icount && !id.arch.has_icount {
            return Err(format!("QEMU has no instruction counter for {}", id.arch));
        } else if id.icount && id.launcher == Launcher::VirtmeNg {
            return Err(
                "under icount the clock races past the timeouts of virtme-ng's init".into(),
            );
        }
        let source = kernel.source(id.arch, id.launcher).ok_or_else(|| {
            format!(
                "virtme-ng needs a kernel with 9p, and {} has no `virtme_ng_packages`",
                id.kernel
            )
        })?;
        let mut kernel_args = kernel.args.clone();
        for (_, args) in kernel
            .arch_args
            .iter()
            .filter(|(name, _)| name.parse() == Ok(id.arch))
        {
            kernel_args.extend_from_slice(args);
        }
        if cpus.possible.has_hole() {
            kernel_args.extend_from_slice(&kernel.sparse_args);
        }
        Ok(Self {
            id,
            source,
            cpus: cpus.clone(),
            kernel_args,
            suites: Vec::new(),
            failed: BTreeSet::new(),
        })
    }

    pub fn real_cpus(&self) -> CpuList {
        (self.id.arch.real_cpus)(&self.cpus)
    }

    /// Whether it is not narrowed to some failed tests of `suite`.
    pub fn has_whole(&self, suite: &str) -> bool {
        self.failed.is_empty() || self.failed.contains(&(suite.into(), None))
    }

    /// A rough guess at its time, in no unit.
    pub fn weight(&self) -> usize {
        let boot = if self.id.launcher == Launcher::VirtmeNg {
            600
        } else {
            0
        };
        let cpus = self.cpus.possible.len() / self.id.arch.cpus_per_weight;
        boot + self.suites.len() * (40 + cpus + 10 * self.cpus.online.len())
    }

    /// What matrix.yaml says about a suite's guests here, apart from the suite's own variables.
    pub fn settings(&self, config: &Config, suite: Option<&str>) -> GuestSettings {
        let moving = self.cpus.hotplug.clone().unwrap_or_default();
        let hotplug = self.real_cpus().without(&self.cpus.online).without(&moving);
        let env = [
            ("KMATRIX_CELL", self.id.to_string()),
            ("KMATRIX_POSSIBLE", self.cpus.possible.to_string()),
            ("KMATRIX_ONLINE", self.cpus.online.to_string()),
            ("KMATRIX_PRESENT", self.cpus.present().to_string()),
            ("KMATRIX_ALLOWED", self.cpus.allowed().to_string()),
            ("KMATRIX_HOTPLUG", hotplug.to_string()),
            ("KMATRIX_METRICS", METRICS_FILE.into()),
            ("KMATRIX_ARTIFACTS", ARTIFACTS_FOLDER.into()),
        ];
        let mut settings = GuestSettings::default();
        settings
            .env
            .extend(env.map(|(name, value)| (name.into(), value)));
        self.id
            .entries(&config.guests, suite)
            .for_each(|entry| settings.add(entry));
        settings
    }
}
