//! Measures the cache and keeps it under its size limit.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use anyhow::Result;

use super::{BUILD_TREE, Cache, Kind, builder_lock_file, remove};

pub struct Stored {
    pub kind: Kind,
    pub path: PathBuf,
    pub bytes: u64,
    last_used: SystemTime,
}

/// The cache's folder may be one that has a `kernels` or `tools` of the user's own. Every key of
/// ours has a hash in it.
fn is_ours(path: &Path) -> bool {
    let is_hash =
        |part: &str| part.len() >= 12 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    name.split('-').any(is_hash)
        && path.extension().is_none_or(|end| end == "partial")
        && path.with_extension("lock").is_file()
}

impl Cache {
    /// The size in bytes of each entry of these kinds.
    pub fn sizes(&self, kinds: &[Kind]) -> Vec<u64> {
        let stored = self
            .stored()
            .into_iter()
            .filter(|entry| kinds.contains(&entry.kind));
        stored.map(|entry| entry.bytes).collect()
    }

    pub(super) fn stored(&self) -> Vec<Stored> {
        let mut stored = Vec::new();
        for kind in Kind::ALL {
            let entries = fs::read_dir(self.root.join(kind.to_string()))
                .into_iter()
                .flatten();
            for entry in entries.flatten().filter(|entry| is_ours(&entry.path())) {
                let Some(folder) = entry.metadata().ok().filter(fs::Metadata::is_dir) else {
                    continue;
                };
                let files = walkdir::WalkDir::new(entry.path()).into_iter().flatten();
                stored.push(Stored {
                    kind,
                    path: entry.path(),
                    bytes: files
                        .filter_map(|file| Some(file.metadata().ok()?.blocks() * 512))
                        .sum(),
                    last_used: folder.modified().unwrap_or(SystemTime::UNIX_EPOCH),
                });
            }
        }
        stored
    }

    /// Removes entries that are not in use, least recently used first, until `limit` bytes are
    /// left. Compiled kernels take longest to make and go next to last. Downloads go last: only they
    /// may be impossible to get again. Returns the bytes freed.
    pub fn prune(&self, kinds: &[Kind], limit: u64) -> Result<u64> {
        let mut stored = self.stored();
        stored.retain(|entry| kinds.contains(&entry.kind));
        stored.sort_by_cached_key(|entry| {
            let is_compiled = entry.kind == Kind::Kernel && entry.path.join(BUILD_TREE).exists();
            (entry.kind == Kind::Download, is_compiled, entry.last_used)
        });
        let total: u64 = stored.iter().map(|entry| entry.bytes).sum();
        let mut freed = 0;
        for entry in stored {
            let is_abandoned = entry.path.extension().is_some();
            if total - freed <= limit && !is_abandoned {
                continue;
            }
            let builder = builder_lock_file(&entry.path)?;
            if builder.try_lock().is_ok()
                && let Ok(folder) = File::open(&entry.path)
                && folder.try_lock().is_ok()
            {
                remove(&entry.path)?;
                freed += entry.bytes;
            }
        }
        Ok(freed)
    }

    /// Costs nothing unless an entry was added since the last call.
    pub(crate) fn enforce_limit(&self) {
        if self.grew.swap(false, Ordering::Relaxed) {
            // A cache that is too large spoils no run.
            let _ = self.prune(&Kind::ALL, self.limit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_unused_entries_go_first_and_downloads_last() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path(), 0).unwrap();
        let entries = [
            (Kind::Download, "deb-0123456789ab"),
            (Kind::Snapshot, "held-0123456789ab"),
            (Kind::Snapshot, "old-0123456789ab"),
            (Kind::Kernel, "new-0123456789ab"),
        ];
        let mut held = Vec::new();
        for (age, (kind, key)) in (0..).zip(entries) {
            let entry = cache
                .entry(kind, key, |path| {
                    Ok(fs::write(path.join("file"), vec![1; 1 << 20])?)
                })
                .unwrap();
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(age);
            File::open(entry.path())
                .unwrap()
                .set_modified(time)
                .unwrap();
            held.extend((key.starts_with("held")).then_some(entry));
        }
        let left = || entries.map(|(kind, key)| cache.place(kind, key).exists());
        cache.prune(&Kind::ALL, 7 << 19).unwrap();
        assert_eq!(left(), [true, true, false, true]);
        cache.prune(&Kind::ALL, 5 << 19).unwrap();
        assert_eq!(left(), [true, true, false, false]);
        cache.prune(&Kind::ALL, 0).unwrap();
        assert_eq!(left(), [false, true, false, false]);
    }

    #[test]
    fn a_compiled_kernel_outlasts_newer_entries() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path(), 0).unwrap();
        let entries = [
            (BUILD_TREE, "old-0123456789ab"),
            ("image", "new-0123456789ab"),
        ];
        for (age, (name, key)) in (0..).zip(entries) {
            let fill = |path: &Path| Ok(fs::write(path.join(name), vec![1; 1 << 20])?);
            let entry = cache.entry(Kind::Kernel, key, fill).unwrap();
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(age);
            File::open(entry.path())
                .unwrap()
                .set_modified(time)
                .unwrap();
        }
        cache.prune(&Kind::ALL, 3 << 19).unwrap();
        let left = entries.map(|(_, key)| cache.place(Kind::Kernel, key).exists());
        assert_eq!(left, [true, false]);
    }

    #[test]
    fn a_folder_that_the_cache_did_not_make_stays() {
        let folder = tempfile::tempdir().unwrap();
        let trees = ["linux-6.12", "mainline"].map(|name| folder.path().join("kernels").join(name));
        for tree in &trees {
            fs::create_dir_all(tree).unwrap();
            fs::write(tree.join("Makefile"), "mine").unwrap();
            fs::write(tree.with_extension("lock"), "").unwrap();
        }
        let cache = Cache::at(folder.path(), 0).unwrap();
        assert_eq!(cache.prune(&Kind::ALL, 0).unwrap(), 0);
        assert!(trees.iter().all(|tree| tree.join("Makefile").exists()));
    }
}
