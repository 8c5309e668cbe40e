//! Resolves a project and a request to a [`RunSpec`].

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kmatrix_model::arch::Arch;
use kmatrix_model::config::{Axes, DEFAULT_KERNEL, DEFAULT_TOPOLOGY, Map, Project, lookup};
use kmatrix_model::error::Usage;
use kmatrix_model::lock::Lock;
use kmatrix_model::plan::{GuestOptions, Plan, Selection};
use kmatrix_model::results::status;
use kmatrix_model::secret::{Secret, Url};
use kmatrix_model::spec::{Baseline, PreviousRun, Rerun, RunSpec, TestOptions};
use kmatrix_model::text::{one_line, shell_line};
use kmatrix_model::topology::Topology;
use kmatrix_model::usage;

use super::record::{file_at, read_results};
use super::shards::Split;
use super::{kernels, packages};
use crate::debian::read_lock;
use crate::event::{Error, untestable};
use crate::host::{self, Host, git, private};
use crate::vm::BASE_MEBIBYTES;

pub const CUSTOM_TOPOLOGY: &str = "custom";

/// What to run, as a command line says it. The default is the project's default profile.
#[derive(Clone, Default)]
pub struct Request {
    /// Narrows the profile, or adds to it.
    pub selection: Selection,
    /// More kernels to select: names, images, build trees, packages or URLs.
    pub kernels: Vec<Url>,
    /// A topology to select, under the name `custom`.
    pub cpus: Option<Topology>,
    /// These outrank matrix.yaml.
    pub guests: GuestOptions,
    /// Which tests run, and how often.
    pub tests: TestOptions,
    /// Whether a package that the lock lacks is an error.
    pub is_locked: bool,
    /// Results to hold metrics to.
    pub baseline: Option<PathBuf>,
    /// Results whose cells run again, with the same kernels and packages.
    pub from: Option<PathBuf>,
    /// Only what failed in those results, or else in the output folder's.
    pub only_failed: bool,
    /// Whether a suite keeps its last clean results where nothing that shaped them has changed.
    pub only_changed: bool,
    /// The part of the plan to run.
    pub split: Split,
    /// By default kmatrix-results, beside matrix.yaml.
    pub out: Option<PathBuf>,
    /// Guests at a time. By default as many as the cores and the free memory allow.
    pub jobs: Option<usize>,
    /// How rerun commands start, such as `kmatrix matrix`.
    pub rerun_command: String,
}

/// A folder beside matrix.yaml, by a short path where there is one.
pub fn beside(host: Host, project: &Project, name: &str) -> PathBuf {
    let folder = project.folder.join(name);
    folder
        .strip_prefix(&host.environment.folder)
        .unwrap_or(&folder)
        .into()
}

