//! The loader and the shared libraries of a host program. Each is found as ld.so(8) finds it on the
//! host, and put where the guest's loader looks at the same step, so programs keep their own apart.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use kmatrix_model::arch::Arch;

use super::Payload;
use super::program::Dynamic;
use crate::host::{Environment, output_of};
use crate::store::files::normalise;

const SYSTEM_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// A path on the host, and what it is to the guest's loader. `$ORIGIN` can make them differ.
#[derive(Clone)]
struct Place {
    host: PathBuf,
    guest: PathBuf,
}

impl Place {
    fn same(path: impl Into<PathBuf>) -> Self {
        let host = path.into();
        Self {
            guest: host.clone(),
            host,
        }
    }

    fn join(&self, name: impl AsRef<Path>) -> Self {
        Self {
            host: self.host.join(&name),
            guest: self.guest.join(name),
        }
    }
}

#[derive(Clone, Copy)]
enum Step {
    /// A path in the ELF file that needs it, or in one that led there.
    Named,
    /// This entry of `LD_LIBRARY_PATH`.
    Variable(usize),
    /// ld.so.cache, of which the guest has none, or a default folder.
    Installed,
}

pub struct Libraries {
    arch: Arch,
    here: PathBuf,
    variable: Vec<PathBuf>,
    used: BTreeSet<usize>,
    cache: OnceLock<Vec<PathBuf>>,
}

impl Libraries {
    pub fn new(environment: &Environment, arch: Arch) -> Self {
        let variable = environment.get("LD_LIBRARY_PATH").into_iter();
        let variable = variable.flat_map(std::env::split_paths);
        Self {
            arch,
            here: environment.folder.clone(),
            variable: variable.map(|own| environment.folder.join(own)).collect(),
            used: BTreeSet::new(),
            cache: OnceLock::new(),
        }
    }

    /// The part of the host's `LD_LIBRARY_PATH` in which libraries were found.
    pub fn variable(&self) -> Result<Option<OsString>> {
        let joined = std::env::join_paths(self.used.iter().map(|&at| &self.variable[at]))?;
        Ok((!joined.is_empty()).then_some(joined))
    }

    /// Where `packages` have one of the distribution's libraries, theirs stands in.
    pub fn add(
        &mut self,
        (host, guest): (&Path, &Path),
        packages: &Payload,
        own: &mut Payload,
    ) -> Result<()> {
        let Some(dynamic) = Dynamic::read(host, self.arch) else {
            return Ok(());
        };
        let Some(loader) = dynamic.loader.clone() else {
            return Ok(());
        };
        let program = Place {
            host: host.canonicalize()?,
            guest: own.follow(guest)?,
        };
        let arch = self.arch;
        let lacks = |name: &str| {
            let program = host.display();
            format!("{program} needs {name}, which is not on this host for {arch}")
        };
        let (home, is_distributions) = (self.add_loader(&loader, packages, own))
            .with_context(|| lacks(&loader.to_string_lossy()))?;

        // A loader outside the distribution, as Nix has, comes with libraries of its own.
        let private = (!is_distributions).then_some(&*home.host);

        // The first to need a name decides, breadth first.
        let mut named = BTreeSet::from_iter(loader.file_name().map(OsString::from));
        let mut waiting = VecDeque::from([(program, dynamic, Vec::new())]);
        while let Some((user, dynamic, inherited)) = waiting.pop_front() {
            let folders = |list: &String| -> Vec<_> {
                let entries = list.split(':');
                entries.map(|own| self.expand(own, &user, &home)).collect()
            };
            // An RPATH also serves the libraries that it leads to. Beside a RUNPATH it is void.
            let runpath = dynamic.runpath.as_ref().map(folders);
            let rpath = dynamic.rpath.as_ref().filter(|_| runpath.is_none());
            let rpath = [rpath.map(folders).unwrap_or_default(), inherited].concat();
            let search = self.search_path(&rpath, runpath.as_deref());
            for name in (dynamic.needed.iter()).filter(|name| named.insert(name.into())) {
                let found = if name.contains('/') {
                    self.first([(self.expand(name, &user, &home), Step::Named)])
                } else {
                    let listed = search.iter().map(|(own, step)| (own.join(name), *step));
                    (self.first(listed)).or_else(|| self.installed(name, private))
                };
                let is_common = (found.as_ref()).is_none_or(|(own, ..)| self.is_common(&own.host));
                if is_distributions && is_common && packages.has(&self.multiarch().join(name)) {
                    // What it needs in turn may be the user's own build.
                    waiting.extend(found.map(|(own, _, needs)| (own, needs, rpath.clone())));
                    continue;
                }
                let (mut library, step, dynamic) = found.with_context(|| lacks(name))?;
                own.add_behind_links(&library.host, &library.guest)?;
                match step {
                    Step::Named => {}
                    Step::Variable(at) => drop(self.used.insert(at)),
                    Step::Installed => {
                        library.guest = home.guest.join(name);
                        if in_usr(&library.guest) != in_usr(&library.host) {
                            own.add_link(&library.guest, &library.host);
                        }
                    }
                }
                waiting.push_back((library, dynamic, rpath.clone()));
            }
        }
        Ok(())
    }

