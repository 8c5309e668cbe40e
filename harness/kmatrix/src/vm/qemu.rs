//! The default launcher: QEMU itself. Its sockets are inherited descriptors, so no path's length
//! or commas matter and nothing is left on disk.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Result;
use command_fds::{CommandFdExt, FdMapping};

use super::memory::Memory;
use super::monitor::Monitor;
use super::process::Process;
use super::snapshot::Purpose;
use super::{Guest, Machine, device_tree, madt, sys};
use crate::arch::Arch;
use crate::cache::Cache;
use crate::protocol::PORT_NAME;

const PORT_FD: i32 = 3;
const MONITOR_FD: i32 = 4;
const MEMORY_FD: i32 = 5;
/// What the guest starts from: an ACPI table, or the saved state of its devices.
pub const SOURCE_FD: i32 = 6;

pub fn port_args(socket: &str) -> [String; 6] {
    let (socket, port) = (
        format!("socket,id=agent,{socket}"),
        format!("virtserialport,bus=agent-bus.0,chardev=agent,name={PORT_NAME}"),
    );
    // Each port costs two queues to set up, save and restore; the default is 31 ports.
    [
        "-chardev",
        &socket,
        "-device",
        "virtio-serial-pci,id=agent-bus,max_ports=2",
        "-device",
        &port,
    ]
    .map(String::from)
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

pub fn boot(cache: &Cache, machine: &Machine, purpose: Purpose) -> Result<Guest> {
    let console = match machine.arch {
        Arch::X86_64 => "console=ttyS0",
        Arch::Aarch64 => "console=ttyAMA0",
    };
    let append = format!("{console} {}", machine.kernel_args().join(" "));
    let (kernel, initramfs) = (
        text(&machine.image.kernel.image()),
        text(&machine.image.initramfs()),
    );
    let mut args = [
        "-kernel", &kernel, "-initrd", &initramfs, "-append", &append,
    ]
    .map(String::from)
    .to_vec();
    let (mut tree, mut table) = (None, None);
    match machine.arch {
        _ if !machine.needs_cpu_table() => {}
        Arch::X86_64 => {
            table = Some(File::open(madt::get(cache, machine)?.join(madt::FILE))?.into());
            args.extend(madt::qemu_args(&format!("/proc/self/fd/{SOURCE_FD}")));
        }
        Arch::Aarch64 => {
            let tree = tree.insert(device_tree::get(cache, machine)?);
            args.extend(["-dtb".into(), text(&tree.join(device_tree::FILE))]);
        }
    }
    let memory = match purpose {
        Purpose::Running => None,
        Purpose::Saving => Some(Memory::blank(machine.mebibytes)?),
    };
    let mut guest = start(machine, args, memory, table)?;
    guest.holds.extend(tree);
    Ok(guest)
}

/// The kernel is in the saved memory, so QEMU need not load the image again.
pub fn restore(machine: &Machine, memory: Memory, devices: OwnedFd) -> Result<Guest> {
    let source = vec!["-incoming".into(), "defer".into()];
    start(machine, source, Some(memory), Some(devices))
}

fn memory_args(memory: &Memory, mebibytes: u32) -> [String; 4] {
    let share = match memory {
        Memory::Savable(_) => "on",
        Memory::CopyOnWrite(_) => "off",
    };
    let backend = format!(
        "memory-backend-file,id=ram,size={mebibytes}M,mem-path=/proc/self/fd/{MEMORY_FD},share={share}"
    );
    ["-object", &backend, "-M", "memory-backend=ram"].map(String::from)
}

fn start(
    machine: &Machine,
    source: Vec<String>,
    memory: Option<Memory>,
    source_file: Option<OwnedFd>,
) -> Result<Guest> {
    let mut line = vec![text(&machine.qemu)];
    line.extend(machine.board_args());
    let mebibytes = machine.mebibytes.to_string();
    line.extend(
        [
            "-m",
            &mebibytes,
            "-nodefaults",
            "-no-user-config",
            "-display",
            "none",
            "-no-reboot",
            "-serial",
            "stdio",
        ]
        .map(String::from),
    );
    // Without its run state in the snapshot, a guest that was saved paused starts running.
    line.extend(["-global", "migration.store-global-state=off"].map(String::from));
    line.extend(port_args(&format!("fd={PORT_FD}")));
    line.extend(
        [
            "-chardev",
            &format!("socket,id=monitor,fd={MONITOR_FD}"),
            "-mon",
            "chardev=monitor,mode=control",
        ]
        .map(String::from),
    );
    let (port, guest_port) = UnixStream::pair()?;
    let (monitor, guest_monitor) = UnixStream::pair()?;
    let mut inherited: Vec<(i32, OwnedFd)> = vec![
        (PORT_FD, guest_port.into()),
        (MONITOR_FD, guest_monitor.into()),
    ];
    if let Some(memory) = &memory {
        line.extend(memory_args(memory, machine.mebibytes));
        inherited.push((MEMORY_FD, memory.file().try_clone()?.into()));
    }
    inherited.extend(source_file.map(|file| (SOURCE_FD, file)));
    line.extend(source);
    line.extend_from_slice(&machine.own_qemu_args);

    let (console, guest_console) = std::io::pipe()?;
    let command = duct::cmd(&line[0], &line[1..])
        .stdin_null()
        .stderr_to_stdout()
        .stdout_file(guest_console)
        .before_spawn(move |command| {
            let mappings = inherited.iter().map(|(child_fd, fd)| {
                Ok(FdMapping {
                    parent_fd: fd.try_clone()?,
                    child_fd: *child_fd,
                })
            });
            command
                .fd_mappings(mappings.collect::<std::io::Result<_>>()?)
                .map_err(std::io::Error::other)?;
            sys::tie_to_this_thread(command, false);
            Ok(())
        });
    let mut guest = Guest::new(machine, Process::start(command, line, console)?, port)?;
    (guest.monitor, guest.memory) = (Some(Monitor::new(monitor)), memory);
    Ok(guest)
}
