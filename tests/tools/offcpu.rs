#![expect(
    unsafe_code,
    reason = "a function without a frame has to be written in assembly"
)]

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use bpfperf::counter::Scope;
use bpfperf::tools::offcpu::{OffCpu, Stack, State};
use rustix::thread::Timespec;

use crate::common::{
    json_lines, run, spawn, tid, tool, until_blocked_in, voluntary_switches, watching,
};
use crate::support::arch::asm_for;
use crate::support::{eventually, guest, pin_to};

const HOLD: Duration = Duration::from_millis(10);

fn reads_a_pipe(stack: &Stack) -> bool {
    let mut names = (stack.frames.iter()).filter_map(|f| f.location.as_ref()?.symbol.as_deref());
    names.any(|name| name.ends_with("pipe_read"))
}

#[test]
fn n_intervals_and_their_total() {
    let cpus: Vec<_> = guest().allowed.iter().flat_map(|cpu| [cpu; 3]).collect();
    let intervals = cpus.len();
    let (mut gate, mut opener) = io::pipe().unwrap();
    let (sleeper, _) = spawn(move || {
        // The first wait begins before the tool does, and the last outlasts it.
        let _ = gate.read(&mut [0]);
        for cpu in cpus {
            pin_to(cpu);
            let _ = gate.read(&mut [0]);
        }
    });
    until_blocked_in(sleeper, libc::SYS_read);
    let tool = OffCpu::start(&watching(Scope::Threads(vec![sleeper]))).unwrap();
    let (before, start) = (voluntary_switches(sleeper), Instant::now());
    for _ in 0..intervals {
        let switches = voluntary_switches(sleeper);
        opener.write_all(&[0]).unwrap();
        eventually("it has run", || voluntary_switches(sleeper) > switches);
        until_blocked_in(sleeper, libc::SYS_read);
        thread::sleep(HOLD);
    }
    let switches = voluntary_switches(sleeper) - before;
    let report = tool.finish().unwrap();
    let elapsed = start.elapsed();

    assert!(report.stacks.iter().all(|s| s.thread.tid == sleeper));
    let all: u64 = report.stacks.iter().map(|stack| stack.times.count).sum();
    assert_eq!(all, switches, "{report:#?}");
    let reads: Vec<_> = report.stacks.iter().filter(|s| reads_a_pipe(s)).collect();
    assert!(reads.iter().all(|s| s.state == State::Interruptible));
    let count: u64 = reads.iter().map(|stack| stack.times.count).sum();
    assert_eq!(count, intervals as u64, "{report:#?}");
    let total: Duration = reads.iter().map(|stack| stack.times.total).sum();
    assert!((HOLD * intervals.try_into().unwrap()..=elapsed).contains(&total));
    let innermost = reads[0].frames[0].location.as_ref().unwrap();
    assert!(innermost.symbol.as_ref().unwrap().contains("schedule"));
    assert_eq!((report.losses.map_full, report.losses.unfinished), (0, 1));
}

