//! In a pool's guest, which of the host's files it holds, so that a command finds its own and no others.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The longest tick of the clock that files' times come from.
const TICK: Duration = Duration::from_millis(10);

/// Changes whenever the file does.
type Stamp = (u64, i64, i64);

fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::symlink_metadata(path).ok()?;
    Some((file.ino(), file.ctime(), file.ctime_nsec()))
}

#[derive(Default)]
pub struct Ledger {
    /// The host's versions of the last command's files.
    versions: BTreeMap<PathBuf, u64>,
    /// Whether each took another file's place, and its stamp once it is whole.
    held: BTreeMap<PathBuf, (bool, Option<Stamp>)>,
}

impl Ledger {
    pub fn before_writing(&mut self, path: &Path) {
        self.held
            .entry(path.into())
            .or_insert_with(|| (stamp(path).is_some(), None))
            .1 = None;
    }

    pub fn after_writing(&mut self) {
        let mut has_new = false;
        for (path, (_, own)) in self.held.iter_mut().filter(|(_, held)| held.1.is_none()) {
            (*own, has_new) = (stamp(path), true);
        }
        // A write within the same tick would leave the stamp as it is.
        if has_new {
            std::thread::sleep(TICK);
        }
    }

    /// Removes the files that are not `wanted`, and gives the positions of those that must be sent.
    /// `None` if one of the guest's own files would be missing then.
    pub fn retain(&mut self, wanted: Vec<(PathBuf, u64)>) -> Option<Vec<usize>> {
        let is_current = |(path, version): &(PathBuf, u64)| {
            let held = self.held.get(path).and_then(|held| held.1);
            self.versions.get(path) == Some(version) && held.is_some() && held == stamp(path)
        };
        let missing = (0..wanted.len())
            .filter(|&at| !is_current(&wanted[at]))
            .collect();
        self.versions = wanted.into_iter().collect();
        let others = self
            .held
            .extract_if(.., |path, _| !self.versions.contains_key(path));
        for (path, (has_replaced, _)) in others {
            let _ = fs::remove_file(path);
            if has_replaced {
                return None;
            }
        }
        Some(missing)
    }
}
