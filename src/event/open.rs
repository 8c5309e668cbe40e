//! Opening events, and saying why that failed.

use std::ffi::CStr;
use std::path::Path;
use std::{fs, io};

use perf_event_open_sys::bindings as abi;

use super::Attr;
use crate::cpu::{CpuId, CpuSet};
use crate::error::{Error, Result, may_trace};
use crate::sys::{self, perf::PerfEvent};

/// What an event watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub(crate) enum Scope {
    /// Everything on one CPU, which must be online.
    #[display("on CPU {_0}")]
    Cpu(CpuId),
    /// One thread, wherever it runs.
    #[display("for task {_0}")]
    Task(u32),
    /// One thread while it is on one CPU.
    #[display("for task {_0} on CPU {_1}")]
    TaskOnCpu(u32, CpuId),
}

impl PerfEvent {
    /// Opens `attr`; `name` is for messages. An event that this machine lacks is
    /// [`Error::Unsupported`], and an offline CPU is an [`Error::Os`] with `ENODEV`.
    pub(crate) fn open(name: &str, attr: &Attr, scope: Scope) -> Result<Self> {
        Self::open_in(name, attr, scope, None)
    }

    /// As [`open`](Self::open), in the group of `leader`.
    pub(super) fn open_in(
        name: &str,
        attr: &Attr,
        scope: Scope,
        leader: Option<&Self>,
    ) -> Result<Self> {
        let (pid, cpu) = match scope {
            Scope::Cpu(cpu) => (u32::MAX, cpu.get()),
            Scope::Task(tid) => (tid, u32::MAX),
            Scope::TaskOnCpu(tid, cpu) => (tid, cpu.get()),
        };
        let open = |attr| sys::perf::open(attr, pid.cast_signed(), cpu.cast_signed(), leader);
        // Some PMUs cannot tell guests apart. As in perf, that matters only if it was asked for.
        let asked = name
            .split_once(':')
            .is_some_and(|(_, letters)| letters.contains(['H', 'p']));
        let mut with_guests = *attr;
        with_guests.set_exclude_guest(0);
        let opened = open(attr).or_else(|error| match error.raw_os_error() {
            Some(libc::EINVAL) if attr.exclude_guest() == 1 && !asked => open(&with_guests),
            _ => Err(error),
        });
        opened.map_err(|error| explain(error, name, attr, scope))
    }

    /// A private probe on a kernel function, which needs no tracefs. libbpf would open it on CPU 0,
    /// which can be offline.
    pub(crate) fn kprobe(function: &CStr) -> Result<Self> {
        let kind = super::pmu::type_of(&Path::new(super::pmu::ROOT).join("kprobe"));
        let kind = kind.ok_or_else(|| Error::unsupported("kprobes (CONFIG_KPROBE_EVENTS)"))?;
        let mut attr = super::new_attr(kind, 0);
        require_armed_kprobes()?;
        attr.set_disabled(1);
        attr.kprobe_func = function.as_ptr().expose_provenance() as u64;
        // The probe stays if this CPU goes. An event on a task would slow that task's switches.
        let here = CpuId::new(rustix::thread::sched_getcpu().try_into().unwrap_or(0));
        Self::open("kprobe", &attr, Scope::Cpu(here))
    }
}

/// The kernel accepts probes while they are switched off, and never fires them.
pub(crate) fn require_armed_kprobes() -> Result<()> {
    if fs::read("/sys/kernel/debug/kprobes/enabled").is_ok_and(|on| on.starts_with(b"0")) {
        return Err(Error::unsupported(
            "kprobes are switched off (/sys/kernel/debug/kprobes/enabled is 0)",
        ));
    }
    Ok(())
}

fn explain(error: io::Error, name: &str, attr: &Attr, scope: Scope) -> Error {
    let action = format!("open {name} {scope}");
    let in_kernel = [abi::PERF_TYPE_SOFTWARE, abi::PERF_TYPE_TRACEPOINT].contains(&attr.type_);
    let offline = || match scope {
        Scope::Cpu(cpu) | Scope::TaskOnCpu(_, cpu) => {
            CpuSet::online().is_ok_and(|online| !online.contains(cpu))
        }
        Scope::Task(_) => false,
    };
    match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) if !may_trace() => {
            Error::permission(action, privilege(attr, scope))
        }
        Some(libc::ENOSYS) => Error::unsupported("perf events (CONFIG_PERF_EVENTS)"),
        Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENXIO) => {
            Error::unsupported(format!("the event {name}"))
        }
        // A PMU's driver says EINVAL for a combination that it does not have.
        Some(libc::EINVAL) if !in_kernel && !offline() => {
            Error::unsupported(format!("the event {name}, in this form"))
        }
        Some(libc::EMFILE) => Error::os(format!("{action} (raise `ulimit -n`)"), error),
        _ => Error::os(action, error),
    }
}

fn privilege(attr: &Attr, scope: Scope) -> String {
    let raw_samples = attr.sample_type & u64::from(abi::PERF_SAMPLE_RAW) != 0;
    let level = match scope {
        _ if raw_samples && attr.type_ == abi::PERF_TYPE_TRACEPOINT => -1,
        Scope::Cpu(_) => 0,
        _ if attr.exclude_kernel() == 0 => 1,
        _ => 2,
    };
    let now = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok();
    let now = now.and_then(|now| now.trim().parse::<i32>().ok());
    if now.is_some_and(|now| now <= level) && !matches!(scope, Scope::Cpu(_)) {
        return "CAP_PERFMON, or a task of your own".into();
    }
    let now = now.map(|now| format!(" (it is {now})")).unwrap_or_default();
    format!("CAP_PERFMON, or the sysctl kernel.perf_event_paranoid at {level} or lower{now}")
}
