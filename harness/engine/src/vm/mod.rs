//! Starts guests, and talks to their agents.

mod accelerator;
pub mod devices;
mod execute;
mod guest;
mod input;
pub mod launcher;
mod live;
mod machine;
mod memory;
mod monitor;
pub mod pool;
mod process;
mod provision;
mod sys;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use devices::Devices;
pub use guest::{BootFailure, Crash, Guest, Hypervisor, Options};
pub use input::Input;
use kmatrix_model::arch::Arch;
use kmatrix_model::config::{GuestSettings, KernelSource};
use kmatrix_model::plan::{Cell, GuestOptions};
use live::Vm;
pub use machine::BASE_MEBIBYTES;
use machine::Machine;

use crate::debian::Archive;
use crate::host::Host;
use crate::image::{BootImage, Files, Layout};
use crate::store::files::lock;
use crate::toolchain::qemu::Emulator;

/// The real guests of one run.
pub struct Qemu<'a> {
    host: Host<'a>,
    archive: &'a Archive<'a>,
    options: &'a GuestOptions,
    images: Mutex<HashMap<(KernelSource, Arch), Arc<BootImage>>>,
    emulators: Mutex<HashMap<Arch, Arc<Emulator>>>,
    accelerators: accelerator::Chooser,
}

/// The lock is not held while a value is made, since that may be a download.
fn shared<K: Eq + std::hash::Hash, V>(
    known: &Mutex<HashMap<K, Arc<V>>>,
    key: K,
    make: impl FnOnce() -> Result<V>,
) -> Result<Arc<V>> {
    let found = lock(known).get(&key).cloned();
    let value = found.map_or_else(|| make().map(Arc::new), Ok)?;
    Ok(Arc::clone(lock(known).entry(key).or_insert(value)))
}

impl<'a> Qemu<'a> {
    pub fn new(host: Host<'a>, archive: &'a Archive<'a>, options: &'a GuestOptions) -> Self {
        Self {
            host,
            archive,
            options,
            images: Mutex::default(),
            emulators: Mutex::default(),
            accelerators: accelerator::Chooser::default(),
        }
    }

    /// With an empty cache, one is unpacked while the other is downloaded or built.
    fn parts(&self, cell: &Cell) -> Result<(Arc<BootImage>, Arc<Emulator>)> {
        let (host, archive, arch) = (self.host, self.archive, cell.id.arch);
        let (qemu, image) = crate::host::both(
            || shared(&self.emulators, arch, || Emulator::get(host, archive, arch)),
            || {
                shared(&self.images, (cell.source.clone(), arch), || {
                    BootImage::get(host, archive, &cell.source, arch)
                })
            },
        );
        Ok((image?, qemu?))
    }

    /// An emulated machine.
    fn machine(&self, cell: &Cell, settings: &GuestSettings, files: &Files) -> Result<Machine<'a>> {
        let (host, archive) = (self.host, self.archive);
        let (image, qemu) = self.parts(cell)?;
        let has_root = launcher::of(cell.id.launcher).has_root();
        let layout = Layout::new(
            (host, archive),
            cell,
            &image.kernel,
            settings,
            files,
            has_root,
        )?;
        let devices = Devices::new(archive, &image.kernel, settings.clone(), layout)?;
        Machine::new(host, cell, (image, qemu), devices, self.options)
    }

    fn accelerated(
        &self,
        cell: &Cell,
        settings: &GuestSettings,
        files: &Files,
    ) -> Result<Machine<'a>> {
        let mut machine = self.machine(cell, settings, files)?;
        machine.accelerator = self
            .accelerators
            .choose(&machine, self.options.accelerator)?;
        Ok(machine)
    }

    fn boot(&self, machine: &Machine<'a>) -> Result<Vm<'a>> {
        let mut guest = launcher::of(machine.launcher).start(self.archive, machine)?;
        guest.configure()?;
        guest.provision()?;
        guest.log.start_watching(&guest.state);
        Ok(guest)
    }

    /// Why KVM cannot run this cell, by a new trial.
    pub fn try_kvm(&self, cell: &Cell) -> Result<Option<String>> {
        let files = Files::new(self.host, self.archive, cell.id.arch, None)?;
        let machine = self.machine(cell, &GuestSettings::default(), &files)?;
        Ok(accelerator::kvm_obstacle(&machine, true)?.map(|obstacle| obstacle.to_string()))
    }
}

impl Hypervisor for Qemu<'_> {
    fn start(
        &self,
        cell: &Cell,
        settings: &GuestSettings,
        files: &Files,
    ) -> Result<Box<dyn Guest + '_>> {
        Ok(Box::new(
            self.boot(&self.accelerated(cell, settings, files)?)?,
        ))
    }

    fn prepare(&self, cell: &Cell) -> Result<()> {
        self.parts(cell).map(drop)
    }

    fn identity(
        &self,
        cell: &Cell,
        settings: &GuestSettings,
        files: &Files,
    ) -> Result<Option<String>> {
        Ok(self.accelerated(cell, settings, files)?.identity())
    }
}
