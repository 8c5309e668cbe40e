//! Runs one probe: the command as `run` does, or suites as `matrix` does.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kmatrix_model::capture::Capture;
use kmatrix_model::config::{KernelSource, Suite};
use kmatrix_model::error::is_usage;
use kmatrix_model::lock::PackageRequest;
use kmatrix_model::protocol::Status;
use kmatrix_model::results::{Subject, TestResult};
use kmatrix_model::search::hunt::{Failure, Probe, TestId, Trial};
use kmatrix_model::search::{Judge, Reading};
use kmatrix_model::spec::{Rerun, RunSpec};
use kmatrix_model::text::{digest, one_line};
use kmatrix_model::verdict::{Cause, Execution, Outcome, Scan};
use sha2::{Digest, Sha256};

use super::Evidence;
use super::setup::Ground;
use crate::debian::Archive;
use crate::event::{Cancel, Error, Event};
use crate::host::Host;
use crate::run::command::{self, Command};
use crate::run::{self, packages};
use crate::store::files::sha256_of;
use crate::store::output::remove;
use crate::vm::{BootFailure, Crash};

/// In a trial's folder: the output of the command, or of the test that the trial is about.
const OUTPUT: &str = "output.log";
const SHOWN_BYTES: usize = 4 << 10;

fn skipped(reason: &str) -> Trial {
    let reason = one_line(reason.lines().next().unwrap_or_default());
    Trial {
        skipped: Some(reason),
        ..Trial::default()
    }
}

/// Judges as a bisection does, and keeps each failure.
fn read(tests: &[TestResult], judge: &Judge, id: impl Fn(&TestResult) -> TestId) -> Result<Trial> {
    Ok(match Reading::of(tests, judge)? {
        Reading::Skip { reason } => skipped(&reason),
        _ => Trial {
            failures: (judge.failures(tests).into_iter())
                .map(|test| Failure {
                    test: id(test),
                    outcome: test.outcome,
                    reason: test.summary().into(),
                })
                .collect(),
            has_pass: (tests.iter())
                .any(|own| own.subject == Subject::Test && own.outcome == Outcome::Pass),
            ..Trial::default()
        },
    })
}

