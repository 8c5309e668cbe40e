//! The mappings of a user process.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::dwarf::Walk;
use super::{Hit, Location, Objects, ReturnAddress};
use crate::record::file::Mapping;
use crate::record::synth::tasks;

/// The code that one process has mapped.
#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// Pieces that do not overlap, by their start: the end, and the mapping that they are part of.
    pieces: BTreeMap<u64, (u64, Arc<Mapping>)>,
}

impl AddressSpace {
    /// What a running process has mapped now. It is empty if the process has gone.
    pub fn of_process(pid: u32) -> Self {
        let mut space = Self::default();
        for mapping in tasks::mappings(pid) {
            space.insert(mapping);
        }
        space
    }

    /// Adds a mapping, in place of whatever it overlaps.
    pub fn insert(&mut self, mapping: Mapping) {
        let (start, end) = (mapping.start, mapping.start.saturating_add(mapping.length));
        if start == end {
            return;
        }
        let below_end = self.pieces.range(..end).rev();
        let overlapping = below_end.take_while(|(_, piece)| piece.0 > start);
        let overlapping: Vec<_> = overlapping
            .map(|(at, piece)| (*at, piece.clone()))
            .collect();
        for (old_start, (old_end, old)) in overlapping {
            self.pieces.remove(&old_start);
            if old_start < start {
                self.pieces.insert(old_start, (start, old.clone()));
            }
            if old_end > end {
                self.pieces.insert(end, (old_end, old));
            }
        }
        self.pieces.insert(start, (end, Arc::new(mapping)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub(crate) fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let (_, (end, mapping)) = self.pieces.range(..=address).next_back()?;
        (address < *end).then_some(mapping)
    }

    /// The file and function at `address`. `None` if nothing is mapped there.
    pub fn lookup(&self, address: u64, objects: &mut Objects) -> Option<Location> {
        self.find(address, objects).map(|hit| hit.location)
    }

    pub(in crate::record) fn find(&self, address: u64, objects: &mut Objects) -> Option<Hit> {
        let mapping = self.mapping_at(address)?;
        Some(objects.locate(mapping, address, file_offset(mapping, address)))
    }

    /// Takes `walk` to the caller, and gives the return address, if that lies in code.
    pub(in crate::record) fn step(
        &self,
        walk: &mut Walk<'_>,
        objects: &mut Objects,
    ) -> Option<u64> {
        let mapping = self.mapping_at(walk.address - walk.steps.min(1))?;
        let caller = objects.step(mapping, file_offset(mapping, walk.address), walk)?;
        self.mapping_at(caller.checked_sub(1)?).map(|_| caller)
    }

    /// Where the code at `address` has its return address, if a chain needs mending.
    pub(crate) fn return_address(
        &self,
        address: u64,
        objects: &mut Objects,
    ) -> Option<ReturnAddress> {
        let mapping = self.mapping_at(address)?;
        objects.return_address(mapping, file_offset(mapping, address))
    }
}

fn file_offset(mapping: &Mapping, address: u64) -> u64 {
    (address - mapping.start).wrapping_add(mapping.offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(never)]
    fn landmark() -> u32 {
        std::process::id()
    }

    #[test]
    fn names_a_function_of_this_process() {
        let space = AddressSpace::of_process(landmark());
        let address = (landmark as *const ()).addr() as u64 + 1;
        let found = space.lookup(address, &mut Objects::default()).unwrap();
        let symbol = found.symbol.unwrap();
        assert_eq!(&*symbol, concat!(module_path!(), "::landmark"));
    }

    #[test]
    fn a_new_mapping_splits_an_old_one() {
        let mut space = AddressSpace::default();
        for (start, length, path) in [(10, 30, "old"), (20, 10, "new")] {
            space.insert(Mapping {
                start,
                length,
                path: path.into(),
                ..Mapping::default()
            });
        }
        let found = [9, 10, 19, 20, 29, 30, 39, 40].map(|address| {
            space
                .mapping_at(address)
                .map_or("", |m| m.path.to_str().unwrap())
        });
        assert_eq!(found, ["", "old", "old", "new", "new", "old", "old", ""]);
    }
}
