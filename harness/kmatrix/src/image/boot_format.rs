//! Turns any kernel image into the form that QEMU boots fastest. Unpacking on the host saves an
//! emulated guest about a second.

use anyhow::{Context, Result, bail, ensure};
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, Object};

use super::compression;
use crate::arch::Arch;

/// The ELF note with the entry point that QEMU uses to boot a vmlinux on `x86_64`.
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

pub struct Bootable {
    pub arch: Arch,
    pub image: Vec<u8>,
    /// From the kernel's banner, where that could be unpacked.
    pub release: Option<String>,
}

impl Bootable {
    /// Bits 1 and 2 of an arm64 Image's flags give its page size.
    pub fn has_16k_pages(&self) -> bool {
        self.arch == Arch::Aarch64 && (self.image[24] >> 1) & 3 == 2
    }
}

fn has_at(data: &[u8], offset: usize, magic: &[u8]) -> bool {
    data.get(offset..)
        .is_some_and(|rest| rest.starts_with(magic))
}

fn u32_at(data: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*data.get(offset..)?.first_chunk()?) as usize)
}

pub fn bootable(file: Vec<u8>) -> Result<Bootable> {
    let data = if has_at(&file, 0, b"MZ") && has_at(&file, 4, b"zimg") {
        let payload = u32_at(&file, 8)
            .zip(u32_at(&file, 12))
            .and_then(|(start, length)| file.get(start..start + length));
        compression::unpack(payload.context("the EFI zboot image is cut short")?)?
    } else if compression::is_compressed(&file) {
        compression::unpack(&file)?
    } else {
        file
    };
    let (arch, image) = if has_at(&data, 0x38, b"ARM\x64") {
        (Arch::Aarch64, data)
    } else if has_at(&data, 0x202, b"HdrS") {
        return from_bzimage(data);
    } else if has_at(&data, 0, b"\x7fELF") {
        from_vmlinux(&data)?
    } else {
        bail!("it is not a bzImage, vmlinux, arm64 Image, Image.gz, EFI zboot image or .deb");
    };
    Ok(Bootable {
        arch,
        release: release_in(&image),
        image,
    })
}

/// The layout is in the kernel's Documentation/arch/x86/boot.rst.
fn from_bzimage(bzimage: Vec<u8>) -> Result<Bootable> {
    let setup_end = (usize::from(bzimage[0x1f1]) + 1) * 512;
    let payload = u32_at(&bzimage, 0x248)
        .zip(u32_at(&bzimage, 0x24c))
        .and_then(|(offset, length)| bzimage.get(setup_end + offset..setup_end + offset + length))
        .context("the bzImage is cut short")?;
    // The unpacked size follows the stream, except in gzip, which has it inside.
    let stream = if payload.starts_with(&[0x1f, 0x8b]) {
        payload
    } else {
        &payload[..payload.len().saturating_sub(4)]
    };
    let vmlinux = compression::unpack(stream).context("the bzImage is damaged")?;
    let release = release_in(&vmlinux);
    // Without the PVH entry, or in a rarer compression, the kernel unpacks itself.
    let image = if has_pvh_entry(&vmlinux).unwrap_or(false) {
        vmlinux
    } else {
        bzimage
    };
    Ok(Bootable {
        arch: Arch::X86_64,
        image,
        release,
    })
}

fn has_pvh_entry(vmlinux: &[u8]) -> object::Result<bool> {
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

fn from_vmlinux(vmlinux: &[u8]) -> Result<(Arch, Vec<u8>)> {
    let elf = object::File::parse(vmlinux)?;
    let arch = Arch::of_elf(elf.architecture())
        .with_context(|| format!("it is built for {:?}", elf.architecture()))?;
    ensure!(
        release_in(vmlinux).is_some(),
        "it is an ELF file, but not a Linux kernel"
    );
    if arch == Arch::X86_64 {
        ensure!(
            has_pvh_entry(vmlinux)?,
            "QEMU boots an x86_64 vmlinux only with CONFIG_PVH; set that, or give the bzImage"
        );
        return Ok((arch, vmlinux.into()));
    }
    // An arm64 Image is the loadable segments, laid out by address.
    let segments =
        FileHeader64::<LittleEndian>::parse(vmlinux)?.program_headers(LittleEndian, vmlinux)?;
    let segments = || {
        segments
            .iter()
            .filter(|segment| segment.p_type(LittleEndian) == PT_LOAD)
    };
    let base = segments()
        .map(|segment| segment.p_vaddr(LittleEndian))
        .min()
        .unwrap_or(0);
    let mut image = Vec::new();
    for segment in segments() {
        let content = segment
            .data(LittleEndian, vmlinux)
            .ok()
            .context("the vmlinux is cut short")?;
        let start = usize::try_from(segment.p_vaddr(LittleEndian) - base)?;
        ensure!(start < 1 << 30, "its segments span more than 1 GiB");
        image.resize(image.len().max(start + content.len()), 0);
        image[start..][..content.len()].copy_from_slice(content);
    }
    ensure!(
        has_at(&image, 0x38, b"ARM\x64"),
        "it does not start with an arm64 Image header"
    );
    Ok((arch, image))
}

fn release_in(kernel: &[u8]) -> Option<String> {
    let banner = regex::bytes::Regex::new(r"(?-u)Linux version (\d+\.\d+[\w.+~-]*) \(")
        .expect("a valid pattern");
    Some(String::from_utf8_lossy(&banner.captures(kernel)?[1]).into())
}
