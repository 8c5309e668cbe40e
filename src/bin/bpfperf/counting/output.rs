//! Prints reports in the three styles of `perf stat`.
#![expect(
    clippy::cast_precision_loss,
    reason = "times are shown to a few digits"
)]

use std::ffi::CStr;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bpfperf::counter::Value;
use serde_json::json;

use super::places::Place;
use super::report::{Line, Report};
use crate::recording::output::append_to;
use crate::spread::Spread;

/// Intervals from one heading to the next.
const HEADING_PERIOD: u64 = 25;

#[derive(PartialEq, Eq)]
pub enum Style {
    Table,
    Fields(String),
    Json,
}

pub struct Output {
    file: Option<File>,
    append: bool,
    style: Style,
    intervals: u64,
}

impl Output {
    /// Checks that the file can be written, but leaves its content alone until [`begin`](Self::begin).
    pub fn open(path: Option<&Path>, append: bool, style: Style) -> Result<Self> {
        let file = path.filter(|&path| path != "-").map(append_to);
        Ok(Self {
            file: file.transpose()?,
            append,
            style,
            intervals: 0,
        })
    }

    pub fn begin(&mut self) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        if !self.append && file.metadata()?.is_file() {
            file.set_len(0).context("cannot empty the output file")?;
        }
        if self.style == Style::Json {
            return Ok(());
        }
        self.write(&format!("# started on {}\n\n", local_time()))
    }

    fn write(&mut self, text: &str) -> Result<()> {
        let written = match &mut self.file {
            Some(file) => file.write_all(text.as_bytes()),
            None => io::stderr().write_all(text.as_bytes()),
        };
        written.context("cannot write the counts")
    }

    /// A warning stays with the counts that it concerns, in a form that their readers pass over.
    pub fn warn(&mut self, warning: &str) -> Result<()> {
        if self.file.is_some() {
            writeln!(io::stderr(), "bpfperf: warning: {warning}")?;
        }
        self.write(&match self.style {
            Style::Json => format!("{{\"warning\" : {}}}\n", json!(warning)),
            _ => format!("# warning: {warning}\n"),
        })
    }

    pub fn summary(
        &mut self,
        title: &str,
        report: &Report,
        elapsed: Duration,
        cpu_times: Option<(Duration, Duration)>,
    ) -> Result<()> {
        let mut text = self.lines(report, None);
        if self.style == Style::Table {
            text = format!("\n Performance counter stats for {title}:\n\n{text}\n");
            writeln!(text, "{:>18} seconds time elapsed\n", seconds(elapsed))?;
            if let Some((user, system)) = cpu_times {
                writeln!(text, "{:>18} seconds user", seconds(user))?;
                writeln!(text, "{:>18} seconds sys\n\n", seconds(system))?;
            }
        }
        self.write(&text)?;
        report.warnings.iter().try_for_each(|w| self.warn(w))
    }

    /// As [`summary`](Self::summary), for the mean of several runs.
    pub fn mean(&mut self, title: &str, report: &Report, elapsed: &Spread) -> Result<()> {
        let mut text = self.lines(report, None);
        if self.style == Style::Table {
            text = format!(
                "\n Performance counter stats for {title} ({} runs):\n\n{text}\n",
                elapsed.count
            );
            let (mean, error, percent) = (
                elapsed.mean() / 1e9,
                elapsed.error() / 1e9,
                elapsed.error_percent(),
            );
            writeln!(
                text,
                "{mean:18.6} +- {error:.6} seconds time elapsed  ( +-{percent:6.2}% )\n"
            )?;
        }
        self.write(&text)?;
        report.warnings.iter().try_for_each(|w| self.warn(w))
    }

    pub fn interval(&mut self, time: Duration, report: &Report) -> Result<()> {
        if self.style == Style::Table && self.intervals.is_multiple_of(HEADING_PERIOD) {
            let cpu = match report.lines.first().map(|line| &line.place) {
                Some(Place::Cpu(_)) => "cpu    ".to_owned(),
                Some(Place::Cpus(kind, ..)) => format!("{kind:16} cpus "),
                Some(Place::Thread(..)) => format!("{:>25}", "comm-pid "),
                _ => String::new(),
            };
            self.write(&format!(
                "#           time {cpu}            counts unit events\n"
            ))?;
        }
        self.intervals += 1;
        self.write(&self.lines(report, Some(&seconds(time))))?;
        report.warnings.iter().try_for_each(|w| self.warn(w))
    }

    fn lines(&self, report: &Report, time: Option<&str>) -> String {
        let line = |line| match &self.style {
            Style::Table => table(line, time),
            Style::Fields(separator) => fields(line, time, separator),
            Style::Json => object(line, time),
        };
        report.lines.iter().map(|each| line(each) + "\n").collect()
    }
}

