//! A folder of entries, each made once under a key that names everything it depends on.
//!
//! An entry is built beside its place and renamed into it, so a half-made one is never found.
//! File locks let runs share the cache: one builds while the others wait, and an entry in use
//! cannot be pruned.

mod prune;
mod seal;
mod transfer;

use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use kmatrix_model::keywords;

keywords!(
/// What an entry holds.
#[expect(missing_docs, reason = "each is its folder's name")]
Kind "kind of entry" {
    Download = "downloads",
    Kernel = "kernels",
    Packages = "packages",
    Initramfs = "initramfs",
    Disk = "disks",
    Snapshot = "snapshots",
    Tool = "tools",
    Result = "results",
});

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 8] = [
        Self::Download,
        Self::Kernel,
        Self::Packages,
        Self::Initramfs,
        Self::Disk,
        Self::Snapshot,
        Self::Tool,
        Self::Result,
    ];
}

/// Raise this when an entry's content changes for the same inputs.
const LAYOUT: u32 = 4;

/// The file's name in the entry of a download.
pub const DOWNLOAD: &str = "file";
/// In the entry of a kernel that kmatrix compiled: what is kept of its build.
pub(crate) const BUILD_TREE: &str = "tree";

/// Downloads, and all that is made from them. Any number of runs can share it.
pub struct Cache {
    root: PathBuf,
    /// The size in bytes that it is kept under.
    pub limit: u64,
    grew: AtomicBool,
}

/// A folder in the cache, safe from pruning for as long as this value lives.
#[derive(Debug)]
pub struct Entry {
    path: PathBuf,
    _in_use: File,
}

impl Entry {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }
}

impl Cache {
    pub(crate) fn at(root: &Path, limit: u64) -> Result<Self> {
        let root = fs::create_dir_all(root)
            .and_then(|()| root.canonicalize())
            .with_context(|| {
                format!(
                    "cannot use {} as the cache; set KMATRIX_CACHE",
                    root.display()
                )
            })?;
        Ok(Self {
            root,
            limit,
            grew: AtomicBool::new(false),
        })
    }

    /// Its folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    fn place(&self, kind: Kind, key: &str) -> PathBuf {
        self.root.join(kind.to_string()).join(key)
    }

    /// A damaged entry is not found. A download is checked by its hash instead, where it is used.
    pub(crate) fn find(&self, kind: Kind, key: &str) -> Option<Entry> {
        let path = self.place(kind, key);
        let folder = File::open(&path).ok()?;
        folder.lock_shared().ok()?;
        // It may have been pruned while the lock was awaited.
        let entry = Entry {
            path,
            _in_use: folder.try_clone().ok()?,
        };
        let is_whole = || kind == Kind::Download || seal::is_whole(&entry.path);
        (is_still_at(&folder, &entry.path) && is_whole()).then(|| {
            let _ = folder.set_modified(SystemTime::now());
            entry
        })
    }

    /// Returns the entry, after calling `build` on an empty folder if it is not there yet.
    pub(crate) fn entry(
        &self,
        kind: Kind,
        key: &str,
        build: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Entry> {
        if let Some(entry) = self.find(kind, key) {
            return Ok(entry);
        }
        let path = self.place(kind, key);
        let _builder = lock_builder(&path)
            .with_context(|| format!("writing to the cache at {}", path.display()))?;
        if let Some(entry) = self.find(kind, key) {
            return Ok(entry);
        }
        if path.exists() {
            remove(&path)?;
        }
        let partial = path.with_extension("partial");
        let _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial)?;
        if let Err(error) = build(&partial) {
            let _ = fs::remove_dir_all(&partial);
            return Err(error);
        }
        seal::write(&partial, &path)?;
        let folder = File::open(&partial)?;
        folder.lock_shared()?;
        fs::rename(&partial, &path)?;
        self.grew.store(true, Ordering::Relaxed);
        Ok(Entry {
            path,
            _in_use: folder,
        })
    }

    /// Removes a damaged entry, unless another run has replaced it already.
    pub(crate) fn discard(entry: Entry) -> Result<()> {
        let Entry {
            path,
            _in_use: folder,
        } = entry;
        let _builder = lock_builder(&path)?;
        if is_still_at(&folder, &path) {
            remove(&path)?;
        }
        Ok(())
    }

    /// A turn at something that is not an entry, such as a lock file's update.
    pub(crate) fn exclusive(&self, name: &str) -> Result<File> {
        Ok(lock_builder(&self.root.join(name))?)
    }
}

fn is_still_at(folder: &File, path: &Path) -> bool {
    matches!((folder.metadata(), path.metadata()), (Ok(held), Ok(named)) if held.ino() == named.ino())
}

fn builder_lock_file(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    File::options()
        .create(true)
        .append(true)
        .open(path.with_extension("lock"))
}

fn lock_builder(path: &Path) -> io::Result<File> {
    let lock = builder_lock_file(path)?;
    lock.lock()?;
    Ok(lock)
}

/// Renames first, so that an interrupted removal leaves no half of an entry in its place.
/// The caller holds the builder's lock.
fn remove(path: &Path) -> io::Result<()> {
    let partial = path.with_extension("partial");
    if *path != partial {
        let _ = fs::remove_dir_all(&partial);
        fs::rename(path, &partial)?;
    }
    fs::remove_dir_all(partial)
}

/// A key for these inputs. `Hash` may differ between compilers, which only costs a rebuild.
pub fn key(inputs: impl Hash) -> String {
    struct Inputs(Sha256);
    impl Hasher for Inputs {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }
        fn finish(&self) -> u64 {
            0
        }
    }
    let mut hasher = Inputs(Sha256::new());
    (LAYOUT, inputs).hash(&mut hasher);
    hex::encode(&hasher.0.finalize()[..16])
}

/// Stands for a file's content in a key, where hashing it on every run would be slow.
pub fn file_identity(path: &Path) -> Result<impl Hash + use<>> {
    let file = path
        .metadata()
        .with_context(|| path.display().to_string())?;
    let times = [
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
    ];
    Ok((path.to_owned(), file.ino(), file.len(), times))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    #[test]
    fn an_entry_is_built_once_and_a_failed_build_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path(), 0).unwrap();
        let half_made = |path: &Path| {
            fs::write(path.join("half"), "")?;
            anyhow::bail!("interrupted")
        };
        assert!(cache.entry(Kind::Tool, "a", half_made).is_err());
        assert!(cache.find(Kind::Tool, "a").is_none());

        let builds = AtomicU32::new(0);
        let build = |path: &Path| {
            Ok(fs::write(
                path.join("file"),
                builds.fetch_add(1, Ordering::SeqCst).to_string(),
            )?)
        };
        std::thread::scope(|threads| {
            for _ in 0..8 {
                threads.spawn(|| {
                    let entry = cache.entry(Kind::Tool, "a", build).unwrap();
                    assert_eq!(fs::read_to_string(entry.join("file")).unwrap(), "0");
                    assert!(!entry.join("half").exists());
                });
            }
        });
        assert_eq!(builds.load(Ordering::SeqCst), 1);

        let file = || cache.entry(Kind::Tool, "a", build).unwrap().join("file");
        fs::remove_file(file()).unwrap();
        assert_eq!(
            fs::read_to_string(file()).unwrap(),
            "1",
            "a lost file is made again"
        );
        fs::write(file(), "").unwrap();
        assert_eq!(
            fs::read_to_string(file()).unwrap(),
            "2",
            "and so is a cut one"
        );
    }
}
