//! The guest's side of kmatrix: a static init that runs commands for the host.
//!
//! It has one thread. A virtio-serial port that one thread polls while another blocks writing to
//! it can hang.

#![expect(
    clippy::disallowed_methods,
    clippy::disallowed_macros,
    reason = "the engine's rules are not for this program, which it only carries"
)]

mod boot;
mod cpus;
mod files;
mod input;
mod kernel;
mod ledger;
mod modprobe;
mod port;
mod process;
mod protocol;
mod serve;
mod sys;
mod workload;

use std::path::Path;
use std::process::ExitCode;
use std::{env, io};

fn main() -> ExitCode {
    let own_path = env::args_os().next().unwrap_or_default();
    if Path::new(&own_path).ends_with("modprobe") {
        return modprobe::main();
    } else if Path::new(&own_path).ends_with(workload::NAME) {
        return workload::main();
    } else if own_path == cpus::HOTPLUG {
        return cpus::follow_schedule();
    }
    let is_init = std::process::id() == 1;
    let result = if is_init {
        boot::as_init()
    } else if env::args().nth(1).as_deref() == Some("--under-virtme-ng") {
        boot::under_other_init(Path::new(&own_path))
    } else {
        eprintln!("kmatrix-agent: this program only runs inside a guest");
        return ExitCode::FAILURE;
    };
    if let Err(error) = result.and_then(|()| serve::serve(port::Port::open()?)) {
        eprintln!("kmatrix-agent: {error}");
    }
    if is_init {
        // QEMU exits on a reset. If init returned instead, a panic would bury the message.
        let _ = rustix::termios::tcdrain(io::stderr());
        let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    }
    ExitCode::FAILURE
}

/// Says what was being done when an OS error happened.
trait Context<T> {
    fn context(self, action: impl std::fmt::Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl std::fmt::Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{action}: {error}"))
        })
    }
}
