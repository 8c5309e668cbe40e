//! The perf.data format: plain, compressed and pipe-mode files of either byte order.
//!
//! ```no_run
//! use bpfperf::record::file::{Body, Order, Reader};
//!
//! let mut samples = 0;
//! let contents = Reader::open("perf.data")?.for_each(Order::Time, |record, _| {
//!     samples += u64::from(matches!(record.body, Body::Sample(_)));
//!     Ok::<(), bpfperf::Error>(())
//! })?;
//! println!("{samples} samples, {} warnings", contents.warnings.len());
//! # Ok::<(), bpfperf::Error>(())
//! ```

pub(crate) mod bytes;
mod counters;
mod decode;
pub(crate) mod encode;
mod extras;
mod format;
mod header;
mod lines;
mod losses;
mod metadata;
mod order;
pub(crate) mod pipe;
mod reader;
mod record;
mod stream;
#[cfg(test)]
mod tests;
pub(crate) mod tracing;
pub(crate) mod writer;

pub(crate) use decode::Layout;
pub(crate) use extras::{Extras, link_register};
pub use format::{Field, Format, Value};
pub use lines::SourceLine;
pub(crate) use losses::Outage;
pub(crate) use metadata::feature;
pub use metadata::{EventInfo, Metadata};
pub use reader::{Contents, Order, Reader};
pub use record::{
    Body, BpfEvent, Comm, Frame, Ksymbol, Mapping, Mode, Origin, Record, Sample, Task,
};
pub(crate) use record::{Inode, kind};
