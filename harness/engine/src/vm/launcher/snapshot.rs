//! Saves a booted guest, and starts others from it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::qemu;
use crate::store::cache::{Cache, Entry, Kind};
use crate::vm::memory::{self, Memory};
use crate::vm::{Crash, Machine, Vm};
use kmatrix_model::verdict::KernelLog;

const MEMORY: &str = "memory";
const RECORD: &str = "record";

/// Follows its own checksum in the file.
#[derive(Serialize, Deserialize)]
struct Record {
    /// QEMU would run on damaged memory without noticing.
    memory_checksum: u32,
    /// QEMU's migration stream, which has all but the memory.
    devices: serde_bytes::ByteBuf,
    history: History,
}

/// What a restored guest inherits from the one that booted, so that both report the same.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    pub command_line: Vec<String>,
    pub console: String,
    pub log: KernelLog,
}

/// What a guest is started for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Running,
    /// A later snapshot will be taken of it.
    Saving,
}

/// Restores the snapshot named `key`. If there is none, or it is damaged, `make` supplies a guest
/// with [`Purpose::Saving`], which is saved for next time.
pub fn restore_or_make<'a>(
    key: &str,
    machine: &Machine<'a>,
    purpose: Purpose,
    make: impl Fn() -> Result<Vm<'a>>,
) -> Result<Vm<'a>> {
    for _ in 0..2 {
        let mut fresh = None;
        let entry = machine.host.cache.entry(Kind::Snapshot, key, |folder| {
            save(fresh.insert(make()?), folder).context("saving a snapshot")
        })?;
        if let Some(guest) = fresh {
            return Ok(guest);
        }
        match restore(&entry, machine, purpose) {
            Ok(guest) => return Ok(guest),
            Err(error) => {
                machine.host.cancel.check()?;
                // Its checksums were right, so this is a fault of QEMU's or ours.
                if error.is::<Crash>() {
                    (machine.host).remark(format_args!(
                        "booting anew, since a snapshot failed: {error}"
                    ));
                }
                Cache::discard(entry)?;
            }
        }
    }
    make()
}

fn save(guest: &mut Vm, folder: &Path) -> Result<()> {
    let history = guest.history();
    let (Some(monitor), Some(Memory::Savable(memory))) = (&mut guest.monitor, &guest.memory) else {
        bail!("this guest was not started to be saved");
    };
    let record = monitor.save(|mut stream| {
        let mut devices = Vec::new();
        stream.read_to_end(&mut devices)?;
        Ok(Record {
            memory_checksum: memory::copy(memory, &File::create(folder.join(MEMORY))?)?,
            devices: devices.into(),
            history,
        })
    })?;
    let record = postcard::to_stdvec(&record)?;
    Ok(fs::write(
        folder.join(RECORD),
        [&crc32fast::hash(&record).to_le_bytes()[..], &record].concat(),
    )?)
}

fn restore<'a>(entry: &Entry, machine: &Machine<'a>, purpose: Purpose) -> Result<Vm<'a>> {
    let deadline = machine.boot_deadline;
    let saved = File::open(entry.join(MEMORY))?;
    let memory = match purpose {
        Purpose::Running => Memory::CopyOnWrite(saved.try_clone()?),
        Purpose::Saving => {
            let memory = Memory::blank(machine.mebibytes)?;
            memory::copy(&saved, memory.file())?;
            memory
        }
    };
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_write_timeout(Some(deadline))?;
    let mut guest = qemu::restore(machine, memory, theirs.into())?;

    // QEMU starts up meanwhile, and runs nothing until it has the devices.
    let file = fs::read(entry.join(RECORD))?;
    let (checksum, record) = file.split_first_chunk().context("empty")?;
    ensure!(u32::from_le_bytes(*checksum) == crc32fast::hash(record));
    let record: Record = postcard::from_bytes(record)?;
    // Not of a copy, into which some boards write as they start.
    ensure!(memory::checksum(&saved)? == record.memory_checksum);

    let monitor = guest.monitor.as_mut().context("no monitor")?;
    monitor.load(qemu::SOURCE_FD)?;
    ours.write_all(&record.devices)?;
    drop(ours);
    guest.inherit(record.history);
    guest.ping(deadline)?;
    Ok(guest)
}
