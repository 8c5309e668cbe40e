//! Debian as a source of kernels and guest software: pinned through apt, fetched over plain HTTP.

mod apt;
pub mod deb;
pub mod download;
mod lock;
pub mod mirror;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
pub use apt::Apt;
pub use lock::{Lock, Pin, PinnedFile};

use crate::arch::Arch;
use crate::cache::{self, Cache, Entry, Kind};
use crate::error::usage;
use crate::ui;

pub const DEFAULT_RELEASE: &str = "trixie";

/// Packages as they were asked for, before they are pinned to files.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Wanted {
    pub suite: String,
    pub arch: Arch,
    pub packages: BTreeSet<String>,
    pub dependencies: bool,
}

impl Wanted {
    pub fn alone<S: Into<String>>(
        suite: &str,
        arch: Arch,
        packages: impl IntoIterator<Item = S>,
    ) -> Self {
        let packages = packages
            .into_iter()
            .map(|name| name.into().to_lowercase())
            .collect();
        Self {
            suite: suite.to_lowercase(),
            arch,
            packages,
            dependencies: false,
        }
    }

    /// `packages` are `NAME` or `RELEASE/NAME`.
    pub fn with_dependencies(
        packages: &[String],
        release: Option<&str>,
        arch: Arch,
    ) -> Result<Option<Self>> {
        let suite = Self::release_of(packages, release).map_err(crate::error::Usage)?;
        let names = packages
            .iter()
            .filter_map(|package| package.rsplit('/').next());
        Ok((!packages.is_empty()).then(|| Self {
            dependencies: true,
            ..Self::alone(&suite, arch, names)
        }))
    }

    pub fn release_of(packages: &[String], release: Option<&str>) -> Result<String, String> {
        let prefixes = packages
            .iter()
            .filter_map(|package| Some(package.rsplit_once('/')?.0));
        let releases: BTreeSet<_> = prefixes.chain(release).map(str::to_lowercase).collect();
        match &Vec::from_iter(releases)[..] {
            [] => Ok(DEFAULT_RELEASE.into()),
            [release] => Ok(release.clone()),
            several => Err(format!(
                "packages come from one Debian release, not from {}",
                several.join(" and ")
            )),
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let names = self
            .packages
            .iter()
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(", ");
        write!(formatter, "{names} ({}, {})", self.suite, self.arch)
    }
}

/// Turns wanted packages into verified files in the cache.
pub struct Archive {
    pub cache: Cache,
    pub mirrors: mirror::Mirrors,
    project: Option<ProjectLock>,
    may_pin: bool,
    known: Mutex<Lock>,
}

pub struct ProjectLock {
    pub path: PathBuf,
    /// What the project's files ask for. Anything else, named on a command line, is pinned in the
    /// cache and leaves the project as it is.
    pub wanted: BTreeSet<Wanted>,
}

impl Archive {
    pub fn open(
        cache: Cache,
        mirrors: mirror::Mirrors,
        project: Option<ProjectLock>,
        may_pin: bool,
    ) -> Result<Self> {
        let known = project
            .as_ref()
            .map(|project| Lock::read(&project.path))
            .transpose()?;
        Ok(Self {
            cache,
            mirrors,
            project,
            may_pin,
            known: Mutex::new(known.unwrap_or_default()),
        })
    }

    fn known(&self) -> MutexGuard<'_, Lock> {
        self.known.lock().expect("no thread panics with the lock")
    }

    /// The pin that this run has used, or the one in the project's lock or in the built-in one.
    pub fn known_pin(&self, wanted: &Wanted) -> Option<Pin> {
        self.known()
            .get(wanted)
            .or_else(|| Lock::built_in().get(wanted))
            .cloned()
    }

    /// The known pin, or else a new one.
    pub fn pin(&self, wanted: &Wanted) -> Result<Pin> {
        let project = self
            .project
            .as_ref()
            .filter(|project| project.wanted.contains(wanted));
        // The built-in pins change with kmatrix, so they cannot stand in for a project's lock.
        let known = match project {
            Some(_) if !self.may_pin => self.known().get(wanted).cloned(),
            _ => self.known_pin(wanted),
        };
        if let Some(pin) = known {
            return Ok(pin);
        }
        let path = project.map_or_else(|| self.own_lock(), |project| project.path.clone());
        let _turn = self.cache.exclusive("pinning")?;
        let mut lock = Lock::read(&path)?;
        let pin = match lock.get(wanted) {
            Some(pin) => pin.clone(),
            None if self.may_pin => {
                ui::note(format_args!("pinning {wanted} in {}", path.display()));
                let pin = self.resolve(wanted)?;
                lock.insert(pin.clone());
                lock.write(&path)?;
                pin
            }
            None => {
                return Err(usage!(
                    "{} lacks {wanted}; run `kmatrix lock`",
                    path.display()
                ));
            }
        };
        self.known().insert(pin.clone());
        Ok(pin)
    }

    /// Holds the pins of packages that were named on command lines.
    pub fn own_lock(&self) -> PathBuf {
        self.cache.root().join("pins.yaml")
    }

    /// Asks the archive what `wanted` is today.
    pub fn resolve(&self, wanted: &Wanted) -> Result<Pin> {
        Apt::open(&self.cache, &self.mirrors, &wanted.suite, wanted.arch)
            .and_then(|apt| apt.resolve(wanted))
            .with_context(|| format!("pinning {wanted}"))
    }

    /// The pin's files, each at [`download::FILE`] in its entry.
    pub fn fetch(&self, pin: &Pin) -> Result<Vec<Entry>> {
        let fetch = |file: &PinnedFile| {
            download::fetch(
                &self.cache,
                &file.path,
                &file.sha256,
                Some(file.size),
                || self.mirrors.urls(&pin.date, &file.path),
            )
        };
        pin.files.iter().map(fetch).collect()
    }

    /// The packages unpacked as one root file system, without their documentation.
    pub fn tree(&self, wanted: &Wanted) -> Result<Entry> {
        let pin = self.pin(wanted)?;
        self.cache
            .entry(Kind::Packages, &cache::key(pin.hashes()), |root| {
                self.unpack(std::slice::from_ref(&pin), root)
            })
    }

    pub fn unpack(&self, pins: &[Pin], root: &Path) -> Result<()> {
        deb::merge_usr(root)?;
        for pin in pins {
            self.fetch(pin)?
                .iter()
                .try_for_each(|deb| deb::unpack(&deb.join(download::FILE), root))?;
        }
        Ok(())
    }
}
