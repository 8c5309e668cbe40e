//! From code addresses to names.
//!
//! [`KernelSymbols`] and [`AddressSpace`] work on the live machine and need no recording.

pub(super) mod build_id;
pub(super) mod cache;
mod debug;
pub(super) mod dwarf;
mod elf;
pub(super) mod files;
mod jit;
pub(super) mod kallsyms;
mod kernel;
pub(crate) mod live;
mod objects;
mod plt;
mod unwind;
mod user;
pub(super) mod vdso;

use std::sync::Arc;

pub use kernel::KernelSymbols;
pub use objects::Objects;
pub(super) use objects::short_name;
pub(crate) use unwind::{ADDRESS_BITS, ReturnAddress};
pub use user::AddressSpace;

/// What lies at an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Location {
    /// The file's name without its folder, `[kernel.kallsyms]`, `[MODULE]` or `[bpf]`.
    pub object: Arc<str>,
    /// The function, if it is known.
    pub symbol: Option<Arc<str>>,
}

impl Location {
    pub(super) fn new(object: &str, symbol: Option<&str>) -> Self {
        let (object, symbol) = (object.into(), symbol.map(Into::into));
        Self { object, symbol }
    }
}

/// A [`Location`], with what a listing of single addresses shows besides.
#[derive(Clone, Debug)]
pub(super) struct Hit {
    pub(super) location: Location,
    /// From the function's start.
    pub(super) offset: u64,
    /// That of a process's file.
    pub(super) path: Option<Arc<str>>,
}

impl Hit {
    pub(super) fn in_kernel(location: Location, offset: u64) -> Self {
        Self {
            location,
            offset,
            path: None,
        }
    }
}
