//! `kmatrix run`: a command in a guest, behaving as a local command would.

mod compare;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use kmatrix_engine::{
    Cancel, Command, Ending, Engine, Error, Event, Input, KEEPER_VARIABLE, POOL_VARIABLE, Ticket,
};
use kmatrix_model::protocol::Status;
use kmatrix_model::secret::Url;
use kmatrix_model::spec::RunSpec;
use kmatrix_model::text::TimeSpan;
use kmatrix_model::verdict::{Cause, Outcome, Stream};

use super::flags::{CellFlags, GuestFlags, ProjectFlags};
use crate::progress::Progress;
use crate::ui;

pub const KERNEL_FAULT: u8 = 123;
const TIMED_OUT: u8 = 124;
pub const CANNOT_EXECUTE: u8 = 126;
pub const NOT_FOUND: u8 = 127;
pub const SIGNALLED: u8 = 128;
const SIGPIPE: u8 = 13;

/// What cargo and nextest tell a test, so that kmatrix can be their target runner.
const RUNNER_VARIABLES: [&str; 6] = [
    "CARGO_BIN_EXE_",
    "CARGO_MANIFEST_",
    "CARGO_PKG_",
    "NEXTEST",
    "RUST_",
    "OUT_DIR",
];

#[derive(Args)]
pub struct RunArgs {
    /// Kill the command after this long, and exit with 124
    #[arg(long, value_name = "TIME")]
    timeout: Option<TimeSpan>,
    /// Run it pinned to each online CPU in turn, until it fails
    #[arg(long)]
    each_cpu: bool,
    /// The command and its arguments. No shell is involved
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    guest: GuestArgs,
}

/// What a command brings into its guest.
#[derive(Args)]
pub struct Luggage {
    /// Copy a file or folder in, by default to the same path
    #[arg(long, short, value_name = "HOST[:GUEST]")]
    copy: Vec<OsString>,
    /// Install a Debian package and its dependencies, as NAME or RELEASE/NAME
    #[arg(long, short, value_delimiter = ',')]
    package: Vec<String>,
    /// The Debian release of the packages [default: trixie]
    #[arg(long)]
    release: Option<String>,
}

/// What `run` and `shell` share.
#[derive(Args)]
pub struct GuestArgs {
    #[command(flatten)]
    luggage: Luggage,
    /// Where files written under `$KMATRIX_ARTIFACTS` arrive
    #[arg(long, value_name = "DIR", default_value = "kmatrix-artifacts")]
    artifacts: PathBuf,
    /// Offer a debugger stub on this loopback port; implies --cold
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "1234")]
    gdb: Option<u16>,
    /// Don't say why KVM is not used
    #[arg(long, short)]
    quiet: bool,

    #[command(flatten)]
    cells: CellFlags,
    #[command(flatten)]
    guests: GuestFlags,
    #[command(flatten)]
    files: ProjectFlags,
}

impl Luggage {
    pub fn command(&self, argv: &[OsString]) -> Command {
        Command {
            argv: argv.into(),
            copies: self
                .copy
                .iter()
                .map(|spec| split_copy(spec.as_ref()))
                .collect(),
            packages: self.package.clone(),
            release: self.release.clone(),
            ..Command::default()
        }
    }

    pub fn words(&self) -> Vec<String> {
        let copies = self
            .copy
            .iter()
            .map(|own| ("--copy", own.to_string_lossy().into()));
        let packages = (!self.package.is_empty()).then(|| ("--package", self.package.join(",")));
        let all = copies
            .chain(packages)
            .chain(self.release.clone().map(|own| ("--release", own)));
        all.flat_map(|(flag, value)| [flag.into(), value]).collect()
    }
}

impl GuestArgs {
    pub fn resolve(&self) -> Result<(Engine, RunSpec)> {
        let (engine, project) = self.files.open(false)?;
        let mut request = self.cells.request(&self.files);
        request.guests = self.guests.options();
        if let Some(port) = self.gdb {
            let (settings, address) = (&mut request.guests.settings, format!("127.0.0.1:{port}"));
            settings
                .qemu_args
                .extend(["-gdb", &format!("tcp:{address}")].map(Url::new));
            // Symbols keep their addresses, and a stop in the debugger is no stall.
            settings.kernel_args.extend(
                ["nokaslr", "nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1"].map(Url::new),
            );
            ui::note(format_args!(
                "to debug the kernel: gdb VMLINUX -ex 'target remote {address}'"
            ));
        }
        let spec =
            engine.resolve_machines(&project, &request, &Cancel::default(), super::remarks())?;
        Ok((engine, spec))
    }

    fn progress(&self) -> Progress {
        let mut progress = Progress::default();
        progress.is_quiet = self.quiet;
        progress
    }

    pub fn command(&self, argv: &[OsString]) -> Command {
        let mut command = Command {
            artifacts: self.artifacts.clone(),
            is_debugged: self.gdb.is_some(),
            ..self.luggage.command(argv)
        };
        for (name, value) in std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        {
            if name.starts_with("CARGO_BIN_EXE_") && Path::new(&value).is_file() {
                command.copies.push(((&value).into(), (&value).into()));
            }
            if RUNNER_VARIABLES.iter().any(|start| name.starts_with(start)) {
                command.env.insert(name, value);
            }
        }
        command
    }

