//! `kmatrix pool`: keeps guests for the `kmatrix run` calls within a command of the host.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use kmatrix_engine::POOL_VARIABLE;
use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::run::{CANNOT_EXECUTE, KERNEL_FAULT, NOT_FOUND, SIGNALLED};
use crate::ui;

#[derive(clap::Args)]
pub struct PoolArgs {
    /// Guests at a time [default: from the cores and free memory]
    #[arg(long, short, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    jobs: Option<usize>,
    /// The command to run on the host, such as `cargo test`
    #[arg(required = true, trailing_var_arg = true, value_name = "HOST-COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: &PoolArgs) -> Result<u8> {
    let (ended, late) = kmatrix_engine::pool(args.jobs, |folder| {
        supervise(
            Command::new(&args.command[0])
                .args(&args.command[1..])
                .env(POOL_VARIABLE, folder),
        )
    })?;
    let status = match ended {
        Ok(status) => {
            let code = status
                .code()
                .or(status.signal().map(|signal| i32::from(SIGNALLED) + signal));
            code.and_then(|code| code.try_into().ok())
                .unwrap_or(u8::MAX)
        }
        Err(error) => {
            ui::note(format_args!("{}: {error}", args.command[0].display()));
            if error.kind() == ErrorKind::NotFound {
                NOT_FOUND
            } else {
                CANNOT_EXECUTE
            }
        }
    };
    late.iter().for_each(ui::note);
    Ok(if status == 0 && !late.is_empty() {
        KERNEL_FAULT
    } else {
        status
    })
}

/// The pool lasts as long as the command does, whatever signals come.
fn supervise(command: &mut Command) -> std::io::Result<ExitStatus> {
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let mut child = command.spawn()?;
    let pid = Pid::from_child(&child);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for info in signals.wait().filter(|info| info.si_signo != SIGCHLD) {
            // Only the kernel's own signals have a positive code. It sends a typed one to the whole group.
            let is_typed = [SIGINT, SIGQUIT].contains(&info.si_signo) && info.si_code > 0;
            if !(is_typed && getpgid(Some(pid))? == getpgrp())
                && let Some(signal) = Signal::from_named_raw(info.si_signo)
            {
                kill_process(pid, signal)?;
            }
        }
    }
}
