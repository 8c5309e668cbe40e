//! Finds what the host lacks and, with consent, installs it.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use xshell::cmd;

use crate::repository::{Repository, list, text};

/// Something to install: a command that succeeds if it is there, and its packages for Debian and
/// Ubuntu, Fedora, and Arch.
#[derive(Clone, Copy)]
pub struct Need(pub &'static [&'static str], pub [&'static str; 3]);

/// How the names of the needs that rustup meets start.
const COMPONENTS: [&str; 2] = ["llvm-tools", "rust-std-"];

pub const LLVM_TOOLS: Need = Need(
    &[
        "sh",
        "-c",
        r#"test -e "${LLVM_COV:-$(rustc --print=target-libdir)/../bin/llvm-cov}""#,
    ],
    ["llvm-tools"; 3],
);

macro_rules! rust_target {
    ($arch:literal) => {
        Need(
            &[
                "sh",
                "-c",
                concat!(
                    r#"test -d "$(rustc --print=target-libdir --target="#,
                    $arch,
                    r#"-unknown-linux-gnu)""#
                ),
            ],
            [concat!("rust-std-", $arch, "-unknown-linux-gnu"); 3],
        )
    };
}

pub const S390X: Need = rust_target!("s390x");
pub const PPC64LE: Need = rust_target!("powerpc64le");
pub const RISCV64: Need = rust_target!("riscv64gc");

/// What libbpf's build takes, beside the tools that `kmatrix doctor` knows.
const FOR_LIBBPF: [Need; 5] = [
    Need(&["make", "--version"], ["make"; 3]),
    Need(
        &["pkg-config", "--version"],
        ["pkg-config", "pkgconf-pkg-config", "pkgconf"],
    ),
    Need(
        &["pkg-config", "--exists", "libelf"],
        ["libelf-dev", "elfutils-libelf-devel", "libelf"],
    ),
    Need(
        &["pkg-config", "--exists", "zlib"],
        ["zlib1g-dev", "zlib-devel", "zlib"],
    ),
    Need(&["git", "--version"], ["git"; 3]),
];

/// A family of distributions as os-release names it, its command to install packages, and the flag that
/// keeps it from asking. None of them may remove or downgrade a package: with that flag apt refuses
/// a downgrade, and pacman answers no to a conflict.
const INSTALLERS: [(&str, &[&str], &str); 3] = [
    (
        "debian",
        &[
            "apt-get update",
            "env DEBIAN_FRONTEND=noninteractive apt-get install --no-install-recommends --no-remove",
        ],
        " --yes",
    ),
    (
        "fedora",
        &["dnf install --setopt=obsoletes=false --setopt=allow_downgrade=false"],
        " --assumeyes",
    ),
    ("arch", &["pacman --sync --needed"], " --noconfirm"),
];

/// The oldest Rust that the project builds with.
const RUST_VERSION: &str = env!("CARGO_PKG_RUST_VERSION");

#[derive(Default)]
struct Missing {
    packages: Vec<[String; 3]>,
    rust_targets: Vec<String>,
}

impl Missing {
    /// The packages' names for one of [`INSTALLERS`].
    fn names(&self, family: usize) -> String {
        let names: Vec<_> = self.packages.iter().map(|names| &*names[family]).collect();
        names.join(" ")
    }
}

/// What a chore needs.
pub enum Scope {
    /// A command in a guest of the host's architecture.
    HostGuest,
    /// This repository's suites in every default cell, and these.
    Suites(Vec<Need>),
}

impl Scope {
    /// For kmatrix with these arguments.
    pub fn of(arguments: &[OsString]) -> Self {
        let words = arguments.iter().map(|word| word.to_string_lossy());
        let own: Vec<_> = words.take_while(|word| word != "--").collect();
        let is_command = own
            .first()
            .is_some_and(|word| word == "run" || word == "shell");
        let flags = ["-a", "--arch", "--cell", "--launcher"];
        if is_command && !(own.iter()).any(|word| flags.iter().any(|flag| word.starts_with(flag))) {
            Self::HostGuest
        } else {
            Self::Suites(Vec::new())
        }
    }

    fn has(&self, finding: &Value) -> bool {
        let name = text(&finding["name"]);
        matches!(self, Self::Suites(_)) || name == "mirror" || name.contains(ARCH)
    }

    fn needs(&self) -> Vec<Need> {
        match self {
            Self::HostGuest => Vec::new(),
            Self::Suites(more) => [&FOR_LIBBPF[..], more].concat(),
        }
    }
}

/// Also builds kmatrix, which needs only Rust and a C compiler.
pub fn ensure(repository: &Repository, yes: bool, scope: &Scope) -> Result<()> {
    use_private_toolchain(repository)?;
    let quiet = repository.kmatrix_path().exists().then_some("--quiet");
    let build = cmd!(repository, "cargo build --package kmatrix {quiet...}");
    build.quiet().run()?;
    let mut missing = find_missing(repository, scope)?;
    let is_component =
        |[name, ..]: &mut [String; 3]| COMPONENTS.iter().any(|own| name.starts_with(own));
    let components = missing.packages.extract_if(.., is_component);
    let components = &components.map(|[name, ..]| name).collect::<BTreeSet<_>>();
    let add_component =
        (!components.is_empty()).then(|| cmd!(repository, "rustup component add {components...}"));
    let install = install_command(repository, &missing, yes)?;
    let targets = &missing.rust_targets;
    let add_targets =
        (!targets.is_empty()).then(|| cmd!(repository, "rustup target add {targets...}"));
    let mut commands = Vec::from_iter(install.clone());
    commands.extend(
        add_targets
            .iter()
            .chain(&add_component)
            .map(ToString::to_string),
    );
    if commands.is_empty() {
        return Ok(());
    }
    eprintln!("The set-up has to run:\n  {}", commands.join("\n  "));
    ensure!(yes || is_agreed()?, "nothing was installed");
    if let Some(install) = install {
        // xshell would keep the terminal's input from the installer.
        let status = Command::from(cmd!(repository, "sh -c {install}")).status()?;
        ensure!(
            status.success(),
            "installing packages failed ({status}); the set-up never removes or downgrades one to make room"
        );
    }
    if add_targets.is_some_and(|rustup| rustup.run().is_err()) {
        install_private_toolchain(repository)?;
    }

    add_component.iter().try_for_each(xshell::Cmd::run)?;

    let still = find_missing(repository, scope)?;
    let names = format!("{} {}", still.names(0), still.rust_targets.join(" "));
    let names = names.trim();
    ensure!(names.is_empty(), "still missing after the set-up: {names}");
    Ok(())
}

fn is_agreed() -> Result<bool> {
    ensure!(
        io::stdin().is_terminal(),
        "there is no terminal to ask on; run that yourself, or pass --yes"
    );
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim().starts_with(['y', 'Y']))
}

