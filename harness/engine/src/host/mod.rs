//! The machine that kmatrix runs on, as one call of the engine sees it.

pub mod download;
pub mod git;
pub mod http;
pub mod private;
pub mod script;
pub mod tools;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kmatrix_model::secret::{Url, without_credentials};
use kmatrix_model::text::{Size, last_lines};
use kmatrix_model::usage;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::event::{Cancel, Event};
use crate::store::cache::Cache;
use crate::store::files::lock;

/// How soon a wait notices that it is cancelled.
pub const TICK: Duration = Duration::from_millis(50);

/// What a program has from its surroundings. The tools that the engine starts still inherit the
/// process's own variables.
#[derive(Clone, Default)]
pub struct Environment {
    /// Such as `PATH`, `HOME` and `KMATRIX_CACHE`.
    pub variables: BTreeMap<OsString, OsString>,
    /// The current folder.
    pub folder: PathBuf,
    /// The running program. Prebuilt agents are looked for beside it.
    pub program: Option<PathBuf>,
    /// Debian mirrors. With none, the saved ones or those of the host's apt are used.
    pub mirrors: Vec<Url>,
    /// A QEMU to use in place of the pinned one: a program, a folder of them, or `host` for those in `PATH`.
    pub qemu: Option<PathBuf>,
}

impl Environment {
    pub(crate) fn get(&self, name: &str) -> Option<&OsStr> {
        self.variables
            .get(OsStr::new(name))
            .map(|value| &**value)
            .filter(|value| !value.is_empty())
    }

    /// Proxies' variables have two spellings.
    pub(crate) fn in_either_case(&self, name: &str) -> Option<&str> {
        (self.get(name).or_else(|| self.get(&name.to_uppercase())))?.to_str()
    }

    pub(crate) fn setting<T: std::str::FromStr<Err = String>>(
        &self,
        name: &str,
    ) -> Result<Option<T>> {
        let value = self.get(name).map(|text| text.to_string_lossy().parse());
        value
            .transpose()
            .map_err(|problem| usage!("{name}: {problem}"))
    }

    /// kmatrix's folder under an XDG base folder.
    pub(crate) fn user_folder(&self, variable: &str, in_home: &str) -> Option<PathBuf> {
        let base = self
            .get(variable)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute());
        Some(
            base.or_else(|| Some(Path::new(self.get("HOME")?).join(in_home)))?
                .join("kmatrix"),
        )
    }

    pub(crate) fn which(&self, program: impl AsRef<OsStr>) -> Option<PathBuf> {
        which::which_in(program, self.get("PATH"), &self.folder).ok()
    }

    pub(crate) fn cache(&self) -> Result<Cache> {
        let root = self.get("KMATRIX_CACHE").map(PathBuf::from);
        let root = root.or_else(|| self.user_folder("XDG_CACHE_HOME", ".cache"));
        let limit = self.setting("KMATRIX_CACHE_LIMIT")?.unwrap_or(Size {
            mebibytes: 20 << 10,
        });
        Cache::at(&root.context("set KMATRIX_CACHE")?, limit.bytes())
    }
}

#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub environment: &'a Environment,
    pub cache: &'a Cache,
    pub clients: &'a http::Clients,
    pub cancel: &'a Cancel,
    pub subscriber: &'a (dyn Fn(Event) + Sync),
}

