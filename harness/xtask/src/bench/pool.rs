//! Commands in a pool against warm starts, and a matrix in which nothing has changed.

use anyhow::Result;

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