/// The workload is this test again, in a grandchild that has gone by the time of the report.
#[test]
fn the_command_names_the_code_of_a_process_that_has_exited() {
    if env::var_os("SLEEPER").is_some() {
        rustix::thread::set_name(c"sleeper").unwrap();
        let before = voluntary_switches(tid());
        while voluntary_switches(tid()) < before + 3 {
            nested_sleep(&Timespec::try_from(HOLD).unwrap(), 1);
        }
        return;
    }
    let mut command = tool("offcpu -j --flamegraph /tmp/offcpu.svg sh -c");
    command.arg(r#"SLEEPER=1 "$0" has_exited >/dev/null; exit 4"#);
    let (out, _) = run(command.arg(env::current_exe().unwrap()), 4);
    let report = &json_lines(&out)[0];
    let stacks = report["stacks"].as_array().unwrap().iter();
    let mut stacks = stacks.filter(|stack| stack["thread"]["name"] == "sleeper");
    let frames = stacks.find(|stack| stack["state"] == "S").unwrap()["frames"].as_array();
    let user = frames.unwrap().iter().find(|f| f["kernel"] == false);
    let (symbol, object) = (&user.unwrap()["symbol"], &user.unwrap()["object"]);
    assert_eq!(symbol, "nested_sleep");
    assert!(object.as_str().unwrap().starts_with("tools-"));
    let graph = fs::read_to_string("/tmp/offcpu.svg").unwrap();
    assert!(graph.contains("<title>sleeper (") && graph.contains("nanosleep"));
}

// read(2) in a function without a frame, as C libraries have it.
std::arch::global_asm!(
    ".text",
    ".globl frameless_read",
    ".type frameless_read, %function",
    ".balign 4",
    "frameless_read:", ".cfi_startproc", asm_for!(call), asm_for!(leave), ".cfi_endproc",
    ".size frameless_read, . - frameless_read",
    number = const libc::SYS_read,
);

unsafe extern "C" {
    safe fn frameless_read(fd: i32, byte: &mut u8, length: usize) -> isize;
    safe fn nested_sleep(time: &Timespec, depth: u64);
}

#[inline(never)]
fn first_reader(fd: i32) -> isize {
    std::hint::black_box(frameless_read(fd, &mut 1, 1))
}

#[inline(never)]
fn second_reader(fd: i32) -> isize {
    std::hint::black_box(frameless_read(fd, &mut 2, 1))
}

/// Both are called from one place, so the frame pointers alone give the same stack.
#[test]
fn a_function_without_a_frame_has_its_own_caller() {
    let (gate, mut opener) = io::pipe().unwrap();
    let (sleeper, _) = spawn(move || {
        for read in [first_reader, first_reader, second_reader, first_reader] {
            std::hint::black_box(read)(std::os::fd::AsRawFd::as_raw_fd(&gate));
        }
    });
    until_blocked_in(sleeper, libc::SYS_read);
    let tool = OffCpu::start(&watching(Scope::Threads(vec![sleeper]))).unwrap();
    for _ in 0..3 {
        let switches = voluntary_switches(sleeper);
        opener.write_all(&[0]).unwrap();
        eventually("it has run", || voluntary_switches(sleeper) > switches);
        until_blocked_in(sleeper, libc::SYS_read);
    }
    let stacks = tool.finish().unwrap().stacks;
    let sleeps_under = |caller: &str| {
        let is_under = |stack: &&Stack| {
            let user = stack.frames.iter().filter(|frame| !frame.kernel);
            let names: Vec<_> = user
                .map(|frame| frame.location.as_ref()?.symbol.as_deref())
                .collect();
            matches!(names[..], [Some("frameless_read"), Some(name), ..] if name.ends_with(caller))
        };
        stacks
            .iter()
            .filter(is_under)
            .map(|stack| stack.times.count)
            .sum::<u64>()
    };
    assert_eq!(
        ["first_reader", "second_reader"].map(sleeps_under),
        [2, 1],
        "{stacks:#?}"
    );
}

/// Sleeps under this many calls of a function that keeps its frame pointer.
macro_rules! nested_sleep {
    ($($code:literal)*) => {
        std::arch::global_asm!(
            ".text", ".globl nested_sleep", ".type nested_sleep, %function", ".balign 4",
            "nested_sleep:", $($code,)* asm_for!(leave), ".size nested_sleep, . - nested_sleep",
            number = const libc::SYS_nanosleep,
        );
    };
}
#[cfg(target_arch = "x86_64")]
nested_sleep!("push rbp; mov rbp, rsp; dec rsi; jz 2f; call nested_sleep; jmp 3f"
    "2: mov eax, {number}; syscall; 3: pop rbp");
#[cfg(target_arch = "aarch64")]
nested_sleep!("stp x29, x30, [sp, -16]!; mov x29, sp; subs x1, x1, 1; b.eq 2f; bl nested_sleep; b 3f"
    "2: mov x8, {number}; svc 0; 3: ldp x29, x30, [sp], 16");
#[cfg(target_arch = "s390x")]
nested_sleep!("stmg %r14, %r15, 112(%r15); lgr %r1, %r15; aghi %r15, -160; stg %r1, 0(%r15)"
    "aghi %r3, -1; je 2f; brasl %r14, nested_sleep; j 3f"
    "2: lghi %r1, {number}; svc 0; 3: lmg %r14, %r15, 272(%r15)");
#[cfg(target_arch = "powerpc64")]
nested_sleep!("mflr 0; std 0, 16(1); stdu 1, -32(1); addic. 4, 4, -1; beq 2f; bl nested_sleep; nop; b 3f"
    "2: li 0, {number}; sc; 3: addi 1, 1, 32; ld 0, 16(1); mtlr 0");
#[cfg(target_arch = "riscv64")]
nested_sleep!("addi sp, sp, -16; sd ra, 8(sp); sd s0, 0(sp); addi s0, sp, 16"
    "addi a1, a1, -1; beqz a1, 2f; call nested_sleep; j 3f"
    "2: li a7, {number}; ecall; 3: ld ra, 8(sp); ld s0, 0(sp); addi sp, sp, 16");

/// The workload is this test again.
#[test]
fn a_stack_that_is_too_deep_says_so() {
    if env::var_os("DEEP").is_some() {
        for (name, depth) in [(c"shallow", 1), (c"deep", 100)] {
            rustix::thread::set_name(name).unwrap();
            nested_sleep(&Timespec::try_from(5 * HOLD).unwrap(), depth);
        }
        return rustix::thread::set_name(c"done").unwrap();
    }
    let report = |flags| {
        let mut command = tool(flags);
        command.args(["sh", "-c", r#"DEEP=1 "$0" too_deep >/dev/null"#]);
        run(command.arg(env::current_exe().unwrap()), 0).0
    };
    let json = json_lines(&report("offcpu -j"));
    let truncated = |name: &str| {
        let mut stacks = json[0]["stacks"].as_array().unwrap().iter();
        let sleep = stacks.find(|stack| stack["thread"]["name"] == name && stack["state"] == "S");
        sleep.unwrap()["truncated"].as_bool()
    };
    assert_eq!(
        ["shallow", "deep"].map(truncated),
        [Some(false), Some(true)]
    );
    assert_eq!(report("offcpu").matches("[truncated]").count(), 1);
}

/// On `PREEMPT_RT`, as in `6.12-rt`, a task sleeps for a spinlock, in a state of its own.
#[test]
fn every_sleep_is_seen_while_threads_contend_for_a_spinlock() {
    static DONE: AtomicBool = AtomicBool::new(false);
    let cpu = guest().allowed.iter().last().unwrap();
    let lock_the_descriptors = || drop(rustix::io::dup(io::stdout()));
    let (_, holder) = spawn(move || {
        pin_to(cpu);
        while !DONE.load(Ordering::Relaxed) {
            lock_the_descriptors();
        }
    });
    let (mut gate, mut opener) = io::pipe().unwrap();
    let (waiter, _) = spawn(move || {
        pin_to(cpu);
        crate::fixtures::set_policy(libc::SCHED_FIFO, 1);
        let _ = gate.read(&mut [0]);
        for _ in 0..300 {
            thread::sleep(Duration::from_micros(300));
            lock_the_descriptors();
        }
        DONE.store(true, Ordering::Relaxed);
        let _ = gate.read(&mut [0]);
    });
    until_blocked_in(waiter, libc::SYS_read);
    let tool = OffCpu::start(&watching(Scope::Threads(vec![waiter]))).unwrap();
    let before = voluntary_switches(waiter);
    opener.write_all(&[0]).unwrap();
    holder.join().unwrap();
    until_blocked_in(waiter, libc::SYS_read);
    let switches = voluntary_switches(waiter) - before;
    let stacks = tool.finish().unwrap().stacks;

    assert_eq!(
        stacks.iter().map(|stack| stack.times.count).sum::<u64>(),
        switches
    );
    let for_a_spinlock = |stack: &&Stack| {
        let mut names =
            (stack.frames.iter()).filter_map(|f| f.location.as_ref()?.symbol.as_deref());
        names.any(|name| name == "rt_spin_lock")
    };
    let states: Vec<_> = stacks
        .iter()
        .filter(for_a_spinlock)
        .map(|stack| stack.state)
        .collect();
    assert_eq!(!states.is_empty(), crate::support::arch::is_realtime());
    assert!(states.iter().all(|&state| state == State::Uninterruptible));
}
