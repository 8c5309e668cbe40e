//! Turns a profile and the user's flags into cells. No I/O.

mod cell;
pub mod shard;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use anyhow::Result;
pub use cell::{Cell, CellId, GuestSettings};

use crate::arch::Arch;
use crate::config::{AxesRef, Config, DEFAULT_PROFILE, Flag, HasAxes, Launcher};
use crate::error::{Usage, usage};

/// What the user named. An empty list names nothing.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub profile: Option<String>,
    pub kernels: Vec<String>,
    pub arches: Vec<Arch>,
    pub topologies: Vec<String>,
    pub suites: Vec<String>,
    pub launchers: Vec<Launcher>,
    pub icount: Vec<Flag>,
    pub cells: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub cells: Vec<Cell>,
    /// Combinations that no machine can have, with the reason.
    pub left_out: Vec<(CellId, String)>,
}

/// A suite in a cell; `run` has cells without one.
type Job = (CellId, Option<String>);

const MAX_JOBS: usize = 200_000;

impl Plan {
    /// Flags narrow the profile. A named combination that the profile lacks is added, with its
    /// other axes taken from the profile's first product.
    pub fn new(config: &Config, selection: &Selection) -> Result<Self> {
        let name = selection.profile.as_deref().unwrap_or(DEFAULT_PROFILE);
        let (_, products) = config.profiles.lookup("profile", name).map_err(Usage)?;
        let can_exist = |(id, _): &&Job| Cell::new(id.clone(), config).is_ok();
        let mut profile = Vec::new();
        for (number, product) in (1..).zip(products) {
            let jobs = expand(config, product.axes())?;
            // Its suites would run nowhere, and nothing would say so.
            if let Some((id, _)) = jobs.first()
                && let Err(reason) = Cell::new(id.clone(), config)
                && !jobs.iter().any(|job| can_exist(&job))
            {
                return Err(usage!(
                    "entry {number} of the profile `{name}` has no cell; no machine can be {id}: {reason}"
                ));
            }
            profile.extend(jobs);
        }
        let named = selection.respelt(config).map_err(Usage)?;
        let first = products.first().map(HasAxes::axes).unwrap_or_default();
        let cells = named.cells.iter().map(|text| CellId::parse(text, config));
        let cells = cells.collect::<Result<Vec<_>, _>>().map_err(Usage)?;
        let icount: Vec<_> = cells.iter().map(|id| Flag(id.icount)).collect();

        let mut jobs = Vec::new();
        for wanted in combinations(&named, &cells, &icount) {
            let found: Vec<_> = profile
                .iter()
                .filter(|(id, suite)| id.matches(wanted, suite.as_deref()))
                .collect();
            if found.iter().any(can_exist) {
                jobs.extend(found.into_iter().cloned());
            } else {
                jobs.extend(expand(config, or(wanted, first))?);
            }
        }
        let plan = Self::group(config, jobs);
        plan.check_named(&named, &cells)?;
        Ok(plan)
    }

    fn group(config: &Config, jobs: Vec<Job>) -> Self {
        let mut plan = Self::default();
        let mut positions = HashMap::new();
        let mut seen = HashSet::new();
        for (id, suite) in jobs.into_iter().filter(|job| seen.insert(job.clone())) {
            let position = positions.entry(id.clone()).or_insert_with(|| {
                match Cell::new(id.clone(), config) {
                    Ok(cell) => {
                        plan.cells.push(cell);
                        Some(plan.cells.len() - 1)
                    }
                    Err(reason) => {
                        plan.left_out.push((id, reason));
                        None
                    }
                }
            });
            if let Some(position) = *position {
                plan.cells[position].suites.extend(suite);
            }
        }
        plan
    }

    /// Something asked for by name must not be left out silently.
    fn check_named(&self, named: &Selection, cells: &[CellId]) -> Result<()> {
        let is_lost = |id: &CellId| {
            let none_has =
                |same: &dyn Fn(&CellId) -> bool| !self.cells.iter().any(|cell| same(&cell.id));
            self.cells.is_empty()
                || cells.contains(id)
                || (named.kernels.contains(&id.kernel)
                    && none_has(&|other| other.kernel == id.kernel))
                || (named.arches.contains(&id.arch) && none_has(&|other| other.arch == id.arch))
                || (named.topologies.contains(&id.topology)
                    && none_has(&|other| other.topology == id.topology))
                || (named.launchers.contains(&id.launcher)
                    && none_has(&|other| other.launcher == id.launcher))
        };
        match self.left_out.iter().find(|(id, _)| is_lost(id)) {
            Some((id, reason)) => Err(usage!("no machine can be {id}: {reason}")),
            None => Ok(()),
        }
    }
}

