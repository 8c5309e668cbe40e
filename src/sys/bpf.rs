//! `bpf(2)` calls on bare descriptors and ids.

use std::ffi::{CStr, CString, c_int};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{io, ptr};

use libbpf_rs::btf::{Btf, BtfType};
use libbpf_rs::{MapHandle, MapType, libbpf_sys as ffi};

use crate::cpu::{CpuCount, CpuId};
use crate::error::{Context, Error, Result};

/// libbpf returns a negated error number.
pub(super) fn checked(status: c_int) -> io::Result<c_int> {
    if status < 0 {
        return Err(io::Error::from_raw_os_error(-status));
    }
    Ok(status)
}

/// # Safety
/// `status` must be an error, or a descriptor that nothing else owns.
pub(super) unsafe fn descriptor(status: c_int) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    checked(status).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Turns "no such object" into `None`.
fn found<T>(result: io::Result<T>, action: &str) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.raw_os_error() {
            Some(libc::ENOENT) => Ok(None),
            Some(libc::EPERM) => Err(Error::permission(action, "CAP_SYS_ADMIN")),
            _ => Err(Error::os(action, error)),
        },
    }
}

/// The ids of all loaded programs, ascending. Unlike libbpf-rs's walk, a refusal is an error.
pub(crate) fn program_ids() -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    let mut id = 0;
    loop {
        // SAFETY: the pointer is to a live u32.
        let status = unsafe { ffi::bpf_prog_get_next_id(id, &raw mut id) };
        if found(checked(status), "list the loaded BPF programs")?.is_none() {
            return Ok(ids);
        }
        ids.push(id);
    }
}

/// Opens a program, which keeps it loaded. `None` if there is none with this id (any more).
pub(crate) fn program_by_id(id: u32) -> Result<Option<OwnedFd>> {
    // SAFETY: the call takes no pointer and returns a new descriptor.
    let program = unsafe { descriptor(ffi::bpf_prog_get_fd_by_id(id)) };
    found(program, "open a BPF program by its id")
}

/// Has the kernel fill in the info of a program, a map, a link or BTF.
///
/// # Safety
/// `T` must be the info of that kind of object. Each of its pointers must be null, or have room for
/// the count beside it.
pub(super) unsafe fn fill<T>(object: BorrowedFd<'_>, mut info: T) -> io::Result<T> {
    let (at, mut size) = ((&raw mut info).cast(), size_u32::<T>());
    // SAFETY: `info` has `size` bytes, and the rest is the caller's promise.
    checked(unsafe { ffi::bpf_obj_get_info_by_fd(object.as_raw_fd(), at, &raw mut size) })?;
    Ok(info)
}

/// A program's fixed fields. The arrays are counted but not fetched.
pub(crate) fn program_info(program: BorrowedFd<'_>) -> io::Result<ffi::bpf_prog_info> {
    // SAFETY: all its pointers are null.
    unsafe { fill(program, ffi::bpf_prog_info::default()) }
}

pub(crate) fn type_name(kind: u32) -> &'static str {
    // SAFETY: the call takes no pointer, and gives null or a static C string.
    let name = unsafe {
        Some(ffi::libbpf_bpf_prog_type_str(kind))
            .filter(|at| !at.is_null())
            .map(|at| CStr::from_ptr(at))
    };
    name.and_then(|name| name.to_str().ok())
        .unwrap_or("unknown")
}

/// Has the kernel count and time all programs' runs, while the result is open.
pub(crate) fn enable_statistics() -> Result<OwnedFd> {
    let action = "switch on the statistics of BPF programs";
    // SAFETY: the call takes no pointer and returns a new descriptor.
    let switch = unsafe { descriptor(ffi::bpf_enable_stats(ffi::BPF_STATS_RUN_TIME)) };
    found(switch, action)?.ok_or_else(|| Error::unsupported("BPF statistics"))
}

pub(crate) fn map_info(map: BorrowedFd<'_>) -> io::Result<ffi::bpf_map_info> {
    // SAFETY: its only pointer is null.
    unsafe { fill(map, ffi::bpf_map_info::default()) }
}

/// Takes the sizes of a key and of a value, and the number of entries.
pub(crate) fn create_map(
    name: &str,
    kind: MapType,
    [key, value, entries]: [u32; 3],
    map_flags: u32,
) -> libbpf_rs::Result<MapHandle> {
    let options = ffi::bpf_map_create_opts {
        sz: size_of::<ffi::bpf_map_create_opts>() as _,
        map_flags,
        ..Default::default()
    };
    let name: String = name.chars().filter(char::is_ascii).take(15).collect();
    MapHandle::create(kind, Some(name), key, value, entries, &options)
}

