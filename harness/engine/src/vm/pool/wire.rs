//! What a pool, its keepers and its clients say to each other. All three are one program.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use kmatrix_model::protocol::{Bytes, Command, FilePart, State};
use kmatrix_model::verdict::{Execution, KernelLog, Stream};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

/// From a client to the pool: its machine, and how to start a keeper for it.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub identity: String,
    pub cell: String,
    pub argv: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    pub folder: OsString,
}

/// From a keeper to the pool.
#[derive(Serialize, Deserialize)]
pub enum Word {
    Idle,
    Late(String),
}

/// From a client to its keeper.
#[derive(Serialize, Deserialize)]
pub enum Ask {
    /// The paths and the versions of its files. Answered by `Ready` or `Retired`.
    Begin(Vec<(Bytes, u64)>),
    /// Unanswered.
    File(FilePart),
    /// Answered by `Done`.
    Sync,
    /// Answered by `Found`.
    Which(OsString),
    /// With `has_input`, a descriptor follows. Answered by `Output`, and at last by `Ended`.
    Run {
        command: Command,
        timeout: Option<Duration>,
        artifacts: Option<(OsString, OsString)>,
        has_input: bool,
    },
    /// Answered by `Done` if the guest stays, and otherwise by `Log`.
    Settle,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// With the positions of the files to send.
    Ready(State, Vec<usize>),
    /// This guest turned out to be used up, so the client is to ask for another.
    Retired,
    Done,
    Found(bool),
    Output(Stream, Bytes),
    Ended(Execution),
    Log(Box<KernelLog>),
    Crashed(String),
    Failed(String),
}

pub fn send_descriptor(to: &UnixStream, descriptor: BorrowedFd) -> io::Result<()> {
    let (mut room, descriptors) = (
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        [descriptor],
    );
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

pub fn receive_descriptor(from: &UnixStream) -> io::Result<OwnedFd> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    rustix::io::retry_on_intr(|| {
        recvmsg(
            from,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let first = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut all) => all.next(),
        _ => None,
    });
    first.ok_or(io::ErrorKind::UnexpectedEof.into())
}
