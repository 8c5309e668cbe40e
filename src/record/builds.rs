//! Which build of a file each mapping has. One path can stand for several in one recording: a
//! container has its own, and a build replaces programs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io};

use super::file::{Inode, Mapping};
use super::samples::Namer;
use super::symbols::files::{Finder, Found};
use super::symbols::{build_id, cache, vdso};
use super::synth::tasks;

/// Each kept file takes a descriptor.
const MAX_KEPT: usize = 256;
/// Both perf's clock and a file's time can be off by a tick.
const CLOCK_ERROR: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Builds {
    finder: Finder,
    /// For the build-id section: a path's id, if all its mappings had that one.
    by_path: BTreeMap<PathBuf, Option<Vec<u8>>>,
    /// By device, inode and time of change.
    known: HashMap<(u64, u64, SystemTime), Option<Vec<u8>>>,
    vdso: std::sync::OnceLock<Option<Vec<u8>>>,
    /// If builds are to be cached: those that only a running process leads to, by their ids.
    pub(super) kept: Option<HashMap<Vec<u8>, Found>>,
}

impl Builds {
    /// Gives a mapping its file's build id, while the file is still there, or else its version.
    /// `age` is how long ago it was mapped, unless it is known to be mapped still.
    pub(super) fn identify(&mut self, mapping: &mut Mapping, age: Option<Duration>) {
        let mapped = age.and_then(|age| SystemTime::now().checked_sub(age));
        if vdso::is_native(mapping) {
            mapping
                .build_id
                .clone_from(self.vdso.get_or_init(|| build_id::of_file(&vdso::copy()?)));
        } else if let Some(mut inode) = mapping.inode
            && let Ok(found) = self.finder.open(mapping)
            && let Ok(status) = found.file.metadata()
        {
            let key = (status.dev(), status.ino(), changed(&status));
            let id = match self.known.get(&key) {
                Some(id) => id.clone(),
                None => build_id::of_file(&found.file),
            };
            // A second write within the same tick would not change the key.
            if key.2 + CLOCK_ERROR < SystemTime::now() {
                self.known.insert(key, id.clone());
            }
            // This comes after the reading, which a write may have overtaken.
            if mapped.is_some_and(|mapped| may_be_overwritten(&found.file, mapping, mapped)) {
                inode.generation = Inode::OVERWRITTEN;
            } else {
                (inode.generation, mapping.build_id) = (Inode::version(&status), id);
            }
            mapping.inode = Some(inode);
            if let (Some(kept), Some(id)) = (&mut self.kept, &mapping.build_id)
                && found.path != mapping.path
                && kept.len() < MAX_KEPT
            {
                kept.entry(id.clone()).or_insert(found);
            }
        }
        let listed = self.by_path.entry(mapping.path.clone());
        let listed = listed.or_insert_with(|| mapping.build_id.clone());
        listed.take_if(|listed| Some(&*listed) != mapping.build_id.as_ref());
    }

    /// Copies the programs that a finished recording has samples in to the build-id cache.
    pub(super) fn cache_sampled(&mut self, recording: &Path) -> io::Result<()> {
        let Some(kept) = self.kept.take() else {
            return Ok(());
        };
        let mut namer = Namer::default();
        namer.resolver.skips_kernel = true;
        let held = kept
            .iter()
            .map(|(id, found)| Ok((id[..id.len().min(20)].to_vec(), found.try_clone()?)));
        namer
            .resolver
            .objects
            .hold(held.collect::<io::Result<_>>()?);
        namer
            .read::<crate::Error>(recording, |_| Ok(()))
            .map_err(io::Error::other)?;
        let mut done = BTreeSet::new();
        for mapping in namer.resolver.objects.used() {
            if let Ok(found) = namer.resolver.objects.open(&mapping)
                && let Some(id) = build_id::of_file(&found.file)
                && done.insert(id.clone())
            {
                cache::add(&id, &found.file, &found.root, &mapping.path)?;
            }
        }
        Ok(())
    }

    pub(super) fn listed(&self) -> impl Iterator<Item = (&Path, Vec<u8>)> {
        (self.by_path.iter()).filter_map(|(path, id)| Some((path.as_path(), id.clone()?)))
    }
}

/// Unlike the time of the last write, no program can set this back.
fn changed(file: &fs::Metadata) -> SystemTime {
    let since_epoch = Duration::from_secs(file.ctime().try_into().unwrap_or(0));
    UNIX_EPOCH + since_epoch + Duration::from_nanos(file.ctime_nsec().unsigned_abs())
}

/// A short program can end and be overwritten before its record is read. The file's times are too
/// coarse to rule that out for one that was written just before it ran, unless it runs still.
fn may_be_overwritten(file: &fs::File, mapping: &Mapping, mapped: SystemTime) -> bool {
    let is_same = |other: &Mapping| {
        let number = |mapping: &Mapping| mapping.inode.map(|inode| inode.number);
        other.path == mapping.path || number(other) == number(mapping)
    };
    let Ok(status) = file.metadata() else {
        return true;
    };
    let until_now = |start| start..SystemTime::now() + CLOCK_ERROR;
    let written = status.modified().unwrap_or(UNIX_EPOCH);
    until_now(mapped + CLOCK_ERROR).contains(&written)
        || until_now(mapped - CLOCK_ERROR).contains(&changed(&status))
            && !tasks::mappings(mapping.pid).iter().any(is_same)
}
