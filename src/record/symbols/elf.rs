//! The functions in one ELF file, from its symbol tables and unwind tables.

use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, ReadCache, SectionIndex};

use super::dwarf::{Bytes, Tables};
use super::plt::{self, Callee};
use super::unwind::{ReturnAddress, Unwind};
use crate::record::file::bytes::until_nul;

type Data<'a, 'file> = &'a ReadCache<&'file File>;

/// Its addresses, and its callee's name or else the address of the function that chooses that.
type Stub = (Range<u64>, Result<Vec<u8>, u64>);

#[derive(Debug, Default)]
pub(super) struct Elf {
    pub(super) build_id: Vec<u8>,
    /// Each loaded segment's place in the file, and its address.
    segments: Vec<(Range<u64>, u64)>,
    functions: Vec<Function>,
    /// Symbols without a size, as assembly has them. Each ends with its section at the latest.
    labels: Vec<Function>,
    /// Whether static functions have symbols too.
    has_symtab: bool,
    unwind: Option<Unwind>,
    tables: OnceLock<Tables>,
    stubs: Vec<Stub>,
    /// The string tables, one after the other.
    names: Vec<u8>,
}

#[derive(Debug)]
struct Function {
    start: u64,
    end: u64,
    name: usize,
    binding: u8,
}

/// The function around an address.
pub(super) struct Symbol<'a> {
    pub(super) mangled: &'a [u8],
    pub(super) offset: u64,
    /// Whether it is only the stub that leads to the function.
    pub(super) is_stub: bool,
}

impl Elf {
    /// The build id and the segments alone.
    pub(super) fn read_headers(file: &File) -> Option<Self> {
        let data = ReadCache::new(file);
        Self::headers::<FileHeader64<Endianness>>(&data)
            .or_else(|| Self::headers::<FileHeader32<Endianness>>(&data))
    }

    pub(super) fn read(file: &File, debug: Option<&File>) -> Option<Self> {
        let mut elf = Self::read_headers(file)?;
        for file in [file].into_iter().chain(debug) {
            elf.add_sections::<FileHeader64<Endianness>>(file)
                .or_else(|| elf.add_sections::<FileHeader32<Endianness>>(file));
        }
        elf.functions.sort_by_key(|function| function.start);
        elf.labels.sort_by_key(|label| label.start);
        elf.stubs.sort_by_key(|stub| stub.0.start);
        Some(elf)
    }

