//! Files of the host, each with its path in a guest.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use walkdir::{DirEntry, WalkDir};

use crate::store::files::{normalise, sha256_of};
use kmatrix_model::protocol::{self, Bytes, FilePart};
use kmatrix_model::usage;

/// Copying a project with its build folder stops here.
const MAX_BYTES: u64 = 8 << 30;
const MAX_FILES: usize = 200_000;

#[derive(Clone, Debug, Default, Hash)]
pub struct Payload {
    /// By guest path, which puts each folder before what it holds.
    pub(super) items: BTreeMap<PathBuf, Item>,
    bytes: u64,
}

#[derive(Clone, Debug, Hash)]
pub struct Item {
    pub content: Content,
    pub mode: u32,
}

#[derive(Clone, Debug, Hash)]
pub enum Content {
    Folder,
    Link(PathBuf),
    /// The stamp changes whenever the file does.
    File {
        host: PathBuf,
        bytes: u64,
        stamp: [i64; 4],
    },
}

impl Item {
    pub(super) const FOLDER: Self = Self {
        content: Content::Folder,
        mode: 0o755,
    };

    fn of(entry: &DirEntry) -> Result<Option<Self>> {
        let file = entry.metadata()?;
        let content = if file.is_dir() {
            Content::Folder
        } else if file.is_symlink() {
            Content::Link(entry.path().read_link()?)
        } else if file.is_file() {
            Content::File {
                host: entry.path().into(),
                bytes: file.len(),
                stamp: [
                    file.mtime(),
                    file.mtime_nsec(),
                    file.ctime(),
                    file.ctime_nsec(),
                ],
            }
        } else {
            return Ok(None);
        };
        Ok(Some(Self {
            content,
            mode: file.mode() & 0o7777,
        }))
    }

    pub fn host(&self) -> Option<&Path> {
        match &self.content {
            Content::File { host, .. } => Some(host),
            _ => None,
        }
    }

    fn room(&self) -> u64 {
        match self.content {
            Content::File { bytes, .. } => bytes.next_multiple_of(4096),
            _ => 4096,
        }
    }
}

pub fn bytes_of(path: impl AsRef<std::ffi::OsStr>) -> Bytes {
    path.as_ref().as_bytes().to_vec().into()
}

/// Where `path` leads, through the links that `item_at` knows.
pub(super) fn follow<'a>(
    path: &Path,
    links: u32,
    item_at: &dyn Fn(&Path) -> Option<&'a Item>,
) -> Result<PathBuf> {
    ensure!(links < 40, "its links form a loop");
    path.components().try_fold(PathBuf::new(), |folder, name| {
        let next = normalise(&folder.join(name));
        match item_at(&next).map(|item| &item.content) {
            Some(Content::Link(target)) => follow(&folder.join(target), links + 1, item_at),
            _ => Ok(next),
        }
    })
}

impl Payload {
    /// Adds a file or a folder. `host` itself is followed if it is a link; links below it are kept.
    pub fn add(&mut self, host: &Path, guest: &Path) -> Result<()> {
        self.add_where(host, guest, |_| true)
    }

    pub(super) fn follow(&self, guest: &Path) -> Result<PathBuf> {
        follow(guest, 0, &|path| self.items.get(path))
    }

    /// Makes `guest` lead to a file, through the links that are there and whatever `..` it has.
    pub(super) fn add_behind_links(&mut self, host: &Path, guest: &Path) -> Result<()> {
        for step_back in guest.ancestors().filter(|own| own.ends_with("..")) {
            let folder = self.follow(step_back.parent().unwrap_or(step_back))?;
            if !self.has(&folder) {
                self.insert(folder, Item::FOLDER);
            }
        }
        let place = self.follow(guest)?;
        if self.has(&place) {
            return Ok(());
        }
        self.add(host, &place)
    }

    pub(super) fn add_link(&mut self, guest: &Path, target: &Path) {
        let (content, mode) = (Content::Link(target.into()), 0o777);
        self.insert(guest.into(), Item { content, mode });
    }

    pub fn of_tree(root: &Path) -> Result<Self> {
        let mut payload = Self::default();
        payload.add(root, Path::new("/")).map(|()| payload)
    }

