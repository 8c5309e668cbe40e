//! The loader and the shared libraries of a host program, as the host's loader would choose them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kmatrix_model::arch::Arch;
use lddtree::{DependencyAnalyzer, DependencyTree, Library};

use super::Payload;

const SYSTEM_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// Where the guest's loader has to look, since it has no ld.so.cache. A project's own folders sort
/// first, so that its build of a library outranks the distribution's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    is_system: bool,
    pub path: PathBuf,
}

/// Adds them at their own paths. Where a package has one of the distribution's, that stands in.
pub fn add(
    program: &Path,
    arch: Arch,
    from_packages: &Payload,
    payload: &mut Payload,
) -> Result<BTreeSet<Folder>> {
    // Cross toolchains keep their C library here, and multiarch packages in the host's own root.
    let cross = PathBuf::from(format!("/usr/{}/lib", arch.gnu_triplet));
    let multiarch = Path::new("/usr/lib").join(arch.gnu_triplet);
    let mut analyzer = DependencyAnalyzer::new("/".into());
    if !arch.is_host() {
        analyzer = analyzer.library_paths(vec![cross.clone(), multiarch.clone()]);
    }
    let tree = resolve(&analyzer, program).with_context(|| program.display().to_string())?;
    // The packages' own programs could not run with another C library.
    let beside_libc = (tree.libraries.get("libc.so.6")).and_then(|own| own.path.parent());
    let is_system = |library: &Library| {
        let mut folders = SYSTEM_FOLDERS.iter();
        !library.found()
            || library.path.parent() == beside_libc
            || folders.any(|folder| library.path.starts_with(folder))
    };
    let mut folders = BTreeSet::new();
    for (name, library) in &tree.libraries {
        let is_loader = tree.interpreter.as_ref() == Some(name);
        let packaged = if is_loader {
            let path = name.strip_prefix("/usr/").unwrap_or(name);
            Path::new("/usr").join(path.trim_start_matches('/'))
        } else {
            multiarch.join(name)
        };
        let is_system = is_loader || is_system(library);
        if is_system && from_packages.has(&packaged) {
            continue;
        }
        let host = (library.realpath.clone()).unwrap_or_else(|| cross.join(&library.name));
        ensure!(
            host.exists(),
            "{} needs {name}, which is not on this host for {arch}",
            program.display()
        );
        if is_loader {
            payload.add(&host, name.as_ref())?;
        } else {
            payload.add(&host, &library.path)?;
            let path = library.path.parent().map(Path::to_owned);
            folders.extend(path.map(|path| Folder { is_system, path }));
        }
    }
    Ok(folders)
}

/// lddtree looks for every library in the program's `RUNPATH`, and never in that of the library which
/// needs it. So such a library is analysed too. The first to need a name decides, breadth first.
fn resolve(analyzer: &DependencyAnalyzer, program: &Path) -> Result<DependencyTree> {
    let mut tree = analyzer.clone().analyze(program)?;
    let (mut candidates, mut chosen) = (tree.libraries, HashMap::new());
    let named = |names: &[String], all: &HashMap<String, Library>| -> Vec<_> {
        let entry = |name: &String| Some((name.clone(), all.get(name)?.clone()));
        names.iter().filter_map(entry).collect()
    };
    let first = [&tree.needed[..], tree.interpreter.as_slice()].concat();
    let mut waiting = VecDeque::from(named(&first, &candidates));
    while let Some((name, library)) = waiting.pop_front() {
        if chosen.contains_key(&name) {
            continue;
        }
        let folders = [&library.runpath[..], &library.rpath].concat();
        if !folders.is_empty() {
            for (name, found) in analyzer.clone().analyze(&library.path)?.libraries {
                let is_own = folders
                    .iter()
                    .any(|own| found.path == Path::new(own).join(&name));
                if is_own || !candidates.contains_key(&name) {
                    candidates.insert(name, found);
                }
            }
        }
        waiting.extend(named(&library.needed, &candidates));
        chosen.insert(name, library);
    }
    tree.libraries = chosen;
    Ok(tree)
}
