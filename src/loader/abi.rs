//! Where each architecture keeps a function's arguments, as offsets into `struct pt_regs`.

use std::env::consts::ARCH;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct Abi {
    pub arguments: &'static [i16],
    pub result: i16,
    pub stack_pointer: i16,
    /// At a function's entry, the distance from the stack pointer to the first stacked argument.
    pub stack_gap: i32,
    /// Whether the address for a large result takes the place of the first argument.
    pub result_address_is_argument: bool,
    pub syscall_prefix: &'static str,
}

impl Abi {
    /// di, si, dx, cx, r8 and r9. The call has pushed a return address.
    pub const X86_64: Self = Self {
        arguments: &[112, 104, 96, 88, 72, 64],
        result: 80,
        stack_pointer: 152,
        stack_gap: 8,
        result_address_is_argument: true,
        syscall_prefix: "__x64_sys_",
    };

    /// x0 to x7.
    pub const AARCH64: Self = Self {
        arguments: &[0, 8, 16, 24, 32, 40, 48, 56],
        result: 0,
        stack_pointer: 248,
        stack_gap: 0,
        result_address_is_argument: false,
        syscall_prefix: "__arm64_sys_",
    };

    pub fn native() -> Result<Self> {
        match ARCH {
            "x86_64" => Ok(Self::X86_64),
            "aarch64" => Ok(Self::AARCH64),
            other => Err(Error::unsupported(format!(
                "the calling convention of {other}"
            ))),
        }
    }
}
