//! kmatrix as its users run it, against real guests. These tests use the user's cache, so that
//! kernels are downloaded and booted once; those about the cache itself make their own.

mod architectures;
mod bisect;
mod built;
mod cache;
mod containers;
mod frameworks;
mod hosts;
mod hunt;
mod kernel_reports;
mod kernels;
mod launchers;
mod libraries;
mod machine;
mod manual;
mod matrix;
mod mirror;
mod own_files;
mod packaged;
mod parallel;
mod pool;
mod reports;
mod run;
mod server;
mod shell;
mod support;
mod topologies;
