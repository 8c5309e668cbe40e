//! The thread that wakes when a CPU comes online.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

use crate::cpu::CpuId;
use crate::error::{Context, Result};

/// How often an offline CPU is seen to be still offline. It bounds the length given to a gap.
const PERIOD: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 500_000_000,
};

/// The kernel's announcements about devices.
pub(super) struct Uevents(OwnedFd);

impl Uevents {
    pub(super) fn open() -> Result<Self> {
        const FROM_KERNEL: u32 = 1;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let protocol = Some(KOBJECT_UEVENT);
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)
            .and_then(|socket| {
                bind(&socket, &SocketAddrNetlink::new(0, FROM_KERNEL)).map(|()| Self(socket))
            })
            .context("listen for CPU hotplug")
    }

    /// The CPUs that have come online since the last call.
    pub(super) fn onlined(&self) -> Vec<CpuId> {
        let mut cpus = Vec::new();
        // A message starts with ACTION@PATH and a NUL; the rest is cut off.
        let mut head = [0; 64];
        loop {
            match rustix::io::read(&self.0, &mut head) {
                Ok(length) => cpus.extend(onlined_cpu(&head[..length])),
                // After an overflow, the online mask and the events' own clocks still tell.
                Err(Errno::NOBUFS | Errno::INTR) => {}
                Err(_) => return cpus,
            }
        }
    }
}

fn onlined_cpu(message: &[u8]) -> Option<CpuId> {
    let rest = message.strip_prefix(b"online@/devices/system/cpu/cpu")?;
    let digits = rest.split(|&byte| byte == 0).next()?;
    str::from_utf8(digits).ok()?.parse().ok().map(CpuId::new)
}

/// Calls a function after each uevent and each [`PERIOD`], until it is dropped.
pub(super) struct Watcher {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    pub(super) fn start(uevents: Arc<Uevents>, look: impl Fn() + Send + 'static) -> Result<Self> {
        let action = "start the hotplug watcher";
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).context(action)?);
        let stopped = Arc::clone(&stop);
        let watch = move || {
            loop {
                let mut ready = [&*stopped, &uevents.0].map(|fd| PollFd::new(fd, PollFlags::IN));
                // An interrupted wait is only an early look.
                let _ = poll(&mut ready, Some(&PERIOD));
                if !ready[0].revents().is_empty() {
                    return;
                }
                look();
            }
        };
        let builder = thread::Builder::new().name("bpfperf-hotplug".into());
        let thread = Some(builder.spawn(watch).context(action)?);
        Ok(Self { stop, thread })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}
