//! `bpfperf stat` as scripts use it, and beside Debian's `perf stat`. The guest needs linux-perf.

#[path = "../support/counting.rs"]
mod fixtures;
#[path = "../support/mod.rs"]
mod support;

mod beside_perf;
mod flags;
