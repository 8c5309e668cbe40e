//! The guest architectures. Each module says all that differs about its own, as a [`Spec`].

mod aarch64;
mod device_tree;
mod ppc64le;
mod riscv64;
mod s390x;
mod x86_64;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use anyhow::Result;

use crate::error::unknown;
use crate::topology::{CpuList, Topology};

#[derive(Clone, Copy)]
pub struct Arch(&'static Spec);

impl Arch {
    pub const ALL: &[Self] = &[
        Self(&x86_64::SPEC),
        Self(&aarch64::SPEC),
        Self(&s390x::SPEC),
        Self(&ppc64le::SPEC),
        Self(&riscv64::SPEC),
    ];
    /// What an axis that is left out means. Format 1 fixes these, so that no matrix grows by itself.
    pub const DEFAULT: [Self; 2] = [Self::ALL[0], Self::ALL[1]];

    /// The one that kmatrix was compiled for. On any other host, every guest is foreign.
    pub fn host() -> Option<Self> {
        let mut hosts = Self::DEFAULT.into_iter();
        hosts.find(|arch| arch.name == std::env::consts::ARCH)
    }

    pub fn is_host(self) -> bool {
        Self::host() == Some(self)
    }

    pub fn of_elf(architecture: object::Architecture) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|arch| arch.elf == architecture)
    }

    fn position(self) -> Option<usize> {
        Self::ALL.iter().position(|arch| *arch == self)
    }
}

pub struct Spec {
    /// As `uname -m` has it, and then as other tools do.
    pub name: &'static str,
    pub debian: &'static str,
    pub go: &'static str,
    pub rust_target: &'static str,
    pub gnu_triplet: &'static str,
    /// The dynamic loader's file name.
    pub loader: &'static str,
    /// The Debian release whose C library guests' programs link with, and the version of its gcc.
    pub sysroot: (&'static str, u32),
    pub elf: object::Architecture,
    pub qemu: &'static str,
    /// The packages with QEMU for it, in Debian, Fedora and Arch.
    pub qemu_packages: [&'static str; 3],

    /// The serial console's device, and the option that gives a kernel its driver.
    pub console: &'static str,
    pub console_option: &'static str,
    pub virtio: Virtio,
    pub kbuild: Kbuild,
    /// Whether virtme-ng's wheel has an init program for it.
    pub has_virtme_ng_init: bool,
    /// This many possible CPUs add one unit to the guess at a suite's time.
    pub cpus_per_weight: usize,
    /// Why no machine can have this topology, if none can. The flag is a kernel's `cpu0_hotplug`.
    pub obstacle: fn(&Topology, bool) -> Option<&'static str>,
    /// Why KVM cannot give this topology on a host, whose files under /proc the function reads.
    pub kvm_obstacle: fn(&Topology, ReadProc) -> Option<&'static str>,
    pub has_icount: bool,
    pub cpu_threads: CpuThreads,
    /// Whether CPUs beside the first still run in a guest that is restored.
    pub can_restore_cpus: bool,
    /// The CPUs that get a virtual CPU. Each of those slows QEMU even while it is offline.
    pub real_cpus: fn(&Topology) -> CpuList,
    pub board: fn(&Hardware) -> Board,
    /// The form of a kernel image that QEMU boots fastest, if it is one of this architecture's.
    pub bootable: fn(&[u8], Unpack) -> Result<Option<Bootable>>,
}

pub type ReadProc<'a> = &'a dyn Fn(&str) -> String;

/// Decompresses a stream of any kind.
pub type Unpack = fn(&[u8]) -> std::io::Result<Vec<u8>>;

/// On which threads of the host its emulated CPUs can run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CpuThreads {
    /// All on one. With more, QEMU can translate an `int3` just as the kernel takes it away, and keep it.
    Shared,
    /// Each on its own, since one that waits for another would not give up its turn.
    Own,
    Either,
}

/// How the board's virtio devices are attached.
pub struct Virtio {
    /// The end of their names in QEMU.
    pub bus: &'static str,
    /// The kernel's option for it, and its module if it can be one.
    pub driver: (&'static str, &'static str),
    /// With two hexadecimal digits, the property that has a device found after the others.
    pub late_slot: &'static str,
    /// What keeps a network card from needing a boot ROM.
    pub without_rom: &'static str,
    /// Whether shares take 9p. The server of virtiofs takes the guest's byte order and flags of
    /// `open` for the host's, and POWER's `O_LARGEFILE` is x86's `O_DIRECTORY`.
    pub needs_9p: bool,
}

const PCI: Virtio = Virtio {
    bus: "pci",
    driver: ("VIRTIO_PCI", "virtio_pci"),
    late_slot: "addr=",
    without_rom: ",romfile=",
    needs_9p: false,
};

pub struct Kbuild {
    /// The value of `ARCH`, and the line by which a config is known.
    pub arch: &'static str,
    pub option: &'static str,
    /// The make target, and where a build may leave an image.
    pub target: &'static str,
    pub images: &'static [&'static str],
}

