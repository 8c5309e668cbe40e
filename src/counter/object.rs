//! Loading the built-in BPF objects.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object, ObjectBuilder, OpenMapMut, OpenObject};

use crate::cpu::CpuSet;
use crate::error::{Context, Error, Result, TRACING_PRIVILEGE, may_trace};
use crate::sys;

/// The compiled `bpf/NAME.bpf.c`.
macro_rules! built_in {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".bpf.o"))
    };
}
pub(crate) use built_in;

/// An object that is being set up. Names that it lacks are bugs, so they panic.
pub(crate) struct Draft(OpenObject);

impl Draft {
    /// Opens an object, of which only the named programs will be loaded.
    pub(crate) fn open(elf: &[u8], programs: &[&str]) -> Result<Self> {
        // Said here, libbpf does not first print guesses of its own.
        if !may_trace() {
            return Err(Error::permission("load BPF programs", TRACING_PRIVILEGE));
        }
        let mut object = ObjectBuilder::default()
            .name("bpfperf")
            .and_then(|builder| builder.open_memory(elf))
            .context("open a built-in BPF object")?;
        for mut program in object.progs_mut() {
            program.set_autoload(programs.iter().any(|&name| program.name() == name));
        }
        Ok(Self(object))
    }

    fn map(&mut self, name: &str) -> OpenMapMut<'_> {
        let mut maps = self.0.maps_mut();
        maps.find(|map| map.name() == name).expect(name)
    }

    /// Fills in `config` of `bpf/counter.h`.
    pub(crate) fn configure(&mut self, events: usize, task_filter: u32) -> Result<()> {
        let config = [
            entries(events)?,
            CpuSet::possible()?.id_limit(),
            task_filter,
        ];
        self.map("bpfperf.rodata")
            .set_initial_value(config.map(u32::to_ne_bytes).as_flattened())
            .context("configure a BPF object")
    }

    pub(crate) fn resize(&mut self, map: &str, length: usize) -> Result<()> {
        self.map(map)
            .set_max_entries(entries(length)?)
            .context(format_args!("size the BPF map {map}"))
    }

    pub(super) fn reuse(&mut self, map: &str, existing: &MapHandle) -> Result<()> {
        self.map(map)
            .reuse_fd(existing.as_fd())
            .context(format_args!("share the BPF map {map}"))
    }

    /// Aims the fentry and fexit programs at a function of another program.
    pub(super) fn aim(&mut self, target: impl AsFd, function: &str) -> Result<()> {
        let target = std::os::fd::AsRawFd::as_raw_fd(&target.as_fd());
        for mut program in self.0.progs_mut().filter(|program| program.autoload()) {
            program
                .set_attach_target(target, Some(function.to_owned()))
                .context(format_args!("find {function} in its program's BTF"))?;
        }
        Ok(())
    }

    /// Changes the type of the programs.
    pub(super) fn retype(&mut self, kind: libbpf_rs::ProgramType) {
        for mut program in self.0.progs_mut() {
            program.set_prog_type(kind);
        }
    }

    /// Loads the object; `purpose` completes "load the BPF programs that".
    pub(crate) fn load(self, purpose: &str) -> Result<Loaded> {
        let action = format!("load the BPF programs that {purpose}");
        self.0.load().map(Loaded).context(action)
    }
}

fn entries(length: usize) -> Result<u32> {
    u32::try_from(length).map_err(|_| Error::invalid("too many events for a BPF map"))
}

/// Fails unless the kernel describes its own types, which CO-RE and `tp_btf` programs need.
pub(crate) fn require_kernel_btf() -> Result<()> {
    if std::path::Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Ok(());
    }
    Err(Error::unsupported("kernel BTF (CONFIG_DEBUG_INFO_BTF)"))
}

/// A loaded object. What is taken from it outlives it.
pub(crate) struct Loaded(Object);

impl Loaded {
    pub(crate) fn map(&self, name: &str) -> Result<MapHandle> {
        let map = self.0.maps().find(|map| map.name() == name).expect(name);
        MapHandle::try_from(&map).context(format_args!("keep the BPF map {name}"))
    }

    pub(crate) fn program(&self, name: &str) -> Result<OwnedFd> {
        let program = self.0.progs().find(|p| p.name() == name).expect(name);
        let copy = program.as_fd().try_clone_to_owned();
        copy.context(format_args!("keep the BPF program {name}"))
    }

    /// How often the kernel has skipped a program, because one was running on that CPU already.
    pub(crate) fn missed_runs(&self) -> Result<u64> {
        let loaded = self.0.progs().filter(libbpf_rs::Program::autoload);
        let infos = loaded.map(|program| sys::bpf::program_info(program.as_fd()));
        let misses = infos.map(|info| Ok(info.context("inspect a BPF program")?.recursion_misses));
        misses.sum()
    }

    pub(crate) fn switch(&self) -> Result<Switch> {
        self.map("bpfperf.bss").map(Switch)
    }

    /// Attaches a raw tracepoint program, or with no name a `tp_btf` one, and returns the link.
    pub(crate) fn attach(&self, program: &str, tracepoint: Option<&CStr>) -> Result<OwnedFd> {
        sys::bpf::attach(self.program(program)?.as_fd(), tracepoint)
            .context(format_args!("attach {program} to its tracepoint"))
    }

    /// Attaches an fentry or fexit program to `target`, and returns the link.
    pub(crate) fn attach_trampoline(&self, program: &str, target: &str) -> Result<OwnedFd> {
        sys::bpf::attach(self.program(program)?.as_fd(), None).map_err(|error| {
            // Without trampolines the load succeeds; only this call tells.
            match error.raw_os_error() {
                Some(sys::ENOTSUPP | libc::EOPNOTSUPP) => {
                    Error::unsupported(format!("BPF trampolines, to attach to {target}"))
                }
                Some(libc::E2BIG) => Error::unsupported(format!(
                    "one more program on {target}, whose trampoline is full"
                )),
                Some(libc::EBUSY) => Error::unsupported(format!(
                    "attaching to {target}, which an extension program has replaced"
                )),
                _ => Error::os(format!("attach to {target}"), error),
            }
        })
    }
}

/// `counting` of `bpf/counter.h`.
pub(crate) struct Switch(MapHandle);

impl Switch {
    pub(crate) fn set(&self, on: bool) -> Result<()> {
        self.0
            .update(&index(0), &u32::from(on).to_ne_bytes(), MapFlags::ANY)
            .context("switch a counter")
    }
}

/// The key of an array's entry.
pub(crate) fn index(position: usize) -> [u8; 4] {
    let position = u32::try_from(position).expect("arrays are sized through `resize`");
    position.to_ne_bytes()
}
