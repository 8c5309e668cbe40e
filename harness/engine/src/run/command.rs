//! One command in a guest of each cell, behaving as a local command would.

use std::ffi::OsString;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use kmatrix_model::config::Map;
use kmatrix_model::lock::PackageRequest;
use kmatrix_model::plan::Cell;
use kmatrix_model::protocol::{self, Status, WindowSize};
use kmatrix_model::spec::RunSpec;
use kmatrix_model::verdict::{self, End, Execution, Stream, Verdict};

use super::Runner;
use crate::event::{Error, Event};
use crate::host::Host;
use crate::image::Files;
use crate::store::output::set_artifacts_aside;
use crate::vm::pool::{Pooled, Ticket, keeper};
use crate::vm::{Crash, Input, Options};

/// A command, and what it brings into its guest.
#[derive(Clone, Default)]
pub struct Command {
    /// It starts in the current folder's path. Its program is taken from the host if need be.
    pub argv: Vec<OsString>,
    /// What the guests' settings and the request's variables may replace.
    pub env: Map<String>,
    /// Files and folders on the host, each with its path in the guest.
    pub copies: Vec<(PathBuf, PathBuf)>,
    /// Debian packages, as `NAME` or `RELEASE/NAME`.
    pub packages: Vec<String>,
    /// The Debian release of those.
    pub release: Option<String>,
    /// Without one it may take any time.
    pub timeout: Option<Duration>,
    /// Where the files that it writes under `$KMATRIX_ARTIFACTS` arrive.
    pub artifacts: PathBuf,
    /// Without one its input is empty.
    pub input: Option<Arc<Input>>,
    /// Runs it on a terminal, which follows the size that this gives.
    pub window: Option<fn() -> WindowSize>,
    /// Whether a debugger may stop the guest, so that its silence is no hang.
    pub is_debugged: bool,
    /// A pool whose guest it takes, unless it needs a new one.
    pub pool: Option<Ticket>,
}

/// Takes a cell's index and a piece of its command's output. An error ends that command.
pub type Output<'a> = dyn Fn(usize, Stream, &[u8]) -> io::Result<()> + Sync + 'a;

/// How a command ended.
#[derive(Default)]
pub struct Ending {
    /// Its own status, unless it timed out or the kernel crashed.
    pub status: Option<Status>,
    /// What the kernel or the clock has to say against it.
    pub fault: Option<Verdict>,
    /// The CPU that its last run was pinned to.
    pub cpu: Option<u32>,
}

pub fn execute(
    host: Host,
    spec: &RunSpec,
    command: &Command,
    output: &Output,
) -> Result<Vec<Result<Ending, Error>>> {
    Runner::with_qemu(host, spec, |runner, qemu| {
        super::prepare::kernels(runner)?;
        let pooled = command.pool.as_ref().map(|ticket| Pooled(qemu, ticket));
        let runner = &Runner {
            hypervisor: pooled.as_ref().map_or(runner.hypervisor, |own| own),
            mask: spec.mask()?,
            ..*runner
        };
        let first = OnceLock::new();
        Ok(host.in_parallel(
            spec.jobs,
            spec.cells.iter().enumerate().collect(),
            |(index, cell)| {
                let output = &mut |stream, data: &[u8]| output(index, stream, data);
                let goes_on = &mut |own: &Execution| {
                    own.end == End::Exited(Status::Code(0)) && own.splats.is_empty()
                };
                in_cell(runner, cell, command, &first, output, goes_on).map_err(|error| {
                    match error.downcast_ref::<io::Error>() {
                        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                            Error::OutputClosed
                        }
                        _ => error.into(),
                    }
                })
            },
        ))
    })
}

/// In the one cell of `spec`. `goes_on` gets each CPU's run, and says whether the next is to follow.
pub fn execute_one(
    host: Host,
    spec: &RunSpec,
    command: &Command,
    output: &mut dyn FnMut(Stream, &[u8]) -> io::Result<()>,
    goes_on: &mut dyn FnMut(&Execution) -> bool,
) -> Result<Ending> {
    Runner::with_qemu(host, spec, |runner, _| {
        in_cell(
            runner,
            &spec.cells[0],
            command,
            &OnceLock::new(),
            output,
            goes_on,
        )
    })
}

