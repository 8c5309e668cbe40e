//! The instructions that counting adds, from the metrics of the cost suite under icount.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Bench, Target};

const CELL: &str = "6.12/aarch64/hole/icount";

pub fn run(bench: &mut Bench) -> Result<()> {
    let metrics = measure(bench)?;
    let metric = |name: &str| {
        let value = metrics.get(name).copied();
        value.with_context(|| format!("the cost suite gave no metric {name}"))
    };
    let read = metric("counter_read")?;
    for (what, added, floor, reads) in [
        ("A profiled run", "run.added", "run.floor", 2.0),
        (
            "A context switch, shared",
            "switch.system",
            "switch.floor",
            1.0,
        ),
        (
            "A context switch, shared with -p",
            "switch.process",
            "switch.floor",
            1.0,
        ),
    ] {
        let (added, floor) = (metric(added)?, metric(floor)?);
        Bench::report(
            &format!("{what}: instructions added, less the counter reads, to empty probes"),
            &format!("({added} − {reads} × {read}) / {floor}"),
            (added - reads * read) / floor,
            "×",
            &Target::AtMost(1.25),
        );
    }
    let (one, ten) = (metric("opens.one_user")?, metric("opens.ten_users")?);
    Bench::report(
        "Perf events opened by ten sharers, to one",
        &format!("{ten} / {one}"),
        ten / one,
        "×",
        &Target::AtMost(1.0),
    );
    Ok(())
}

fn measure(bench: &Bench) -> Result<HashMap<String, f64>> {
    let (repository, out) = (bench.repository, bench.scratch.join("results"));
    let selection = ["matrix", "overhead::", "--suite", "cost", "--cell", CELL];
    // Its output is captured, to keep it out of the table.
    let kmatrix = repository.kmatrix().args(selection).arg("--out").arg(&out);
    let output = kmatrix.ignore_status().output()?;
    anyhow::ensure!(
        output.status.success(),
        "the cost suite failed:\n{}{}",
        String::from_utf8_lossy(&output.stderr),
        String::from_utf8_lossy(&output.stdout),
    );
    let results: Value = repository
        .shell
        .read_file(out.join("results.json"))?
        .parse()?;
    let tests = results["cells"][0]["tests"].as_array();
    let tests = tests.context("results.json has no tests")?.iter();
    let metrics = tests
        .filter_map(|test| test["metrics"].as_object())
        .flatten();
    Ok(metrics
        .filter_map(|(name, value)| Some((name.clone(), value.as_f64()?)))
        .collect())
}
