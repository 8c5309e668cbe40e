//! Follows a recording's tasks and mappings, to say what lay at an address at the time.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::file::{Body, Comm, Frame, Mapping, Metadata, Mode, Record};
use super::kernel_code::Kernel;
use super::symbols::dwarf::Walk;
use super::symbols::{AddressSpace, Hit, Location, Objects, ReturnAddress};
use super::{Place, Site, Warning};

/// The remembered addresses are dropped at this number, since each new process brings new ones.
const MAX_KNOWN: usize = 100_000;

#[derive(Default)]
pub(super) struct Resolver {
    pub(super) objects: Objects,
    pub(super) places: Vec<Place>,
    pub(super) skips_lines: bool,
    pub(super) skips_kernel: bool,
    positions: FxHashMap<Place, usize>,
    names: FxHashMap<u32, Arc<str>>,
    /// Each with its version. A child shares its parent's until either changes.
    spaces: FxHashMap<u32, (u64, Arc<AddressSpace>)>,
    kernel: Kernel,
    kernel_version: u64,
    /// Every change to a space or to the kernel's code takes the next number as its version.
    versions: u64,
    /// By version and address.
    known: FxHashMap<(u64, Frame), Site>,
    return_addresses: FxHashMap<(u64, u64), Option<ReturnAddress>>,
    /// Whether id 0 has turned out to stand for the tasks outside a PID namespace.
    in_namespace: bool,
}

impl Resolver {
    pub(super) fn follow(&mut self, record: &Record<'_>, metadata: &Metadata) {
        self.versions += 1;
        match &record.body {
            Body::Comm(comm) if comm.tid == 0 => {
                self.in_namespace |= comm.is_from_outside(record.origin);
            }
            Body::Fork(task) if task.tid == 0 => {}
            Body::Mapping(mapping) if mapping.pid == 0 => {}
            Body::Comm(comm) => {
                self.names.insert(comm.tid, comm.name.as_str().into());
                if comm.exec {
                    self.spaces.remove(&comm.pid);
                }
            }
            Body::Fork(task) => {
                inherit(&mut self.names, task.parent_tid, task.tid);
                if task.pid != task.parent_pid && !task.preexisting {
                    inherit(&mut self.spaces, task.parent_pid, task.pid);
                }
            }
            Body::Mapping(mapping) if mapping.pid == Mapping::KERNEL_PID => {
                self.kernel.map(mapping);
                self.kernel_version = self.versions;
            }
            Body::Mapping(mapping) if mapping.executable => {
                let mut mapping = mapping.clone();
                // Of several ids for one path, nothing says which is this mapping's.
                if let Some([id]) = metadata.build_ids.get(&mapping.path).map(Vec::as_slice) {
                    mapping.build_id.get_or_insert_with(|| id.clone());
                }
                if !mapping.path.is_absolute() {
                    self.objects.set_release(metadata.os_release.as_deref());
                }
                let (version, space) = self.spaces.entry(mapping.pid).or_default();
                *version = self.versions;
                Arc::make_mut(space).insert(mapping);
            }
            Body::Ksymbol(symbol) => {
                self.kernel.announce(symbol);
                self.kernel_version = self.versions;
            }
            Body::Bpf(event) if !event.unload => {
                self.kernel.load(event.id, metadata);
                self.kernel_version = self.versions;
            }
            _ => {}
        }
    }

    pub(super) fn command(&mut self, tid: u32) -> Arc<str> {
        let unnamed = || format!(":{}", tid.cast_signed()).into();
        match tid {
            0 => self.task_0(),
            _ => self.names.entry(tid).or_insert_with(unnamed).clone(),
        }
    }

    /// In perf's files, the meaning of id 0 is certain only at the end.
    pub(super) fn task_0(&self) -> Arc<str> {
        if self.in_namespace {
            Comm::OUTSIDE
        } else {
            "swapper"
        }
        .into()
    }

    fn version(&self, pid: u32) -> u64 {
        self.spaces.get(&pid).map_or(0, |space| space.0)
    }

    pub(super) fn site(&mut self, pid: u32, at: Frame, metadata: &Metadata) -> Site {
        // The idle task never runs in user space.
        self.in_namespace |= pid == 0 && at.mode == Mode::User && at.address.cast_signed() > 0;
        let key = (
            if at.kernel {
                self.kernel_version
            } else {
                self.version(pid)
            },
            at,
        );
        if let Some(site) = self.known.get(&key) {
            return *site;
        }
        let hit = self.locate(pid, at, metadata);
        let in_program = hit.as_ref().filter(|_| at.kernel && !self.skips_lines);
        let line = in_program.and_then(|hit| self.kernel.line(at.address, hit, metadata));
        let path = hit.as_ref().and_then(|hit| hit.path.clone());
        let offset = hit.as_ref().map_or(0, |hit| hit.offset);
        let place = Place {
            kernel: at.kernel,
            mode: at.mode,
            location: hit.map(|hit| hit.location),
            path,
            line: line.map(Arc::new),
        };
        let place = *self.positions.entry(place).or_insert_with_key(|place| {
            self.places.push(place.clone());
            self.places.len() - 1
        });
        if self.known.len() == MAX_KNOWN {
            self.known.clear();
            self.return_addresses.clear();
        }
        let address = at.address;
        *self.known.entry(key).or_insert(Site {
            address,
            offset,
            place,
        })
    }

    fn locate(&mut self, pid: u32, at: Frame, metadata: &Metadata) -> Option<Hit> {
        let object = match at.mode {
            Mode::Kernel if self.skips_kernel => return None,
            Mode::Kernel => return self.kernel.locate(at.address, metadata),
            Mode::User => return self.spaces.get(&pid)?.1.find(at.address, &mut self.objects),
            Mode::Hypervisor => "[hypervisor]",
            Mode::GuestKernel => "[guest.kernel]",
            Mode::GuestUser => "[guest.user]",
        };
        Some(Hit::in_kernel(Location::new(object, None), 0))
    }

    /// Where the user code at `address` has its return address, if a chain needs mending.
    pub(super) fn return_address(&mut self, pid: u32, address: u64) -> Option<ReturnAddress> {
        let (version, space) = self.spaces.get(&pid)?;
        let known = self.return_addresses.entry((*version, address));
        *known.or_insert_with(|| space.return_address(address, &mut self.objects))
    }

    /// Takes `walk` to the caller, and gives the return address.
    pub(super) fn step(&mut self, pid: u32, walk: &mut Walk<'_>) -> Option<u64> {
        self.spaces.get(&pid)?.1.step(walk, &mut self.objects)
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = Warning> {
        let outside = self.in_namespace.then_some(Warning::OutsideTasks);
        (outside.into_iter().chain(self.kernel.warning())).chain(self.objects.warnings())
    }
}

fn inherit<T: Clone>(table: &mut FxHashMap<u32, T>, parent: u32, child: u32) {
    match table.get(&parent).cloned() {
        Some(value) => table.insert(child, value),
        None => table.remove(&child),
    };
}
