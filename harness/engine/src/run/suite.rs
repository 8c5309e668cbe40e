//! Runs one suite in one cell: one process for each test, and a fresh guest after any failure.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use kmatrix_model::capture::Capture;
use kmatrix_model::config::{GuestSettings, Map, Suite};
use kmatrix_model::protocol::Status;
use kmatrix_model::results::{self, Stage, Subject, TestResult, WHOLE_SUITE};
use kmatrix_model::spec::SAMPLE_STEP;
use kmatrix_model::verdict::{self, Cause, End, Execution, Outcome, Scan, Stream, Verdict, expect};

use super::Runner;
use super::cell::CellRun;
use super::prepare::PreparedSuite;
use super::profiles::Profiles;
use super::session::Session;
use crate::framework::{Failure, Program, Test, Tests};
use crate::vm::Options;

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(2);
/// Of a failing test's output, this much goes into results.json itself.
const OUTPUT_IN_RESULTS: usize = 16 << 10;
const MAX_LISTING: usize = 32 << 20;

pub struct SuiteRun<'a, 'b> {
    pub run: &'a CellRun<'a>,
    pub session: &'b mut Session<'a>,
    pub name: &'a str,
    pub suite: &'a Suite,
    pub prepared: &'a PreparedSuite,
    pub settings: GuestSettings,
    /// Those of the program that is running.
    pub profiles: Profiles,
}

/// One test's share of one process, and its output.
type Attempt = (TestResult, Capture);

/// The names given so far, and how often each was asked for.
#[derive(Default)]
struct Names(HashMap<String, usize>);

impl Names {
    /// Two results of one name could hide each other.
    fn distinct(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.0.contains_key(&name) {
            let uses = self.0.entry(wanted.into()).or_default();
            *uses += 1;
            name = format!("{wanted} ({uses})");
        }
        self.0.insert(name.clone(), 1);
        name
    }
}

impl SuiteRun<'_, '_> {
    fn is_chosen(&self, test: &str) -> bool {
        self.run.runner.spec.chooses(self.run.cell, self.name, test)
    }

    /// Returns the names of all its tests, if it found them out.
    pub fn all(&mut self) -> Option<Vec<String>> {
        let (mut names, mut is_complete) = (Names::default(), true);
        let (sample, mut chosen) = (self.run.runner.spec.tests.sample, 0);
        let mut has_turn = || {
            chosen += 1;
            sample.is_none_or(|rest| chosen % SAMPLE_STEP == rest)
        };
        for program in &self.prepared.programs {
            let prefix = &program.name_prefix;
            let tests = match program.driver.tests(&program.argv) {
                // One process has all their results, so a sample would save nothing.
                Tests::Itself | Tests::Reported if sample.is_some() => return None,
                Tests::Itself if !self.is_chosen(self.name) => return None,
                Tests::Itself | Tests::Reported => {
                    return self.test(program, self.name, &program.argv);
                }
                Tests::Ignored(name, reason) => {
                    let result = TestResult::new(
                        self.name,
                        &format!("{prefix}{name}"),
                        Verdict::new(Outcome::Ignored, reason),
                    );
                    if self.is_chosen(&result.name) {
                        self.run.report_test(result, self.name, true);
                    }
                    continue;
                }
                Tests::Named(name) => Some(vec![(name, program.argv.clone())]),
                Tests::Listed(argv) => self.list(program, &argv),
            };
            is_complete &= tests.is_some();
            let separator = program.driver.subtest_separator();
            for (test, argv) in tests.into_iter().flatten() {
                let name = names.distinct(&format!("{prefix}{test}"));
                let is_needed = |separator| {
                    self.run
                        .runner
                        .spec
                        .chooses_below(self.run.cell, self.name, &name, separator)
                };
                if (self.is_chosen(&name) || separator.is_some_and(is_needed)) && has_turn() {
                    let ran = self.test(program, &name, &argv);
                    is_complete &= ran.is_some() || separator.is_none();
                    names.0.extend(
                        ran.into_iter()
                            .flatten()
                            .filter(|own| *own != name)
                            .map(|own| (own, 1)),
                    );
                }
            }
            self.record_coverage(program);
        }
        if is_complete && names.0.is_empty() {
            let result = TestResult::error(
                self.name,
                WHOLE_SUITE,
                Stage::Build,
                "the suite has no tests",
            );
            self.run.report(result.about(Subject::Suite), self.name);
        }
        is_complete.then(|| names.0.into_keys().collect())
    }

