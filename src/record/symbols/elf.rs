//! The functions in one ELF file. Only its headers and symbol tables are read.

use std::fmt::Write;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, ReadCache};

use crate::record::file::bytes::until_nul;

type Data<'a> = &'a ReadCache<File>;

#[derive(Debug, Default)]
pub(super) struct Elf {
    pub(super) build_id: Vec<u8>,
    /// Each loaded segment's place in the file, and its address.
    segments: Vec<(Range<u64>, u64)>,
    functions: Vec<Function>,
    /// The string tables, one after the other.
    names: Vec<u8>,
}

#[derive(Debug)]
struct Function {
    start: u64,
    size: u64,
    name: usize,
}

impl Elf {
    /// The build id and the segments alone.
    pub(super) fn read_headers(file: File) -> Option<Self> {
        let data = ReadCache::new(file);
        Self::headers::<FileHeader64<Endianness>>(&data)
            .or_else(|| Self::headers::<FileHeader32<Endianness>>(&data))
    }

    pub(super) fn read(path: &Path) -> Option<Self> {
        let mut elf = Self::read_headers(open_regular(path)?)?;
        let debug = debug_file(&elf.build_id);
        for data in [Some(path), debug.as_deref()]
            .into_iter()
            .flatten()
            .filter_map(open_regular)
            .map(ReadCache::new)
        {
            elf.add_functions::<FileHeader64<Endianness>>(&data)
                .or_else(|| elf.add_functions::<FileHeader32<Endianness>>(&data));
        }
        elf.functions.sort_by_key(|function| function.start);
        Some(elf)
    }

    fn headers<H: FileHeader>(data: Data<'_>) -> Option<Self> {
        let header = H::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let mut elf = Self::default();
        for segment in header.program_headers(endian, data).ok()? {
            if segment.p_type(endian) == elf::PT_LOAD {
                let (offset, size) = segment.file_range(endian);
                let place = offset..offset.saturating_add(size);
                elf.segments.push((place, segment.p_vaddr(endian).into()));
            }
            let notes = segment.notes(endian, data).ok().flatten();
            for note in notes.into_iter().flatten().map_while(Result::ok) {
                if (note.name(), note.n_type(endian)) == (elf::ELF_NOTE_GNU, elf::NT_GNU_BUILD_ID) {
                    elf.build_id = note.desc().to_vec();
                }
            }
        }
        Some(elf)
    }

    fn add_functions<H: FileHeader>(&mut self, data: Data<'_>) -> Option<()> {
        let header = H::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let sections = header.sections(endian, data).ok()?;
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            let table = sections.symbols(endian, data, kind).ok()?;
            let Ok(strings) = sections.section(table.string_section()) else {
                continue;
            };
            let base = self.names.len();
            (self.names).extend_from_slice(strings.data(endian, data).ok()?);
            let is_function = |symbol: &&H::Sym| {
                matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC)
                    && !symbol.is_undefined(endian)
            };
            let functions = table.iter().filter(is_function).map(|symbol| Function {
                start: symbol.st_value(endian).into(),
                size: symbol.st_size(endian).into(),
                name: base + symbol.st_name(endian) as usize,
            });
            self.functions.extend(functions);
        }
        Some(())
    }

    /// The mangled name of the function at an offset in the file.
    pub(super) fn function_at(&self, offset: u64) -> Option<&[u8]> {
        let (place, base) = self.segments.iter().find(|s| s.0.contains(&offset))?;
        let address = base.checked_add(offset - place.start)?;
        let below = &self.functions[..self.functions.partition_point(|f| f.start <= address)];
        let start = below.last()?.start;
        let aliases = below.iter().rev().take_while(|f| f.start == start);
        // Functions written in assembly often have no size.
        let holding = aliases.filter(|f| f.size == 0 || address - start < f.size);
        let names = holding.filter_map(|f| self.names.get(f.name..).map(until_nul));
        // Of aliases, the shortest is the one that callers know.
        names.min_by_key(|name| name.len())
    }
}

/// Opens a path that a recording names, unless that is a device or a pipe.
pub(in crate::record) fn open_regular(path: &Path) -> Option<File> {
    (path.is_absolute() && path.is_file()).then(|| File::open(path).ok())?
}

/// Where distributions install a stripped file's symbols.
fn debug_file(build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    let mut path = format!("/usr/lib/debug/.build-id/{first:02x}/");
    rest.iter().try_for_each(|b| write!(path, "{b:02x}")).ok()?;
    Some((path + ".debug").into())
}
