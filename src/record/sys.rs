//! The system-call edge of recording: ring buffers, and the arrays in a program's info.
#![expect(unsafe_code, reason = "this is the system-call edge")]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem, ptr, slice};

use libbpf_rs::libbpf_sys as ffi;
use perf_event_open_sys::bindings::perf_event_mmap_page;
use rustix::mm::{MapFlags, ProtFlags};

use super::file::writer::ATTR_SIZE;
use crate::event::Attr;
use crate::sys::bpf::{program_info, size_u32};

/// A perf event's mapped buffer: one control page, then a power of two of data pages.
pub(super) struct Ring {
    base: *mut u8,
    page: usize,
    size: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no thread in particular.
unsafe impl Send for Ring {}

impl Ring {
    pub(super) fn map(event: BorrowedFd<'_>, pages: usize) -> rustix::io::Result<Self> {
        let page = rustix::param::page_size();
        let size = pages * page;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let base = unsafe {
            rustix::mm::mmap(
                ptr::null_mut(),
                page + size,
                access,
                MapFlags::SHARED,
                event,
                0,
            )?
        };
        let base = base.cast();
        Ok(Self { base, page, size })
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offsets are of aligned words in the control page, which lives as long as
        // `self` and which the kernel, too, accesses atomically.
        unsafe { AtomicU64::from_ptr(self.base.add(offset).cast()) }
    }

    /// Moves all records to the end of `out`.
    #[expect(clippy::cast_possible_truncation, reason = "both are below `size`")]
    pub(super) fn drain(&mut self, out: &mut Vec<u8>) {
        let head = self.control(mem::offset_of!(perf_event_mmap_page, data_head));
        let tail = self.control(mem::offset_of!(perf_event_mmap_page, data_tail));
        let (end, start) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        let length = end.wrapping_sub(start).min(self.size as u64) as usize;
        let start = (start % self.size as u64) as usize;
        let before_wrap = length.min(self.size - start);
        for (offset, length) in [(start, before_wrap), (0, length - before_wrap)] {
            // SAFETY: the range is inside the data pages, and the kernel leaves the bytes between
            // tail and head alone until the tail moves.
            let piece = unsafe { slice::from_raw_parts(self.base.add(self.page + offset), length) };
            out.extend_from_slice(piece);
        }
        tail.store(end, Ordering::Release);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it any more.
        let _ = unsafe { rustix::mm::munmap(self.base.cast(), self.page + self.size) };
    }
}

/// An attr as files store it.
pub(super) fn attr_bytes(attr: &Attr) -> [u8; ATTR_SIZE] {
    let attr = Attr {
        size: size_u32::<[u8; ATTR_SIZE]>(),
        ..*attr
    };
    // SAFETY: the structure is larger than this, and has no padding.
    unsafe { mem::transmute_copy(&attr) }
}

/// The size of `bpf_prog_info` in 5.10. perf refuses one larger than its own.
const INFO_SIZE: usize = 208;

/// A program's info as files store it.
pub(super) fn info_bytes(info: &ffi::bpf_prog_info) -> [u8; INFO_SIZE] {
    // SAFETY: the structure is larger than this, and has no padding in this part.
    unsafe { mem::transmute_copy(info) }
}

/// The arrays of a program's info that readers of a recording use. Hidden ones are empty.
#[derive(Debug, Default)]
pub(super) struct Arrays {
    pub(super) code: Vec<u8>,
    pub(super) addresses: Vec<u8>,
    pub(super) lengths: Vec<u8>,
    pub(super) functions: Vec<u8>,
    pub(super) lines: Vec<u8>,
    pub(super) line_addresses: Vec<u8>,
    pub(super) tags: Vec<u8>,
}

pub(super) fn program_arrays(program: BorrowedFd<'_>) -> io::Result<(ffi::bpf_prog_info, Arrays)> {
    let counts = program_info(program)?;
    let room = |count: u32, size: u32| vec![0u8; count as usize * size as usize];
    let mut arrays = Arrays {
        code: room(counts.jited_prog_len, 1),
        addresses: room(counts.nr_jited_ksyms, 8),
        lengths: room(counts.nr_jited_func_lens, 4),
        functions: room(counts.nr_func_info, counts.func_info_rec_size),
        lines: room(counts.nr_line_info, counts.line_info_rec_size),
        line_addresses: room(counts.nr_jited_line_info, counts.jited_line_info_rec_size),
        tags: room(counts.nr_prog_tags, 8),
    };
    let pointer = |array: &mut Vec<u8>| array.as_mut_ptr().expose_provenance() as u64;
    let mut info = ffi::bpf_prog_info {
        xlated_prog_len: 0,
        nr_map_ids: 0,
        jited_prog_insns: pointer(&mut arrays.code),
        jited_ksyms: pointer(&mut arrays.addresses),
        jited_func_lens: pointer(&mut arrays.lengths),
        func_info: pointer(&mut arrays.functions),
        line_info: pointer(&mut arrays.lines),
        jited_line_info: pointer(&mut arrays.line_addresses),
        prog_tags: pointer(&mut arrays.tags),
        ..counts
    };
    let mut size = size_u32::<[u8; INFO_SIZE]>();
    // SAFETY: `info` has more than `size` bytes, and each array has room for the count beside it.
    let status =
        unsafe { ffi::bpf_prog_get_info_by_fd(program.as_raw_fd(), &raw mut info, &raw mut size) };
    if status < 0 {
        return Err(io::Error::from_raw_os_error(-status));
    }
    // The kernel hides an array by clearing its pointer. The count stays.
    for (pointer, array) in [
        (info.jited_prog_insns, &mut arrays.code),
        (info.jited_ksyms, &mut arrays.addresses),
        (info.jited_func_lens, &mut arrays.lengths),
        (info.jited_line_info, &mut arrays.line_addresses),
    ] {
        if pointer == 0 {
            array.clear();
        }
    }
    Ok((info, arrays))
}

/// The raw BTF with this id.
pub(super) fn btf_by_id(id: u32) -> io::Result<Vec<u8>> {
    // SAFETY: the call takes no pointer.
    let status = unsafe { ffi::bpf_btf_get_fd_by_id(id) };
    if status < 0 {
        return Err(io::Error::from_raw_os_error(-status));
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let btf = unsafe { OwnedFd::from_raw_fd(status) };
    let fetch = |room: &mut [u8]| {
        let mut info = ffi::bpf_btf_info {
            btf: room.as_mut_ptr().expose_provenance() as u64,
            btf_size: room.len().try_into().map_err(io::Error::other)?,
            ..Default::default()
        };
        let mut size = size_u32::<ffi::bpf_btf_info>();
        // SAFETY: `info` has `size` bytes, and its one pointer has room for `btf_size`.
        match unsafe { ffi::bpf_btf_get_info_by_fd(btf.as_raw_fd(), &raw mut info, &raw mut size) }
        {
            0 => Ok(info.btf_size as usize),
            status => Err(io::Error::from_raw_os_error(-status)),
        }
    };
    let mut raw = vec![0; fetch(&mut [])?];
    fetch(&mut raw)?;
    Ok(raw)
}
