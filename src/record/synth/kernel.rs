//! Where the kernel's text, its modules and BPF's trampolines lie.

use std::cell::OnceCell;
use std::fs;

use crate::record::file::{Ksymbol, Mapping};
use crate::record::symbols::kallsyms::Kallsyms;

/// What synthesis needs of `/proc/kallsyms`. That is slow to read, so it is read on first use.
#[derive(Default)]
pub(in crate::record) struct Listing(OnceCell<Listed>);

struct Listed {
    /// Where the text starts and ends.
    text: Option<(u64, u64)>,
    bpf: Vec<(u64, String)>,
}

impl Listing {
    fn listed(&self) -> &Listed {
        self.0.get_or_init(|| {
            let kallsyms = Kallsyms::read();
            let bpf = kallsyms.split().1.filter(|s| s.module == Some("bpf"));
            Listed {
                text: kallsyms
                    .address_of("_stext")
                    .zip(kallsyms.address_of("_etext")),
                bpf: bpf.map(|s| (s.address, s.name.to_owned())).collect(),
            }
        })
    }

    pub(super) fn bpf_names_at(&self, address: u64) -> impl Iterator<Item = &str> {
        let here = self.listed().bpf.iter().filter(move |s| s.0 == address);
        here.map(|(_, name)| name.as_str())
    }

    /// BPF's code other than programs. The kernel announces each piece as one page long.
    pub(super) fn trampolines(&self) -> impl Iterator<Item = Ksymbol> {
        let bpf = self.listed().bpf.iter();
        bpf.filter(|(_, name)| !name.starts_with("bpf_prog_"))
            .map(|(address, name)| Ksymbol {
                address: *address,
                length: rustix::param::page_size().try_into().unwrap_or(u32::MAX),
                bpf: true,
                unregister: false,
                name: name.clone(),
            })
    }

    /// The kernel's text and its modules. Empty if their addresses are hidden.
    pub(in crate::record) fn mappings(&self) -> Vec<Mapping> {
        let Some((start, end)) = self.listed().text else {
            return Vec::new();
        };
        let mapping = |name: String, start, length, offset| Mapping {
            pid: Mapping::KERNEL_PID,
            start,
            length,
            offset,
            path: name.into(),
            executable: true,
            build_id: None,
        };
        // The offset tells readers where the named symbol lay, whatever KASLR did.
        let name = format!("{}_stext", Mapping::KERNEL_NAME);
        let text = mapping(name, start, end.saturating_sub(start), start);
        // A kernel without modules has no such file.
        let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
        let modules = modules.lines().filter_map(|line| {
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
        [text].into_iter().chain(modules).collect()
    }
}
