//! Finds the file that a process has mapped. Its path is not enough: each container has files of
//! its own, and builds replace programs. So every candidate is checked, by build id or by inode.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{fstatfs, makedev};

use super::{build_id, cache, vdso};
use crate::record::buffer::recorded_inode;
use crate::record::file::{Inode, Mapping};
use crate::record::synth::tasks;
use crate::sys;

/// How long the list of mount namespaces is used before `/proc` is read again.
const ROOTS_LIFETIME: Duration = Duration::from_secs(1);

/// Why a mapping's file was not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::record) enum NotFound {
    /// Nothing readable has its path.
    Missing,
    /// Other files have.
    Different,
    /// It was written too close to its mapping to tell which came first, or afterwards.
    Overwritten,
}

#[derive(Debug)]
pub(in crate::record) struct Found {
    pub(in crate::record) file: File,
    /// The path by which it was opened.
    pub(in crate::record) path: PathBuf,
    /// The root folder of the processes that have it.
    pub(in crate::record) root: PathBuf,
}

impl Found {
    pub(in crate::record) fn try_clone(&self) -> std::io::Result<Self> {
        let (file, path, root) = (self.file.try_clone()?, self.path.clone(), self.root.clone());
        Ok(Self { file, path, root })
    }
}

#[derive(Debug, Default)]
pub(in crate::record) struct Finder {
    /// Files that were opened while a path still led to them, by their recorded build ids.
    pub(super) held: HashMap<Vec<u8>, Found>,
    /// Whether a vDSO without a recorded id is not this kernel's.
    pub(super) is_other_kernel: bool,
    /// One root folder for each mount namespace, and when they were listed.
    roots: Option<(Instant, Vec<PathBuf>)>,
}

impl Finder {
    pub(in crate::record) fn open(&mut self, mapping: &Mapping) -> Result<Found, NotFound> {
        let id = mapping.build_id.as_ref();
        let elsewhere = |file: File, path: PathBuf| {
            is_mapped(&file, mapping).then(|| Found {
                file,
                path,
                root: "/".into(),
            })
        };
        let cached = |name| {
            let path = cache::lookup(id?, name)?;
            elsewhere(open_regular(&path)?, path)
        };
        if vdso::is_native(mapping) {
            let own = vdso::copy().filter(|_| id.is_some() || !self.is_other_kernel);
            let own = own.and_then(|file| elsewhere(file, mapping.path.clone()));
            return own
                .or_else(|| cached(cache::VDSO))
                .ok_or(NotFound::Different);
        }
        let held = id.and_then(|id| self.held.get(id)?.try_clone().ok());
        held.map_or_else(|| self.search(mapping), Ok)
            .or_else(|why| cached(cache::PROGRAM).ok_or(why))
    }

    fn search(&mut self, mapping: &Mapping) -> Result<Found, NotFound> {
        let relative = (mapping.path.strip_prefix("/")).map_err(|_| NotFound::Missing)?;
        if mapping
            .inode
            .is_some_and(|inode| inode.generation == Inode::OVERWRITTEN)
        {
            return Err(NotFound::Overwritten);
        }
        let mut failure = NotFound::Missing;
        let mut check = |root: &Path, link: Option<PathBuf>| {
            let by_name = link.is_none();
            let (path, root) = (link.unwrap_or_else(|| root.join(relative)), root.to_owned());
            let file = open_regular(&path)?;
            if by_name {
                failure = NotFound::Different;
            }
            is_mapped(&file, mapping).then_some(Found { file, path, root })
        };
        let mut found = check("/".as_ref(), None);
        // An old record has nothing to check by, and its process id may be another's by now.
        if found.is_none() && (mapping.build_id.is_some() || mapping.inode.is_some()) {
            let process = tasks::folder(mapping.pid);
            let root = process.join("root");
            let (start, end) = (mapping.start, mapping.start.wrapping_add(mapping.length));
            found = check(&root, None)
                // This one opens a deleted file too, but takes CAP_SYS_ADMIN.
                .or_else(|| {
                    check(
                        &root,
                        Some(process.join(format!("map_files/{start:x}-{end:x}"))),
                    )
                })
                // The process may have ended while its container lives.
                .or_else(|| self.roots().iter().find_map(|root| check(root, None)));
        }
        found.ok_or(failure)
    }

    fn roots(&mut self) -> &[PathBuf] {
        self.roots
            .take_if(|(listed, _)| listed.elapsed() > ROOTS_LIFETIME);
        let list = || {
            // The lowest id of a namespace wins, as the likeliest to live on.
            let roots = tasks::processes().into_iter().rev().filter_map(|pid| {
                let process = tasks::folder(pid);
                let (namespace, root) = (
                    fs::read_link(process.join("ns/mnt")).ok()?,
                    process.join("root"),
                );
                Some(((namespace, fs::read_link(&root).ok()?), root))
            });
            let roots: BTreeMap<_, _> = roots.collect();
            (Instant::now(), roots.into_values().collect())
        };
        &self.roots.get_or_insert_with(list).1
    }
}

fn is_mapped(file: &File, mapping: &Mapping) -> bool {
    match (&mapping.build_id, mapping.inode) {
        (Some(recorded), _) => {
            build_id::of_file(file).is_some_and(|id| build_id::matches(recorded, &id))
        }
        (None, Some(inode)) => has_inode(file, inode),
        (None, None) => true,
    }
}

fn has_inode(file: &File, inode: Inode) -> bool {
    /// overlayfs may put a layer's number into the bits above these.
    const NUMBER_BITS: u64 = (1 << 48) - 1;
    let Ok(status) = file.metadata() else {
        return false;
    };
    // On these two, `stat` and a mapping name different devices.
    let kind = fstatfs(file).map(|system| system.f_type);
    let same = if let Ok(libc::OVERLAYFS_SUPER_MAGIC | libc::BTRFS_SUPER_MAGIC) = kind {
        // On many kernels a file that overlayfs has copied up also has two numbers.
        let place = |inode: Inode| (inode.major, inode.minor, inode.number);
        (status.ino() ^ inode.number) & NUMBER_BITS == 0
            || recorded_inode(file).map(place) == Some(place(inode))
    } else {
        (status.dev(), status.ino()) == (makedev(inode.major, inode.minor), inode.number)
    };
    same && match u32::try_from(inode.generation) {
        Ok(0) => true,
        Ok(generation) => sys::inode_generation(file).is_none_or(|now| now == generation),
        Err(_) => inode.generation == Inode::version(&status),
    }
}

/// Opens a path that a recording names, unless that is a device or a pipe.
pub(super) fn open_regular(path: &Path) -> Option<File> {
    let mut options = File::options();
    // A container could put a pipe there between the check and the opening.
    options
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    (path.is_absolute() && path.is_file()).then(|| options.open(path).ok())?
}
