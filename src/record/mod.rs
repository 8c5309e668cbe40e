//! Recording to perf.data, and reading it.
//!
//! ```no_run
//! use bpfperf::record::{Options, Profile, Recorder, Target};
//!
//! let options = Options::new(vec!["cpu-clock".parse()?], Target::System);
//! let mut recorder = Recorder::start(&options, "perf.data")?;
//! recorder.during(|| std::thread::sleep(std::time::Duration::from_secs(1)))?;
//! recorder.finish()?;
//!
//! for stack in &Profile::read("perf.data")?.events[0].stacks {
//!     println!("{} {} {:?}", stack.samples, stack.command, stack.frames[0].location);
//! }
//! # Ok::<(), bpfperf::Error>(())
//! ```

mod attrs;
mod buffer;
mod builds;
mod chain;
pub(crate) mod detached;
pub mod file;
mod gaps;
mod kernel_code;
mod options;
mod processor;
mod profile;
mod recorder;
mod resolver;
mod samples;
pub(crate) mod side_band;
mod source;
mod sources;
pub mod symbols;
mod synth;
mod warning;

pub use options::{Options, Rate, Target};
pub use profile::{Detail, EventProfile, Profile, Stack};
pub use recorder::{Recorder, Summary};
pub use samples::{NamedSample, Place, Site, for_each_sample};
pub use warning::{Skipped, Warning};
