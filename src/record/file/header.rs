//! The start of a file, and the sections that it points to.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use super::bytes::{Cursor, Endian};
use super::metadata::{Metadata, feature};

/// "PERFILE2" to a little-endian machine.
pub(super) const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");
pub(super) const SIZE: u64 = 104;
pub(super) const PIPE_SIZE: u64 = 16;
/// The largest section that is read into memory.
pub(super) const MAX_SECTION: u64 = 64 << 20;

/// A file whose next byte is its first record's.
pub(super) struct Header {
    pub(super) endian: Endian,
    pub(super) metadata: Metadata,
    pub(super) extent: Extent,
    /// Whether feature sections are missing or make no sense.
    pub(super) features_damaged: bool,
}

/// How far the records go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Bytes(u64),
    /// Pipe mode: to the end of the input.
    Stream,
    /// To the end of the file, because the writer never filled in the size.
    Unfinished,
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

fn damaged() -> io::Error {
    invalid("its header is cut short or damaged")
}

pub(super) fn read(file: &mut File) -> io::Result<Header> {
    let mut start = Vec::new();
    file.take(PIPE_SIZE).read_to_end(&mut start)?;
    let endian = [Endian::Little, Endian::Big]
        .into_iter()
        .find(|&endian| Cursor::new(&start, endian).u64() == Some(MAGIC))
        .ok_or_else(|| invalid(other_kind(&start)))?;
    let size = Cursor::new(&start[8..], endian).u64().ok_or_else(damaged)?;
    let mut header = Header {
        endian,
        metadata: Metadata::default(),
        extent: Extent::Stream,
        features_damaged: false,
    };
    if size == PIPE_SIZE {
        return Ok(header);
    }
    let status = file.metadata()?;
    if !status.is_file() {
        return Err(invalid(
            "it was not recorded in pipe mode, so it must be read from a file",
        ));
    }
    let sections = Sections {
        file,
        length: status.len(),
        endian,
    };
    let data_start = sections.read_into(&mut header)?;
    file.seek(SeekFrom::Start(data_start))?;
    Ok(header)
}

fn other_kind(start: &[u8]) -> &'static str {
    match start {
        [] => "it is empty",
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] => {
            "it is a compressed archive, not a perf.data file; unpack it first"
        }
        _ if start.starts_with(b"PERFFILE") => "it has the perf.data format of before Linux 3.4",
        _ => "it is not a perf.data file (those begin with PERFILE2)",
    }
}

struct Sections<'a> {
    file: &'a File,
    length: u64,
    endian: Endian,
}

impl Sections<'_> {
    fn at(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        (size <= MAX_SECTION).then(|| crate::sys::read_part(self.file, (offset, size)))?
    }

    /// Returns where the records start.
    fn read_into(&self, header: &mut Header) -> io::Result<u64> {
        let fixed = self.at(0, SIZE).ok_or_else(damaged)?;
        let mut fixed = Cursor::new(&fixed[16..], self.endian);
        let mut word = || fixed.u64().unwrap_or_default();
        let (entry_size, attrs_start, attrs_size) = (word(), word(), word());
        let (data_start, data_size) = (word(), word());
        let (_, _, features) = (word(), word(), word());
        let attrs = self.at(attrs_start, attrs_size).ok_or_else(damaged)?;
        self.events(&attrs, entry_size, &mut header.metadata)
            .ok_or_else(damaged)?;
        if features & (1 << feature::DIRECTORY) != 0 {
            return Err(invalid(
                "it is part of a recording made with --threads; join that with `perf inject`",
            ));
        }
        let data_end = data_start.checked_add(data_size).ok_or_else(damaged)?;
        if data_size == 0 {
            header.extent = Extent::Unfinished;
            return Ok(data_start.min(self.length));
        }
        header.extent = Extent::Bytes(data_size);
        for (position, number) in (0..).zip((0..64).filter(|bit| features >> bit & 1 != 0)) {
            let entry = data_end.saturating_add(position * 16);
            let read = self.feature(number, entry, &mut header.metadata);
            header.features_damaged |= read.is_none();
        }
        Ok(data_start.min(self.length))
    }

    fn events(&self, attrs: &[u8], entry_size: u64, metadata: &mut Metadata) -> Option<()> {
        let mut entries = Cursor::new(attrs, self.endian);
        // Entries could all point at the same large array.
        let mut budget = MAX_SECTION.min(self.length);
        while !entries.rest.is_empty() {
            let attr = entries.take(entry_size.checked_sub(16)?)?;
            let (offset, size) = (entries.u64()?, entries.u64()?);
            budget = budget.checked_sub(size)?;
            let ids = self.at(offset, size)?;
            let cursor = |bytes| Cursor::new(bytes, self.endian);
            metadata.add_event(cursor(attr), cursor(&ids))?;
        }
        (!metadata.events.is_empty()).then_some(())
    }

    fn feature(&self, number: u8, entry: u64, metadata: &mut Metadata) -> Option<()> {
        let entry = self.at(entry, 16)?;
        let mut entry = Cursor::new(&entry, self.endian);
        let (offset, size) = (entry.u64()?, entry.u64()?);
        if !feature::READ.contains(&number) {
            return (offset.checked_add(size)? <= self.length).then_some(());
        }
        metadata.add_feature(number, Cursor::new(&self.at(offset, size)?, self.endian))
    }
}
