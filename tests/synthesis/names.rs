//! An address gets its own function or none, and a stack has every caller.
#![expect(unsafe_code, reason = "the functions are written in assembly")]

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{hint, thread};

use bpfperf::record::symbols::KernelSymbols;
use bpfperf::record::{Options, Profile, Recorder, Stack, Target};
use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions};
use tempfile::TempDir;

use crate::support::arch::{asm_for, require_jit};
use crate::support::guest;
use crate::tiny_elf::{self, Symbol};
use crate::{fixtures, record};

// Two functions without a frame that call getpriority(2). The first has a symbol but no size, and
// the second, which follows it, has no symbol.
std::arch::global_asm!(
    ".text",
    ".globl to_the_nameless, sizeless_leaf",
    ".type to_the_nameless, %function",
    ".type sizeless_leaf, %function",
    ".balign 4",
    "to_the_nameless:", asm_for!(jump ".Lnameless"), ".size to_the_nameless, . - to_the_nameless",
    "sizeless_leaf:", ".cfi_startproc", asm_for!(call), asm_for!(leave), ".cfi_endproc",
    ".Lnameless:", ".cfi_startproc", asm_for!(call), asm_for!(leave), ".cfi_endproc",
    number = const libc::SYS_getpriority,
);

unsafe extern "C" {
    safe fn sizeless_leaf(which: i32, who: i32) -> i64;
    safe fn to_the_nameless(which: i32, who: i32) -> i64;
}

#[inline(never)]
fn calls_the_leaves() {
    hint::black_box([
        sizeless_leaf(0, 0),
        sizeless_leaf(0, 0),
        to_the_nameless(0, 0),
    ]);
}

fn profile(event: &str) -> Vec<Stack> {
    let mut options = Options::new(vec![event.parse().unwrap()], Target::System);
    options.call_chains = true;
    let (folder, ..) = record(&options, calls_the_leaves);
    let mut profile = Profile::read(folder.path().join("perf.data")).unwrap();
    profile.events.remove(0).stacks
}

/// The functions of the kernel's or the user's part of a stack.
fn names(stack: &Stack, kernel: bool) -> Vec<Option<&str>> {
    let frames = stack.frames.iter().filter(|place| place.kernel == kernel);
    frames
        .map(|place| place.location.as_ref()?.symbol.as_deref())
        .collect()
}

#[test]
fn a_leaf_has_its_own_name_or_none_and_its_caller() {
    guest();
    let stacks = profile("syscalls:sys_enter_getpriority");
    // Without frame pointers, two calls can differ in what the kernel takes for their outer frames.
    let mut leaves = BTreeMap::new();
    for stack in &stacks {
        *leaves.entry(names(stack, false)[0]).or_insert(0) += stack.samples;
    }
    assert_eq!(leaves, [(Some("sizeless_leaf"), 2), (None, 1)].into());
    for stack in &stacks {
        let names = names(stack, false);
        assert_eq!(
            names[1],
            Some("synthesis::names::calls_the_leaves"),
            "{names:?}"
        );
        assert_ne!(names.get(1), names.get(2));
    }
}

/// A kprobe fires before its function has made a frame, like a sample in a leaf. An x86 kernel has
/// tables for that, and the others a link register.
#[cfg(not(target_arch = "x86_64"))]
#[test]
fn a_kernel_function_without_a_frame_has_its_caller() {
    use std::io::Write;
    let function = crate::support::arch::entry_of("getpriority");
    guest();
    let probes = |line: &str| {
        let file = std::fs::File::options()
            .append(true)
            .open("/sys/kernel/tracing/kprobe_events");
        file.unwrap().write_all(line.as_bytes()).unwrap();
    };
    probes(&format!("p:names/entry {function}"));
    let stacks = profile("names:entry");
    probes("-:names/entry");
    let names = names(&stacks[0], true);
    let system = rustix::system::uname();
    let caller = match std::env::consts::ARCH {
        "s390x" => "__do_syscall",
        "powerpc64" => "system_call_exception",
        "riscv64" => "do_trap_ecall_u",
        // Linux 5.10 inlines the other in this one.
        _ if system.release().to_bytes().starts_with(b"5.10") => "el0_svc_common",
        _ => "invoke_syscall",
    };
    assert!(
        names[0] == Some(&function) && names[1].unwrap().starts_with(caller),
        "{names:?}"
    );
}

