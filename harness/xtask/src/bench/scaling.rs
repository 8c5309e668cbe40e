//! What more tests, cells, files and output cost, and what an edit costs.

use std::time::Instant;

use anyhow::Result;
use xshell::cmd;

use super::Target::AtMost;
use super::kmatrix::{Kmatrix, against, in_copies};
use crate::repository::{ARCHES, Repository, quietly};

const CELL: &str = "6.12/x86_64/hole";
const EDITED_TEST: &str = "counting::program::exact";

pub fn run(repository: &Repository) -> Result<()> {
    let (kmatrix, shell) = (Kmatrix::new(repository)?, &repository.shell);
    let random = cmd!(repository, "head -c 30000000 /dev/urandom").output()?;
    shell.write_file("payload", random.stdout)?;
    let manifest = "[package]\nname = 'empty'\nedition = '2021'\n[profile.dev]\ndebug = false\n";
    shell.write_file("Cargo.toml", manifest)?;
    for (name, count) in [("few", 50), ("many", 500)] {
        let tests = (0..count).map(|n| format!("#[test] fn t{n}() {{}}"));
        shell.write_file(
            format!("tests/{name}.rs"),
            tests.collect::<Vec<_>>().join("\n"),
        )?;
    }
    let suites = "few: { cargo: { test: few } }, many: { cargo: { test: many } }, \
        quiet: { command: [sh, -c, 'yes some line of output | head -c 10000000'] }, \
        loud: { command: [sh, -c, 'yes some line of output | head -c 100000000'] }";
    kmatrix.project(suites, 40)?;
    let ten_times = |what: &str, [small, large]: [f64; 2]| {
        let what = format!("ten times the {what}");
        AtMost(11.0, "×").report(&what, &against(large, small), large / small);
    };
    for arch in ARCHES {
        let suite = |name| format!("matrix --cell 6.12/{arch}/hole --suite {name}");
        let [few, many] = kmatrix.compare(3, &["few", "many"].map(suite))?;
        let what = format!("one more empty test, {arch}");
        let basis = format!("500 tests in {many:.2} s, 50 in {few:.2} s");
        AtMost(30.0, " ms").report(&what, &basis, (many - few) / 450.0 * 1000.0);
        ten_times(&format!("tests, {arch}"), [few, many]);

        let run = |flag| format!("run --arch {arch}{flag} -- true");
        let [empty, large] = kmatrix.compare(5, &["", " --copy payload"].map(run))?;
        let what = format!("a 30 MB payload, {arch}");
        AtMost(1.0, " s more").report(&what, &against(large, empty), large - empty);
    }
    let cells = [4, 40].map(|count| in_copies(count) + " --arch x86_64");
    ten_times("cells (40)", kmatrix.compare(3, &cells)?);
    let output = ["quiet", "loud"].map(|suite| format!("matrix --cell {CELL} --suite {suite}"));
    ten_times("output (100 MB)", kmatrix.compare(3, &output)?);
    let peak = kmatrix.peak_bytes.get() / 1e6;
    AtMost(100.0, " MB").report("kmatrix's own memory", "peak in the runs above", peak);
    edit_and_rerun(&kmatrix)
}

/// In this repository, through `cargo xtask`. A wrapper around cargo times the rebuild within it.
fn edit_and_rerun(kmatrix: &Kmatrix) -> Result<()> {
    let (repository, scratch) = (kmatrix.repository, kmatrix.scratch.path());
    let wrapper = "#!/bin/sh\nstart=$(date +%s%N)\n\"$CARGO\" \"$@\" || exit\n\
        [ \"$1\" != test ] || echo $(($(date +%s%N) - start)) >\"$0.nanoseconds\"\n";
    let shell = &repository.shell;
    shell.write_file("bin/cargo", wrapper)?;
    cmd!(repository, "chmod +x bin/cargo").output()?;
    let _in_checkout = shell.push_dir(&repository.root);
    let _wrapped = shell.push_env("PATH", repository.path_with(&scratch.join("bin"))?);
    let mut rounds = Vec::new();
    for _ in 0..5 {
        cmd!(repository, "touch tests/counting/main.rs").output()?;
        let rerun = cmd!(
            repository,
            "cargo xtask matrix --accel=tcg --cell {CELL} --exact {EDITED_TEST}"
        );
        let started = Instant::now();
        quietly(rerun.arg("--out").arg(scratch.join("rerun")))?;
        let whole = started.elapsed().as_secs_f64();
        let rebuild = shell.read_file(scratch.join("bin/cargo.nanoseconds"))?;
        rounds.push((whole, rebuild.trim().parse::<f64>()? / 1e9));
    }
    rounds.sort_by(|a, b| (a.0 - a.1).total_cmp(&(b.0 - b.1)));
    let (whole, rebuild) = rounds[rounds.len() / 2];
    let what = "edit one test and rerun it, against cargo's rebuild";
    AtMost(2.0, " s more").report(what, &against(whole, rebuild), whole - rebuild);
    Ok(())
}
