//! The system-call edge: thin, safe wrappers for what rustix and libbpf-rs lack.
#![expect(unsafe_code, reason = "this is the system-call edge")]

pub(crate) mod bpf;
pub(crate) mod libbpf;
pub(crate) mod pattern;
pub(crate) mod perf;
pub(crate) mod process;
pub(crate) mod program_info;
pub(crate) mod ring;
pub(crate) mod skeletons;

use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The kernel's own "not supported", which has no name in libc.
pub(crate) const ENOTSUPP: i32 = 524;

/// A kind of namespace. The value is the inode number that Linux reserves for the first one.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Namespace {
    Pid = 0xEFFF_FFFC,
    User = 0xEFFF_FFFD,
}

impl Namespace {
    /// Whether this process is known to be in a nested one, as in a container.
    pub(crate) fn is_nested(self) -> bool {
        let path = match self {
            Self::Pid => "/proc/self/ns/pid",
            Self::User => "/proc/self/ns/user",
        };
        std::fs::metadata(path).is_ok_and(|namespace| namespace.ino() != self as u64)
    }
}

/// The time by one of the kernel's clocks. BPF programs read the monotonic one.
pub(crate) fn clock(id: ClockId) -> Duration {
    Duration::try_from(clock_gettime(id)).unwrap_or_default()
}

/// Checks `size` against the file before it allocates.
pub(crate) fn read_part(file: &std::fs::File, (offset, size): (u64, u64)) -> Option<Vec<u8>> {
    let is_inside = offset.checked_add(size)? <= file.metadata().ok()?.len();
    let mut bytes = vec![0; usize::try_from(size).ok().filter(|_| is_inside)?];
    file.read_exact_at(&mut bytes, offset).ok()?;
    Some(bytes)
}

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The number that tells apart the files which have had one inode, if the file system has that.
pub(crate) fn inode_generation(file: &std::fs::File) -> Option<u32> {
    use std::os::fd::AsRawFd;
    // The request is declared with a long, but file systems write an int.
    let mut room = [0u32; 2];
    // SAFETY: the ioctl writes 8 bytes at most.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &raw mut room) };
    (status == 0).then_some(room[0])
}

pub(crate) const VMLINUX_BTF: &str = "/sys/kernel/btf/vmlinux";

/// Fails unless the kernel describes its own types, which CO-RE and `tp_btf` programs need.
pub(crate) fn require_kernel_btf() -> crate::Result<()> {
    if !std::path::Path::new(VMLINUX_BTF).exists() {
        return Err(crate::Error::unsupported(format!(
            "this kernel has no BTF (CONFIG_DEBUG_INFO_BTF, {VMLINUX_BTF})"
        )));
    }
    Ok(())
}
