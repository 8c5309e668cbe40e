//! What can be tested without a kernel.

mod objects;
mod prologue;
mod section;
mod tables;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(111),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The path of a program in `tests/loader/programs`, as the build script compiled it.
fn built(file: &str) -> String {
    format!("{}/loader/{file}", env!("OUT_DIR"))
}
