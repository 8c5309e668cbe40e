//! The agent for a guest's architecture: prebuilt beside kmatrix, or built from the sources in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};

use crate::debian::Archive;
use crate::host::{Host, stdout_of};
use crate::store::cache::{self, Entry, Kind};
use crate::store::files::replace_file;
use crate::toolchain::link::{Linking, sysroot};
use crate::toolchain::rust;
use kmatrix_model::arch::Arch;

macro_rules! sources {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../agent/", $name)))),+] };
}

const SOURCES: [(&str, &str); 16] = sources!(
    "Cargo.lock.in",
    "Cargo.toml.in",
    "boot.rs",
    "cpus.rs",
    "files.rs",
    "input.rs",
    "kernel.rs",
    "ledger.rs",
    "main.rs",
    "modprobe.rs",
    "port.rs",
    "process.rs",
    "protocol.rs",
    "serve.rs",
    "sys.rs",
    "workload.rs"
);
const NAME: &str = "kmatrix-agent";

static VERSION: LazyLock<String> = LazyLock::new(|| cache::key(SOURCES)[..12].into());

pub struct Agent {
    pub path: PathBuf,
    _entry: Option<Entry>,
}

/// Carries the sources' hash, so that an agent of another version is never taken.
fn file_name(arch: Arch) -> String {
    format!("{NAME}-{arch}-{}", *VERSION)
}

pub fn prebuilt(host: Host, arch: Arch) -> Option<PathBuf> {
    let program = host.environment.program.as_ref()?;
    Some(program.with_file_name(file_name(arch))).filter(|path| path.exists())
}

pub fn get(host: Host, archive: &Archive, arch: Arch) -> Result<Agent> {
    if let Some(path) = prebuilt(host, arch) {
        return Ok(Agent { path, _entry: None });
    }
    let library = cache::key(archive.pin(&sysroot(arch))?.hashes());
    let entry = (host.cache).entry(
        Kind::Tool,
        &format!("{}-{library}", file_name(arch)),
        |folder| build(host, archive, arch, folder),
    )?;
    Ok(Agent {
        path: entry.join(NAME),
        _entry: Some(entry),
    })
}

fn build(host: Host, archive: &Archive, arch: Arch, folder: &Path) -> Result<()> {
    let (programs, linking) = (
        rust::for_agent(host, arch)?.join("bin"),
        Linking::without_compiler(host, archive, arch)?,
    );
    // All architectures share one build of the derive macros.
    let workspace = host.cache.entry(
        Kind::Tool,
        &format!("{NAME}-build-{}", *VERSION),
        |folder| {
            Ok((SOURCES.iter()).try_for_each(|(name, text)| {
                fs::write(folder.join(name.trim_end_matches(".in")), text)
            })?)
        },
    )?;
    let words = "build --release --locked --target-dir target --target".split(' ');
    let cargo = duct::cmd(programs.join("cargo"), words.chain([arch.rust_target]));
    let cargo = cargo
        .env("RUSTC", programs.join("rustc"))
        .dir(workspace.path());
    let home = Path::new(host.environment.get("HOME").unwrap_or_default()).join(".cargo");
    let home = host
        .environment
        .get("CARGO_HOME")
        .map_or(home, PathBuf::from);
    let flags = [format!("--remap-path-prefix={}=/cargo", home.display())];
    let cargo = linking.apply(&cargo, &flags);
    host.remark(format_args!("building the {arch} agent, once"));
    stdout_of("cargo", &host.build("cargo", &cargo)?).context("building the agent")?;
    let built = workspace.join(format!("target/{}/release/{NAME}", arch.rust_target));
    Ok(fs::copy(built, folder.join(NAME)).map(drop)?)
}

pub fn export(host: Host, archive: &Archive, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for arch in Arch::DEFAULT {
        replace_file(
            &folder.join(file_name(arch)),
            &fs::read(get(host, archive, arch)?.path)?,
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_source_file_is_carried() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/agent")).unwrap();
        let mut names: Vec<_> = folder.map(|file| file.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, super::SOURCES.map(|(name, _)| name));
    }
}
