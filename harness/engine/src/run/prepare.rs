//! Builds kernels, and each suite for each architecture, before any guest starts.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use kmatrix_model::arch::Arch;
use kmatrix_model::config::{KernelSource, Suite};
use kmatrix_model::plan::Cell;
use kmatrix_model::protocol::Status;
use kmatrix_model::spec::RunSpec;
use kmatrix_model::text::fill_arch;
use kmatrix_model::usage;

use super::{Runner, packages};
use crate::framework::{Builder, FRAMEWORKS, Failure, Program, Tests};
use crate::image::Files;
use crate::source;

pub struct PreparedSuite {
    pub files: Files,
    pub programs: Vec<Program>,
    content: OnceLock<Option<String>>,
}

impl PreparedSuite {
    /// A hash of its own files, which all its cells share.
    pub fn content(&self) -> Option<&String> {
        self.content
            .get_or_init(|| self.files.own.content_key().ok())
            .as_ref()
    }
}

pub type Prepared<'a> = HashMap<(&'a str, Arch), Result<PreparedSuite, Failure>>;

fn by_arch(spec: &RunSpec) -> BTreeMap<Arch, BTreeMap<&str, &Suite>> {
    let mut suites = BTreeMap::<_, BTreeMap<_, _>>::new();
    for cell in &spec.cells {
        suites
            .entry(cell.id.arch)
            .or_default()
            .extend(spec.suites(cell));
    }
    suites
}

/// Finds a misspelt path before anything is pinned or built. A build may make the files, though.
pub fn check_files(spec: &RunSpec) -> Result<()> {
    for (arch, suites) in by_arch(spec) {
        if suites
            .values()
            .all(|suite| !crate::framework::needs(suite, arch).is_compiled)
        {
            for (name, file) in suites
                .iter()
                .flat_map(|(name, suite)| suite.files.iter().map(move |file| (name, file)))
            {
                let path = spec.project.folder.join(fill_arch(file, arch.name));
                (path.metadata()).map_err(|error| {
                    usage!("suite `{name}`: cannot copy {}: {error}", path.display())
                })?;
            }
        }
    }
    Ok(())
}

/// Beside guests a build would make tests time out, and each cell would try a failing one again.
pub fn kernels(runner: &Runner) -> Result<()> {
    let sources: HashSet<_> = runner.spec.cells.iter().map(|cell| &cell.source).collect();
    for source in sources {
        if matches!(source, KernelSource::Built { .. }) {
            source::kernel(runner.host, runner.archive, source, None)?;
        }
    }
    Ok(())
}

/// The cells' kernels and QEMU arrive while compilers run. A cell reports its own failure to fetch.
pub fn suites_while_fetching<'a>(runner: &Runner<'a>) -> Result<Prepared<'a>> {
    let (spec, is_built) = (runner.spec, AtomicBool::new(false));
    let compiles = |cell: &Cell| {
        (spec.suites(cell))
            .any(|(_, suite)| crate::framework::needs(suite, cell.id.arch).is_compiled)
    };
    let fetch = || {
        let cells = spec.cells.iter().filter(|cell| compiles(cell));
        (cells.take_while(|_| !is_built.load(Ordering::Relaxed)))
            .try_for_each(|cell| runner.hypervisor.prepare(cell))
    };
    let (_, prepared) = crate::host::both(fetch, || {
        let prepared = suites(runner);
        is_built.store(true, Ordering::Relaxed);
        prepared
    });
    prepared
}

/// A mistake in matrix.yaml ends the run. Any other failure is only its suite's.
fn suites<'a>(runner: &Runner<'a>) -> Result<Prepared<'a>> {
    let Runner {
        host,
        spec,
        archive,
        ..
    } = *runner;
    let mut prepared = Prepared::new();
    for (arch, suites) in by_arch(spec) {
        let builder = Builder {
            host,
            archive,
            spec,
            arch,
        };
        for framework in FRAMEWORKS {
            let own = suites
                .iter()
                .filter(|(_, suite)| suite.framework.0 == framework.syntax.key);
            let (names, own): (Vec<&str>, Vec<&Suite>) = own.unzip();
            for ((name, suite), built) in names
                .into_iter()
                .zip(&own)
                .zip((framework.build)(&own, &builder))
            {
                match built.and_then(|programs| Ok(gather(&builder, suite, programs)?)) {
                    Err(Failure {
                        stage: None,
                        message,
                    }) => return Err(usage!("suite `{name}`: {message}")),
                    suite => drop(prepared.insert((name, arch), suite)),
                }
            }
        }
    }
    Ok(prepared)
}

/// Everything keeps its host path in the guest, so paths that were compiled in still work.
fn gather(builder: &Builder, suite: &Suite, programs: Vec<Program>) -> Result<PreparedSuite> {
    let Builder {
        host,
        archive,
        spec,
        arch,
    } = *builder;
    let mut files = Files::new(
        host,
        archive,
        arch,
        packages::for_guest(suite, arch)?.as_ref(),
    )?;
    let others = [&spec.out, host.cache.root()].map(|path| path.canonicalize().unwrap_or_default());
    for folder in programs
        .iter()
        .flat_map(|own| &own.sources)
        .collect::<BTreeSet<_>>()
    {
        files.copy_sources(folder, &others)?;
    }
    for file in &suite.files {
        let path = spec.project.folder.join(fill_arch(file, arch.name));
        files.copy(&path, &path)?;
    }
    for program in &programs {
        let listing = match program.driver.tests(&program.argv) {
            Tests::Ignored(..) => continue,
            Tests::Listed(argv) => Some(argv).filter(|argv| argv[0] != program.argv[0]),
            _ => None,
        };
        program
            .files
            .iter()
            .try_for_each(|path| files.copy(path, path))?;
        for argv in listing.iter().chain([&program.argv]) {
            if let Some(Status::CannotExecute(reason)) =
                files.command(argv[0].as_ref(), &program.folder)?
            {
                return Err(usage!("{reason}"));
            }
        }
    }
    Ok(PreparedSuite {
        files,
        programs,
        content: OnceLock::new(),
    })
}
