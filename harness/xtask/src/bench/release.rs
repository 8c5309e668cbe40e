//! The first verdict and the matrix, side by side with release 0.1.0.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, cmd};

use super::Target::AtMost;
use super::kmatrix::against;
use super::medians;
use crate::repository::{Repository, list, quietly, text};

const RELEASE: &str = "93fa8a8";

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
    let theirs = |more: &[&str]| old.xtask(repository, &[&["matrix"], more].concat());
    let ours = |more: &[&str]| {
        quietly(emulated(cmd!(
            repository,
            "kmatrix matrix {more...} --out {out}"
        )))
        .map(drop)
    };
    // These build the suites and make the snapshots. They select no test, which is status 2.
    let _ = theirs(&["--exact", "nothing"]);
    let _ = ours(&["--exact", "nothing"]);

    let old_out = old.0.join("kmatrix-results");
    let planned = repository.cells(&old_out)?;
    let suites = planned.iter().flat_map(|cell| list(&cell["suites"]));
    let (mut new, mut old) = (Side::default(), Side::default());
    // They take turns suite by suite, since the host's speed drifts within minutes.
    for suite in suites.map(text).collect::<BTreeSet<_>>() {
        let before = Side::of(repository, &old_out, || theirs(&["--suite", suite]))?;
        // So `--failed` runs today's tests of those names, and none of the newer ones.
        let mut results = shell.read_file(old_out.join("results.json"))?;
        for (from, to) in [
            RENAMED,
            (r#""pass""#, r#""fail""#),
            (r#""skip""#, r#""fail""#),
        ] {
            results = results.replace(from, to);
        }
        shell.write_file(out.join("results.json"), results)?;
        let now = Side::of(repository, &out, || ours(&["--failed"]))?;
        now.report(&format!("`{suite}`"), &before)?;
        new.add(now);
        old.add(before);
    }
    new.report("the default profile", &old)
}

/// What one of the two has run, and the seconds and the host's CPU time for it.
#[derive(Default)]
struct Side {
    cells: Vec<Value>,
    wall: f64,
    cpu: f64,
}

impl Side {
    fn of(repository: &Repository, out: &Path, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let started = Instant::now();
        Ok(Self {
            cpu: cpu_time(work)?,
            wall: started.elapsed().as_secs_f64(),
            cells: repository.cells(out)?,
        })
    }

    fn tests(&self) -> impl Iterator<Item = &Value> {
        self.cells.iter().flat_map(|cell| list(&cell["tests"]))
    }

    fn add(&mut self, other: Self) {
        self.cells.extend(other.cells);
        self.wall += other.wall;
        self.cpu += other.cpu;
    }

    fn report(&self, what: &str, old: &Self) -> Result<()> {
        let [count, their_count] = [self, old].map(|side| side.tests().count());
        ensure!(count == their_count, "{count} tests ran for {their_count}");
        let what = format!("{what} of {RELEASE}, {count} results, against that commit");
        let figures = format!("{self} against {old}");
        AtMost(0.5, "×").report(&what, &figures, self.wall / old.wall);
        Ok(())
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { wall, cpu, .. } = self;
        let (cells, tests) = (seconds(self.cells.iter()), seconds(self.tests()));
        write!(
            f,
            "{wall:.0} s (cells {cells:.0} s, tests {tests:.0} s, CPU {cpu:.0} s)"
        )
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
