//! The flags that several commands share, and the request that they make of the engine.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use kmatrix_engine::{Engine, Request, Split};
use kmatrix_model::arch::Arch;
use kmatrix_model::config::{GuestSettings, Launcher, Project, SharedFolder, User};
use kmatrix_model::keywords;
use kmatrix_model::plan::shard::Share;
use kmatrix_model::plan::{Accelerator, GuestOptions, Selection, Variable};
use kmatrix_model::secret::Url;
use kmatrix_model::spec::Filter;
use kmatrix_model::text::{Size, TimeSpan};

use super::topology::TopologyFlags;
use crate::ui;

#[derive(Args)]
#[command(next_help_heading = "Files")]
pub struct ProjectFlags {
    /// The matrix file [default: the nearest matrix.yaml]
    #[arg(long, short, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// A Debian mirror; several are tried in order. {timestamp} stands for the lock's date
    #[arg(
        long,
        env = "KMATRIX_MIRROR",
        value_name = "URL",
        hide_env_values = true
    )]
    mirror: Vec<Url>,
    /// Your own QEMU in place of the pinned one: `host`, a program, or a folder of them
    #[arg(long, env = "KMATRIX_QEMU", value_name = "PATH")]
    pub qemu: Option<PathBuf>,
    /// Fail instead of pinning a package that the lock lacks
    #[arg(long)]
    pub locked: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Cells")]
pub struct CellFlags {
    /// A name in the catalogue, an image, a build tree, a package or a folder of them, debian:SUITE/PACKAGE, URL#sha256=HASH, or `oci://HOST/NAME@sha256:DIGEST`
    #[arg(long, short, value_name = "KERNEL")]
    kernel: Vec<Url>,
    /// `x86_64`, aarch64, s390x, ppc64le, riscv64, or all
    #[arg(long, short, value_delimiter = ',')]
    arch: Vec<OrAll>,
    /// A built-in one, such as equal, hole, wide or numa, one in matrix.yaml, or all
    #[arg(long, short, value_delimiter = ',')]
    topology: Vec<String>,
    /// qemu or virtme-ng
    #[arg(long, value_delimiter = ',')]
    launcher: Vec<Launcher>,
    /// Count instructions exactly (aarch64)
    #[arg(long)]
    icount: bool,
    /// Give each emulated CPU a thread of its own, so that races can show (not `x86_64`)
    #[arg(long)]
    parallel: bool,
    /// One cell, such as 6.12/aarch64/hole
    #[arg(long, value_name = "ID", conflicts_with_all = ["arch", "topology", "launcher", "icount", "parallel"])]
    cell: Vec<String>,
    #[command(flatten)]
    cpus: TopologyFlags,
}

/// Nothing stands for the word `all`.
#[derive(Clone)]
struct OrAll(Option<Arch>);

impl std::str::FromStr for OrAll {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = (!text.eq_ignore_ascii_case(kmatrix_model::config::ALL)).then(|| text.parse());
        named.transpose().map(Self)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Guests")]
pub struct GuestFlags {
    /// Such as 2G [default: 512M]
    #[arg(long, short, value_name = "SIZE")]
    memory: Option<Size>,
    /// Add to the kernel's command line
    #[arg(long, value_name = "ARG")]
    pub kernel_arg: Vec<Url>,
    /// Set a sysctl
    #[arg(long, value_name = "NAME=VALUE", value_parser = sysctl)]
    sysctl: Vec<(String, Url)>,
    /// Set a variable, or with no value pass the host's on
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<Variable>,
    /// Run as this user without privileges, such as nobody
    #[arg(long, short, value_name = "NAME")]
    user: Option<User>,
    /// Add an empty disk, such as 1G, which `$KMATRIX_DISKS` names
    #[arg(long, value_name = "SIZE")]
    disk: Vec<Size>,
    /// Show the guest a folder of the host, read-only unless it says rw; implies --cold
    #[arg(long, value_name = "HOST[:GUEST][:rw]", value_parser = share)]
    share: Vec<SharedFolder>,
    /// Let the guest reach what the host can, and the host at 10.0.2.2
    #[arg(long)]
    network: bool,
    /// Give the guest its kernel's headers
    #[arg(long)]
    headers: bool,
    /// Add one word to QEMU's command line; implies --cold
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub qemu_arg: Vec<Url>,
    /// Boot, instead of restoring a snapshot
    #[arg(long)]
    cold: bool,
    /// kvm, or tcg for emulation [default: kvm if a trial boot works]
    #[arg(long, env = "KMATRIX_ACCEL", value_name = "NAME")]
    accel: Option<Accelerator>,
    /// How long a boot may take [default: 2m; 6m under virtme-ng]
    #[arg(long, value_name = "TIME")]
    boot_timeout: Option<TimeSpan>,
    /// How long to wait for deferred kernel work after a guest's last process [default: 250ms]
    #[arg(long, value_name = "TIME")]
    settle: Option<TimeSpan>,
}

#[derive(Args)]
pub struct Choice {
    /// The profile in matrix.yaml [default: default]
    #[arg(long, short)]
    profile: Option<String>,
    /// Only this suite
    #[arg(long, short, value_delimiter = ',')]
    suite: Vec<String>,
    #[command(flatten)]
    cells: CellFlags,
    #[command(flatten)]
    pub files: ProjectFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Shards")]
pub struct ShardFlags {
    /// Only the Ith of N parts of the plan; `kmatrix report` merges them
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Share>,
    /// Balance the shards by the times in these earlier results
    #[arg(long, value_name = "DIR")]
    timings: Option<PathBuf>,
    /// Give each shard one architecture, so that it can run on a host of that kind
    #[arg(long)]
    by_arch: bool,
}

#[derive(Args)]
pub struct FilterFlags {
    /// Only tests with this in their `SUITE::TEST` name; * and ? are wildcards
    filter: Option<String>,
    /// Match the filter against whole names
    #[arg(long, requires = "filter")]
    exact: bool,
}

keywords!(MessageFormat "format" { Human = "human", Json = "json" });

#[derive(Args)]
pub struct MessageFlags {
    /// human, or json to print one event a line in place of the summary
    #[arg(long, value_name = "FORMAT", default_value = "human")]
    message_format: MessageFormat,
}

fn sysctl(text: &str) -> Result<(String, Url), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.trim().into(), Url::new(value.trim())))
}