    fn search_path(&self, rpath: &[Place], runpath: Option<&[Place]>) -> Vec<(Place, Step)> {
        let (before, after) = runpath.map_or((rpath, &[][..]), |own| (&[], own));
        let named = |folder: &Place| (folder.clone(), Step::Named);
        let variable = self.variable.iter().enumerate();
        let variable = variable.map(|(at, folder)| (Place::same(folder), Step::Variable(at)));
        let all = before.iter().map(named).chain(variable);
        all.chain(after.iter().map(named)).collect()
    }

    /// Returns a folder that it searches unasked, and whether it is the distribution's loader.
    fn add_loader(
        &self,
        path: &Path,
        packages: &Payload,
        own: &mut Payload,
    ) -> Option<(Place, bool)> {
        let is_common = self.is_common(path);
        let host =
            (path.canonicalize().ok()).or_else(|| Some(self.cross().join(path.file_name()?)))?;
        let libc = is_common.then(|| self.installed("libc.so.6", None));
        let beside = libc.flatten().map_or(host.clone(), |(own, ..)| own.host);
        let mut home = Place::same(beside.parent()?);
        let is_packaged = is_common && packages.has(&in_usr(path));
        if !is_packaged {
            own.add_behind_links(&host, path).ok()?;
        }
        if is_packaged || is_common && !self.arch.is_host() {
            home.guest = self.multiarch();
        }
        Some((home, is_common))
    }

    /// `$PLATFORM` stays, and so matches nothing: it leads to builds for the host's own processor.
    fn expand(&self, text: &str, user: &Place, home: &Place) -> Place {
        let side = |user: &Path, home: &Path| {
            let home = in_usr(home);
            let lib = home.strip_prefix("/usr").unwrap_or(&home);
            let values = [("ORIGIN", user.parent().unwrap_or(user)), ("LIB", lib)];
            (self.here).join(values.iter().fold(text.to_owned(), |text, (name, value)| {
                let value = value.to_string_lossy();
                (text.replace(&format!("${{{name}}}"), &value)).replace(&format!("${name}"), &value)
            }))
        };
        Place {
            host: side(&user.host, &home.host),
            guest: side(&user.guest, &home.guest),
        }
    }

    fn first(
        &self,
        candidates: impl IntoIterator<Item = (Place, Step)>,
    ) -> Option<(Place, Step, Dynamic)> {
        candidates.into_iter().find_map(|(place, step)| {
            Dynamic::read(&place.host, self.arch).map(|dynamic| (place, step, dynamic))
        })
    }

    fn installed(&self, name: &str, private: Option<&Path>) -> Option<(Place, Step, Dynamic)> {
        let private = private.map(|folder| folder.join(name));
        let cached = self.cache.get_or_init(read_cache).iter();
        let cached = cached.filter(|path| path.ends_with(name)).cloned();
        let defaults = [self.multiarch(), self.cross()].into_iter();
        let defaults = defaults.chain(SYSTEM_FOLDERS.map(PathBuf::from));
        let paths = (private.into_iter().chain(cached)).chain(defaults.map(|own| own.join(name)));
        self.first(paths.map(|path| (Place::same(path), Step::Installed)))
    }

    /// Whether it belongs to the host's distribution.
    fn is_common(&self, path: &Path) -> bool {
        let path = normalise(path);
        path.starts_with(self.cross()) || SYSTEM_FOLDERS.iter().any(|own| path.starts_with(own))
    }

    fn multiarch(&self) -> PathBuf {
        Path::new("/usr/lib").join(self.arch.gnu_triplet)
    }

    /// Cross toolchains keep their C library here.
    fn cross(&self) -> PathBuf {
        format!("/usr/{}/lib", self.arch.gnu_triplet).into()
    }
}

/// In a guest, /bin, /lib and their like lead there.
pub fn in_usr(path: &Path) -> PathBuf {
    let rest = path.strip_prefix("/usr").or(path.strip_prefix("/"));
    Path::new("/usr").join(rest.unwrap_or(path))
}

/// The files of ld.so.cache in its order, without builds for a particular processor.
fn read_cache() -> Vec<PathBuf> {
    // A host with musl has no cache.
    let listing = output_of("ldconfig", &duct::cmd!("/sbin/ldconfig", "-p")).unwrap_or_default();
    let lines = listing.lines().filter_map(|line| line.split_once(" => "));
    let plain = lines.filter(|(kind, _)| !kind.contains("hwcap"));
    plain.map(|(_, path)| path.into()).collect()
}
