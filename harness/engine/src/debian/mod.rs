//! Debian's archive, which has kernels and guests' software: pinned through apt, fetched over HTTP.

mod apt;
pub mod deb;
pub mod mirror;
pub mod program;
mod proxy;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
pub use apt::{Apt, packages as apt_packages};
use kmatrix_model::lock::{Lock, PackageRequest, Pin, PinnedFile};
use kmatrix_model::spec::RunSpec;
use kmatrix_model::usage;
use mirror::Mirrors;
use proxy::Proxies;

use crate::host::Host;
use crate::host::download::{self, Wanted};
use crate::host::http::Request;
use crate::store::cache::{self, DOWNLOAD, Entry, Kind};
use crate::store::files::{lock, read_yaml, replace_file};

/// Most packages are small, so that their time is that of asking for them.
const CONNECTIONS: usize = 4;
const GONE: &str = "Pinned files leave mirrors in time. Add a snapshot archive with --mirror \
    (`{timestamp}` in it stands for the lock's date), bring the file with `kmatrix cache import`, \
    or pin a newer one with `kmatrix lock --update`";

/// Turns requested packages into verified files in the cache.
pub struct Archive<'a> {
    host: Host<'a>,
    mirrors: Mirrors<'a>,
    proxies: Proxies<'a>,
    project_lock: Option<PathBuf>,
    project_packages: BTreeSet<PackageRequest>,
    is_locked: bool,
    known: Mutex<Lock>,
}

/// A missing file is an empty lock.
pub fn read_lock(path: &Path) -> Result<Lock> {
    if path.exists() {
        Lock::parse(&read_yaml(path)?)
    } else {
        Ok(Lock::default())
    }
}

impl<'a> Archive<'a> {
    pub fn new(host: Host<'a>, spec: &RunSpec) -> Self {
        Self {
            host,
            mirrors: Mirrors::new(host.environment),
            proxies: Proxies::new(host.environment),
            project_lock: spec.project.lock.clone(),
            project_packages: spec.project_packages.clone(),
            is_locked: spec.is_locked,
            known: Mutex::new(spec.lock.clone()),
        }
    }

    /// The pin that this run has used, or the one in the project's lock or in the built-in one.
    pub fn known_pin(&self, request: &PackageRequest) -> Option<Pin> {
        let known = lock(&self.known);
        known
            .get(request)
            .or_else(|| Lock::built_in().get(request))
            .cloned()
    }

    /// The known pin, or else a new one.
    pub fn pin(&self, request: &PackageRequest) -> Result<Pin> {
        let project = self
            .project_lock
            .as_ref()
            .filter(|_| self.project_packages.contains(request));
        // The built-in pins change with kmatrix, so they cannot stand in for a project's lock.
        let known = match project {
            Some(_) if self.is_locked => lock(&self.known).get(request).cloned(),
            _ => self.known_pin(request),
        };
        if let Some(pin) = known {
            return Ok(pin);
        }
        let path = project.cloned().unwrap_or_else(|| self.own_lock());
        let _turn = self.host.cache.exclusive("pinning")?;
        let mut file = read_lock(&path)?;
        let pin = match file.get(request) {
            Some(pin) => pin.clone(),
            None if self.is_locked => {
                return Err(usage!(
                    "{} lacks {request}; run `kmatrix lock`",
                    path.display()
                ));
            }
            None => {
                self.host
                    .remark(format_args!("pinning {request} in {}", path.display()));
                let pin = self.resolve(request)?;
                file.insert(pin.clone());
                replace_file(&path, file.to_text()?.as_bytes())?;
                pin
            }
        };
        lock(&self.known).insert(pin.clone());
        Ok(pin)
    }

    /// Holds the pins of packages that were named on command lines, so that the project's stays as it is.
    pub fn own_lock(&self) -> PathBuf {
        self.host.cache.root().join("pins.yaml")
    }

    pub fn apt(&self, suite: &str, arch: kmatrix_model::arch::Arch) -> Result<Apt> {
        Apt::open(self, suite, arch)
    }

    /// Asks the archive what `request` is today.
    pub fn resolve(&self, request: &PackageRequest) -> Result<Pin> {
        let pin = self
            .apt(&request.suite, request.arch)
            .and_then(|apt| apt.resolve(request));
        pin.with_context(|| format!("pinning {request}"))
    }

    /// The pin's files, each at [`DOWNLOAD`] in its entry.
    pub fn fetch(&self, pin: &Pin) -> Result<Vec<Entry>> {
        let fetch = |file: &PinnedFile| {
            let wanted = Wanted {
                name: &file.path,
                sha256: &file.sha256,
                size: Some(file.size),
                most: file.size,
                advice: GONE,
            };
            download::fetch(self.host, &wanted, || {
                let urls = self.mirrors.urls(&pin.date, &file.path)?;
                let place = |url| Request {
                    proxy: self.proxies.to(&url),
                    ..Request::get(url)
                };
                Ok(urls.into_iter().map(place).collect())
            })
        };
        // A mirror that is down is asked for one file only, and one that goes down for few more.
        let mut rest = pin.files.iter();
        let first = rest.next().map(fetch).transpose()?;
        let has_failed = AtomicBool::new(false);
        let files = (self.host).in_parallel(CONNECTIONS, rest.collect(), |file| {
            let fetched = (!has_failed.load(Ordering::Relaxed)).then(|| fetch(file))?;
            has_failed.fetch_or(fetched.is_err(), Ordering::Relaxed);
            Some(fetched)
        });
        self.host.cancel.check()?;
        first
            .map(Ok)
            .into_iter()
            .chain(files.into_iter().flatten())
            .collect()
    }

    /// The packages unpacked as one root file system, without their documentation.
    pub fn tree(&self, request: &PackageRequest) -> Result<Entry> {
        let pins = [self.pin(request)?];
        let key = cache::key(pins[0].hashes());
        (self.host.cache).entry(Kind::Packages, &key, |root| self.unpack(&pins, root))
    }

    pub fn unpack(&self, pins: &[Pin], root: &Path) -> Result<()> {
        deb::merge_usr(root)?;
        for pin in pins {
            for deb in self.fetch(pin)? {
                deb::unpack(&deb.join(DOWNLOAD), root)?;
            }
        }
        Ok(())
    }
}
