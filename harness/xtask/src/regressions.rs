//! `cargo xtask regressions`: plants each bug of `tests/regressions/` in a scratch copy of the
//! checkout, and shows that a named test then fails.

mod bug;
mod scratch;

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bug::Bug;
use scratch::Scratch;

use crate::repository::{Repository, list, text};
use crate::setup::{Need, PPC64LE, S390X};

pub const NEEDS: &[Need] = &[S390X, PPC64LE];

#[derive(Default, clap::Args)]
pub struct Args {
    /// Only the bugs with these numbers
    numbers: Vec<u32>,
    /// Only check that every patch applies
    #[arg(long, conflicts_with = "numbers")]
    apply_only: bool,
}

pub fn run(repository: &Repository, args: &Args) -> Result<()> {
    let mut bugs = Bug::all(repository)?;
    let scratch = Scratch::open(repository)?;
    for &number in &args.numbers {
        let is_known = bugs.iter().any(|bug| bug.number == number);
        ensure!(is_known, "tests/regressions has no patch {number}");
    }
    check_patches(repository, &scratch, &bugs)?;
    if args.apply_only {
        return Ok(());
    }
    bugs.retain(|bug| args.numbers.is_empty() || args.numbers.contains(&bug.number));

    // Otherwise a test that always fails would seem to catch its bug.
    let mut shown = Vec::new();
    for bug in &bugs {
        if !shown.contains(&(&bug.cell, &bug.test)) {
            eprintln!("--- without bug {}", bug.number);
            expect_outcome(&scratch, bug, &["--cell", &bug.cell], "clean", "pass")?;
            shown.push((&bug.cell, &bug.test));
        }
    }
    let mut table = vec![HEAD.to_owned()];
    let mut escaped = Vec::new();
    for bug in &bugs {
        eprintln!("--- with bug {}: {}", bug.number, bug.title);
        match plant(&scratch, bug) {
            Ok(()) => table.push(bug.row()),
            Err(error) => {
                eprintln!("{error:#}");
                escaped.push(format!("bug {}: {error:#}", bug.number));
            }
        }
    }
    scratch.restore()?;
    println!("{}", table.join("\n"));
    ensure!(escaped.is_empty(), escaped.join("\n"));
    Ok(())
}

/// CI's part: every patch applies, and the first is caught.
pub fn check(repository: &Repository) -> Result<()> {
    let first = Args {
        numbers: vec![1],
        apply_only: false,
    };
    run(repository, &first)
}

pub fn check_all(repository: &Repository) -> Result<()> {
    run(repository, &Args::default())
}

/// Told only its suite, a hunt finds each bug that `equal` misses.
pub fn check_hunts(repository: &Repository) -> Result<()> {
    let scratch = Scratch::open(repository)?;
    let is_hidden = |bug: &&Bug| {
        bug.missed_in
            .as_ref()
            .is_some_and(|cell| cell.ends_with("/equal"))
    };
    for bug in Bug::all(repository)?.iter().filter(is_hidden) {
        eprintln!("--- hunting bug {}: {}", bug.number, bug.title);
        scratch.restore()?;
        scratch.apply(bug, &[])?;
        let started = Instant::now();
        let ending = scratch.hunt(bug)?;
        eprintln!("--- that took {:.0?}, with the build", started.elapsed());
        ensure!(
            !list(&ending["found"][0]["conditions"]).is_empty(),
            "the hunt missed bug {}: {ending}",
            bug.number
        );
        // The bug's own test shows that these two machines are the edge of this very bug.
        for (machine, outcome) in list(&ending["evidence"][0]).iter().zip(["fail", "pass"]) {
            let flags: Vec<_> = list(&machine["flags"]).iter().map(text).collect();
            expect_outcome(&scratch, bug, &flags, "hunted", outcome)?;
        }
    }
    scratch.restore()
}

const HEAD: &str = "| | Bug | Cell | Test that fails | Missed in |\n|---|---|---|---|---|";
const PAGE: &str = "docs/regressions.md";

/// All that can be checked without a build.
fn check_patches(repository: &Repository, scratch: &Scratch, bugs: &[Bug]) -> Result<()> {
    let plan = repository
        .kmatrix()
        .args(["plan", "--profile=full"])
        .read()?;
    let page = repository.shell.read_file(PAGE)?;
    for bug in bugs {
        let name = bug.patch.display();
        scratch
            .apply(bug, &["--check"])
            .with_context(|| format!("{name} no longer applies"))?;
        for cell in [&bug.cell].into_iter().chain(&bug.missed_in) {
            let runs_it = |line: &str| {
                let mut words = line.split_whitespace();
                words.next() == Some(cell) && words.any(|word| word == bug.suite())
            };
            ensure!(
                plan.lines().any(runs_it),
                "{name}: the full profile does not run {} in {cell}",
                bug.suite()
            );
        }
        let row = bug.row();
        ensure!(page.contains(&row), "{PAGE} lacks the row\n{row}");
    }
    eprintln!("all {} patches apply", bugs.len());
    Ok(())
}

/// A build error, a crash or a timeout is no catch, and neither is a test that only skipped.
fn expect_outcome(
    scratch: &Scratch,
    bug: &Bug,
    machine: &[&str],
    label: &str,
    outcome: &str,
) -> Result<()> {
    let out = format!("{}-{label}", bug.number);
    let tests = scratch.matrix(&out, machine, &["--exact", &bug.test])?;
    match tests.iter().find(|test| test.name == bug.test) {
        Some(test) if test.outcome == outcome && !test.message.starts_with("skipped") => Ok(()),
        _ => bail!(
            "expected `{outcome}` of {} with {}, and got {tests:?}",
            bug.test,
            machine.join(" ")
        ),
    }
}

fn plant(scratch: &Scratch, bug: &Bug) -> Result<()> {
    scratch.restore()?;
    scratch.apply(bug, &[])?;
    expect_outcome(scratch, bug, &["--cell", &bug.cell], "planted", "fail")?;
    let Some(cell) = &bug.missed_in else {
        return Ok(());
    };
    eprintln!("--- in {cell}, where only hotplug tests may fail");
    let out = format!("{}-missed", bug.number);
    let mut tests = scratch.matrix(&out, &["--cell", cell], &["--suite", bug.suite()])?;
    // These take a CPU offline, and so make an unequal machine of any.
    tests.retain(|test| !test.name.contains("::hotplug::"));
    let has_run = tests.iter().any(|test| test.name == bug.test);
    tests.retain(|test| test.outcome != "pass");
    ensure!(
        has_run && tests.is_empty(),
        "{cell} does not miss it: {tests:?}"
    );
    Ok(())
}