    fn headers<H: FileHeader>(data: Data<'_, '_>) -> Option<Self> {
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

    fn add_sections<H: FileHeader<Endian = Endianness>>(&mut self, file: &File) -> Option<()> {
        let data = &ReadCache::new(file);
        let header = H::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let sections = header.sections(endian, data).ok()?;
        // `ReadCache` would keep a second copy of sections that have megabytes.
        let read = |section: &H::SectionHeader| {
            crate::sys::read_part(file, section.file_range(endian).unwrap_or_default())
        };
        let content = |name: &str| -> Option<(u64, Bytes)> {
            let (_, section) = sections.section_by_name(endian, name.as_bytes())?;
            let bytes = read(section).filter(|b| !b.is_empty())?;
            Some((section.sh_addr(endian).into(), bytes.into()))
        };
        if self.unwind.is_none() {
            let (frames, index) = (content(".eh_frame"), content(".eh_frame_hdr"));
            self.unwind = frames.map(|frames| Unwind::new(frames, index, endian, header));
        }
        let stubs = plt::stubs((header.e_machine(endian), endian), &sections, data).into_iter();
        self.stubs.extend(stubs.map(|(place, callee)| match callee {
            Callee::Named(name) => (place, Ok(name.to_vec())),
            Callee::Chosen(resolver) => (place, Err(resolver)),
        }));
        // What is no stub there calls the loader, and perf names it after the section.
        if let Some((start, code)) = content(".plt") {
            self.functions.push(Function {
                start,
                end: start.saturating_add(code.len() as u64),
                name: self.names.len(),
                binding: elf::STB_LOCAL,
            });
            self.names.extend_from_slice(b".plt\0");
        }
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            let table = sections.symbols(endian, data, kind).ok()?;
            let Ok(strings) = sections.section(table.string_section()) else {
                continue;
            };
            self.has_symtab |= kind == elf::SHT_SYMTAB;
            let base = self.names.len();
            (self.names).append(&mut read(strings)?);
            for symbol in table.iter().filter(|symbol| !symbol.is_undefined(endian)) {
                let name = base + symbol.st_name(endian) as usize;
                let is_function = matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC);
                // Names such as `$x` only say that code follows, and RISC-V keeps the assembler's `.L0`.
                let is_label = symbol.st_type() == elf::STT_NOTYPE
                    && !matches!(self.names.get(name), None | Some(0 | b'$' | b'.'));
                let (start, size): (u64, u64) = (
                    symbol.st_value(endian).into(),
                    symbol.st_size(endian).into(),
                );
                if is_function && size > 0 {
                    let end = start.saturating_add(size);
                    self.functions.push(Function {
                        start,
                        end,
                        name,
                        binding: symbol.st_bind(),
                    });
                } else if (is_function || is_label)
                    && let Ok(section) =
                        sections.section(SectionIndex(symbol.st_shndx(endian).into()))
                    && section.sh_flags(endian).into() & u64::from(elf::SHF_EXECINSTR) != 0
                {
                    let end = match size {
                        0 => (section.sh_addr(endian).into())
                            .saturating_add(section.sh_size(endian).into()),
                        _ => start.saturating_add(size),
                    };
                    self.labels.push(Function {
                        start,
                        end,
                        name,
                        binding: symbol.st_bind(),
                    });
                }
            }
        }
        Some(())
    }

    fn address_of(&self, offset: u64) -> Option<u64> {
        let (place, base) = self.segments.iter().find(|s| s.0.contains(&offset))?;
        base.checked_add(offset - place.start)
    }

    /// The function at an offset in the file.
    pub(super) fn function_at(&self, offset: u64) -> Option<Symbol<'_>> {
        let address = self.address_of(offset)?;
        let stub = self.stubs[..self.stubs.partition_point(|stub| stub.0.start <= address)].last();
        let Some((place, callee)) = stub.filter(|stub| address < stub.0.end) else {
            return self.symbol_at(address);
        };
        Some(Symbol {
            mangled: match callee {
                Ok(name) => name,
                Err(resolver) => self.symbol_at(*resolver)?.mangled,
            },
            offset: address - place.start,
            is_stub: true,
        })
    }

    fn symbol_at(&self, address: u64) -> Option<Symbol<'_>> {
        let functions = nearest(&self.functions, address);
        self.name_among(functions, address).or_else(|| {
            let labels = nearest(&self.labels, address);
            let start = labels.first()?.start;
            // Stripped code may lie after a label. Its unwind entry then starts later.
            let unwound = self.unwind.as_ref().and_then(|u| u.function_start(address));
            let reaches = unwound.map_or(self.has_symtab, |function| function <= start)
                && functions.iter().all(|function| function.end <= start);
            self.name_among(labels, address).filter(|_| reaches)
        })
    }

    fn name_among(&self, aliases: &[Function], address: u64) -> Option<Symbol<'_>> {
        let holding = aliases.iter().filter(|function| address < function.end);
        let names = holding.filter_map(|f| Some((f, until_nul(self.names.get(f.name..)?))));
        // The same alias as in perf's reports.
        let (function, mangled) = names.min_by_key(|(function, name)| {
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            let (is_weak, is_local) = (
                function.binding == elf::STB_WEAK,
                function.binding != elf::STB_GLOBAL,
            );
            (
                is_weak,
                is_local,
                underscores,
                std::cmp::Reverse(name.len()),
            )
        })?;
        Some(Symbol {
            mangled,
            offset: address - function.start,
            is_stub: false,
        })
    }

    /// The unwind tables, and the address that they know an offset in the file by.
    pub(super) fn tables_at(&self, offset: u64) -> Option<(&Tables, u64)> {
        let (unwind, base) = (self.unwind.as_ref()?, self.segments.first()?.1);
        let tables = self
            .tables
            .get_or_init(|| Tables::new(base, unwind.sections()));
        // A return address can lie just past its segment.
        let address = self
            .address_of(offset)
            .or_else(|| Some(self.address_of(offset.checked_sub(1)?)? + 1))?;
        Some((tables, address))
    }

    /// Where the code at an offset in the file has its return address, if a chain needs mending.
    pub(super) fn return_address(&self, offset: u64) -> Option<ReturnAddress> {
        self.unwind
            .as_ref()?
            .return_address(self.address_of(offset)?)
    }
}

/// The symbols with the highest start that is not above `address`.
fn nearest(sorted: &[Function], address: u64) -> &[Function] {
    let below = &sorted[..sorted.partition_point(|f| f.start <= address)];
    let start = below.last().map_or(0, |f| f.start);
    &below[below.partition_point(|f| f.start < start)..]
}