/// Keeps a pool's guest of the cell with this id, as `command` would have it.
pub fn keep(
    host: Host,
    spec: &RunSpec,
    command: &Command,
    id: &str,
    line: &UnixStream,
) -> Result<()> {
    let cell = spec
        .cells
        .iter()
        .find(|cell| cell.id.to_string() == id)
        .context("no such cell")?;
    Runner::with_qemu(host, spec, |runner, qemu| {
        let (files, _) = files_of(runner, cell, command)?;
        keeper::keep(
            qemu,
            (cell, &spec.settings(cell, None), &files),
            line,
            |late| {
                let report = match late {
                    Ok(mut splats) => {
                        verdict::retain_unknown(&mut splats, &spec.project.config, &cell.id, None);
                        verdict::of_splats(&splats)?.message
                    }
                    Err(error) => format!("{error:#}"),
                };
                Some(format!(
                    "in {id}, after a command had ended: {}",
                    runner.mask.text(&report)
                ))
            },
        )
    })
}

/// Also the status that the command would end with, if it plainly cannot start.
fn files_of(runner: &Runner, cell: &Cell, own: &Command) -> Result<(Files, Option<Status>)> {
    let here = &runner.host.environment.folder;
    let packages =
        PackageRequest::with_dependencies(&own.packages, own.release.as_deref(), cell.id.arch)?;
    let mut files = Files::new(runner.host, runner.archive, cell.id.arch, packages.as_ref())?;
    for (from, to) in &own.copies {
        files.copy(from, &here.join(to))?;
    }
    let status = files.command(own.argv[0].as_ref(), here)?;
    Ok((files, status))
}

fn in_cell(
    runner: &Runner,
    cell: &Cell,
    own: &Command,
    first: &OnceLock<Result<(), Error>>,
    output: &mut dyn FnMut(Stream, &[u8]) -> io::Result<()>,
    goes_on: &mut dyn FnMut(&Execution) -> bool,
) -> Result<Ending> {
    let Runner { host, spec, .. } = *runner;
    let (here, program) = (&host.environment.folder, Path::new(&own.argv[0]));
    let (mut files, status) = files_of(runner, cell, own)?;
    if status.is_some() {
        return Ok(Ending {
            status,
            ..Ending::default()
        });
    }
    let (settings, mut slot) = (spec.settings(cell, None), None);
    runner.start(cell, &settings, &files, &mut slot)?;
    let mut guest = slot.expect("it has started");
    // Suites take nothing unasked from the host, so that they run the same on every one.
    let mut names = files.take_programs(program);
    while let Some(name) = names.pop() {
        if let Some(found) = host.environment.which(&name)
            && !guest.has_program(&name)?
        {
            let (payload, more) = files.borrow(&found, &name)?;
            guest.put(&payload)?;
            names.extend(more);
        }
    }
    first
        .get_or_init(|| Ok(set_artifacts_aside(&own.artifacts)?))
        .clone()?;
    let env = own
        .env
        .clone()
        .into_iter()
        .chain(settings.env.clone())
        .collect();
    let mut command = runner.command(&own.argv, &env, (&files, &settings), here)?;
    command.input = match (own.window, &own.input) {
        (Some(size), _) => protocol::Input::Terminal(size()),
        (None, Some(_)) => protocol::Input::Pipe,
        (None, None) => protocol::Input::Null,
    };
    let place = if spec.cells.len() > 1 {
        cell.id.file_name()
    } else {
        String::new()
    };
    let options = Options {
        timeout: own.timeout,
        artifacts: Some((&own.artifacts, place.as_ref())),
        input: own.input.clone(),
        window: own.window,
        may_be_silent: own.is_debugged,
    };
    host.emit(Event::CommandStarting);
    let mut ending = Ending::default();
    for cpu in spec.pins(cell) {
        command.cpu = cpu;
        let mut execution = guest.execute(&command, &options, output)?;
        let mut status = None;
        if let End::Exited(own) = execution.end.clone() {
            // What its deferred kernel work logs counts against it too.
            match guest.settle() {
                Ok(()) => status = Some(own),
                Err(error) => execution.end = End::Crashed(error.downcast::<Crash>()?.0),
            }
            execution.splats.extend(guest.log().take_splats());
        }
        verdict::retain_unknown(&mut execution.splats, &spec.project.config, &cell.id, None);
        let masked = |fault: Verdict| Verdict {
            message: runner.mask.text(&fault.message),
            ..fault
        };
        let fault = verdict::of_kernel(&execution).map(masked);
        ending = Ending { status, fault, cpu };
        if !goes_on(&execution) {
            break;
        }
    }
    Ok(ending)
}
