//! The calls that the filters choose among.
#![expect(
    unsafe_code,
    reason = "the calls are made with bad arguments, and after a fork"
)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{ptr, thread};

use crate::support::{guest, pin_to};

pub const CALLS: usize = 111;
/// The first call, and every other one after it.
pub const FLIPS: u64 = 56;
/// The offsets below 111 that are multiples of four, on one of the two files.
pub const SEEKS: u64 = 28;

fn epoll_call() {
    let mut event = libc::epoll_event {
        events: 0,
        u64: 0x1122_3344_5566_7788,
    };
    // SAFETY: there is room for the one event.
    unsafe {
        libc::epoll_pwait(-111, &raw mut event, 1, 0, ptr::null());
        libc::epoll_ctl(-111, libc::EPOLL_CTL_ADD, 0, &raw mut event);
    }
}

/// Makes 111 failing calls each of `epoll_pwait` and `epoll_ctl`, spread over the online CPUs, in a
/// thread named "subject".
pub fn epoll_calls() {
    let online = guest().online;
    let calls = move || {
        for (call, cpu) in (0..CALLS).step_by(10).zip(online.iter().cycle()) {
            pin_to(cpu);
            (call..CALLS.min(call + 10)).for_each(|_| epoll_call());
        }
    };
    let subject = thread::Builder::new().name("subject".into()).spawn(calls);
    subject.unwrap().join().unwrap();
}

/// The same, and 111 more from another process.
pub fn epoll_calls_with_bystander() {
    in_another_process(|| (0..CALLS).for_each(|_| epoll_call()));
    epoll_calls();
}

/// Makes 222 seeks on `/dev/null`, open to read, and `writable`. Another process does the same.
pub fn seeks_with_bystander(writable: &str) {
    let writable = File::options().read(true).write(true).open(writable);
    let files = [File::open("/dev/null").unwrap(), writable.unwrap()];
    let seeks = || {
        for offset in (0..).take(CALLS) {
            let relative = offset / 2 % 2 == 1;
            let whence = if relative {
                libc::SEEK_CUR
            } else {
                libc::SEEK_SET
            };
            for file in &files {
                // SAFETY: the call takes no pointer.
                unsafe { libc::lseek(file.as_raw_fd(), offset, whence) };
            }
        }
    };
    in_another_process(seeks);
    seeks();
}

/// `work` may make only system calls.
fn in_another_process(work: impl FnOnce()) {
    // SAFETY: the child takes no lock and allocates nothing.
    let child = unsafe { libc::fork() };
    if child == 0 {
        work();
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(0) };
    }
    let mut status = -1;
    // SAFETY: `status` is live.
    assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child);
    assert_eq!(status, 0);
}
