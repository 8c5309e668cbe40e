//! Builds a project's libtest binaries as static programs for a guest.

use std::io::{BufReader, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cargo_metadata::diagnostic::DiagnosticLevel;
use cargo_metadata::{Message, TargetKind};

use crate::arch::Arch;
use crate::config::CargoSuite;
use crate::debian::{Archive, Wanted};
use crate::host::tools::{self, Tool};
use crate::ui;

/// Static libraries from the oldest supported host release link with any newer C library.
const LIBRARY_RELEASE: &str = "bookworm";

#[derive(Debug, thiserror::Error)]
#[error("the tests do not build for {arch}\n{errors}")]
pub struct BuildFailure {
    arch: Arch,
    errors: String,
}

#[derive(Clone, Debug)]
pub struct TestBinary {
    pub target: String,
    pub is_integration_test: bool,
    pub path: PathBuf,
    pub package_folder: PathBuf,
}

#[derive(Default)]
pub struct Built {
    pub tests: Vec<TestBinary>,
    /// The packages' programs, which tests find through `CARGO_BIN_EXE_<name>`.
    pub programs: Vec<(String, PathBuf)>,
}

pub fn libraries(suite: &CargoSuite, arch: Arch) -> Option<Wanted> {
    (!suite.libraries.is_empty())
        .then(|| Wanted::alone(LIBRARY_RELEASE, arch, suite.libraries.iter()))
}

fn target_variable(arch: Arch) -> String {
    arch.rust_target().replace('-', "_")
}

/// Sets a cargo command up to link statically for `arch`, with only these other flags.
pub fn statically(
    cargo: &duct::Expression,
    arch: Arch,
    flags: &[String],
) -> Result<duct::Expression> {
    let flags = [&["-Ctarget-feature=+crt-static".into()], flags].concat();
    let mut cargo = cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    let target = target_variable(arch);
    let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase());
    if !arch.is_host() && std::env::var_os(&linker).is_none() {
        cargo = cargo.env(linker, Tool::CCompiler(arch).require()?);
    }
    Ok(cargo)
}

/// Builds suites that differ only in `test` with one call of cargo.
pub fn build(
    archive: &Archive,
    project: &Path,
    arch: Arch,
    suites: &[&CargoSuite],
) -> Result<Built> {
    let options = suites[0];
    let mut arguments: Vec<String> = [
        "test",
        "--no-run",
        "--message-format=json",
        "--target",
        &arch.rust_target(),
    ]
    .map(String::from)
    .into();
    let named = [
        ("--package", options.package.as_slice()),
        ("--features", &options.features),
    ];
    let tests = suites.iter().map(|suite| ("--test", suite.test.as_slice()));
    for (flag, values) in named.into_iter().chain(tests) {
        arguments.extend(values.iter().map(|value| format!("{flag}={value}")));
    }
    arguments.extend(options.lib.0.then(|| "--lib".into()));
    arguments.extend((!std::io::stderr().is_terminal()).then(|| "--quiet".into()));
    arguments.extend_from_slice(&options.args);

    let mut cargo = duct::cmd("cargo", arguments)
        .dir(project)
        .stdin_null()
        .unchecked();
    let mut flags: Vec<_> = std::env::var("RUSTFLAGS")
        .unwrap_or_default()
        .split_whitespace()
        .map(String::from)
        .collect();
    // At a random address, each process's code would have to be translated anew by QEMU.
    flags.push("-Crelocation-model=static".into());
    let libraries = libraries(options, arch)
        .map(|wanted| archive.tree(&wanted))
        .transpose()?;
    if let Some(tree) = &libraries {
        flags.push(format!(
            "-Lnative={}",
            tree.join("usr/lib").join(arch.gnu_triplet()).display()
        ));
        // The compilers of Debian's own cross toolchains also look in the host's /usr/include.
        if !arch.is_host() && !Path::new("/etc/debian_version").exists() {
            cargo = cargo.env("CPATH", tree.join("usr/include"));
        }
    }
    let mut output = statically(&cargo, arch, &flags)?
        .reader()
        .context("starting cargo")?;

    let mut built = Built::default();
    let mut errors = String::new();
    for message in Message::parse_stream(BufReader::new(&mut output)) {
        match message? {
            Message::CompilerArtifact(artifact) => {
                let Some(path) = artifact.executable.map(PathBuf::from) else {
                    continue;
                };
                if artifact.profile.test {
                    built.tests.push(TestBinary {
                        is_integration_test: artifact.target.kind.contains(&TargetKind::Test),
                        target: artifact.target.name,
                        path,
                        package_folder: artifact
                            .manifest_path
                            .parent()
                            .unwrap_or(&artifact.manifest_path)
                            .into(),
                    });
                } else if artifact.target.is_bin() {
                    built.programs.push((artifact.target.name, path));
                }
            }
            Message::CompilerMessage(found) if found.message.level == DiagnosticLevel::Error => {
                errors += found
                    .message
                    .rendered
                    .as_deref()
                    .unwrap_or(&found.message.message);
            }
            _ => {}
        }
    }
    if !output
        .try_wait()?
        .is_some_and(|output| output.status.success())
    {
        ensure!(
            tools::has_rust_target(arch),
            tools::missing_rust_target(arch)
        );
        ui::line(&errors);
        return Err(BuildFailure {
            arch,
            errors: errors.lines().take(20).collect::<Vec<_>>().join("\n"),
        }
        .into());
    }
    built.tests.sort_by(|a, b| {
        (&a.package_folder, &a.target, &a.path).cmp(&(&b.package_folder, &b.target, &b.path))
    });
    Ok(built)
}
