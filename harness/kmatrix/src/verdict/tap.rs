//! Reads TAP and the kernel's KTAP, a line at a time.
//!
//! Subtests are indented, and come before the line of the test that holds them.

use super::{Outcome, Verdict};
use crate::capture::Capture;

const MAX_DEPTH: usize = 32;
const MAX_RESULTS: usize = 200_000;
const MAX_DIAGNOSTICS: usize = 16 << 10;

#[derive(Debug)]
pub struct TapResult {
    pub name: String,
    pub verdict: Verdict,
    /// The comments and other lines that belong to it.
    pub output: Capture,
}

#[derive(Default)]
struct Level {
    indent: usize,
    planned: Option<usize>,
    counted: usize,
    results: Vec<TapResult>,
}

pub struct Tap {
    levels: Vec<Level>,
    diagnostics: Capture,
    /// KTAP has comments before their result, and TAP after it.
    is_ktap: bool,
    in_yaml: bool,
    after_result: bool,
    total: usize,
    skipped_all: Option<String>,
    problem: Option<String>,
}

impl Default for Tap {
    fn default() -> Self {
        Self {
            levels: vec![Level::default()],
            diagnostics: Capture::new(MAX_DIAGNOSTICS),
            is_ktap: false,
            in_yaml: false,
            after_result: false,
            total: 0,
            skipped_all: None,
            problem: None,
        }
    }
}

/// The reason after `WORD`, if the directive starts with it.
fn directive<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    let text = text.trim_start();
    text.get(..word.len())?
        .eq_ignore_ascii_case(word)
        .then(|| text.split_once(' ').map_or("", |(_, reason)| reason.trim()))
}

/// Splits at the first `#` that is not escaped and starts a directive.
fn split_directive(text: &str) -> (&str, &str) {
    let is_directive = |rest| {
        [
            "skip", "todo", "xfail", "timeout", "error", "time=", "exit=",
        ]
        .iter()
        .any(|word| directive(rest, word).is_some())
    };
    let start = text
        .match_indices('#')
        .find(|(at, _)| !text[..*at].ends_with('\\') && is_directive(&text[at + 1..]));
    start.map_or((text, ""), |(at, _)| (&text[..at], &text[at + 1..]))
}

/// `KUnit`'s results come from `dmesg`, behind its timestamps.
fn without_timestamp(line: &str) -> &str {
    let stamp = line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "));
    stamp
        .filter(|(time, _)| time.trim().parse::<f64>().is_ok())
        .map_or(line, |(_, text)| text)
}

impl Tap {
    pub fn line(&mut self, line: &str) {
        let line = without_timestamp(line.trim_start_matches('\u{feff}')).trim_end();
        let text = line.trim_start();
        let indent = line.len() - text.len();
        let word = |word| {
            text.strip_prefix(word)
                .filter(|rest: &&str| rest.is_empty() || rest.starts_with(' '))
        };
        let after_result = std::mem::take(&mut self.after_result);
        if self.in_yaml || (after_result && indent > 0 && text == "---") {
            self.in_yaml = text != "...";
            if let Some(result) = self.last_result() {
                result.output.push(format!("{line}\n").as_bytes());
            }
        } else if let Some(rest) = word("ok").or_else(|| word("not ok")) {
            self.result(indent, text.starts_with("ok"), rest.trim_start());
        } else if let Some((count, comment)) = plan(text) {
            self.enter(indent).planned = Some(count);
            if indent == 0 && count == 0 {
                self.skipped_all =
                    Some(directive(comment, "skip").unwrap_or(comment).trim().into());
            }
        } else if let Some(reason) = directive(text, "Bail out!") {
            self.fail(format!(
                "it bailed out: {}",
                reason.trim_start_matches("out!").trim()
            ));
        } else if text.starts_with("KTAP version") {
            self.is_ktap = true;
        } else if let Some(result) = self
            .last_result()
            .filter(|_| after_result && text.starts_with('#') && !text.starts_with("# Subtest"))
        {
            result.output.push(format!("{line}\n").as_bytes());
            self.after_result = true;
        } else if !text.starts_with("TAP version") {
            self.diagnostics.push(format!("{line}\n").as_bytes());
        }
    }

    fn last_result(&mut self) -> Option<&mut TapResult> {
        self.levels.last_mut()?.results.last_mut()
    }

    fn fail(&mut self, problem: String) {
        self.problem.get_or_insert(problem);
    }

    /// Closes the levels deeper than `indent`, and returns their results.
    fn leave(&mut self, indent: usize) -> Vec<TapResult> {
        let mut results = Vec::new();
        while let Some(mut level) = self.levels.pop_if(|level| level.indent > indent) {
            if let Some(planned) = level.planned.filter(|planned| *planned != level.counted) {
                self.fail(format!(
                    "a subtest planned {planned} results and gave {}",
                    level.counted
                ));
            }
            level.results.append(&mut results);
            results = level.results;
        }
        results
    }

    fn enter(&mut self, indent: usize) -> &mut Level {
        let mut orphans = self.leave(indent);
        if self.levels.len() == MAX_DEPTH {
            self.fail(format!(
                "its subtests nest deeper than the limit of {MAX_DEPTH}"
            ));
        } else if self.levels.last().is_none_or(|level| level.indent < indent) {
            self.levels.push(Level {
                indent,
                ..Level::default()
            });
        }
        let level = self
            .levels
            .last_mut()
            .expect("the outermost level is never left");
        level.results.append(&mut orphans);
        level
    }

