//! The libbpf and perf calls that libbpf-rs does not wrap.
#![expect(unsafe_code, reason = "this is the system-call edge")]

use std::ffi::{CString, c_int};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, ptr, slice};

use libbpf_rs::{AsRawLibbpf, OpenMapMut, OpenObject, OpenProgramMut, libbpf_sys as ffi};

use super::prologue::Instruction;
use super::tables;
use crate::sys::bpf::size_u32;

fn checked(status: c_int) -> io::Result<()> {
    if status < 0 {
        return Err(io::Error::from_raw_os_error(-status));
    }
    Ok(())
}

/// Relocates the programs, appends their subprograms and creates the maps.
pub(super) fn prepare(object: &mut OpenObject) -> libbpf_rs::Result<()> {
    // SAFETY: the object is live and borrowed exclusively.
    let status = unsafe { ffi::bpf_object__prepare(object.as_libbpf_object().as_ptr()) };
    Ok(checked(status)?)
}

/// Puts `prologue` in front of a prepared program. libbpf leaves the tables to its caller.
pub(super) fn prepend(
    program: &mut OpenProgramMut<'_>,
    prologue: &[Instruction],
) -> io::Result<()> {
    let inserted = u32::try_from(prologue.len()).map_err(io::Error::other)?;
    let mut code: Vec<_> = prologue.iter().copied().map(encode).collect();
    code.extend_from_slice(program.insns());
    let raw = program.as_libbpf_object().as_ptr();
    // SAFETY: the program is live, and libbpf copies `code`.
    checked(unsafe { ffi::bpf_program__set_insns(raw, code.as_mut_ptr(), code.len() as _) })?;
    // SAFETY: the getters give null, or the program's own arrays with records of these types. The
    // program is borrowed exclusively.
    let (functions, lines) = unsafe {
        (
            table(
                ffi::bpf_program__func_info(raw),
                ffi::bpf_program__func_info_cnt(raw),
            )?,
            table(
                ffi::bpf_program__line_info(raw),
                ffi::bpf_program__line_info_cnt(raw),
            )?,
        )
    };
    tables::shift(functions, lines, inserted);
    Ok(())
}

/// # Safety
/// `records` must be null, or point to `count` records that nothing else uses during `'a`.
unsafe fn table<'a, T>(records: *mut T, count: u32) -> io::Result<&'a mut [T]> {
    if count == 0 {
        return Ok(&mut []);
    }
    if records.is_null() {
        return Err(io::Error::other(".BTF.ext has records of an unknown size"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts_mut(records, count as usize) })
}

fn encode(instruction: Instruction) -> ffi::bpf_insn {
    let mut encoded = ffi::bpf_insn {
        code: instruction.code,
        off: instruction.offset,
        imm: instruction.immediate,
        ..Default::default()
    };
    encoded.set_dst_reg(instruction.destination);
    encoded.set_src_reg(instruction.source);
    encoded
}

/// Loads `object`. With a `log`, the named program's verifier log is written there.
pub(super) fn load(
    mut object: OpenObject,
    log: Option<(&str, &mut [u8])>,
) -> libbpf_rs::Result<libbpf_rs::Object> {
    if let Some((name, buffer)) = log
        && let Some(program) = object.progs_mut().find(|program| program.name() == name)
    {
        let raw = program.as_libbpf_object().as_ptr();
        let (start, size) = (buffer.as_mut_ptr().cast(), buffer.len() as _);
        // SAFETY: libbpf uses the buffer only in the load below, which can happen once.
        checked(unsafe { ffi::bpf_program__set_log_buf(raw, start, size) })?;
    }
    object.load()
}

/// Where libbpf will pin the map, if its definition asks for that.
pub(super) fn pin_path(map: &OpenMapMut<'_>) -> Option<PathBuf> {
    // SAFETY: the map is live.
    let path = unsafe { ffi::bpf_map__pin_path(map.as_libbpf_object().as_ptr()) };
    // SAFETY: a path that is not null is a C string that the map owns.
    let path = (!path.is_null()).then(|| unsafe { std::ffi::CStr::from_ptr(path) })?;
    Some(std::ffi::OsStr::from_bytes(path.to_bytes()).into())
}

pub(super) fn forget_pin_path(map: &mut OpenMapMut<'_>) -> io::Result<()> {
    // SAFETY: the map is live, and null is allowed.
    checked(unsafe { ffi::bpf_map__set_pin_path(map.as_libbpf_object().as_ptr(), ptr::null()) })
}

pub(super) fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a live C string.
    checked(unsafe { ffi::bpf_obj_pin(object.as_raw_fd(), path.as_ptr()) })
}

/// The BTF type ids of a loaded program's `count` functions, the main one first.
pub(super) fn function_types(program: BorrowedFd<'_>, count: u32) -> io::Result<Vec<u32>> {
    let mut records = vec![ffi::bpf_func_info::default(); count as usize];
    let mut info = ffi::bpf_prog_info {
        nr_func_info: count,
        func_info_rec_size: size_u32::<ffi::bpf_func_info>(),
        func_info: records.as_mut_ptr() as u64,
        ..Default::default()
    };
    let mut size = size_u32::<ffi::bpf_prog_info>();
    // SAFETY: `info` has `size` bytes, and its one array has room for `count` records.
    checked(unsafe {
        ffi::bpf_prog_get_info_by_fd(program.as_raw_fd(), &raw mut info, &raw mut size)
    })?;
    Ok(records.iter().map(|record| record.type_id).collect())
}

/// Makes `program` the filter of the tracepoint or probe that `event` is open on.
pub(super) fn set_filter(event: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let program = program.as_raw_fd().cast_unsigned();
    // SAFETY: the ioctl takes no pointer.
    if unsafe { perf_event_open_sys::ioctls::SET_BPF(event.as_raw_fd(), program) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
