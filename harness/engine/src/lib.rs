//! kmatrix as a library: boots real kernels under QEMU, and runs tests in them.
//!
//! A [`Request`] and a project [resolve](Engine::resolve) to a [`RunSpec`], which
//! [runs](Engine::run) to [`Results`]. The engine never prints, exits, reads the environment or
//! handles a signal. It reports through [`Event`]s, and stops when its [`Cancel`] says so.
//!
//! ```no_run
#![doc = include_str!("../examples/run_matrix.rs")]
//! ```

// Each module uses only the ones above it.
mod event;

mod store;

mod host;

mod debian;

mod toolchain;

mod source;

mod image;

mod framework;

mod vm;

mod run;

mod bisect;

mod hunt;

mod doctor;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub use bisect::{Conclusion, Goal, Search};
pub use doctor::Finding;
pub use event::{Cancel, Error, Event};
pub use host::Environment;
use host::Host;
pub use host::tools::install_commands;
pub use hunt::{Catch, Chase, Evidence, REPORT_FILE};
pub use image::program::interpreter_line;
pub use kmatrix_model as model;
use model::config::Project;
use model::plan::Plan;
use model::results::Results;
use model::secret::Url;
use model::spec::RunSpec;
pub use run::command::{Command, Ending, Output};
pub use run::record::{HTML_FILE, JUNIT_FILE, LCOV_FILE, folder_at, open_results, read_results};
pub use run::resolve::Request;
pub use run::shards::Split;
pub use store::cache::{Cache, Kind};
pub use store::files::{replace_file, replace_with};
pub use store::output::OutputFolder;
pub use vm::Input;
pub use vm::pool::{KEEPER_VARIABLE, POOL_VARIABLE, Ticket};

type Result<T> = std::result::Result<T, Error>;

/// The JSON Schema of matrix.yaml.
pub fn schema() -> serde_json::Value {
    model::config::schema(&framework::syntaxes())
}

/// Keeps guests during `work`, for the commands that have a [`Ticket`] with the folder that it gets.
/// By default there are as many as the cores and the free memory allow. Also gives what their kernels
/// reported while no command ran.
pub fn pool<T>(size: Option<usize>, work: impl FnOnce(&Path) -> T) -> Result<(T, Vec<String>)> {
    Ok(vm::pool::run(
        size.unwrap_or_else(|| host::default_jobs(vm::BASE_MEBIBYTES)),
        work,
    )?)
}

/// One host, and its cache.
pub struct Engine {
    environment: Environment,
    cache: Cache,
    clients: host::http::Clients,
}

impl Engine {
    /// Opens the cache.
    pub fn new(environment: Environment) -> Result<Self> {
        Ok(Self {
            cache: environment.cache()?,
            clients: host::http::Clients::default(),
            environment,
        })
    }

