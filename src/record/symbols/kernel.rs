//! The running kernel's functions.

use super::Location;
use super::kallsyms::{Kallsyms, Sorted};
use crate::record::file::Mapping;

/// No function is this long, so an address further than this from any symbol belongs to none.
const MAX_FUNCTION: u64 = 1 << 20;

/// The functions of the running kernel, its modules and its BPF programs.
#[derive(Clone, Debug, Default)]
pub struct KernelSymbols {
    own: Sorted,
    others: Vec<(u64, Location)>,
}

impl KernelSymbols {
    /// Reads `/proc/kallsyms`.
    pub fn load() -> Self {
        Self::of(&Kallsyms::read())
    }

    pub(in crate::record) fn of(kallsyms: &Kallsyms) -> Self {
        let (own, others) = kallsyms.split();
        let others = others.filter(|symbol| symbol.is_code).map(|symbol| {
            let location = Location {
                object: format!("[{}]", symbol.module.unwrap_or("kernel")).into(),
                symbol: Some(symbol.name.into()),
            };
            (symbol.address, location)
        });
        let mut others: Vec<_> = others.collect();
        others.sort_by_key(|entry| entry.0);
        Self { own, others }
    }

    /// Whether no symbol is known, as when the kernel hides its addresses.
    pub fn is_empty(&self) -> bool {
        self.own.at_or_below(u64::MAX).is_none()
    }

    /// The address of a symbol of the kernel proper.
    pub(crate) fn address_of(&self, name: &str) -> Option<u64> {
        self.own.address_of(name)
    }

    /// The function that holds `address`.
    pub fn lookup(&self, address: u64) -> Option<Location> {
        let after = self.others.partition_point(|entry| entry.0 <= address);
        let other = self.others[..after].last().cloned();
        let own = self.own.at_or_below(address).filter(|own| own.is_code);
        let own = own.map(|own| {
            let location = Location {
                object: Mapping::KERNEL_NAME.into(),
                symbol: Some(own.name.into()),
            };
            (own.address, location)
        });
        let (start, location) = own.max(other)?;
        (address - start < MAX_FUNCTION).then_some(location)
    }
}
