//! BPF programs to record, and what the kernel itself says about them. Other suites share this.
#![allow(dead_code, reason = "each suite uses a part")]

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use libbpf_rs::{Object, ObjectBuilder, OpenObject, ProgramInput, ProgramMut, libbpf_sys as ffi};
use rustix::time::{ClockId, clock_gettime};

pub const ENTRY: &str = "layered_entry_with_a_long_name";

/// The functions of `layered.bpf.c` that load by default.
pub const FUNCTIONS: [&str; 4] = [
    ENTRY,
    "layered_global_part",
    "layered_static_part",
    "single_function",
];

pub fn open_layered() -> OpenObject {
    let object = include_bytes!(concat!(env!("OUT_DIR"), "/tests/layered.bpf.o")).to_vec();
    ObjectBuilder::default().open_memory(&object).unwrap()
}

pub fn load_layered() -> Object {
    open_layered().load().unwrap()
}

pub fn program<'a>(object: &'a Object, name: &str) -> ProgramMut<'a> {
    object.progs_mut().find(|p| p.name() == name).unwrap()
}

/// Loads a program that has no BTF and returns `value`, by itself or from a subprogram.
#[expect(unsafe_code, reason = "libbpf-rs cannot load bare instructions")]
pub fn load_bare(name: &std::ffi::CStr, value: i32, with_subprogram: bool) -> OwnedFd {
    let instruction = |code, source, imm| {
        let mut instruction = ffi::bpf_insn {
            code,
            imm,
            ..Default::default()
        };
        instruction.set_src_reg(source);
        instruction
    };
    let (call, exit) = (instruction(0x85, 1, 1), instruction(0x95, 0, 0));
    let code = [call, exit, instruction(0xb7, 0, value), exit];
    let code = &code[if with_subprogram { 0 } else { 2 }..];
    // SAFETY: the pointers are to live strings and to `code`, and the descriptor is new.
    unsafe {
        let fd = ffi::bpf_prog_load(
            ffi::BPF_PROG_TYPE_SOCKET_FILTER,
            name.as_ptr(),
            c"Dual MIT/GPL".as_ptr(),
            code.as_ptr(),
            code.len() as u64,
            std::ptr::null_mut(),
        );
        assert!(fd >= 0, "cannot load a program: error {fd}");
        OwnedFd::from_raw_fd(fd)
    }
}

/// A program's id and tag, from its descriptor's entry in `/proc`.
pub fn identity(program: impl AsFd) -> (u32, [u8; 8]) {
    let fd = program.as_fd().as_raw_fd();
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap();
    let field = |key| {
        info.lines()
            .find_map(|l| l.strip_prefix(key))
            .unwrap()
            .trim()
    };
    let tag = u64::from_str_radix(field("prog_tag:"), 16).unwrap();
    (field("prog_id:").parse().unwrap(), tag.to_be_bytes())
}

/// The address and name of everything of BPF's in kallsyms, where that comes last.
pub fn kallsyms() -> BTreeSet<(u64, String)> {
    let all = fs::read_to_string("/proc/kallsyms").unwrap();
    let lines = all.lines().rev().take(2000);
    let entries = lines.filter_map(|line| line.strip_suffix("\t[bpf]")?.split_once(" t "));
    let entries = entries.map(|(at, name)| (u64::from_str_radix(at, 16).unwrap(), name.to_owned()));
    entries.collect()
}

/// Repeats `work` until this thread has had enough CPU time for a profile to show it.
pub fn repeat_for_a_while(mut work: impl FnMut()) {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let end = used() + Duration::from_millis(300);
    while used() < end {
        work();
    }
}

pub fn keep_busy(socket_filter: &ProgramMut<'_>) {
    repeat_for_a_while(|| {
        let input = ProgramInput {
            data_in: Some(&[0; 64]),
            repeat: 5000,
            ..Default::default()
        };
        socket_filter.test_run(input).unwrap();
    });
}