    /// The cache, to show or prune.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    fn call<T>(
        &self,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
        work: impl FnOnce(Host) -> anyhow::Result<T>,
    ) -> Result<T> {
        let on_event = Mutex::new(on_event);
        let subscriber = &|event: Event| store::files::lock(&on_event)(event);
        let Self {
            environment,
            cache,
            clients,
        } = self;
        let done = work(Host {
            environment,
            cache,
            clients,
            cancel,
            subscriber,
        });
        cache.enforce_limit();
        // A signal to the whole process group also breaks what the engine had started.
        cancel.check().and(done).map_err(Error::from)
    }

    /// Reads `file`, or else the nearest matrix.yaml in the current folder or above.
    pub fn project(&self, file: Option<&Path>) -> Result<Project> {
        let project = self.project_or_built_in(file)?;
        let absent = || {
            Error::Untestable(
                "there is no matrix.yaml here or above; `kmatrix init` writes one".into(),
            )
        };
        project.lock.is_some().then_some(project).ok_or_else(absent)
    }

    /// The same, but where there is no file it has the built-in kernels and no suites.
    pub fn project_or_built_in(&self, file: Option<&Path>) -> Result<Project> {
        Ok(run::project::open(&self.environment.folder, file)?)
    }

    /// The cells of a request, and those that no machine can be.
    pub fn plan(
        &self,
        project: &Project,
        request: &Request,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<Plan> {
        self.call(cancel, on_event, |host| {
            Ok(run::resolve::plan(host, project, request)?.1)
        })
    }

    /// Decides all that a run is to do. If it is to rerun failures and there are none, it has
    /// neither cells nor a shard.
    pub fn resolve(
        &self,
        project: &Project,
        request: &Request,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<RunSpec> {
        self.call(cancel, on_event, |host| {
            run::resolve::suites(host, project, request)
        })
    }

    /// Runs the suites, and keeps results.json and the logs in the output folder.
    pub fn run(
        &self,
        spec: &RunSpec,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<Results> {
        self.call(cancel, on_event, |host| run::run(host, spec))
    }

    /// Like [`Self::resolve`], for [`Self::execute`]: one cell unless the request names more.
    pub fn resolve_machines(
        &self,
        project: &Project,
        request: &Request,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<RunSpec> {
        self.call(cancel, on_event, |host| {
            run::resolve::machines(host, project, request)
        })
    }

    /// Runs one command in each cell. `output` gets the cell's index with each piece.
    pub fn execute(
        &self,
        spec: &RunSpec,
        command: &Command,
        output: &Output,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<Vec<Result<Ending>>> {
        self.call(cancel, on_event, |host| {
            run::command::execute(host, spec, command, output)
        })
    }

    /// The work of a process that a [`pool`] has started from a [`Ticket`]. `cell` is the value of
    /// [`KEEPER_VARIABLE`], and `line` its standard input.
    pub fn keep(
        &self,
        spec: &RunSpec,
        command: &Command,
        cell: &str,
        line: &UnixStream,
    ) -> Result<()> {
        self.call(
            &Cancel::default(),
            |_| (),
            |host| run::command::keep(host, spec, command, cell, line),
        )
    }

    /// Finds the commit or kernel that changed a verdict.
    pub fn bisect(
        &self,
        project: &Project,
        request: &Request,
        search: &Search,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<Conclusion> {
        self.call(cancel, on_event, |host| {
            bisect::run(host, project, request, search)
        })
    }

    /// Finds the machines on which a command or a suite fails, and shrinks them. `report` makes the
    /// text of [`REPORT_FILE`].
    pub fn hunt(
        &self,
        project: &Project,
        request: &Request,
        chase: &Chase,
        report: &dyn Fn(&Catch) -> String,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<Catch> {
        self.call(cancel, on_event, |host| {
            hunt::run(host, project, request, chase, report)
        })
    }

    /// Brings the project's lock up to date, or with `is_locked` only checks it. With `update`,
    /// every pin moves to what the archive has today.
    pub fn lock(
        &self,
        project: &Project,
        update: bool,
        is_locked: bool,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<()> {
        self.call(cancel, on_event, |host| {
            run::lock::lock(host, project, update, is_locked)
        })
    }

    /// Downloads all that the request's cells need.
    pub fn fetch(
        &self,
        project: &Project,
        request: &Request,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<()> {
        self.call(cancel, on_event, |host| {
            run::lock::fetch(host, project, request)
        })
    }

    /// What this host has and lacks. With a project, also tries KVM anew on its default kernel.
    pub fn examine(
        &self,
        try_kvm: Option<&Project>,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<Vec<Finding>> {
        self.call(cancel, on_event, |host| doctor::examine(host, try_kvm))
    }

    /// Builds the guests' agents into a folder, from which kmatrix can then run without Rust.
    pub fn export_agents(
        &self,
        folder: &Path,
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<()> {
        self.call(cancel, on_event, |host| doctor::export_agents(host, folder))
    }

    /// A C compiler that makes static programs for `arch`, and finds these Debian packages' libraries.
    pub fn compiler(
        &self,
        project: &Project,
        request: &Request,
        arch: model::arch::Arch,
        libraries: &[String],
        cancel: &Cancel,
        on_event: impl FnMut(Event) + Send,
    ) -> Result<PathBuf> {
        self.call(cancel, on_event, |host| {
            doctor::compiler(host, project, request, arch, libraries)
        })
    }

    /// Saves mirrors in the user's configuration, and returns the file.
    pub fn save_mirrors(&self, mirrors: &[Url]) -> Result<PathBuf> {
        Ok(debian::mirror::save(&self.environment, mirrors)?)
    }
}
