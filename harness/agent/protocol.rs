//! What the host and the agent say to each other over the virtio-serial port.
//!
//! Each message is a little-endian `u32` length and a postcard body. Both ends are built from this
//! file and the agent is keyed by its hash, so the encoding needs no version.

use std::io::{self, Read, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf as Bytes;

pub const PORT_NAME: &str = "kmatrix";
/// The most file or stream data in one message.
pub const CHUNK: usize = 256 * 1024;
/// Above the kernel's limit on a command's arguments, which travel in one message.
const MAX_FRAME: usize = 16 * 1024 * 1024;

pub const HOST_NAME: &str = "kmatrix";
/// The agent, under the name by which it loads modules.
pub const MODPROBE: &str = "/run/kmatrix/modprobe";
/// The cgroup of the agent and all that it starts, in a topology with a cpuset.
pub const CPUSET: &str = "/sys/fs/cgroup/kmatrix";
/// Where the next root file system is mounted.
pub const NEXT_ROOT: &str = "/mnt";
pub const METRICS_FILE: &str = "/run/kmatrix/metrics";
pub const ARTIFACTS_FOLDER: &str = "/run/kmatrix/artifacts";
/// The initramfs holds the modules that the port needs here, named in the order to load them.
pub const BOOT_MODULES_FOLDER: &str = "/boot-modules";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by `State`.
    Inspect,
    /// Waits at least this long for work that the kernel has deferred. Answered by `State`.
    Settle(Duration),
    /// Answered by `Done`.
    SetCpus(Cpus),
    /// Answered by `State`, or by `Done` with an error.
    Configure(Settings),
    /// Makes [`NEXT_ROOT`] the root. Answered by `Done`.
    SwitchRoot,
    /// Gives the files that follow to this user. Answered by `Done`.
    SetOwner(u32),
    /// Unanswered; the next `Sync` reports the first failure.
    File(FilePart),
    /// Answered by `Done`.
    Sync,
    /// The paths and the versions of all files that the next command is to have from the host.
    /// Answered by `Missing`.
    Retain(Vec<(Bytes, u64)>),
    /// Whether a program exists, by path or in `PATH`. Answered by `Found`.
    Which(Bytes),
    /// Answered by output, and at last by `Exited`.
    Run(Command),
    /// The host sends no more until `StdinTaken` says that the command has read all of it.
    Stdin(Bytes),
    StdinEnd,
    Resize(WindowSize),
    Kill,
    Ping,
    /// Follows the files that answer `NeedModule`: their paths, in the order to load them.
    ModulesSent(Result<Vec<String>, String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done(Result<(), String>),
    State(State),
    Found(bool),
    /// The positions of the files to send, unless an earlier command's have replaced the guest's own.
    Missing(Option<Vec<usize>>, State),
    Stdout(Bytes),
    Stderr(Bytes),
    /// How much of the last `Stdin` the command has read: all of it, unless it has ended.
    StdinTaken(usize),
    KernelLog(Vec<KernelMessage>),
    NeedModule(String),
    /// Paths are relative to the artifacts folder.
    Artifact(FilePart),
    Exited(Exit),
    Pong,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Cpus {
    pub online: Vec<u32>,
    pub cpuset: Option<String>,
    /// Files whose content every `State` is to have.
    pub watched: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HotplugStep {
    pub cpu: u32,
    pub is_online: bool,
    /// The pause after it.
    pub milliseconds: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    pub now: Duration,
    /// Guests restored from one snapshot would otherwise draw the same random numbers.
    pub entropy: [u8; 32],
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FilePart {
    Folder {
        path: Bytes,
        mode: u32,
    },
    Symlink {
        path: Bytes,
        target: Bytes,
    },
    /// Replaces what is at `path`; its content follows as `Data`.
    Start {
        path: Bytes,
        mode: u32,
    },
    Data(Bytes),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<Bytes>,
    pub env: Vec<(Bytes, Bytes)>,
    pub folder: Bytes,
    pub input: Input,
    /// Also its group.
    pub user: u32,
    /// The one CPU that it starts on.
    pub cpu: Option<u32>,
    /// Repeated for as long as it runs, and then undone.
    pub hotplug: Vec<HotplugStep>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Input {
    #[default]
    Null,
    Pipe,
    /// All three streams are one pseudo-terminal.
    Terminal(WindowSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exit {
    pub status: Status,
    pub metrics: Bytes,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Code(u8),
    Signal(u8),
    NotFound(String),
    CannotExecute(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub release: String,
    pub possible: String,
    pub online: String,
    /// Empty for a file that is missing.
    pub watched: Vec<String>,
    pub taint: u64,
    /// How often the kernel has warned, if it counts that.
    pub warnings: u64,
    pub is_lockdep_off: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelMessage {
    /// Counts from 0, so that a gap shows what the ring overwrote.
    pub sequence: u64,
    pub microseconds: u64,
    /// False for text that a process wrote to `/dev/kmsg`.
    pub from_kernel: bool,
    pub text: String,
}

pub fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_io(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = checked_length(frame.len() - 4)?;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut body = vec![0; checked_length(u32::from_le_bytes(length) as usize)? as usize];
    from.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

fn checked_length(length: usize) -> io::Result<u32> {
    u32::try_from(length)
        .ok()
        .filter(|_| length <= MAX_FRAME)
        .ok_or_else(|| {
            let message = format!("a message of {length} bytes is over the limit of {MAX_FRAME}");
            io::Error::new(io::ErrorKind::InvalidData, message)
        })
}

/// Passes a file's content to `emit`, a chunk at a time.
pub fn send_content(
    mut content: impl Read,
    mut emit: impl FnMut(FilePart) -> io::Result<()>,
) -> io::Result<()> {
    loop {
        let mut chunk = Vec::with_capacity(CHUNK);
        if content
            .by_ref()
            .take(CHUNK as u64)
            .read_to_end(&mut chunk)?
            == 0
        {
            return Ok(());
        }
        emit(FilePart::Data(chunk.into()))?;
    }
}
