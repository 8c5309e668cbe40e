//! What the suites need to know of each architecture, without asking the code under test.
#![allow(unused_imports, unused_macros, reason = "each suite uses a part")]

use std::env::consts::ARCH;

// Assembly: the system call `{number}` with the function's own arguments, a jump, and a return.
#[cfg(target_arch = "x86_64")]
macro_rules! asm_for {
    (call) => {
        "mov eax, {number}; syscall"
    };
    (jump $to:literal) => {
        concat!("jmp ", $to)
    };
    (leave) => {
        "ret"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! asm_for {
    (call) => {
        "mov x8, {number}; svc 0"
    };
    (jump $to:literal) => {
        concat!("b ", $to)
    };
    (leave) => {
        "ret"
    };
}
#[cfg(target_arch = "s390x")]
macro_rules! asm_for {
    (call) => {
        "lghi %r1, {number}; svc 0"
    };
    (jump $to:literal) => {
        concat!("j ", $to)
    };
    (leave) => {
        "br %r14"
    };
}
#[cfg(target_arch = "powerpc64")]
macro_rules! asm_for {
    (call) => {
        "li 0, {number}; sc"
    };
    (jump $to:literal) => {
        concat!("b ", $to)
    };
    (leave) => {
        "blr"
    };
}
#[cfg(target_arch = "riscv64")]
macro_rules! asm_for {
    (call) => {
        "li a7, {number}; ecall"
    };
    (jump $to:literal) => {
        concat!("j ", $to)
    };
    (leave) => {
        "ret"
    };
}
pub(crate) use asm_for;

/// The kernel's function for a system call.
pub fn entry_of(syscall: &str) -> String {
    let prefix = match ARCH {
        "x86_64" => "__x64_",
        "aarch64" => "__arm64_",
        "s390x" => "__s390x_",
        "riscv64" => "__riscv_",
        _ => "",
    };
    format!("{prefix}sys_{syscall}")
}

/// Whether the running kernel was built with this option.
pub fn is_configured(option: &str) -> bool {
    let system = rustix::system::uname();
    let path = format!("/boot/config-{}", system.release().to_string_lossy());
    let config = std::fs::read_to_string(&path).expect(&path);
    config
        .lines()
        .any(|line| line == format!("CONFIG_{option}=y"))
}

pub fn is_realtime() -> bool {
    let system = rustix::system::uname();
    system.version().to_string_lossy().contains("PREEMPT_RT")
}

/// Whether this kernel compiles BPF programs. Debian builds s390x for a CPU that is too old for that.
pub fn has_jit() -> bool {
    std::fs::read("/proc/sys/net/core/bpf_jit_enable").is_ok_and(|value| value[0] != b'0')
}

/// Skips a test of a program's own machine code, on a kernel that only interprets.
pub fn require_jit() {
    if !has_jit() {
        super::skip("this kernel has no BPF JIT, or has it switched off");
    }
}

/// Whether this kernel should have trampolines. The library tries; a test must know.
pub fn has_trampolines() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers = release
        .split(['.', '-', '+'])
        .map_while(|n| n.parse::<u32>().ok());
    let since = match ARCH {
        "aarch64" => [6, 0],
        "s390x" | "riscv64" => [6, 3],
        "powerpc64" => [6, 13],
        _ => [5, 5],
    };
    has_jit() && numbers.ge(since)
}

/// The lowest `size` bytes of a number, in this machine's order.
pub fn bytes(value: u64, size: usize) -> Vec<u8> {
    let skipped = if cfg!(target_endian = "big") {
        8 - size
    } else {
        0
    };
    value.to_ne_bytes()[skipped..][..size].to_vec()
}
