//! The second launcher: the real `vng`, whose guests see the host's files read-only.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};

use kmatrix_model::arch::Arch;
use kmatrix_model::lock::{DEFAULT_RELEASE, PackageRequest};
use kmatrix_model::text::shell_line;
use kmatrix_model::usage;

use super::{Launcher, boot_failure, booted, bring_online, qemu};
use crate::debian::Archive;
use crate::host::tools::Tool;
use crate::host::{self, Host};
use crate::image::{self, root};
use crate::source::{FOR_PORT, Kernel, modules};
use crate::store::cache::{self, Entry, Kind};
use crate::toolchain::qemu::SCRIPT;
use crate::vm::machine::words;
use crate::vm::process::Process;
use crate::vm::{Machine, Vm, sys};

const REQUIREMENT: &str = "virtme-ng==1.42";
const FOR_ROOT: [(&str, &str); 3] = [
    ("9P_FS", "9p"),
    ("NET_9P_VIRTIO", "9pnet_virtio"),
    ("OVERLAY_FS", "overlay"),
];

pub struct VirtmeNg;

impl Launcher for VirtmeNg {
    fn start<'a>(&self, archive: &Archive, machine: &Machine<'a>) -> Result<Vm<'a>> {
        let machine = Machine {
            mebibytes: machine.mebibytes + 256,
            ..machine.clone()
        };
        bring_online(booted(boot(archive, &machine)?)?)
    }

    fn is_slow(&self) -> bool {
        true
    }

    fn has_root(&self) -> bool {
        true
    }

    fn tools(&self) -> &'static [Tool] {
        &[Tool::Python, Tool::Pip, Tool::Depmod, Tool::File]
    }

    fn foreign_packages(&self, arch: Arch) -> Option<PackageRequest> {
        Some(foreign_root(arch))
    }

    fn fetch(&self, host: Host) -> Result<()> {
        install(host).map(drop)
    }
}

/// What vng's init needs in a root of its own. It does without udev, which would take most of the boot.
fn foreign_root(arch: Arch) -> PackageRequest {
    let packages = ["bash", "coreutils", "grep", "mount", "sed", "util-linux"];
    PackageRequest {
        dependencies: true,
        ..PackageRequest::alone(DEFAULT_RELEASE, arch, packages)
    }
}

/// The folder has the Python packages, and their programs in `bin`.
fn install(host: Host) -> Result<Entry> {
    crate::toolchain::pip::install(host, REQUIREMENT)
}

/// The kernel as vng expects an installed one, with only the modules that reach its root. udev then
/// has nothing else to load, and tests get the rest on demand.
fn stage_kernel(host: Host, kernel: &Kernel, release: &str) -> Result<Entry> {
    let missing = kernel.lacks(&FOR_ROOT)?;
    if !missing.is_empty() {
        return Err(usage!(
            "virtme-ng cannot boot this kernel: its root needs {}",
            missing.join(", ")
        ));
    }
    host.cache.entry(
        Kind::Kernel,
        &format!("{}-virtme-ng", kernel.key),
        |folder| {
            let modules_folder = folder.join("lib/modules").join(release);
            fs::create_dir_all(&modules_folder)?;
            fs::create_dir(folder.join("boot"))?;
            fs::copy(
                kernel.image_with_release(),
                folder.join(format!("boot/vmlinuz-{release}")),
            )?;
            let names = FOR_ROOT
                .iter()
                .chain(&FOR_PORT)
                .map(|(_, module)| *module)
                .chain(["virtio_mmio"]);
            for file in kernel.modules()?.load_order(names)? {
                let name = modules::name_of(&file).unwrap_or_default();
                fs::write(
                    modules_folder.join(format!("{name}.ko")),
                    modules::read(&file)?,
                )?;
            }
            host::output_of(
                "depmod",
                &duct::cmd!(
                    Tool::Depmod.require(host.environment)?,
                    "--basedir",
                    folder,
                    release
                ),
            )
            .map(drop)
        },
    )
}

fn stage_foreign_root(host: Host, archive: &Archive, arch: Arch) -> Result<Entry> {
    let pins = [
        archive.pin(&foreign_root(arch))?,
        archive.pin(&root::guest_tools(arch))?,
    ];
    let key = format!(
        "root-{}",
        cache::key(pins.each_ref().map(|pin| pin.hashes()))
    );
    host.cache.entry(Kind::Packages, &key, |root| {
        archive.unpack(&pins, root)?;
        root::furnish(root)?;
        for (name, target) in [
            ("sh", "bash"),
            ("poweroff", "busybox"),
            ("ip", "busybox"),
            ("find", "busybox"),
        ] {
            let _ = symlink(target, root.join("usr/bin").join(name));
        }
        Ok(())
    })
}

