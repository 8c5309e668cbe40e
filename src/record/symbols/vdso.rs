//! The library that the kernel maps into every process. No file has it, but this process does.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::record::file::Mapping;
use crate::record::synth::tasks;

const NAME: &str = "[vdso]";

/// A 32-bit process has another library under the same name.
pub(in crate::record) fn is_native(mapping: &Mapping) -> bool {
    mapping.path.as_os_str() == NAME && mapping.start > u32::MAX.into()
}

pub(in crate::record) fn copy() -> Option<File> {
    let own = tasks::mappings_in("/proc/self".as_ref(), 0)
        .into_iter()
        .find(is_native)?;
    let mut bytes = vec![0; own.length.try_into().ok()?];
    File::open("/proc/self/mem")
        .and_then(|memory| memory.read_exact_at(&mut bytes, own.start))
        .ok()?;
    let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
    file.write_all(&bytes).ok().map(|()| file)
}
