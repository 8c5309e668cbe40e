//! Finds callers in a copy of the user stack, as `--call-graph dwarf` takes one. framehop does that
//! for x86-64 and arm64. Each file has its own unwinder, which works on that file's own addresses.

use std::sync::Arc;

use framehop::aarch64::{CacheAarch64, PtrAuthMask, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{Error, ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};

use super::ADDRESS_BITS;
use crate::record::file::bytes::Cursor;

pub(super) type Bytes = Arc<[u8]>;

/// Without a module, both follow frame pointers.
#[derive(Default, derive_more::Debug)]
#[debug("Tables")]
pub(super) struct Tables(UnwinderX86_64<Bytes>, UnwinderAarch64<Bytes>);

impl Tables {
    /// `base` is the file's lowest address.
    pub(super) fn new(base: u64, mut sections: ExplicitModuleSectionInfo<Bytes>) -> Self {
        sections.base_svma = base;
        let module = Module::new(String::new(), base..u64::MAX, base, sections);
        let mut tables = Self::default();
        tables.0.add_module(module.clone());
        tables.1.add_module(module);
        tables
    }
}

#[derive(Default, derive_more::Debug)]
#[debug("Caches")]
pub(super) struct Caches(CacheX86_64, CacheAarch64);

enum Registers {
    X86_64(UnwindRegsX86_64),
    Aarch64(UnwindRegsAarch64),
}

/// A walk up one stack.
pub(crate) struct Walk<'a> {
    registers: Registers,
    /// The copy, and the address of its start.
    stack: (Cursor<'a>, u64),
    /// Where the task was, and after a step a return address.
    pub(in crate::record) address: u64,
    pub(in crate::record) steps: u64,
    /// Whether it has ended because the copy does.
    pub(in crate::record) ran_out: bool,
}

impl<'a> Walk<'a> {
    /// `register` gives one by its number in the kernel's `perf_regs.h`.
    pub(in crate::record) fn new(
        arch: &str,
        register: impl Fn(u32) -> Option<u64>,
        stack: Cursor<'a>,
    ) -> Option<Self> {
        let (registers, top, address) = match arch {
            "x86_64" => {
                let (bp, sp, ip) = (register(6)?, register(7)?, register(8)?);
                (Registers::X86_64(UnwindRegsX86_64::new(ip, sp, bp)), sp, ip)
            }
            "aarch64" => {
                let (fp, lr, sp, pc) = (register(29)?, register(30)?, register(31)?, register(32)?);
                let all = UnwindRegsAarch64::new_with_ptr_auth_mask(
                    PtrAuthMask(ADDRESS_BITS),
                    lr,
                    sp,
                    fp,
                );
                (Registers::Aarch64(all), sp, pc)
            }
            _ => return None,
        };
        Some(Self {
            registers,
            stack: (stack, top),
            address,
            steps: 0,
            ran_out: false,
        })
    }

    /// Goes to the caller. `in_file` is the present address, as the file of `tables` numbers it.
    pub(super) fn step(
        &mut self,
        tables: &Tables,
        in_file: u64,
        caches: &mut Caches,
    ) -> Option<u64> {
        let at = match self.steps {
            0 => FrameAddress::from_instruction_pointer(in_file),
            _ => FrameAddress::from_return_address(in_file)?,
        };
        let (stack, top) = self.stack;
        let read = &mut |address: u64| {
            let mut stack = stack;
            (address
                .checked_sub(top)
                .and_then(|offset| stack.take(offset).and_then(|_| stack.u64())))
            .ok_or(())
        };
        let caller = match &mut self.registers {
            Registers::X86_64(own) => tables.0.unwind_frame(at, own, &mut caches.0, read),
            Registers::Aarch64(own) => tables.1.unwind_frame(at, own, &mut caches.1, read),
        };
        // What lies further than a stack can reach is no frame's address.
        self.ran_out =
            matches!(caller, Err(Error::CouldNotReadStack(at)) if at.wrapping_sub(top) < 8 << 20);
        (self.address, self.steps) = (caller.ok()??, self.steps + 1);
        Some(self.address)
    }
}