    /// Reports why, if it cannot.
    fn list(&mut self, program: &Program, argv: &[String]) -> Option<Vec<Test>> {
        let name = format!("{}{WHOLE_SUITE}", program.name_prefix);
        let (mut streams, mut output) = ([Vec::new(), Vec::new()], Capture::new(OUTPUT_IN_RESULTS));
        let execution = self.execute(program, argv, None, None, |stream, data| {
            output.push(data);
            if streams[stream as usize].len() <= MAX_LISTING {
                streams[stream as usize].extend_from_slice(data);
            }
        });
        let is_whole = streams.iter().all(|stream| stream.len() <= MAX_LISTING);
        let [stdout, stderr] = streams
            .each_ref()
            .map(|stream| String::from_utf8_lossy(stream));
        let error = |problem| {
            TestResult::error(
                self.name,
                &name,
                Stage::Build,
                format!("{} {problem}", argv[0]),
            )
        };
        let result = match execution.as_ref().map(|own| (own, verdict::of_kernel(own))) {
            Err(failure) => failure.result(self.name, &name, Subject::Suite),
            Ok((_, Some(verdict))) => TestResult::new(self.name, &name, verdict),
            Ok((own, None)) => match program
                .driver
                .parse_listing(&program.argv, [&stdout, &stderr])
            {
                Ok(tests) if own.end == End::Exited(Status::Code(0)) && is_whole => {
                    return Some(tests);
                }
                listed => error(listed.err().unwrap_or("broke off its list of tests")),
            },
        };
        if let Ok(execution) = &execution {
            self.replace_guest(execution);
        }
        let output = self.run.runner.mask.text(&output.text());
        self.run.report(
            TestResult {
                output,
                ..result.about(Subject::Suite)
            },
            self.name,
        );
        None
    }

    fn execute(
        &mut self,
        program: &Program,
        argv: &[String],
        artifacts: Option<&str>,
        cpu: Option<u32>,
        mut output: impl FnMut(Stream, &[u8]),
    ) -> Result<Execution, Failure> {
        let (CellRun { runner, cell, .. }, files) = (self.run, &self.prepared.files);
        let env = program
            .env
            .iter()
            .chain(&self.settings.env)
            .chain(&self.suite.env);
        let env = env
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        let mut command = runner.command(argv, &env, (files, &self.settings), &program.folder)?;
        command.cpu = cpu;
        let timeout = runner.spec.tests.timeout.or(self.suite.timeout);
        let options = Options {
            timeout: Some(
                timeout
                    .map(|span| span.0)
                    .or(program.timeout)
                    .unwrap_or(DEFAULT_TIMEOUT),
            ),
            artifacts: artifacts.map(|place| (&*runner.spec.out, place.as_ref())),
            ..Options::default()
        };
        let guest = self.session.guest(self.name, &self.settings, files)?;
        let executed = guest.execute(&command, &options, &mut |stream, data| {
            output(stream, data);
            Ok(())
        });
        // The masks after one test are those before the next.
        let has_changed =
            verdict::wrong_machine(&cell.cpus, guest.state()).is_some() || guest.log().is_spent();
        let mut execution = executed.inspect_err(|_| self.session.abandon())?;
        verdict::retain_unknown(
            &mut execution.splats,
            &runner.spec.project.config,
            &cell.id,
            Some(self.name),
        );
        if has_changed {
            self.replace_guest(&execution);
        }
        Ok(execution)
    }

