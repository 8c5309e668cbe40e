//! s390x, which is big-endian and has channel I/O in place of PCI.

use anyhow::Result;

use super::{Board, Bootable, CpuThreads, Kbuild, Spec, Unpack, Virtio, has_at, plugged_in_order};
use crate::topology::Topology;

pub static SPEC: Spec = Spec {
    name: "s390x",
    debian: "s390x",
    go: "s390x",
    rust_target: "s390x-unknown-linux-gnu",
    gnu_triplet: "s390x-linux-gnu",
    loader: "ld64.so.1",
    sysroot: ("bookworm", 12),
    elf: object::Architecture::S390x,
    qemu: "qemu-system-s390x",
    qemu_packages: [
        "qemu-system-s390x",
        "qemu-system-s390x-core",
        "qemu-system-s390x",
    ],
    console: "ttysclp0",
    console_option: "CONFIG_SCLP_VT220_CONSOLE",
    virtio: Virtio {
        bus: "ccw",
        driver: ("S390_GUEST", ""),
        late_slot: "devno=fe.0.00",
        without_rom: "",
        needs_9p: true,
    },
    kbuild: Kbuild {
        arch: "s390",
        option: "CONFIG_S390=y",
        target: "bzImage",
        images: &["arch/s390/boot/bzImage"],
    },
    has_virtme_ng_init: false,
    cpus_per_weight: 2,
    obstacle,
    kvm_obstacle: |_, _| None,
    has_icount: false,
    cpu_threads: CpuThreads::Either,
    can_restore_cpus: true,
    real_cpus: |cpus| cpus.present().clone(),
    board: |hardware| Board {
        machine: "s390-ccw-virtio",
        cpu: "max".into(),
        smp: hardware.smp(),
        ..Board::default()
    },
    bootable,
};

fn obstacle(cpus: &Topology, _: bool) -> Option<&'static str> {
    if !plugged_in_order(cpus) {
        Some("s390x numbers its possible and present CPUs without gaps")
    } else if !cpus.steady().contains(0) {
        Some("s390x cannot take CPU 0 offline")
    } else if cpus.socket_size().is_some() {
        Some("an emulated s390x has no nodes, sockets or threads")
    } else if cpus.present().len() > 64 {
        Some("each present CPU of s390x is emulated, and over 64 take minutes to boot")
    } else {
        (cpus.possible.len() > 248).then_some("QEMU's s390x board has up to 248 CPUs")
    }
}

/// The image unpacks itself. Its parameter area points to the release.
#[expect(
    clippy::unnecessary_wraps,
    reason = "it has the type of every such function"
)]
fn bootable(file: &[u8], _: Unpack) -> Result<Option<Bootable>> {
    let release = || {
        let start = u64::from_be_bytes(*file.get(0x10428..)?.first_chunk()?);
        let banner = file.get(usize::try_from(start).ok()?..)?;
        let word = banner.split(|byte| b" \0".contains(byte)).next()?;
        (word.first()?.is_ascii_digit()).then(|| String::from_utf8_lossy(word).into())
    };
    Ok(has_at(file, 0x10008, b"S390EP").then(|| Bootable {
        image: file.into(),
        release: release(),
        page_size: None,
        has_release_in_header: false,
    }))
}
