//! The succession of guests in one part of a cell: starts them on demand, and retires them.

use std::sync::{Mutex, OnceLock};

use anyhow::Result;
use kmatrix_model::config::GuestSettings;
use kmatrix_model::results::{Observed, Provenance, Stage};
use kmatrix_model::verdict::{self, Splat};

use super::cell::CellRun;
use super::tenant::Tenant;
use super::workers::Background;
use super::{Runner, packages};
use crate::event::Event;
use crate::framework::Failure;
use crate::image::Files;
use crate::store::files::lock;
use crate::vm::{BootFailure, Crash, Guest, launcher};

pub struct Session<'a> {
    run: &'a CellRun<'a>,
    background: Background<'a>,
    tenant: Option<Tenant<'a>>,
    /// Whether another suite may have the guest too.
    is_shared: bool,
}

/// What the sessions of one cell know of each other's starts.
#[derive(Default)]
pub struct Starts {
    first: OnceLock<()>,
    described: OnceLock<()>,
    /// A machine that failed to start is not tried again for each test.
    failed: Mutex<Vec<(GuestSettings, Failure)>>,
    boot_splats: Mutex<Vec<Splat>>,
}

impl Starts {
    /// So the same guest describes the cell in every run, and a boot that hangs is waited for once.
    pub fn await_first(&self) {
        self.first.wait();
    }
}

impl Drop for Session<'_> {
    /// It may have needed no guest.
    fn drop(&mut self) {
        let _ = self.run.starts.first.set(());
    }
}

impl<'a> Session<'a> {
    pub fn new(run: &'a CellRun<'a>, background: Background<'a>) -> Self {
        Self {
            run,
            background,
            tenant: None,
            is_shared: false,
        }
    }

    /// A clean guest that has the suite's files.
    pub fn guest(
        &mut self,
        suite: &str,
        settings: &GuestSettings,
        files: &Files,
    ) -> Result<&mut (dyn Guest + 'a), Failure> {
        self.run.runner.host.cancel.check()?;
        if self.tenant.as_ref().is_none_or(|own| own.suite != suite) {
            let starts = &self.run.starts;
            if let Some((_, failure)) = lock(&starts.failed).iter().find(|own| own.0 == *settings) {
                return Err(failure.clone());
            }
            let provided = self.provide(suite, settings, files);
            let provided = provided.map_err(|error| self.give_up(settings, &error));
            let _ = starts.first.set(());
            provided?;
        }
        Ok(&mut *self.tenant.as_mut().expect("just provided").guest)
    }

    fn give_up(&mut self, settings: &GuestSettings, error: &anyhow::Error) -> Failure {
        self.abandon();
        let mut failure = Failure {
            stage: Some(Stage::Host),
            message: format!("{error:#}"),
        };
        if error.is::<BootFailure>() || error.is::<Crash>() {
            failure.stage = Some(Stage::Boot);
            lock(&self.run.starts.failed).push((settings.clone(), failure.clone()));
        }
        failure
    }

    fn provide(&mut self, suite: &str, settings: &GuestSettings, files: &Files) -> Result<()> {
        let CellRun { runner, cell, .. } = *self.run;
        let fits = |own: &Tenant| own.settings == *settings && files.own.bytes() < 128 << 20;
        if !(self.is_shared && self.tenant.as_ref().is_some_and(fits)) {
            self.retire();
        } else if !self.tenant.as_mut().is_some_and(Tenant::check_late) {
            self.abandon();
        }
        self.is_shared = launcher::of(cell.id.launcher).is_slow()
            && !files.has_packages()
            && settings.shares.is_empty();
        if let Some(tenant) = &mut self.tenant {
            tenant.suite = suite.into();
            return tenant.guest.put(&files.own);
        }
        let mut guest = None;
        let started = runner.start(cell, settings, files, &mut guest);
        let Some(guest) = guest else {
            if let Some(BootFailure { console, .. }) =
                started.as_ref().err().and_then(anyhow::Error::downcast_ref)
            {
                self.background.wait();
                (self.run).append_log("console.log", suite, console.as_bytes())?;
            }
            return started;
        };
        let tenant = self.tenant.insert(Tenant {
            run: self.run,
            guest,
            suite: suite.into(),
            settings: settings.clone(),
        });
        if self.run.starts.described.set(()).is_ok() {
            describe(self.run, &*tenant.guest)?;
        }
        // Guests from one snapshot all have its boot's reports, which count once.
        let (mut splats, mut known) = (tenant.take_splats(), lock(&self.run.starts.boot_splats));
        splats.retain(|splat| !known.contains(splat));
        if let Some(verdict) = verdict::of_splats(&splats) {
            tenant.report("boot for", verdict);
        }
        known.extend(splats);
        started
    }

    pub fn retire(&mut self) {
        if self.tenant.is_some() {
            self.retire_then(|| ());
        }
    }

    /// `last` follows the end of every guest so far. Both may happen after this has returned.
    pub fn retire_then(&mut self, last: impl FnOnce() + Send + 'a) {
        let tenant = self.tenant.take();
        // The next guest may need the port or the image that this one holds.
        let must_wait = !self.run.runner.spec.may_overlap
            || (tenant.as_ref()).is_some_and(|own| own.settings.uses_host_resources());
        self.background.start(move || {
            if let Some(mut tenant) = tenant {
                tenant.check_late();
                tenant.stop();
            }
            last();
        });
        if must_wait {
            self.background.wait();
        }
    }

    /// For a guest that can no longer answer.
    pub fn abandon(&mut self) {
        if let Some(tenant) = self.tenant.take() {
            // The logs stay in the order of the guests.
            self.background.wait();
            tenant.stop();
        }
    }
}

fn describe(run: &CellRun, guest: &dyn Guest) -> Result<()> {
    let Runner {
        host,
        spec,
        archive,
        mask,
        ..
    } = run.runner;
    let (own, state) = (guest.provenance()?, guest.state().clone());
    let requests = packages::of_cell(*host, spec, run.cell)?;
    let provenance = Provenance {
        // A suite whose packages could not be pinned has reported that itself.
        pins: requests
            .iter()
            .filter_map(|request| archive.known_pin(request))
            .collect(),
        command_line: own
            .command_line
            .iter()
            .map(|word| mask.text(word))
            .collect(),
        git_commit: spec.git_commit.clone(),
        ..own
    };
    run.record.update(|results| {
        let (cell, accelerator) = (&mut results.cells[run.index], provenance.accelerator);
        cell.observed = Some(Observed {
            release: state.release,
            possible: state.possible,
            online: state.online,
        });
        cell.provenance = Some(provenance);
        host.emit(Event::GuestBooted {
            cell: &cell.id,
            arch: cell.arch,
            accelerator,
        });
    });
    Ok(())
}
