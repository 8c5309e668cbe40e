//! The first verdict and the matrix, side by side with release 0.1.0.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, cmd};

use super::Target::AtMost;
use super::kmatrix::against;
use super::medians;
use crate::repository::{Repository, list, quietly, text};

const RELEASE: &str = "93fa8a8";
/// These have nearly every test of that release's default profile, whose other cells repeat them.
const CELLS: [&str; 4] = ["--kernel", "6.12", "--topology", "hole"];

/// A test that has since got a second case, and the case that it was.
const RENAMED: (&str, &str) = ("losses_add_up", "losses_add_up::case_1_within_reach");

/// A commit's files, with nothing built and an empty cache.
struct Checkout(PathBuf);

impl Checkout {
    fn new(repository: &Repository, commit: &str, scratch: &Path) -> Result<Self> {
        let tree = repository.shell.create_dir(scratch.join(commit))?;
        quietly(cmd!(repository, "git archive --output {tree}.tar {commit}"))?;
        quietly(cmd!(repository, "tar -xf {tree}.tar -C {tree}"))?;
        Ok(Self(tree))
    }

    fn xtask(&self, repository: &Repository, words: &[&str]) -> Result<()> {
        let _inside = repository.shell.push_dir(&self.0);
        let xtask = emulated(cmd!(repository, "cargo xtask {words...}"));
        // The second is from this checkout's .cargo/config.toml, and each has its own.
        let xtask = ["CARGO_TARGET_DIR", "MALLOC_CONF"]
            .into_iter()
            .fold(xtask, Cmd::env_remove);
        quietly(xtask.env("KMATRIX_CACHE", self.0.with_extension("cache"))).map(drop)
    }
}

fn emulated(command: Cmd) -> Cmd {
    command.env("KMATRIX_ACCEL", "tcg")
}

/// The release needs the host's QEMU and a cross compiler. Its set-up fails with the command that installs them.
pub fn run(repository: &Repository) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let old = Checkout::new(repository, RELEASE, scratch.path())?;
    first_verdict(repository, &old, scratch.path())?;
    matrix(repository, &old, scratch.path())
}

/// Each README's first command for a few cells.
fn first_verdict(repository: &Repository, old: &Checkout, scratch: &Path) -> Result<()> {
    let new = Checkout::new(repository, "HEAD", scratch)?;
    let ours = "kmatrix run --topology equal,hole -- true";
    let theirs = "matrix --cell 6.12/aarch64/hole --suite counting";
    let run =
        |own: &Checkout, line: &str| own.xtask(repository, &line.split(' ').collect::<Vec<_>>());
    let [ours, theirs] = medians(1, [&|| run(&new, ours), &|| run(old, theirs)])?;
    let what = format!("the first verdict from a fresh clone, against one cell at {RELEASE}");
    AtMost(0.5, "×").report(&what, &against(ours, theirs), ours / theirs);
    Ok(())
}

fn matrix(repository: &Repository, old: &Checkout, scratch: &Path) -> Result<()> {
    let (shell, out) = (&repository.shell, scratch.join("results"));
    let theirs = |more: &[&str]| old.xtask(repository, &[&["matrix"], &CELLS[..], more].concat());
    let ours = |more: &[&str]| {
        quietly(emulated(cmd!(
            repository,
            "kmatrix matrix {more...} --out {out}"
        )))
        .map(drop)
    };
    // These build the suites and make the snapshots. They select no test, which is status 2.
    let _ = theirs(&["--exact", "nothing"]);
    let _ = ours(&[&CELLS[..], &["--exact", "nothing"]].concat());

    let old_out = old.0.join("kmatrix-results");
    let planned = repository.cells(&old_out)?;
    let suites = planned.iter().flat_map(|cell| list(&cell["suites"]));
    let (mut new, mut old) = (Side::default(), Side::default());
    // They take turns suite by suite, since the host's speed drifts within minutes.
    for suite in suites.map(text).collect::<BTreeSet<_>>() {
        old.cpu += cpu_time(|| theirs(&["--suite", suite]))?;
        old.cells.extend(repository.cells(&old_out)?);
        // So `--failed` runs today's tests of those names, and none of the newer ones.
        let passed = shell.read_file(old_out.join("results.json"))?;
        let passed = passed.replace(RENAMED.0, RENAMED.1);
        shell.write_file(
            out.join("results.json"),
            passed.replace("\"pass\"", "\"fail\""),
        )?;
        new.cpu += cpu_time(|| ours(&["--failed"]))?;
        new.cells.extend(repository.cells(&out)?);
    }

    let [count, their_count] = [&new, &old].map(|side| side.tests().count());
    ensure!(count == their_count, "{count} tests ran for {their_count}");
    let what = format!("the cells' time for {count} tests of {RELEASE}, against that commit's");
    let ratio = new.seconds() / old.seconds();
    AtMost(0.5, "×").report(&what, &format!("{new} against {old}"), ratio);
    Ok(())
}

/// What one of the two has run, and the host's CPU time for it.
#[derive(Default)]
struct Side {
    cells: Vec<Value>,
    cpu: f64,
}

impl Side {
    fn tests(&self) -> impl Iterator<Item = &Value> {
        self.cells.iter().flat_map(|cell| list(&cell["tests"]))
    }

    fn seconds(&self) -> f64 {
        seconds(self.cells.iter())
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (whole, tests, cpu) = (self.seconds(), seconds(self.tests()), self.cpu);
        write!(f, "{whole:.0} s ({tests:.0} s in tests, {cpu:.0} s of CPU)")
    }
}

fn seconds<'a>(values: impl Iterator<Item = &'a Value>) -> f64 {
    values.filter_map(|own| own["seconds"].as_f64()).sum()
}

/// In seconds, of all the processes that `work` starts and waits for.
fn cpu_time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let so_far = || {
        let stat = std::fs::read_to_string("/proc/self/stat")?;
        let (_, fields) = stat.rsplit_once(") ").context("no fields in stat")?;
        // cutime and cstime, in hundredths.
        let ticks = fields.split(' ').skip(13).take(2).map(str::parse::<f64>);
        anyhow::Ok(ticks.sum::<Result<f64, _>>()? / 100.0)
    };
    let before = so_far()?;
    work()?;
    Ok(so_far()? - before)
}