    /// Leaves out what is below `host` and not wanted, and all below that.
    pub fn add_where(
        &mut self,
        host: &Path,
        guest: &Path,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let real = host
            .canonicalize()
            .map_err(|error| usage!("cannot copy {}: {error}", host.display()))?;
        let entries = WalkDir::new(&real).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| entry.depth() == 0 || is_wanted(entry.path())) {
            let entry = entry.map_err(|error| usage!("cannot copy {}: {error}", host.display()))?;
            if let Some(item) = Item::of(&entry)? {
                self.insert(
                    normalise(&guest.join(entry.path().strip_prefix(&real)?)),
                    item,
                );
            } else if entry.depth() == 0 {
                return Err(usage!(
                    "cannot copy {}: it is not a file or a folder",
                    host.display()
                ));
            }
            self.check_limit(0, host)?;
        }
        Ok(())
    }

    /// `others` are the bytes that go to the same guest in another payload.
    pub fn check_limit(&self, others: u64, last_added: &Path) -> Result<()> {
        if self.bytes + others > MAX_BYTES || self.items.len() > MAX_FILES {
            return Err(usage!(
                "with {} the guest's files pass the limit of 8 GiB or {MAX_FILES} files",
                last_added.display()
            ));
        }
        Ok(())
    }

    pub fn extend(&mut self, other: Self) {
        for (guest, item) in other.items {
            self.insert(guest, item);
        }
    }

    fn insert(&mut self, guest: PathBuf, item: Item) {
        self.bytes += item.room();
        self.bytes -= self
            .items
            .insert(guest, item)
            .map_or(0, |replaced| replaced.room());
    }

    /// The part that lies under any of `folders`, and the rest.
    pub fn split(&self, folders: &[&str]) -> [Self; 2] {
        let mut parts = [Self::default(), Self::default()];
        for (guest, item) in &self.items {
            let is_under = folders.iter().any(|folder| guest.starts_with(folder));
            parts[usize::from(!is_under)].insert(guest.clone(), item.clone());
        }
        parts
    }

    /// Each guest path but the folders', with a number that changes whenever its content does.
    pub fn versions(&self) -> Vec<(Bytes, u64)> {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let files = self
            .items
            .iter()
            .filter(|(_, item)| !matches!(item.content, Content::Folder));
        files
            .map(|(guest, item)| (bytes_of(guest), hasher.hash_one(item)))
            .collect()
    }

    /// The folders, and what is at these ascending positions of [`Self::versions`].
    pub fn only(&self, positions: &[usize]) -> Self {
        let (mut part, mut files) = (Self::default(), 0..);
        for (guest, item) in &self.items {
            if matches!(item.content, Content::Folder)
                || files
                    .next()
                    .is_some_and(|at| positions.binary_search(&at).is_ok())
            {
                part.insert(guest.clone(), item.clone());
            }
        }
        part
    }

    /// Stands for the paths, modes and contents, whenever the files were written.
    pub fn content_key(&self) -> Result<String> {
        let items = self.items.iter().map(|(guest, item)| {
            let content = match &item.content {
                Content::Folder => Ok(None),
                Content::Link(target) => Ok(Some(target)),
                Content::File { host, .. } => Err(sha256_of(host)?),
            };
            Ok((guest, item.mode, content))
        });
        Ok(crate::store::cache::key(items.collect::<Result<Vec<_>>>()?))
    }

    /// The room that the files will take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn has(&self, guest: &Path) -> bool {
        self.items.contains_key(guest)
    }

    /// The host's file that goes to `guest`.
    pub fn source_of(&self, guest: &Path) -> Option<&Path> {
        self.items.get(guest)?.host()
    }

    /// The files that could be programs, by their paths on the host and in the guest.
    pub fn executables(&self) -> impl Iterator<Item = (&Path, &Path)> {
        let items = self.items.iter().filter(|(_, item)| item.mode & 0o111 != 0);
        items.filter_map(|(guest, item)| Some((item.host()?, &**guest)))
    }

    /// The outer error is a file's; the inner one is `emit`'s.
    pub fn send(&self, mut emit: impl FnMut(FilePart) -> io::Result<()>) -> Result<io::Result<()>> {
        for (guest, item) in &self.items {
            let (path, mode) = (bytes_of(guest), item.mode);
            let sent = match &item.content {
                Content::Folder => emit(FilePart::Folder { path, mode }),
                Content::Link(target) => emit(FilePart::Symlink {
                    path,
                    target: bytes_of(target),
                }),
                Content::File { host, .. } => {
                    let file =
                        File::open(host).with_context(|| format!("reading {}", host.display()))?;
                    emit(FilePart::Start { path, mode })
                        .and_then(|()| protocol::send_content(file, &mut emit))
                }
            };
            if sent.is_err() {
                return Ok(sent);
            }
        }
        Ok(Ok(()))
    }
}
