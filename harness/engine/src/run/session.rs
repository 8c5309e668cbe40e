//! The succession of guests in one cell: starts them on demand, and retires them.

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
use crate::vm::{BootFailure, Crash, Guest, launcher};

pub struct Session<'a> {
    run: &'a CellRun<'a>,
    background: Background<'a>,
    tenant: Option<Tenant<'a>>,
    /// Whether another suite may have the guest too.
    is_shared: bool,
    is_described: bool,
    /// A machine that failed to start is not tried again for each test.
    failed: Option<(GuestSettings, Failure)>,
    boot_splats: Vec<Splat>,
}

impl<'a> Session<'a> {
    pub fn new(run: &'a CellRun<'a>, background: Background<'a>) -> Self {
        Self {
            run,
            background,
            tenant: None,
            is_shared: false,
            is_described: false,
            failed: None,
            boot_splats: Vec::new(),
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
        if let Some((_, failure)) = self.failed.as_ref().filter(|(own, _)| own == settings) {
            return Err(failure.clone());
        }
        if self.tenant.as_ref().is_none_or(|own| own.suite != suite)
            && let Err(error) = self.provide(suite, settings, files)
        {
            self.abandon();
            let mut failure = Failure {
                stage: Some(Stage::Host),
                message: format!("{error:#}"),
            };
            if error.is::<BootFailure>() || error.is::<Crash>() {
                failure.stage = Some(Stage::Boot);
                self.failed = Some((settings.clone(), failure.clone()));
            }
            return Err(failure);
        }
        Ok(&mut *self.tenant.as_mut().expect("just provided").guest)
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
            place: None,
        });
        if !std::mem::replace(&mut self.is_described, true) {
            describe(self.run, &*tenant.guest)?;
        }
        // Guests from one snapshot all have its boot's reports, which count once.
        let mut splats = tenant.take_splats();
        splats.retain(|splat| !self.boot_splats.contains(splat));
        if let Some(verdict) = verdict::of_splats(&splats) {
            tenant.report("boot for", verdict);
        }
        self.boot_splats.extend(splats);
        started
    }

    pub fn retire(&mut self) {
        if self.tenant.is_some() {
            self.retire_then(|| ());
        }
    }

    /// `last` follows the end of every guest so far. Both may happen after this has returned.
    pub fn retire_then(&mut self, last: impl FnOnce() + Send + 'a) {
        let (CellRun { record, index, .. }, tenant) = (self.run, self.tenant.take());
        // The next guest may need the port or the image that this one holds.
        let must_wait = !self.run.runner.spec.may_overlap
            || (tenant.as_ref()).is_some_and(|own| own.settings.uses_host_resources());
        self.background.wait();
        let place = Some(record.result_count(*index));
        self.background.start(move || {
            if let Some(mut tenant) = tenant {
                tenant.place = place;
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
