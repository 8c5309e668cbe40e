//! 64-bit RISC-V, on QEMU's virt board.

use anyhow::Result;
use fdt::node::FdtNode;
use vm_fdt::FdtWriter;

use super::device_tree::{self, Rewriter, number};
use super::{
    Board, Bootable, CpuThreads, Hardware, Kbuild, PCI, Spec, Table, Unpack, has_at, release_in,
};
use crate::topology::Topology;

pub static SPEC: Spec = Spec {
    name: "riscv64",
    debian: "riscv64",
    go: "riscv64",
    rust_target: "riscv64gc-unknown-linux-gnu",
    gnu_triplet: "riscv64-linux-gnu",
    loader: "ld-linux-riscv64-lp64d.so.1",
    // The first release that has this architecture.
    sysroot: ("trixie", 14),
    elf: object::Architecture::Riscv64,
    qemu: "qemu-system-riscv64",
    qemu_packages: [
        "qemu-system-riscv",
        "qemu-system-riscv-core",
        "qemu-system-riscv",
    ],
    console: "ttyS0",
    console_option: "CONFIG_SERIAL_8250_CONSOLE",
    virtio: PCI,
    kbuild: Kbuild {
        arch: "riscv",
        option: "CONFIG_RISCV=y",
        target: "Image",
        images: &["arch/riscv/boot/Image", "arch/riscv/boot/Image.gz"],
    },
    has_virtme_ng_init: false,
    cpus_per_weight: 1,
    obstacle,
    kvm_obstacle: |_, _| None,
    has_icount: false,
    cpu_threads: CpuThreads::Own,
    can_restore_cpus: true,
    // The firmware reads the device tree too, and wants an interrupt controller for each CPU in it.
    real_cpus: |cpus| cpus.possible.clone(),
    board: |hardware| Board {
        machine: "virt",
        cpu: "rv64".into(),
        smp: hardware.real.len().to_string(),
        tables: Vec::from_iter(hardware.cpus.socket_size().map(|_| &DEVICE_TREE)),
        ..Board::default()
    },
    bootable,
};

static DEVICE_TREE: Table = Table {
    name: "device-tree",
    needs_device_tree: true,
    make: |hardware, original| {
        let rewriter = Rewriter {
            hardware,
            memory_start: 2 << 30,
            write_cpus,
            choose,
        };
        rewriter.rewrite(original)
    },
    qemu_args: device_tree::qemu_args,
};

fn obstacle(cpus: &Topology, _: bool) -> Option<&'static str> {
    if cpus.possible.has_hole() {
        Some("riscv64 numbers its possible CPUs without gaps")
    } else if *cpus.present() != cpus.possible {
        Some("on riscv64 every possible CPU is present")
    } else {
        (cpus.possible.len() > 128).then_some("the firmware of riscv64 starts up to 128 CPUs")
    }
}

fn write_cpus(hardware: &Hardware, real: &[FdtNode], writer: &mut FdtWriter) -> Result<Vec<u32>> {
    for (id, &cpu) in (0..).zip(real) {
        let open = writer.begin_node(cpu.name)?;
        device_tree::copy_properties(cpu, writer)?;
        if let Some(node) = hardware.cpus.node_of(id) {
            writer.property_u32("numa-node-id", node)?;
        }
        (cpu.children()).try_for_each(|child| device_tree::copy(child, writer))?;
        writer.end_node(open)?;
    }
    real.iter().map(|cpu| number(cpu, "phandle")).collect()
}

/// The CPU that boots becomes CPU 0, and the firmware would take whichever is first to ask.
fn choose(real: &[FdtNode], writer: &mut FdtWriter) -> Result<()> {
    let open = writer.begin_node("opensbi-config")?;
    writer.property_string("compatible", "opensbi,config")?;
    if let Some(first) = real.first() {
        writer.property_u32("cold-boot-harts", number(first, "phandle")?)?;
    }
    Ok(writer.end_node(open)?)
}

#[expect(
    clippy::unnecessary_wraps,
    reason = "it has the type of every such function"
)]
fn bootable(file: &[u8], _: Unpack) -> Result<Option<Bootable>> {
    Ok(has_at(file, 0x38, b"RSC\x05").then(|| Bootable {
        image: file.into(),
        release: release_in(file),
        page_size: None,
        has_release_in_header: false,
    }))
}
