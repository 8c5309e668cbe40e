//! Commands in a pool against warm starts, and a matrix in which nothing has changed.

use std::env::consts::ARCH;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::Target::{AtLeast, AtMost};
use super::kmatrix::{Kmatrix, against};
use super::medians;
use crate::repository::{ARCHES, Repository, quietly};

pub fn run(repository: &Repository) -> Result<()> {
    let kmatrix = Kmatrix::new(repository)?;
    for arch in ARCHES {
        let script =
            format!("for each in $(seq 50); do \"$0\" run --accel tcg --arch {arch} -- true; done");
        kmatrix.run(&format!("run --arch {arch} -- true"))?;
        let fifty = |shell: xshell::Cmd| {
            quietly(shell.args(["-ec", &script]).arg(&kmatrix.program)).map(drop)
        };
        let (pooled, alone) = (
            || fifty(kmatrix.command("pool -- sh")),
            || fifty(repository.command("sh")),
        );
        let [ours, theirs] = medians(1, [&pooled, &alone])?;
        let what = format!("fifty `run -- true` in a pool, {arch}, against fifty warm starts");
        AtLeast(8.0, "× faster").report(&what, &against(ours, theirs), theirs / ours);
    }
    Ok(())
}

/// aya's own unit tests, each in a process of its own.
pub fn nextest(repository: &Repository) -> Result<()> {
    let has_nextest = repository.succeeds(&["cargo", "nextest", "--version"]);
    ensure!(
        has_nextest,
        "this needs `cargo install --locked cargo-nextest`"
    );
    let (kmatrix, aya) = (
        Kmatrix::new(repository)?,
        &crate::projects::AYA.open(repository)?,
    );
    let program = &kmatrix.program;
    let runner = format!(
        "CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER",
        ARCH.to_uppercase()
    );
    (aya.shell).set_var(
        runner,
        format!("{} run --quiet --accel tcg --", program.display()),
    );
    let tests = cmd!(aya, "cargo nextest list --locked --lib")
        .quiet()
        .read()?;
    let words = ["nextest", "run", "--locked", "--lib"];
    let [ours, theirs] = medians(
        1,
        [
            &|| quietly(cmd!(aya, "{program} pool -- cargo {words...}")).map(drop),
            &|| quietly(cmd!(aya, "cargo {words...}")).map(drop),
        ],
    )?;
    let what = format!(
        "aya's {} tests under nextest, with a pool against without",
        tests.lines().count()
    );
    AtLeast(1.0, "× faster").report(&what, &against(ours, theirs), theirs / ours);
    Ok(())
}

/// With this repository's own suites, which have to pass first.
pub fn changed(repository: &Repository) -> Result<()> {
    let (kmatrix, out) = (Kmatrix::new(repository)?, tempfile::tempdir()?);
    let _inside = repository.shell.push_dir(&repository.root);
    let matrix = || {
        let cells = "matrix --changed --profile ci --launcher qemu --suite counting,sched --out";
        quietly(kmatrix.command(cells).arg(out.path())).map(drop)
    };
    let ([first], [again]) = (medians(1, [&matrix])?, medians(5, [&matrix])?);
    let what = "`matrix --changed` with nothing changed, cargo's own check included";
    AtMost(2.0, " s").report(what, &against(again, first), again);
    Ok(())
}
