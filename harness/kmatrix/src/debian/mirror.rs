//! Which Debian mirrors to use. None is built in.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};

use crate::host;

/// The host is asked only when something has to be downloaded.
#[derive(Default)]
pub struct Mirrors {
    given: Vec<String>,
    discovered: OnceLock<Vec<String>>,
}

fn words(text: &str) -> Vec<String> {
    text.split([' ', ',', '\n', '\r', '\t', '\u{feff}'])
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}

/// One mirror a line.
pub fn saved_file() -> Option<PathBuf> {
    Some(host::user_folder("XDG_CONFIG_HOME", ".config")?.join("mirrors"))
}

pub fn save(mirrors: &[String]) -> Result<PathBuf> {
    let path = saved_file().context("neither XDG_CONFIG_HOME nor HOME is set")?;
    std::fs::create_dir_all(path.with_file_name(""))?;
    host::replace_file(&path, |file| Ok(writeln!(file, "{}", mirrors.join("\n"))?))?;
    Ok(path)
}

impl Mirrors {
    pub fn new(given: &[String]) -> Self {
        Self {
            given: words(&given.join(" ")),
            discovered: OnceLock::new(),
        }
    }

    pub fn list(&self) -> Result<&[String]> {
        let mirrors = if self.given.is_empty() {
            self.discovered.get_or_init(discover)
        } else {
            &self.given
        };
        if mirrors.is_empty() {
            bail!(
                "no Debian mirror is known, since this host's apt uses none. Pass --mirror URL, set \
                 KMATRIX_MIRROR, or save one with `kmatrix doctor --save-mirror URL`"
            );
        }
        Ok(mirrors)
    }

    /// The archive's root on each mirror, as it was at `date`.
    pub fn roots(&self, date: &str) -> Result<Vec<String>> {
        Ok(self
            .list()?
            .iter()
            .map(|mirror| mirror.trim_end_matches('/').replace("{timestamp}", date))
            .collect())
    }

    pub fn urls(&self, date: &str, path: &str) -> Result<Vec<String>> {
        // Some web servers read a plus as a space.
        let path = path.replace('+', "%2B");
        Ok(self
            .roots(date)?
            .iter()
            .map(|root| format!("{root}/{path}"))
            .collect())
    }
}

fn discover() -> Vec<String> {
    if let Some(saved) = saved_file().and_then(|path| std::fs::read_to_string(path).ok()) {
        return words(&saved);
    }
    let mut listed = apt_repositories(&SOURCES_ONLY);
    listed.retain(|mirror| !mirror.ends_with("-security/"));
    let is_debian_by_name = |mirror: &String| mirror.ends_with("/debian/");
    let is_evident = listed.len() == 1 && is_debian_by_name(&listed[0]);
    let mut mirrors = Vec::new();
    if !is_evident {
        mirrors = apt_repositories(&["Label: Debian"]);
    }
    if mirrors.is_empty() {
        // Labels come with `apt-get update`, which a fresh container has not run.
        mirrors.extend(listed.into_iter().filter(is_debian_by_name));
    }
    mirrors.retain(|mirror| mirror.starts_with("http"));
    mirrors
}

/// Keeps apt from its package lists, which in a container it parses anew for half a second.
const SOURCES_ONLY: [&str; 6] = [
    "--no-release-info",
    "--option=Dir::State::lists=/nonexistent",
    "--option=Dir::State::status=/dev/null",
    "--option=Dir::Cache::pkgcache=",
    "--option=Dir::Cache::srcpkgcache=",
    "Component: main",
];

fn apt_repositories(filter: &[&str]) -> Vec<String> {
    let arguments = [&["indextargets", "--format", "$(REPO_URI)"], filter].concat();
    let listing = host::output_of("apt-get", &duct::cmd("apt-get", arguments));
    let mut repositories = words(&listing.unwrap_or_default());
    repositories.dedup();
    repositories
}
