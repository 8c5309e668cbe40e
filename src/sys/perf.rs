//! `perf_event_open(2)` and its ioctls.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

use crate::error::{Context, Result};

fn checked(status: c_int) -> io::Result<c_int> {
    if status < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(status)
}

pub(crate) fn open(
    attr: &perf_event_attr,
    pid: i32,
    cpu: i32,
    leader: Option<&PerfEvent>,
) -> io::Result<PerfEvent> {
    // The kernel may write its own size into the attr.
    let mut attr = *attr;
    assert!(attr.size as usize <= size_of_val(&attr));
    let group = leader.map_or(-1, |leader| leader.0.as_raw_fd());
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attr` is live, and at least as large as its size field says.
    let fd = checked(unsafe { perf_event_open(&raw mut attr, pid, cpu, group, flags) })?;
    // SAFETY: the descriptor is new.
    Ok(PerfEvent(unsafe { OwnedFd::from_raw_fd(fd) }))
}

/// An open perf event.
#[derive(Debug)]
pub(crate) struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Has `program` run at this event's tracepoint or probe, for every task, while it is open.
    pub(crate) fn attach(&self, program: impl AsFd, place: &str) -> Result<()> {
        let program = program.as_fd().as_raw_fd().cast_unsigned();
        // SAFETY: the ioctl takes no pointer.
        let status = checked(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program) });
        status
            .map(drop)
            .context(format!("attach a program to {place}"))
    }

    pub(crate) fn set_filter(&self, filter: &CStr) -> io::Result<()> {
        // SAFETY: the ioctl reads a C string, which is live.
        checked(unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), filter.as_ptr().cast_mut()) })
            .map(drop)
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        self.0.try_clone().map(Self).context("keep a perf event")
    }

    pub(crate) fn enable(&self) -> Result<()> {
        // SAFETY: the ioctl takes no pointer.
        let status = checked(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) });
        status.map(drop).context("enable a perf event")
    }

    pub(crate) fn disable(&self) -> Result<()> {
        // SAFETY: the ioctl takes no pointer.
        let status = checked(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) });
        status.map(drop).context("disable a perf event")
    }

    /// The id that this event's records carry.
    pub(crate) fn id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the ioctl writes one u64.
        let status = checked(unsafe { ioctls::ID(self.0.as_raw_fd(), &raw mut id) });
        status.map(|_| id).context("get a perf event's id")
    }

    /// Sends this event's records to the ring buffer of `owner`, which must be mapped already.
    pub(crate) fn set_output(&self, owner: &Self) -> Result<()> {
        // SAFETY: the ioctl takes no pointer.
        let status = unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) };
        checked(status)
            .map(drop)
            .context("share a perf ring buffer")
    }

    /// The count, followed by the `N - 1` fields that the attr's `read_format` selects.
    pub(crate) fn read<const N: usize>(&self) -> Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        rustix::io::read(self, words.as_flattened_mut()).context("read a perf event")?;
        Ok(words.map(u64::from_ne_bytes))
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The size of an attr in Linux 5.10. perf refuses a file with one larger than its own.
pub(crate) const ATTR_SIZE: usize = 120;

/// An attr as files store it.
pub(crate) fn attr_bytes(attr: &perf_event_attr) -> [u8; ATTR_SIZE] {
    let attr = perf_event_attr {
        size: super::bpf::size_u32::<[u8; ATTR_SIZE]>(),
        ..*attr
    };
    // SAFETY: the structure is larger than this, and has no padding.
    unsafe { std::mem::transmute_copy(&attr) }
}