/// What follows a program may have been another, which was unloaded after it had been sampled.
#[test]
fn a_bpf_function_ends_where_its_code_does() {
    guest();
    require_jit();
    let program = fixtures::load_bare(c"short", 1, false);
    let options = ProgInfoQueryOptions::default().include_jited_ksyms(true);
    let mut programs = ProgInfoIter::with_query_opts(options.include_jited_func_lens(true));
    let info = programs
        .find(|info| info.id == fixtures::identity(&program).0)
        .unwrap();
    let end = info.jited_ksyms[0].addr() as u64 + u64::from(info.jited_func_lens[0]);
    let symbols = KernelSymbols::load();
    let is_short = |at| {
        symbols
            .lookup(at)
            .is_some_and(|at| at.symbol.unwrap().ends_with("_short"))
    };
    assert_eq!([end - 1, end].map(is_short), [true, false]);
}

#[test]
fn a_program_that_is_overwritten_is_not_named_after_its_successor() {
    guest();
    let folder = TempDir::new().unwrap();
    let (data, program) = (
        folder.path().join("perf.data"),
        folder.path().join("program"),
    );
    let event = "syscalls:sys_enter_read".parse().unwrap();
    let mut options = Options::new(vec![event], Target::System);
    options.call_chains = true;
    let mut recorder = Recorder::start(&options, &data).unwrap();
    // The recorder sees the first in time, and the others only once the last is in place.
    for (name, build_id) in [
        ("first", None),
        ("second", Some(2)),
        ("third", Some(3)),
        ("last", None),
    ] {
        let code = [(Symbol::Function(name), tiny_elf::read_and_exit())];
        tiny_elf::write(&program, &code, build_id);
        tiny_elf::let_the_clock_move();
        assert!(
            Command::new(&program)
                .stdin(Stdio::null())
                .status()
                .unwrap()
                .success()
        );
        thread::sleep(Duration::from_millis(100));
        if name == "first" {
            recorder.poll(None).unwrap();
        }
    }
    recorder.finish().unwrap();

    let profile = Profile::read(&data).unwrap();
    let stacks = profile.events[0]
        .stacks
        .iter()
        .filter(|stack| &*stack.command == "program");
    let found: Vec<_> = stacks
        .map(|stack| (names(stack, false)[0], stack.samples))
        .collect();
    assert_eq!(found, [(None, 3), (Some("last"), 1)]);
}

/// An emulated guest is too slow to overwrite a program within a tick of its exec, so the successor
/// is given that time, as `cp -p` would give it any other.
#[test]
fn nor_is_one_that_is_overwritten_at_once_and_a_fresh_one_that_runs_on_is_named() {
    guest();
    let folder = TempDir::new().unwrap();
    let [data, brief, lasting] =
        ["perf.data", "brief", "lasting"].map(|name| folder.path().join(name));
    let write = |path, name| {
        tiny_elf::write(
            path,
            &[(Symbol::Function(name), tiny_elf::read_and_exit())],
            Some(1),
        );
    };
    let event = "syscalls:sys_enter_read".parse().unwrap();
    let mut options = Options::new(vec![event], Target::System);
    options.call_chains = true;
    let recorder = Recorder::start(&options, &data).unwrap();
    write(&brief, "first");
    let exec = std::time::SystemTime::now();
    assert!(
        Command::new(&brief)
            .stdin(Stdio::null())
            .status()
            .unwrap()
            .success()
    );
    write(&brief, "second");
    std::fs::File::open(&brief)
        .unwrap()
        .set_modified(exec)
        .unwrap();
    write(&lasting, "lasting");
    let mut child = Command::new(&lasting)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    // As if it had been written within the tick of its exec.
    std::fs::File::open(&lasting)
        .unwrap()
        .set_modified(exec)
        .unwrap();
    crate::support::eventually("the program reads", || {
        let call = std::fs::read_to_string(format!("/proc/{}/syscall", child.id())).unwrap();
        call.starts_with(&format!("{} ", libc::SYS_read))
    });
    recorder.finish().unwrap();
    child.wait().unwrap();

    let profile = Profile::read(&data).unwrap();
    let name_in = |command| {
        let mut stacks = profile.events[0].stacks.iter();
        names(
            stacks.find(|stack| &*stack.command == command).unwrap(),
            false,
        )[0]
    };
    assert_eq!(["brief", "lasting"].map(name_in), [None, Some("lasting")]);
    let warning = format!(
        "{} has changed just before or after it ran",
        brief.display()
    );
    assert!(
        profile
            .warnings
            .iter()
            .any(|w| w.to_string().starts_with(&warning))
    );
}
