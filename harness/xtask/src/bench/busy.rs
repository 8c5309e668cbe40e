//! Guests on every core: the gain, and the price in errors.

use anyhow::{Context, Result};
use serde_json::Value;

use super::Target::{AtLeast, AtMost};
use super::kmatrix::{Kmatrix, succeed};
use super::{Bench, medians};

/// Every cell of the default profile, with one suite and one round: all suites would take an hour.
pub fn parallel(bench: &mut Bench) -> Result<()> {
    let kmatrix = Kmatrix::new(bench)?;
    let matrix = |flags: &str| {
        succeed(
            kmatrix
                .command(&format!("matrix --suite sched {flags} --file"))
                .arg(bench.repository.root.join("matrix.yaml"))
                .args(["--out", "out"]),
        )
    };
    // Builds the suites and makes the snapshots. It selects no test, which is status 2.
    let _ = matrix("--exact nothing");
    let [one, two] = medians(1, [&|| matrix("--jobs 1"), &|| matrix("--jobs 2")])?;
    Bench::report(
        "`-j 2` against `-j 1`, default profile, `sched` suite",
        &format!("{two:.0} s against {one:.0} s"),
        one / two,
        "× faster",
        &AtLeast(1.8),
    );
    Ok(())
}

/// Speed must not cost trust. Each core runs guests, and one more than that keeps them waiting.
pub fn soak(bench: &mut Bench) -> Result<()> {
    let kmatrix = Kmatrix::new(bench)?;
    let jobs = std::thread::available_parallelism()?.get() + 1;
    for (flag, count, what) in [("", 200, "warm starts"), (" --cold", 40, "cold boots")] {
        let topologies: Vec<_> = (0..count)
            .map(|n| format!("t{n}: {{ possible: 0-7, online: '0,2,5' }}"))
            .collect();
        let more = format!(
            "topologies: {{ {} }}\nprofiles: {{ default: [{{ kernels: [6.12] }}] }}",
            topologies.join(", ")
        );
        kmatrix.suites("empty: { command: [true] }", &more)?;
        let names: Vec<_> = (0..count).map(|n| format!("t{n}")).collect();
        kmatrix
            .command(&format!(
                "matrix --jobs {jobs} --topology {}{flag}",
                names.join(",")
            ))
            .output()?;
        let results = kmatrix.results()?;
        let cells = results["cells"].as_array().context("no cells")?;
        let is_clean = |cell: &&Value| matches!(cell["tests"].as_array().map(Vec::as_slice), Some([test]) if test["outcome"] == "pass");
        let passed = u32::try_from(cells.iter().filter(is_clean).count())?;
        Bench::report(
            &format!("{count} {what} per architecture"),
            &format!("{passed} passed"),
            f64::from(2 * count - passed),
            " errors",
            &AtMost(0.0),
        );
    }
    Ok(())
}
