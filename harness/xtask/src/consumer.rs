//! Builds `tests/consumer` outside the workspace, as a program and as a shared object, and runs
//! both in a guest.

use anyhow::{Result, ensure};

use crate::repository::Repository;

const MANIFEST: [&str; 2] = ["--manifest-path", "tests/consumer/Cargo.toml"];

pub fn check(repository: &Repository) -> Result<()> {
    // With the workspace's versions and build folder, little is compiled a second time.
    let shell = &repository.shell;
    shell.copy_file("Cargo.lock", "tests/consumer/Cargo.lock")?;
    let cargo = |subcommand| repository.cargo().arg(subcommand).args(MANIFEST);
    cargo("build")
        .arg("--target-dir")
        .arg(&repository.target)
        .run()?;

    cargo("fmt").arg("--check").run()?;
    cargo("clippy")
        .arg("--target-dir")
        .arg(&repository.target)
        .args(["--", "--deny=warnings"])
        .run()?;

    let linked = cargo("tree")
        .args(["--edges", "normal", "--prefix", "none"])
        .read()?;
    let has_clap = linked.lines().any(|line| line.starts_with("clap "));
    ensure!(!has_clap, "the library links clap without the feature cli");

    let built = ["consumer", "dlopen", "libconsumer.so"];
    let built = built.map(|name| repository.target.join("debug").join(name));
    let mut guest = repository.kmatrix().arg("run");
    for file in &built {
        guest = guest.arg("--copy").arg(file);
    }
    let both = r#""$0" && "$1" "$2""#;
    Ok(guest.args(["--", "sh", "-c", both]).args(&built).run()?)
}
