//! Finding clang. The build script includes this file too, so it uses only std.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

const HOW_TO_INSTALL: &str = "\
Install it with one of:
  Debian, Ubuntu: sudo apt-get install clang
  Fedora:         sudo dnf install clang
  Arch:           sudo pacman -S clang
or set CLANG to its path.";

/// The compiler that `$CLANG` names, else `clang`, else the newest `clang-N` on `$PATH`.
///
/// The error says how to install one.
pub fn find() -> Result<PathBuf, String> {
    let chosen = env::var_os("CLANG").filter(|name| !name.is_empty());
    search(chosen.as_deref(), &env::var_os("PATH").unwrap_or_default())
}

fn search(chosen: Option<&OsStr>, search_path: &OsStr) -> Result<PathBuf, String> {
    let folders: Vec<PathBuf> = env::split_paths(search_path).collect();
    let on_path = |name: &OsStr| {
        let mut candidates = folders.iter().map(|folder| folder.join(name));
        candidates.find(|path| is_executable(path))
    };
    if let Some(name) = chosen {
        let found = if name.as_encoded_bytes().contains(&b'/') {
            Some(PathBuf::from(name)).filter(|path| is_executable(path))
        } else {
            on_path(name)
        };
        return found.ok_or_else(|| {
            let name = name.display();
            format!("CLANG is set to {name}, which is not a program. {HOW_TO_INSTALL}")
        });
    }
    on_path("clang".as_ref())
        .or_else(|| newest_versioned(&folders))
        .ok_or_else(|| {
            format!(
                "clang is needed to compile BPF programs, and neither clang nor clang-N is on PATH. \
                 {HOW_TO_INSTALL}"
            )
        })
}

fn newest_versioned(folders: &[PathBuf]) -> Option<PathBuf> {
    // Reversed because the last of equal versions wins.
    let entries = folders.iter().rev().flat_map(fs::read_dir).flatten();
    entries
        .flatten()
        .filter_map(|entry| {
            let name = entry.file_name();
            let version: u32 = name.to_str()?.strip_prefix("clang-")?.parse().ok()?;
            Some((version, entry.path()))
        })
        .filter(|(_, path)| is_executable(path))
        .max_by_key(|(version, _)| *version)
        .map(|(_, path)| path)
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    fn search_among(programs: &[&str], chosen: Option<&str>) -> Result<String, String> {
        let folder = tempfile::tempdir().unwrap();
        for name in programs {
            let path = folder.path().join(name);
            fs::write(&path, "").unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        fs::write(folder.path().join("clang-99"), "not executable").unwrap();
        let found = search(chosen.map(OsStr::new), folder.path().as_os_str())?;
        Ok(found.file_name().unwrap().to_str().unwrap().to_owned())
    }

    #[rstest]
    #[case(&["clang", "clang-18"], None, "clang")]
    #[case(&["clang-9", "clang-14", "clang-cpp-19", "clang-format"], None, "clang-14")]
    #[case(&["clang", "clang-14"], Some("clang-14"), "clang-14")]
    fn finds(#[case] programs: &[&str], #[case] chosen: Option<&str>, #[case] expected: &str) {
        assert_eq!(search_among(programs, chosen).unwrap(), expected);
    }

    #[rstest]
    #[case(&["clang-format"], None, "neither clang nor clang-N")]
    #[case(&["clang"], Some("/no/such/clang"), "CLANG is set to /no/such/clang")]
    fn says_how_to_install(
        #[case] programs: &[&str],
        #[case] chosen: Option<&str>,
        #[case] cause: &str,
    ) {
        let message = search_among(programs, chosen).unwrap_err();
        for part in [cause, "apt-get install clang", "dnf install", "pacman -S"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