    fn result(&mut self, indent: usize, ok: bool, rest: &str) {
        self.total += 1;
        if self.total > MAX_RESULTS {
            return self.fail(format!(
                "it has more results than the limit of {MAX_RESULTS}"
            ));
        }
        let (description, comment) = split_directive(rest);
        let (number, name) = description.split_at(
            description
                .find(|c: char| !c.is_ascii_digit())
                .unwrap_or(description.len()),
        );
        let verdict = match (
            directive(comment, "skip"),
            directive(comment, "todo").or(directive(comment, "xfail")),
        ) {
            (Some(reason), _) if ok => Verdict::new(Outcome::Skip, reason),
            // The producer knows of the failure; as with a skip, the matrix has to know too.
            (_, Some(reason)) => Verdict::new(
                Outcome::Skip,
                format!("marked as a known failure: {reason}"),
            ),
            _ if ok => Verdict::pass(),
            _ => Verdict::new(
                Outcome::Fail,
                format!("not ok {}", comment.trim()).trim_end(),
            ),
        };
        let output = std::mem::replace(&mut self.diagnostics, Capture::new(MAX_DIAGNOSTICS));
        let mut subtests = self.leave(indent);
        let level = self.enter(indent);
        level.counted += 1;
        let counted = level.counted;
        let name = name.trim().trim_start_matches("- ").replace("\\#", "#");
        let name = if name.is_empty() || name == "-" {
            counted.to_string()
        } else {
            name
        };
        for subtest in &mut subtests {
            subtest.name = format!("{name}::{}", subtest.name);
        }
        level.results.append(&mut subtests);
        level.results.push(TapResult {
            name,
            verdict,
            output,
        });
        if !number.is_empty() && number.parse() != Ok(counted) {
            self.fail(format!(
                "result number {number} came where {counted} was due"
            ));
        }
        self.after_result = !self.is_ktap;
    }

    /// The results, with distinct names, and the verdict on the stream as a whole.
    pub fn finish(mut self) -> (Vec<TapResult>, Verdict) {
        let top = std::mem::take(self.enter(0));
        let whole = match (self.problem, top.planned, self.skipped_all) {
            (Some(problem), ..) => Verdict::new(Outcome::Fail, problem),
            (_, None, _) => Verdict::new(
                Outcome::Fail,
                "its output has no TAP plan (1..N), so it may have been cut short",
            ),
            (_, Some(planned), _) if planned != top.counted => Verdict::new(
                Outcome::Fail,
                format!("it planned {planned} results and gave {}", top.counted),
            ),
            (_, _, Some(reason)) => Verdict::new(Outcome::Skip, reason),
            _ => Verdict::pass(),
        };
        let mut results = top.results;
        let mut uses = std::collections::HashMap::<String, usize>::new();
        for result in &mut results {
            let count = uses
                .entry(result.name.clone())
                .and_modify(|count| *count += 1)
                .or_insert(1);
            if *count > 1 {
                result.name = format!("{} ({count})", result.name);
            }
        }
        (results, whole)
    }
}

fn plan(text: &str) -> Option<(usize, &str)> {
    let rest = text.strip_prefix("1..")?;
    let (count, comment) = rest.split_once('#').unwrap_or((rest, ""));
    Some((count.trim().parse().ok()?, comment))
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case::plain(
        "TAP version 14\n1..3\nok 1 - a\nnot ok 2 b\nok",
        "a=pass b=fail 3=pass",
        "pass"
    )]
    #[case::plan_last(
        "\u{feff}ok 1 a\r\n\r\nokay\r\nok 2 a\r\n1..2\r",
        "a=pass a (2)=pass",
        "pass"
    )]
    #[case::directives(
        "1..4\nok 1 a # SKIP no pmu\nnot ok 2 b # todo\nok 3 c \\# skip #4\nnot ok 4 d # SKIP",
        "a=skip b=skip c # skip #4=pass d=fail",
        "pass"
    )]
    #[case::yaml("1..1\nok 1 a\n  ---\n  got: |\n    not ok 1\n  ...", "a=pass", "pass")]
    #[case::ktap(
        "[ 1.5] KTAP version 1\n[ 1.5] 1..1\n[ 1.5]     1..2\n[ 1.5]         ok 1 p\n[ 1.5]     ok 1 x\n[ 1.5]     not ok 2 y\n[ 1.6] ok 1 s",
        "s::x::p=pass s::x=pass s::y=fail s=pass",
        "pass"
    )]
    #[case::skip_all("1..0 # SKIP no btf", "", "skip: no btf")]
    #[case::empty("", "", "fail: its output has no TAP plan")]
    #[case::cut_short("1..2\nok 1 a", "a=pass", "fail: it planned 2 results and gave 1")]
    #[case::subtest_cut_short(
        "1..1\n  1..2\n  ok 1 x\nok 1 s",
        "s::x=pass s=pass",
        "fail: a subtest planned 2"
    )]
    #[case::orphan("1..1\nok 1 a\n  not ok 1 x", "a=pass x=fail", "pass")]
    #[case::repeated(
        "1..2\nok 1 a\nok 1 b",
        "a=pass b=pass",
        "fail: result number 1 came where 2"
    )]
    #[case::bail_out(
        "1..1\nok 1 a\nBail out! no disk",
        "a=pass",
        "fail: it bailed out: no disk"
    )]
    fn streams(#[case] stream: &str, #[case] results: &str, #[case] whole: &str) {
        let mut tap = Tap::default();
        stream.split('\n').for_each(|line| tap.line(line));
        let (found, verdict) = tap.finish();
        let found: Vec<_> = found
            .iter()
            .map(|result| format!("{}={}", result.name, result.verdict.outcome))
            .collect();
        assert_eq!(found.join(" "), results);
        assert!(
            format!("{}: {}", verdict.outcome, verdict.message).starts_with(whole),
            "{verdict:?}"
        );
    }
}
