//! The settings of guests. The doc comments here become the JSON Schema's descriptions.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Map;
use crate::secret::Url;
use crate::text::{Size, TimeSpan};

/// Each disk and each share takes a slot on the guest's one PCI bus.
const MAX_DEVICES: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GuestSettings {
    /// Such as 1G. Default: 512M.
    pub memory: Option<Size>,
    /// Added to the kernel's command line.
    pub kernel_args: Vec<Url>,
    /// Set before the tests run.
    pub sysctls: Map<Url>,
    /// Added to the tests' environment.
    pub env: Map<String>,
    /// Added to QEMU's command line, one word each. Such guests always boot cold.
    pub qemu_args: Vec<Url>,
    /// How long to wait for deferred kernel work after a guest's last process. Default: 250ms.
    pub settle: Option<TimeSpan>,
    /// Who runs the tests, such as nobody. Default: root.
    pub user: Option<User>,
    /// The sizes of empty disks, which `$KMATRIX_DISKS` names.
    pub disks: Vec<Size>,
    /// Folders of the host, as `HOST[:GUEST][:rw]`. Such guests always boot cold.
    pub shares: Vec<SharedFolder>,
    /// Whether the guest can reach what the host can, and the host itself at 10.0.2.2.
    pub network: Option<bool>,
    /// Whether the guest has its kernel's headers.
    pub headers: Option<bool>,
}

impl GuestSettings {
    /// Adds to these, and lets `later` win where they differ.
    pub fn add(&mut self, later: &Self) {
        self.memory = later.memory.or(self.memory);
        self.settle = later.settle.or(self.settle);
        self.network = later.network.or(self.network);
        self.headers = later.headers.or(self.headers);
        self.user = later.user.clone().or(self.user.take());
        if !later.disks.is_empty() {
            self.disks.clone_from(&later.disks);
        }
        for share in &later.shares {
            self.shares.retain(|old| old.guest() != share.guest());
            self.shares.push(share.clone());
        }
        self.kernel_args.extend_from_slice(&later.kernel_args);
        self.qemu_args.extend_from_slice(&later.qemu_args);
        self.sysctls.extend(later.sysctls.clone());
        self.env.extend(later.env.clone());
    }

    pub fn check(&self) -> Result<(), String> {
        if self.disks.len().max(self.shares.len()) > MAX_DEVICES {
            Err(format!(
                "a guest has up to {MAX_DEVICES} disks and {MAX_DEVICES} shares"
            ))
        } else if (self.disks.iter()).any(|size| !(1..=1 << 20).contains(&size.mebibytes)) {
            Err("a disk has from 1M to 1024G".into())
        } else {
            Ok(())
        }
    }

    /// Whether the guest may use a file or a port of the host's, which kmatrix can neither see nor save.
    pub fn uses_host_resources(&self) -> bool {
        !self.qemu_args.is_empty() || !self.shares.is_empty()
    }

    /// The user, unless that is root.
    pub fn unprivileged(&self) -> Option<&User> {
        self.user.as_ref().filter(|user| user.id() != 0)
    }

    /// What tells a test about these settings.
    pub fn variables(&self) -> Map<String> {
        let disks = (b'a'..)
            .zip(&self.disks)
            .map(|(letter, _)| format!("/dev/vd{}", char::from(letter)));
        let mut variables =
            Map::from([("KMATRIX_DISKS".into(), disks.collect::<Vec<_>>().join(" "))]);
        if let Some(user) = self.unprivileged() {
            variables.extend([
                ("USER".into(), user.to_string()),
                ("HOME".into(), user.home()),
            ]);
        }
        variables
    }

    /// The words that may hold a URL.
    pub fn words(&self) -> impl Iterator<Item = &Url> {
        self.kernel_args
            .iter()
            .chain(&self.qemu_args)
            .chain(self.sysctls.values())
    }
}

/// A user's name. The guest gets an account for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User(String);

impl User {
    /// Also its group's.
    pub fn id(&self) -> u32 {
        match &*self.0 {
            "root" => 0,
            "nobody" => 65534,
            _ => 1000,
        }
    }

    pub fn home(&self) -> String {
        format!("/home/{self}")
    }
}

impl FromStr for User {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        (is_plain && text.len() <= 32 && text.starts_with(|c: char| c.is_alphabetic() || c == '_'))
            .then(|| Self(text.to_lowercase()))
            .ok_or_else(|| format!("`{text}` is not a user's name; write one like nobody"))
    }
}

impl fmt::Display for User {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

crate::text_scalar!(User);

/// A folder of the host that the guest sees as it changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedFolder {
    pub host: PathBuf,
    guest: Option<PathBuf>,
    pub is_writable: bool,
}

impl SharedFolder {
    pub fn guest(&self) -> &PathBuf {
        self.guest.as_ref().unwrap_or(&self.host)
    }
}

impl FromStr for SharedFolder {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts: Vec<_> = text.split(':').collect();
        let is_mode = |part: &mut &str| ["ro", "rw"].contains(&&*part.to_lowercase());
        let mode = if parts.len() > 1 {
            parts.pop_if(is_mode)
        } else {
            None
        };
        let (host, guest) = match parts[..] {
            [host] if !host.is_empty() => (host, None),
            [host, guest] if !host.is_empty() && guest.starts_with('/') => {
                (host, Some(guest.into()))
            }
            _ => {
                return Err(format!(
                    "`{text}` is not HOST[:GUEST][:rw], where GUEST starts with a slash"
                ));
            }
        };
        Ok(Self {
            host: host.into(),
            guest,
            is_writable: mode.is_some_and(|mode| mode.eq_ignore_ascii_case("rw")),
        })
    }
}

impl fmt::Display for SharedFolder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let guest = self
            .guest
            .as_ref()
            .map(|path| format!(":{}", path.display()));
        let mode = if self.is_writable { ":rw" } else { "" };
        write!(
            formatter,
            "{}{}{mode}",
            self.host.display(),
            guest.unwrap_or_default()
        )
    }
}

crate::text_scalar!(SharedFolder);

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case("data", Some(("data", "data", false)))]
    #[case("rw", Some(("rw", "rw", false)))]
    #[case("data:RW", Some(("data", "data", true)))]
    #[case("a b:/data:ro", Some(("a b", "/data", false)))]
    #[case("data:/data:rw", Some(("data", "/data", true)))]
    #[case("data:wr", None)]
    #[case("data:/data:write", None)]
    #[case(":/data", None)]
    fn a_share_is_writable_only_if_it_says_so(
        #[case] text: &str,
        #[case] meant: Option<(&str, &str, bool)>,
    ) {
        let read = text.parse::<SharedFolder>().ok();
        let parts = read
            .as_ref()
            .map(|own| (own.host.clone(), own.guest().clone(), own.is_writable));
        assert_eq!(
            parts,
            meant.map(|(host, guest, mode)| (host.into(), guest.into(), mode))
        );
        assert_eq!(
            read.as_ref().map(|own| own.to_string().parse().unwrap()),
            read
        );
    }
}
