//! What kind of program a file of the host is, a script's interpreter, and what an ELF file needs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kmatrix_model::arch::Arch;
use object::read::elf::{Dyn, ElfFile64, ProgramHeader};
use object::{Endianness, Object, ObjectSegment, ReadCache, ReadRef, StringTable, elf};

pub enum Program {
    Elf(object::Architecture),
    /// The programs that its `#!` line runs: one, or `env` and the next.
    Script {
        interpreters: Vec<String>,
        has_crlf: bool,
    },
    Other,
}

/// The words of a script's `#!` line, split as the kernel and `env -S` split them.
pub fn interpreter_line(path: &Path) -> Option<Vec<String>> {
    let mut start = Vec::new();
    File::open(path)
        .ok()?
        .take(256)
        .read_to_end(&mut start)
        .ok()?;
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!")?.lines().next()?.trim();
    let (program, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let arguments = match argument
        .trim()
        .strip_prefix("-S")
        .filter(|_| program.ends_with("/env"))
    {
        Some(words) => shlex::split(words)?,
        None => Vec::from_iter((!argument.is_empty()).then(|| argument.trim().into())),
    };
    Some([vec![program.into()], arguments].concat())
}

impl Program {
    pub fn inspect(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| path.display().to_string())?;
        let mut start = Vec::new();
        // The kernel reads this much of a script.
        (&file).take(256).read_to_end(&mut start)?;
        if let Some(rest) = String::from_utf8_lossy(&start).strip_prefix("#!") {
            let line = rest.split('\n').next().unwrap_or_default();
            let mut words = line
                .split_whitespace()
                .filter(|word| !word.starts_with('-') && !word.contains('='));
            let first = words.next().unwrap_or_default();
            let next = words.next().filter(|_| first.ends_with("/env"));
            let interpreters = [first].into_iter().chain(next).map(String::from).collect();
            return Ok(Self::Script {
                interpreters,
                has_crlf: line.ends_with('\r'),
            });
        }
        let data = ReadCache::new(file);
        Ok(object::File::parse(&data).map_or(Self::Other, |elf| Self::Elf(elf.architecture())))
    }
}

/// What an ELF file asks of the loader.
pub struct Dynamic {
    pub loader: Option<PathBuf>,
    pub needed: Vec<String>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
}

impl Dynamic {
    /// Nothing for a file that a loader for `arch` would pass over, or that has no use for one.
    pub fn read(path: &Path, arch: Arch) -> Option<Self> {
        let data = ReadCache::new(File::open(path).ok()?);
        let file = ElfFile64::<Endianness, _>::parse(&data).ok()?;
        if Arch::of_elf(file.architecture()) != Some(arch) {
            return None;
        }
        // The loader knows only segments, and a file need have no sections.
        let (endian, segments) = (file.endian(), file.elf_program_headers());
        let loader = (segments.iter()).find_map(|own| own.interpreter(endian, &data).ok()?);
        let entries = (segments.iter()).find_map(|own| own.dynamic(endian, &data).ok()?)?;
        let values = |tag| {
            let tagged = (entries.iter()).filter(move |own| own.tag32(endian) == Some(tag));
            tagged.map(|own| own.d_val(endian))
        };
        let (address, size) = values(elf::DT_STRTAB).zip(values(elf::DT_STRSZ)).next()?;
        let start = file.segments().find_map(|own| {
            let (offset, length) = own.file_range();
            let within = address
                .checked_sub(own.address())
                .filter(|at| *at < length)?;
            offset.checked_add(within)
        })?;
        // All at once, since `ReadCache` gives up on a string of over 4 KiB.
        let names = StringTable::new(data.read_bytes_at(start, size).ok()?, 0, size);
        let texts = |tag| {
            let all = values(tag).filter_map(|at| names.get(at.try_into().ok()?).ok());
            all.map(|text| String::from_utf8_lossy(text).into_owned())
        };
        Some(Self {
            loader: loader.map(|path| OsStr::from_bytes(path).into()),
            needed: texts(elf::DT_NEEDED).collect(),
            rpath: texts(elf::DT_RPATH).next(),
            runpath: texts(elf::DT_RUNPATH).next(),
        })
    }
}
