//! `bpfperf list`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use bpfperf::counter::Program;
use bpfperf::event::Kind;
use serde_json::json;
use wildmatch::WildMatch;

use super::report::DURATION;
use crate::recording::output::{self, JSON_FORMAT, printable};

/// The words that choose each kind, and perf's description of it.
const KINDS: [(Kind, [&str; 2], &str); 5] = [
    (Kind::Hardware, ["hw", "hardware"], "Hardware event"),
    (Kind::Software, ["sw", "software"], "Software event"),
    (Kind::Cache, ["cache", "hwcache"], "Hardware cache event"),
    (Kind::Pmu, ["pmu"; 2], "Kernel PMU event"),
    (Kind::Tracepoint, ["tracepoint"; 2], "Tracepoint event"),
];
const PROGRAMS: [&str; 2] = ["bpf", "programs"];

#[derive(clap::Args)]
pub struct List {
    /// hw, sw, cache, pmu, tracepoint or bpf; or a part of a name, with * and ? [default: all]
    #[arg(value_name = "KIND|PATTERN")]
    wanted: Vec<String>,
    /// Print JSON
    #[arg(short, long)]
    json: bool,
}

impl List {
    pub fn run(self) -> Result<ExitCode> {
        let wanted: Vec<_> = self.wanted.iter().map(|word| word.to_lowercase()).collect();
        let is_kind = |word: &str| {
            KINDS.iter().any(|kind| kind.1.contains(&word)) || PROGRAMS.contains(&word)
        };
        let patterns = wanted.iter().filter(|word| !is_kind(word)).map(|word| {
            WildMatch::new(&if word.contains(['*', '?']) {
                word.clone()
            } else {
                format!("*{word}*")
            })
        });
        let patterns: Vec<_> = patterns.collect();
        let matches = |name: &str| {
            patterns
                .iter()
                .any(|pattern| pattern.matches(&name.to_lowercase()))
        };
        let is_named = |words: [&str; 2]| wanted.iter().any(|word| words.contains(&&**word));
        let is_whole = |words| wanted.is_empty() || is_named(words);

        // What needs a privilege is left out with a warning, unless it was asked for.
        let mut warnings = Vec::new();
        let mut excuse = |error: bpfperf::Error, words: [&str; 2]| {
            if is_named(words) {
                return Err(error);
            }
            warnings.push(format!(
                "{} is left out: {}",
                words[0],
                super::explain(&error)
            ));
            Ok(())
        };
        let (mut events, mut programs) = (Vec::new(), Vec::new());
        for (kind, words, description) in KINDS {
            if is_whole(words) || !patterns.is_empty() {
                let found = kind
                    .available()
                    .or_else(|error| excuse(error, words).map(|()| Vec::new()))?;
                let tool = (kind == Kind::Software).then(|| (DURATION.to_owned(), "Tool event"));
                let found = found
                    .into_iter()
                    .map(|name| (name, description))
                    .chain(tool);
                events.extend(found.filter(|(name, _)| is_whole(words) || matches(name)));
            }
        }
        if is_whole(PROGRAMS) || !patterns.is_empty() {
            programs =
                Program::all().or_else(|error| excuse(error, PROGRAMS).map(|()| Vec::new()))?;
            programs.retain(|program| is_whole(PROGRAMS) || matches(program.name()));
        }
        for warning in &warnings {
            eprintln!("bpfperf: warning: {warning}");
        }
        ensure!(
            patterns.is_empty() || events.len() + programs.len() > 0,
            "no event or program matches {}",
            self.wanted.join(" ")
        );
        output::print(|out| {
            if self.json {
                let events = events
                    .iter()
                    .map(|(name, kind)| json!({ "name": name, "type": kind }));
                let programs = programs.iter().map(|own| json!({ "id": own.id(), "name": own.name(), "type": own.type_name(), "tag": own.tag() }));
                let (events, programs) = (events.collect::<Vec<_>>(), programs.collect::<Vec<_>>());
                return writeln!(
                    out,
                    "{}",
                    json!({ "format": JSON_FORMAT, "events": events, "programs": programs, "warnings": warnings })
                );
            }
            for (name, kind) in &events {
                writeln!(out, "  {name:50} [{kind}]")?;
            }
            programs.iter().try_for_each(|own| {
                let (name, kind) = (printable(own.name()), own.type_name());
                writeln!(
                    out,
                    "  {name:50} [BPF program {}, {kind}, tag {}]",
                    own.id(),
                    own.tag()
                )
            })
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
