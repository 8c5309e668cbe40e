//! Everything that goes into a guest beside its kernel: the initramfs, disks, and files after boot.

pub mod agent;
pub mod disk;
mod files;
mod initramfs;
pub mod kernel;
mod layout;
mod libraries;
pub mod payload;
pub mod program;
pub mod root;
mod tree;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
pub use files::Files;
use kmatrix_model::arch::Arch;
use kmatrix_model::config::KernelSource;
use kmatrix_model::usage;
pub use layout::Layout;
pub use payload::Payload;
use tree::Tree;

use crate::debian::Archive;
use crate::host::Host;
use crate::source::{self, Kernel};
use crate::store::cache::{self, Cache, Entry, Kind};

/// A kernel and the initramfs that goes with it.
pub struct BootImage {
    pub kernel: Kernel,
    initramfs: Entry,
    /// Names the content of both.
    pub key: String,
}

impl BootImage {
    pub fn get(host: Host, archive: &Archive, source: &KernelSource, arch: Arch) -> Result<Self> {
        let (agent, kernel) = crate::host::both(
            || agent::get(host, archive, arch),
            || source::kernel(host, archive, source, Some(arch)),
        );
        let kernel = kernel?;
        let own = kernel.facts.arch;
        if own != arch {
            return Err(usage!(
                "the kernel is built for {own}, not {arch}; use --arch {own}, or give it `arches: [{own}]`"
            ));
        }
        let (agent, skeleton, modules) = (
            agent?,
            root::skeleton(host, archive, arch)?,
            kernel.boot_modules(),
        );
        let files = modules
            .iter()
            .chain([&agent.path])
            .map(|path| cache::file_identity(path));
        let inputs = cache::key((
            files.collect::<Result<Vec<_>>>()?,
            skeleton.path(),
            &kernel.key,
        ));
        let initramfs = host.cache.entry(Kind::Initramfs, &inputs, |folder| {
            let root = Tree::of(&[
                (&Payload::of_tree(skeleton.path())?, 0),
                (&kernel::facts(&kernel)?, 0),
            ])?;
            initramfs::write(&folder.join("initramfs"), &root, &agent.path, &modules)
        })?;
        Ok(Self {
            key: cache::key((&kernel.facts.sha256, inputs)),
            kernel,
            initramfs,
        })
    }

    pub fn initramfs(&self) -> PathBuf {
        self.initramfs.join("initramfs")
    }

    /// The files that `modprobe NAME` loads, in order.
    pub fn module_files(&self, cache: &Cache, name: &str) -> Result<Vec<PathBuf>> {
        let modules = self.kernel.modules()?;
        modules.resolve(name, || {
            let entry = cache.entry(
                Kind::Kernel,
                &format!("{}-aliases", modules.key()),
                |folder| {
                    let aliases = postcard::to_stdvec(&modules.aliases()?)?;
                    Ok(fs::write(folder.join("aliases"), aliases)?)
                },
            )?;
            Ok(postcard::from_bytes(&fs::read(entry.join("aliases"))?)?)
        })
    }
}
