//! Links Rust for a guest against Debian's C library from the lock, so that the host needs no cross gcc.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kmatrix_model::arch::Arch;
use kmatrix_model::lock::PackageRequest;

use super::rust;
use crate::debian::{Archive, program};
use crate::host::Host;
use crate::host::tools::Tool;
use crate::store::cache::{self, Entry, Kind};

/// At a random address, each process's code would have to be translated anew by QEMU.
const STATIC: [&str; 2] = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];

pub fn sysroot(arch: Arch) -> PackageRequest {
    let (_, gcc) = arch.sysroot;
    let names = format!("libc6-dev linux-libc-dev libgcc-{gcc}-dev libstdc++-{gcc}-dev");
    PackageRequest::alone(arch.sysroot.0, arch, names.split(' '))
}

/// Suites' static libraries are of the sysroot's release. They also link with a host's newer C library.
pub fn libraries<S: Into<String>>(
    arch: Arch,
    names: impl IntoIterator<Item = S>,
) -> PackageRequest {
    let mut request = PackageRequest::alone(arch.sysroot.0, arch, names);
    // Debian 13's libelf.a lacks some of its own objects. That of the backports is whole, and needs libzstd.
    if request.suite == "trixie" && request.packages.contains("libelf-dev") {
        request.suite += "-backports";
        request.packages.insert("libzstd-dev".into());
    }
    request
}

/// What rustc needs to link with the unpacked [`libraries`].
pub fn library_flags(tree: &Entry, arch: Arch) -> Vec<String> {
    let folder = tree.join("usr/lib").join(arch.gnu_triplet);
    let mut flags = vec![format!("-Lnative={}", folder.display())];
    // No crate knows that libelf may need it.
    flags.extend(
        folder
            .join("libzstd.a")
            .exists()
            .then(|| "-Clink-arg=-lzstd".into()),
    );
    flags
}

/// The host's clang with an architecture's pinned C library and lld, as one program. The same name
/// with `++` is for C++.
struct Compiler {
    name: String,
    scripts: Entry,
    sysroot: Entry,
}

impl Compiler {
    fn new(
        host: Host,
        archive: &Archive,
        arch: Arch,
        project: &Path,
        more: &[String],
    ) -> Result<Self> {
        let clang = Tool::Clang.require(host.environment)?;
        let lld = rust::lld_folder(host, project).or_else(|_| {
            Tool::Lld
                .require(host.environment)
                .map(|lld| lld.with_file_name(""))
        })?;
        let sysroot = archive.tree(&sysroot(arch))?;
        let common = [
            clang.display().to_string(),
            format!("--target={}", arch.gnu_triplet),
            format!("--sysroot={}", sysroot.path().display()),
            format!("-B{}", lld.display()),
            "-fuse-ld=lld".into(),
            "-Qunused-arguments".into(),
        ];
        let line = [&common, more].concat();
        // Makefiles split a compiler's path at spaces, so it is found by name. Cargo rebuilds when that changes.
        let name = format!("kmatrix-{}-clang", &cache::key(&line)[..12]);
        let scripts = host.cache.entry(Kind::Tool, &name, |folder| {
            program::write_script(&folder.join(&name), &line)?;
            program::write_script(
                &folder.join(format!("{name}++")),
                &[&line[..], &["--driver-mode=g++".into()]].concat(),
            )
        })?;
        Ok(Self {
            name,
            scripts,
            sysroot,
        })
    }
}

fn header_flags(tree: Option<&Entry>, arch: Arch) -> Vec<String> {
    let folders = tree
        .iter()
        .flat_map(|tree| ["", arch.gnu_triplet].map(|name| tree.join("usr/include").join(name)));
    folders
        .map(|folder| format!("-idirafter{}", folder.display()))
        .collect()
}

/// A C compiler for the user's own builds, which also finds these packages' headers and libraries.
pub fn compiler(
    host: Host,
    archive: &Archive,
    arch: Arch,
    libraries: &[String],
) -> Result<PathBuf> {
    let request = (!libraries.is_empty()).then(|| self::libraries(arch, libraries));
    let tree = request.map(|own| archive.tree(&own)).transpose()?;
    let mut flags = header_flags(tree.as_ref(), arch);
    let folder = tree
        .as_ref()
        .map(|tree| tree.join("usr/lib").join(arch.gnu_triplet));
    flags.extend(folder.map(|folder| format!("-L{}", folder.display())));
    let made = Compiler::new(host, archive, arch, &host.environment.folder, &flags)?;
    Ok(made.scripts.join(made.name))
}

