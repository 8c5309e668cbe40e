//! Turns a reading into the lines that `stat` prints, whatever their style.
#![expect(
    clippy::cast_precision_loss,
    reason = "ratios are shown to a few digits"
)]

use std::time::{Duration, Instant};

use bpfperf::counter::{Amount, Count, Reading, Row, Runs, Value};
use bpfperf::cpu::{CpuId, CpuSet};

use super::places::{Place, Places, Split};

/// The event that stands for the elapsed time.
pub const DURATION: &str = "duration_time";

const CACHES: [(&str, &str); 5] = [
    ("l1-dcache", "of all L1-dcache accesses"),
    ("l1-icache", "of all L1-icache accesses"),
    ("llc", "of all LL-cache accesses"),
    ("dtlb", "of all dTLB cache accesses"),
    ("itlb", "of all iTLB cache accesses"),
];

/// What to show of a reading.
pub struct View {
    pub places: Places,
    pub per_row: bool,
    pub cpus: Option<CpuSet>,
}

pub struct Report {
    pub lines: Vec<Line>,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
pub struct Line {
    pub place: Place,
    pub value: Value,
    /// What turns the value into its unit, unless it is a plain count.
    pub scale: Option<f64>,
    pub unit: String,
    /// The standard error of a mean.
    pub error_percent: Option<f64>,
    pub event: String,
    /// The kind and name of the row: a cgroup or a program.
    pub subject: Option<(&'static str, String)>,
    pub running: Duration,
    pub percent_running: f64,
    pub metric: Option<(f64, &'static str)>,
}

impl View {
    /// `elapsed` is the time that the reading covers, and `start` is when counting began.
    pub fn report(&mut self, reading: &Reading, elapsed: Duration, start: Instant) -> Report {
        let sum = [reading.sum()];
        let rows = if self.per_row { reading.rows() } else { &sum };
        let columns = self.places.of(&sum[0], self.cpus.as_ref());
        let (mut lines, mut warnings) = (Vec::new(), Vec::new());
        for gap in reading.gaps().iter().filter(|gap| self.shows(gap.cpu)) {
            warnings.push(format!(
                "CPU {} came online and was not counted for up to {:.6} s, until {:.6} s",
                gap.cpu,
                gap.at_most.as_secs_f64(),
                gap.end.saturating_duration_since(start).as_secs_f64(),
            ));
        }
        let unmeasured = reading.rows().iter().filter_map(|row| {
            let runs = row.runs().filter(|runs| runs.unmeasured() > 0)?;
            let (unmeasured, name) = (runs.unmeasured(), row.name());
            let unplaced = match runs.total() - runs.per_cpu().values().sum::<u64>() {
                lacking @ 1.. if self.is_split() || self.cpus.is_some() => {
                    format!("; {lacking} were on unknown CPUs, and are not among the runs shown")
                }
                _ => String::new(),
            };
            Some(format!(
                "{unmeasured} runs of program {name} were not measured{unplaced}"
            ))
        });
        warnings.extend(unmeasured);
        for row in rows {
            for count in row.counts() {
                let line = |place| self.line(row, count, place, elapsed);
                let most = if count.event().name() == DURATION {
                    1
                } else {
                    usize::MAX
                };
                lines.extend(columns.iter().take(most).map(line));
                warnings.extend(self.shortfall(row, count));
            }
            for place in &columns {
                lines.extend(self.runs_line(row, place, elapsed));
            }
        }
        warnings.extend(
            reading
                .shortfalls()
                .map(|(what, times)| what.describe(times)),
        );
        Report { lines, warnings }
    }

    fn is_split(&self) -> bool {
        self.places.split != Split::None
    }

    fn shows(&self, cpu: CpuId) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }

    /// Why a sum over CPUs is withheld, or is an estimate.
    fn shortfall(&self, row: &Row, count: &Count) -> Option<String> {
        let shown =
            |cpus: &CpuSet| -> CpuSet { cpus.iter().filter(|&cpu| self.shows(cpu)).collect() };
        let (lacking, starved) = (shown(count.lacking()), shown(&count.never_scheduled()));
        let of = self.subject(row).map(|(_, name)| format!(" of {name}"));
        let event = format!("{}{}", count.event(), of.unwrap_or_default());
        let amount = self.amount(count, &Place::All);
        match amount.value {
            _ if self.places.split == Split::Cpu => None,
            Value::NotSupported if !lacking.is_empty() && !amount.enabled.is_zero() => {
                Some(format!(
                    "{event} has no total, because CPUs {lacking} lack the event; the others counted {}",
                    amount.raw
                ))
            }
            Value::Counted(_) if !starved.is_empty() => Some(format!(
                "{event} never got a counter on CPUs {starved}; their share is estimated from the others"
            )),
            _ => None,
        }
    }

    /// `None` stands for all.
    fn cpus_of(&self, place: &Place) -> Option<CpuSet> {
        match place {
            Place::Cpu(cpu) => Some(CpuSet::from_iter([*cpu])),
            Place::Cpus(_, _, cpus) => Some(cpus.clone()),
            Place::All | Place::Thread(..) => self.cpus.clone(),
        }
    }

    fn amount(&self, count: &Count, place: &Place) -> Amount {
        if let Place::Thread(_, tid) = place
            && let Some(amount) = count.of_thread(*tid)
        {
            return amount;
        }
        self.cpus_of(place)
            .map_or_else(|| count.total(), |cpus| count.on_cpus(&cpus))
    }

    fn runs(&self, row: &Row, place: &Place) -> Option<u64> {
        let runs = row.runs()?;
        let on = |cpus: CpuSet| cpus.iter().filter_map(|cpu| runs.per_cpu().get(cpu)).sum();
        Some(self.cpus_of(place).map_or(runs.total(), on))
    }

    fn subject(&self, row: &Row) -> Option<(&'static str, String)> {
        let kind = if row.runs().is_some() {
            "program"
        } else {
            "cgroup"
        };
        self.per_row.then(|| (kind, row.name().to_owned()))
    }

    fn line(&self, row: &Row, count: &Count, place: &Place, elapsed: Duration) -> Line {
        let amount = self.amount(count, place);
        let percent_running = if amount.running == amount.enabled {
            100.0
        } else {
            100.0 * amount.running.div_duration_f64(amount.enabled)
        };
        let event = count.event();
        let unit = if event.is_clock() {
            Some((1e-6, "msec"))
        } else {
            event.unit()
        };
        let line = Line {
            place: place.clone(),
            value: amount.value,
            scale: unit.map(|unit| unit.0),
            unit: unit.unwrap_or_default().1.to_owned(),
            error_percent: None,
            event: count.event().to_string(),
            subject: self.subject(row),
            running: amount.running,
            percent_running,
            metric: self.metric(row, count, place, elapsed),
        };
        if event.name() != DURATION {
            return line;
        }
        Line {
            value: Value::Counted(crate::tools::common::nanoseconds(elapsed)),
            unit: "ns".to_owned(),
            running: elapsed,
            metric: None,
            ..line
        }
    }

    fn runs_line(&self, row: &Row, place: &Place, elapsed: Duration) -> Option<Line> {
        let runs = self.runs(row, place)?;
        Some(Line {
            place: place.clone(),
            value: Value::Counted(runs),
            scale: None,
            unit: String::new(),
            error_percent: None,
            event: "runs".to_owned(),
            subject: self.subject(row),
            running: elapsed,
            percent_running: 100.0,
            metric: Some((runs as f64 / elapsed.as_secs_f64(), "/sec")).filter(|m| m.0.is_finite()),
        })
    }

    fn metric(
        &self,
        row: &Row,
        count: &Count,
        place: &Place,
        elapsed: Duration,
    ) -> Option<(f64, &'static str)> {
        let number = |count: &Count| match self.amount(count, place).value {
            Value::Counted(number) => Some(number as f64),
            _ => None,
        };
        let (name, modifiers) = split(count);
        let find = |is_it: &dyn Fn(&Count) -> bool| number(row.counts().iter().find(|c| is_it(c))?);
        // A ratio needs both events to be counted in the same modes.
        let other = |names: &[&str]| {
            find(&|other| {
                let (name, letters) = split(other);
                names.contains(&&*name) && letters == modifiers
            })
        };
        let clock = find(&|other| other.event().is_clock());
        let (value, is_clock) = (number(count)?, count.event().is_clock());
        // Unmeasured runs added nothing to the count. They are known only for all CPUs together.
        let whole = row.runs().filter(|_| self.cpus_of(place).is_none());
        let unmeasured = whole.map_or(0, Runs::unmeasured);
        let measured = self
            .runs(row, place)
            .map(|runs| runs.saturating_sub(unmeasured));
        let ratio = match (measured, &*name) {
            (Some(runs), _) if is_clock => Some((value / runs as f64, "ns per run")),
            (Some(runs), _) => Some((value / runs as f64, "per run")),
            _ if is_clock => Some((value / elapsed.as_nanos() as f64, "CPUs utilized")),
            (_, "cycles" | "cpu-cycles") => clock.map(|ns| (value / ns, "GHz")),
            (_, "instructions") => {
                other(&["cycles", "cpu-cycles"]).map(|c| (value / c, "insn per cycle"))
            }
            (_, "branch-misses") => other(&["branches", "branch-instructions"])
                .map(|all| (100.0 * value / all, "of all branches")),
            (_, "cache-misses") => {
                other(&["cache-references"]).map(|all| (100.0 * value / all, "of all cache refs"))
            }
            (_, misses) => {
                let cache = CACHES
                    .iter()
                    .find(|cache| misses.strip_suffix("-load-misses") == Some(cache.0));
                cache.and_then(|(name, unit)| {
                    Some((100.0 * value / other(&[&format!("{name}-loads")])?, *unit))
                })
            }
        };
        let metric = ratio.or_else(|| clock.map(|ns| (value * 1e9 / ns, "/sec")));
        metric.filter(|(value, _)| value.is_finite())
    }
}

/// An event's name in lower case, and its modifiers.
fn split(count: &Count) -> (String, &str) {
    let name = count.event().name();
    let (name, modifiers) = name.split_once(':').unwrap_or((name, ""));
    (name.to_lowercase(), modifiers)
}