/// What a board is chosen for.
pub struct Hardware<'a> {
    pub cpus: &'a Topology,
    pub real: &'a CpuList,
    pub mebibytes: u32,
    pub is_kvm: bool,
    /// The kernel's page size, if it is not 4 KiB.
    pub page_size: Option<u32>,
    /// The first number of QEMU's version.
    pub qemu: u32,
}

impl Hardware<'_> {
    /// QEMU's `-smp` for a board on which QEMU itself makes the topology.
    pub fn smp(&self) -> String {
        let (present, possible) = (self.cpus.present().count(), self.cpus.possible.count());
        let (size, threads) = (
            self.cpus.socket_size().unwrap_or(possible),
            self.cpus.threads(),
        );
        let (sockets, cores) = (possible / size, size / threads);
        format!("{present},maxcpus={possible},sockets={sockets},cores={cores},threads={threads}")
    }
}

/// Whether the present CPUs come first, and no id is left out.
fn plugged_in_order(cpus: &Topology) -> bool {
    !cpus.possible.has_hole() && !cpus.present().has_hole()
}

/// QEMU's `-M`, `-cpu` and `-smp`, and what the kernel needs to be told on them.
#[derive(Default)]
pub struct Board {
    pub machine: &'static str,
    pub cpu: String,
    pub smp: String,
    pub other_args: &'static str,
    pub kernel_args: Vec<&'static str>,
    pub tables: Vec<&'static Table>,
    /// Whether NUMA nodes are QEMU's to make, and not a table's.
    pub has_qemu_nodes: bool,
}

/// A table of the firmware's, from which a kernel learns of a topology that QEMU does not have.
pub struct Table {
    pub name: &'static str,
    /// Whether `make` starts from the device tree that QEMU has for the board.
    pub needs_device_tree: bool,
    pub make: fn(&Hardware, &[u8]) -> Result<Vec<u8>>,
    /// Takes a path without a comma or a colon.
    pub qemu_args: fn(&str) -> [String; 2],
}

pub struct Bootable {
    pub image: Vec<u8>,
    /// From the kernel's banner, where that could be unpacked.
    pub release: Option<String>,
    pub page_size: Option<u32>,
    /// Whether only the image as it was given has the release where virtme-ng looks.
    pub has_release_in_header: bool,
}

fn has_at(data: &[u8], offset: usize, magic: &[u8]) -> bool {
    data.get(offset..)
        .is_some_and(|rest| rest.starts_with(magic))
}

pub fn u32_at(data: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*data.get(offset..)?.first_chunk()?) as usize)
}

pub fn release_in(kernel: &[u8]) -> Option<String> {
    let banner =
        regex::bytes::Regex::new(r"(?-u)Linux version (\d+\.\d+[\w.+~-]*) \(").expect("a constant");
    Some(String::from_utf8_lossy(&banner.captures(kernel)?[1]).into())
}

fn is_elf_for(file: &[u8], architecture: object::Architecture) -> bool {
    object::File::parse(file).is_ok_and(|elf| object::Object::architecture(&elf) == architecture)
}

impl std::ops::Deref for Arch {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        self.0
    }
}

impl PartialEq for Arch {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Arch {}

impl Ord for Arch {
    fn cmp(&self, other: &Self) -> Ordering {
        self.position().cmp(&other.position())
    }
}

impl PartialOrd for Arch {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Arch {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.name.hash(hasher);
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name)
    }
}

impl fmt::Debug for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name)
    }
}

impl FromStr for Arch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_lowercase().replace('-', "_");
        let known = Self::ALL
            .iter()
            .find(|arch| name == arch.name || name == arch.debian);
        known
            .copied()
            .ok_or_else(|| unknown("architecture", text, Self::ALL.iter().map(|arch| arch.name)))
    }
}

crate::text_scalar!(Arch);
