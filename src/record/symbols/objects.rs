//! The mapped files, each read once.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustc_hash::FxHashMap;

use super::dwarf::{Caches, Tables, Walk};
use super::elf::Elf;
use super::files::{Finder, Found, NotFound};
use super::jit::{self, JitMap};
use super::{Hit, Location, ReturnAddress, debug, vdso};
use crate::record::Warning;
use crate::record::file::Mapping;

/// The symbol tables of files, each read once for all processes.
#[derive(Debug, Default)]
pub struct Objects {
    files: Files,
    demangled: FxHashMap<Vec<u8>, Arc<str>>,
    /// By process, each with its path.
    generated: FxHashMap<u32, Option<(JitMap, Arc<str>)>>,
    caches: Option<Caches>,
}

#[derive(Debug, Default)]
struct Files {
    by_path: FxHashMap<PathBuf, Vec<Object>>,
    finder: Finder,
    /// A file without a build id that was written after this is not the mapped one.
    recorded: Option<SystemTime>,
}

/// One of the files that have had a path.
#[derive(Debug)]
struct Object {
    name: Arc<str>,
    path: Arc<str>,
    /// The first mapping of it.
    mapping: Mapping,
    /// Where it was found, and when it had last been written.
    source: Result<(PathBuf, Option<SystemTime>), NotFound>,
    elf: Option<Elf>,
    /// The answers of its unwind tables, which are slow to ask, by offset.
    return_addresses: FxHashMap<u64, Option<ReturnAddress>>,
}

impl Object {
    fn is_of(&self, mapping: &Mapping) -> bool {
        let own = &self.mapping;
        own.build_id == mapping.build_id
            && (own.build_id.is_some() || own.inode == mapping.inode)
            && vdso::is_native(own) == vdso::is_native(mapping)
    }
}

impl Files {
    fn get(&mut self, mapping: &Mapping) -> &mut Object {
        let known = self.by_path.get(&mapping.path);
        let position = known.and_then(|known| known.iter().position(|o| o.is_of(mapping)));
        let position = position.unwrap_or_else(|| {
            let object = self.read(mapping);
            let known = self.by_path.entry(mapping.path.clone()).or_default();
            known.push(object);
            known.len() - 1
        });
        &mut self.by_path.get_mut(&mapping.path).expect("it was added")[position]
    }

    fn read(&mut self, mapping: &Mapping) -> Object {
        let mut elf = None;
        let source = self
            .finder
            .open(mapping)
            .and_then(|Found { file, path, root }| {
                let written = file.metadata().and_then(|status| status.modified()).ok();
                // `cp` over a file keeps its inode.
                let is_newer = self.recorded.is_some() && written > self.recorded;
                if mapping.build_id.is_none() && is_file(&mapping.path) && is_newer {
                    return Err(NotFound::Different);
                }
                let debug = debug::find(&file, &root, &mapping.path);
                elf = Elf::read(&file, debug.as_ref().map(|found| &found.0));
                Ok((path, written))
            });
        Object {
            name: short_name(&mapping.path),
            path: mapping.path.to_string_lossy().into(),
            mapping: mapping.clone(),
            source,
            elf,
            return_addresses: FxHashMap::default(),
        }
    }
}

impl Objects {
    /// For the mappings of a recording that was last written to at `recorded`.
    pub(in crate::record) fn set_recorded(&mut self, recorded: Option<SystemTime>) {
        self.files.recorded = recorded;
    }

    /// For the mappings of a recording that was made under this release of the kernel.
    pub(in crate::record) fn set_release(&mut self, release: Option<&str>) {
        self.files.finder.is_other_kernel =
            release != rustix::system::uname().release().to_str().ok();
    }

    /// Has these files stand for their build ids.
    pub(in crate::record) fn hold(&mut self, files: HashMap<Vec<u8>, Found>) {
        self.files.finder.held = files;
    }

    /// A mapping of each file that has been asked for.
    pub(in crate::record) fn used(&self) -> Vec<Mapping> {
        let objects = self.files.by_path.values().flatten();
        objects.map(|object| object.mapping.clone()).collect()
    }

    pub(in crate::record) fn open(&mut self, mapping: &Mapping) -> Result<Found, NotFound> {
        self.files.finder.open(mapping)
    }