    fn replace_guest(&mut self, after: &Execution) {
        match after.end {
            End::Exited(_) => self.session.retire(),
            End::TimedOut(_) | End::Crashed(_) => self.session.abandon(),
        }
    }

    /// Runs a process as often as `--repeat` and `--retries` say, and reports its results.
    /// Returns their names, if it ran to its end.
    fn test(&mut self, program: &Program, name: &str, argv: &[String]) -> Option<Vec<String>> {
        let spec = self.run.runner.spec;
        let repeat = spec.tests.repeat.map_or(1, u32::from);
        let mut tests = Map::<Vec<Attempt>>::new();
        for round in 1..=repeat.saturating_add(spec.tests.retries) {
            let mut went_well = true;
            for (mut result, output) in self.on_each_cpu(program, name, argv, round) {
                spec.baseline
                    .judge(&spec.project.config, &self.run.cell.id, &mut result);
                went_well &= result.outcome.is_as_expected();
                tests
                    .entry(result.name.clone())
                    .or_default()
                    .push((result, output));
            }
            if (round >= repeat && went_well) || self.run.runner.host.cancel.check().is_err() {
                break;
            }
        }
        let ran_to_end = tests[name]
            .iter()
            .all(|(result, _)| result.outcome.is_as_expected());
        let names = ran_to_end.then(|| tests.keys().cloned().collect());
        // A test that only says that a subtest failed is not the chosen subtest's failure.
        let has_chosen = tests.keys().any(|own| own != name && self.is_chosen(own));
        for (own, attempts) in tests {
            let has_ended = attempts.iter().all(|(result, _)| {
                result.outcome == Outcome::Fail && result.cause != Some(Cause::BrokenOutput)
            });
            self.conclude(attempts, own == name && !(has_chosen && has_ended));
        }
        names
    }

    /// The results on the first CPU where one fails, or else on the last that did not skip. The
    /// process's output is then each that differs.
    fn on_each_cpu(
        &mut self,
        program: &Program,
        name: &str,
        argv: &[String],
        round: u32,
    ) -> Vec<Attempt> {
        let (mut kept, mut outputs) = (Vec::<Attempt>::new(), Vec::new());
        for cpu in self.run.runner.spec.pins(self.run.cell) {
            let mut attempts = self.attempt(program, name, argv, round, cpu);
            let Some(cpu) = cpu else { return attempts };
            let mut has_failed = false;
            for (result, _) in attempts
                .iter_mut()
                .filter(|(own, _)| !own.outcome.is_as_expected())
            {
                (result.message, has_failed) = (format!("on CPU {cpu}: {}", result.message), true);
            }
            if has_failed {
                return attempts;
            }
            let output = attempts.last().map(|(_, output)| output.bytes());
            outputs.extend(output.filter(|own| !outputs.contains(own)));
            if kept.is_empty() || attempts.iter().any(|(own, _)| own.outcome == Outcome::Pass) {
                kept = attempts;
            }
        }
        if let Some((_, output)) = kept.last_mut() {
            *output = Capture::default();
            for own in &outputs {
                output.push(own);
            }
        }
        kept
    }

