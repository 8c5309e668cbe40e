//! What a run asks of a guest, whether it is real or a test's fake.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kmatrix_model::config::GuestSettings;
use kmatrix_model::plan::Cell;
use kmatrix_model::protocol::{Command, State, WindowSize};
use kmatrix_model::results::Provenance;
use kmatrix_model::verdict::{Execution, KernelLog, Stream};

use super::Input;
use crate::image::{Files, Payload};

pub type Output<'a> = &'a mut dyn FnMut(Stream, &[u8]) -> io::Result<()>;

pub trait Hypervisor: Sync {
    /// A guest with its CPUs online, its clock set, its settings applied, and its files.
    fn start(
        &self,
        cell: &Cell,
        settings: &GuestSettings,
        files: &Files,
    ) -> Result<Box<dyn Guest + '_>>;

    /// Fetches ahead of time what a start would.
    fn prepare(&self, _: &Cell) -> Result<()> {
        Ok(())
    }

    /// Equal for guests that start alike, apart from `files.own`. `None` if that cannot be known.
    fn identity(&self, _: &Cell, _: &GuestSettings, _: &Files) -> Result<Option<String>> {
        Ok(None)
    }
}

pub trait Guest: Send {
    /// As last reported.
    fn state(&self) -> &State;
    fn log(&mut self) -> &mut KernelLog;
    /// What its hypervisor knows of it. The pins and the commit are left empty.
    fn provenance(&self) -> Result<Provenance>;
    fn put(&mut self, payload: &Payload) -> Result<()>;
    fn has_program(&mut self, name: &Path) -> Result<bool>;
    /// An error is the harness's or `output`'s. A crash or a timeout is an end like any other.
    fn execute(
        &mut self,
        command: &Command,
        options: &Options,
        output: Output,
    ) -> Result<Execution>;
    /// Lets deferred kernel work finish, and reads the rest of the log.
    fn settle(&mut self) -> Result<()>;
    /// Ends it, and returns all of its console.
    fn stop(&mut self) -> String;
}

#[derive(Default)]
pub struct Options<'a> {
    pub timeout: Option<Duration>,
    /// An output folder, and the place for the artifacts in it. With none, they are dropped.
    pub artifacts: Option<(&'a Path, &'a Path)>,
    pub input: Option<Arc<Input>>,
    /// Gives the size that the command's terminal is to have.
    pub window: Option<fn() -> WindowSize>,
    /// A debugger may stop the guest for any time.
    pub may_be_silent: bool,
}

/// The guest's kernel panicked, reset or hung.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Crash(pub String);

/// The guest never became the planned machine.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct BootFailure {
    pub message: String,
    pub console: String,
}
