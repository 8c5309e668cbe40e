//! What a file's `.eh_frame` says about an address.

use std::sync::OnceLock;

use framehop::ExplicitModuleSectionInfo;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice,
    FrameDescriptionEntry, RegisterRule, RunTimeEndian, UnwindContext, UnwindSection, Vendor,
    X86_64,
};
use object::read::elf::FileHeader;
use object::{Endian, Endianness, elf};

use super::dwarf::Bytes;

type Slice<'a> = EndianSlice<'a, RunTimeEndian>;

/// arm64 may sign a return address, in the bits above these.
pub(crate) const ADDRESS_BITS: u64 = (1 << 48) - 1;

/// What an s390x function's caller keeps free at the stack pointer.
const S390X_SAVE_AREA: i64 = 160;

/// Where the innermost function has its return address, if the kernel's chain is wrong about that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReturnAddress {
    /// It has no frame, so the chain leads past its caller, which is in the link register.
    LinkRegister,
    /// Likewise, but that is this many bytes above x86-64's stack pointer.
    Stack(u64),
    /// On ppc64 and riscv64 a chain's second address is the link register. The function has saved
    /// that, so it may be left over from a call that the function made. The function spans this many
    /// bytes before the address, and after it.
    Saved(u32, u32),
    /// ppc64's third address is where a function with a frame saves it, and this one has not.
    Unsaved,
}

impl ReturnAddress {
    /// Mends a chain of user space: where the task is, and then return addresses. `word` gives a
    /// word of the stack by its offset.
    pub(crate) fn mend(
        self,
        chain: &mut Vec<u64>,
        link: Option<u64>,
        word: impl FnOnce(u64) -> Option<u64>,
    ) {
        let caller = match (self, &chain[..]) {
            (Self::LinkRegister, [_, ..]) => link.map(|link| link & ADDRESS_BITS),
            (Self::Stack(offset), [_, ..]) => word(offset),
            (Self::Saved(before, after), &[at, link, ref outer @ ..]) => {
                let own = at.saturating_sub(before.into())..=at.saturating_add(after.into());
                if own.contains(&link) || outer.first() == Some(&link) {
                    chain.remove(1);
                }
                None
            }
            (Self::Unsaved, [_, _, _, ..]) => {
                chain.remove(2);
                None
            }
            _ => None,
        };
        if let Some(caller) = caller.filter(|caller| *caller != 0 && chain.get(1) != Some(caller)) {
            chain.insert(1, caller);
        }
    }
}

#[derive(Debug)]
pub(super) struct Unwind {
    frames: Bytes,
    /// `.eh_frame_hdr`, which static programs may lack.
    header: Bytes,
    /// The addresses of those two.
    starts: [u64; 2],
    /// In its place, each entry's start address and offset.
    index: OnceLock<Vec<(u64, usize)>>,
    bases: BaseAddresses,
    endian: RunTimeEndian,
    address_size: u8,
    machine: u16,
}

impl Unwind {
    /// Takes the address and the content of `.eh_frame` and of `.eh_frame_hdr`.
    pub(super) fn new(
        frames: (u64, Bytes),
        header: Option<(u64, Bytes)>,
        endian: Endianness,
        file: &impl FileHeader<Endian = Endianness>,
    ) -> Self {
        let header = header.unwrap_or_default();
        let bases = BaseAddresses::default();
        Self {
            bases: bases.set_eh_frame(frames.0).set_eh_frame_hdr(header.0),
            starts: [frames.0, header.0],
            frames: frames.1,
            header: header.1,
            index: OnceLock::new(),
            endian: if endian.is_big_endian() {
                RunTimeEndian::Big
            } else {
                RunTimeEndian::Little
            },
            machine: file.e_machine(endian),
            address_size: if file.is_type_64() { 8 } else { 4 },
        }
    }

    pub(super) fn sections(&self) -> ExplicitModuleSectionInfo<Bytes> {
        let range =
            |start: u64, bytes: &Bytes| Some(start..start.saturating_add(bytes.len() as u64));
        ExplicitModuleSectionInfo {
            eh_frame_svma: range(self.starts[0], &self.frames),
            eh_frame: Some(self.frames.clone()),
            eh_frame_hdr_svma: range(self.starts[1], &self.header),
            eh_frame_hdr: Some(self.header.clone()).filter(|header| !header.is_empty()),
            ..Default::default()
        }
    }