/// All but the cells. The selection also has the kernels and the topology that the request defines.
pub fn without_cells(
    host: Host,
    project: &Project,
    request: &Request,
) -> Result<(RunSpec, Selection)> {
    let (mut guests, mut variables) = (request.guests.clone(), Vec::new());
    // A name alone takes the host's value, or else the one that an earlier run here was given.
    for variable in &mut guests.variables {
        let (name, own) = (
            &variable.name,
            host.environment
                .variables
                .get(std::ffi::OsStr::new(&variable.name)),
        );
        if variable.value.is_none() && own.is_none() {
            variable.value = private::last_value(host.environment, &project.folder, name);
            let what = if variable.value.is_some() {
                "has the value that an earlier run was given"
            } else {
                "is left out"
            };
            host.remark(format_args!("{name} is not set here, so it {what}"));
        }
        let value = variable
            .value
            .clone()
            .or(own.map(|own| Secret::new(own.to_string_lossy())));
        variables.extend(value.map(|value| (name.clone(), value)));
    }
    let entries = project.config.guests.iter().map(|entry| &entry.own);
    let sizes = entries
        .chain([&guests.settings])
        .filter_map(|own| Some(own.memory?.mebibytes));
    let largest = sizes.max().unwrap_or(BASE_MEBIBYTES);
    let jobs = request.jobs.unwrap_or_else(|| host::default_jobs(largest));
    let mut spec = RunSpec {
        project: project.clone(),
        git_commit: None,
        lock: project
            .lock
            .as_deref()
            .map_or(Ok(Lock::default()), read_lock)?,
        project_packages: packages::of_project(&project.config)?,
        is_locked: request.is_locked,
        cells: Vec::new(),
        jobs,
        may_overlap: request.jobs.is_none() && host::room_for(largest) >= 2 * jobs,
        guests,
        variables,
        tests: request.tests.clone(),
        baseline: Baseline::default(),
        shard: None,
        outstanding: Vec::new(),
        out: (request.out.clone()).unwrap_or_else(|| beside(host, project, "kmatrix-results")),
        build_folder: None,
        may_reuse: request.only_changed,
        rerun: Rerun::Fixed(String::new()),
    };
    let (mut selection, mut definitions) = (request.selection.clone(), Vec::new());
    // A rerun needs them all, since the name that one gets depends on those before it.
    let flags = request
        .kernels
        .iter()
        .flat_map(|own| ["--kernel".into(), own.to_string()]);
    for text in request.kernels.iter().flat_map(kernels::split) {
        let (name, config) = kernels::define(host, &spec, &text, &selection.arches)?;
        if let Some(config) = config {
            spec.project.config = config;
            definitions.push((name.clone(), flags.clone().collect()));
        }
        selection.kernels.push(name);
    }
    if let Some(cpus) = &request.cpus {
        spec.project.config = (spec
            .project
            .config
            .with_topology(CUSTOM_TOPOLOGY, cpus.clone()))
        .map_err(Usage)?;
        selection.topologies.push(CUSTOM_TOPOLOGY.into());
        definitions.push((CUSTOM_TOPOLOGY.into(), cpus.words()));
    }
    if !selection.cells.is_empty() {
        // Those flags then only define what the cell's id names.
        (selection.kernels, selection.topologies) = Default::default();
    }
    let mut shared = spec.guests.words();
    shared.extend(
        spec.tests
            .repeat
            .iter()
            .flat_map(|count| ["--repeat".into(), count.to_string()]),
    );
    shared.extend(spec.tests.each_cpu.then(|| "--each-cpu".into()));
    for (flag, path) in [("--baseline", &request.baseline), ("--from", &request.from)] {
        shared.extend(
            path.iter()
                .flat_map(|path| [flag.into(), path.display().to_string()]),
        );
    }
    spec.rerun = Rerun::Narrowed {
        program: request.rerun_command.clone(),
        definitions,
        shared,
    };
    Ok((spec, selection))
}

pub fn plan(host: Host, project: &Project, request: &Request) -> Result<(RunSpec, Plan)> {
    let (spec, selection) = without_cells(host, project, request)?;
    let plan = Plan::new(&spec.project.config, &selection)?;
    Ok((
        RunSpec {
            cells: plan.cells.clone(),
            ..spec
        },
        plan,
    ))
}

/// For a command: the default kernel and topology, on the host's architecture unless what the
/// request names exists only for another.
pub fn machines(host: Host, project: &Project, request: &Request) -> Result<RunSpec> {
    let mut request = request.clone();
    if request.kernels.is_empty() && request.selection.cells.is_empty() {
        request.kernels.push(Url::new(DEFAULT_KERNEL));
    }
    let (spec, selection) = without_cells(host, project, &request)?;
    let mut plans = Arch::host()
        .into_iter()
        .chain(Arch::ALL.iter().copied())
        .map(|arch| {
            let profile = Axes {
                arches: Some(vec![arch]),
                topologies: Some(vec![DEFAULT_TOPOLOGY.into()]),
                ..Axes::default()
            };
            Plan::new(
                &spec.project.config.for_command(profile, Map::new()),
                &selection,
            )
        });
    let first = plans.next().context("there is no architecture")?;
    let Plan { cells, left_out } =
        first.or_else(|error| plans.find_map(Result::ok).ok_or(error))?;
    for (id, reason) in left_out {
        host.remark(format_args!("leaving out {id}: {reason}"));
    }
    Ok(RunSpec { cells, ..spec })
}

