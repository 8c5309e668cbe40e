//! The running kernel's functions.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use super::kallsyms::Kallsyms;
use super::{Hit, Location};
use crate::record::file::Mapping;
use crate::record::synth::kernel::loaded_modules;
use crate::record::synth::programs::Programs;

/// No function is this long, so an address further than this from any symbol belongs to none.
const MAX_FUNCTION: u64 = 1 << 20;

/// The functions of the running kernel, its modules and its BPF programs.
#[derive(Clone, Debug, Default)]
pub struct KernelSymbols {
    own: Kallsyms,
    others: Vec<(u64, Location)>,
    modules: Vec<Mapping>,
    /// The length of each BPF function, by its address. kallsyms has no lengths.
    programs: OnceLock<BTreeMap<u64, u32>>,
}

impl KernelSymbols {
    /// Reads `/proc/kallsyms`.
    pub fn load() -> Self {
        Self::of(Kallsyms::read())
    }

    pub(in crate::record) fn of(own: Kallsyms) -> Self {
        let others = own.others().filter(|symbol| symbol.is_code).map(|symbol| {
            let object = format!("[{}]", symbol.module.unwrap_or("kernel"));
            (symbol.address, Location::new(&object, Some(symbol.name)))
        });
        let mut others: Vec<_> = others.collect();
        others.sort_by_key(|entry| entry.0);
        Self {
            own,
            others,
            modules: loaded_modules(),
            programs: OnceLock::new(),
        }
    }

    /// Whether no symbol is known, as when the kernel hides its addresses.
    pub fn is_empty(&self) -> bool {
        self.own.at_or_below(u64::MAX).is_none()
    }

    /// The address of a symbol of the kernel proper.
    pub(crate) fn address_of(&self, name: &str) -> Option<u64> {
        self.own.address_of(name)
    }

    /// Where the module around `address` starts.
    pub(in crate::record) fn module_start(&self, address: u64) -> Option<u64> {
        let mut modules = self.modules.iter();
        let module = modules.find(|module| address.wrapping_sub(module.start) < module.length)?;
        Some(module.start)
    }

    /// The function that holds `address`.
    pub fn lookup(&self, address: u64) -> Option<Location> {
        self.find(address).map(|hit| hit.location)
    }

    pub(in crate::record) fn find(&self, address: u64) -> Option<Hit> {
        let after = self.others.partition_point(|entry| entry.0 <= address);
        let other = self.others[..after].last();
        let own = self.own.at_or_below(address);
        match other {
            Some((start, location)) if own.as_ref().is_none_or(|own| own.address < *start) => {
                (self.reaches(*start, location, address))
                    .then(|| Hit::in_kernel(location.clone(), address - start))
            }
            _ => {
                let own = own.filter(|own| {
                    let marks_an_end = matches!(own.name, "_etext" | "_einittext");
                    own.is_code && !marks_an_end && address - own.address < MAX_FUNCTION
                });
                own.map(|own| {
                    Hit::in_kernel(
                        Location::new(Mapping::KERNEL_NAME, Some(own.name)),
                        address - own.address,
                    )
                })
            }
        }
    }

    /// Whether a symbol outside the kernel's text reaches `address`. The code that was there may
    /// have been unloaded.
    fn reaches(&self, start: u64, location: &Location, address: u64) -> bool {
        let module = self
            .module_start(start)
            .filter(|_| &*location.object != "[bpf]");
        if module.is_some() {
            return self.module_start(address) == module;
        }
        let length = match &location.symbol {
            Some(name) if name.starts_with("bpf_prog_") => {
                let lengths = self.programs.get_or_init(Programs::function_lengths);
                lengths.get(&start).map_or(0, |&length| length.into())
            }
            // Trampolines and kprobes' slots take a page at most.
            _ => rustix::param::page_size() as u64,
        };
        address - start < length
    }
}
