//! Finds the kernel's reports of its own faults in its log.

use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::capture::Capture;
use crate::protocol::KernelMessage;

const MAX_SPLATS: usize = 1000;
const MAX_SPLAT_BYTES: usize = 16 << 10;
const CUT_HERE: &str = "------------[ cut here ]------------";

/// Machine check, bad page, oops, warning and soft lockup.
const FAULT_TAINTS: u64 = 1 << 4 | 1 << 5 | 1 << 7 | 1 << 9 | 1 << 14;

/// How a report's headline starts. Cheap to test, since most runs never need [`STALL`].
const HEADLINES: [&str; 13] = [
    "WARNING:",
    "BUG:",
    "kernel BUG at",
    "Kernel BUG at",
    "Oops",
    "Internal error:",
    "Unable to handle kernel",
    "general protection fault",
    "invalid opcode",
    "UBSAN:",
    "Kernel panic",
    "watchdog: BUG:",
    "SError Interrupt",
];

static STALL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"INFO: rcu_\w+ (self-)?detected|INFO: task .+ (blocked for more than|can't die)|hard LOCKUP|kmemleak: \d+ new")
        .expect("a valid pattern")
});

pub fn is_headline(text: &str) -> bool {
    HEADLINES.iter().any(|start| text.starts_with(start))
        || (["INFO: ", "LOCKUP", "kmemleak"]
            .iter()
            .any(|word| text.contains(word))
            && STALL.is_match(text))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelLog {
    pub text: Capture,
    splats: Vec<String>,
    open: Open,
    taint: u64,
    /// Whether a report has been seen since the taint flags were last looked at.
    explained: bool,
    out_of_memory: Option<String>,
}

/// How far the last splat has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Open {
    #[default]
    No,
    /// A warning's own message stands between the cut line and its headline.
    BeforeHeadline,
    AfterHeadline,
}

impl KernelLog {
    pub fn record(&mut self, message: &KernelMessage) {
        let (seconds, micros) = (
            message.microseconds / 1_000_000,
            message.microseconds % 1_000_000,
        );
        self.text
            .push(format!("[{seconds:5}.{micros:06}] {}\n", message.text).as_bytes());
        if !message.from_kernel {
            return;
        }
        let text = message.text.trim_start_matches('\n');
        if text.contains("Killed process") && text.to_lowercase().contains("out of memory") {
            self.out_of_memory = Some(text.into());
        }
        let (is_cut, is_headline) = (text.starts_with(CUT_HERE), is_headline(text));
        if is_cut || (is_headline && self.open != Open::BeforeHeadline) {
            if self.splats.len() >= MAX_SPLATS {
                // A flood of allowed reports must not hide another one.
                self.splats[MAX_SPLATS - 1] =
                    format!("the kernel logged more than {MAX_SPLATS} reports\n");
                self.open = Open::No;
                return;
            }
            self.splats.push(String::new());
        }
        if is_cut || is_headline {
            self.open = if is_cut {
                Open::BeforeHeadline
            } else {
                Open::AfterHeadline
            };
            self.explained = true;
        }
        if let Some(splat) = self
            .splats
            .last_mut()
            .filter(|splat| self.open != Open::No && splat.len() < MAX_SPLAT_BYTES)
        {
            let _ = writeln!(splat, "{text}");
        }
        if text.starts_with("---[ end") {
            self.open = Open::No;
        }
    }

    /// A new fault flag counts as a splat even if its report was overwritten or has a new form.
    pub fn note_taint(&mut self, taint: u64) {
        let new = taint & !self.taint & FAULT_TAINTS;
        if new != 0 && !self.explained {
            self.splats.push(format!(
                "the kernel tainted itself with flags {new:#x}, but its log has no report\n"
            ));
        }
        self.taint = taint;
        // A report comes before its flag, so it can explain the next look too.
        self.explained &= !self.splats.is_empty() && new == 0;
    }

