//! Finds the separate file that has a stripped program's symbols.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::FileHeader;
use object::{Endianness, ReadCache, elf};

use super::files::open_regular;
use super::{build_id, cache};
use crate::record::file::bytes::until_nul;

pub(super) const BY_BUILD_ID: &str = "usr/lib/debug/.build-id";

/// Looks where gdb does, on the host and below `root`, the folder from which `path` leads to `file`.
pub(super) fn find(file: &File, root: &Path, path: &Path) -> Option<(File, PathBuf)> {
    let id = build_id::of_file(file);
    let link = link::<elf::FileHeader64<_>>(file).or_else(|| link::<elf::FileHeader32<_>>(file));
    let mut names = Vec::from_iter(id.as_deref().map(|id| {
        Path::new(BY_BUILD_ID)
            .join(cache::fanned(id))
            .with_added_extension("debug")
    }));
    let folder = path.parent()?.strip_prefix("/").unwrap_or("".as_ref());
    let mirror = Path::new("usr/lib/debug").join(folder);
    if let Some((name, _)) = &link {
        names.extend([folder, &folder.join(".debug"), &mirror].map(|place| place.join(name)));
    }
    names.push(mirror.join(path.file_name()?).with_added_extension("debug"));
    let candidates = [root, "/".as_ref()]
        .into_iter()
        .flat_map(|root| names.iter().map(|name| root.join(name)));
    // A link often has the program's own name.
    let others = candidates.filter(|own| {
        *own != root.join(folder).join(path.file_name().unwrap_or_default()) && own != path
    });
    let cached = id.as_deref().and_then(|id| cache::lookup(id, cache::DEBUG));
    others.chain(cached).find_map(|path| {
        let candidate = open_regular(&path)?;
        let is_right = match &id {
            Some(_) => build_id::of_file(&candidate) == id,
            None => checksum(&candidate)? == link.as_ref()?.1,
        };
        is_right.then_some((candidate, path))
    })
}

/// The name and the checksum in `.gnu_debuglink`.
fn link<H: FileHeader<Endian = Endianness>>(file: &File) -> Option<(PathBuf, u32)> {
    use object::Endian;
    use object::read::elf::SectionHeader;
    let data = &ReadCache::new(file);
    let header = H::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let (_, section) =
        (header.sections(endian, data).ok()?).section_by_name(endian, b".gnu_debuglink")?;
    let (name, sum) = section.data(endian, data).ok()?.split_last_chunk()?;
    let name = Path::new(OsStr::from_bytes(until_nul(name))).file_name()?;
    Some((name.into(), endian.read_u32_bytes(*sum)))
}

fn checksum(file: &File) -> Option<u32> {
    let (mut reader, mut sum) = (BufReader::new(file), crc32fast::Hasher::new());
    while let chunk @ [_, ..] = reader.fill_buf().ok()? {
        let length = chunk.len();
        sum.update(chunk);
        reader.consume(length);
    }
    Some(sum.finalize())
}
