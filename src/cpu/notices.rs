//! How the kernel tells that CPUs have come online.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use rustix::time::ClockId::{Boottime, Monotonic};

use super::{CpuId, CpuSet};
use crate::error::{Context, Result};
use crate::sys::clock;

/// The kernel's uevents, and a watch for suspends, which restart CPUs without any.
pub(super) struct Notices {
    pub uevents: OwnedFd,
    suspended_at_most: Duration,
}

impl Notices {
    pub(super) fn open() -> Result<Self> {
        const FROM_KERNEL: u32 = 1;
        let action = "listen for CPU hotplug";
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let protocol = Some(KOBJECT_UEVENT);
        let uevents = socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)
            .context(action)?;
        bind(&uevents, &SocketAddrNetlink::new(0, FROM_KERNEL)).context(action)?;
        Ok(Self {
            uevents,
            suspended_at_most: time_suspended().1,
        })
    }

    /// Adds the CPUs that have come online since the last call. False if there may be others.
    pub(super) fn read(&mut self, onlined: &mut BTreeSet<CpuId>) -> bool {
        let (at_least, at_most) = time_suspended();
        let mut complete = at_least <= std::mem::replace(&mut self.suspended_at_most, at_most);
        // A message starts with ACTION@PATH and a NUL; the rest is cut off.
        let mut head = [0; 64];
        loop {
            match rustix::io::read(&self.uevents, &mut head) {
                Ok(length) => onlined.extend(onlined_cpu(&head[..length])),
                Err(Errno::NOBUFS) => complete = false,
                Err(Errno::INTR) => {}
                Err(_) => return complete,
            }
        }
    }
}

/// CPUs without events, which is harmless for as long as they stay offline.
pub(crate) struct Unwatched {
    notices: Notices,
    cpus: CpuSet,
}

impl Unwatched {
    pub(crate) fn new(cpus: CpuSet) -> Result<Self> {
        let notices = Notices::open()?;
        Ok(Self { notices, cpus })
    }

    /// Whether one of them may have been online since the last call.
    pub(crate) fn may_have_run(&mut self) -> bool {
        let mut onlined = BTreeSet::new();
        let complete = self.notices.read(&mut onlined);
        let Ok(online) = CpuSet::online() else {
            return true;
        };
        !complete
            || online
                .iter()
                .chain(onlined)
                .any(|cpu| self.cpus.contains(cpu))
    }
}

/// Bounds on the time for which the machine has been suspended since it booted.
fn time_suspended() -> (Duration, Duration) {
    let [before, boot, after] = [Monotonic, Boottime, Monotonic].map(clock);
    (boot.saturating_sub(after), boot.saturating_sub(before))
}

fn onlined_cpu(message: &[u8]) -> Option<CpuId> {
    let rest = message.strip_prefix(b"online@/devices/system/cpu/cpu")?;
    let digits = rest.split(|&byte| byte == 0).next()?;
    str::from_utf8(digits).ok()?.parse().ok().map(CpuId::new)
}
