//! What kind of program a file of the host is, a script's interpreter, and what an ELF file needs.

use std::ffi::CStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kmatrix_model::arch::Arch;
use object::read::elf::{Dyn, ElfFile64};
use object::{Endianness, Object, ObjectSection, ReadCache, SectionIndex, elf};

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
#[derive(Default)]
pub struct Dynamic {
    pub loader: Option<PathBuf>,
    pub needed: Vec<String>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
}

impl Dynamic {
    /// Nothing for a file that a loader for `arch` would pass over.
    pub fn read(path: &Path, arch: Arch) -> Option<Self> {
        let data = ReadCache::new(File::open(path).ok()?);
        let file = ElfFile64::<Endianness, _>::parse(&data).ok()?;
        if Arch::of_elf(file.architecture()) != Some(arch) {
            return None;
        }
        let loader = file
            .section_by_name(".interp")
            .and_then(|own| own.data().ok());
        let loader = loader.and_then(|text| CStr::from_bytes_until_nul(text).ok()?.to_str().ok());
        let mut dynamic = Self {
            loader: loader.map(PathBuf::from),
            ..Self::default()
        };
        let (endian, sections) = (file.endian(), file.elf_section_table());
        let (entries, names) = sections
            .dynamic(endian, &data)
            .ok()?
            .unwrap_or((&[], SectionIndex(0)));
        let names = sections.strings(endian, &data, names).ok()?;
        for entry in entries {
            let bytes = || names.get(entry.val32(endian)?).ok();
            let text = || Some(String::from_utf8_lossy(bytes()?).into());
            match entry.tag32(endian) {
                Some(elf::DT_NEEDED) => dynamic.needed.extend(text()),
                Some(elf::DT_RPATH) => dynamic.rpath = text(),
                Some(elf::DT_RUNPATH) => dynamic.runpath = text(),
                _ => {}
            }
        }
        Some(dynamic)
    }
}