impl Host<'_> {
    pub fn emit(self, event: Event) {
        (self.subscriber)(event);
    }

    pub fn remark(self, text: impl std::fmt::Display) {
        self.emit(Event::Remark {
            text: &text.to_string(),
        });
    }

    /// Runs a slow tool, and ends it if the call is cancelled. `on_tick` is called while it runs.
    pub fn wait_for(self, command: &duct::Expression, mut on_tick: impl FnMut()) -> Result<Output> {
        let handle = command.stdin_null().unchecked().start()?;
        while handle.wait_timeout(TICK)?.is_none() {
            on_tick();
            if let Err(cancelled) = self.cancel.check() {
                for process in handle
                    .pids()
                    .into_iter()
                    .filter_map(|id| Pid::from_raw(id.cast_signed()))
                {
                    let _ = kill_process_group(process, Signal::TERM)
                        .or_else(|_| kill_process(process, Signal::TERM));
                }
                return Err(cancelled);
            }
        }
        Ok(handle.into_output()?)
    }

    /// Runs a build tool, and passes on what it says about its progress.
    pub fn build(self, name: &str, command: &duct::Expression) -> Result<Output> {
        let log = tempfile::NamedTempFile::new()?;
        let (mut reader, mut said) = (log.reopen()?, Vec::new());
        let command = command.stdout_capture().stderr_file(log.into_file());
        let output = self.wait_for(&command, || {
            let start = said.len();
            let _ = reader.read_to_end(&mut said);
            for line in without_credentials(&String::from_utf8_lossy(&said[start..])).lines() {
                self.emit(Event::BuildOutput { line });
            }
        });
        reader.read_to_end(&mut said)?;
        Ok(Output {
            stderr: said,
            ..output.with_context(|| format!("running {name}"))?
        })
    }

    /// Does `work` for each item, `jobs` at a time and in their order, unless it is cancelled.
    pub fn in_parallel<T: Send, R: Send>(
        self,
        jobs: usize,
        items: Vec<T>,
        work: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        let jobs = jobs.min(items.len());
        let (waiting, done) = (
            Mutex::new(items.into_iter().enumerate()),
            Mutex::new(BTreeMap::new()),
        );
        let next = || {
            lock(&waiting)
                .next()
                .filter(|_| self.cancel.check().is_ok())
        };
        std::thread::scope(|threads| {
            for _ in 0..jobs {
                threads.spawn(|| {
                    while let Some((index, item)) = next() {
                        let result = work(item);
                        lock(&done).insert(index, result);
                    }
                });
            }
        });
        std::mem::take(&mut *lock(&done)).into_values().collect()
    }
}

/// Runs a quick tool to its end and returns its stdout.
pub fn output_of(name: &str, command: &duct::Expression) -> Result<String> {
    let command = command
        .stdin_null()
        .stdout_capture()
        .stderr_capture()
        .unchecked();
    stdout_of(
        name,
        &command.run().with_context(|| format!("starting {name}"))?,
    )
}

/// Fails for a tool that has failed, with the end of its stderr.
pub fn stdout_of(name: &str, output: &Output) -> Result<String> {
    if !output.status.success() {
        // apt, git and pip name the URLs that they were given.
        let complaint = last_lines(&String::from_utf8_lossy(&output.stderr), 20);
        bail!("{name} failed:\n{}", without_credentials(&complaint));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Does two things at the same time.
pub fn both<A: Send, B>(one: impl FnOnce() -> A + Send, other: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|threads| {
        let (first, second) = (threads.spawn(one), other());
        (
            first
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            second,
        )
    })
}

/// As many guests as there are cores, if the free memory holds them.
pub fn default_jobs(guest_mebibytes: u32) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    room_for(guest_mebibytes).clamp(1, cores)
}

/// How many guests the free memory holds.
pub fn room_for(guest_mebibytes: u32) -> usize {
    /// QEMU's own share, mostly translated code.
    const OVERHEAD: usize = 300;
    (free_bytes().unwrap_or(usize::MAX) >> 20) / (guest_mebibytes as usize + OVERHEAD)
}

fn free_bytes() -> Option<usize> {
    let number = |text: &str| text.split_whitespace().next()?.parse::<usize>().ok();
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let available = number(meminfo.split_once("MemAvailable:")?.1)? << 10;
    let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    Some(
        available.min(
            container
                .and_then(|text| number(&text))
                .unwrap_or(usize::MAX),
        ),
    )
}