fn boot<'a>(archive: &Archive, machine: &Machine<'a>) -> Result<Vm<'a>> {
    let (host, arch, kernel) = (machine.host, machine.arch, &machine.image.kernel);
    let release = kernel
        .facts
        .release
        .as_deref()
        .ok_or_else(|| usage!("virtme-ng needs the kernel's release, which its image hides"))?;
    // vng passes paths through a shell and the kernel's command line unquoted, so it gets links
    // in a folder with a plain name.
    let folder = tempfile::Builder::new()
        .prefix("kmatrix-")
        .tempdir_in("/tmp")?;
    let here = folder.path().display().to_string();
    let mut holds = Vec::new();
    let mut alias = |name: &str, entry: Entry| {
        symlink(entry.path(), folder.path().join(name))?;
        holds.push(entry);
        anyhow::Ok(format!("{here}/{name}"))
    };
    let staged = alias("kernel", stage_kernel(host, kernel, release)?)?;
    let packages = alias("python", install(host)?)?;
    symlink(machine.qemu.entry.join(SCRIPT), folder.path().join("qemu"))?;
    let tools = folder.path().join("tools");
    fs::create_dir(&tools)?;
    fs::copy(
        image::agent::get(host, archive, arch)?.path,
        tools.join("agent"),
    )?;
    // A prebuilt agent is only data on the host.
    fs::set_permissions(tools.join("agent"), PermissionsExt::from_mode(0o755))?;
    fs::copy(
        archive.tree(&root::guest_tools(arch))?.join(root::BUSYBOX),
        tools.join("busybox"),
    )?;

    let mebibytes = machine.mebibytes;
    let mut line = vec![format!("{packages}/bin/vng")];
    // The accelerator comes with the board, below. --verbose puts the console on the terminal.
    line.extend(words(
        "--disable-kvm --force-9p --verbose --user=root --name=kmatrix",
    ));
    line.extend([
        format!("--run={staged}/boot/vmlinuz-{release}"),
        format!("--qemu={here}/qemu"),
        format!("--memory={mebibytes}M"),
        format!("--cpus={}", machine.real_cpus.len()),
        format!("--busybox={here}/tools/busybox"),
        format!("--rodir=/tmp/kmatrix-tools={here}/tools"),
        format!("--append={}", shell_line(machine.kernel_args())),
        "--exec=/tmp/kmatrix-tools/agent --under-virtme-ng".into(),
    ]);
    if !arch.is_host() {
        line.extend([
            format!("--arch={}", arch.debian),
            format!(
                "--root={}/",
                alias("root", stage_foreign_root(host, archive, arch)?)?
            ),
        ]);
    } else if !arch.has_virtme_ng_init {
        line.push("--no-virtme-ng-init".into());
    }
    let mut qemu_args = machine.board_args();
    qemu_args.extend(qemu::port_args(machine, &format!("path={here}/port")));
    if let Some(tables) = machine.tables()? {
        qemu_args.extend(machine.table_args(&alias("tables", tables)?));
    }
    qemu_args.extend(machine.memory_args(machine.devices.memory_backend()));
    let (devices, servers) = machine.devices.attach(&arch.virtio)?;
    qemu_args.extend(devices);
    qemu_args.extend_from_slice(&machine.own_qemu_args);
    line.push(format!("--qemu-opts={}", shell_line(qemu_args)));

    let listener = UnixListener::bind(folder.path().join("port"))?;
    let mut process = start_on_terminal(host, line, folder.path(), &packages)?;
    process.folder = Some(folder);
    let port = accept(&listener, &mut process, machine)?;
    let mut guest = Vm::new(machine, process, port)?;
    (guest.holds, guest.servers, guest.hides_status) = (holds, servers, true);
    Ok(guest)
}

/// vng wants a terminal. Its hang-up also ends vng's QEMU when kmatrix is killed.
fn start_on_terminal(
    host: Host,
    line: Vec<String>,
    folder: &Path,
    packages: &str,
) -> Result<Process> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    let path = format!(
        "{packages}/bin:{}:/usr/sbin:/sbin",
        host.environment.get("PATH").context("PATH")?.display()
    );
    let command = duct::cmd(&line[0], &line[1..])
        .dir("/")
        // vng keeps a configuration and a cache in the home folder.
        .env("HOME", folder)
        .env("TMPDIR", folder)
        .env("PATH", path)
        .env("PYTHONPATH", packages)
        .stdin_file(terminal.try_clone()?)
        .stderr_to_stdout()
        .stdout_file(terminal)
        .before_spawn(|command| {
            sys::tie_to_this_thread(command, true);
            Ok(())
        });
    Process::start(command, line, File::from(master))
}

fn accept(
    listener: &UnixListener,
    process: &mut Process,
    machine: &Machine,
) -> Result<std::os::unix::net::UnixStream> {
    listener.set_nonblocking(true)?;
    let started = Instant::now();
    loop {
        machine.host.cancel.check()?;
        if let Ok((port, _)) = listener.accept() {
            return Ok(port);
        }
        if process.exit_within(Duration::from_millis(20)).is_some()
            || started.elapsed() > machine.boot_deadline
        {
            process.stop();
            return Err(boot_failure(
                "virtme-ng did not start QEMU",
                machine.arch,
                process.console(),
            ));
        }
    }
}