/// What a cargo command needs in order to link statically.
#[derive(Default)]
pub struct Linking {
    flags: Vec<String>,
    env: Vec<(String, std::ffi::OsString)>,
    _in_use: Vec<Entry>,
}

impl Linking {
    /// With Rust's own lld alone, which is enough where there is no C to compile.
    pub fn without_compiler(host: Host, archive: &Archive, arch: Arch) -> Result<Self> {
        let tree = archive.tree(&sysroot(arch))?;
        let (root, triplet) = (tree.path().display(), arch.gnu_triplet);
        let (libc, gcc) = (
            format!("{root}/usr/lib/{triplet}"),
            format!("{root}/usr/lib/gcc/{triplet}/{}", arch.sysroot.1),
        );
        // A compiler would put these start files around the rest. rustc has its lld in the linker's PATH.
        let line = [
            "rust-lld".into(),
            "-flavor".into(),
            "gnu".into(),
            format!("--sysroot={root}"),
            format!("-L{libc}"),
            format!("-L{gcc}"),
            format!("{libc}/crt1.o"),
            format!("{libc}/crti.o"),
            format!("{gcc}/crtbeginT.o"),
        ];
        let key = format!("linker-{}", cache::key(&line));
        let script = (host.cache).entry(Kind::Tool, &key, |folder| {
            program::write_script(&folder.join("ld"), &line)
        })?;
        let flags = vec![
            format!("-Clinker={}", script.join("ld").display()),
            format!("-Clink-arg={gcc}/crtend.o"),
            format!("-Clink-arg={libc}/crtn.o"),
        ];
        Ok(Self {
            flags,
            env: Vec::new(),
            _in_use: vec![tree, script],
        })
    }

    /// With clang, if the host has it, which then also compiles the C in build scripts.
    /// `headers` is a tree with more of those.
    pub fn foreign(
        host: Host,
        archive: &Archive,
        arch: Arch,
        project: &Path,
        headers: Option<&Entry>,
    ) -> Result<Self> {
        if Tool::Clang.require(host.environment).is_err() {
            return Self::without_compiler(host, archive, arch);
        }
        let Compiler {
            name,
            scripts,
            sysroot,
        } = Compiler::new(host, archive, arch, project, &header_flags(headers, arch))?;
        let folders =
            std::env::split_paths(host.environment.get("PATH").context("PATH is not set")?);
        let mut env = vec![(
            "PATH".into(),
            std::env::join_paths(folders.chain([scripts.path().into()]))?,
        )];
        let target = arch.rust_target.replace('-', "_");
        for (variable, suffix) in [("CC", ""), ("CXX", "++")] {
            let own = [format!("{variable}_{target}"), format!("TARGET_{variable}")];
            if own.iter().all(|name| host.environment.get(name).is_none()) {
                env.push((own[0].clone(), format!("{name}{suffix}").into()));
            }
        }
        Ok(Self {
            flags: vec![format!("-Clinker={name}")],
            env,
            _in_use: vec![sysroot, scripts],
        })
    }

    /// `flags` are the only others that rustc gets.
    pub fn apply(&self, cargo: &duct::Expression, flags: &[String]) -> duct::Expression {
        self.apply_shared(cargo, &[flags, &STATIC.map(String::from)].concat())
    }

    /// What [`Self::apply`] gives every crate, for `cargo rustc` to give only the last.
    pub fn flags(&self) -> Vec<String> {
        [&STATIC.map(String::from), &self.flags[..]].concat()
    }

    /// As [`Self::apply`], for a shared library.
    pub fn apply_shared(&self, cargo: &duct::Expression, flags: &[String]) -> duct::Expression {
        let cargo = cargo.env(
            "CARGO_ENCODED_RUSTFLAGS",
            [flags, &self.flags].concat().join("\x1f"),
        );
        (self.env.iter()).fold(cargo, |cargo, (name, value)| cargo.env(name, value))
    }
}
