//! What a suite or a command brings into its guest: packages, files, and whatever its programs
//! need in order to start.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::debian::Archive;
use crate::host::Host;
use crate::image::libraries::{Libraries, in_usr};
use crate::image::program::{self, Program};
use crate::image::{Payload, root};
use crate::store::cache::Entry;
use crate::store::files::{is_made, normalise};
use kmatrix_model::arch::Arch;
use kmatrix_model::lock::PackageRequest;
use kmatrix_model::protocol::Status;

pub struct Files {
    arch: Arch,
    pub(super) packages: Payload,
    pub(super) tree: Option<Entry>,
    /// These may replace the packages' files.
    pub own: Payload,
    pub libraries: Libraries,
    /// Programs to take from the host if the guest turns out to have none of the name.
    if_missing: Vec<PathBuf>,
}

fn is_path(program: &Path) -> bool {
    program.as_os_str().as_bytes().contains(&b'/')
}

impl Files {
    pub fn new(
        host: Host,
        archive: &Archive,
        arch: Arch,
        packages: Option<&PackageRequest>,
    ) -> Result<Self> {
        let tree = packages
            .map(|wanted| root::packages(host, archive, wanted))
            .transpose()?;
        let packages = tree.as_ref().map(|tree| Payload::of_tree(tree.path()));
        Ok(Self {
            arch,
            packages: packages.transpose()?.unwrap_or_default(),
            tree,
            own: Payload::default(),
            libraries: Libraries::new(host.environment, arch),
            if_missing: Vec::new(),
        })
    }

    pub fn has_packages(&self) -> bool {
        !self.packages.is_empty()
    }

    /// Copies a file or folder, with the libraries of the programs in it.
    pub fn copy(&mut self, host: &Path, guest: &Path) -> Result<()> {
        self.copy_where(host, guest, |_| true)
    }

    /// Copies a project's folder, without what tools have made in it and without `others`.
    pub fn copy_sources(&mut self, folder: &Path, others: &[PathBuf]) -> Result<()> {
        self.copy_where(folder, folder, |path| {
            !is_made(path) && !others.iter().any(|other| other == path)
        })
    }

    fn copy_where(
        &mut self,
        host: &Path,
        guest: &Path,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let mut copied = Payload::default();
        copied.add_where(host, guest, is_wanted)?;
        self.own.extend(copied.clone());
        for program in copied.executables() {
            // It may never be run. If it is, `command` or the guest's loader names what it lacks.
            let _ = self.libraries.add(program, &self.packages, &mut self.own);
        }
        self.own.check_limit(self.packages.bytes(), host)
    }

    /// Provides for running `program` from `folder`, which is at the same path on both sides.
    /// Returns the status that the command would end with, if it plainly cannot start.
    pub fn command(&mut self, program: &Path, folder: &Path) -> Result<Option<Status>> {
        if !is_path(program) {
            return Ok(None);
        }
        let path = normalise(&folder.join(program));
        let in_usr = in_usr(&path);
        let host = match self.own.source_of(&path) {
            Some(copied) => copied.to_owned(),
            None if self.packages.has(&path) || self.packages.has(&in_usr) => return Ok(None),
            None => folder.join(program),
        };
        if !host.is_file() {
            return Ok(None);
        }
        let refuse = |reason: String| {
            Ok(Some(Status::CannotExecute(format!(
                "{}: {reason}",
                program.display()
            ))))
        };
        match Program::inspect(&host)? {
            // Such as /bin/sh, of which a foreign guest has its own.
            Program::Elf(_) if !self.arch.is_host() && in_usr.starts_with("/usr/bin") => {
                return Ok(None);
            }
            Program::Elf(architecture) if Arch::of_elf(architecture) != Some(self.arch) => {
                let own = Arch::of_elf(architecture)
                    .map_or_else(|| format!("{architecture:?}"), |arch| arch.to_string());
                return refuse(format!(
                    "it is built for {own}, and the guest is {}",
                    self.arch
                ));
            }
            Program::Script { has_crlf: true, .. } => {
                return refuse("its #! line ends in CRLF; save it with Unix line endings".into());
            }
            Program::Script { interpreters, .. } => self
                .if_missing
                .extend(interpreters.into_iter().map(PathBuf::from)),
            Program::Elf(_) | Program::Other => {}
        }
        if let Err(error) = (self.libraries).add((&host, &path), &self.packages, &mut self.own) {
            return refuse(format!("{error:#}"));
        }
        if !self.own.has(&path) {
            self.own.add(&host, &path)?;
        }
        Ok(None)
    }

    /// Busybox's `env` has no `-S`, so a script that asks for it is started by its words.
    pub fn interpreter(&self, program: &Path, folder: &Path) -> Vec<String> {
        let host = self
            .own
            .source_of(&normalise(&folder.join(program)))
            .filter(|_| is_path(program));
        let words = host.and_then(program::interpreter_line);
        words
            .filter(|words| words[0].ends_with("/env") && words.len() > 1)
            .unwrap_or_default()
    }

    /// The programs that the host could lend for running `program`: itself, or its interpreters.
    pub fn take_programs(&mut self, program: &Path) -> Vec<PathBuf> {
        self.if_missing
            .extend((!is_path(program)).then(|| program.to_owned()));
        let names = std::mem::take(&mut self.if_missing);
        names.into_iter().filter(|_| self.arch.is_host()).collect()
    }

    /// Adds the host's program under `name`, and returns the programs that it needs in turn.
    pub fn borrow(&mut self, host: &Path, name: &Path) -> Result<(Payload, Vec<PathBuf>)> {
        // A bare name has to be found in the guest's PATH.
        let (path, sent) = (
            Path::new("/usr/local/bin").join(name),
            std::mem::take(&mut self.own),
        );
        self.own.add(host, &path)?;
        self.command(&path, Path::new("/"))?;
        Ok((
            std::mem::replace(&mut self.own, sent),
            self.take_programs(&path),
        ))
    }
}
