//! `kmatrix hunt`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use kmatrix_engine::{Catch, Chase, Command, Event, Evidence, Request};
use kmatrix_model::results::status;
use kmatrix_model::search::hunt::{Finding, Phase};
use kmatrix_model::secret::without_credentials;
use kmatrix_model::spec::TestOptions;
use kmatrix_model::text::{Pattern, TimeSpan, printable, shell_line};

use super::flags::{CellFlags, FilterFlags, GuestFlags, MessageFlags, ProjectFlags};
use super::run::Luggage;
use super::signals;
use crate::progress::Progress;
use crate::report::hunt::{self, Call};
use crate::ui;

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(2);
const EXAMPLES: &str = "Examples:
  kmatrix hunt -- ./my-program
  kmatrix hunt --suite counting --budget 30m
  kmatrix hunt --arch x86_64 --package bpftrace --copy check.sh -- sh check.sh";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct HuntArgs {
    /// Search no further machine after this long; a failure is still shrunk
    #[arg(long, value_name = "TIME", default_value = "10m")]
    budget: TimeSpan,
    /// Stop at the first fault, once it is shrunk
    #[arg(long)]
    first: bool,
    /// Chooses the machines that follow the known ones
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Guests at a time [default: from the cores and free memory]
    #[arg(long, short, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    jobs: Option<usize>,
    /// Drop an unfinished hunt, instead of resuming it
    #[arg(long)]
    restart: bool,
    /// The folder for the report and the logs [default: kmatrix-hunt, beside matrix.yaml]
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    messages: MessageFlags,
    #[command(flatten)]
    judge: Box<JudgeArgs>,
    #[command(flatten)]
    cells: Box<CellFlags>,
    #[command(flatten)]
    guests: GuestFlags,
    #[command(flatten)]
    files: ProjectFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Judge")]
struct JudgeArgs {
    #[command(flatten)]
    filter: FilterFlags,
    /// The suite in matrix.yaml
    #[arg(long, short, value_delimiter = ',', conflicts_with_all = ["command", "copy", "package", "release", "require", "forbid"])]
    suite: Vec<String>,
    /// Run the test pinned to each online CPU in turn
    #[arg(long)]
    each_cpu: bool,
    /// Take any output that differs from the control's as a failure
    #[arg(long)]
    same_output: bool,
    /// A regular expression that some line of the command's output must match
    #[arg(long, value_name = "REGEX", requires = "command")]
    require: Vec<Pattern>,
    /// One that no line may match
    #[arg(long, value_name = "REGEX", requires = "command")]
    forbid: Vec<Pattern>,
    /// A test that takes longer fails [default: the suite's, or else 2m]
    #[arg(long, value_name = "TIME")]
    timeout: Option<TimeSpan>,
    #[command(flatten)]
    luggage: Luggage,
    /// A command to run in the guest instead of a suite: 0 passes, 77 and 125 skip, the rest fails
    #[arg(last = true, conflicts_with = "filter", value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: &HuntArgs) -> Result<u8> {
    let judge = &args.judge;
    let (engine, project) = args
        .files
        .open(judge.command.is_empty() && !judge.suite.is_empty())?;
    let cancel = signals::catch(|| ui::note("stopping; the same command resumes the hunt"))?;
    let (mut progress, started) = (Progress::default(), Instant::now());
    let on_event = |event: Event| {
        let seconds = started.elapsed().as_secs();
        match event {
            // Mostly the suite is too small for a sample. The whole trial tells any other reason.
            Event::Tried {
                is_sample: true,
                skipped: Some(_),
                ..
            } => {}
            Event::Tried {
                phase,
                machine,
                is_sample,
                failures,
                skipped,
            } => {
                let verdict = match (failures, skipped) {
                    ([first, ..], _) => first.describe(),
                    ([], Some(reason)) => format!("skipped: {reason}"),
                    ([], None) => "pass".into(),
                };
                let phase = if phase == Phase::Shrink {
                    "shrinking"
                } else if is_sample {
                    "sampling"
                } else {
                    "searching"
                };
                ui::line(format_args!("[{seconds:4}s {phase}] {machine}: {verdict}"));
            }
            Event::Found { finding } => ui::line(format_args!(
                "[{seconds:4}s] found: {}",
                hunt::headline(finding)
            )),
            other => progress.show(other),
        }
        args.messages.print(&event, String::new);
    };
    let call = |finding: &Finding, evidence: &Evidence| args.call(finding, evidence);
    let report = |catch: &Catch| hunt::markdown(catch, &call);
    let catch = engine.hunt(
        &project,
        &args.request(),
        &args.chase(),
        &report,
        &cancel,
        on_event,
    )?;
    args.messages
        .print(&catch, || printable(&hunt::summary(&catch, &call)));
    Ok(if !catch.findings.found.is_empty() {
        status::TEST_FAILED
    } else if catch.findings.set_aside.is_empty() {
        status::AS_EXPECTED
    } else {
        status::USAGE
    })
}

impl HuntArgs {
    fn request(&self) -> Request {
        let mut request = Request {
            guests: self.guests.options(),
            tests: TestOptions {
                filter: self.judge.filter.filter(),
                timeout: self.judge.timeout,
                each_cpu: self.judge.each_cpu,
                ..TestOptions::default()
            },
            out: self.out.clone(),
            jobs: self.jobs,
            ..self.cells.request(&self.files)
        };
        request.selection.suites.clone_from(&self.judge.suite);
        request
    }

    fn chase(&self) -> Chase {
        let judge = &self.judge;
        let command = || Command {
            timeout: Some(judge.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0)),
            ..judge.luggage.command(&judge.command)
        };
        Chase {
            command: (!judge.command.is_empty()).then(command),
            require: judge.require.clone(),
            forbid: judge.forbid.clone(),
            budget: self.budget.0,
            first: self.first,
            seed: self.seed,
            same_output: judge.same_output,
            restart: self.restart,
        }
    }

    /// How to run a finding's test on the machine of `evidence`.
    fn call(&self, finding: &Finding, evidence: &Evidence) -> Call {
        let (judge, mut words) = (&self.judge, evidence.flags.clone());
        words.extend(self.files.words());
        words.extend(judge.each_cpu.then(|| "--each-cpu".into()));
        let command: Vec<String> = (judge.command.iter())
            .map(|word| without_credentials(&word.to_string_lossy()).into())
            .collect();
        if command.is_empty() {
            let (suite, test) = &finding.failure.test;
            words.extend(["--suite".into(), suite.clone()]);
            let test = test.iter().filter(|_| !finding.smallest.tests.is_empty());
            words.extend(test.flat_map(|test| ["--exact".into(), format!("{suite}::{test}")]));
        } else {
            words.extend(judge.luggage.words());
            let is_slow = finding.failure.outcome == kmatrix_model::verdict::Outcome::Timeout;
            let timeout = judge
                .timeout
                .or(is_slow.then_some(TimeSpan(DEFAULT_TIMEOUT)));
            words.extend(
                timeout
                    .iter()
                    .flat_map(|span| ["--timeout".into(), span.to_string()]),
            );
            words.extend(["--".into()].into_iter().chain(command.clone()));
        }
        let verb = if command.is_empty() { "matrix" } else { "run" };
        Call {
            with_kmatrix: format!("{} {verb} {}", super::program(), shell_line(words)),
            alone: (!command.is_empty()).then(|| shell_line(&command)),
            each_cpu: judge.each_cpu,
        }
    }
}
