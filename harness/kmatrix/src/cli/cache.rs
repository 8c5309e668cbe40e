//! `kmatrix cache`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use indicatif::HumanBytes;

use crate::cache::{Cache, Kind, sha256_of};
use crate::config::Size;
use crate::debian::download;
use crate::error::usage;
use crate::{host, ui};

#[derive(Args)]
pub struct CacheArgs {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Show its place, size and limit (the default)
    Show,
    /// Remove entries that are not in use, least recently used first
    Prune {
        /// The size to get down to [default: the limit; with --kind, nothing]
        #[arg(long, value_name = "SIZE")]
        to: Option<Size>,
        /// Only entries of this kind, such as snapshots
        #[arg(long)]
        kind: Vec<Kind>,
    },
    /// Write the downloads to a tar file, to keep what mirrors will drop
    Export { file: PathBuf },
    /// Add the downloads in a file from `export`
    Import { file: PathBuf },
}

pub fn run(args: &CacheArgs) -> Result<()> {
    let cache = Cache::open()?;
    match args.action.as_ref().unwrap_or(&Action::Show) {
        Action::Show => show(&cache),
        Action::Prune { to, kind } => {
            let (kinds, default) = if kind.is_empty() {
                (&Kind::ALL[..], Cache::limit()?.bytes())
            } else {
                (&kind[..], 0)
            };
            ui::note(format_args!(
                "freed {}",
                HumanBytes(cache.prune(kinds, to.map_or(default, Size::bytes))?)
            ));
            Ok(())
        }
        Action::Export { file } => export(&cache, file),
        Action::Import { file } => import(&cache, file).with_context(|| file.display().to_string()),
    }
}

fn show(cache: &Cache) -> Result<()> {
    let stored = cache.stored();
    let row = |name: &str, kinds: &[Kind]| {
        let sizes: Vec<_> = stored
            .iter()
            .filter(|entry| kinds.contains(&entry.kind))
            .map(|entry| entry.bytes)
            .collect();
        vec![
            name.into(),
            sizes.len().to_string(),
            HumanBytes(sizes.iter().sum()).to_string(),
        ]
    };
    let mut rows = vec![["kind", "entries", "size"].map(String::from).to_vec()];
    rows.extend(Kind::ALL.map(|kind| row(&kind.to_string(), &[kind])));
    rows.push(row("total", &Kind::ALL));
    let limit = HumanBytes(Cache::limit()?.bytes());
    ui::print(&format!(
        "{}\n{}The limit is {limit} (KMATRIX_CACHE_LIMIT).\n",
        cache.root().display(),
        ui::table(&rows)
    ));
    Ok(())
}

/// Each member is named by its SHA-256.
fn export(cache: &Cache, file: &Path) -> Result<()> {
    let names = cache
        .stored()
        .into_iter()
        .filter(|entry| entry.kind == Kind::Download && entry.path.extension().is_none());
    let mut names: Vec<_> = names
        .filter_map(|entry| entry.path.file_name()?.to_str().map(String::from))
        .collect();
    names.sort();
    host::replace_file(file, |file| {
        let mut archive = tar::Builder::new(file);
        archive.mode(tar::HeaderMode::Deterministic);
        for (name, entry) in names
            .iter()
            .filter_map(|name| Some((name, cache.find(Kind::Download, name)?)))
        {
            archive.append_path_with_name(entry.join(download::FILE), name)?;
        }
        Ok(archive.finish()?)
    })?;
    ui::note(format_args!("exported {} files", names.len()));
    Ok(())
}

fn import(cache: &Cache, file: &Path) -> Result<()> {
    let not_an_export = || usage!("it is not a file from `kmatrix cache export`");
    let mut count = 0;
    for member in tar::Archive::new(File::open(file)?).entries()? {
        let mut member = member.map_err(|_| not_an_export())?;
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        if !download::is_sha256(&name) {
            return Err(not_an_export());
        }
        cache.entry(Kind::Download, &name, |folder| {
            let path = folder.join(download::FILE);
            std::io::copy(&mut member, &mut fs::File::create(&path)?)?;
            ensure!(sha256_of(&path)? == name, "the member {name} is damaged");
            Ok(())
        })?;
        count += 1;
    }
    ui::note(format_args!("imported {count} files"));
    Ok(())
}
