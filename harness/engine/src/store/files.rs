//! Reading, writing and hashing single files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use kmatrix_model::usage;
use kmatrix_model::yaml::{self, Document};
use sha2::{Digest, Sha256};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panics with a lock")
}

/// Replaces a file in one step, so that a failure leaves the old one whole.
pub fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    replace_with(path, 0o666, |file| Ok(file.write_all(content)?))
}

/// For a file that holds a secret, which only its owner may read.
pub fn replace_private_file(path: &Path, content: &[u8]) -> Result<()> {
    std::fs::create_dir_all(path.with_file_name(""))?;
    replace_with(path, 0o600, |file| Ok(file.write_all(content)?))
}

/// As [`replace_file`], with what `write` writes and this mode.
pub fn replace_with(
    path: &Path,
    mode: u32,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let attempt = || {
        let mut file = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(mode))
            .tempfile_in(std::path::absolute(path)?.with_file_name(""))?;
        let mut buffered = std::io::BufWriter::with_capacity(1 << 16, &mut file);
        write(&mut buffered)?;
        buffered.flush()?;
        drop(buffered);
        file.persist(path)?;
        anyhow::Ok(())
    };
    attempt().with_context(|| format!("writing {}", path.display()))
}

/// Reads a file, a pipe or a device, and stops soon after the limit.
pub fn read_at_most(path: &Path, mebibytes: u64) -> Result<Vec<u8>> {
    let (file, limit, mut content) = (File::open(path)?, mebibytes << 20, Vec::new());
    let fits = file.metadata()?.len() <= limit
        && file.take(limit + 1).read_to_end(&mut content)? as u64 <= limit;
    ensure!(fits, "larger than the limit of {mebibytes} MiB");
    Ok(content)
}

/// Reads a text file that the user has named.
pub fn read_text(path: &Path, mebibytes: u64) -> Result<String> {
    let text = read_at_most(path, mebibytes).and_then(|text| Ok(String::from_utf8(text)?));
    text.map_err(|error| usage!("{}: {error}", path.display()))
}

pub fn read_yaml(path: &Path) -> Result<Document> {
    Document::new(
        path.display(),
        &read_text(path, yaml::MAX_BYTES as u64 >> 20)?,
    )
}

/// Resolves `.` and `..` by their spelling, since a guest has none of the host's links.
pub fn normalise(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(normal.pop()),
            part => normal.push(part),
        }
    }
    normal
}

pub fn sha256_of(path: &Path) -> Result<String> {
    let mut hasher = Sha256::new();
    let file = File::open(path).with_context(|| path.display().to_string())?;
    io::copy(
        &mut io::BufReader::with_capacity(1 << 18, file),
        &mut hasher,
    )?;
    Ok(hex::encode(hasher.finalize()))
}

/// Whether a folder is git's, cargo's, Python's or kmatrix's own.
pub fn is_made(path: &Path) -> bool {
    let marks = [
        "CACHEDIR.TAG",
        "pyvenv.cfg",
        super::output::MANIFEST,
        "bisect.json",
        "hunt.json",
    ];
    path.ends_with(".git")
        || path.ends_with("__pycache__")
        || (path.is_dir() && marks.iter().any(|mark| path.join(mark).exists()))
}

/// Stands for the names and contents of the files at or under `path` that `is_input` picks, and
/// that no tool has made.
pub fn digest_of_tree(path: &Path, is_input: impl Fn(&Path) -> bool) -> Result<String> {
    let entries = walkdir::WalkDir::new(path).sort_by_file_name().into_iter();
    let mut hasher = Sha256::new();
    for file in entries
        .filter_entry(|entry| entry.depth() == 0 || !is_made(entry.path()))
        .flatten()
    {
        if file.path().is_file() && is_input(file.path()) {
            hasher.update(
                file.path()
                    .strip_prefix(path)?
                    .as_os_str()
                    .as_encoded_bytes(),
            );
            hasher.update(sha256_of(file.path())?);
        }
    }
    Ok(hex::encode(hasher.finalize()))
}