    /// The results that the process reported, and last the process's own.
    fn attempt(
        &mut self,
        program: &Program,
        name: &str,
        argv: &[String],
        round: u32,
        cpu: Option<u32>,
    ) -> Vec<Attempt> {
        let (Runner { spec, mask, .. }, tests) =
            (self.run.runner, program.driver.tests(&program.argv));
        let subject = if matches!(tests, Tests::Listed(_) | Tests::Named(_)) {
            Subject::Test
        } else {
            Subject::Process
        };
        let suffix = if round > 1 {
            format!(".{round}")
        } else {
            String::new()
        };
        let artifacts = format!("{}.artifacts{suffix}", self.path_of(name));
        let mut scan = Scan::new(self.suite, mask, program.driver.parser());
        let execution = match self.execute(program, argv, Some(&artifacts), cpu, |stream, data| {
            scan.push(stream, data);
        }) {
            Ok(execution) => execution,
            Err(failure) => return vec![(failure.result(self.name, name, subject), scan.output())],
        };
        if spec.tests.coverage
            && let Err(error) = self
                .profiles
                .take_from(&spec.out, &spec.out.join(&artifacts))
        {
            return vec![(
                Failure::from(error).result(self.name, name, subject),
                scan.output(),
            )];
        }
        let mut judgement = scan.judge(&execution);
        let verdicts = judgement.reported.iter().map(|result| &result.verdict);
        if (verdicts.chain([&judgement.process])).any(|verdict| !verdict.outcome.is_as_expected()) {
            self.replace_guest(&execution);
        }
        let result = |test: &str, verdict, may_expect: bool| {
            let entry = expect::entry_for(&spec.project.config, &self.run.cell.id, self.name, test);
            TestResult::new(
                self.name,
                test,
                expect::apply(verdict, entry.filter(|_| may_expect), self.suite.skips),
            )
        };
        let mut names = Names::default();
        names.distinct(name);
        let separator = program.driver.subtest_separator();
        let prefix = separator.map_or(String::new(), |separator| format!("{name}{separator}"));
        let reported = judgement.reported.into_iter().map(|own| {
            let test = names.distinct(&format!("{prefix}{}", own.name));
            (test.clone(), (result(&test, own.verdict, true), own.output))
        });
        let mut reported: Map<Attempt> = reported.collect();
        // A metric named `TEST.NAME` belongs to the reported result of that name.
        judgement.metrics.retain(|metric, value| {
            let owner = metric.rsplit_once('.').and_then(|(test, name)| {
                Some((reported.get_mut(&format!("{prefix}{test}"))?, name))
            });
            owner
                .map(|((owner, _), name)| owner.metrics.insert(name.into(), *value))
                .is_none()
        });
        // An entry is about a producer's results, and never excuses the producer's own failure.
        let may_expect =
            !matches!(tests, Tests::Reported) || judgement.process.outcome == Outcome::Skip;
        let own = TestResult {
            seconds: results::seconds(execution.duration),
            metrics: judgement.metrics,
            artifacts: spec.out.join(&artifacts).exists().then_some(artifacts),
            ..result(name, judgement.process, may_expect).about(subject)
        };
        reported
            .into_values()
            .chain([(own, judgement.output)])
            .collect()
    }

    /// With `may_hide_others` its failure counts even if it was not chosen: it may have had the chosen tests.
    fn conclude(&self, mut attempts: Vec<Attempt>, may_hide_others: bool) {
        let options = &self.run.runner.spec.tests;
        let counts =
            |(result, _): &Attempt| !(options.may_be_inconclusive && result.is_inconclusive());
        if attempts.iter().any(counts) {
            attempts.retain(counts);
        }
        let verdicts: Vec<_> = attempts
            .iter()
            .map(|(result, _)| result.verdict())
            .collect();
        let (verdict, shown) = verdict::of_attempts(&verdicts);
        let (mut result, output) = attempts.swap_remove(shown);
        (result.outcome, result.message) = (verdict.outcome, verdict.message);
        let has_failed = !result.outcome.is_as_expected();
        if has_failed {
            result.output = output.within(OUTPUT_IN_RESULTS).text();
        } else if !self.is_chosen(&result.name) {
            return;
        }
        match self.write_log(&result.name, &output) {
            Ok(log) => result.log = log,
            Err(error) if !has_failed => {
                result = Failure::from(error).result(self.name, &result.name, result.subject);
            }
            Err(_) => {}
        }
        let counts = may_hide_others
            || result.subject == Subject::Process
            || options.filter.matches(self.name, &result.name);
        self.run.report_test(result, self.name, counts);
    }
}
