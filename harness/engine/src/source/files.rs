//! An image or packages, each at a URL and pinned by its hash, or on this host.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kmatrix_model::arch::Arch;
use kmatrix_model::config::{KernelFile, KernelSource};
use kmatrix_model::usage;

use super::package::Format;
use super::{Kernel, Parts};
use crate::debian::Archive;
use crate::host::Host;
use crate::host::download::{self, Wanted};
use crate::host::http::Request;
use crate::store::cache::{self, DOWNLOAD, Entry, file_identity};
use crate::store::files::sha256_of;

pub fn get(
    host: Host,
    _: &Archive,
    source: &KernelSource,
    arch: Option<Arch>,
) -> Option<Result<Kernel>> {
    let files = match source.clone() {
        KernelSource::Url { url, sha256 } => vec![KernelFile::Url { url, sha256 }],
        KernelSource::Files(files) => files,
        _ => return None,
    };
    let kernel = || {
        let keys = files.iter().map(key).collect::<Result<Vec<_>>>()?;
        Kernel::unpacked(host, keys, arch, &|site| {
            let fetched = files.iter().map(|file| fetch(host, file));
            let (paths, _held): (Vec<_>, Vec<_>) = fetched.collect::<Result<_>>()?;
            match &paths[..] {
                // The download may leave the cache before the kernel does.
                [image] if Format::of(image)?.is_none() => {
                    fs::copy(image, site.folder.join(DOWNLOAD))?;
                    Ok(Parts::beside(&site.folder.join(DOWNLOAD)))
                }
                _ => {
                    let names = files.iter().map(ToString::to_string);
                    Parts::of_packages(site, &names.zip(paths).collect::<Vec<_>>())
                }
            }
        })
    };
    Some(kernel().with_context(|| format!("kernel {}", files[0])))
}

/// A file on this host is hashed again only when it has changed.
fn key(file: &KernelFile) -> Result<String> {
    Ok(match file {
        KernelFile::Url { sha256, .. } => sha256.clone(),
        KernelFile::Path { path, sha256 } => {
            let identity = file_identity(path).map_err(|error| usage!("{error:#}"))?;
            cache::key((identity, sha256))
        }
    })
}

fn fetch(host: Host, file: &KernelFile) -> Result<(PathBuf, Option<Entry>)> {
    match file {
        KernelFile::Url { url, sha256 } => {
            let wanted = Wanted {
                name: &url.to_string(),
                sha256,
                size: None,
                most: download::MAX_SIZE,
                advice: "",
            };
            let entry = download::fetch(host, &wanted, || Ok(vec![Request::get(url.clone())]))?;
            Ok((entry.join(DOWNLOAD), Some(entry)))
        }
        KernelFile::Path { path, sha256 } => match sha256 {
            Some(pinned) if sha256_of(path)? != *pinned => {
                Err(usage!("{file}: its SHA-256 is not the pinned one"))
            }
            _ => Ok((path.clone(), None)),
        },
    }
}
