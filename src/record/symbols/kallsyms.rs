//! The text of `/proc/kallsyms`. It has some 150 000 lines, of which few are ever needed, so only
//! those are parsed.

use std::fs::{self, File};
use std::io::Read;

const PATH: &str = "/proc/kallsyms";
/// The digits of an address.
const WIDTH: usize = 2 * size_of::<usize>();

#[derive(Clone, Debug, Default)]
pub(in crate::record) struct Kallsyms {
    /// The kernel's own lines, in the order of their addresses.
    own: String,
    /// Those of modules and generated code, in no order.
    others: String,
}

pub(in crate::record) struct Symbol<'a> {
    pub(in crate::record) address: u64,
    pub(in crate::record) name: &'a str,
    pub(in crate::record) module: Option<&'a str>,
    pub(in crate::record) is_code: bool,
}

impl Kallsyms {
    /// Empty if the kernel has no such file.
    pub(in crate::record) fn read() -> Self {
        Self::of(fs::read_to_string(PATH).unwrap_or_default())
    }

    /// Stops soon after the kernel's own code, since the rest takes the kernel as long again to print.
    pub(in crate::record) fn read_code() -> Self {
        File::open(PATH).map_or_else(|_| Self::default(), |file| Self::up_to_etext(file, 1 << 17))
    }

    fn up_to_etext(mut file: impl Read, step: u64) -> Self {
        const END: &str = " _etext\n";
        let mut own = String::new();
        while let Ok(length @ 1..) = file.by_ref().take(step).read_to_string(&mut own) {
            let start = own.floor_char_boundary(own.len().saturating_sub(length + END.len()));
            if own[start..].contains(END) {
                break;
            }
        }
        Self::of(own)
    }

    fn of(mut own: String) -> Self {
        let first_tab = own.find('\t').unwrap_or(own.len());
        let others = own.split_off(own[..first_tab].rfind('\n').map_or(0, |end| end + 1));
        Self { own, others }
    }

    /// The address of a symbol of the kernel proper, unless it is hidden.
    pub(in crate::record) fn address_of(&self, name: &str) -> Option<u64> {
        let at = self.own.find(&format!(" {name}\n"))?;
        let line = self.own.get(at.checked_sub(WIDTH + 2)?..=at + name.len())?;
        Some(parse(line)?.address)
    }

    pub(in crate::record) fn others(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.others.lines().filter_map(parse)
    }

    /// The kernel's last own symbol at or below `address`, by binary search in the text.
    pub(super) fn at_or_below(&self, address: u64) -> Option<Symbol<'_>> {
        let (mut low, mut high) = (0, self.own.len());
        while low < high {
            let middle = self.own.floor_char_boundary(low.midpoint(high));
            let start = self.own[..middle].rfind('\n').map_or(0, |end| end + 1);
            let (line, _) = self.own[start..].split_once('\n')?;
            match parse(line) {
                Some(symbol) if symbol.address > address => high = start,
                _ => low = start + line.len() + 1,
            }
        }
        let mut below = self.own[..low].lines().rev().map_while(parse).peekable();
        let mut best = below.next()?;
        // The linker's mark for the edge of a section can follow the function that starts there.
        while ["_text_start", "_text_end"]
            .iter()
            .any(|end| best.name.ends_with(end))
            && let Some(alias) = below.next_if(|alias| alias.address == best.address)
        {
            best = alias;
        }
        Some(best)
    }
}

/// Parses `ADDRESS TYPE NAME`, and `\t[MODULE]` after it. A hidden address is 0, and gives `None`.
fn parse(line: &str) -> Option<Symbol<'_>> {
    let (address, rest) = line.split_at_checked(WIDTH)?;
    let (kind, rest) = rest.split_at_checked(3)?;
    let (name, module) = match rest.strip_suffix(']') {
        Some(rest) => rest.split_once("\t[").map(|(n, m)| (n, Some(m)))?,
        None => (rest, None),
    };
    Some(Symbol {
        address: u64::from_str_radix(address, 16).ok().filter(|&a| a != 0)?,
        name,
        module,
        is_code: matches!(kind, " t " | " T " | " w " | " W "),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "0000000000000000 A per_cpu\nffff000000000100 T _text\n\
        ffff000000000200 t a_rather_long_function_name\n\
        ffff000000000200 T __sched_text_start\nffff000000000300 D _etext\n\
        ffff000000009000 t probe\t[virtio]\nffff000000008000 t bpf_prog_0\t[bpf]\n";

    #[test]
    fn finds_symbols_by_name_and_by_address() {
        let kallsyms = Kallsyms::of(TEXT.to_owned());
        let found = ["_text", "_etext", "text", "per_cpu"].map(|name| kallsyms.address_of(name));
        let base = 0xffff_0000_0000_0000;
        assert_eq!(found, [Some(base + 0x100), Some(base + 0x300), None, None]);
        let others = kallsyms.others();
        let others: Vec<_> = others.map(|s| (s.name, s.module.unwrap())).collect();
        assert_eq!(others, [("probe", "virtio"), ("bpf_prog_0", "bpf")]);
        let found = [0xff, 0x100, 0x1ff, 0x200, 0x9000]
            .map(|offset| kallsyms.at_or_below(base + offset).map_or("", |s| s.name));
        let long = "a_rather_long_function_name";
        assert_eq!(found, ["", "_text", "_text", long, "_etext"]);
    }

    #[test]
    fn reading_stops_after_the_code_wherever_a_step_ends() {
        for step in 1..40 {
            let mut rest = TEXT.as_bytes();
            let end = Kallsyms::up_to_etext(&mut rest, step).address_of("_etext");
            assert_eq!(end, Some(0xffff_0000_0000_0300));
            assert!(rest.ends_with(b"bpf_prog_0\t[bpf]\n"));
        }
    }
}
