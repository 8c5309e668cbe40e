//! Which build of a file each mapping has. One path can stand for several in one recording: a
//! container has its own, and a build replaces programs.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::file::Mapping;
use super::symbols::{build_id, open_regular};

#[derive(Default)]
pub(super) struct Builds {
    /// The first that each path had, for the build-id section.
    first: BTreeMap<PathBuf, Vec<u8>>,
    /// By device, inode and time of change.
    known: HashMap<(u64, u64, i64, i64), Option<Vec<u8>>>,
}

impl Builds {
    /// Reads the file's id while it is still there. Returns it if the section will not have it.
    pub(super) fn note(&mut self, mapping: &Mapping) -> Option<Vec<u8>> {
        let root = PathBuf::from(format!("/proc/{}/root", mapping.pid));
        // A process that has ended has no root.
        let file = [
            root.join(mapping.path.strip_prefix("/").ok()?),
            mapping.path.clone(),
        ]
        .into_iter()
        .find_map(|path| open_regular(&path))?;
        let status = file.metadata().ok()?;
        let identity = (
            status.dev(),
            status.ino(),
            status.ctime(),
            status.ctime_nsec(),
        );
        let id = self
            .known
            .entry(identity)
            .or_insert_with(|| build_id::of_file(file));
        let id = id.clone()?;
        let first = self.first.entry(mapping.path.clone());
        (*first.or_insert_with(|| id.clone()) != id).then_some(id)
    }

    pub(super) fn first(&self) -> impl Iterator<Item = (&Path, Vec<u8>)> {
        (self.first.iter()).map(|(path, id)| (path.as_path(), id.clone()))
    }
}
