//! System calls that come another way: from 32-bit code, or to be answered by seccomp.
#![expect(unsafe_code, reason = "no safe call makes these")]

use std::env::consts::ARCH;
use std::fs;
use std::hint::black_box;
use std::os::unix::fs::PermissionsExt;

use bpfperf::tools::trace::{Filter, Tracer};

use crate::common::{run, tool, watching};
use crate::fixtures::this_thread;
use crate::support::arch::{bytes, is_configured};
use crate::support::skip;

const BASE: u32 = 0x10_0000;
const HEADERS: u32 = 52 + 32;
const PATH: &[u8; 12] = b"/no/32-bits\0";

/// Machine code that makes one system call, for this architecture's 32-bit relative.
fn system_call(number: u32, arguments: [u32; 6]) -> Vec<u8> {
    let values = arguments.into_iter().chain([number]);
    let words = |words: [u32; 2]| words.map(u32::to_le_bytes).concat();
    // The registers, the code that sets one, and the call.
    let (registers, set, call): (_, &dyn Fn(u8, u32) -> Vec<u8>, &[u8]) = match ARCH {
        // mov; int 0x80.
        "x86_64" => (
            [3, 1, 2, 6, 7, 5, 0],
            &|to, value| [&[0xb8 + to], &value.to_le_bytes()[..]].concat(),
            b"\xcd\x80",
        ),
        // movw and movt; svc 0.
        "aarch64" => (
            [0, 1, 2, 3, 4, 5, 7],
            &|to, value| {
                let half = |half: u32| (half >> 12) << 16 | u32::from(to) << 12 | half & 0xfff;
                words([
                    0xe300_0000 | half(value & 0xffff),
                    0xe340_0000 | half(value >> 16),
                ])
            },
            b"\0\0\0\xef",
        ),
        // iilf; svc 0.
        "s390x" => (
            [2, 3, 4, 5, 6, 7, 1],
            &|to, value| [&[0xc0, to << 4 | 9], &value.to_be_bytes()[..]].concat(),
            b"\x0a\0",
        ),
        // lis and ori; sc.
        "powerpc64" => (
            [3, 4, 5, 6, 7, 8, 0],
            &|to, value| {
                let to = u32::from(to);
                words([
                    0x3c00_0000 | to << 21 | value >> 16,
                    0x6000_0000 | to << 21 | to << 16 | value & 0xffff,
                ])
            },
            b"\x02\0\0\x44",
        ),
        // lui and addi, which extends the sign; ecall.
        _ => (
            [10, 11, 12, 13, 14, 15, 17],
            &|to, value| {
                let (to, upper) = (u32::from(to), value.wrapping_add(0x800) & !0xfff);
                words([
                    upper | to << 7 | 0x37,
                    value << 20 | to << 15 | to << 7 | 0x13,
                ])
            },
            b"\x73\0\0\0",
        ),
    };
    let moves = (registers.into_iter().zip(values)).flat_map(|(to, value)| set(to, value));
    moves.chain(call.iter().copied()).collect()
}

/// A static ELF file of one segment: the headers, [`PATH`] and the code.
fn executable(machine: u32, code: &[u8]) -> Vec<u8> {
    let flags = if ARCH == "aarch64" { 0x0500_0000 } else { 0 };
    let size = HEADERS + u32::try_from(PATH.len() + code.len()).unwrap();
    let order = 1 + u8::from(cfg!(target_endian = "big"));
    let mut file = [&b"\x7fELF\x01"[..], &[order, 1], &[0; 9]].concat();
    let fields: [(usize, &[u32]); 4] = [
        (2, &[2, machine]),
        (4, &[1, BASE + HEADERS + 12, 52, 0, flags]),
        (2, &[52, 32, 1, 0, 0, 0]),
        (4, &[1, 0, BASE, BASE, size, size, 5, 0x1_0000]),
    ];
    for (size, values) in fields {
        file.extend(values.iter().flat_map(|&value| bytes(value.into(), size)));
    }
    [&file[..], PATH, code].concat()
}

