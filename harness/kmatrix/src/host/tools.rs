//! The programs that kmatrix needs, and how to install each.

use std::path::PathBuf;

use anyhow::{Result, anyhow};

use crate::arch::Arch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Qemu(Arch),
    /// Also the linker for Rust.
    CCompiler(Arch),
    Clang,
    Python,
    Pip,
    Depmod,
    File,
    Apt,
}

/// Package names for Debian and Ubuntu, Fedora, and Arch.
type Packages = [&'static str; 3];

impl Tool {
    pub const FOR_VIRTME_NG: [Self; 4] = [Self::Python, Self::Pip, Self::Depmod, Self::File];

    pub fn program(self) -> String {
        match self {
            Self::Qemu(arch) => format!("qemu-system-{arch}"),
            Self::CCompiler(arch) if arch.is_host() => "gcc".into(),
            Self::CCompiler(arch) => format!("{}-gcc", arch.gnu_triplet()),
            Self::Clang => "clang".into(),
            Self::Python => "python3".into(),
            Self::Pip => "pip3".into(),
            Self::Depmod => "depmod".into(),
            Self::File => "file".into(),
            Self::Apt => "apt-get".into(),
        }
    }

    pub fn purpose(self) -> String {
        match self {
            Self::Qemu(arch) => format!("boots {arch} guests"),
            Self::CCompiler(arch) => format!("links static programs for {arch}"),
            Self::Clang => "compiles BPF, in projects that have any".into(),
            Self::Python | Self::Pip | Self::Depmod | Self::File => {
                "is needed by the virtme-ng launcher".into()
            }
            Self::Apt => "pins Debian packages that are not locked yet".into(),
        }
    }

    pub fn packages(self) -> Packages {
        match self {
            Self::Qemu(Arch::X86_64) => {
                ["qemu-system-x86", "qemu-system-x86-core", "qemu-system-x86"]
            }
            Self::Qemu(Arch::Aarch64) => [
                "qemu-system-arm",
                "qemu-system-aarch64-core",
                "qemu-system-aarch64",
            ],
            Self::CCompiler(arch) if arch.is_host() => ["gcc libc6-dev", "gcc glibc-static", "gcc"],
            Self::CCompiler(Arch::Aarch64) => [
                "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
                "gcc-aarch64-linux-gnu 'sysroot-aarch64-*-glibc'",
                "aarch64-linux-gnu-gcc",
            ],
            Self::CCompiler(Arch::X86_64) => [
                "gcc-x86-64-linux-gnu libc6-dev-amd64-cross",
                "gcc-x86_64-linux-gnu 'sysroot-x86_64-*-glibc'",
                "x86_64-linux-gnu-gcc",
            ],
            Self::Clang => ["clang"; 3],
            Self::Python => ["python3", "python3", "python"],
            Self::Pip => ["python3-pip", "python3-pip", "python-pip"],
            Self::Depmod => ["kmod"; 3],
            Self::File => ["file"; 3],
            Self::Apt => [
                "apt debian-archive-keyring",
                "apt debian-keyring",
                "apt debian-archive-keyring",
            ],
        }
    }

    /// The program by its plain name, or else its highest version, such as `clang-14`.
    pub fn find(self) -> Option<PathBuf> {
        let program = self.program();
        let mut folders: Vec<_> =
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        // Debian leaves depmod's folder out of an ordinary user's PATH.
        folders.extend((self == Self::Depmod).then(|| "/sbin".into()));
        let plain = which::which_in_global(&program, std::env::join_paths(&folders).ok())
            .ok()?
            .next();
        plain.or_else(|| {
            let files = folders
                .iter()
                .filter_map(|folder| folder.read_dir().ok())
                .flatten()
                .flatten();
            let versions = files.filter_map(|file| {
                let name = file.file_name();
                let version: u32 = name
                    .to_str()?
                    .strip_prefix(&program)?
                    .strip_prefix('-')?
                    .parse()
                    .ok()?;
                Some((version, file.path()))
            });
            versions.max().map(|(_, path)| path)
        })
    }

    /// Distributions package a compiler's static C library apart from it.
    pub fn is_complete(self, path: &std::path::Path) -> bool {
        let library = || super::output_of("gcc", &duct::cmd!(path, "-print-file-name=libc.a"));
        !matches!(self, Self::CCompiler(_)) || library().is_ok_and(|found| found.starts_with('/'))
    }

    pub fn require(self) -> Result<PathBuf> {
        self.find().ok_or_else(|| {
            anyhow!(
                "{} is missing; it {}. Install it with:\n{}",
                self.program(),
                self.purpose(),
                install_commands(&[self.packages()])
            )
        })
    }
}

pub fn install_commands(tools: &[Packages]) -> String {
    let installers = [
        "Debian, Ubuntu:  sudo apt-get install",
        "Fedora:          sudo dnf install",
        "Arch:            sudo pacman -S",
    ];
    let lines = installers.iter().enumerate().map(|(index, installer)| {
        let packages: Vec<_> = tools.iter().map(|packages| packages[index]).collect();
        format!("  {installer} {}", packages.join(" "))
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub fn has_rust_target(arch: Arch) -> bool {
    let rustc = std::env::var_os("RUSTC").unwrap_or("rustc".into());
    let folder = duct::cmd!(
        rustc,
        "--print",
        "target-libdir",
        "--target",
        arch.rust_target()
    );
    super::output_of("rustc", &folder)
        .is_ok_and(|folder| std::path::Path::new(folder.trim()).is_dir())
}

pub fn missing_rust_target(arch: Arch) -> String {
    format!(
        "Rust's standard library for {arch} is missing. Install it with:\n  rustup target add {}",
        arch.rust_target()
    )
}
