//! The source lines of BPF programs, from a recording's program-info and BTF sections.

use std::mem::offset_of;

use libbpf_rs::libbpf_sys::bpf_prog_info as Info;
use rustc_hash::FxHashMap;

use super::bytes::{Cursor, text};

/// A line of a BPF program's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct SourceLine {
    /// The file's path, as the compiler knew it.
    pub file: String,
    /// The line's number, from 1.
    pub number: u32,
    /// The line itself, without its indentation.
    pub text: String,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Lines {
    programs: FxHashMap<u32, Program>,
    /// The string section of each BTF object.
    strings: FxHashMap<u32, Vec<u8>>,
}

#[derive(Clone, Debug)]
struct Program {
    btf: u32,
    functions: Vec<u64>,
    /// By address: the offsets of the file's name and of the text, and the number.
    lines: Vec<(u64, [u32; 3])>,
}

fn at(mut bytes: Cursor<'_>, offset: u64) -> Option<Cursor<'_>> {
    bytes.take(offset).map(|_| bytes)
}

impl Program {
    /// `present` has one of perf's bits for each array in `data`. The pointers are offsets there.
    fn parse(info: Cursor<'_>, present: u64, data: Cursor<'_>) -> Option<Self> {
        const ADDRESSES_AND_LINES: u64 = 1 << 3 | 1 << 6 | 1 << 7;
        let number = |field: usize| at(info, field as u64)?.u32();
        let array = |field: usize, count: usize, size: u32| {
            let length = u64::from(number(count)?) * u64::from(size);
            let bytes = at(data, at(info, field as u64)?.u64()?)?.take(length)?;
            let items = bytes.chunks(size.max(1) as usize);
            Some(items.map(|item| Cursor::new(item, data.endian)))
        };
        (present & ADDRESSES_AND_LINES == ADDRESSES_AND_LINES).then_some(())?;
        let functions = array(
            offset_of!(Info, jited_ksyms),
            offset_of!(Info, nr_jited_ksyms),
            8,
        )?;
        let addresses = array(
            offset_of!(Info, jited_line_info),
            offset_of!(Info, nr_jited_line_info),
            8,
        )?;
        let size = number(offset_of!(Info, line_info_rec_size))?;
        let lines = array(
            offset_of!(Info, line_info),
            offset_of!(Info, nr_line_info),
            size,
        )?;
        let lines = addresses.zip(lines).map(|(mut address, mut line)| {
            let (_instruction, file, text) = (line.u32()?, line.u32()?, line.u32()?);
            // The lowest ten bits are the column.
            Some((address.u64()?, [file, text, line.u32()? >> 10]))
        });
        let mut lines: Vec<_> = lines.collect::<Option<_>>()?;
        lines.sort_by_key(|line| line.0);
        Some(Self {
            btf: number(offset_of!(Info, btf_id))?,
            functions: functions.filter_map(|mut address| address.u64()).collect(),
            lines,
        })
    }
}

impl Lines {
    pub(super) fn add_programs(&mut self, mut bytes: Cursor<'_>) -> Option<()> {
        for _ in 0..bytes.u32()? {
            let (info_size, data_size, present) = (bytes.u32()?, bytes.u32()?, bytes.u64()?);
            let info = Cursor::new(bytes.take(info_size.into())?, bytes.endian);
            let data = Cursor::new(bytes.take(data_size.into())?, bytes.endian);
            let id = at(info, offset_of!(Info, id) as u64)?.u32()?;
            self.programs
                .extend(Program::parse(info, present, data).map(|own| (id, own)));
        }
        Some(())
    }

    pub(super) fn add_btf(&mut self, mut bytes: Cursor<'_>) -> Option<()> {
        for _ in 0..bytes.u32()? {
            let (id, btf) = (bytes.u32()?, Cursor::new(bytes.block32()?, bytes.endian));
            let field = |offset| at(btf, offset)?.u32().map(u64::from);
            let (header, start, length) = (field(4)?, field(16)?, field(20)?);
            self.strings
                .insert(id, at(btf, header + start)?.take(length)?.to_vec());
        }
        Some(())
    }

    /// Where each of a program's functions starts.
    pub(crate) fn functions(&self, program: u32) -> &[u64] {
        self.programs
            .get(&program)
            .map_or(&[], |own| &own.functions)
    }

    /// The line at `address`, in the function that starts at `function`.
    pub(crate) fn find(&self, program: u32, function: u64, address: u64) -> Option<SourceLine> {
        let Program { btf, lines, .. } = self.programs.get(&program)?;
        let last = lines[..lines.partition_point(|line| line.0 <= address)].last();
        // The compiler gives line 0 to code that belongs to no single line.
        let (_, [file, line, number]) = last.filter(|line| line.0 >= function && line.1[2] > 0)?;
        let string = |offset: &u32| Some(text(self.strings.get(btf)?.get(*offset as usize..)?));
        Some(SourceLine {
            file: string(file)?,
            number: *number,
            text: string(line)?.trim().to_owned(),
        })
    }
}