    fn section(&self) -> EhFrame<Slice<'_>> {
        let mut section = EhFrame::new(&self.frames, self.endian);
        section.set_address_size(self.address_size);
        section.set_vendor(Vendor::AArch64);
        section
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Slice<'_>>> {
        let (section, bases, cie) = (self.section(), &self.bases, EhFrame::cie_from_offset);
        if let Ok(header) =
            EhFrameHdr::new(&self.header, self.endian).parse(bases, self.address_size)
            && let Some(table) = header.table()
        {
            return table.fde_for_address(&section, bases, address, cie).ok();
        }
        let index = self.index.get_or_init(|| {
            let (mut entries, mut index) = (section.entries(bases), Vec::new());
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(entry) = entry
                    && let Ok(entry) = entry.parse(cie)
                {
                    index.push((entry.initial_address(), entry.offset()));
                }
            }
            index.sort_unstable();
            index
        });
        let (_, offset) = index[..index.partition_point(|entry| entry.0 <= address)].last()?;
        let entry = section.fde_from_offset(bases, EhFrameOffset(*offset), cie);
        entry.ok().filter(|entry| entry.contains(address))
    }

    /// Where the function around `address` starts, whether or not it has a symbol.
    pub(super) fn function_start(&self, address: u64) -> Option<u64> {
        Some(self.entry(address)?.initial_address())
    }

    /// `None` if the kernel's chain is right at `address`, or if the tables do not say.
    pub(super) fn return_address(&self, address: u64) -> Option<ReturnAddress> {
        let (section, mut context) = (self.section(), UnwindContext::new());
        let entry = self.entry(address)?;
        let mut rows = entry.rows(&section, &self.bases, &mut context).ok()?;
        let mut was_saved = false;
        loop {
            let row = rows.next_row().ok()??;
            let rule = row.register(entry.cie().return_address_register());
            if !row.contains(address) {
                was_saved |= matches!(rule, Some(RegisterRule::Offset(_)));
                continue;
            }
            return match (self.machine, rule, row.cfa()) {
                // riscv64's kernel lists the link register only if the frame pointer is sound.
                (
                    elf::EM_AARCH64 | elf::EM_S390 | elf::EM_RISCV,
                    None | Some(RegisterRule::SameValue),
                    _,
                )
                | (
                    elf::EM_S390,
                    _,
                    CfaRule::RegisterAndOffset {
                        offset: S390X_SAVE_AREA,
                        ..
                    },
                ) => Some(ReturnAddress::LinkRegister),
                // Just after the prologue has saved it, the frame pointer is still the caller's.
                (elf::EM_AARCH64, Some(RegisterRule::Offset(_)), _)
                    if !was_saved && row.start_address() == address =>
                {
                    Some(ReturnAddress::LinkRegister)
                }
                (
                    elf::EM_X86_64,
                    Some(RegisterRule::Offset(slot)),
                    &CfaRule::RegisterAndOffset {
                        register: X86_64::RSP,
                        offset,
                    },
                ) => offset
                    .checked_add(slot)?
                    .try_into()
                    .ok()
                    .map(ReturnAddress::Stack),
                (elf::EM_PPC64, _, CfaRule::RegisterAndOffset { offset: 0, .. }) => None,
                (elf::EM_PPC64 | elf::EM_RISCV, Some(RegisterRule::Offset(_)), _) => {
                    let before = (address - entry.initial_address()).try_into().ok()?;
                    let after = (entry.end_address() - address).try_into().ok()?;
                    Some(ReturnAddress::Saved(before, after))
                }
                (elf::EM_PPC64, ..) => Some(ReturnAddress::Unsaved),
                _ => None,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case::leaf(ReturnAddress::LinkRegister, [100, 300, 400], &[100, 200, 300, 400])]
    #[case::caller_is_there(ReturnAddress::LinkRegister, [100, 200, 300], &[100, 200, 300])]
    #[case::after_a_call(ReturnAddress::Saved(20, 8), [100, 92, 200], &[100, 200])]
    #[case::listed_twice(ReturnAddress::Saved(20, 8), [100, 200, 200], &[100, 200])]
    #[case::before_any_call(ReturnAddress::Saved(20, 8), [100, 200, 300], &[100, 200, 300])]
    #[case::leaf_with_a_frame(ReturnAddress::Unsaved, [100, 200, 7], &[100, 200])]
    fn a_chain_is_mended(
        #[case] kept: ReturnAddress,
        #[case] chain: [u64; 3],
        #[case] expected: &[u64],
    ) {
        let mut chain = chain.to_vec();
        kept.mend(&mut chain, Some(200), |_| None);
        assert_eq!(chain, expected);
    }
}
