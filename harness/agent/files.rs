//! Takes files from the host, and sends artifacts back.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;

use crate::Context;
use crate::ledger::Ledger;
use crate::port::Port;
use crate::protocol::{self, ARTIFACTS_FOLDER, FilePart, Reply};

#[derive(Default)]
pub struct Receiver {
    pub owner: u32,
    /// Only in a pool.
    pub ledger: Option<Ledger>,
    open: Option<File>,
    failure: Option<io::Error>,
}

impl Receiver {
    pub fn take(&mut self, part: &FilePart) {
        if self.failure.is_none() {
            self.failure = self.write(part).err();
        }
    }

    /// Closes the last file, which could not be executed while open for writing.
    pub fn finish(&mut self) -> io::Result<()> {
        self.open = None;
        self.ledger.iter_mut().for_each(Ledger::after_writing);
        self.failure.take().map_or(Ok(()), Err)
    }

    fn write(&mut self, part: &FilePart) -> io::Result<()> {
        if let (Some(ledger), FilePart::Start { path, .. } | FilePart::Symlink { path, .. }) =
            (&mut self.ledger, part)
        {
            ledger.before_writing(as_path(path));
        }
        match part {
            FilePart::Folder { path, mode } => {
                let path = as_path(path);
                if !path.is_dir() {
                    make_folder(path, self.owner)?;
                    fs::set_permissions(path, Permissions::from_mode(*mode))?;
                }
            }
            FilePart::Symlink { path, target } => {
                let path = as_path(path);
                // Packages ship links such as /lib64, which the guest has already.
                if !path.is_dir() {
                    make_room(path, self.owner)?;
                    symlink(as_path(target), path).context(path.display())?;
                }
            }
            FilePart::Start { path, mode } => {
                self.open = Some(create(as_path(path), *mode, self.owner)?);
            }
            FilePart::Data(data) => {
                if let Some(file) = &mut self.open {
                    file.write_all(data)
                        .context("storing files (give the guest more memory)")?;
                }
            }
        }
        Ok(())
    }
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn create(path: &Path, mode: u32, owner: u32) -> io::Result<File> {
    make_room(path, owner)?;
    let file = File::create(path).context(path.display())?;
    give(path, owner)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    Ok(file)
}

/// Unlinks first: writing through one of busybox's links would replace busybox.
pub fn make_room(path: &Path, owner: u32) -> io::Result<()> {
    const FUSE_SUPER_MAGIC: rustix::fs::FsWord = 0x6573_5546;
    let nearest = path
        .ancestors()
        .skip(1)
        .find_map(|folder| rustix::fs::statfs(folder).ok());
    if nearest.is_some_and(|mount| mount.f_type == FUSE_SUPER_MAGIC) {
        return Err(io::Error::other(
            "it would replace a file of the host's, in a share",
        ))
        .context(path.display());
    }
    let _ = fs::remove_file(path);
    make_folder(path.parent().unwrap_or(path), owner)
}

/// The folders that are made on the way belong to `owner` too.
pub fn make_folder(path: &Path, owner: u32) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|folder| !folder.is_dir())
        .collect();
    missing.into_iter().rev().try_for_each(|folder| {
        fs::create_dir(folder).context(folder.display())?;
        give(folder, owner)
    })
}

fn give(path: &Path, owner: u32) -> io::Result<()> {
    if owner == 0 {
        Ok(())
    } else {
        lchown(path, Some(owner), Some(owner))
    }
}

/// Sends and removes the regular files under the artifacts folder.
pub fn send_artifacts(port: &mut Port) -> io::Result<()> {
    let mut folders = vec![Path::new(ARTIFACTS_FOLDER).to_owned()];
    while let Some(folder) = folders.pop() {
        // The test may have removed the folder, or made one too deep to open.
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let (path, kind) = (entry.path(), entry.file_type()?);
            if kind.is_dir() {
                folders.push(path);
            } else if kind.is_file()
                && let Ok(file) = File::open(&path)
            {
                let relative = path.strip_prefix(ARTIFACTS_FOLDER).unwrap_or(&path);
                port.send(&Reply::Artifact(FilePart::Start {
                    path: relative.as_os_str().as_bytes().to_vec().into(),
                    mode: file.metadata()?.permissions().mode(),
                }))?;
                protocol::send_content(file, |part| port.send(&Reply::Artifact(part)))?;
                let _ = fs::remove_file(path);
            }
        }
    }
    Ok(())
}
