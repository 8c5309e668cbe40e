//! Loaded BPF programs, found as users name them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use libbpf_rs::{ErrorKind, ProgramType};

use crate::error::{Context, Error, Result};
use crate::sys;

/// A loaded BPF program. It stays loaded while this value lives. It prints as `ID:NAME`.
#[derive(Debug, derive_more::Display)]
#[display("{id}:{}", self.name())]
pub struct Program {
    fd: OwnedFd,
    id: u32,
    tag: String,
    /// The name that the kernel keeps: at most 15 characters.
    short_name: String,
    /// The main function's name, if the program has BTF.
    function: Option<String>,
    jited: bool,
    kind: u32,
}

/// The kernel's statistics of a program. Runs and time grow only while those are switched on, as a
/// [`Monitor`](super::Monitor) does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// How often it ran.
    pub runs: u64,
    /// For how long, on all CPUs together.
    pub time: Duration,
    /// How often the kernel did not run it, because BPF was running on that CPU already.
    pub skipped: u64,
}

impl Program {
    /// The programs that `text` names: a decimal id, a pin's path (which has a `/`), a tag or a
    /// name. Several programs can share a tag or a name. No match is an error.
    pub fn find(text: &str) -> Result<Vec<Self>> {
        const TAG_DIGITS: usize = 16;
        if text.contains('/') {
            return Ok(vec![Self::from_pin(text)?]);
        }
        let text = text.trim();
        if let (Ok(id), true) = (text.parse(), text.len() < TAG_DIGITS) {
            return Ok(vec![Self::from_id(id)?]);
        }
        let mut found = Self::all()?;
        found.retain(|program| program.is_called(text));
        ensure!(
            !found.is_empty(),
            "no loaded BPF program has the name or tag {text:?}"
        );
        Ok(found)
    }

    /// Every loaded program, by ascending id.
    pub fn all() -> Result<Vec<Self>> {
        let open = |id| sys::bpf::program_by_id(id).transpose();
        let programs = sys::bpf::program_ids()?.into_iter().filter_map(open);
        programs.map(|program| Self::from_fd(program?)).collect()
    }

    fn is_called(&self, text: &str) -> bool {
        let named = !text.is_empty() && [self.name(), &self.short_name].contains(&text);
        named || self.tag.eq_ignore_ascii_case(text)
    }

    /// The program with this id.
    pub fn from_id(id: u32) -> Result<Self> {
        let missing = || Error::invalid(format!("no loaded BPF program has the id {id}"));
        Self::from_fd(sys::bpf::program_by_id(id)?.ok_or_else(missing)?)
    }

    /// The program that is pinned at `path`.
    pub fn from_pin(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let action = format!("open the BPF program pinned at {}", path.display());
        match libbpf_rs::Program::fd_from_pinned_path(path) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => Err(Error::invalid(format!(
                "{} is not a pinned BPF program",
                path.display()
            ))),
            opened => Self::from_fd(opened.context(action)?),
        }
    }

    /// The program behind a descriptor, such as one that this process has loaded.
    pub fn from_fd(program: impl AsFd) -> Result<Self> {
        let action = "inspect a BPF program";
        let fd = program.as_fd().try_clone_to_owned().context(action)?;
        let info = sys::bpf::program_info(fd.as_fd()).context(action)?;
        let name = info.name.iter().map(|letter| letter.to_ne_bytes()[0]);
        Ok(Self {
            id: info.id,
            tag: format!("{:016x}", u64::from_be_bytes(info.tag)),
            short_name: name.take_while(|&byte| byte != 0).map(char::from).collect(),
            function: sys::bpf::function_names(fd.as_fd())?.into_iter().next(),
            jited: info.jited_prog_len != 0,
            kind: info.type_,
            fd,
        })
    }

    /// The kernel's id for it.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Its main function's full name, or without BTF the name that it was loaded under.
    pub fn name(&self) -> &str {
        self.function.as_ref().unwrap_or(&self.short_name)
    }

    /// The hash of its instructions.
    pub fn tag(&self) -> &str {
        &self.tag
    }

    /// libbpf's name for its type, such as `xdp`.
    pub fn type_name(&self) -> &'static str {
        sys::bpf::type_name(self.kind)
    }

    /// What the kernel has counted of its runs.
    pub fn usage(&self) -> Result<Usage> {
        let info = sys::bpf::program_info(self.fd.as_fd()).context("inspect a BPF program")?;
        Ok(Usage {
            runs: info.run_cnt,
            time: Duration::from_nanos(info.run_time_ns),
            skipped: info.recursion_misses,
        })
    }

    /// The function to attach to, or the reason why there is none.
    pub(super) fn attach_point(&self) -> Result<&str> {
        if !self.jited {
            return Err(Error::unsupported(format!(
                "profiling program {self}, which is not JIT-compiled \
                 (set net.core.bpf_jit_enable to 1 and load it again)"
            )));
        }
        self.function.as_deref().ok_or_else(|| {
            Error::unsupported(format!(
                "profiling program {self}, which was loaded without BTF (compile it with -g)"
            ))
        })
    }

    pub(super) fn kind(&self) -> ProgramType {
        self.kind.into()
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
