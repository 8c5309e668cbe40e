//! The build-id cache: copies of sampled programs, which keep their names after a rebuild or the end
//! of their container. Its place and its layout are perf's, so each tool reads the other's copies.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Seek};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Component, Path, PathBuf};

use super::{build_id, debug};

pub(super) const PROGRAM: &str = "elf";
pub(super) const VDSO: &str = "vdso";
pub(super) const DEBUG: &str = "debug";

fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("PERF_BUILDID_DIR").filter(|path| !path.is_empty());
    std::path::absolute(
        chosen
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".debug")))?,
    )
    .ok()
}

/// An id as a folder of two digits, and the rest as a name.
pub(super) fn fanned(id: &[u8]) -> String {
    let (first, rest) = id.split_at(id.len().min(1));
    format!("{}/{}", hex::encode(first), hex::encode(rest))
}

pub(super) fn lookup(id: &[u8], name: &str) -> Option<PathBuf> {
    Some(
        folder()?
            .join(".build-id")
            .join(fanned(&id[..id.len().min(20)]))
            .join(name),
    )
}

/// Copies `file`, which was mapped as `path` below `root`, and its debug file.
pub(in crate::record) fn add(id: &[u8], file: &File, root: &Path, path: &Path) -> io::Result<()> {
    let cache = folder().ok_or_else(|| io::Error::other("there is no home folder"))?;
    let short = &id[..id.len().min(20)];
    let link = cache.join(".build-id").join(fanned(short));
    let mut folders = DirBuilder::new();
    folders.recursive(true).mode(0o700);
    if !link.exists() {
        let parts = path
            .components()
            .filter(|part| matches!(part, Component::Normal(_)));
        let place = parts.collect::<PathBuf>().join(hex::encode(short));
        folders.create(cache.join(&place))?;
        folders.create(link.with_file_name(""))?;
        // Its folder may have been removed. If another recorder is first, its link is as good.
        let _ = fs::remove_file(&link);
        symlink(Path::new("../..").join(place), &link)
            .or_else(|error| fs::metadata(&link).map(drop).or(Err(error)))?;
    }
    let copy = |mut source: &File, name| {
        // perf makes hard links, which change when the program is overwritten.
        let is_whole = |copy: &File| build_id::of_file(copy).as_deref() == Some(id);
        let size = source.metadata()?.len();
        // A stripped build has the same id.
        if File::open(link.join(name))
            .is_ok_and(|old| is_whole(&old) && old.metadata().is_ok_and(|old| old.len() >= size))
        {
            return Ok(());
        }
        let mut new = tempfile::NamedTempFile::new_in(&link)?;
        source.rewind()?;
        io::copy(&mut source, new.as_file_mut())?;
        if is_whole(new.as_file()) {
            new.persist(link.join(name))?;
        }
        io::Result::Ok(())
    };
    copy(file, if path.is_absolute() { PROGRAM } else { VDSO })?;
    let installed = Path::new("/").join(debug::BY_BUILD_ID);
    let found = debug::find(file, root, path).filter(|found| !found.1.starts_with(installed));
    found.map_or(Ok(()), |(file, _)| copy(&file, DEBUG))
}
