//! Builds a Python extension with maturin for a guest, and unpacks the wheel.

use std::fs::File;
use std::path::Path;

use anyhow::Context;
use kmatrix_model::arch::Arch;
use kmatrix_model::lock::PackageRequest;

use super::{Builder, Failure};
use crate::host::stdout_of;
use crate::store::cache::{Entry, Kind};
use crate::store::files::sha256_of;
use crate::toolchain::link::{self, Linking};
use crate::toolchain::{pip, rust};

const MATURIN: &str = "maturin==1.17.3";

/// A whole root to link against, since the usual one has only what static programs need.
pub fn libraries(arch: Arch, named: &[String]) -> PackageRequest {
    let usual = link::sysroot(arch).packages;
    let all = usual.iter().chain(named).map(String::as_str);
    link::libraries(arch, all.chain(["libc6", "libgcc-s1"]))
}

/// `package` is the folder of its pyproject.toml. The result is what pip would install.
pub fn build(builder: &Builder, package: &Path, libraries: &[String]) -> Result<Entry, Failure> {
    let Builder {
        host,
        archive,
        spec,
        arch,
    } = *builder;
    let out = tempfile::tempdir().context("making a folder for the wheel")?;
    let run = || {
        let maturin = pip::install(host, MATURIN)?;
        let tree = archive.tree(&self::libraries(arch, libraries))?;
        let mut flags = link::library_flags(&tree, arch);
        flags.push(format!("-Clink-arg=--sysroot={}", tree.path().display()));
        // The guest loads it with its own C library, which the host's may be newer than.
        let linking = Linking::foreign(host, archive, arch, package, Some(&tree))?;
        let mut words = [
            "build",
            "--auditwheel=skip",
            "--color=never",
            "--target",
            arch.rust_target,
        ]
        .map(String::from)
        .to_vec();
        words.push(format!("--out={}", out.path().display()));
        words.extend(
            (spec.build_folder.iter()).map(|folder| format!("--target-dir={}", folder.display())),
        );
        let command = duct::cmd(maturin.join("bin/maturin"), words).dir(package);
        host.build("maturin", &linking.apply_shared(&command, &flags))
    };
    if let Err(error) = stdout_of("maturin", &run()?) {
        rust::require_target(host, package, arch)?;
        return Err(Failure::of_build(builder, &error.to_string()));
    }
    let made = out.path().read_dir().into_iter().flatten().flatten().next();
    let wheel = made.context("maturin made no wheel")?.path();
    let key = format!("wheel-{}", &sha256_of(&wheel)?[..32]);
    Ok(host.cache.entry(Kind::Tool, &key, |folder| {
        Ok(zip::ZipArchive::new(File::open(&wheel)?)?.extract(folder.join("site"))?)
    })?)
}
