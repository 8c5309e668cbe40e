//! Follows the recorded kernel's text, modules and generated code.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Warning;
use super::file::{Ksymbol, Mapping, Metadata, SourceLine};
use super::symbols::kallsyms::Kallsyms;
use super::symbols::{AddressSpace, Hit, KernelSymbols, Location, build_id, short_name};

#[derive(Default)]
pub(super) struct Kernel {
    /// BPF programs and other code that KSYMBOL records announce, by address, with its length.
    generated: BTreeMap<u64, (u32, Location)>,
    /// The id of the BPF program that each function start last belonged to.
    programs: FxHashMap<u64, u32>,
    text: Option<Mapping>,
    modules: AddressSpace,
    /// The answers for addresses outside generated code, which do not change.
    known: FxHashMap<u64, Option<Hit>>,
    /// The running kernel's symbols and how far KASLR has moved them, once they are needed.
    running: Option<Result<(KernelSymbols, u64), Warning>>,
}

impl Kernel {
    pub(super) fn announce(&mut self, symbol: &Ksymbol) {
        if symbol.unregister {
            self.generated.remove(&symbol.address);
            self.programs.remove(&symbol.address);
        } else {
            let object = if symbol.bpf { "[bpf]" } else { "[kernel]" };
            let location = Location::new(object, Some(&symbol.name));
            self.generated
                .insert(symbol.address, (symbol.length, location));
        }
    }

    pub(super) fn load(&mut self, program: u32, metadata: &Metadata) {
        let functions = metadata.lines.functions(program).iter();
        self.programs
            .extend(functions.map(|&start| (start, program)));
    }

    /// The source line of `hit`, which is what lies at `address`.
    pub(super) fn line(&self, address: u64, hit: &Hit, metadata: &Metadata) -> Option<SourceLine> {
        let start = address
            .checked_sub(hit.offset)
            .filter(|_| hit.location.symbol.is_some())?;
        metadata
            .lines
            .find(*self.programs.get(&start)?, start, address)
    }

    pub(super) fn warning(&self) -> Option<Warning> {
        self.running.as_ref()?.as_ref().err().cloned()
    }

    pub(super) fn map(&mut self, mapping: &Mapping) {
        self.known.clear();
        if (mapping.path.to_string_lossy()).starts_with(Mapping::KERNEL_NAME) {
            self.text = Some(mapping.clone());
        } else {
            self.modules.insert(mapping.clone());
        }
    }

    pub(super) fn locate(&mut self, address: u64, metadata: &Metadata) -> Option<Hit> {
        if let Some((start, (length, location))) = self.generated.range(..=address).next_back()
            && address - start < u64::from(*length)
        {
            return Some(Hit::in_kernel(location.clone(), address - start));
        }
        if !self.known.contains_key(&address) {
            let found = self.search(address, metadata);
            self.known.insert(address, found);
        }
        self.known[&address].clone()
    }

    fn search(&mut self, address: u64, metadata: &Metadata) -> Option<Hit> {
        let text = self.text.as_ref();
        let running = (self.running).get_or_insert_with(|| running_kernel(text, metadata));
        let running = running.as_ref().ok();
        if let Some(module) = self.modules.mapping_at(address) {
            let object = module_name(&module.path);
            // A module lands elsewhere each time that it is loaded.
            let unmoved = running.filter(|(symbols, shift)| {
                *shift == 0 && symbols.module_start(address) == Some(module.start)
            });
            let found = unmoved.and_then(|(symbols, _)| symbols.find(address));
            let found = found.filter(|found| found.location.object == object);
            return Some(found.unwrap_or(Hit::in_kernel(
                Location {
                    object,
                    symbol: None,
                },
                0,
            )));
        }
        text.filter(|text| address.wrapping_sub(text.start) < text.length)?;
        let found = running.and_then(|(symbols, shift)| symbols.find(address.wrapping_add(*shift)));
        Some(found.unwrap_or_else(|| Hit::in_kernel(Location::new(Mapping::KERNEL_NAME, None), 0)))
    }
}

/// perf names a module by its file, and kallsyms as `[name]`.
fn module_name(path: &Path) -> Arc<str> {
    let name = short_name(path);
    match name.split_once(".ko") {
        Some((stem, _)) => format!("[{}]", stem.replace('-', "_")).into(),
        None => name,
    }
}

fn running_kernel(
    text: Option<&Mapping>,
    metadata: &Metadata,
) -> Result<(KernelSymbols, u64), Warning> {
    let text = text.filter(|text| text.offset != 0);
    let text = text.ok_or(Warning::NoKernelMapping)?;
    let listed = metadata.build_ids.get(Path::new(Mapping::KERNEL_NAME));
    let listed = listed.and_then(|ids| ids.first());
    let same = match (text.build_id.as_ref().or(listed), build_id::of_kernel()) {
        (Some(recorded), Some(actual)) => build_id::matches(recorded, &actual),
        _ => metadata.os_release.as_deref() == rustix::system::uname().release().to_str().ok(),
    };
    if !same && metadata.os_release.is_some() {
        return Err(Warning::OtherKernel);
    }
    let kallsyms = Kallsyms::read();
    let anchor = &text.path.to_string_lossy()[Mapping::KERNEL_NAME.len()..];
    let now = kallsyms
        .address_of(anchor)
        .ok_or(Warning::HiddenAddresses)?;
    let shift = now.wrapping_sub(text.offset);
    // A truncated file no longer names its kernel, so it must lie at the same address.
    if !same && shift != 0 {
        return Err(Warning::OtherKernel);
    }
    Ok((KernelSymbols::of(kallsyms), shift))
}
