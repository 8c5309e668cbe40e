//! `--header`: where and how a recording was made.

use std::io::{self, Write};

use bpfperf::record::file::Metadata;

use super::output::printable;

/// The labels and the frame are perf's.
pub fn print(metadata: &Metadata, out: &mut dyn Write) -> io::Result<()> {
    let words = Some(metadata.command_line.join(" ")).filter(|line| !line.is_empty());
    let facts = [
        ("hostname", metadata.hostname.clone()),
        ("os release", metadata.os_release.clone()),
        ("arch", metadata.arch.clone()),
        (
            "nrcpus online",
            metadata.online_cpus.map(|count| count.to_string()),
        ),
        (
            "nrcpus avail",
            metadata.present_cpus.map(|count| count.to_string()),
        ),
        ("cmdline", words),
    ];
    let events =
        (metadata.events.iter()).map(|event| ("event", Some(format!("name = {}", event.name))));
    writeln!(out, "# ========")?;
    for (label, value) in facts.into_iter().chain(events) {
        value.map_or(Ok(()), |value| {
            writeln!(out, "# {label} : {}", printable(&value))
        })?;
    }
    writeln!(out, "# ========\n#")
}
