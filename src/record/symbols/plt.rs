//! The stubs through which a file calls other files. They have no symbols, but each reads a slot
//! whose relocation names the function.

use std::collections::BTreeMap;
use std::ops::Range;

use object::read::elf::{FileHeader, Rela, SectionHeader, SectionTable};
use object::{Endianness, ReadRef, SymbolIndex, elf};

/// What a stub leads to.
#[derive(Clone, Copy)]
pub(super) enum Callee<'a> {
    Named(&'a [u8]),
    /// What the function at this address chooses when the file is loaded.
    Chosen(u64),
}

pub(super) fn stubs<'a, H: FileHeader<Endian = Endianness>, R: ReadRef<'a>>(
    (machine, endian): (u16, Endianness),
    sections: &SectionTable<'a, H, R>,
    data: R,
) -> Vec<(Range<u64>, Callee<'a>)> {
    let slots = |name: &str| {
        let (_, section) = sections.section_by_name(endian, name.as_bytes())?;
        let (relocations, _) = section.rela(endian, data).ok()??;
        let symbols = sections.symbols(endian, data, elf::SHT_DYNSYM).ok()?;
        let slot = |entry: &H::Rela| {
            let callee = match (entry.r_type(endian, false), entry.r_sym(endian, false)) {
                (elf::R_X86_64_RELATIVE, _) => return None,
                (_, 0) => Callee::Chosen(entry.r_addend(endian).into().cast_unsigned()),
                (_, index) => {
                    let symbol = symbols.symbol(SymbolIndex(index as usize)).ok()?;
                    Callee::Named(symbols.symbol_name(endian, symbol).ok()?)
                }
            };
            Some((entry.r_offset(endian).into(), callee))
        };
        Some(relocations.iter().filter_map(slot).collect())
    };
    let code = |name: &str| {
        let (_, section) = sections.section_by_name(endian, name.as_bytes())?;
        let bytes = section.data(endian, data).ok()?;
        let start: u64 = section.sh_addr(endian).into();
        start
            .checked_add(bytes.len() as u64)
            .map(|_| (start, bytes))
    };
    let mut all: BTreeMap<u64, Callee<'a>> = slots(".rela.plt").unwrap_or_default();
    if machine == elf::EM_X86_64 {
        all.extend(
            code(".plt.got")
                .and_then(|_| slots(".rela.dyn"))
                .unwrap_or_default(),
        );
        let tables = [".plt", ".plt.sec", ".plt.got", ".iplt"]
            .into_iter()
            .filter_map(code);
        return tables
            .flat_map(|(start, bytes)| decode_x86(start, bytes, &all))
            .collect();
    }
    let Some((start, bytes)) = code(".plt") else {
        return Vec::new();
    };
    let size = match machine {
        elf::EM_AARCH64 => return decode_arm64(start, bytes, &all),
        elf::EM_RISCV => 16,
        elf::EM_S390 => 32,
        _ => return Vec::new(),
    };
    // These follow the order of their slots, after a header unless the file is static.
    let Some(header @ (0 | 32)) = (bytes.len() as u64).checked_sub(size * all.len() as u64) else {
        return Vec::new();
    };
    let places = (0..).map(|index| start + header + index * size);
    places
        .zip(all.into_values())
        .map(|(at, callee)| (at..at + size, callee))
        .collect()
}

/// A stub starts with `jmp *SLOT(%rip)`, perhaps after `endbr64` and a `bnd` prefix.
fn decode_x86<'a>(
    start: u64,
    code: &[u8],
    slots: &BTreeMap<u64, Callee<'a>>,
) -> Vec<(Range<u64>, Callee<'a>)> {
    let end = start + code.len() as u64;
    let stub = |at: usize| {
        let rest = &code[at..];
        let rest = rest.strip_prefix(b"\xf3\x0f\x1e\xfa").unwrap_or(rest);
        let rest = rest.strip_prefix(b"\xf2").unwrap_or(rest);
        let (distance, rest) = rest.strip_prefix(b"\xff\x25")?.split_first_chunk()?;
        let slot =
            (end - rest.len() as u64).checked_add_signed(i32::from_le_bytes(*distance).into())?;
        // A two-byte `nop` ends the short form.
        let (first, size) = (
            start + at as u64,
            if rest.starts_with(b"\x66\x90") { 8 } else { 16 },
        );
        Some((first..first.saturating_add(size), *slots.get(&slot)?))
    };
    (0..code.len()).step_by(8).filter_map(stub).collect()
}

/// A stub is `adrp x16, PAGE; ldr x17, [x16, OFFSET]` up to `br x17`, perhaps after `bti c`.
fn decode_arm64<'a>(
    start: u64,
    code: &[u8],
    slots: &BTreeMap<u64, Callee<'a>>,
) -> Vec<(Range<u64>, Callee<'a>)> {
    let words: Vec<_> = code
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u32::from_le_bytes)
        .collect();
    let place = |at: usize| start + 4 * at as u64;
    let stub = |at: usize| {
        let &[page, load] = words[at..].first_chunk()?;
        (page & 0x9f00_001f == 0x9000_0010 && load & 0xffc0_03ff == 0xf940_0211).then_some(())?;
        let pages = (page << 8).cast_signed() >> 13 << 2 | (page >> 29 & 3).cast_signed();
        let distance = i64::from(pages) << 12 | i64::from(load >> 10 & 0xfff) << 3;
        let callee = slots.get(&(place(at) & !0xfff).checked_add_signed(distance)?)?;
        let last = words[at..]
            .iter()
            .take(5)
            .position(|&word| word == 0xd61f_0220)?;
        let first = at - usize::from(words[..at].last() == Some(&0xd503_245f));
        Some((place(first)..place(at + last + 1), *callee))
    };
    (0..words.len()).filter_map(stub).collect()
}