    /// Runs a command in the one cell of `spec`, with its output on kmatrix's own.
    pub fn execute(
        &self,
        engine: &Engine,
        spec: &RunSpec,
        command: &Command,
        cancel: &Cancel,
        mut on_start: impl FnMut() + Send,
    ) -> Result<Result<Ending, Error>> {
        let mut progress = self.progress();
        let output = |_, stream, data: &[u8]| match stream {
            Stream::Out => io::stdout()
                .write_all(data)
                .and_then(|()| io::stdout().flush()),
            Stream::Err => io::stderr().write_all(data),
        };
        let on_event = |event: Event| match event {
            Event::CommandStarting => on_start(),
            other => progress.show(other),
        };
        Ok(engine
            .execute(spec, command, &output, cancel, on_event)?
            .remove(0))
    }
}

/// A path that exists is taken whole, colons and all. A guest path that ends in a slash is a folder.
fn split_copy(spec: &Path) -> (PathBuf, PathBuf) {
    let bytes = spec.as_os_str().as_bytes();
    let path = |bytes| Path::new(std::ffi::OsStr::from_bytes(bytes));
    match bytes
        .iter()
        .rposition(|&byte| byte == b':')
        .filter(|_| !spec.exists())
    {
        Some(colon) => {
            let (host, guest) = (path(&bytes[..colon]), path(&bytes[colon + 1..]));
            (
                host.into(),
                guest.join(
                    host.file_name()
                        .filter(|_| bytes.ends_with(b"/"))
                        .unwrap_or_default(),
                ),
            )
        }
        None => (spec.into(), spec.into()),
    }
}

/// The exit status for how a command ended, and what to say about it.
fn status_of(Ending { status, fault, cpu }: Ending) -> (u8, Option<String>) {
    let (own, remark) = match status {
        Some(Status::Code(code)) => (code, None),
        Some(Status::Signal(signal)) => (SIGNALLED + signal, None),
        Some(Status::NotFound(reason)) => (NOT_FOUND, Some(reason)),
        Some(Status::CannotExecute(reason)) => (CANNOT_EXECUTE, Some(reason)),
        None => (KERNEL_FAULT, None),
    };
    match fault {
        Some(fault) if fault.outcome == Outcome::Timeout => {
            (TIMED_OUT, Some(format!("timeout: {}", fault.message)))
        }
        // The command has failed by itself, and the kernel only says why.
        Some(fault) if fault.cause == Some(Cause::OutOfMemory) && own != 0 => {
            (own, Some(fault.message))
        }
        Some(fault) => (
            KERNEL_FAULT,
            Some(format!("kernel {}: {}", fault.outcome, fault.message)),
        ),
        None => (
            own,
            remark.or(cpu
                .filter(|_| own != 0)
                .map(|cpu| format!("it failed on CPU {cpu}"))),
        ),
    }
}

pub fn conclude(ending: Result<Ending, Error>) -> Result<u8> {
    let (status, remark) = match ending {
        Err(Error::OutputClosed) => (SIGNALLED + SIGPIPE, None),
        ending => status_of(ending?),
    };
    remark.into_iter().for_each(ui::note);
    Ok(status)
}

pub fn stdin() -> io::Result<Arc<Input>> {
    Input::new(io::stdin().as_fd().try_clone_to_owned()?).map(Arc::new)
}

/// Reading a terminal from the background would stop kmatrix.
fn may_read_stdin() -> bool {
    !io::stdin().is_terminal()
        || rustix::termios::tcgetpgrp(io::stdin())
            .is_ok_and(|group| group == rustix::process::getpgrp())
}

pub fn run(args: &RunArgs) -> Result<u8> {
    let (engine, mut spec) = args.guest.resolve()?;
    spec.tests.each_cpu = args.each_cpu;
    let mut command = args.guest.command(&args.command);
    command.timeout = args.timeout.map(|span| span.0);
    if let Ok(cell) = std::env::var(KEEPER_VARIABLE) {
        let line = io::stdin().as_fd().try_clone_to_owned()?;
        return Ok(engine
            .keep(&spec, &command, &cell, &line.into())
            .map(|()| 0)?);
    } else if let Some(folder) = std::env::var_os(POOL_VARIABLE).filter(|own| !own.is_empty()) {
        let keeper = [std::env::current_exe()?.into()]
            .into_iter()
            .chain(std::env::args_os().skip(1));
        command.pool = Some(Ticket {
            folder: folder.into(),
            keeper: keeper.collect(),
        });
    }
    if spec.cells.len() > 1 {
        return compare::run(&engine, &spec, &command, args.guest.progress());
    }
    command.input = may_read_stdin().then(stdin).transpose()?;
    conclude(
        args.guest
            .execute(&engine, &spec, &command, &Cancel::default(), || ())?,
    )
}
