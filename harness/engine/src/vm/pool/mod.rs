//! Guests that outlive their commands.
//!
//! Each guest has a keeper: a process that was started with the arguments, variables and folder of
//! the command that first needed it, and so boots the same machine. A command connects to the pool
//! with its machine's identity, and the pool hands that connection to a keeper.

mod borrowed;
pub mod keeper;
mod wire;

use std::fs::{File, Permissions};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
pub use borrowed::{Pooled, Ticket};
use kmatrix_model::protocol::receive;
use wire::{Hello, Word};

use crate::store::files::lock;

/// Names the pool's folder to the commands within it.
pub const POOL_VARIABLE: &str = "KMATRIX_POOL";
/// Tells a keeper the id of its cell. Its standard input is its line to the pool.
pub const KEEPER_VARIABLE: &str = "KMATRIX_POOL_KEEPER";

struct Keeper {
    identity: String,
    process: Child,
    line: UnixStream,
}

#[derive(Default)]
struct Guests {
    /// The one that has waited longest comes first.
    idle: Vec<Keeper>,
    /// The lines of those that are in use.
    busy: Vec<(u32, UnixStream)>,
    /// What kernels reported while no command was running.
    late: Vec<String>,
    is_closed: bool,
}

struct Pool {
    size: usize,
    guests: Mutex<Guests>,
    freed: Condvar,
}

/// A socket's path has at most 107 bytes, and a temporary folder's may have more.
fn socket_in(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd()).into()
}

/// The folder's mode does not keep root out, nor an ordinary user out of a pool that another opened up.
fn check_peer(socket: &UnixStream) -> Result<()> {
    let peer = rustix::net::sockopt::socket_peercred(socket)?;
    ensure!(
        peer.uid == rustix::process::geteuid(),
        "it belongs to another user"
    );
    Ok(())
}

/// Keeps up to `size` guests during `work`, which gets the value for [`POOL_VARIABLE`]. Also gives
/// the late reports of their kernels.
pub fn run<T>(size: usize, work: impl FnOnce(&Path) -> T) -> Result<(T, Vec<String>)> {
    let mut folder = tempfile::Builder::new();
    let folder = (folder
        .prefix("kmatrix-pool-")
        .permissions(Permissions::from_mode(0o700)))
    .tempdir();
    let folder = folder.context("making the pool's folder")?;
    let listener = UnixListener::bind(socket_in(&File::open(&folder)?))?;
    let pool = Pool {
        size,
        guests: Mutex::default(),
        freed: Condvar::new(),
    };
    let result = std::thread::scope(|threads| {
        threads.spawn(|| {
            for client in listener.incoming().map_while(Result::ok) {
                // A client that gets no keeper sees its connection close.
                threads.spawn(|| pool.serve(client));
            }
        });
        let result = work(folder.path());
        let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        pool.close();
        result
    });
    Ok((result, std::mem::take(&mut lock(&pool.guests).late)))
}

impl Pool {
    fn serve(&self, mut client: UnixStream) -> Result<()> {
        check_peer(&client)?;
        client.set_read_timeout(Some(std::time::Duration::from_secs(10)))?;
        let hello: Hello = receive(&mut client)?;
        client.set_read_timeout(None)?;
        let mut keeper = self.take(&hello)?;
        let handed = wire::send_descriptor(&keeper.line, client.as_fd());
        drop(client);
        let word = handed.and_then(|()| receive(&mut keeper.line));
        let mut guests = lock(&self.guests);
        guests.busy.retain(|busy| busy.0 != keeper.process.id());
        self.freed.notify_all();
        match word {
            Ok(Word::Idle) if !guests.is_closed => {
                guests.idle.push(keeper);
                return Ok(());
            }
            Ok(Word::Late(report)) => guests.late.push(report),
            _ => {}
        }
        drop(guests);
        self.retire(keeper);
        Ok(())
    }

    /// Waits until fewer guests are in use than the pool's size.
    fn take(&self, hello: &Hello) -> Result<Keeper> {
        let is_full = |guests: &mut Guests| guests.busy.len() >= self.size && !guests.is_closed;
        let mut guests = (self.freed.wait_while(lock(&self.guests), is_full))
            .unwrap_or_else(PoisonError::into_inner);
        ensure!(!guests.is_closed, "the pool has closed");
        let fitting = guests
            .idle
            .iter()
            .rposition(|own| own.identity == hello.identity);
        let keeper =
            fitting.map_or_else(|| Keeper::start(hello), |at| Ok(guests.idle.remove(at)))?;
        guests
            .busy
            .push((keeper.process.id(), keeper.line.try_clone()?));
        let surplus =
            (guests.busy.len() + guests.idle.len() > self.size).then(|| guests.idle.remove(0));
        drop(guests);
        if let Some(old) = surplus {
            self.retire(old);
        }
        Ok(keeper)
    }

    fn retire(&self, mut keeper: Keeper) {
        let _ = keeper.line.shutdown(Shutdown::Write);
        while let Ok(word) = receive(&mut keeper.line) {
            if let Word::Late(report) = word {
                lock(&self.guests).late.push(report);
            }
        }
        let _ = keeper.process.wait();
    }

    fn close(&self) {
        let mut guests = lock(&self.guests);
        guests.is_closed = true;
        self.freed.notify_all();
        let idle = std::mem::take(&mut guests.idle);
        // They all settle at once, and a command that was left in the background is ended.
        for line in idle
            .iter()
            .map(|own| &own.line)
            .chain(guests.busy.iter().map(|own| &own.1))
        {
            let _ = line.shutdown(Shutdown::Write);
        }
        drop(guests);
        for keeper in idle {
            self.retire(keeper);
        }
    }
}

impl Keeper {
    fn start(hello: &Hello) -> Result<Self> {
        let (line, other_end) = UnixStream::pair()?;
        let (program, arguments) = hello.argv.split_first().context("no program")?;
        let mut command = std::process::Command::new(program);
        command
            .args(arguments)
            .env_clear()
            .envs(hello.variables.iter().cloned());
        command
            .env(KEEPER_VARIABLE, &hello.cell)
            .current_dir(&hello.folder);
        command
            .stdin(OwnedFd::from(other_end))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // Ctrl-C is for the host command. A keeper ends when its line does.
        let process = command.process_group(0).spawn()?;
        Ok(Self {
            identity: hello.identity.clone(),
            process,
            line,
        })
    }
}
