//! The calls that have no safe wrapper.
#![expect(unsafe_code, reason = "the system-call edge")]

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Gid, Mode, OFlags, Uid, fchown};
use rustix::ioctl::{NoArg, Opcode, Setter, ioctl, opcode};
use rustix::{stdio, thread};

#[repr(C)]
struct RandPoolInfo {
    entropy_bits: i32,
    length: i32,
    bytes: [u8; 32],
}

const RNDADDENTROPY: Opcode = opcode::write::<[i32; 2]>(b'R', 3);
const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 7);

/// Credits the bytes, so that `getrandom` never blocks, and puts them to use at once.
pub fn reseed(bytes: [u8; 32]) -> io::Result<()> {
    let random = File::open("/dev/urandom")?;
    let pool = RandPoolInfo {
        entropy_bits: 256,
        length: 32,
        bytes,
    };
    // SAFETY: the request reads a `rand_pool_info` followed by `length` bytes, which `pool` is.
    unsafe { ioctl(&random, Setter::<RNDADDENTROPY, _>::new(pool)) }?;
    // SAFETY: the request takes no argument. Kernels before 4.17 lack it and reseed by themselves.
    let _ = unsafe { ioctl(&random, NoArg::<RNDRESEEDCRNG>::new()) };
    Ok(())
}

/// Makes the child lead a session whose terminal is its standard input.
pub fn take_terminal(command: &mut Command) {
    // SAFETY: the agent has one thread, and the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(stdio::stdin())?)
        });
    }
}

/// rustix's takes the id to be positive, and under the agent as init it is 0.
pub fn getsid() {
    // SAFETY: it takes no pointer.
    unsafe { libc::getsid(0) };
}

/// Keeps the child from inheriting the agent's immunity to the out-of-memory killer.
pub fn allow_oom_kill(command: &mut Command) {
    // SAFETY: the agent has one thread, and the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            let file =
                rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())?;
            rustix::io::write(file, b"0")?;
            Ok(())
        });
    }
}

/// The child also owns its output streams, so that it can open `/dev/stdout`.
pub fn run_as(command: &mut Command, id: u32) {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    // SAFETY: the agent has one thread, and the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            for stream in [stdio::stdout(), stdio::stderr()] {
                fchown(stream, Some(user), None)?;
            }
            if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(stdio::stdin())?.st_mode)
                .is_fifo()
            {
                fchown(stdio::stdin(), Some(user), None)?;
            }
            thread::set_thread_groups(&[])?;
            thread::set_thread_res_gid(group, group, group)?;
            Ok(thread::set_thread_res_uid(user, user, user)?)
        });
    }
}

/// rustix's own mask ends at CPU 1023.
pub fn move_to(cpu: u32) -> io::Result<()> {
    let mut mask = [0_u64; 128];
    *mask
        .get_mut(cpu as usize / 64)
        .ok_or(io::ErrorKind::InvalidInput)? = 1 << (cpu % 64);
    // SAFETY: the kernel reads as many bytes of the mask as it is told, which is its size.
    let status = unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) };
    (status == 0)
        .then_some(())
        .ok_or_else(io::Error::last_os_error)
}

pub fn start_on(command: &mut Command, cpu: u32) {
    // SAFETY: the agent has one thread, and the closure only makes a system call.
    unsafe {
        command.pre_exec(move || move_to(cpu));
    }
}
