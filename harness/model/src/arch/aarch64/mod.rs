//! aarch64, on QEMU's virt board.

mod cpus;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSegment};

use super::{
    Board, Bootable, CpuThreads, Hardware, Kbuild, PCI, Spec, Table, Unpack, device_tree, has_at,
    is_elf_for, release_in,
};

use crate::topology::Topology;

pub static SPEC: Spec = Spec {
    name: "aarch64",
    debian: "arm64",
    go: "arm64",
    rust_target: "aarch64-unknown-linux-gnu",
    gnu_triplet: "aarch64-linux-gnu",
    loader: "ld-linux-aarch64.so.1",
    sysroot: ("bookworm", 12),
    elf: object::Architecture::Aarch64,
    qemu: "qemu-system-aarch64",
    qemu_packages: [
        "qemu-system-arm",
        "qemu-system-aarch64-core",
        "qemu-system-aarch64",
    ],
    console: "ttyAMA0",
    console_option: "CONFIG_SERIAL_AMBA_PL011_CONSOLE",
    virtio: PCI,
    kbuild: Kbuild {
        arch: "arm64",
        option: "CONFIG_ARM64=y",
        target: "Image",
        images: &[
            "arch/arm64/boot/Image",
            "arch/arm64/boot/Image.gz",
            "arch/arm64/boot/vmlinuz.efi",
            "vmlinux",
        ],
    },
    has_virtme_ng_init: false,
    cpus_per_weight: 8,
    obstacle: |_, _| None,
    kvm_obstacle: |cpus, read| {
        let has_gic_v2 = ["GICv2", "GIC-0"]
            .iter()
            .any(|name| read("interrupts").contains(name));
        let is_wide = cpus.used().highest() >= 8;
        (is_wide && has_gic_v2).then_some("this host's GICv2 reaches only CPUs 0 to 7")
    },
    has_icount: true,
    cpu_threads: CpuThreads::Either,
    can_restore_cpus: true,
    real_cpus: Topology::used,
    board,
    bootable,
};

static DEVICE_TREE: Table = Table {
    name: "device-tree",
    needs_device_tree: true,
    make: cpus::device_tree,
    qemu_args: device_tree::qemu_args,
};

const IMAGE_MAGIC: &[u8] = b"ARM\x64";

fn board(hardware: &Hardware) -> Board {
    let (machine, cpu) = match hardware.page_size {
        _ if hardware.is_kvm => ("virt,gic-version=host", "host"),
        // `max` is slow to emulate, and the Cortex-A72 has no 16K pages.
        Some(0x4000) => ("virt,gic-version=3", "cortex-a76"),
        _ => ("virt,gic-version=3", "cortex-a72"),
    };
    let cpus = hardware.cpus;
    let is_qemus = *hardware.real == cpus.possible
        && !cpus.possible.has_hole()
        && cpus.socket_size().is_none();
    Board {
        machine,
        cpu: cpu.into(),
        smp: hardware.real.len().to_string(),
        tables: Vec::from_iter((!is_qemus).then_some(&DEVICE_TREE)),
        ..Board::default()
    }
}

fn bootable(file: &[u8], _: Unpack) -> Result<Option<Bootable>> {
    let image = if has_at(file, 0x38, IMAGE_MAGIC) {
        file.into()
    } else if is_elf_for(file, SPEC.elf) {
        image_of(file)?
    } else {
        return Ok(None);
    };
    Ok(Some(Bootable {
        release: release_in(&image),
        // Bits 1 and 2 of the header's flags.
        page_size: [None, None, Some(0x4000), Some(0x10000)][usize::from(image[24] >> 1) & 3],
        image,
        has_release_in_header: false,
    }))
}

/// An Image is a vmlinux's loadable segments, laid out by address.
fn image_of(vmlinux: &[u8]) -> Result<Vec<u8>> {
    let elf = object::File::parse(vmlinux)?;
    let base = elf.segments().map(|segment| segment.address()).min();
    let mut image = Vec::new();
    for segment in elf.segments() {
        let content = segment.data().context("the vmlinux is cut short")?;
        let start = usize::try_from(segment.address() - base.unwrap_or(0))?;
        ensure!(start < 1 << 30, "its segments span more than 1 GiB");
        image.resize(image.len().max(start + content.len()), 0);
        image[start..][..content.len()].copy_from_slice(content);
    }
    ensure!(
        has_at(&image, 0x38, IMAGE_MAGIC),
        "it does not start with an arm64 Image header"
    );
    Ok(image)
}
