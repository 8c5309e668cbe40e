//! `kmatrix shell`, `run` and `pool` on a real terminal.

use std::fs::File;
use std::io::{Read, Write};

use rstest::rstest;
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::support::*;

struct Terminal {
    master: File,
    kmatrix: duct::Handle,
    settings_before: String,
    _project: Project,
}

fn settings(terminal: &File) -> String {
    format!("{:?}", tcgetattr(terminal).unwrap())
}

fn resize(terminal: &File, rows: u16, columns: u16) {
    tcsetwinsize(
        terminal,
        Winsize {
            ws_row: rows,
            ws_col: columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )
    .unwrap();
}

impl Terminal {
    fn start(arguments: &[&str]) -> Self {
        let master = File::from(
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap(),
        );
        pty::unlockpt(&master).unwrap();
        resize(&master, 30, 100);
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let project = Project::empty();
        let settings_before = settings(&master);
        let command = project
            .program("setsid", [&["--ctty", KMATRIX], arguments].concat())
            .env("TERM", "dumb");
        let kmatrix = command
            .stdin_file(slave.try_clone().unwrap())
            .stderr_to_stdout()
            .stdout_file(slave)
            .start()
            .unwrap();
        Self {
            master,
            kmatrix,
            settings_before,
            _project: project,
        }
    }

    fn send(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Returns all that was shown up to it.
    fn await_text(&mut self, text: &str) -> String {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            let mut byte = [0];
            assert!(
                self.master.read_exact(&mut byte).is_ok(),
                "no {text:?} in {:?}",
                String::from_utf8_lossy(&seen)
            );
            seen.push(byte[0]);
        }
        String::from_utf8_lossy(&seen).into()
    }

    fn ends_unchanged(self) -> Option<i32> {
        let status = self.kmatrix.wait().unwrap().status;
        assert_eq!(settings(&self.master), self.settings_before);
        status.code()
    }
}

#[rstest]
#[case(FOREIGN)]
#[ignore = "`cargo xtask test architectures` runs it"]
#[case::more_architectures("s390x")]
#[ignore = "`cargo xtask test architectures` runs it"]
#[case::more_architectures("ppc64le")]
#[ignore = "`cargo xtask test architectures` runs it"]
#[case::more_architectures("riscv64")]
fn a_shell_has_size_ctrl_c_and_an_exit_status(#[case] arch: &str) {
    let mut terminal = Terminal::start(&["shell", "--arch", arch]);
    terminal.await_text(&format!("6.12/{arch}/hole"));
    terminal.send("stty size\n");
    terminal.await_text("30 100");
    resize(&terminal.master, 40, 120);
    terminal.send("until [ \"$(stty size)\" = '40 120' ]; do :; done; sh -c 'echo re$((1+1))sized; exec sleep 600'\n");
    terminal.await_text("re2sized");
    terminal.send("\x03");
    terminal.await_text("# ");
    terminal.send("exit $?\n");
    assert_eq!(terminal.ends_unchanged(), Some(130));
}

#[rstest]
#[case("shell", Signal::TERM)]
#[case("run", Signal::INT)]
#[case("run", Signal::KILL)]
fn a_signal_leaves_the_terminal_as_it_was(#[case] command: &str, #[case] signal: Signal) {
    let mut terminal = Terminal::start(&[command, "--", "sh", "-c", "echo started; sleep 600"]);
    terminal.await_text("started");
    kill(terminal.kmatrix.pids()[0], signal);
    assert_ne!(terminal.ends_unchanged(), Some(0));
}

/// `setsid` takes the command out of the terminal's reach, as `timeout` does.
#[rstest]
fn a_pools_command_is_interrupted_once(
    #[values("env", "setsid")] wrapper: &str,
    #[values(true, false)] is_typed: bool,
) {
    let script = "trap 'echo interrupted' INT; trap 'echo ended; exit 7' TERM
        set -- $(seq 600); echo started; for i; do sleep 0.1; done";
    let mut terminal = Terminal::start(&["pool", "--", wrapper, "sh", "-c", script]);
    let pool = terminal.kmatrix.pids()[0];
    terminal.await_text("started");
    if is_typed {
        terminal.send("\x03");
    } else {
        kill(pool, Signal::INT);
    }
    terminal.await_text("interrupted");
    kill(pool, Signal::TERM);
    assert_eq!(terminal.await_text("ended").trim(), "ended");
    assert_eq!(terminal.ends_unchanged(), Some(7));
}

#[test]
fn a_shell_without_a_terminal_points_to_run() {
    Project::empty()
        .run("shell")
        .exits(125)
        .says("kmatrix run -- sh");
}
