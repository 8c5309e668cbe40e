//! `x86_64`, on QEMU's q35 board.

mod acpi;

use anyhow::{Context, Result, ensure};
use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};

use super::{
    Board, Bootable, CpuThreads, Hardware, Kbuild, PCI, ReadProc, Spec, Table, Unpack, has_at,
    is_elf_for, plugged_in_order, release_in, u32_at,
};
use crate::topology::Topology;

pub static SPEC: Spec = Spec {
    name: "x86_64",
    debian: "amd64",
    go: "amd64",
    rust_target: "x86_64-unknown-linux-gnu",
    gnu_triplet: "x86_64-linux-gnu",
    loader: "ld-linux-x86-64.so.2",
    sysroot: ("bookworm", 12),
    elf: object::Architecture::X86_64,
    qemu: "qemu-system-x86_64",
    qemu_packages: ["qemu-system-x86", "qemu-system-x86-core", "qemu-system-x86"],
    console: "ttyS0",
    console_option: "CONFIG_SERIAL_8250_CONSOLE",
    virtio: PCI,
    kbuild: Kbuild {
        arch: "x86_64",
        option: "CONFIG_X86_64=y",
        target: "bzImage",
        images: &["arch/x86/boot/bzImage", "vmlinux"],
    },
    has_virtme_ng_init: true,
    cpus_per_weight: 1,
    obstacle,
    kvm_obstacle,
    has_icount: false,
    cpu_threads: CpuThreads::Shared,
    can_restore_cpus: true,
    // Up to 8 cost little, and the kernel then needs no table of ours. Siblings are known by their APIC ids.
    real_cpus: |cpus| {
        if cpus.present().len() <= 8 || cpus.socket_size().is_some() {
            cpus.present().clone()
        } else {
            cpus.used()
        }
    },
    board,
    bootable,
};

/// QEMU adds a table's header.
fn table_args(header: &str, path: &str) -> [String; 2] {
    ["-acpitable".into(), format!("{header},data={path}")]
}

static MADT: Table = Table {
    name: "madt",
    needs_device_tree: false,
    make: acpi::madt,
    qemu_args: |path| table_args("sig=APIC,rev=1", path),
};
static SRAT: Table = Table {
    name: "srat",
    needs_device_tree: false,
    make: acpi::srat,
    qemu_args: |path| table_args("sig=SRAT,rev=1", path),
};
static FADT: Table = Table {
    name: "fadt",
    needs_device_tree: false,
    make: acpi::fadt,
    qemu_args: |path| table_args("sig=FACP,rev=6", path),
};

fn obstacle(cpus: &Topology, has_cpu0_hotplug: bool) -> Option<&'static str> {
    let socket = cpus.socket_size();
    if !plugged_in_order(cpus) {
        Some("x86_64 numbers its possible and present CPUs without gaps")
    } else if !cpus.steady().contains(0) && !has_cpu0_hotplug {
        Some("on x86_64 only a kernel with `cpu0_hotplug` can take CPU 0 offline")
    } else if socket.is_some() && cpus.possible.len() > 64 {
        Some("with sockets, threads or nodes, x86_64 has up to 64 possible CPUs")
    } else if socket.is_some_and(|size| !cpus.nodes_keep_together(size)) {
        Some("on x86_64 Linux warns of a socket that lies in two nodes")
    } else {
        (cpus.used().count() >= acpi::FIRST_WIDE_ID).then_some("x86_64 has up to 253 online CPUs")
    }
}

fn kvm_obstacle(cpus: &Topology, read: ReadProc) -> Option<&'static str> {
    if cpus.possible.highest() >= acpi::FIRST_WIDE_ID {
        Some("CPU ids past 254 would need an IOMMU")
    } else if read("cpuinfo").contains("GenuineIntel") {
        None
    } else if !cpus.steady().contains(0) {
        // The guest would make Intel's hypercalls, which AMD's KVM cannot patch in read-only kernel text.
        Some("CPU 0 goes offline only on Intel's processors")
    } else {
        (cpus.socket_size()).map(|_| "sockets and threads are described as on Intel's processors")
    }
}

