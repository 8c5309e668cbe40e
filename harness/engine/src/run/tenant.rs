//! A guest that serves a suite, and its end: the late reports and the logs.

use kmatrix_model::config::GuestSettings;
use kmatrix_model::results::{Stage, Subject, TestResult, WHOLE_CELL};
use kmatrix_model::verdict::{self, Outcome, Splat, Verdict};

use super::cell::CellRun;
use crate::framework::Failure;
use crate::vm::{Crash, Guest};

pub struct Tenant<'a> {
    pub run: &'a CellRun<'a>,
    pub guest: Box<dyn Guest + 'a>,
    pub suite: String,
    pub settings: GuestSettings,
}

impl Tenant<'_> {
    pub fn report(&self, when: &str, verdict: Verdict) {
        let name = format!("{when} {}", self.suite);
        self.add(TestResult::new(WHOLE_CELL, &name, verdict));
    }

    fn add(&self, result: TestResult) {
        self.run.report(result, &self.suite);
    }

    /// The reports in the guest's log that matrix.yaml does not allow.
    pub fn take_splats(&mut self) -> Vec<Splat> {
        let mut splats = self.guest.log().take_splats();
        let config = &self.run.runner.spec.project.config;
        verdict::retain_unknown(&mut splats, config, &self.run.cell.id, Some(&self.suite));
        splats
    }

    /// Reads the log after the last test, and returns whether the guest is still clean.
    pub fn check_late(&mut self) -> bool {
        let (settled, is_spent) = (self.guest.settle(), self.guest.log().is_spent());
        let late = match settled {
            Ok(()) => verdict::of_splats(&self.take_splats()),
            Err(error) if error.is::<Crash>() => {
                Some(Verdict::new(Outcome::Crash, error.to_string()))
            }
            Err(error) => {
                let name = format!("after {}", self.suite);
                self.add(Failure::from(error).result(WHOLE_CELL, &name, Subject::Cell));
                return false;
            }
        };
        late.map(|verdict| self.report("after", verdict)).is_none() && !is_spent
    }

    pub fn stop(mut self) {
        let (console, log) = (self.guest.stop(), self.guest.log().text.bytes());
        let keep = |name, content: &[u8]| self.run.append_log(name, &self.suite, content);
        let kept = keep("console.log", console.as_bytes()).and_then(|()| keep("kernel.log", &log));
        if let Err(error) = kept {
            let result = TestResult::error(WHOLE_CELL, "logs", Stage::Host, format!("{error:#}"));
            self.add(result);
        }
    }
}
