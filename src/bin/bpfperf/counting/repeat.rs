//! `bpfperf stat -r`: the mean of several runs' reports.

use std::time::Duration;

use bpfperf::counter::Value;

use super::report::{Line, Report};
use crate::recording::output::float;
use crate::spread::Spread;
use crate::tools::common::nanoseconds;

#[derive(Default)]
pub struct Repeats {
    /// Each line, as every run gave it.
    lines: Vec<Vec<Line>>,
    warnings: Vec<String>,
    pub elapsed: Spread,
}

impl Repeats {
    pub fn add(&mut self, report: Report, elapsed: Duration) {
        self.elapsed.add(nanoseconds(elapsed));
        // A CPU that came online adds lines, and an event can be given twice.
        let mut unused: Vec<_> = (0..self.lines.len()).collect();
        for line in report.lines {
            let is_same = |&index: &usize| {
                let other = &self.lines[index][0];
                (&other.place, &other.event, &other.subject)
                    == (&line.place, &line.event, &line.subject)
            };
            match unused.iter().position(is_same) {
                Some(at) => self.lines[unused.remove(at)].push(line),
                None => self.lines.push(vec![line]),
            }
        }
        let run = self.elapsed.count;
        (self.warnings).extend(
            report
                .warnings
                .iter()
                .map(|warning| format!("run {run}: {warning}")),
        );
    }

    pub fn mean(&self) -> Report {
        Report {
            lines: self.lines.iter().map(|runs| mean(runs)).collect(),
            warnings: self.warnings.clone(),
        }
    }
}

fn mean(runs: &[Line]) -> Line {
    let mut values = Spread::default();
    for run in runs {
        if let Value::Counted(value) = run.value {
            values.add(value);
        }
    }
    let average = |all: Vec<f64>| all.iter().sum::<f64>() / float(all.len() as u64);
    let unit = runs.iter().find_map(|run| Some(run.metric?.1));
    let metrics = runs
        .iter()
        .filter_map(|run| run.metric.filter(|own| Some(own.1) == unit));
    let running = average(runs.iter().map(|run| run.running.as_secs_f64()).collect());
    Line {
        value: (values.total.saturating_add(values.count / 2))
            .checked_div(values.count)
            .map_or(runs[0].value, Value::Counted),
        error_percent: Some(values.error_percent()),
        running: Duration::from_secs_f64(running),
        percent_running: average(runs.iter().map(|run| run.percent_running).collect()),
        metric: unit.map(|unit| (average(metrics.map(|own| own.0).collect()), unit)),
        ..runs[0].clone()
    }
}