fn seconds(time: Duration) -> String {
    format!("{}.{:09}", time.as_secs(), time.subsec_nanos())
}

/// The time in the form of `ctime(3)`, which perf uses.
#[expect(unsafe_code, reason = "std has no local time")]
fn local_time() -> String {
    let mut text = [0u8; 64];
    // SAFETY: `ctime_r` writes at most 26 bytes, and `time` takes a null pointer.
    unsafe { libc::ctime_r(&libc::time(std::ptr::null_mut()), text.as_mut_ptr().cast()) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    text.to_string_lossy().trim_end().to_owned()
}

fn value(line: &Line, decimals: usize) -> String {
    match (line.value, line.scale) {
        (Value::Counted(count), Some(scale)) => format!("{:.decimals$}", count as f64 * scale),
        (value, _) => value.to_string(),
    }
}

fn metric(line: &Line) -> Option<(f64, &'static str)> {
    let (value, unit) = line.metric?;
    let units = [(1e9, "G/sec"), (1e6, "M/sec"), (1e3, "K/sec")];
    let fitting = units
        .into_iter()
        .find(|&(size, _)| unit == "/sec" && value >= size);
    Some(fitting.map_or((value, unit), |(size, unit)| (value / size, unit)))
}

fn is_percentage(unit: &str) -> bool {
    unit.starts_with("of all")
}

fn metric_value(value: f64, unit: &str) -> String {
    let decimals = if is_percentage(unit) || unit == "insn per cycle" {
        2
    } else {
        3
    };
    format!("{value:.decimals$}")
}

fn table(line: &Line, time: Option<&str>) -> String {
    let mut parts = Vec::from_iter(time.map(|time| format!("{time:>16} ")));
    parts.push(match &line.place {
        Place::All => String::new(),
        Place::Cpu(cpu) => format!("CPU{cpu:<4}"),
        Place::Cpus(_, name, cpus) => format!("{name:16} {:4} ", cpus.count().get()),
        Place::Thread(name, tid) => format!("{name:>16}-{tid:<7} "),
    });
    parts.push(format!("{:>18} {:<4} ", value(line, 2), line.unit));
    parts.push(match &line.subject {
        Some((_, name)) => format!("{:<25} {name}", line.event),
        None => format!("{:<32}", line.event),
    });
    parts.push(match metric(line) {
        Some((value, unit)) if is_percentage(unit) => {
            format!(" # {:>7}% {unit:<23}", metric_value(value, unit))
        }
        Some((value, unit)) => format!(" # {:>8} {unit:<23}", metric_value(value, unit)),
        None => " ".repeat(35),
    });
    let error = line.error_percent.filter(|percent| *percent > 0.0);
    parts.extend(error.map(|percent| format!("  ( +-{percent:6.2}% )")));
    if line.percent_running < 100.0 {
        parts.push(format!("  ({:.2}%)", line.percent_running));
    }
    parts.concat().trim_end().to_owned()
}

fn fields(line: &Line, time: Option<&str>, separator: &str) -> String {
    // The name of a cgroup or a thread can be anything, so it is quoted when it needs to be.
    let quoted = |name: &String| {
        if name.contains('"') || (!separator.is_empty() && name.contains(separator)) {
            format!("\"{}\"", name.replace('"', "\"\""))
        } else {
            name.clone()
        }
    };
    let mut fields = Vec::from_iter(time.map(|time| format!("{time:>16}")));
    match &line.place {
        Place::All => {}
        Place::Cpu(cpu) => fields.push(format!("CPU{cpu}")),
        Place::Cpus(_, name, cpus) => fields.extend([name.clone(), cpus.count().get().to_string()]),
        Place::Thread(name, tid) => fields.push(quoted(&format!("{name}-{tid}"))),
    }
    fields.extend([value(line, 2), line.unit.clone(), line.event.clone()]);
    fields.extend(line.subject.as_ref().map(|(_, name)| quoted(name)));
    fields.extend(line.error_percent.map(|percent| format!("{percent:.2}%")));
    fields.push(line.running.as_nanos().to_string());
    fields.push(format!("{:.2}", line.percent_running));
    let metric = metric(line).map(|(value, unit)| [metric_value(value, unit), unit.to_owned()]);
    fields.extend(metric.unwrap_or_default());
    fields.join(separator)
}

/// Written by hand to keep perf's order, spacing and decimals, which scripts match on.
fn object(line: &Line, time: Option<&str>) -> String {
    let text = |text: &str| json!(text).to_string();
    let count = match line.value {
        Value::Counted(number) if line.scale.is_none() => format!("{number}.000000"),
        _ => value(line, 6),
    };
    let (metric, metric_unit) = metric(line).unwrap_or_default();
    let mut members = Vec::from_iter(time.map(|time| ("interval", time.to_owned())));
    match &line.place {
        Place::All => {}
        Place::Cpu(cpu) => members.push(("cpu", text(&cpu.to_string()))),
        Place::Cpus(kind, name, cpus) => members.extend([
            (*kind, text(name)),
            ("aggregate-number", cpus.count().get().to_string()),
        ]),
        Place::Thread(name, tid) => members.push(("thread", text(&format!("{name}-{tid}")))),
    }
    members.push(("counter-value", text(&count)));
    members.push(("unit", text(&line.unit)));
    members.push(("event", text(&line.event)));
    members.extend(
        line.subject
            .as_ref()
            .map(|(kind, name)| (*kind, text(name))),
    );
    members.extend(
        line.error_percent
            .map(|percent| ("variance", format!("{percent:.2}"))),
    );
    members.push(("event-runtime", line.running.as_nanos().to_string()));
    members.push(("pcnt-running", format!("{:.2}", line.percent_running)));
    members.push(("metric-value", text(&format!("{metric:.6}"))));
    members.push(("metric-unit", text(metric_unit)));
    let members = members
        .iter()
        .map(|(key, value)| format!("\"{key}\" : {value}"));
    format!("{{{}}}", members.collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use bpfperf::cpu::CpuId;

    use super::*;

    fn multiplexed() -> Line {
        Line {
            place: Place::Cpu(CpuId::new(5)),
            value: Value::Counted(1234),
            scale: None,
            unit: String::new(),
            error_percent: None,
            event: "cycles:u".to_owned(),
            subject: Some(("cgroup", "a,\"b".to_owned())),
            running: Duration::from_nanos(500),
            percent_running: 50.0,
            metric: Some((2.468, "GHz")),
        }
    }

    #[test]
    fn a_scaled_count_shows_its_share_of_the_time() {
        assert!(table(&multiplexed(), None).ends_with("  (50.00%)"));
    }

    #[test]
    fn a_cgroups_name_stays_one_field() {
        assert_eq!(
            fields(&multiplexed(), Some("1.000000000"), ","),
            r#"     1.000000000,CPU5,1234,,cycles:u,"a,""b",500,50.00,2.468,GHz"#
        );
        let parsed: serde_json::Value = object(&multiplexed(), None).parse().unwrap();
        assert_eq!(parsed["cgroup"], "a,\"b");
    }
}
