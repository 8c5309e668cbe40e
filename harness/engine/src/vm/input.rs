//! The user's input for a guest's command. It is looked at without being taken, and taken only as
//! far as the command has read it, so that the rest stays for the next reader.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, FileTypeExt};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{SpliceFlags, tee};

const CHUNK: usize = 64 << 10;

/// A file, pipe, socket or terminal, as a command's input.
pub struct Input {
    file: File,
    kind: std::fs::FileType,
}

impl Input {
    /// Only what the command reads is taken from `source`, unless that is a device.
    pub fn new(source: OwnedFd) -> io::Result<Self> {
        let file = File::from(source);
        Ok(Self {
            kind: file.metadata()?.file_type(),
            file,
        })
    }

    /// Waits for the next bytes. There are none at the end, or once the other end of `stop` is closed.
    pub(super) fn peek(&self, stop: &io::PipeReader) -> io::Result<Vec<u8>> {
        let (mut file, mut chunk) = (&self.file, vec![0; CHUNK]);
        let mut waits =
            [stop.as_fd(), self.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
        if !waits[0].revents().is_empty() {
            return Ok(Vec::new());
        }
        let length = if self.kind.is_file() {
            self.file.read_at(&mut chunk, file.stream_position()?)?
        } else if self.kind.is_fifo() {
            let (mut copy, to) = io::pipe()?;
            tee(file, to, CHUNK, SpliceFlags::empty())?;
            copy.read(&mut chunk)?
        } else if self.kind.is_socket() {
            recv(file, &mut chunk[..], RecvFlags::PEEK)?.0
        } else {
            // A terminal or another device gives its bytes only once.
            file.read(&mut chunk)?
        };
        chunk.truncate(length);
        Ok(chunk)
    }

    pub(super) fn take(&self, length: usize) -> io::Result<()> {
        if self.kind.is_file() || self.kind.is_fifo() || self.kind.is_socket() {
            io::copy(&mut (&self.file).take(length as u64), &mut io::sink())?;
        }
        Ok(())
    }
}

impl AsFd for Input {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
