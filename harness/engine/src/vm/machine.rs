//! A guest's virtual hardware and kernel arguments, the same under every launcher.

use std::fs;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kmatrix_model::arch::{Arch, Board, CpuThreads, Hardware};
use kmatrix_model::config::Launcher;
use kmatrix_model::plan::{Accelerator, Cell, GuestOptions};
use kmatrix_model::secret::Url;
use kmatrix_model::topology::{CpuList, Node, Topology};
use kmatrix_model::usage;

use super::devices::Devices;
use crate::host::{self, Host};
use crate::image::BootImage;
use crate::store::cache::{self, Entry, Kind};
use crate::toolchain::qemu::Emulator;

pub const BASE_MEBIBYTES: u32 = 512;

const DEFAULT_SETTLE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Machine<'a> {
    pub host: Host<'a>,
    pub image: Arc<BootImage>,
    pub qemu: Arc<Emulator>,
    pub arch: Arch,
    pub accelerator: Accelerator,
    pub icount: bool,
    pub is_parallel: bool,
    pub cpus: Topology,
    pub real_cpus: CpuList,
    pub mebibytes: u32,
    pub own_kernel_args: Vec<String>,
    pub own_qemu_args: Vec<String>,
    pub devices: Devices,
    pub is_cold: bool,
    pub launcher: Launcher,
    pub boot_deadline: Duration,
    pub settle: Duration,
}

/// Grows in large steps, so that editing a test keeps its snapshot.
fn default_mebibytes(cpus: &Topology, file_bytes: u64) -> u32 {
    // Files may fill nine tenths of what the kernel leaves after its own tables.
    let files = u32::try_from((file_bytes + file_bytes / 6) >> 20).unwrap_or(u32::MAX / 2);
    let per_cpu_data = match cpus.possible.count() {
        0..=64 => 0,
        count => count.next_multiple_of(256),
    };
    BASE_MEBIBYTES.max(cpus.least_mebibytes())
        + per_cpu_data
        + files.saturating_sub(96).next_multiple_of(256)
}

/// Splits flags that hold no user's text.
pub fn words(line: &str) -> impl Iterator<Item = String> {
    line.split_whitespace().map(String::from)
}

/// Changes when the host reboots, which may bring another kernel or processor.
pub fn host_boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

impl<'a> Machine<'a> {
    pub fn new(
        host: Host<'a>,
        cell: &Cell,
        (image, qemu): (Arc<BootImage>, Arc<Emulator>),
        devices: Devices,
        options: &GuestOptions,
    ) -> Result<Self> {
        let (settings, file_bytes) = (&devices.settings, devices.layout.bytes_in_memory());
        if let Some(memory) = settings.memory.filter(|memory| memory.bytes() < file_bytes) {
            return Err(usage!(
                "the guest's files take {} MiB, and its memory is only {memory}",
                file_bytes >> 20
            ));
        }
        let least = cell.cpus.least_mebibytes();
        if let Some(memory) = settings.memory.filter(|memory| memory.mebibytes < least) {
            return Err(usage!(
                "the topology's nodes need {least}M of memory, and the guest has {memory}"
            ));
        }
        // An older one lets a CPU run code that another is just patching, and has no x2APIC.
        let is_demanding = cell.id.parallel || cell.cpus.possible.highest() > 254;
        if is_demanding && qemu.facts.release.0 < 10 {
            return Err(usage!(
                "{} needs QEMU 10 or later, and this is {}; without --qemu kmatrix brings its own",
                cell.id,
                qemu.facts.version
            ));
        }
        let exposed = |words: &[Url]| {
            words
                .iter()
                .map(|word| word.expose().to_owned())
                .collect::<Vec<_>>()
        };
        let minutes = if super::launcher::of(cell.id.launcher).is_slow() {
            6
        } else {
            2
        };
        let minutes = minutes + u64::from(cell.real_cpus().count() / 64);
        // The kernel takes the first `earlycon=`, so the user's has to replace the catalogue's.
        let given = exposed(&settings.kernel_args);
        let is_replaced = |arg: &String| {
            arg.starts_with("earlycon") && given.iter().any(|own| own.starts_with("earlycon"))
        };
        let needed = cell.kernel_args.iter().filter(|arg| !is_replaced(arg));
        Ok(Self {
            host,
            image,
            qemu,
            arch: cell.id.arch,
            accelerator: Accelerator::Tcg,
            icount: cell.id.icount,
            is_parallel: cell.id.parallel || cell.id.arch.cpu_threads == CpuThreads::Own,
            cpus: cell.cpus.clone(),
            real_cpus: cell.real_cpus(),
            mebibytes: (settings.memory)
                .map_or(default_mebibytes(&cell.cpus, file_bytes), |size| {
                    size.mebibytes
                }),
            own_kernel_args: needed.chain(&given).cloned().collect(),
            own_qemu_args: exposed(&settings.qemu_args),
            // A user's own devices may refuse to be saved, or read files that have changed since.
            // A share's server has to see the guest's memory, which a restored guest keeps to itself.
            is_cold: options.cold || settings.uses_host_resources(),
            launcher: cell.id.launcher,
            boot_deadline: (options.boot_timeout)
                .map_or(Duration::from_mins(minutes), |span| span.0),
            settle: settings.settle.map_or(DEFAULT_SETTLE, |span| span.0),
            devices,
        })
    }

