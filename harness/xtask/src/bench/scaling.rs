//! What more tests, cells, files and output cost, and what an edit costs.

use std::fmt::Write;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use super::Bench;
use super::Target::AtMost;
use super::kmatrix::{ARCHES, Kmatrix, against, succeed};

const CELL: &str = "6.12/x86_64/hole";
const EDITED_TEST: &str = "counting::program::exact";

pub fn run(bench: &mut Bench) -> Result<()> {
    let kmatrix = Kmatrix::new(bench)?;
    let mut payload = Vec::new();
    std::fs::File::open("/dev/urandom")?
        .take(30_000_000)
        .read_to_end(&mut payload)?;
    kmatrix.write("payload", payload)?;
    kmatrix.write(
        "Cargo.toml",
        "[package]\nname = 'empty'\nedition = '2021'\n[profile.dev]\ndebug = false\n",
    )?;
    for (name, count) in [("few", 50), ("many", 500)] {
        kmatrix.write(
            &format!("tests/{name}.rs"),
            (0..count).fold(String::new(), |tests, n| {
                tests + &format!("#[test] fn t{n}() {{}}\n")
            }),
        )?;
    }
    let mut topologies = "topologies:\n".to_owned();
    for n in 0..40 {
        writeln!(topologies, "  t{n}: {{ possible: 0-7, online: '0,2,5' }}")?;
    }
    kmatrix.suites(
        "few: { cargo: { test: few } }, many: { cargo: { test: many } }, empty: { command: [true] }, \
         quiet: { command: [sh, -c, 'yes some line of output | head -c 10000000'] }, \
         loud: { command: [sh, -c, 'yes some line of output | head -c 100000000'] }",
        &topologies,
    )?;
    let ten_times = |what: &str, [small, large]: [f64; 2]| {
        Bench::report(
            &format!("ten times the {what}"),
            &against(large, small),
            large / small,
            "×",
            &AtMost(11.0),
        );
    };
    for arch in ARCHES {
        let [few, many] = kmatrix.compare(
            3,
            ["few", "many"]
                .map(|suite| format!("matrix --cell 6.12/{arch}/hole --suite {suite}"))
                .each_ref()
                .map(String::as_str),
        )?;
        let basis = format!("500 tests in {many:.2} s, 50 in {few:.2} s");
        Bench::report(
            &format!("one more empty test, {arch}"),
            &basis,
            (many - few) / 450.0 * 1000.0,
            " ms",
            &AtMost(30.0),
        );
        ten_times(&format!("tests, {arch}"), [few, many]);
        let [empty, large] = kmatrix.compare(
            5,
            [
                &format!("run --arch {arch} -- true"),
                &format!("run --arch {arch} --copy payload -- true"),
            ],
        )?;
        Bench::report(
            &format!("a 30 MB payload, {arch}"),
            &against(large, empty),
            large - empty,
            " s more",
            &AtMost(1.0),
        );
    }
    let cells = |count| {
        let names: Vec<_> = (0..count).map(|n| format!("t{n}")).collect();
        format!(
            "matrix --kernel 6.12 --arch x86_64 --suite empty --topology {}",
            names.join(",")
        )
    };
    ten_times("cells (40)", kmatrix.compare(3, [&cells(4), &cells(40)])?);
    ten_times(
        "output (100 MB)",
        kmatrix.compare(
            3,
            [
                &format!("matrix --cell {CELL} --suite quiet"),
                &format!("matrix --cell {CELL} --suite loud"),
            ],
        )?,
    );
    Bench::report(
        "kmatrix's own memory",
        "peak in the runs above",
        kmatrix.peak_bytes.get() / 1e6,
        " MB",
        &AtMost(100.0),
    );
    edit_and_rerun(&kmatrix)
}

/// In this repository, through `cargo xtask`. A wrapper around cargo times the rebuild within it.
fn edit_and_rerun(kmatrix: &Kmatrix) -> Result<()> {
    let (repository, scratch) = (kmatrix.bench.repository, &kmatrix.bench.scratch);
    let wrapper = "#!/bin/sh\nstart=$(date +%s%N)\n\"$CARGO\" \"$@\" || exit\n\
        [ \"$1\" != test ] || echo $(($(date +%s%N) - start)) >\"$0.nanoseconds\"\n";
    kmatrix.write("bin/cargo", wrapper)?;
    std::fs::set_permissions(scratch.join("bin/cargo"), PermissionsExt::from_mode(0o755))?;
    let mut rounds = Vec::new();
    for _ in 0..5 {
        std::fs::File::open(repository.root.join("tests/counting/main.rs"))?
            .set_modified(std::time::SystemTime::now())?;
        let rerun = repository
            .cargo()
            .args([
                "xtask",
                "matrix",
                "--accel=tcg",
                "--cell",
                CELL,
                EDITED_TEST,
                "--out",
            ])
            .arg(scratch.join("rerun"));
        let mut rerun = Command::from(rerun);
        rerun.env(
            "PATH",
            format!("{}/bin:{}", scratch.display(), std::env::var("PATH")?),
        );
        let started = Instant::now();
        succeed(&mut rerun)?;
        let whole = started.elapsed().as_secs_f64();
        rounds.push((
            whole,
            repository
                .shell
                .read_file(scratch.join("bin/cargo.nanoseconds"))?
                .trim()
                .parse::<f64>()?
                / 1e9,
        ));
    }
    rounds.sort_by(|a, b| (a.0 - a.1).total_cmp(&(b.0 - b.1)));
    let (whole, rebuild) = rounds[rounds.len() / 2];
    Bench::report(
        "edit one test and rerun it, against cargo's rebuild",
        &against(whole, rebuild),
        whole - rebuild,
        " s more",
        &AtMost(2.0),
    );
    Ok(())
}
