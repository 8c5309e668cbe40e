//! Planning, merging and reporting a million results, in a thousand cells.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Target::AtMost;
use super::kmatrix::{Kmatrix, against};
use super::{medians, peak_memory};
use crate::reports::browser::Browser;
use crate::repository::Repository;

const TESTS: usize = 1000;
const PARTS: usize = 4;

pub fn run(repository: &Repository) -> Result<()> {
    let kmatrix = Kmatrix::new(repository)?;
    kmatrix.run("matrix --kernel 6.12 --arch x86_64 --topology hole")?;
    let real: Value = repository
        .shell
        .read_file("kmatrix-results/results.json")?
        .parse()?;
    let merge = |cells: usize| {
        for part in 0..PARTS {
            let own = (part..cells)
                .step_by(PARTS)
                .map(|number| cell(&real, number).to_string());
            let text = format!(
                r#"{{"format":1,"guests":{{}},"cells":[{}]}}"#,
                own.collect::<Vec<_>>().join(",")
            );
            repository
                .shell
                .write_file(format!("{cells}-{part}/results.json"), text)?;
        }
        let parts = (0..PARTS).map(|part| format!("{cells}-{part}"));
        anyhow::Ok(format!(
            "report --allow-flaky --out {cells} {}",
            parts.collect::<Vec<_>>().join(" ")
        ))
    };
    let calls = [merge(1000)?, merge(100)?];
    let [large, small] = kmatrix.compare(3, &calls)?;
    AtMost(11.0, "×").report(
        "merging and reporting a million results, against 100,000",
        &against(large, small),
        large / small,
    );
    let peak = peak_memory(Command::from(kmatrix.command(&calls[0])).stdout(Stdio::null()))?;
    AtMost(1000.0, " MB").report("The same: peak memory", "", peak / 1e6);

    let open = |cells: usize| {
        let profile = tempfile::tempdir()?;
        let mut browser = Browser::start(repository, profile.path())?;
        browser.open(&kmatrix.scratch.path().join(format!("{cells}/report.html")))?;
        browser.expect(&format!(
            "one('#count').value.startsWith('{} of')",
            cells * TESTS
        ))?;
        let ready = browser.evaluate("performance.now()")?;
        ready
            .as_f64()
            .map(|milliseconds| milliseconds / 1e3)
            .context("no time")
    };
    let (large, small) = (open(1000)?, open(100)?);
    AtMost(11.0, "×").report(
        "Chromium lists them, against 100,000",
        &against(large, small),
        large / small,
    );

    let plan = |copies: usize| {
        kmatrix.project("", copies)?;
        let names = (0..copies)
            .map(|number| format!("t{number}"))
            .collect::<Vec<_>>();
        kmatrix.run(&format!(
            "plan --kernel 6.12 --arch x86_64 --topology {}",
            names.join(",")
        ))
    };
    let [large, small] = medians(5, [&|| plan(1000), &|| plan(100)])?;
    AtMost(11.0, "×").report(
        "planning a thousand cells, against a hundred",
        &against(large, small),
        large / small,
    );
    Ok(())
}

/// A real cell under another name. One test in a hundred is flaky, and so has a message and output.
fn cell(real: &Value, number: usize) -> Value {
    let mut cell = real["cells"][0].clone();
    let (kernel, topology) = (format!("k{}", number / 25), format!("t{}", number % 25));
    let logs = format!("cells/{kernel}-x86_64-{topology}");
    let test = |index: usize| {
        let name = format!(
            "module_{}::a_test_with_a_name_of_the_usual_length_{index}",
            index / 20
        );
        let mut test = json!({ "suite": "empty", "name": name, "outcome": "pass", "seconds": 0.125, "log": format!("{logs}/empty/{index}.log") });
        if (index + number).is_multiple_of(100) {
            (test["outcome"], test["message"]) = ("flaky".into(), "exit status 101".into());
            test["output"] = format!("assertion {index} failed\n").repeat(20).into();
        }
        test
    };
    cell["tests"] = (0..TESTS).map(test).collect();
    cell["id"] = format!("{kernel}/x86_64/{topology}").into();
    (cell["kernel"], cell["topology"], cell["logs"]) =
        (kernel.into(), topology.into(), logs.into());
    cell
}