    fn hardware(&self) -> Hardware<'_> {
        Hardware {
            cpus: &self.cpus,
            real: &self.real_cpus,
            mebibytes: self.mebibytes,
            is_kvm: self.accelerator == Accelerator::Kvm,
            page_size: self.image.kernel.facts.page_size,
            qemu: self.qemu.facts.release.0,
        }
    }

    fn board(&self) -> Board {
        (self.arch.board)(&self.hardware())
    }

    /// The board, its CPUs and the accelerator.
    pub fn board_args(&self) -> Vec<String> {
        let Board {
            machine,
            cpu,
            smp,
            other_args,
            ..
        } = self.board();
        let accelerator = match self.accelerator {
            Accelerator::Kvm => "kvm",
            Accelerator::Tcg if self.is_parallel => "tcg,thread=multi",
            // A guest then takes one core of the host.
            Accelerator::Tcg => "tcg,thread=single",
        };
        let mut line =
            format!("-M {machine} -cpu {cpu} -accel {accelerator} -smp {smp} {other_args}");
        if self.icount {
            line += " -icount shift=0,sleep=off -seed 1 -rtc base=2020-01-01,clock=vm";
        }
        words(&line).collect()
    }

    pub fn kernel_args(&self) -> Vec<String> {
        let common = [
            // Warnings reach the console. The rest would slow the boot, and is in the kernel log.
            "loglevel=5",
            // With -no-reboot, a panic ends QEMU at once.
            "panic=-1",
            // Boots one CPU of all that are present; the agent adds the others. On x86_64 from
            // 6.12, `-smp 2,maxcpus=8` and `possible_cpus=8` silently give possible == online.
            "maxcpus=1",
            "cryptomgr.notests",
            // A log that overruns fails its test, and Debian's 128 KiB soon would.
            "log_buf_len=2M",
            // Otherwise KASAN reports only its first finding.
            "kasan_multi_shot",
        ];
        let ours = common.into_iter().chain(self.board().kernel_args);
        ours.map(String::from)
            .chain(self.own_kernel_args.clone())
            .collect()
    }

    /// `backend` is the type and the properties of an object that is to hold the guest's memory.
    pub fn memory_args(&self, backend: Option<&str>) -> Vec<String> {
        let mut line = Vec::new();
        if self.board().has_qemu_nodes && !self.cpus.nodes.is_empty() {
            let backend = backend.unwrap_or("memory-backend-ram");
            for Node { id, cpus, memory } in self.cpus.nodes_in(self.mebibytes) {
                let mut node = vec![format!("-numa node,nodeid={id}")];
                node.extend(cpus.iter().map(|cpu| format!("cpus={cpu}")));
                if !memory.is_empty() {
                    let offset = backend
                        .contains("mem-path")
                        .then(|| format!(",offset={}", memory.start));
                    let size = memory.end - memory.start;
                    line.push(format!(
                        "-object {backend},id=ram{id},size={size}{}",
                        offset.unwrap_or_default()
                    ));
                    node.push(format!("memdev=ram{id}"));
                }
                line.push(node.join(","));
            }
        } else if let Some(backend) = backend {
            line.push(format!(
                "-object {backend},id=ram,size={}M -M memory-backend=ram",
                self.mebibytes
            ));
        }
        words(&line.join(" ")).collect()
    }

    /// A folder with the tables from which the kernel learns its topology, if it needs any.
    pub fn tables(&self) -> Result<Option<Entry>> {
        let (tables, key) = (self.board().tables, format!("tables-{}", self.shape_key()));
        let make = |folder: &std::path::Path| {
            for table in &tables {
                let path = folder.join(table.name);
                if table.needs_device_tree {
                    let dump = format!(
                        "-m {} -nodefaults -display none -M dumpdtb={}",
                        self.mebibytes, table.name
                    );
                    let qemu = self
                        .qemu
                        .command(&[self.board_args(), words(&dump).collect()].concat());
                    host::output_of("QEMU's device tree dump", &qemu.dir(folder))?;
                }
                let tree = fs::read(&path).unwrap_or_default();
                fs::write(path, (table.make)(&self.hardware(), &tree)?)?;
            }
            Ok(())
        };
        let entry = (!tables.is_empty()).then(|| self.host.cache.entry(Kind::Tool, &key, make));
        entry.transpose()
    }

    /// `folder` is a path to [`Self::tables`], without a comma or a colon.
    pub fn table_args(&self, folder: &str) -> Vec<String> {
        let tables = self.board().tables.into_iter();
        tables
            .flat_map(|table| (table.qemu_args)(&format!("{folder}/{}", table.name)))
            .collect()
    }

    /// Names everything that a guest starts with, but the files that are sent to it last. `None` if it
    /// sees files of the host.
    pub fn identity(&self) -> Option<String> {
        let (layout, settings) = (&self.devices.layout, &self.devices.settings);
        let disks: Vec<_> = layout.disks.iter().flatten().map(Entry::path).collect();
        let sysctls: Vec<_> = settings
            .sysctls
            .iter()
            .map(|(name, value)| (name, value.expose()))
            .collect();
        let rest = kmatrix_model::text::digest(&(&self.cpus, &settings.user, settings.network));
        let is_closed =
            !settings.uses_host_resources() && !super::launcher::of(self.launcher).has_root();
        is_closed.then(|| {
            cache::key((
                self.shape_key(),
                disks,
                &layout.system,
                sysctls,
                self.settle,
                rest,
            ))
        })
    }

    /// Names everything that a booted machine's state depends on, before any CPU comes online.
    pub fn shape_key(&self) -> String {
        let cpus = &self.cpus;
        let table = (
            &cpus.possible,
            cpus.present(),
            &self.real_cpus,
            cpus.socket_size(),
            cpus.threads(),
            &cpus.nodes,
            &cpus.memoryless,
        );
        let args = (self.board_args(), self.kernel_args(), &self.own_qemu_args);
        // Under KVM the guest has seen the host's own processor.
        let processor = (self.accelerator == Accelerator::Kvm).then(host_boot);
        let qemu = self.qemu.entry.path();
        cache::key((
            &self.image.key,
            qemu,
            self.mebibytes,
            args,
            table,
            processor,
            self.devices.shape(),
        ))
    }
}
