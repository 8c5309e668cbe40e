//! Workloads and observations that the tools' tests share.

use std::ffi::c_long;
use std::fs;
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bpfperf::counter::Scope;
use bpfperf::tools::Options;
use rustix::thread::Timespec;
use serde_json::Value;

use crate::support::{bpfperf, eventually, guest};

pub fn watching(scope: Scope) -> Options {
    guest();
    Options::new(scope)
}

/// The C library sleeps with another call, and rustix may go through that.
#[expect(unsafe_code, reason = "no safe function makes this call everywhere")]
pub fn nanosleep(time: Duration) {
    let time = Timespec::try_from(time).unwrap();
    // SAFETY: the time is live, and the rest of it is not asked for.
    unsafe { libc::syscall(libc::SYS_nanosleep, &raw const time, 0usize) };
}

pub fn tid() -> u32 {
    rustix::thread::gettid().as_raw_pid().cast_unsigned()
}

/// Starts a thread, and gives its id.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> (u32, JoinHandle<()>) {
    let (sender, id) = mpsc::channel();
    let thread = thread::spawn(move || {
        sender.send(tid()).unwrap();
        work();
    });
    (id.recv().unwrap(), thread)
}

/// The kernel shows a call's number only once the thread has left its CPU.
pub fn until_blocked_in(tid: u32, syscall: c_long) {
    eventually("the thread blocks", || {
        let shown = fs::read_to_string(format!("/proc/{tid}/syscall")).unwrap();
        shown.starts_with(&format!("{syscall} "))
    });
}

pub fn voluntary_switches(tid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{tid}/status")).unwrap();
    let (_, rest) = status.split_once("\nvoluntary_ctxt_switches:").unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// bpfperf with these arguments, which are split at spaces.
pub fn tool(arguments: &str) -> Command {
    let mut command = bpfperf();
    command.args(arguments.split_whitespace());
    command
}

/// The standard output and error of a command that must exit with `status`.
#[track_caller]
pub fn run(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    print!("{out}{err}");
    assert_eq!(output.status.code(), Some(status));
    (out, err)
}

#[track_caller]
pub fn json_lines(text: &str) -> Vec<Value> {
    let lines = text.lines().map(|l| serde_json::from_str(l).expect(l));
    let lines: Vec<Value> = lines.collect();
    assert!(lines.iter().all(|line| line["format"] == 1));
    lines
}

/// The words of the first line that has `word` among them.
#[track_caller]
pub fn line_with<'a>(text: &'a str, word: &str) -> Vec<&'a str> {
    let mut lines = text.lines().map(|line| line.split_whitespace().collect());
    let found = lines.find(|words: &Vec<_>| words.contains(&word));
    found.unwrap_or_else(|| panic!("no line has {word}"))
}
