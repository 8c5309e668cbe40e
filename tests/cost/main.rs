//! Exact instruction counts. This guest suite needs an aarch64 cell with icount.

#[path = "../support/counting.rs"]
mod fixtures;
#[path = "../support/mod.rs"]
mod support;

mod command;
mod overhead;
mod scaling;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tests/count_cost.bpf.o"));