fn board(hardware: &Hardware) -> Board {
    let (cpus, mut cpu, mut kernel_args) = (hardware.cpus, String::from("host"), Vec::new());
    if !hardware.is_kvm {
        // With ERMS the kernel copies by `rep movsb`, which is emulated a byte at a time.
        cpu = "max,erms=off,fsrm=off".into();
        if hardware.qemu < 8 {
            // It can corrupt the flags in `cmpxchg16b`, which shows as a double fault in kmalloc.
            cpu += ",cx16=off";
        } else {
            // This one is new in QEMU 8, and makes `rep stosb` of the kernel's memset.
            cpu += ",fsrs=off";
        }
        // The first saves a second of calibration for each CPU that comes online. The second
        // drops a check for timer ticks that a busy host makes fail, with a panic.
        kernel_args.extend(["lpj=4000000", "no_timer_check"]);
    }
    let mut tables = Vec::new();
    if *hardware.real != cpus.possible {
        tables.push(&MADT);
        // Linux then reads our table, which comes after QEMU's own.
        kernel_args.push("acpi_apic_instance=2");
    }
    let mut machine = "q35";
    if *cpus.present() != cpus.possible {
        tables.push(&FADT);
        // Ours cannot know where the firmware put ACPI's global lock, which only the HPET's code takes.
        machine = "q35,hpet=off";
    }
    tables.extend((!cpus.nodes.is_empty()).then_some(&SRAT));
    let (is_cpu0_moved, has_sockets) = (!cpus.steady().contains(0), cpus.socket_size().is_some());
    if is_cpu0_moved || has_sockets {
        // Linux lets CPU 0 go offline only on Intel's processors, and QEMU emulates only their threads.
        cpu += ",vendor=GenuineIntel";
    }
    kernel_args.extend(is_cpu0_moved.then_some("cpu0_hotplug"));
    let smp = if has_sockets {
        hardware.smp()
    } else if cpus.possible.highest() >= acpi::FIRST_WIDE_ID {
        // With room for so many, the firmware turns the x2APIC on. Only then does Linux read wide ids.
        format!("{},maxcpus=257", hardware.real.len())
    } else {
        hardware.real.len().to_string()
    };
    Board {
        machine,
        cpu,
        smp,
        kernel_args,
        tables,
        ..Board::default()
    }
}

/// A bzImage's layout is in the kernel's Documentation/arch/x86/boot.rst.
fn bootable(file: &[u8], unpack: Unpack) -> Result<Option<Bootable>> {
    let vmlinux = if has_at(file, 0x202, b"HdrS") {
        let start = (usize::from(file[0x1f1]) + 1) * 512;
        let payload = u32_at(file, 0x248)
            .zip(u32_at(file, 0x24c))
            .and_then(|(offset, length)| file.get(start + offset..start + offset + length))
            .context("the bzImage is cut short")?;
        // The unpacked size follows the stream, except in gzip, which has it inside.
        let trailer = if payload.starts_with(&[0x1f, 0x8b]) {
            0
        } else {
            4
        };
        unpack(&payload[..payload.len().saturating_sub(trailer)])
            .context("the bzImage is damaged")?
    } else if is_elf_for(file, SPEC.elf) {
        ensure!(
            has_pvh_entry(file)?,
            "QEMU boots an x86_64 vmlinux only with CONFIG_PVH; set that, or give the bzImage"
        );
        file.into()
    } else {
        return Ok(None);
    };
    Ok(Some(Bootable {
        release: release_in(&vmlinux),
        // Without the PVH entry, or in a rarer compression, the kernel unpacks itself.
        image: if has_pvh_entry(&vmlinux).unwrap_or(false) {
            vmlinux
        } else {
            file.into()
        },
        page_size: None,
        has_release_in_header: true,
    }))
}

/// Looks for the ELF note with the entry point by which QEMU boots a vmlinux.
fn has_pvh_entry(vmlinux: &[u8]) -> object::Result<bool> {
    const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;
    for segment in
        FileHeader64::<LittleEndian>::parse(vmlinux)?.program_headers(LittleEndian, vmlinux)?
    {
        for note in segment.notes(LittleEndian, vmlinux)?.into_iter().flatten() {
            let note = note?;
            if note.name() == b"Xen" && note.n_type(LittleEndian) == XEN_ELFNOTE_PHYS32_ENTRY {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