pub fn findings(repository: &Repository) -> Result<Vec<Value>> {
    let doctor = cmd!(repository, "kmatrix doctor --json").ignore_status();
    let report: Value = doctor.read()?.parse().context("kmatrix doctor failed")?;
    Ok(list(&report["findings"]).into())
}

fn find_missing(repository: &Repository, scope: &Scope) -> Result<Missing> {
    let mut missing = Missing::default();
    for finding in findings(repository)? {
        match serde_json::from_value(finding["packages"].clone()) {
            _ if finding["is_present"] == true || !scope.has(&finding) => {}
            Ok(packages) => missing.packages.push(packages),
            Err(_) => missing.rust_targets.push(text(&finding["name"]).into()),
        }
    }
    for Need(probe, packages) in scope.needs() {
        if !repository.succeeds(probe) {
            missing.packages.push(packages.map(String::from));
        }
    }
    Ok(missing)
}

/// A place in [`INSTALLERS`]. Fedora and Arch package apt too, so a program would not tell.
fn family(os_release: &str) -> Option<usize> {
    let values = os_release
        .lines()
        .filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")));
    let mut names = values.flat_map(|value| value.split([' ', '"', '\'']));
    names.find_map(|name| {
        INSTALLERS
            .iter()
            .position(|(family, ..)| name.replace("ubuntu", "debian") == *family)
    })
}

/// Without `yes` the installer asks too: only it knows what it would upgrade.
fn install_command(
    repository: &Repository,
    missing: &Missing,
    yes: bool,
) -> Result<Option<String>> {
    if missing.packages.is_empty() {
        return Ok(None);
    }
    let os_release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let Some(index) = family(&os_release) else {
        bail!(
            "install this distribution's counterparts of these Debian packages: {}",
            missing.names(0)
        );
    };
    let sudo = if repository.is_root()? { "" } else { "sudo " };
    let (_, steps, unasked) = INSTALLERS[index];
    let unasked = if yes { unasked } else { "" };
    let steps: Vec<_> = steps.iter().map(|step| format!("{sudo}{step}")).collect();
    let mut names = missing.names(index);
    if os_release.contains("ubuntu") {
        names = names.replace("linux-perf", "linux-tools-generic");
    }
    // A failed update of some other repository should not stop the install.
    Ok(Some(format!("{}{unasked} {names}", steps.join("; "))))
}

fn use_private_toolchain(repository: &Repository) -> Result<()> {
    let programs = repository.target.join("toolchain/bin");
    if programs.join("cargo").exists() {
        (repository.shell).set_var("PATH", repository.path_with(&programs)?);
    }
    Ok(())
}