fn share(text: &str) -> Result<SharedFolder, String> {
    let mut share: SharedFolder = text.parse()?;
    share.host = std::path::absolute(share.host).map_err(|error| error.to_string())?;
    Ok(share)
}

impl ProjectFlags {
    pub fn engine(&self) -> Result<Engine> {
        super::engine(&self.mirror, self.qemu.clone())
    }

    /// Those that another command needs in order to run the same.
    pub fn words(&self) -> Vec<String> {
        let flags = [("--file", &self.file), ("--qemu", &self.qemu)].into_iter();
        let given = flags.filter_map(|(flag, path)| {
            Some([flag.into(), path.as_ref()?.to_string_lossy().into()])
        });
        given.flatten().collect()
    }

    /// Unless it `needs_file`, a folder without a matrix.yaml has the built-in kernels.
    pub fn open(&self, needs_file: bool) -> Result<(Engine, Project)> {
        let engine = self.engine()?;
        let open = if needs_file {
            Engine::project
        } else {
            Engine::project_or_built_in
        };
        let project = open(&engine, self.file.as_deref())?;
        Ok((engine, project))
    }
}

impl CellFlags {
    pub fn request(&self, files: &ProjectFlags) -> Request {
        Request {
            selection: Selection {
                arches: self.arch.iter().filter_map(|arch| arch.0).collect(),
                all_arches: self.arch.iter().any(|arch| arch.0.is_none()),
                topologies: self.topology.clone(),
                launchers: self.launcher.clone(),
                icount: self.icount,
                parallel: self.parallel,
                cells: self.cell.clone(),
                ..Selection::default()
            },
            kernels: self.kernel.clone(),
            cpus: self.cpus.topology(),
            is_locked: files.locked,
            ..Request::default()
        }
    }
}

impl Choice {
    pub fn request(&self) -> Request {
        let mut request = self.cells.request(&self.files);
        (request.selection.profile, request.selection.suites) =
            (self.profile.clone(), self.suite.clone());
        request
    }
}

impl GuestFlags {
    pub fn options(&self) -> GuestOptions {
        GuestOptions {
            settings: GuestSettings {
                memory: self.memory,
                kernel_args: self.kernel_arg.clone(),
                sysctls: self.sysctl.iter().cloned().collect(),
                qemu_args: self.qemu_arg.clone(),
                settle: self.settle,
                user: self.user.clone(),
                disks: self.disk.clone(),
                shares: self.share.clone(),
                network: self.network.then_some(true),
                headers: self.headers.then_some(true),
                ..GuestSettings::default()
            },
            variables: self.env.clone(),
            cold: self.cold,
            accelerator: self.accel,
            boot_timeout: self.boot_timeout,
        }
    }
}

impl ShardFlags {
    pub fn split(&self) -> Split {
        Split {
            shard: self.shard,
            timings: self.timings.clone(),
            by_arch: self.by_arch,
        }
    }
}

impl FilterFlags {
    pub fn filter(&self) -> Filter {
        match self.filter.clone() {
            Some(name) if self.exact => Filter::Exact(name),
            Some(part) => Filter::Part(part),
            None => Filter::All,
        }
    }
}

impl MessageFlags {
    /// Prints `message` as JSON, or else the text that people get for it.
    pub fn print(&self, message: &impl serde::Serialize, text: impl FnOnce() -> String) {
        ui::print(&match self.message_format {
            MessageFormat::Human => text(),
            MessageFormat::Json => {
                serde_json::to_string(message).expect("its maps have text for keys") + "\n"
            }
        });
    }
}
