//! The programs that kmatrix needs, and how to install each.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use kmatrix_model::arch::Arch;

use super::{Environment, output_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    Qemu(Arch),
    /// Also the linker for Rust.
    CCompiler,
    Clang,
    Lld,
    Go,
    Python,
    Pip,
    Depmod,
    File,
    Debootstrap,
    Gcc,
    Make,
    Flex,
    Bison,
    Bc,
    Pahole,
}

/// Package names for Debian and Ubuntu, Fedora, and Arch.
type Packages = [&'static str; 3];

impl Tool {
    pub fn program(self) -> String {
        match self {
            Self::Qemu(arch) => arch.qemu.into(),
            Self::CCompiler => "cc".into(),
            Self::Debootstrap => "debootstrap".into(),
            Self::Clang => "clang".into(),
            Self::Lld => "ld.lld".into(),
            Self::Go => "go".into(),
            Self::Python => "python3".into(),
            Self::Pip => "pip3".into(),
            Self::Depmod => "depmod".into(),
            Self::File => "file".into(),
            Self::Gcc => "gcc".into(),
            Self::Make => "make".into(),
            Self::Flex => "flex".into(),
            Self::Bison => "bison".into(),
            Self::Bc => "bc".into(),
            Self::Pahole => "pahole".into(),
        }
    }

    pub fn purpose(self) -> String {
        match self {
            Self::Qemu(arch) => format!("boots {arch} guests"),
            Self::CCompiler => "links static programs for this host's architecture".into(),
            Self::Debootstrap => "knows Debian's default mirror".into(),
            Self::Clang => "compiles BPF, and C for other architectures".into(),
            Self::Go => "builds Go suites".into(),
            Self::Lld => "links for other architectures where there is no Rust".into(),
            Self::Python | Self::Pip => "installs virtme-ng and maturin".into(),
            Self::Depmod | Self::File => "is needed by the virtme-ng launcher".into(),
            Self::Gcc | Self::Make | Self::Flex | Self::Bison | Self::Bc | Self::Pahole => {
                "builds kernels".into()
            }
        }
    }

    pub fn packages(self) -> Packages {
        match self {
            Self::Qemu(arch) => arch.qemu_packages,
            Self::CCompiler => ["gcc libc6-dev", "gcc glibc-static", "gcc"],
            Self::Debootstrap => ["debootstrap"; 3],
            Self::Clang => ["clang"; 3],
            Self::Lld => ["lld"; 3],
            Self::Go => ["golang-go", "golang", "go"],
            Self::Python => ["python3", "python3", "python"],
            Self::Pip => ["python3-pip", "python3-pip", "python-pip"],
            Self::Depmod => ["kmod"; 3],
            Self::File => ["file"; 3],
            Self::Gcc => ["gcc libelf-dev", "gcc elfutils-libelf-devel", "gcc libelf"],
            Self::Make => ["make"; 3],
            Self::Flex => ["flex"; 3],
            Self::Bison => ["bison"; 3],
            Self::Bc => ["bc"; 3],
            Self::Pahole => ["pahole", "dwarves", "pahole"],
        }
    }

    /// The program by its plain name, or else its highest version, such as `clang-14`.
    fn find(self, environment: &Environment) -> Option<PathBuf> {
        let program = self.program();
        // Debian leaves their folder out of an ordinary user's PATH.
        let is_for_root = matches!(self, Self::Depmod | Self::Debootstrap);
        let in_sbin = || {
            ["/usr/sbin", "/sbin"]
                .iter()
                .filter(|_| is_for_root)
                .find_map(|folder| environment.which(format!("{folder}/{program}")))
        };
        environment.which(&program).or_else(in_sbin).or_else(|| {
            let folders = std::env::split_paths(environment.get("PATH")?);
            let files = folders
                .filter_map(|folder| folder.read_dir().ok())
                .flatten()
                .flatten();
            let versions = files.filter_map(|file| {
                let name = file.file_name().into_string().ok()?;
                let version = name.strip_prefix(&format!("{program}-"))?;
                Some((version.parse::<u32>().ok()?, file.path()))
            });
            versions.max().map(|(_, path)| path)
        })
    }

    /// Distributions package a compiler's static C library apart from it.
    pub fn check(self, path: PathBuf) -> Result<PathBuf> {
        let library = || output_of("cc", &duct::cmd!(&path, "-print-file-name=libc.a"));
        ensure!(self != Self::CCompiler || library()?.starts_with('/'));
        Ok(path)
    }

    /// Names all that are missing at once.
    pub fn require_all(tools: impl Iterator<Item = Self>, environment: &Environment) -> Result<()> {
        let missing = tools.filter(|tool| environment.which(tool.program()).is_none());
        let (names, packages): (Vec<_>, Vec<_>) = missing
            .map(|tool| (tool.program(), tool.packages()))
            .unzip();
        ensure!(
            names.is_empty(),
            "this needs {}. Install with:\n{}",
            names.join(", "),
            install_commands(&packages)
        );
        Ok(())
    }

    pub fn require(self, environment: &Environment) -> Result<PathBuf> {
        self.find(environment).with_context(|| {
            let (program, commands) = (self.program(), install_commands(&[self.packages()]));
            format!(
                "{program} is missing; it {}. Install it with:\n{commands}",
                self.purpose()
            )
        })
    }
}

/// The commands that install these tools on each kind of distribution.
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