/// For hosts whose Rust is not rustup's, or where rustup cannot download.
fn install_private_toolchain(repository: &Repository) -> Result<()> {
    ensure!(
        repository.succeeds(&["micromamba", "--version"]),
        "rustup could not add the target, and there is no micromamba to install a Rust that has it"
    );
    let packages = [
        "rust",
        "rust-std-aarch64-unknown-linux-gnu",
        "rust-std-x86_64-unknown-linux-gnu",
    ]
    .map(|name| format!("{name}={RUST_VERSION}"));
    repository.install_from_conda(&repository.target.join("toolchain"), &packages)?;
    use_private_toolchain(repository)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_installer_follows_os_release() {
        for (text, expected) in [
            ("ID=debian", Some(0)),
            ("ID=linuxmint\nID_LIKE=ubuntu", Some(0)),
            ("VERSION_ID=42\nID=fedora", Some(1)),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"", Some(1)),
            ("ID=manjaro\nID_LIKE=arch", Some(2)),
            ("ID=alpine", None),
        ] {
            assert_eq!(family(text), expected, "{text}");
        }
    }

    #[test]
    fn only_a_command_in_a_plain_guest_needs_no_compilers() {
        for (words, is_plain) in [
            ("run --topology equal,hole -- ls -a", true),
            ("shell", true),
            ("run --arch=aarch64 -- true", false),
            ("run --launcher virtme-ng -- true", false),
            ("hunt --suite counting", false),
        ] {
            let scope = Scope::of(&words.split(' ').map(Into::into).collect::<Vec<_>>());
            let has = |name: &str| scope.has(&serde_json::json!({ "name": name }));
            assert!(has("mirror") && has(&format!("{ARCH}-unknown-linux-gnu")));
            assert_eq!([!has("clang"), scope.needs().is_empty()], [is_plain; 2]);
        }
    }

    #[test]
    fn what_xtask_and_the_agent_share_with_kmatrix_is_compiled_once() {
        let (shell, agent) = (xshell::Shell::new().unwrap(), tempfile::tempdir().unwrap());
        for name in ["Cargo.toml", "Cargo.lock"] {
            (shell.copy_file(format!("../agent/{name}.in"), agent.path().join(name))).unwrap();
        }
        let manifest = format!("--manifest-path={}/Cargo.toml", agent.path().display());
        let choices: [&[&str]; 3] = [
            &["--package=kmatrix"],
            &["--package=xtask"],
            &[&manifest, "--features=beside-kmatrix"],
        ];
        let [kmatrix, others @ ..] = choices.map(|choice| {
            let tree = cmd!(shell, "cargo tree --locked {choice...} --edges=no-dev --prefix=none --no-dedupe '--format={p} {f}'");
            tree.read().unwrap()
        });
        let mut own: Vec<_> = others
            .iter()
            .flat_map(|tree| tree.lines().skip(1))
            .collect();
        own.retain(|line| !line.starts_with("xshell") && !kmatrix.lines().any(|it| it == *line));
        assert_eq!(own, [""; 0]);
    }

    /// Real apt, on a made-up host where the wanted package conflicts with an installed one.
    #[test]
    fn apt_is_not_allowed_to_remove_a_package() {
        let shell = xshell::Shell::new().unwrap();
        if shell.cmd("apt-get").arg("--version").read().is_err() {
            return eprintln!("skipped: this host has no apt");
        }
        let root = tempfile::tempdir().unwrap();
        shell.change_dir(root.path());
        let record = |name: &str, more: &str| {
            format!("Package: {name}\nVersion: 1\nArchitecture: all\n{more}\n")
        };
        let place = root.path().display();
        for (path, content) in [
            (
                "var/lib/dpkg/status",
                record("mine", "Status: install ok installed"),
            ),
            (
                "etc/apt/sources.list",
                "deb [trusted=yes] file:/nowhere ./".into(),
            ),
            (
                "var/lib/apt/lists/_nowhere_._Packages",
                record("wanted", "Conflicts: mine\nFilename: a.deb\nSize: 1"),
            ),
            (
                "apt.conf",
                format!("Dir \"{place}\"; Dir::Cache \"\"; APT::Get::Simulate true;"),
            ),
        ] {
            shell.write_file(path, content).unwrap();
        }
        let (_, steps, unasked) = INSTALLERS[0];
        let install = shell
            .cmd("sh")
            .arg("-c")
            .arg(format!("{}{unasked} wanted", steps[1]));
        let install = install
            .env("APT_CONFIG", root.path().join("apt.conf"))
            .env("LC_ALL", "C");
        let complaint = install.ignore_status().read_stderr().unwrap();
        assert!(complaint.contains("remove is disabled"), "{complaint}");
    }
}
