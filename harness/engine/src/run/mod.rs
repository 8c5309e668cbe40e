//! Runs a [`RunSpec`]: workers take cells, and a [`Record`] collects what they find.

mod cell;
pub mod command;
pub mod kernels;
pub mod lock;
mod logs;
pub mod packages;
mod parts;
mod prepare;
mod profiles;
pub mod project;
pub mod record;
pub mod resolve;
mod reuse;
mod session;
pub mod shards;
mod suite;
mod tenant;
#[cfg(test)]
mod tests;
mod workers;

use std::ffi::OsStr;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use cell::CellRun;
use kmatrix_model::config::{GuestSettings, Map, User};
use kmatrix_model::plan::Cell;
use kmatrix_model::protocol;
use kmatrix_model::results::{Results, status};
use kmatrix_model::secret::Mask;
use kmatrix_model::spec::RunSpec;
use kmatrix_model::verdict;
use record::Record;

use crate::debian::Archive;
use crate::event::{Error, untestable};
use crate::host::Host;
use crate::image::Files;
use crate::image::payload::bytes_of;
use crate::toolchain::qemu;
use crate::vm::{BootFailure, Guest, Hypervisor, Qemu, launcher};

/// What all the guests of one run share.
struct Runner<'a> {
    host: Host<'a>,
    spec: &'a RunSpec,
    archive: &'a Archive<'a>,
    hypervisor: &'a dyn Hypervisor,
    mask: Mask,
}

/// Names what the host lacks, once and before anything is built.
pub fn check_tools(host: Host, cells: &[Cell]) -> Result<()> {
    for Cell { id, .. } in cells {
        for tool in launcher::of(id.launcher).tools() {
            tool.require(host.environment)?;
        }
        if qemu::pinned(host.environment, id.arch).is_none() {
            qemu::own_program(host.environment, id.arch)?;
        }
    }
    Ok(())
}

pub fn run(host: Host, spec: &RunSpec) -> Result<Results> {
    Runner::with_qemu(host, spec, |runner, _| Runner::run(runner))
}

impl<'a> Runner<'a> {
    fn with_qemu<T>(
        host: Host,
        spec: &RunSpec,
        work: impl FnOnce(&Runner, &Qemu) -> Result<T>,
    ) -> Result<T> {
        check_tools(host, &spec.cells)?;
        let archive = &Archive::new(host, spec);
        let hypervisor = &Qemu::new(host, archive, &spec.guests);
        work(
            &Runner {
                host,
                spec,
                archive,
                hypervisor,
                mask: spec.mask()?,
            },
            hypervisor,
        )
    }

    fn run(runner: &Runner) -> Result<Results> {
        let Runner { host, spec, .. } = *runner;
        // A missing pin is a mistake in a file, to be named once.
        for cell in spec.cells.iter().filter(|_| spec.is_locked) {
            for request in packages::of_cell(host, spec, cell)? {
                runner.archive.pin(&request)?;
            }
        }
        prepare::check_files(spec).map_err(untestable)?;
        prepare::kernels(runner)?;
        let record = Record::start(host, spec)?;
        let prepared = match prepare::suites_while_fetching(runner) {
            Ok(prepared) => prepared,
            Err(refusal) => return record.undo().and(Err(untestable(refusal))),
        };
        // The long ones go first, so that the workers end together.
        let mut cells: Vec<_> = spec.cells.iter().enumerate().collect();
        // One that has not been timed may be the longest.
        let expected = |cell: &Cell| {
            (
                record.earlier_time(cell).unwrap_or(Duration::MAX),
                cell.weight(),
            )
        };
        cells.sort_by_cached_key(|(_, cell)| std::cmp::Reverse(expected(cell)));
        std::thread::scope(|threads| {
            let (_running, ended) = mpsc::channel::<()>();
            let record = &record;
            threads.spawn(move || {
                while ended.recv_timeout(Duration::from_millis(100))
                    == Err(RecvTimeoutError::Timeout)
                {
                    record.checkpoint();
                }
            });
            let runs = (cells.into_iter()).map(|(index, _)| CellRun::new(runner, record, index));
            workers::run(host, spec.jobs, &runs.collect::<Vec<_>>(), &prepared);
        });
        let is_part = spec.shard.as_ref().is_some_and(|shard| shard.count > 1);
        if record.exit_status() == status::USAGE && !is_part {
            record.undo()?;
            return Err(
                Error::Untestable("no test was selected: none matches the filter".into()).into(),
            );
        }
        record.finish()
    }

    /// Leaves in `slot` a guest that is the planned machine and has its files. A guest that turns
    /// out otherwise stays there too, for its logs.
    fn start(
        &self,
        cell: &Cell,
        settings: &GuestSettings,
        files: &Files,
        slot: &mut Option<Box<dyn Guest + 'a>>,
    ) -> Result<()> {
        let guest = slot.insert(self.hypervisor.start(cell, settings, files)?);
        if let Some(message) = verdict::wrong_machine(&cell.cpus, guest.state()) {
            return Err(BootFailure {
                message,
                console: String::new(),
            }
            .into());
        }
        Ok(())
    }

    /// The command line's variables outrank those in `env`.
    fn command(
        &self,
        argv: &[impl AsRef<OsStr>],
        env: &Map<String>,
        (files, settings): (&Files, &GuestSettings),
        folder: &Path,
    ) -> Result<protocol::Command> {
        let libraries = files.libraries.variable()?;
        let libraries = libraries.map(|own| (bytes_of("LD_LIBRARY_PATH"), bytes_of(own)));
        let secrets = self
            .spec
            .variables
            .iter()
            .map(|(name, value)| (name, value.expose()));
        let env = env
            .iter()
            .map(|(name, value)| (name, &**value))
            .chain(secrets);
        let interpreter = files.interpreter(Path::new(&argv[0]), folder);
        Ok(protocol::Command {
            argv: (interpreter.iter().map(bytes_of))
                .chain(argv.iter().map(bytes_of))
                .collect(),
            env: (libraries.into_iter())
                .chain(env.map(|(name, value)| (bytes_of(name), bytes_of(value))))
                .collect(),
            folder: bytes_of(folder),
            input: protocol::Input::Null,
            user: settings.user.as_ref().map_or(0, User::id),
            cpu: None,
            hotplug: Vec::new(),
        })
    }
}