impl Ground<'_> {
    /// Only the first trial on an architecture shows its build, since the others find it done.
    pub fn try_on(
        &self,
        probe: &Probe,
        logs: &Path,
        stop: &Cancel,
        is_first: bool,
    ) -> Result<Trial> {
        let subscriber = &|event: Event| match event {
            Event::Remark { .. } | Event::Downloading { .. } => self.host.emit(event),
            Event::BuildOutput { .. } | Event::KvmUnusable { .. } if is_first => {
                self.host.emit(event);
            }
            _ => {}
        };
        let host = Host {
            cancel: stop,
            subscriber,
            ..self.host
        };
        let (mut cell, config) = self.cell(&probe.machine).map_err(anyhow::Error::msg)?;
        if !probe.tests.is_empty() {
            cell.suites
                .retain(|name| probe.tests.iter().any(|(suite, _)| suite == name));
            cell.failed.clone_from(&probe.tests);
        }
        let mut spec = RunSpec {
            cells: vec![cell],
            jobs: 1,
            out: logs.into(),
            rerun: Rerun::Fixed(String::new()),
            ..self.spec.clone()
        };
        (spec.project.config, spec.tests.sample) = (config, probe.sample);
        remove(logs).and_then(|()| fs::create_dir_all(logs))?;
        let tried = match &self.chase.command {
            Some(command) => self.try_command(host, &spec, command),
            None => self.try_suites(host, &spec),
        };
        // Such a machine lacks a package, say, or does not boot. That says nothing about the test.
        tried.or_else(|error| {
            let is_unfit = is_usage(&error)
                || error.is::<BootFailure>()
                || error.is::<Crash>()
                || matches!(
                    error.downcast_ref(),
                    Some(Error::Untestable(_) | Error::Usage(_))
                );
            is_unfit
                .then(|| skipped(&format!("{error:#}")))
                .ok_or(error)
        })
    }

    fn try_suites(&self, host: Host, spec: &RunSpec) -> Result<Trial> {
        let mut tests = run::run(host, spec)?.cells.remove(0).tests;
        host.cancel.check()?;
        // No `expect` entry can foresee which tests a made-up machine has to skip.
        tests.retain(|test| {
            test.cause != Some(Cause::Skipped) && test.cause != Some(Cause::Missing)
        });
        let id = |test: &TestResult| match test.subject {
            Subject::Test => (test.suite.clone(), Some(test.name.clone())),
            // A cell's own results are of the suite that its guest was for.
            Subject::Cell => {
                let mut suites = spec.cells[0].suites.iter();
                let own = suites.find(|own| test.name.ends_with(&format!(" {own}")));
                (own.unwrap_or(&spec.cells[0].suites[0]).clone(), None)
            }
            _ => (test.suite.clone(), None),
        };
        let mut trial = read(&tests, &Judge::default(), id)?;
        let log = |test: &TestResult| test.log.as_ref().map(|log| spec.out.join(log));
        for test in tests
            .iter()
            .filter(|own| self.chase.same_output && own.outcome == Outcome::Pass)
        {
            let digest = log(test).map(|log| sha256_of(&log)).transpose()?;
            trial.outputs.push((id(test), digest.unwrap_or_default()));
        }
        let failed = tests.iter().find(|own| !own.outcome.is_as_expected());
        let output = failed
            .or(tests.first())
            .and_then(log)
            .map(fs::read)
            .transpose()?;
        let message = failed.map_or("", |own| &own.message);
        fs::write(spec.out.join(OUTPUT), output.unwrap_or(message.into()))?;
        Ok(trial)
    }

    fn try_command(&self, host: Host, spec: &RunSpec, command: &Command) -> Result<Trial> {
        let rules = Suite {
            require: self.chase.require.clone(),
            forbid: self.chase.forbid.clone(),
            ..Suite::default()
        };
        let (mask, mut outputs, mut last) = (spec.mask()?, BTreeSet::new(), None);
        let fresh = || {
            (
                Scan::new(&rules, &mask, None),
                [Sha256::new(), Sha256::new()],
            )
        };
        let (seen, mut log) = (RefCell::new(fresh()), Capture::default());
        let output = &mut |stream, data: &[u8]| {
            let (scan, hashes) = &mut *seen.borrow_mut();
            scan.push(stream, data);
            hashes[stream as usize].update(data);
            Ok(())
        };
        let goes_on = &mut |execution: &Execution| {
            let (scan, hashes) = seen.replace(fresh());
            let judgement = scan.judge(execution);
            if outputs.insert(hashes.map(|hash| hex::encode(hash.finalize()))) {
                log.push(&judgement.output.bytes());
            }
            last.insert(judgement.process).outcome == Outcome::Pass
        };
        let command = Command {
            artifacts: spec.out.join("artifacts"),
            ..command.clone()
        };
        let ending = command::execute_one(host, spec, &command, output, goes_on)?;
        let Some(mut verdict) = last else {
            return Ok(skipped(match &ending.status {
                Some(Status::CannotExecute(reason)) => reason,
                _ => "the command did not start",
            }));
        };
        verdict.message = mask.text(&verdict.message);
        if let Some(fault) = ending.fault {
            log.push_line(&fault.message);
        }
        fs::write(spec.out.join(OUTPUT), log.bytes())?;
        let judge = Judge {
            may_be_inconclusive: true,
            ..Judge::default()
        };
        let result = TestResult::new("", "the command", verdict).about(Subject::Process);
        let mut trial = read(&[result], &judge, |_| TestId::default())?;
        if self.chase.same_output && trial.skipped.is_none() {
            trial.outputs.push((TestId::default(), digest(&outputs)));
        }
        Ok(trial)
    }

    pub fn evidence(&self, Probe { machine, .. }: &Probe, logs: PathBuf) -> Evidence {
        let (selection, arch) = (&self.selection, machine.arch);
        let kernel = self
            .kernel_flags
            .get(&machine.kernel)
            .unwrap_or(&machine.kernel);
        let mut flags = Vec::from(["--kernel", kernel, "--arch", arch.name].map(String::from));
        flags.extend(machine.cpus.words());
        flags.extend(
            selection
                .launchers
                .iter()
                .flat_map(|own| ["--launcher".into(), own.to_string()]),
        );
        flags.extend(selection.icount.then(|| "--icount".into()));
        flags.extend(selection.parallel.then(|| "--parallel".into()));
        flags.extend(self.spec.guests.words());

        let mut requests = Vec::new();
        if let Ok((cell, _)) = self.cell(machine) {
            let suites = self.spec.suites(&cell);
            requests.extend(suites.filter_map(|(_, own)| packages::for_guest(own, arch).ok()?));
            if let KernelSource::Debian(kernel) = cell.source {
                requests.push(kernel);
            }
        }
        let of_command = |own: &Command| {
            PackageRequest::with_dependencies(&own.packages, own.release.as_deref(), arch).ok()?
        };
        requests.extend(self.chase.command.as_ref().and_then(of_command));
        let (archive, mut packages) = (Archive::new(self.host, &self.spec), Vec::new());
        for pin in requests
            .iter()
            .filter_map(|request| archive.pin(request).ok())
        {
            let files = pin
                .files
                .iter()
                .filter_map(|file| file.path.rsplit('/').next());
            let is_named = |file: &&str| {
                file.split_once('_')
                    .is_some_and(|own| pin.packages.contains(own.0))
            };
            packages.extend(files.filter(is_named).map(String::from));
        }
        let mut output = Capture::new(SHOWN_BYTES);
        output.push(&fs::read(logs.join(OUTPUT)).unwrap_or_default());
        Evidence {
            flags,
            packages,
            output: output.text(),
            logs,
        }
    }
}