#[test]
fn a_32_bit_program_has_its_own_names_and_registers() {
    // The highest of these addresses would be negative if it were taken for a signed number.
    let (machine, [close, openat, splice, mmap2, exit], address) = match ARCH {
        "x86_64" => (3, [6, 295, 313, 192, 1], 0x9000_0000),
        "aarch64" => (40, [6, 322, 340, 192, 1], 0x9000_0000),
        "s390x" => (22, [6, 288, 306, 192, 1], 0),
        "powerpc64" => (20, [6, 286, 283, 192, 1], 0x9000_0000),
        _ => (243, [57, 56, 76, 222, 93], 0x5000_0000),
    };
    let code = [
        system_call(close, [1234, 1, 2, 3, 4, 5]),
        system_call(
            openat,
            [
                libc::AT_FDCWD.cast_unsigned(),
                BASE + HEADERS,
                0o2_000_001,
                0o17,
                0,
                0,
            ],
        ),
        system_call(splice, [1231, 2, 1233, 4, 5, 6]),
        system_call(mmap2, [address, 0x1_0000, 3, 0x32, u32::MAX, 0x40]),
        system_call(exit, [7, 0, 0, 0, 0, 0]),
    ];
    let mut command = tool("trace -e close,openat,splice,mmap2,exit /tmp/32-bits");
    fs::write("/tmp/32-bits", executable(machine, &code.concat())).unwrap();
    fs::set_permissions("/tmp/32-bits", fs::Permissions::from_mode(0o755)).unwrap();
    if std::process::Command::new("/tmp/32-bits").status().is_err() && !is_configured("COMPAT") {
        skip("this kernel runs no 32-bit programs");
    }
    let (_, report) = run(&mut command, 7);
    let calls = report
        .lines()
        .filter_map(|line| line.split_once("32-bits/")?.1.split_once(' '));
    let mapped = match ARCH {
        "s390x" => "mmap2(args: 0) = -1 EFAULT [32-bit]".to_owned(),
        _ => format!(
            "mmap2(addr: {address:#x}, len: 65536, prot: 0x3, flags: 0x32, fd: -1, pgoff: 0x40) = {address:#x} [32-bit]"
        ),
    };
    let expected = [
        "close(fd: 1234) = -1 EBADF [32-bit]",
        r#"openat(dfd: AT_FDCWD, filename: "/no/32-bits", flags: O_WRONLY|O_CLOEXEC, mode: 017) = -1 ENOENT [32-bit]"#,
        "splice(fd_in: 1231, off_in: 0x2, fd_out: 1233, off_out: 0x4, len: 5, flags: 0x6) = -1 EBADF [32-bit]",
        &mapped,
        "exit(error_code: 7) = ? [32-bit]",
    ];
    assert_eq!(calls.map(|(_, call)| call).collect::<Vec<_>>(), expected);
}

fn traced(calls: &[&str], work: impl FnOnce()) -> Vec<String> {
    let mut filter = Filter::default();
    filter.only = calls.iter().map(ToString::to_string).collect();
    let tracer = Tracer::start(&filter, &watching(this_thread())).unwrap();
    work();
    let (calls, _) = tracer.finish().unwrap();
    let line =
        |call: &bpfperf::tools::trace::Call| format!("{call}, entry seen: {}", call.entry_seen);
    calls.iter().map(line).collect()
}

#[cfg(target_arch = "x86_64")]
#[test]
fn int_0x80_in_a_64_bit_program_is_a_32_bit_call() {
    // SAFETY: it is fchdir(1234), which fails, and rbx is put back.
    let fchdir = || unsafe {
        std::arch::asm!("xchg rbx, rdi", "int 0x80", "xchg rbx, rdi", inout("rdi") 1234u64 => _, inout("eax") 133 => _, clobber_abi("C"));
    };
    assert_eq!(
        traced(&["fchdir"], fchdir),
        ["fchdir(fd: 1234) = -1 EBADF, entry seen: true"]
    );
}

/// A seccomp filter that gives these calls these answers, and allows all others.
fn answering(answers: &[(libc::c_long, u32)]) -> Vec<libc::sock_filter> {
    let step = |code: u32, k, jf| libc::sock_filter {
        code: code.try_into().unwrap(),
        jt: 0,
        jf,
        k,
    };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &(number, answer) in answers {
        steps.push(step(
            libc::BPF_JMP | libc::BPF_JEQ,
            number.try_into().unwrap(),
            1,
        ));
        steps.push(step(libc::BPF_RET, answer, 0));
    }
    steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    steps
}