/// The values of one entry of a per-CPU map, in the kernel's order. Only `PerCpu` calls this.
pub(crate) fn lookup_per_cpu(
    map: BorrowedFd<'_>,
    key: &[u8],
    possible: CpuCount,
) -> io::Result<Vec<Vec<u64>>> {
    let info = map_info(map)?;
    assert_eq!(key.len(), info.key_size as usize, "the map's key size");
    let words = (info.value_size as usize).div_ceil(8);
    let mut buffer = vec![0u64; words * possible.get()];
    // SAFETY: the key has the map's size. The kernel writes one value, rounded up to 8 bytes, for
    // each possible CPU, and `possible` is their number.
    checked(unsafe {
        ffi::bpf_map_lookup_elem(
            map.as_raw_fd(),
            ptr::from_ref(key).cast(),
            buffer.as_mut_ptr().cast(),
        )
    })?;
    Ok(buffer.chunks(words).map(<[u64]>::to_vec).collect())
}

/// The size of a kernel structure, as system calls take it.
pub(crate) fn size_u32<T>() -> u32 {
    u32::try_from(size_of::<T>()).expect("kernel structures are small")
}

/// The names of a loaded program's functions, the main one first. There are none without BTF.
pub(crate) fn function_names(program: BorrowedFd<'_>) -> Result<Vec<String>> {
    let counts = program_info(program).context("inspect a BPF program")?;
    if counts.btf_id == 0 || counts.nr_func_info == 0 {
        return Ok(Vec::new());
    }
    let action = format!("read program {}'s BTF", counts.id);
    let mut records = vec![ffi::bpf_func_info::default(); counts.nr_func_info as usize];
    let info = ffi::bpf_prog_info {
        nr_func_info: counts.nr_func_info,
        func_info_rec_size: size_u32::<ffi::bpf_func_info>(),
        func_info: records.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: its one array has room for that many records.
    unsafe { fill(program, info) }.context(&action)?;
    // BTF is reached by its id, so this is checked first for its clearer error.
    program_by_id(counts.id)?;
    let btf = Btf::from_prog_id(counts.id).context(&action)?;
    let name = |id: u32| {
        Some(
            btf.type_by_id::<BtfType<'_>>(id.into())?
                .name()?
                .display()
                .to_string(),
        )
    };
    Ok(records
        .iter()
        .map(|record| name(record.type_id).unwrap_or_default())
        .collect())
}

pub(crate) fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a live C string.
    checked(unsafe { ffi::bpf_obj_pin(object.as_raw_fd(), path.as_ptr()) }).map(drop)
}

/// Opens a link, which keeps it attached. `None` if there is none with this id (any more).
pub(crate) fn link_by_id(id: u32) -> Result<Option<OwnedFd>> {
    // SAFETY: the call takes no pointer and returns a new descriptor.
    let link = unsafe { descriptor(ffi::bpf_link_get_fd_by_id(id)) };
    found(link, "open a BPF link by its id")
}

pub(crate) fn link_info(link: BorrowedFd<'_>) -> io::Result<ffi::bpf_link_info> {
    // SAFETY: all its pointers are null.
    unsafe { fill(link, ffi::bpf_link_info::default()) }
}

/// Attaches a program to a raw tracepoint or, with no name, to the target it was loaded for.
/// Unlike libbpf-rs, this keeps the error number, which is the only sign of missing trampolines.
pub(crate) fn attach(program: BorrowedFd<'_>, tracepoint: Option<&CStr>) -> io::Result<OwnedFd> {
    let name = tracepoint.map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: the name is null or a live C string, and the call returns a new descriptor.
    unsafe { descriptor(ffi::bpf_raw_tracepoint_open(name, program.as_raw_fd())) }
}

/// Runs a raw tracepoint program once on `cpu` and gives its result; `None` if that CPU is offline.
pub(crate) fn run_on_cpu(program: BorrowedFd<'_>, cpu: CpuId) -> io::Result<Option<u32>> {
    let mut options = ffi::bpf_test_run_opts {
        sz: size_of::<ffi::bpf_test_run_opts>() as _,
        flags: ffi::BPF_F_TEST_RUN_ON_CPU,
        cpu: cpu.get(),
        ..Default::default()
    };
    // SAFETY: `options` is live, and all its pointers are null.
    match unsafe { ffi::bpf_prog_test_run_opts(program.as_raw_fd(), &raw mut options) } {
        status if status == -libc::ENXIO => Ok(None),
        status => checked(status).map(|_| Some(options.retval)),
    }
}

/// Runs a program once on a packet, or on a context. The other of the two is empty.
pub(crate) fn run_with(program: BorrowedFd<'_>, packet: &[u8], context: &[u8]) -> io::Result<()> {
    let start = |bytes: &[u8]| bytes.first().map_or(ptr::null(), |_| bytes.as_ptr().cast());
    let length = |bytes: &[u8]| u32::try_from(bytes.len()).map_err(io::Error::other);
    let mut options = ffi::bpf_test_run_opts {
        sz: size_of::<ffi::bpf_test_run_opts>() as _,
        data_in: start(packet),
        data_size_in: length(packet)?,
        ctx_in: start(context),
        ctx_size_in: length(context)?,
        ..Default::default()
    };
    // SAFETY: both inputs are live and have the given lengths; the output pointers are null.
    checked(unsafe { ffi::bpf_prog_test_run_opts(program.as_raw_fd(), &raw mut options) }).map(drop)
}
