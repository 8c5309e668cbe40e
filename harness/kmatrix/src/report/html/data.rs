//! What the page's script shows, as compact JSON. Each text is stored once, and logs only as far
//! as the page stays quick to open.

use std::collections::{BTreeSet, HashMap};

use serde_json::json;

use crate::report::{Report, grid};
use kmatrix_model::capture::Capture;
use kmatrix_model::results::{CellResult, TestResult};
use kmatrix_model::text::printable;

const GIST_CHARACTERS: usize = 300;
/// For one text, and for all of its kind, in bytes.
const FAILURES: (usize, usize) = (32 << 10, 8 << 20);
const CONSOLES: (usize, usize) = (128 << 10, 6 << 20);
const OTHER_OUTPUT: (usize, usize) = (4 << 10, 2 << 20);
const LEFT_OUT: &str = "[kmatrix: left out to keep this page small; see results.json and the logs]";

/// The first line of a result's message, short enough for a list.
pub fn gist(test: &TestResult) -> String {
    let mut gist = test.summary().to_owned();
    if let Some((end, _)) = gist.char_indices().nth(GIST_CHARACTERS) {
        gist.replace_range(end.., "…");
    }
    printable(&gist)
}

pub fn ends(text: &str) -> String {
    let mut capture = Capture::new(FAILURES.0);
    capture.push(text.as_bytes());
    capture.text()
}

/// Texts by number. Number 0 is the empty one.
struct Texts {
    numbers: HashMap<String, usize>,
}

impl Texts {
    fn add(&mut self, text: &str) -> usize {
        if let Some(&number) = self.numbers.get(text) {
            return number;
        }
        self.numbers.insert(text.into(), self.numbers.len());
        self.numbers.len() - 1
    }

    /// Adds a text while there is `room`, and takes its length from that.
    fn within(&mut self, room: &mut usize, text: impl FnOnce() -> Option<String>) -> usize {
        if *room == 0 {
            return self.add(LEFT_OUT);
        }
        let (known, text) = (self.numbers.len(), text().unwrap_or_default());
        let number = self.add(&text);
        if number >= known {
            *room = room.saturating_sub(text.len());
        }
        number
    }

    fn into_list(self) -> Vec<String> {
        let mut list = vec![String::new(); self.numbers.len()];
        for (text, number) in self.numbers {
            list[number] = printable(&text.replace("\r\n", "\n"));
        }
        list
    }
}

fn facts(cell: &CellResult) -> Vec<(&'static str, String)> {
    let mut facts = vec![("time", format!("{:.1}s", cell.seconds))];
    if let Some(seen) = &cell.observed {
        facts.push(("release", seen.release.clone()));
        facts.push((
            "CPUs",
            format!("{} online of {} possible", seen.online, seen.possible),
        ));
    }
    if let Some(boot) = &cell.provenance {
        facts.push((
            "QEMU",
            format!("{}, {}", boot.qemu_version, boot.accelerator),
        ));
        facts.push(("kernel SHA-256", boot.kernel_sha256.clone()));
    }
    facts
        .into_iter()
        .map(|(name, text)| (name, printable(&text)))
        .collect()
}

/// Safe inside a `script` element.
pub fn json(report: &Report) -> String {
    let Report { results, logs, .. } = report;
    let outcomes = Vec::from_iter(
        results
            .tests()
            .map(|(_, test)| test.outcome)
            .collect::<BTreeSet<_>>(),
    );
    let mut texts = Texts {
        numbers: HashMap::from([(String::new(), 0)]),
    };
    let [mut for_failures, mut for_consoles, mut for_others] =
        [FAILURES.1, CONSOLES.1, OTHER_OUTPUT.1];
    let mut cells = vec![String::new(); results.cells.len()];
    // Cells that failed get their logs in first.
    let mut order: Vec<_> = results.cells.iter().enumerate().collect();
    order.sort_by_cached_key(|(_, cell)| cell.failures().next().is_none());
    for (index, cell) in order {
        let [console, kernel_log] = ["console.log", "kernel.log"].map(|name| match &*cell.logs {
            "" => 0,
            folder => texts.within(&mut for_consoles, || {
                logs.read(&format!("{folder}/{name}"), CONSOLES.0)
            }),
        });
        let mut rows = Vec::new();
        for test in &cell.tests {
            let output = match &test.log {
                _ if !test.output.is_empty() => {
                    texts.within(&mut for_failures, || Some(ends(&test.output)))
                }
                Some(log) => texts.within(&mut for_others, || logs.read(log, OTHER_OUTPUT.0)),
                None => 0,
            };
            let summary = gist(test);
            let message = if test.message == summary {
                texts.add(&summary)
            } else {
                texts.within(&mut for_failures, || Some(ends(&test.message)))
            };
            // Within its cell's folder, a test's path is the same in every cell.
            let [log, artifacts] = [&test.log, &test.artifacts].map(|path| {
                texts.add(
                    path.as_ref()
                        .and_then(|path| path.strip_prefix(&cell.logs))
                        .unwrap_or_default(),
                )
            });
            let metrics: Vec<_> = test
                .metrics
                .iter()
                .map(|(name, value)| (texts.add(name), value))
                .collect();
            rows.push(json!([
                texts.add(&test.full_name()),
                outcomes.iter().position(|outcome| *outcome == test.outcome),
                test.seconds,
                match &test.reused {
                    Some(time) =>
                        texts.add(format!("reused from the run of {time}. {summary}").trim_end()),
                    None => texts.add(&summary),
                },
                message,
                output,
                texts.add(test.rerun.as_deref().unwrap_or_default()),
                log,
                artifacts,
                metrics,
            ]));
        }
        let command = cell
            .provenance
            .as_ref()
            .map(|boot| kmatrix_model::text::shell_line(&boot.command_line));
        let mut own = json!({
            "id": cell.id,
            "kernel": cell.kernel,
            "machine": format!("{}/{}", cell.arch, grid::column(cell)),
            "facts": facts(cell),
            "folder": cell.logs,
            "console": console,
            "kernelLog": kernel_log,
            "command": texts.add(&command.unwrap_or_default()),
        });
        // As a tree, a million rows would take ten times the memory.
        own["tests"] = rows.into();
        cells[index] = own.to_string().replace('<', "\\u003c");
    }
    let outcomes: Vec<_> = (outcomes.iter())
        .map(|outcome| json!({ "name": outcome, "isBad": !outcome.is_as_expected() }))
        .collect();
    let texts = json!(texts.into_list()).to_string().replace('<', "\\u003c");
    format!(
        r#"{{"cells":[{}],"outcomes":{},"texts":{texts}}}"#,
        cells.join(","),
        json!(outcomes)
    )
}
