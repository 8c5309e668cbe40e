//! Guests on every core: the gain, and the price in errors.

use anyhow::Result;

use super::Target::{AtLeast, AtMost};
use super::kmatrix::{Kmatrix, in_copies};
use super::medians;
use crate::repository::{Repository, has_one_pass, quietly};

/// A row and a column of the default profile, in one round: all of it would take an hour.
pub fn parallel(repository: &Repository) -> Result<()> {
    let kmatrix = Kmatrix::new(repository)?;
    let cell = "--cell 6.12/x86_64/spare";
    for (choice, what, least) in [
        ("--suite sched", "every cell's `sched` suite", 1.8),
        (cell, "one cell's five core suites", 1.5),
    ] {
        let matrix = |flags: &str| {
            let command = kmatrix.command(&format!("matrix {choice} {flags} --out out --file"));
            quietly(command.arg(repository.root.join("matrix.yaml"))).map(drop)
        };
        // Builds the suites and makes the snapshots. It selects no test, which is status 2.
        let _ = matrix("--exact nothing");
        let [one, two] = medians(1, [&|| matrix("--jobs 1"), &|| matrix("--jobs 2")])?;
        let what = format!("`-j 2` against `-j 1`, {what}");
        let basis = format!("{two:.0} s against {one:.0} s");
        AtLeast(least, "× faster").report(&what, &basis, one / two);
    }
    Ok(())
}

/// Speed must not cost trust. Each core runs guests, and one more than that keeps them waiting.
pub fn soak(repository: &Repository) -> Result<()> {
    let kmatrix = Kmatrix::new(repository)?;
    let jobs = std::thread::available_parallelism()?.get() + 1;
    for (flag, count, what) in [("", 200, "warm starts"), (" --cold", 40, "cold boots")] {
        kmatrix.project("", count)?;
        let matrix = kmatrix.command(&format!("{} --jobs {jobs}{flag}", in_copies(count)));
        matrix.ignore_status().output()?;
        let cells = repository.cells("kmatrix-results")?;
        let passed = cells.iter().filter(|cell| has_one_pass(cell)).count();
        let errors = u32::try_from(2 * count - passed)?.into();
        let what = format!("{count} {what} per architecture");
        AtMost(0.0, " errors").report(&what, &format!("{passed} passed"), errors);
    }
    Ok(())
}
