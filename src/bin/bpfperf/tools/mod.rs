//! The tools that measure in the kernel.

pub mod common;
pub mod kwork;
pub mod latency;
pub mod lock;
pub mod offcpu;
pub mod trace;
mod trace_summary;
