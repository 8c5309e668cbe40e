//! The host's side of a run, pinned as the kernels are: QEMU, and the C libraries to link with.

pub mod link;
pub mod pip;
pub mod qemu;
pub mod rust;