    pub(super) fn locate(&mut self, mapping: &Mapping, address: u64, in_file: u64) -> Hit {
        if let Some(hit) = self.locate_generated(mapping, address) {
            return hit;
        }
        let Object {
            name, path, elf, ..
        } = self.files.get(mapping);
        let found = elf.as_ref().and_then(|elf| elf.function_at(in_file));
        let symbol = found.as_ref().map(|found| {
            if !self.demangled.contains_key(found.mangled) {
                self.demangled
                    .insert(found.mangled.to_vec(), demangle(found.mangled).into());
            }
            let plain = &self.demangled[found.mangled];
            if found.is_stub {
                format!("{plain}@plt").into()
            } else {
                plain.clone()
            }
        });
        Hit {
            location: Location {
                object: name.clone(),
                symbol,
            },
            offset: found.map_or(0, |found| found.offset),
            path: Some(path.clone()),
        }
    }

    fn locate_generated(&mut self, mapping: &Mapping, address: u64) -> Option<Hit> {
        let pid = jit::is_anonymous(mapping).then_some(mapping.pid)?;
        let read = || JitMap::of_process(pid).map(|(map, path)| (map, path.into()));
        let (map, path) = self.generated.entry(pid).or_insert_with(read).as_ref()?;
        let (symbol, offset) = map.function_at(address).unzip();
        Some(Hit {
            location: Location {
                object: format!("[JIT] tid {pid}").into(),
                symbol,
            },
            offset: offset.unwrap_or(0),
            path: Some(path.clone()),
        })
    }

    /// Takes `walk` from an offset in a mapped file to the caller.
    pub(super) fn step(
        &mut self,
        mapping: &Mapping,
        offset: u64,
        walk: &mut Walk<'_>,
    ) -> Option<u64> {
        let caches = self.caches.get_or_insert_default();
        match self
            .files
            .get(mapping)
            .elf
            .as_ref()
            .and_then(|elf| elf.tables_at(offset))
        {
            Some((tables, address)) => walk.step(tables, address, caches),
            None => walk.step(&Tables::default(), walk.address, caches),
        }
    }

    pub(super) fn return_address(
        &mut self,
        mapping: &Mapping,
        offset: u64,
    ) -> Option<ReturnAddress> {
        let Object {
            elf,
            return_addresses,
            ..
        } = self.files.get(mapping);
        let known = return_addresses.entry(offset);
        *known.or_insert_with(|| elf.as_ref()?.return_address(offset))
    }

    /// For a mapping that has just been made: forgets its file if that has been written since it
    /// was read, or was not found.
    pub(super) fn refresh(&mut self, mapping: &Mapping) {
        self.generated.remove(&mapping.pid);
        let is_current = |object: &Object| {
            object.source.as_ref().is_ok_and(|(path, written)| {
                let now = fs::metadata(path).and_then(|status| status.modified());
                now.is_err() || now.ok() == *written
            })
        };
        if let Some(known) = self.files.by_path.get_mut(&mapping.path) {
            known.retain(|object| !object.is_of(mapping) || is_current(object));
        }
    }

    /// One warning for each path whose file was needed and not found.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = Warning> + use<> {
        let mut failures = BTreeSet::new();
        for (path, objects) in &self.files.by_path {
            let worst = objects
                .iter()
                .filter_map(|o| o.source.as_ref().err().copied())
                .max();
            failures.extend(
                worst
                    .filter(|_| is_file(path))
                    .map(|why| (path.clone(), why)),
            );
        }
        failures.into_iter().map(|(path, why)| match why {
            NotFound::Missing => Warning::MissingFile(path),
            NotFound::Different => Warning::OtherBuild(path),
            NotFound::Overwritten => Warning::Overwritten(path),
        })
    }
}

/// Without hashes, parameters and return types, as in a perf that is built with libiberty.
fn demangle(name: &[u8]) -> String {
    let text = String::from_utf8_lossy(name);
    let rust = rustc_demangle::try_demangle(&text).map(|plain| format!("{plain:#}"));
    let cxx = || {
        let options = cpp_demangle::DemangleOptions::new()
            .no_params()
            .no_return_type();
        // It would take a C function such as `f` for a type, and show a clone's suffix as a remark.
        let stem = text
            .split(['.', '@'])
            .next()
            .filter(|stem| stem.starts_with("_Z"))?;
        cpp_demangle::Symbol::new(stem)
            .ok()?
            .demangle_with_options(&options)
            .ok()
    };
    rust.ok().or_else(cxx).unwrap_or_else(|| text.to_string())
}

/// Memory that no file backs has names such as `[vdso]` and `//anon`.
fn is_file(path: &Path) -> bool {
    path.is_absolute() && !path.as_os_str().as_bytes().starts_with(b"//")
}

pub(in crate::record) fn short_name(path: &Path) -> Arc<str> {
    let name = path.file_name().unwrap_or(path.as_os_str());
    name.to_string_lossy().into()
}
