//! A perf user's everyday commands, with Debian's perf or a known workload as the witness.

#[path = "../perf_files/bench.rs"]
mod bench;
#[path = "../support/counting.rs"]
mod counting;
#[path = "../synthesis/fixtures.rs"]
mod fixtures;
#[path = "../support/mod.rs"]
mod support;
#[path = "../synthesis/tiny_elf.rs"]
mod tiny_elf;

mod listings;
mod programs;
mod service;
mod stat;
mod summaries;

use bench::Bench;

/// Each line that is not blank, with its spacing evened out.
fn lines(text: &str) -> Vec<String> {
    let words = text
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    words.filter(|line| !line.is_empty()).collect()
}

impl Bench {
    /// The [`lines`] of bpfperf and of perf, which `$TOOL` stands for in turn.
    #[track_caller]
    fn both(&self, line: &str) -> [Vec<String>; 2] {
        ["$BPFPERF", "$PERF"].map(|tool| lines(&self.run(&line.replace("$TOOL", tool))))
    }

    #[track_caller]
    fn json(&self, line: &str) -> serde_json::Value {
        self.run(line).parse().unwrap()
    }
}
