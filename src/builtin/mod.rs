//! Opening, loading and attaching the BPF programs of `bpf/`.
//!
//! A skeleton borrows its storage, so it lives only while it is set up. The [`Map`]s, descriptors
//! and links that are taken from it outlive it.

mod map;
pub(crate) mod tasks;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libbpf_rs::libbpf_sys as ffi;
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{OpenObject, OpenProgramMut};

pub(crate) use self::map::{Map, OpenMapExt, Switch, to_u32};
use crate::error::{Context, Error, Result, TRACING_PRIVILEGE, may_trace};
use crate::sys;

/// The constants of an open skeleton, which can be set until it is loaded.
macro_rules! constants {
    ($open:ident) => {
        ($open.maps.rodata_data.as_deref_mut()).expect("an open skeleton has its constants")
    };
}
pub(crate) use constants;

/// Opens a skeleton under this name, with storage that lasts to the end of the caller's block.
macro_rules! skeleton {
    ($open:ident: $builder:ty) => {
        let storage = &mut std::mem::MaybeUninit::uninit();
        let mut $open = $crate::builtin::open::<$builder>(storage)?;
    };
}
pub(crate) use skeleton;

/// Opens a skeleton. Programs whose section starts with `?` are loaded only on request.
pub(crate) fn open<'o, B: SkelBuilder<'o> + Default>(
    storage: &'o mut MaybeUninit<OpenObject>,
) -> Result<B::Output> {
    // Checked here, so that libbpf does not first print guesses of its own.
    if !may_trace() {
        return Err(Error::permission("load BPF programs", TRACING_PRIVILEGE));
    }
    (B::default().open(storage)).context("open a built-in BPF object")
}

/// Loads a skeleton; `purpose` completes "load the BPF programs that".
pub(crate) fn load<'o, S: OpenSkel<'o, Output: Skel<'o>>>(
    open: S,
    purpose: &str,
) -> Result<S::Output> {
    let skeleton = (open.load()).context(format_args!("load the BPF programs that {purpose}"))?;
    for program in skeleton
        .object()
        .progs()
        .filter(libbpf_rs::Program::autoload)
    {
        require_helpers(program)?;
    }
    Ok(skeleton)
}

/// Linux leaves the calls that a JIT would inline unlinked even when that JIT is off, as it is on
/// Debian's riscv64. They then give 0 for every CPU and task.
fn require_helpers(program: impl AsFd) -> Result<()> {
    const INLINED: [u32; 2] = [
        ffi::BPF_FUNC_get_smp_processor_id,
        ffi::BPF_FUNC_get_current_task,
    ];
    let code =
        sys::program_info::interpreted_code(program.as_fd()).context("inspect a BPF program")?;
    let is_unlinked = |own: &ffi::bpf_insn| {
        (u32::from(own.code), own.src_reg()) == (ffi::BPF_JMP | ffi::BPF_CALL, 0)
            && INLINED.contains(&own.imm.cast_unsigned())
    };
    if code.iter().any(is_unlinked) {
        return Err(Error::unsupported(
            "BPF without the JIT, for which this kernel gives wrong CPUs and tasks (set net.core.bpf_jit_enable to 1)",
        ));
    }
    Ok(())
}

/// Has an fentry or fexit program loaded, for a function of another program.
pub(crate) fn set_target(
    program: &mut OpenProgramMut<'_>,
    target: impl AsFd,
    function: &str,
) -> Result<()> {
    program.set_autoload(true);
    program
        .set_attach_target(target.as_fd().as_raw_fd(), Some(function.to_owned()))
        .context(format_args!("find {function} in its program's BTF"))
}

/// A descriptor that keeps a program loaded.
pub(crate) fn keep(program: impl AsFd) -> Result<OwnedFd> {
    (program.as_fd().try_clone_to_owned()).context("keep a BPF program")
}

/// How often the kernel has skipped a program, because one was running on that CPU already.
pub(crate) fn skipped_runs(program: impl AsFd) -> Result<u64> {
    let info = sys::bpf::program_info(program.as_fd()).context("inspect a BPF program")?;
    Ok(info.recursion_misses)
}

/// Attaches a raw tracepoint program, or with no name a `tp_btf` one, and returns the link.
pub(crate) fn attach(program: impl AsFd, tracepoint: Option<&CStr>) -> Result<OwnedFd> {
    let name = tracepoint.map_or("its tracepoint".into(), CStr::to_string_lossy);
    sys::bpf::attach(program.as_fd(), tracepoint)
        .context(format_args!("attach a program to {name}"))
}

/// Attaches an fentry or fexit program to `target`, and returns the link.
pub(crate) fn attach_trampoline(program: impl AsFd, target: &str) -> Result<OwnedFd> {
    // Without trampolines the load succeeds; only this call tells.
    sys::bpf::attach(program.as_fd(), None).map_err(|error| match error.raw_os_error() {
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
    })
}

/// Fails if `program` is interpreted. The kernel would then refuse a trampoline with a vague error.
pub(crate) fn require_jit(program: impl AsFd) -> Result<()> {
    let info = sys::bpf::program_info(program.as_fd()).context("inspect a BPF program")?;
    if info.jited_prog_len == 0 {
        return Err(Error::unsupported(
            "BPF trampolines, which need the JIT (CONFIG_BPF_JIT, net.core.bpf_jit_enable)",
        ));
    }
    Ok(())
}

/// A program of this type that only returns.
pub(crate) fn empty_program(kind: libbpf_rs::ProgramType) -> Result<OwnedFd> {
    skeleton!(open: sys::skeletons::probe::ProbeSkelBuilder);
    open.progs.bpfperf_empty.set_autoload(true);
    open.progs.bpfperf_empty.set_prog_type(kind);
    keep(&load(open, "do nothing")?.progs.bpfperf_empty)
}
