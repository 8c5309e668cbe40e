//! The pinned map through which separate processes find an event's leader.
//!
//! It holds ids, not references. A leader lives while some process has its link open, so it goes
//! with its last user however that one ends.

use std::fs::{self, File, TryLockError};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};
use std::{io, thread};

use libbpf_rs::{MapCore, MapHandle, MapType, libbpf_sys};

use super::event_array::EventArray;
use crate::builtin::Map;
use crate::error::{Context, Error, Result};
use crate::event::Event;
use crate::sys;

const BPFFS: &str = "/sys/fs/bpf";
/// The version covers this map's layout, and the leader's maps and behaviour.
const PIN: &str = "/sys/fs/bpf/bpfperf_leaders_v1";
const MAX_LEADERS: u32 = 1024;
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

type Key = [u64; 3];
/// The ids of a leader's link, program, event array and gauges.
type Entry = [u32; 4];

/// The right to change the registry or a leader's events. The kernel frees a dead holder's lock.
pub(super) struct Lock(File);

impl Lock {
    pub(super) fn take() -> Result<Self> {
        let action = format!("lock {BPFFS}");
        // The folder is locked, not the pin, because the pin comes and goes.
        let folder = File::open(BPFFS).context(&action)?;
        let start = Instant::now();
        loop {
            match folder.try_lock() {
                Ok(()) => return Ok(Self(folder)),
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                    thread::sleep(Duration::from_millis(2));
                }
                Err(TryLockError::WouldBlock) => {
                    let action = format!("{action}, which another process holds");
                    return Err(Error::os(action, io::ErrorKind::TimedOut));
                }
                Err(TryLockError::Error(error)) => return Err(Error::os(action, error)),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not do while a forked child has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

/// An attached leader, and its events.
pub(super) struct Leader {
    pub link: OwnedFd,
    pub array: EventArray,
}

/// Tidies the registry when it is dropped, which must be after its owner's leaders.
pub(super) struct Membership(());

impl Membership {
    /// Fails with the reason if this process cannot share.
    pub(super) fn new() -> Result<Self> {
        if !rustix::fs::statfs(BPFFS).is_ok_and(|found| found.f_type == libc::BPF_FS_MAGIC) {
            return Err(Error::unsupported(format!(
                "a BPF file system at {BPFFS} (mount -t bpf bpf {BPFFS})"
            )));
        }
        // No link has the id 0, so this only tries the privilege.
        sys::bpf::link_by_id(0).map(|_| Self(()))
    }

    /// Locks the registry and clears it of dead leaders.
    #[expect(clippy::unused_self, reason = "only members may use the registry")]
    pub(super) fn registry(&self) -> Result<Registry> {
        let lock = Lock::take()?;
        let mut registry = Registry {
            map: open_pin()?,
            _lock: lock,
        };
        registry.sweep()?;
        Ok(registry)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // What is left on failure is harmless, and the next user sweeps again.
        let _ = self.registry();
    }
}

fn open_pin() -> Result<Option<Map<Key, Entry>>> {
    let action = format!("open {PIN}");
    let owner = match fs::symlink_metadata(PIN) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        pin => pin.context(&action)?.uid(),
    };
    // Anyone may create files in the folder.
    if owner != 0 && owner != rustix::process::geteuid().as_raw() {
        bail!("{PIN} belongs to user {owner}");
    }
    let map = MapHandle::from_pinned_path(PIN).context(&action)?;
    let map = (map.map_type() == MapType::Hash).then(|| Map::new(&map).ok());
    let foreign = || Error::invalid(format!("{PIN} is not bpfperf's map"));
    map.flatten().ok_or_else(foreign).map(Some)
}

/// The locked registry. The map exists only while it has entries.
pub(super) struct Registry {
    map: Option<Map<Key, Entry>>,
    _lock: Lock,
}

impl Registry {
    /// The link of the leader in `entry`, if that still lives.
    fn link_of([link, program, ..]: Entry) -> Result<Option<OwnedFd>> {
        let Some(link) = sys::bpf::link_by_id(link)? else {
            return Ok(None);
        };
        // Ids are given out again in the end.
        let info = sys::bpf::link_info(link.as_fd()).context("inspect a leader's link")?;
        Ok((info.prog_id == program).then_some(link))
    }

    fn sweep(&mut self) -> Result<()> {
        let Some(map) = &self.map else { return Ok(()) };
        for (key, entry) in map.entries()? {
            if Self::link_of(entry)?.is_none() {
                map.remove(key)?;
            }
        }
        if map.entries()?.is_empty() {
            fs::remove_file(PIN).context(format_args!("remove {PIN}"))?;
            self.map = None;
        }
        Ok(())
    }

    pub(super) fn find(&self, event: &Event) -> Result<Option<Leader>> {
        let key = event.identity()?;
        let entry = self.map.as_ref().map(|map| map.get(key));
        let Some(entry @ [_, program, events, gauges]) = entry.transpose()?.flatten() else {
            return Ok(None);
        };
        let (Some(link), Some(flush)) = (Self::link_of(entry)?, sys::bpf::program_by_id(program)?)
        else {
            return Ok(None);
        };
        let open = |id| MapHandle::from_map_id(id).context("open a leader's map");
        let wanted = std::slice::from_ref(event);
        let array = EventArray::new(wanted, &open(events)?, &open(gauges)?, flush)?;
        Ok(Some(Leader { link, array }))
    }

    pub(super) fn publish(&mut self, event: &Event, leader: &Leader) -> Result<()> {
        let action = "register a leader";
        let link = sys::bpf::link_info(leader.link.as_fd()).context(action)?;
        let id = |map| sys::bpf::map_info(map).map(|info| info.id);
        let events = id(leader.array.events.as_fd()).context(action)?;
        let gauges = id(leader.array.gauges.as_fd()).context(action)?;
        let map = self.map.take().map_or_else(create_pin, Ok)?;
        let entry = [link.id, link.prog_id, events, gauges];
        self.map.insert(map).set(event.identity()?, entry)
    }
}

fn create_pin() -> Result<Map<Key, Entry>> {
    let (key, value) = (sys::bpf::size_u32::<Key>(), sys::bpf::size_u32::<Entry>());
    let flags = libbpf_sys::BPF_F_NO_PREALLOC;
    sys::bpf::create_map(
        "bpfperf_leaders",
        MapType::Hash,
        [key, value, MAX_LEADERS],
        flags,
    )
    .and_then(|mut map| map.pin(PIN).map(|()| map))
    .context(format_args!("create {PIN}"))
    .and_then(|map| Map::new(&map))
}
