//! Cuts bytes into records, and unpacks compressed ones.

use std::io::{self, Read};

use zstd::stream::raw::{Decoder, Operation};

use super::bytes::{Cursor, Endian};

/// Room for several records of the largest size, yet small enough to stay in the CPU's cache.
const CAPACITY: usize = 256 << 10;

/// Bytes that have been read but not yet handed out.
pub(super) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    endian: Endian,
}

pub(super) enum Next<'a> {
    /// A record's type, and all its bytes.
    Record(u32, &'a [u8]),
    /// More input is needed.
    Incomplete,
    /// A size below a header's: nothing says where the next record starts.
    Broken,
}

impl Buffer {
    pub(super) fn new(endian: Endian) -> Self {
        Self {
            bytes: vec![0; CAPACITY],
            start: 0,
            end: 0,
            endian,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub(super) fn next(&mut self) -> Next<'_> {
        let unread = &self.bytes[self.start..self.end];
        let mut header = Cursor::new(unread, self.endian);
        let (Some(kind), _, Some(size)) = (header.u32(), header.u16(), header.u16()) else {
            return Next::Incomplete;
        };
        match unread.get(..size.into()) {
            _ if size < 8 => Next::Broken,
            None => Next::Incomplete,
            Some(record) => {
                self.start += record.len();
                Next::Record(kind, record)
            }
        }
    }

    fn spare(&mut self) -> &mut [u8] {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        &mut self.bytes[self.end..]
    }

    /// Returns false at the end of `input`.
    pub(super) fn fill(&mut self, input: &mut impl Read) -> io::Result<bool> {
        let count = input.read(self.spare())?;
        self.end += count;
        Ok(count > 0)
    }

    /// Moves up to `size` bytes that are no record to `output`. Returns whether all were there.
    pub(super) fn payload(
        &mut self,
        size: u64,
        input: &mut impl Read,
        output: &mut impl io::Write,
    ) -> io::Result<bool> {
        let mut unread = &self.bytes[self.start..self.end];
        let copied = io::copy(&mut (&mut unread).chain(input).take(size), output)?;
        self.start = self.end - unread.len();
        Ok(copied == size)
    }
}

/// All compressed records of a file are pieces of one zstd stream, cut without regard to the
/// records inside.
pub(super) struct Unpacker {
    decoder: Decoder<'static>,
    pub(super) output: Buffer,
}

impl Unpacker {
    pub(super) fn new(endian: Endian) -> io::Result<Self> {
        Ok(Self {
            decoder: Decoder::new()?,
            output: Buffer::new(endian),
        })
    }

    /// Unpacks as much of `input` as fits. Returns false once that has nothing more to give.
    pub(super) fn fill(&mut self, input: &mut &[u8]) -> io::Result<bool> {
        let status = self.decoder.run_on_buffers(input, self.output.spare())?;
        *input = &input[status.bytes_read..];
        self.output.end += status.bytes_written;
        Ok(status.bytes_read + status.bytes_written > 0)
    }
}
