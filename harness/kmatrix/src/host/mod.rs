//! The machine that kmatrix runs on.

pub mod tools;

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use anyhow::{Context, Result, bail};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// kmatrix's folder under an XDG base folder.
pub fn user_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let base = std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    Some(
        base.or_else(|| Some(std::env::home_dir()?.join(in_home)))?
            .join("kmatrix"),
    )
}

/// Replaces a file in one step, so that a failure leaves the old one whole.
pub fn replace_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let attempt = || {
        let folder = std::path::absolute(path)?.with_file_name("");
        let file = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o666))
            .tempfile_in(folder)?;
        let mut buffered = std::io::BufWriter::new(file);
        write(&mut buffered)?;
        buffered
            .into_inner()
            .map_err(std::io::IntoInnerError::into_error)?
            .persist(path)?;
        anyhow::Ok(())
    };
    attempt().with_context(|| format!("writing {}", path.display()))
}

/// Runs a tool to its end and returns its stdout. A failure carries the end of its stderr.
pub fn output_of(name: &str, command: &duct::Expression) -> Result<String> {
    let command = command
        .stdin_null()
        .stdout_capture()
        .stderr_capture()
        .unchecked();
    let output = command.run().with_context(|| format!("starting {name}"))?;
    if !output.status.success() {
        bail!(
            "{name} failed:\n{}",
            crate::ui::last_lines(&String::from_utf8_lossy(&output.stderr), 20)
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// From now on SIGINT, SIGTERM and SIGHUP only store their number in the returned cell.
pub fn catch_termination() -> Result<Arc<AtomicUsize>> {
    let caught = Arc::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register_usize(signal, Arc::clone(&caught), signal.try_into()?)?;
    }
    Ok(caught)
}

/// As many guests as there are cores, if the free memory holds them.
pub fn default_jobs(guest_mebibytes: u32) -> usize {
    /// QEMU's own share, mostly translated code.
    const OVERHEAD: usize = 300;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let free = free_bytes().unwrap_or(usize::MAX) >> 20;
    cores
        .min(free / (guest_mebibytes as usize + OVERHEAD))
        .max(1)
}

fn free_bytes() -> Option<usize> {
    let number = |text: &str| text.split_whitespace().next()?.parse::<usize>().ok();
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let available = number(meminfo.split_once("MemAvailable:")?.1)? << 10;
    let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max")
        .ok()
        .and_then(|text| number(&text));
    Some(available.min(container.unwrap_or(usize::MAX)))
}

/// The checked-out commit, with `-dirty` after it if tracked files differ from it.
pub fn git_commit(folder: &Path) -> Option<String> {
    let describe = duct::cmd!(
        "git",
        "describe",
        "--always",
        "--abbrev=40",
        "--dirty",
        "--exclude=*"
    );
    Some(output_of("git", &describe.dir(folder)).ok()?.trim().into())
}
