//! The kinds of suite. Each [`Framework`] has a key in matrix.yaml, and builds, lists, starts and
//! reads its own tests.

mod cargo;
mod command;
mod coverage;
mod go;
mod go_test;
mod kselftest;
mod libtest;
mod pytest;
mod wheel;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
pub use coverage::PROFILE_PREFIX;
use kmatrix_model::arch::Arch;
use kmatrix_model::config::{FrameworkSyntax, Suite};
use kmatrix_model::error::is_usage;
use kmatrix_model::lock::PackageRequest;
use kmatrix_model::results::{Coverage, Stage};
use kmatrix_model::spec::RunSpec;
use kmatrix_model::verdict::Parser;
use kmatrix_model::yaml::Section;

use crate::debian::Archive;
use crate::host::Host;

pub const FRAMEWORKS: &[Registration] = &[
    register::<cargo::Cargo>(),
    register::<command::Command>(),
    register::<go::Go>(),
    register::<kselftest::Kselftest>(),
    register::<pytest::Pytest>(),
];

/// The value of a framework's key in one suite.
trait Framework: serde::Serialize + serde::de::DeserializeOwned + schemars::JsonSchema {
    const KEY: &str;

    /// The inner error says why it does not fit the rest of its suite.
    fn parse(options: &Section, suite: &Suite) -> Result<Result<Self, String>>;

    fn needs(&self, arch: Arch) -> Needs;

    /// Builds all of this framework's suites for one architecture, so that they can share work.
    fn build(suites: &[(Self, &Suite)], builder: &Builder) -> Vec<Result<Vec<Program>, Failure>>;
}

/// What a suite takes beside its `files` and `packages`.
#[derive(Default)]
pub struct Needs {
    /// Static libraries to link, and packages for the guest.
    pub libraries: Option<PackageRequest>,
    pub packages: &'static [&'static str],
    pub is_compiled: bool,
    /// Paths from the project's folder, and git pathspecs for the sources that it has.
    pub files: Vec<String>,
    pub sources: &'static [&'static str],
}

pub struct Builder<'a> {
    pub host: Host<'a>,
    pub archive: &'a Archive<'a>,
    pub spec: &'a RunSpec,
    pub arch: Arch,
}

/// A test program. It is copied to the guest at its own path.
pub struct Program {
    pub argv: Vec<String>,
    pub folder: PathBuf,
    /// What the settings of the guests and the suite may replace.
    pub env: BTreeMap<String, String>,
    /// More files for the guest.
    pub files: Vec<PathBuf>,
    /// Folders of sources for the guest, which it gets without what tools have made in them.
    pub sources: Vec<PathBuf>,
    /// For each of its processes, unless the suite has one.
    pub timeout: Option<Duration>,
    /// Tells the tests of several programs in one suite apart.
    pub name_prefix: String,
    pub driver: Box<dyn Driver>,
}

impl Program {
    fn new(argv: Vec<String>, folder: &Path, driver: impl Driver + 'static) -> Self {
        Self {
            argv,
            folder: folder.into(),
            env: BTreeMap::new(),
            files: Vec::new(),
            sources: Vec::new(),
            timeout: None,
            name_prefix: String::new(),
            driver: Box::new(driver),
        }
    }
}

/// A test's name, and the command that runs it.
pub type Test = (String, Vec<String>);

/// How a program's tests are found.
pub enum Tests {
    /// It is one test, which has the suite's name.
    Itself,
    /// It is one of the suite's tests.
    Named(String),
    /// It prints a result for each, so they are known only by running it.
    Reported,
    /// This command lists them, and each runs in a process of its own.
    Listed(Vec<String>),
    /// It cannot run in a guest: a name for its tests, and the reason.
    Ignored(&'static str, &'static str),
}

pub trait Driver: Send + Sync {
    /// `argv` is the program's.
    fn tests(&self, argv: &[String]) -> Tests;

    /// Takes the listing's stdout and stderr. An error completes a sentence about its program.
    fn parse_listing(
        &self,
        _argv: &[String],
        _streams: [&str; 2],
    ) -> Result<Vec<Test>, &'static str> {
        Ok(Vec::new())
    }

    /// Without one, only the exit status counts.
    fn parser(&self) -> Option<Box<dyn Parser>>;

    /// What stands between the names of a test and of a result that it prints, if it may print any.
    fn subtest_separator(&self) -> Option<&'static str> {
        None
    }

    /// Reads the artifacts that its processes have written under [`PROFILE_PREFIX`].
    fn coverage(
        &self,
        _: Host,
        _: &Program,
        _profiles: &[PathBuf],
        _project: &Path,
    ) -> Result<Coverage> {
        Ok(Coverage::default())
    }
}

/// Why a suite could not run.
#[derive(Clone, Debug)]
pub struct Failure {
    /// A mistake in matrix.yaml has none, and ends the run.
    pub stage: Option<Stage>,
    pub message: String,
}

impl Failure {
    /// Shows all of a compiler's errors, and keeps their start.
    fn of_build(builder: &Builder, errors: &str) -> Self {
        builder.host.remark(errors);
        let start = errors.lines().take(21).collect::<Vec<_>>().join("\n");
        Self {
            stage: Some(Stage::Build),
            message: format!("the tests do not build for {}\n{start}", builder.arch),
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self {
            stage: (!is_usage(&error)).then_some(Stage::Host),
            message: format!("{error:#}"),
        }
    }
}

type Built = Vec<Result<Vec<Program>, Failure>>;

/// A framework, apart from its type.
pub struct Registration {
    pub syntax: FrameworkSyntax,
    needs: fn(&Suite, Arch) -> Needs,
    pub build: fn(&[&Suite], &Builder) -> Built,
}

const fn register<F: Framework>() -> Registration {
    fn options<F: Framework>(suite: &Suite) -> F {
        F::deserialize(&suite.framework.1).expect("the framework wrote this itself")
    }
    Registration {
        syntax: FrameworkSyntax {
            key: F::KEY,
            parse: |options, suite| Ok(F::parse(options, suite)?.map(|own| serde_json::json!(own))),
            schema: schemars::SchemaGenerator::subschema_for::<F>,
        },
        needs: |suite, arch| options::<F>(suite).needs(arch),
        build: |suites, builder| {
            let suites = suites.iter().map(|&suite| (options(suite), suite));
            F::build(&suites.collect::<Vec<_>>(), builder)
        },
    }
}

pub fn syntaxes() -> Vec<FrameworkSyntax> {
    FRAMEWORKS
        .iter()
        .map(|framework| framework.syntax)
        .collect()
}

/// What a suite takes from the project and from Debian, its own `files` included.
pub fn needs(suite: &Suite, arch: Arch) -> Needs {
    let framework = FRAMEWORKS
        .iter()
        .find(|own| own.syntax.key == suite.framework.0);
    let mut needs = framework
        .map(|own| (own.needs)(suite, arch))
        .unwrap_or_default();
    needs.files.extend(
        suite
            .files
            .iter()
            .map(|path| kmatrix_model::text::fill_arch(path, arch.name)),
    );
    needs
}

/// A suite that runs one command.
pub fn command_suite(argv: &[String]) -> Suite {
    Suite {
        framework: (command::Command::KEY.into(), argv.into()),
        ..Suite::default()
    }
}

#[cfg(test)]
mod tests;
