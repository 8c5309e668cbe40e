//! The recording commands.

mod dump;
pub mod flamegraph;
mod graph;
mod header;
pub mod output;
pub mod record;
pub mod report;
mod rows;
pub mod sched;
pub mod script;
