//! Where the kernel's text, its modules and BPF's trampolines lie.

use std::cell::LazyCell;
use std::fs;

use crate::record::file::{Ksymbol, Mapping};
use crate::record::symbols::kallsyms::Kallsyms;

/// What synthesis needs of `/proc/kallsyms`. That is slow to read, so it is read on first use.
pub(in crate::record) type LazyKallsyms = LazyCell<Listed>;

pub(in crate::record) struct Listed {
    /// Where the text starts and ends.
    text: Option<(u64, u64)>,
    bpf: Vec<(u64, String)>,
}

impl Listed {
    pub(in crate::record) fn read() -> Self {
        Self::of(&Kallsyms::read())
    }

    fn of(kallsyms: &Kallsyms) -> Self {
        let bpf = kallsyms.others().filter(|s| s.module == Some("bpf"));
        Self {
            text: (kallsyms.address_of("_stext")).zip(kallsyms.address_of("_etext")),
            bpf: bpf.map(|s| (s.address, s.name.to_owned())).collect(),
        }
    }

    pub(super) fn bpf_names_at(&self, address: u64) -> impl Iterator<Item = &str> {
        let here = self.bpf.iter().filter(move |s| s.0 == address);
        here.map(|(_, name)| name.as_str())
    }

    /// BPF's code other than programs. The kernel announces each piece as one page long.
    pub(super) fn trampolines(&self) -> impl Iterator<Item = Ksymbol> {
        let bpf = self.bpf.iter();
        bpf.filter(|(_, name)| !name.starts_with("bpf_prog_"))
            .map(|(address, name)| Ksymbol {
                address: *address,
                length: rustix::param::page_size().try_into().unwrap_or(u32::MAX),
                bpf: true,
                unregister: false,
                name: name.clone(),
            })
    }
}

/// The kernel's text and its modules. Empty if their addresses are hidden.
pub(in crate::record) fn mappings(kallsyms: &LazyKallsyms) -> Vec<Mapping> {
    let unread = || Listed::of(&Kallsyms::read_code()).text;
    let Some((start, end)) = LazyCell::get(kallsyms).map_or_else(unread, |own| own.text) else {
        return Vec::new();
    };
    // The offset tells readers where the named symbol lay, whatever KASLR did.
    let name = format!("{}_stext", Mapping::KERNEL_NAME);
    let text = mapping(name, start, end.saturating_sub(start), start);
    [text].into_iter().chain(loaded_modules()).collect()
}

pub(in crate::record) fn loaded_modules() -> Vec<Mapping> {
    // A kernel without modules has no such file.
    modules(&fs::read_to_string("/proc/modules").unwrap_or_default())
}

fn mapping(name: String, start: u64, length: u64, offset: u64) -> Mapping {
    Mapping {
        pid: Mapping::KERNEL_PID,
        start,
        length,
        offset,
        path: name.into(),
        executable: true,
        ..Mapping::default()
    }
}

/// The modules in the text of `/proc/modules`, the highest first.
fn modules(listed: &str) -> Vec<Mapping> {
    let modules = listed.lines().filter_map(|line| {
        let [name, size, _, _, _, address, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let address = u64::from_str_radix(address.strip_prefix("0x")?, 16).ok()?;
        Some(mapping(format!("[{name}]"), address, size.parse().ok()?, 0))
    });
    // From Linux 6.4 the size includes parts that lie elsewhere, past the next module's start.
    let mut modules: Vec<_> = modules.collect();
    modules.sort_by_key(|module| std::cmp::Reverse(module.start));
    let mut limit = u64::MAX;
    for module in &mut modules {
        module.length = module.length.min(limit - module.start);
        limit = module.start;
    }
    modules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_ends_where_the_next_begins() {
        let listed = "middle 4096 1 top, Live 0xffffffffc0002000\n\
            top 12288 0 - Live 0xffffffffc0008000 (E)\n\
            bottom 20480 0 - Live 0xffffffffc0000000\n";
        let expected = [
            mapping("[top]".into(), 0xffff_ffff_c000_8000, 12288, 0),
            mapping("[middle]".into(), 0xffff_ffff_c000_2000, 4096, 0),
            mapping("[bottom]".into(), 0xffff_ffff_c000_0000, 0x2000, 0),
        ];
        assert_eq!(modules(listed), expected);
    }
}
