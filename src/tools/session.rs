//! The course of a tool: load, attach, begin, stop. It is the other half of `bpf/tool.h`.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::time::Duration;

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use rustix::time::{ClockId, clock_gettime};

use super::{Losses, Options};
use crate::counter::Scope;
use crate::counter::object::{Draft, Loaded, index};
use crate::counter::tasks::TaskFilter;
use crate::cpu::CpuSet;
use crate::error::{Context, Error, Result};
use crate::sys::Namespace;

const MAX_ENTRIES: u32 = 1 << 20;
const ON_EXEC: &str = "bpfperf_on_exec";

// `enum loss`.
const DROPPED: usize = 0;
const MAP_FULL: usize = 1;

/// A tool's part in a [`Session`].
pub(super) struct Parts<'a> {
    pub elf: &'a [u8],
    /// Completes "load the BPF programs that".
    pub purpose: &'a str,
    pub programs: &'a [&'a str],
    /// The maps that get [`Options::max_entries`].
    pub tables: &'a [&'a str],
}

pub(super) struct Session {
    object: Loaded,
    links: Vec<OwnedFd>,
    from_exec: bool,
    _tasks: TaskFilter,
}

impl Session {
    pub(super) fn load(
        parts: &Parts<'_>,
        options: &Options,
        prepare: impl FnOnce(&mut Draft) -> Result<()>,
    ) -> Result<Self> {
        if !(1..=MAX_ENTRIES).contains(&options.max_entries) {
            return Err(Error::invalid(format!(
                "a table can have from 1 to {MAX_ENTRIES} entries"
            )));
        }
        let ignored = ignored_cpus(&options.scope)?;
        let mut draft = Draft::open(parts.elf, &[parts.programs, &[ON_EXEC]].concat())?;
        if matches!(options.scope, Scope::Processes(_) | Scope::Threads(_)) {
            require_host_ids()?;
        }
        let tasks = TaskFilter::open(&options.scope)?;
        draft.configure(0, tasks.kind)?;
        tasks.install(&mut draft)?;
        draft.resize("ignored_cpus", CpuSet::possible()?.id_limit() as usize)?;
        for table in parts.tables {
            draft.resize(table, options.max_entries as usize)?;
        }
        prepare(&mut draft)?;
        let session = Self {
            object: draft.load(parts.purpose)?,
            links: Vec::new(),
            from_exec: options.from_exec,
            _tasks: tasks,
        };
        let map = session.map("ignored_cpus")?;
        for cpu in &ignored {
            set(&map, cpu.get(), &1u32.to_ne_bytes())?;
        }
        Ok(session)
    }

    pub(super) fn map(&self, name: &str) -> Result<MapHandle> {
        self.object.map(name)
    }

    pub(super) fn program(&self, name: &str) -> Result<OwnedFd> {
        self.object.program(name)
    }

    /// Fills in the one entry of the map `settings`.
    pub(super) fn configure(&self, settings: &[u64]) -> Result<()> {
        set(&self.map("settings")?, 0, &bytes(settings))
    }

    /// Attaches to `SYSTEM:NAME`. `needs` is what a kernel without that tracepoint lacks.
    pub(super) fn attach(&mut self, program: &str, tracepoint: &str, needs: &str) -> Result<()> {
        let (_, name) = tracepoint.split_once(':').expect("a system and a name");
        let name = CString::new(name).expect("a literal");
        match self.object.attach(program, Some(&name)) {
            Err(error) if error.errno() == Some(libc::ENOENT) => Err(Error::unsupported(format!(
                "this kernel has no tracepoint {tracepoint} ({needs})"
            ))),
            link => link.map(|link| self.links.push(link)),
        }
    }

    /// Lets the attached programs act, all at once: now, or at the workload's exec.
    pub(super) fn begin(&mut self) -> Result<()> {
        if self.from_exec {
            return self.attach(ON_EXEC, "sched:sched_process_exec", "CONFIG_TRACEPOINTS");
        }
        self.object.switch()?.set(true)
    }

    /// Stops and detaches. What had not ended stays in the map `pending`.
    pub(super) fn stop(&mut self) -> Result<Losses> {
        // An exec would switch the programs on again.
        if self.from_exec {
            self.links.pop();
        }
        self.object.switch()?.set(false)?;
        self.links.clear();

        Ok(Losses {
            dropped: self.count("losses", DROPPED)? + self.object.missed_runs()?,
            map_full: self.count("losses", MAP_FULL)?,
            unfinished: self.size_of("pending")?,
        })
    }

    /// An element of an array of counts.
    pub(super) fn count(&self, name: &str, position: usize) -> Result<u64> {
        let count = self.map(name)?.lookup(&index(position), MapFlags::ANY);
        let count = count.context(format_args!("read the BPF map {name}"))?;
        Ok(count.map_or(0, |n| words(&n)[0]))
    }

    /// How many entries a hash map has.
    pub(super) fn size_of(&self, name: &str) -> Result<u64> {
        Ok(self.map(name)?.keys().count() as u64)
    }

    /// The keys and values of a hash map, as words.
    pub(super) fn entries(&self, name: &str) -> Result<Vec<(Vec<u64>, Vec<u64>)>> {
        let map = self.map(name)?;
        let mut entries = Vec::new();
        for key in map.keys() {
            let value = map.lookup(&key, MapFlags::ANY);
            let value = value.context(format_args!("read the BPF map {name}"))?;
            entries.extend(value.map(|value| (words(&key), words(&value))));
        }
        Ok(entries)
    }
}

fn ignored_cpus(scope: &Scope) -> Result<CpuSet> {
    let Scope::Cpus(chosen) = scope else {
        return Ok(CpuSet::default());
    };
    chosen.check_possible()?;
    let online = CpuSet::online()?;
    if !chosen.iter().any(|cpu| online.contains(cpu)) {
        return Err(Error::invalid(format!(
            "none of the CPUs {chosen} is online; the online ones are {online}"
        )));
    }
    let possible = CpuSet::possible()?;
    Ok(possible.iter().filter(|&c| !chosen.contains(c)).collect())
}

/// Fails unless a task's id means here what it means to BPF.
pub(super) fn require_host_ids() -> Result<()> {
    if Namespace::Pid.is_nested() {
        return Err(Error::unsupported(
            "watching tasks from inside a PID namespace, since BPF sees the host's ids",
        ));
    }
    Ok(())
}

pub(super) fn set(map: &MapHandle, key: u32, value: &[u8]) -> Result<()> {
    map.update(&key.to_ne_bytes(), value, MapFlags::ANY)
        .context("configure a tool")
}

/// The time by the programs' clock.
pub(super) fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

pub(super) fn words(bytes: &[u8]) -> Vec<u64> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u64::from_ne_bytes).collect()
}

pub(super) fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

#[expect(clippy::cast_possible_truncation, reason = "that is its purpose")]
pub(super) fn low_half(word: u64) -> u32 {
    word as u32
}
