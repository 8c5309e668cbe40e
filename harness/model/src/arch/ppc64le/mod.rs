//! Little-endian 64-bit POWER, on QEMU's pseries board.

use anyhow::{Result, ensure};
use object::Object;

use super::{
    Board, Bootable, CpuThreads, Kbuild, PCI, Spec, Unpack, Virtio, is_elf_for, plugged_in_order,
    release_in,
};
use crate::topology::Topology;

pub static SPEC: Spec = Spec {
    name: "ppc64le",
    debian: "ppc64el",
    go: "ppc64le",
    rust_target: "powerpc64le-unknown-linux-gnu",
    gnu_triplet: "powerpc64le-linux-gnu",
    loader: "ld64.so.2",
    sysroot: ("bookworm", 12),
    elf: object::Architecture::PowerPc64,
    qemu: "qemu-system-ppc64",
    qemu_packages: ["qemu-system-ppc", "qemu-system-ppc-core", "qemu-system-ppc"],
    console: "hvc0",
    console_option: "CONFIG_HVC_CONSOLE",
    virtio: Virtio {
        needs_9p: true,
        ..PCI
    },
    kbuild: Kbuild {
        arch: "powerpc",
        option: "CONFIG_PPC64=y",
        target: "vmlinux",
        images: &["vmlinux"],
    },
    has_virtme_ng_init: false,
    cpus_per_weight: 1,
    obstacle,
    kvm_obstacle: |_, _| None,
    has_icount: false,
    // QEMU does not save that a CPU has been started, and then gives it no interrupts.
    cpu_threads: CpuThreads::Either,
    can_restore_cpus: false,
    // The board writes its device tree while the kernel boots, so no CPU can be added to it.
    real_cpus: |cpus| cpus.present().clone(),
    board: |hardware| Board {
        // The small firmware saves seconds. Emulation has none of the defences against speculation.
        machine: "pseries,x-vof=on,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off",
        cpu: "power9".into(),
        smp: hardware.smp(),
        // With a variable to store, QEMU formats the NVRAM. Linux warns of a blank one.
        // A snapshot loses an interrupt that the CPU has yet to take, and its source then stays silent.
        // With a source for each queue, the next request's interrupt brings the last reply's along.
        other_args: "-prom-env use-nvramrc?=false -global virtio-serial-pci.vectors=7",
        kernel_args: kernel_args(hardware.cpus),
        has_qemu_nodes: true,
        ..Board::default()
    },
    bootable,
};

fn kernel_args(cpus: &Topology) -> Vec<&'static str> {
    // A busy host sets it off. No other emulated guest has one, and kmatrix sees a hang itself.
    let mut args = vec!["nmi_watchdog=0"];
    // QEMU takes each broadcast TLB flush to the offline CPUs too. With hundreds of them, the first
    // BPF program's pages take long enough for a soft lockup. This interrupts the online ones instead.
    args.extend((cpus.present().without(&cpus.online).len() > 64).then_some("disable_tlbie"));
    args
}

fn obstacle(cpus: &Topology, _: bool) -> Option<&'static str> {
    if !plugged_in_order(cpus) {
        Some("ppc64le numbers its possible and present CPUs without gaps")
    } else if !cpus.nodes.is_empty() && cpus.node_ids().has_hole() {
        Some("QEMU's pseries board numbers its nodes without gaps")
    } else if !cpus.threads().is_power_of_two() {
        Some("a POWER core has 1, 2, 4 or 8 threads")
    } else {
        (cpus.present().len() > 300)
            .then_some("each present CPU of ppc64le is emulated, and over 300 take minutes to boot")
    }
}

fn bootable(file: &[u8], _: Unpack) -> Result<Option<Bootable>> {
    if !is_elf_for(file, SPEC.elf) {
        return Ok(None);
    }
    ensure!(
        object::File::parse(file)?.is_little_endian(),
        "it is for big-endian ppc64, and kmatrix has only ppc64le"
    );
    Ok(Some(Bootable {
        image: file.into(),
        release: release_in(file),
        page_size: None,
        has_release_in_header: false,
    }))
}
