//! An installed kmatrix with an empty cache, against what it cannot avoid.

use anyhow::{Context, Result};
use xshell::cmd;

use super::Target::AtMost;
use super::kmatrix::Kmatrix;
use super::medians;
use crate::repository::{Repository, quietly};

pub fn installed(repository: &Repository) -> Result<()> {
    let (mirror, shell) = (crate::root::mirror(repository)?, &repository.shell);
    let lock = shell.read_file("vm-images/kernels.lock")?;
    let mut kmatrix = Kmatrix::new(repository)?;
    // As in an archive, with the agents beside it.
    let scratch = kmatrix.scratch.path().to_owned();
    shell.copy_file(&kmatrix.program, &scratch)?;
    kmatrix.run("doctor --export-agents .")?;
    kmatrix.program = scratch.join("kmatrix");

    let caches = shell.create_dir("caches")?;
    let run_in = |cache: &str, words: &str| {
        quietly(kmatrix.command(words).env("KMATRIX_CACHE", cache)).map(drop)
    };
    run_in("full", "run -- true")?;
    let mut transfers = String::new();
    for entry in shell
        .read_dir("full/downloads")?
        .iter()
        .filter(|own| own.is_dir())
    {
        let hash = entry.file_name().unwrap_or_default().to_string_lossy();
        let (before, _) = lock
            .split_once(&*hash)
            .context("a download is not in the lock")?;
        let path = before
            .rsplit("path: ")
            .next()
            .and_then(|own| own.lines().next());
        let url = format!(
            "{}/{}",
            mirror.trim_end_matches('/'),
            path.unwrap_or_default()
        );
        transfers += &["url = ", &url, "\noutput = download\n"].concat();
    }
    let first = || {
        let cache = tempfile::tempdir_in(&caches)?.keep();
        run_in(&cache.to_string_lossy(), "run -- true")
    };
    let curl = || quietly(cmd!(repository, "curl --fail --location --config -").stdin(&transfers));
    let boot = || run_in("full", "run --cold -- true");
    let [first, downloads, boot] = medians(3, [&first, &|| curl().map(drop), &boot])?;
    let what = "`run -- true` with an empty cache, against curl's downloads and a cold boot";
    let basis = format!("{first:.1} s against {downloads:.1} s and {boot:.1} s");
    AtMost(1.5, "×").report(what, &basis, first / (downloads + boot));
    Ok(())
}