/// Puts the calling thread under a filter. It allocates nothing.
fn install(steps: &mut [libc::sock_filter]) {
    let filter = libc::sock_fprog {
        len: steps.len().try_into().unwrap(),
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: the filter is live.
    let status = unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const filter,
        )
    };
    assert_eq!(status, 0);
}

#[test]
fn calls_that_seccomp_answers_are_shown() {
    extern "C" fn ignore(_: i32) {}
    let mut steps = answering(&[
        (
            libc::SYS_chdir,
            libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned(),
        ),
        (libc::SYS_fchdir, libc::SECCOMP_RET_ERRNO),
        (libc::SYS_chroot, libc::SECCOMP_RET_TRAP),
        // On s390x a trapped call has this result too.
        (
            libc::SYS_syncfs,
            libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned(),
        ),
    ]);
    // These calls never read their paths, so a literal's page might not be resident.
    let [denied, trapped] = [c"/denied", c"/trapped"].map(|path| black_box(path.to_owned()));
    // SAFETY: the paths are live, and the handler does nothing.
    let calls = traced(&["*chdir", "chroot", "fsync", "syncfs"], || unsafe {
        libc::signal(libc::SIGSYS, ignore as *const () as usize);
        install(&mut steps);
        libc::chdir(denied.as_ptr());
        libc::fchdir(77);
        libc::chroot(trapped.as_ptr());
        libc::fsync(78);
        libc::syncfs(79);
    });
    let expected = [
        r#"chdir(filename: "/denied") = -1 EPERM, entry seen: false"#,
        "fchdir(fd: 77) = 0, entry seen: false",
        r#"chroot(filename: "/trapped") = ?, entry seen: false"#,
        "fsync(fd: 78) = -1 EBADF, entry seen: true",
        "syncfs(fd: 79) = -1 ENOSYS, entry seen: false",
    ];
    assert_eq!(calls, expected);
}

/// Only the second gets a signal, and only on newer kernels.
#[test]
fn a_call_that_seccomp_kills_is_shown_once() {
    let mut filter = Filter::default();
    filter.only = vec!["fchdir".to_owned(), "fsync".to_owned()];
    let tracer = Tracer::start(&filter, &watching(crate::fixtures::this_process())).unwrap();

    // The standard library cannot join a thread that has been killed.
    let (thread, _) = crate::common::spawn(|| {
        install(&mut answering(&[(
            libc::SYS_fchdir,
            libc::SECCOMP_RET_KILL_THREAD,
        )]));
        // SAFETY: it takes no pointer, and the thread shares nothing.
        unsafe { libc::fchdir(71) };
    });
    crate::support::eventually("the thread has gone", || {
        !fs::exists(format!("/proc/self/task/{thread}")).unwrap()
    });
    let mut steps = answering(&[(libc::SYS_fchdir, libc::SECCOMP_RET_KILL_PROCESS)]);
    for (fd, signal) in [(72, libc::SIGSYS), (73, libc::SIGKILL), (74, libc::SIGTERM)] {
        // SAFETY: the child only makes system calls, and `status` is live.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                match signal {
                    libc::SIGKILL => {
                        _ = libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT);
                    }
                    _ => install(&mut steps),
                }
                // The last is not killed by seccomp, and so has no such call.
                if signal == libc::SIGTERM {
                    libc::fsync(fd);
                    libc::raise(signal);
                }
                libc::fchdir(fd);
                libc::_exit(0);
            }
            let mut status = 0;
            libc::waitpid(child, &raw mut status, 0);
            status
        };
        assert_eq!(libc::WTERMSIG(status), signal);
    }
    let (calls, _) = tracer.finish().unwrap();
    let shown = calls
        .iter()
        .map(|call| format!("{call}, {}", call.entry_seen));
    let expected = [
        "fchdir(fd: 71) = ?, false",
        "fchdir(fd: 72) = ?, false",
        "fchdir(fd: 73) = ?, false",
        "fsync(fd: 74) = -1 EBADF, true",
    ];
    assert_eq!(shown.collect::<Vec<_>>(), expected);
}