impl Selection {
    /// Whether the flags leave a suite in a cell chosen, be it in the profile or not.
    pub fn covers(&self, config: &Config, id: &CellId, suite: &str) -> bool {
        fn allows<T: PartialEq>(values: &[T], value: &T) -> bool {
            values.is_empty() || values.contains(value)
        }
        let names = |names: &[String], own: &str| {
            names.is_empty() || names.iter().any(|name| name.eq_ignore_ascii_case(own))
        };
        let is_this = |text: &String| CellId::parse(text, config).is_ok_and(|other| other == *id);
        (names(&self.cells, &id.to_string()) || self.cells.iter().any(is_this))
            && names(&self.kernels, &id.kernel)
            && names(&self.topologies, &id.topology)
            && names(&self.suites, suite)
            && allows(&self.arches, &id.arch)
            && allows(&self.launchers, &id.launcher)
            && allows(&self.icount, &Flag(id.icount))
    }

    fn respelt(&self, config: &Config) -> Result<Self, String> {
        fn respell<T>(
            known: &crate::config::Named<T>,
            kind: &str,
            names: &[String],
        ) -> Result<Vec<String>, String> {
            names
                .iter()
                .map(|name| Ok(known.lookup(kind, name)?.0.into()))
                .collect()
        }
        Ok(Self {
            kernels: respell(&config.kernels, "kernel", &self.kernels)?,
            topologies: respell(&config.topologies, "topology", &self.topologies)?,
            suites: respell(&config.suites, "suite", &self.suites)?,
            ..self.clone()
        })
    }
}

/// Each combination of the named values, as axes with at most one value.
fn combinations<'a>(
    named: &'a Selection,
    cells: &'a [CellId],
    icount: &'a [Flag],
) -> Vec<AxesRef<'a>> {
    use std::slice::from_ref;
    fn times<'a, T>(
        all: Vec<AxesRef<'a>>,
        values: &'a [T],
        set: fn(&mut AxesRef<'a>, &'a [T]),
    ) -> Vec<AxesRef<'a>> {
        if values.is_empty() {
            return all;
        }
        let with = |mut axes, value| {
            set(&mut axes, from_ref(value));
            axes
        };
        all.into_iter()
            .flat_map(|axes| values.iter().map(move |value| with(axes, value)))
            .collect()
    }
    let exactly = |(id, icount): (&'a CellId, &'a Flag)| AxesRef {
        kernels: Some(from_ref(&id.kernel)),
        arches: Some(from_ref(&id.arch)),
        topologies: Some(from_ref(&id.topology)),
        launchers: Some(from_ref(&id.launcher)),
        icount: Some(from_ref(icount)),
        suites: None,
    };
    let mut all = if cells.is_empty() {
        vec![AxesRef::default()]
    } else {
        cells.iter().zip(icount).map(exactly).collect()
    };
    all = times(all, &named.kernels, |axes, one| axes.kernels = Some(one));
    all = times(all, &named.arches, |axes, one| axes.arches = Some(one));
    all = times(all, &named.topologies, |axes, one| {
        axes.topologies = Some(one);
    });
    all = times(all, &named.launchers, |axes, one| {
        axes.launchers = Some(one);
    });
    all = times(all, &named.icount, |axes, one| axes.icount = Some(one));
    times(all, &named.suites, |axes, one| axes.suites = Some(one))
}

fn or<'a>(axes: AxesRef<'a>, fallback: AxesRef<'a>) -> AxesRef<'a> {
    AxesRef {
        kernels: axes.kernels.or(fallback.kernels),
        arches: axes.arches.or(fallback.arches),
        topologies: axes.topologies.or(fallback.topologies),
        suites: axes.suites.or(fallback.suites),
        launchers: axes.launchers.or(fallback.launchers),
        icount: axes.icount.or(fallback.icount),
    }
}

fn expand(config: &Config, axes: AxesRef) -> Result<Vec<Job>> {
    fn names<'a>(given: Option<&[String]>, all: impl Iterator<Item = &'a str>) -> Vec<String> {
        given.map_or_else(|| all.map(String::from).collect(), <[_]>::to_vec)
    }
    let topologies = names(axes.topologies, config.topologies.names());
    let mut suites: Vec<_> = names(axes.suites, config.suites.names())
        .into_iter()
        .map(Some)
        .collect();
    if suites.is_empty() {
        suites.push(None);
    }
    let mut variants = Vec::new();
    for &launcher in axes.launchers.unwrap_or(&[Launcher::Qemu]) {
        variants.extend(
            axes.icount
                .unwrap_or(&[Flag(false)])
                .iter()
                .map(|icount| (launcher, icount.0)),
        );
    }
    let mut jobs = Vec::new();
    for kernel in names(axes.kernels, config.kernels.names()) {
        for &arch in axes.arches.unwrap_or(&Arch::ALL) {
            for topology in &topologies {
                for &(launcher, icount) in &variants {
                    let id = CellId {
                        kernel: kernel.clone(),
                        arch,
                        topology: topology.clone(),
                        launcher,
                        icount,
                    };
                    jobs.extend(suites.iter().map(|suite| (id.clone(), suite.clone())));
                }
                if jobs.len() > MAX_JOBS {
                    return Err(usage!(
                        "a product has more than the limit of {MAX_JOBS} cells × suites"
                    ));
                }
            }
        }
    }
    Ok(jobs)
}
