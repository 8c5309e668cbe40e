//! The agent for a guest's architecture: prebuilt beside kmatrix, or built from the sources in it.

use std::ffi::{OsStr, OsString};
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
    // A checkout names the folder that kmatrix was built in, which has the agent's dependencies too.
    let beside = host.environment.get("KMATRIX_BUILT_IN");
    provide(host, archive, arch, beside.filter(|_| arch.is_host()))
}

fn provide(host: Host, archive: &Archive, arch: Arch, beside: Option<&OsStr>) -> Result<Agent> {
    if let Some(path) = prebuilt(host, arch) {
        return Ok(Agent { path, _entry: None });
    }
    let key = cache::key((archive.pin(&sysroot(arch))?.hashes(), beside.is_some()));
    let entry = (host.cache).entry(
        Kind::Tool,
        &format!("{}-{key}", file_name(arch)),
        |folder| build(host, archive, arch, beside, folder),
    )?;
    Ok(Agent {
        path: entry.join(NAME),
        _entry: Some(entry),
    })
}

fn build(
    host: Host,
    archive: &Archive,
    arch: Arch,
    beside: Option<&OsStr>,
    folder: &Path,
) -> Result<()> {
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
    let cargo = |words: Vec<OsString>| {
        let cargo = duct::cmd(programs.join("cargo"), words).dir(workspace.path());
        cargo.env("RUSTC", programs.join("rustc"))
    };
    let split = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
    let (cargo, made) = if let Some(target) = beside {
        let mut words = split("rustc --locked --features beside-kmatrix -- -Cpanic=abort");
        words.extend(linking.flags().into_iter().map(OsString::from));
        // The user's own flags may be for the host's processor.
        let cargo = cargo(words).env("CARGO_ENCODED_RUSTFLAGS", "");
        (
            cargo.env("CARGO_TARGET_DIR", target),
            Path::new(target).join("debug"),
        )
    } else {
        let target = arch.rust_target;
        let line = format!("build --release --locked --target-dir target --target {target}");
        let home = Path::new(host.environment.get("HOME").unwrap_or_default()).join(".cargo");
        let home = (host.environment.get("CARGO_HOME")).map_or(home, PathBuf::from);
        let flags = [format!("--remap-path-prefix={}=/cargo", home.display())];
        let made = workspace.join(format!("target/{target}/release"));
        (linking.apply(&cargo(split(&line)), &flags), made)
    };
    host.remark(format_args!("building the {arch} agent, once"));
    stdout_of("cargo", &host.build("cargo", &cargo)?).context("building the agent")?;
    Ok(fs::copy(made.join(NAME), folder.join(NAME)).map(drop)?)
}

pub fn export(host: Host, archive: &Archive, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for arch in Arch::DEFAULT {
        replace_file(
            &folder.join(file_name(arch)),
            &fs::read(provide(host, archive, arch, None)?.path)?,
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
