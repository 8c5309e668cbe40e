//! The loader guest suite.

mod filter;
mod fixture;
mod own_programs;
mod pin;
mod prologue;
#[path = "../support/mod.rs"]
mod support;
mod tables;
mod workload;
