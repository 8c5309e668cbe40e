//! The guest architectures, and what each tool calls them.

use std::fmt;
use std::str::FromStr;

use crate::error::unknown;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    /// Nothing on a host of any other architecture, where every guest is foreign.
    pub fn host() -> Option<Self> {
        std::env::consts::ARCH.parse().ok()
    }

    pub fn is_host(self) -> bool {
        Self::host() == Some(self)
    }

    pub fn of_elf(architecture: object::Architecture) -> Option<Self> {
        match architecture {
            object::Architecture::X86_64 => Some(Self::X86_64),
            object::Architecture::Aarch64 => Some(Self::Aarch64),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn debian(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{self}-unknown-linux-gnu")
    }

    pub fn gnu_triplet(self) -> String {
        format!("{self}-linux-gnu")
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Arch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_lowercase().replace('-', "_");
        Self::ALL
            .into_iter()
            .find(|arch| name == arch.name() || name == arch.debian())
            .ok_or_else(|| unknown("architecture", text, Self::ALL.map(Self::name)))
    }
}

crate::config::text_scalar!(Arch);
