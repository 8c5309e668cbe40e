//! A BPF program's info with its arrays, and its BTF.

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, mem};

use libbpf_rs::libbpf_sys as ffi;

use super::bpf::{descriptor, fill, program_info};

/// The size of `bpf_prog_info` in 5.10. perf refuses one larger than its own.
const INFO_SIZE: usize = 208;

/// A program's info as files store it.
pub(crate) fn info_bytes(info: &ffi::bpf_prog_info) -> [u8; INFO_SIZE] {
    // SAFETY: the structure is larger than this, and has no padding in this part.
    unsafe { mem::transmute_copy(info) }
}

/// The contents of the arrays that [`places`] lists. Hidden ones are empty.
pub(crate) type Arrays = [Vec<u8>; 7];

/// The pointer and the size of each array that readers of a recording use.
pub(crate) fn places(info: &mut ffi::bpf_prog_info) -> [(&mut u64, u32); 7] {
    let lines = info.nr_line_info * info.line_info_rec_size;
    let line_addresses = info.nr_jited_line_info * info.jited_line_info_rec_size;
    let functions = info.nr_func_info * info.func_info_rec_size;
    [
        (&mut info.jited_prog_insns, info.jited_prog_len),
        (&mut info.jited_ksyms, info.nr_jited_ksyms * 8),
        (&mut info.jited_func_lens, info.nr_jited_func_lens * 4),
        (&mut info.func_info, functions),
        (&mut info.line_info, lines),
        (&mut info.jited_line_info, line_addresses),
        (&mut info.prog_tags, info.nr_prog_tags * 8),
    ]
}

pub(crate) fn program_arrays(program: BorrowedFd<'_>) -> io::Result<(ffi::bpf_prog_info, Arrays)> {
    let mut info = program_info(program)?;
    (info.xlated_prog_len, info.nr_map_ids) = (0, 0);
    let mut arrays = Arrays::default();
    for ((pointer, size), array) in places(&mut info).into_iter().zip(&mut arrays) {
        array.resize(size as usize, 0);
        *pointer = array.as_mut_ptr().expose_provenance() as u64;
    }
    // SAFETY: each array has room for the count beside it.
    let mut info = unsafe { fill(program, info) }?;
    for ((pointer, _), array) in places(&mut info).into_iter().zip(&mut arrays) {
        // The kernel hides an array by clearing its pointer. The count stays.
        if *pointer == 0 {
            array.clear();
        }
    }
    Ok((info, arrays))
}

/// The instructions that the interpreter runs. A compiled program has none.
pub(crate) fn interpreted_code(program: BorrowedFd<'_>) -> io::Result<Vec<ffi::bpf_insn>> {
    let sizes = program_info(program)?;
    if sizes.jited_prog_len > 0 {
        return Ok(Vec::new());
    }
    let count = sizes.xlated_prog_len as usize / size_of::<ffi::bpf_insn>();
    let mut code = vec![ffi::bpf_insn::default(); count];
    let info = ffi::bpf_prog_info {
        xlated_prog_len: sizes.xlated_prog_len,
        xlated_prog_insns: code.as_mut_ptr().expose_provenance() as u64,
        ..Default::default()
    };
    // SAFETY: its one pointer has room for `xlated_prog_len`.
    unsafe { fill(program, info) }?;
    Ok(code)
}

/// The raw BTF with this id.
pub(crate) fn btf_by_id(id: u32) -> io::Result<Vec<u8>> {
    // SAFETY: the call takes no pointer and returns a new descriptor.
    let btf = unsafe { descriptor(ffi::bpf_btf_get_fd_by_id(id)) }?;
    let fetch = |room: &mut [u8]| {
        let info = ffi::bpf_btf_info {
            btf: room.as_mut_ptr().expose_provenance() as u64,
            btf_size: room.len().try_into().map_err(io::Error::other)?,
            ..Default::default()
        };
        // SAFETY: its one pointer has room for `btf_size`.
        unsafe { fill(btf.as_fd(), info) }
    };
    let mut raw = vec![0; fetch(&mut [])?.btf_size as usize];
    fetch(&mut raw).map(|_| raw)
}
