//! Programs and maps that are in the kernel.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use libbpf_rs::{MapCore, MapFlags, MapHandle, ProgramHandle};

use crate::error::{Context, Result};
use crate::sys::bpf::map_info;

/// An object's programs and maps in the kernel. Unless they are pinned, dropping it unloads them.
#[derive(Debug)]
pub struct Loaded {
    pub(super) programs: Vec<Program>,
    pub(super) maps: Vec<Map>,
    /// `None` for reopened pins.
    pub(super) object: Option<libbpf_rs::Object>,
    /// The pins that loading made, for maps with `LIBBPF_PIN_BY_NAME`.
    pub(super) new_pins: Vec<PathBuf>,
}

impl Loaded {
    /// The programs that were loaded.
    pub fn programs(&self) -> &[Program] {
        &self.programs
    }

    /// The maps, including those that hold global variables.
    pub fn maps(&self) -> &[Map] {
        &self.maps
    }

    /// The map with this name.
    pub fn map(&self, name: &str) -> Option<&Map> {
        self.maps.iter().find(|map| map.name == name)
    }

    pub(super) fn remove_new_pins(&self) {
        for pin in &self.new_pins {
            let _ = std::fs::remove_file(pin);
        }
    }
}

/// A loaded program.
#[derive(Debug)]
pub struct Program {
    pub(super) name: String,
    pub(super) section: String,
    pub(super) handle: ProgramHandle,
}

impl Program {
    /// Its function's name, in full.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its section's name.
    pub fn section(&self) -> &str {
        &self.section
    }

    /// The kernel's id for it.
    pub fn id(&self) -> u32 {
        self.handle.id()
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

/// A map of a loaded object.
#[derive(Debug)]
pub struct Map {
    name: String,
    id: u32,
    handle: MapHandle,
}

impl Map {
    pub(super) fn new(name: String, handle: MapHandle) -> Result<Self> {
        let info = map_info(handle.as_fd()).context(format!("query the map {name}"))?;
        let id = info.id;
        Ok(Self { name, id, handle })
    }

    /// Its name, in full.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kernel's id for it.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The value under `key`. For a per-CPU map this is an error.
    pub fn lookup(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let value = self.handle.lookup(key, MapFlags::ANY);
        value.context(format!("read the map {}", self.name))
    }

    /// Sets the value under `key`. For a per-CPU map this is an error.
    pub fn update(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let done = self.handle.update(key, value, MapFlags::ANY);
        done.context(format!("update the map {}", self.name))
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}
