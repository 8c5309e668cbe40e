//! The fields of a sample that follow its raw data. Only profiles need them.

use perf_event_open_sys::bindings as abi;

use super::bytes::Cursor;
use super::{Layout, Metadata, Sample};
use crate::record::symbols::dwarf::Walk;

/// The link register's number in a register mask, by the machine's name in `uname`. ppc64 has one
/// too, which its call chains always include.
pub(crate) fn link_register(arch: &str) -> Option<u32> {
    match arch {
        "aarch64" => Some(30),
        "s390x" => Some(14),
        "riscv64" => Some(1),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extras<'a> {
    pub(crate) has_branches: bool,
    /// A copy of the user stack, from the stack pointer on.
    pub(crate) user_stack: Option<Cursor<'a>>,
    /// Whether the stack goes on after the copy.
    pub(crate) is_stack_longer: bool,
    user_registers: Option<Registers<'a>>,
    /// The [`link_register`] as user space left it.
    pub(crate) user_link: Option<u64>,
    /// The same register at the sampled instruction.
    pub(crate) sampled_link: Option<u64>,
}

impl<'a> Extras<'a> {
    /// `None` unless the sample has a stack and its registers, of a kind that can be unwound.
    pub(crate) fn walk(&self, metadata: &Metadata) -> Option<Walk<'a>> {
        let (arch, registers) = (metadata.arch.as_deref(), self.user_registers?);
        Walk::new(
            arch.unwrap_or(std::env::consts::ARCH),
            |number| registers.get(Some(number)),
            self.user_stack?,
        )
    }
}

impl Layout {
    /// As many of the fields as the sample holds.
    pub(crate) fn extras<'a>(&self, sample: &Sample<'a>, metadata: &Metadata) -> Extras<'a> {
        let link = link_register(metadata.arch.as_deref().unwrap_or(std::env::consts::ARCH));
        let mut extras = Extras::default();
        self.read_extras(
            Cursor::new(sample.rest, sample.raw.endian),
            link,
            &mut extras,
        );
        extras
    }

    fn read_extras<'a>(
        &self,
        mut bytes: Cursor<'a>,
        link: Option<u32>,
        extras: &mut Extras<'a>,
    ) -> Option<()> {
        if self.has(abi::PERF_SAMPLE_BRANCH_STACK) {
            let word = |flag: u32| 8 * u64::from(self.branch_sample_type & u64::from(flag) != 0);
            let count = bytes.u64()?;
            extras.has_branches = count > 0;
            bytes.take(word(abi::PERF_SAMPLE_BRANCH_HW_INDEX))?;
            bytes.take(count.checked_mul(24 + word(abi::PERF_SAMPLE_BRANCH_COUNTERS))?)?;
        }
        if self.has(abi::PERF_SAMPLE_REGS_USER) {
            extras.user_registers = Registers::take(&mut bytes, self.registers[0]);
            extras.user_link = extras.user_registers.and_then(|all| all.get(link));
        }
        if self.has(abi::PERF_SAMPLE_STACK_USER)
            && let room @ [_, ..] = bytes.block64()?
        {
            let used = Cursor::new(room, bytes.endian).take(bytes.u64()?)?;
            extras.is_stack_longer = used.len() == room.len();
            extras.user_stack = Some(Cursor::new(used, bytes.endian));
        }
        bytes.take(self.size_of(
            abi::PERF_SAMPLE_WEIGHT
                | abi::PERF_SAMPLE_WEIGHT_STRUCT
                | abi::PERF_SAMPLE_DATA_SRC
                | abi::PERF_SAMPLE_TRANSACTION,
        ))?;
        if self.has(abi::PERF_SAMPLE_REGS_INTR) {
            extras.sampled_link = Registers::take(&mut bytes, self.registers[1])?.get(link);
        }
        Some(())
    }
}

/// A 64-bit task's registers: one word for each bit of the mask.
#[derive(Clone, Copy, Debug)]
struct Registers<'a>(Cursor<'a>, u64);

fn size(mask: u64) -> u64 {
    u64::from(mask.count_ones()) * 8
}

impl<'a> Registers<'a> {
    /// They follow the task's ABI, unless it has none.
    fn take(bytes: &mut Cursor<'a>, mask: u64) -> Option<Self> {
        let task_abi = bytes.u64().filter(|&task_abi| task_abi != 0)?;
        let words = Cursor::new(bytes.take(size(mask))?, bytes.endian);
        (task_abi == u64::from(abi::PERF_SAMPLE_REGS_ABI_64)).then_some(Self(words, mask))
    }

    fn get(self, number: Option<u32>) -> Option<u64> {
        let (Self(mut words, mask), bit) = (self, 1 << number?);
        words.take(size(mask & (bit - 1)))?;
        words.u64().filter(|_| mask & bit != 0)
    }
}