    /// The splats since the last call.
    pub fn take_splats(&mut self) -> Vec<String> {
        self.open = Open::No;
        std::mem::take(&mut self.splats)
    }

    pub fn take_out_of_memory(&mut self) -> Option<String> {
        self.out_of_memory.take()
    }
}

/// The line of a report that says most.
pub fn headline(splat: &str) -> &str {
    let mut lines = splat.lines();
    lines
        .clone()
        .find(|line| is_headline(line))
        .or_else(|| lines.next())
        .unwrap_or_default()
}

/// A dead guest's log is out of reach, so its console has to tell. `otherwise` is the summary if
/// the console shows no panic.
pub fn describe_crash(otherwise: &str, console: &str) -> String {
    let lines: Vec<_> = console.lines().collect();
    let without_time = |line: &&str| {
        line.split_once("] ")
            .map_or(*line, |(_, text)| text)
            .to_owned()
    };
    let panic = lines
        .iter()
        .map(without_time)
        .find(|text| text.starts_with("Kernel panic"));
    let recent = lines.len().saturating_sub(150);
    let first = lines[recent..]
        .iter()
        .position(|line| is_headline(&without_time(line)));
    let start = first.map_or(lines.len().saturating_sub(15), |first| recent + first);
    format!(
        "{}\n{}",
        panic.as_deref().unwrap_or(otherwise),
        lines[start..].join("\n")
    )
    .trim_end()
    .into()
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    fn log(lines: &str, from_kernel: bool) -> KernelLog {
        let mut log = KernelLog::default();
        lines.lines().for_each(|text| {
            log.record(&KernelMessage {
                microseconds: 0,
                from_kernel,
                text: text.into(),
            });
        });
        log
    }

    #[rstest]
    #[case("WARNING: CPU: 0 PID: 1 at fs/a.c:1 f+0x1/0x2", 1)]
    #[case("WARNING: fs/a.c:1 at f+0x1/0x2, CPU#0: sh/1", 1)]
    #[case("BUG: KASAN: use-after-free in f", 1)]
    #[case("Internal error: Oops: 96000004 [#1] SMP", 1)]
    #[case("rcu: INFO: rcu_sched self-detected stall on CPU", 1)]
    #[case("INFO: task sh:1 blocked for more than 120 seconds.", 1)]
    #[case("Spectre V2 : WARNING: Unprivileged eBPF is enabled", 0)]
    #[case("INFO: NMI handler took too long to run", 0)]
    fn headlines_start_a_splat_only_from_the_kernel(#[case] line: &str, #[case] splats: usize) {
        assert_eq!(log(line, true).take_splats().len(), splats);
        assert_eq!(log(line, false).take_splats().len(), 0);
    }

    #[test]
    fn a_warning_keeps_its_message_and_does_not_swallow_the_next() {
        let first = format!(
            "{CUT_HERE}\nbad refcount\nWARNING: CPU: 0 at a.c:1\n trace\n---[ end trace 0 ]---\n"
        );
        let mut log = log(&format!("before\n{first}between\nBUG: two\n"), true);
        assert_eq!(log.take_splats(), [first.as_str(), "BUG: two\n"]);
        assert_eq!(headline(&first), "WARNING: CPU: 0 at a.c:1");
    }

    #[test]
    fn a_flood_ends_in_a_splat_of_its_own() {
        let splats = log(&"WARNING: known\n".repeat(2 * MAX_SPLATS), true).take_splats();
        assert_eq!(
            splats[MAX_SPLATS - 1..],
            ["the kernel logged more than 1000 reports\n"]
        );
    }

    #[rstest]
    #[case("", 1 << 9, 1)]
    #[case("WARNING: x", 1 << 9, 1)]
    #[case("", 1 << 12, 0)]
    fn a_fault_flag_counts_once(#[case] lines: &str, #[case] taint: u64, #[case] splats: usize) {
        let mut log = log(lines, true);
        log.note_taint(taint);
        log.note_taint(taint);
        assert_eq!(log.take_splats().len(), splats);
    }
}
