//! The counting commands.

pub mod cost;
pub mod features;
pub mod list;
mod output;
mod places;
mod repeat;
mod report;
mod run;
mod screen;
pub mod stat;
pub mod top;

/// An error with its causes, on one line.
fn explain(error: &bpfperf::Error) -> String {
    let causes = anyhow::Chain::new(error).map(ToString::to_string);
    causes.collect::<Vec<_>>().join(": ")
}