pub fn suites(host: Host, project: &Project, request: &Request) -> Result<RunSpec> {
    for suite in &request.selection.suites {
        lookup(&project.config.suites, "suite", suite)
            .map_err(|problem| untestable(Usage(problem).into()))?;
    }
    let out = (request.out.clone()).unwrap_or_else(|| beside(host, project, "kmatrix-results"));
    let previous = match &request.from {
        Some(path) => Some(read_beside(path, &out, &path.display().to_string())?),
        None => (request
            .only_failed
            .then(|| read_results(&out.join(kmatrix_model::results::FILE)))
            .transpose())
        .context("--failed needs an earlier run")?,
    };
    let previous = previous
        .map(|results| PreviousRun::new(results, request.only_failed, request.from.is_some()));
    if previous
        .as_ref()
        .is_some_and(|run| run.only_failed && run.results.exit_status(false) == status::AS_EXPECTED)
    {
        return Ok(without_cells(host, project, request)?.0);
    }
    let request = &previous.as_ref().map_or(Ok(request.clone()), |previous| {
        again(host, project, request, previous)
    })?;
    let (mut spec, selection) = without_cells(host, project, request)?;
    let (config, filter) = (&spec.project.config, &request.tests.filter);
    spec.git_commit = git::commit(&project.folder);
    spec.cells = match &previous {
        Some(previous) => previous.cells(config, &selection, filter)?,
        None => Plan::new(config, &selection)?.cells,
    };
    if let Some(path) = &request.baseline {
        spec.baseline = Baseline::new(
            &read_beside(path, &out, "its baseline")?,
            config,
            &spec.cells,
            &selection,
            filter,
        );
        spec.baseline.path = Some(std::path::absolute(path)?);
        // A previous run's cells are not meant to have all that the baseline has.
        spec.baseline.gone.retain(|_| previous.is_none());
        if spec.baseline.chosen == 0 && !request.only_failed {
            return Err(usage!(
                "there is nothing to compare: among the chosen tests, {} has no metric that an entry under `tolerances` in matrix.yaml matches",
                path.display()
            ));
        }
    }
    let named = filter
        .suite()
        .filter(|name| config.suites.contains_key(*name));
    spec.cells.retain_mut(|cell| {
        cell.suites
            .retain(|suite| named.is_none_or(|named| suite == named));
        !cell.suites.is_empty()
    });
    if spec.cells.is_empty() {
        return Err(Error::Untestable(
            "no test was selected: no chosen cell has a suite to run".into(),
        )
        .into());
    }
    let Some(previous) = previous else {
        return request.split.own_part(host, spec);
    };
    if previous.is_replayed {
        adopt_pins(host, &mut spec, &previous)?;
    }
    // One shard's failures are this machine's to run again, all of them.
    let spec = match (&previous.results.shard, request.split.shard) {
        (Some(old), Some(own)) if (old.index, old.count) != (own.index, own.count) => {
            return Err(usage!(
                "those results are of shard {}/{}, which cannot be split again",
                old.index,
                old.count
            ));
        }
        (Some(_), _) => spec,
        (None, _) => request.split.own_part(host, spec)?,
    };
    Ok(RunSpec {
        outstanding: previous.left_out(&spec.cells, filter),
        ..spec
    })
}

/// Reads results that the run would not move from under its own rerun commands.
fn read_beside(path: &Path, out: &Path, name: &str) -> Result<kmatrix_model::results::Results> {
    let [one, other] = [path, out].map(|path| file_at(path).canonicalize().ok());
    if one.is_some() && one == other {
        return Err(usage!(
            "this run would replace {name}; choose a different --out"
        ));
    }
    read_results(path)
}

/// The request with what shaped the previous run, without which a failure could seem mended.
fn again(
    host: Host,
    project: &Project,
    request: &Request,
    previous: &PreviousRun,
) -> Result<Request> {
    let (mut request, old) = (request.clone(), &previous.results);
    let recorded = private::options_of(host.environment, &project.folder, old);
    let (guests, withheld) = previous.guests(recorded, &request.guests);
    let withheld = one_line(&shell_line(withheld));
    if !withheld.is_empty() && !previous.is_replayed {
        return Err(usage!(
            "that run had flags that this machine has no record of; give them again: {withheld}"
        ));
    } else if !withheld.is_empty() {
        host.remark(format_args!("that run also had flags that reach into the host; add them if you trust them: {withheld}"));
    }
    (request.guests, request.tests.repeat) = (guests, request.tests.repeat.or(old.repeat));
    request.tests.each_cpu |= old.each_cpu;
    if let Some(path) = old.baseline.as_ref().filter(|_| request.baseline.is_none()) {
        if previous.is_replayed {
            host.remark("that run was held to a baseline, and without --baseline this one is not");
        } else {
            request.baseline = Some(path.into());
        }
    }
    Ok(request)
}

/// Takes that run's files, and leaves the project's lock as it is.
fn adopt_pins(host: Host, spec: &mut RunSpec, previous: &PreviousRun) -> Result<()> {
    spec.project.lock = None;
    for pin in previous.pins()? {
        let request = pin.request();
        let own = spec.lock.get(&request).or(Lock::built_in().get(&request));
        if own.is_some_and(|own| own.files != pin.files) {
            host.remark(one_line(&format!(
                "using that run's files for {request}, not those in the lock"
            )));
        }
        spec.lock.insert(pin);
    }
    Ok(())
}
