//! Whole runs against guests that only pretend, and so take milliseconds.

use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use kmatrix_model::config::GuestSettings;
use kmatrix_model::plan::{Accelerator, Cell};
use kmatrix_model::protocol::{Command, KernelMessage, State, Status};
use kmatrix_model::results::{Provenance, Results, Stage};
use kmatrix_model::secret::Url;
use kmatrix_model::spec::{Filter, RunSpec};
use kmatrix_model::verdict::{End, Execution, KernelLog, Stream};
use rstest::rstest;

use super::Runner;
use crate::debian::Archive;
use crate::image::{Files, Payload};
use crate::store::files::lock;
use crate::vm::{BootFailure, Crash, Guest, Hypervisor, Options};
use crate::{Cancel, Engine, Environment, Error, Event, Request, read_results};

/// Each word of the script says what the next process does, or with `no-boot` the next guest.
struct Fake {
    script: Mutex<std::iter::Peekable<std::str::Split<'static, char>>>,
    /// `[` for each guest's start, `]` for its end, and `.` for each process.
    trace: Mutex<String>,
    cancel: Cancel,
}

struct FakeGuest<'a> {
    fake: &'a Fake,
    state: State,
    log: KernelLog,
    messages: u64,
    /// What its deferred work will do.
    late: &'static str,
}

impl Hypervisor for Fake {
    fn start(&self, cell: &Cell, _: &GuestSettings, _: &Files) -> Result<Box<dyn Guest + '_>> {
        if lock(&self.script).next_if_eq(&"no-boot").is_some() {
            lock(&self.trace).push('!');
            return Err(BootFailure {
                message: "it did not boot".into(),
                console: String::new(),
            }
            .into());
        }
        lock(&self.trace).push('[');
        let (possible, online) = (cell.cpus.possible.to_string(), cell.cpus.online.to_string());
        let state = State {
            possible,
            online,
            ..State::default()
        };
        Ok(Box::new(FakeGuest {
            fake: self,
            state,
            log: KernelLog::default(),
            messages: 0,
            late: "",
        }))
    }
}

/// Gives up after a while, so that the test fails instead of hanging.
fn wait_until(is_met: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_met() && Instant::now() < deadline {
        std::thread::yield_now();
    }
}

impl FakeGuest<'_> {
    fn warn(&mut self) {
        let text = "WARNING: CPU: 0 PID: 1 at kernel/events/core.c:1 planted+0x1/0x2".into();
        self.log.record(&KernelMessage {
            sequence: self.messages,
            microseconds: 0,
            from_kernel: true,
            text,
        });
        self.messages += 1;
    }
}

impl Guest for FakeGuest<'_> {
    fn state(&self) -> &State {
        &self.state
    }

    fn log(&mut self) -> &mut KernelLog {
        &mut self.log
    }

    fn provenance(&self) -> Result<Provenance> {
        Ok(Provenance {
            kernel_sha256: String::new(),
            initramfs_sha256: String::new(),
            pins: Vec::new(),
            qemu_version: "fake".into(),
            qemu_sha256: String::new(),
            command_line: Vec::new(),
            accelerator: Accelerator::Tcg,
            restored: false,
            git_commit: None,
        })
    }

    fn put(&mut self, _: &Payload) -> Result<()> {
        Ok(())
    }

    fn has_program(&mut self, _: &Path) -> Result<bool> {
        Ok(true)
    }

    fn execute(
        &mut self,
        command: &Command,
        options: &Options,
        output: &mut dyn FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<Execution> {
        if command.argv[0] == b"outlive" {
            wait_until(|| lock(&self.fake.trace).contains(']'));
        }
        lock(&self.fake.trace).push('.');
        let step = lock(&self.fake.script)
            .next()
            .expect("the script has no more steps");
        let mut end = End::Exited(Status::Code(0));
        match step {
            "pass" => {}
            "fail" => end = End::Exited(Status::Code(1)),
            "hang" => end = End::TimedOut(options.timeout.unwrap()),
            "crash" => end = End::Crashed("Kernel panic".into()),
            "warn" => self.warn(),
            "offline" => self.state.online = "0".into(),
            "warn-later" | "crash-later" | "linger" | "warn-last" => self.late = step,
            "disconnect" => return Err(anyhow!("the connection broke")),
            "cancel" => self.fake.cancel.cancel(),
            tap => output(Stream::Out, tap.replace('_', " ").as_bytes())?,
        }
        Ok(Execution {
            end,
            duration: Duration::ZERO,
            metrics: Vec::new(),
            splats: self.log.take_splats(),
        })
    }

    fn settle(&mut self) -> Result<()> {
        match std::mem::take(&mut self.late) {
            "warn-later" => self.warn(),
            "linger" => std::thread::sleep(Duration::from_millis(200)),
            "warn-last" => {
                wait_until(|| lock(&self.fake.script).peek().is_none());
                self.warn();
            }
            "crash-later" => return Err(Crash("Kernel panic".into()).into()),
            _ => {}
        }
        Ok(())
    }

    fn stop(&mut self) -> String {
        lock(&self.fake.trace).push(']');
        String::new()
    }
}

struct Ran {
    ended: Result<Results, Error>,
    /// As results.json has them.
    stored: Results,
    trace: String,
    events: Vec<String>,
}

impl Ran {
    fn outcomes(&self) -> String {
        let tests = self
            .stored
            .tests()
            .map(|(_, test)| format!("{}={}", test.name, test.outcome));
        tests.collect::<Vec<_>>().join(", ")
    }
}

fn run(suites: &str, rounds: (u32, u32), script: &'static str) -> Ran {
    run_so(suites, rounds, script, |_| ())
}

fn run_so(
    suites: &str,
    (repeat, retries): (u32, u32),
    script: &'static str,
    adjust: impl FnOnce(&mut RunSpec),
) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let yaml = format!("format: 1\nsuites: {{ {suites} }}");
    std::fs::write(folder.path().join("matrix.yaml"), yaml).unwrap();
    let variables = [("HOME".into(), folder.path().into())].into();
    let engine = Engine::new(Environment {
        variables,
        folder: folder.path().into(),
        ..Environment::default()
    })
    .unwrap();
    let project = engine
        .project(Some(&folder.path().join("matrix.yaml")))
        .unwrap();
    let mut request = Request {
        out: Some(folder.path().join("out")),
        jobs: Some(1),
        ..Request::default()
    };
    request.selection.cells.push("6.12/x86_64/hole".into());
    (request.tests.repeat, request.tests.retries) = (repeat.try_into().ok(), retries);

    let fake = Fake {
        script: Mutex::new(script.split(' ').peekable()),
        trace: Mutex::default(),
        cancel: Cancel::default(),
    };
    let mut spec = engine
        .resolve(&project, &request, &fake.cancel, |_| ())
        .unwrap();
    adjust(&mut spec);
    let mut events = Vec::new();
    let on_event = |event: Event| {
        events.push(
            serde_json::to_value(event).unwrap()["event"]
                .as_str()
                .unwrap()
                .into(),
        );
    };
    let ended = engine.call(&fake.cancel, on_event, |host| {
        let archive = &Archive::new(host, &spec);
        Runner::run(&Runner {
            host,
            spec: &spec,
            archive,
            hypervisor: &fake,
            mask: spec.mask()?,
        })
    });
    assert_eq!(lock(&fake.script).next(), None, "a step is left over");
    Ran {
        ended,
        stored: read_results(&spec.out).unwrap(),
        trace: fake.trace.into_inner().unwrap(),
        events,
    }
}

const ONE: &str = "a: { command: test, timeout: 7s }";
const TWO: &str = "a: { command: test }, b: { command: test }";

#[rstest]
#[case::a_clean_guest_is_kept("pass pass", "[..]", "a=pass")]
#[case::a_failure("fail pass", "[.][.]", "a=flaky")]
#[case::a_steady_failure("fail fail", "[.][.]", "a=fail")]
#[case::a_timeout("hang hang", "[.][.]", "a=timeout")]
#[case::a_crash("crash crash", "[.][.]", "a=crash")]
#[case::a_splat("warn warn", "[.][.]", "a=splat")]
#[case::a_cpu_left_offline("offline pass", "[.][.]", "a=pass")]
#[case::a_lost_connection("disconnect disconnect", "[.][.]", "a=error")]
#[case::a_failed_boot_is_tried_once("no-boot", "!", "a=error")]
fn trouble_costs_the_guest(
    #[case] script: &'static str,
    #[case] trace: &str,
    #[case] outcomes: &str,
) {
    let ran = run(ONE, (2, 0), script);
    assert_eq!((&*ran.trace, &*ran.outcomes()), (trace, outcomes));
}

#[rstest]
#[case("pass", "a=pass")]
#[case("fail pass", "a=flaky")]
#[case("hang fail pass", "a=flaky")]
#[case("fail fail fail", "a=fail")]
fn retries_end_at_the_first_pass(#[case] script: &'static str, #[case] outcomes: &str) {
    assert_eq!(run(ONE, (1, 2), script).outcomes(), outcomes);
}

#[test]
fn a_test_gets_its_suites_timeout() {
    let ran = run(ONE, (1, 0), "hang");
    let message = &ran.stored.cells[0].tests[0].message;
    assert!(message.contains("7s"), "{message}");
}

#[rstest]
#[case("pass pass", "a=pass, b=pass")]
#[case("crash pass", "a=crash, b=pass")]
#[case("warn-later pass", "a=pass, after a=splat, b=pass")]
#[case("pass crash-later", "a=pass, b=pass, after b=crash")]
fn each_suite_has_its_own_guest_and_answers_for_its_late_reports(
    #[case] script: &'static str,
    #[case] outcomes: &str,
) {
    let ran = run(TWO, (1, 0), script);
    assert_eq!((&*ran.trace, &*ran.outcomes()), ("[.][.]", outcomes));
}

#[test]
fn the_next_suite_runs_while_a_guest_settles_and_the_results_keep_their_order() {
    let suites = "a: { command: test }, b: { list: x, command: [x, '{test}'] }";
    let script = "warn-last t\nu pass crash-later";
    let ran = run_so(suites, (1, 0), script, |spec| spec.may_overlap = true);
    let outcomes = "a=pass, after a=splat, t=pass, u=pass, after b=crash";
    assert_eq!((&*ran.trace, &*ran.outcomes()), ("[.[...]]", outcomes));
    assert_eq!(ran.events[ran.events.len() - 2], "cell-finished");
}

#[test]
fn guests_take_turns_under_a_job_limit_and_if_they_hold_the_hosts_files() {
    assert_eq!(run(TWO, (1, 0), "linger pass").trace, "[.][.]");
    let ran = run_so(TWO, (1, 0), "linger pass", |spec| {
        spec.may_overlap = true;
        spec.guests.settings.qemu_args = vec![Url::new("-hda")];
    });
    assert_eq!(ran.trace, "[.][.]");
}

#[rstest]
#[case("warn-later fail", "[[.].]", "a=fail, b=pass, after b=splat")]
#[case("fail warn-later", "[[.].]", "a=pass, after a=splat, b=fail")]
#[case::a_failed_boot_is_tried_once("no-boot", "!", "a=error, b=error")]
fn an_idle_worker_takes_a_cells_next_suite(
    #[case] script: &'static str,
    #[case] trace: &str,
    #[case] outcomes: &str,
) {
    let suites = "a: { command: outlive }, b: { command: test }";
    let mut ran = run_so(suites, (1, 0), script, |spec| spec.jobs = 2);
    assert_eq!((&*ran.trace, &*ran.outcomes()), (trace, outcomes));
    ran.events
        .retain(|own| !["guest-booted", "test-finished"].contains(&&**own));
    assert_eq!(
        ran.events.join(" "),
        "run-started cell-started cell-finished run-finished"
    );
}

#[rstest]
#[case(|spec: &mut RunSpec| spec.guests.settings.network = Some(true))]
#[case(|spec: &mut RunSpec| spec.guests.settings.qemu_args = vec![Url::new("-hda")])]
#[case(|spec: &mut RunSpec| spec.cells[0].id.parallel = true)]
fn suites_that_could_disturb_each_other_take_turns(#[case] adjust: fn(&mut RunSpec)) {
    let ran = run_so(TWO, (1, 0), "linger pass", |spec| {
        spec.jobs = 2;
        adjust(spec);
    });
    assert_eq!(ran.trace, "[.][.]");
}

#[test]
fn a_producers_results_are_retried_by_name() {
    let ran = run(
        "a: { command: test, output: tap }",
        (1, 1),
        "1..2\nok_1_x\nnot_ok_2_y\n 1..2\nok_1_y\nok_2_x\n",
    );
    assert_eq!(ran.outcomes(), "x=pass, y=flaky, a=pass");
}

const LISTED: &str = "a: { list: x, command: [x, '{test}'], output: tap }";

#[rstest]
#[case(
    Filter::All,
    "t\r\n\nu 1..1\nok_1_x\n 1..1\nnot_ok_1_x\n",
    "t::x=pass, t=pass, u::x=fail, u=pass"
)]
#[case(Filter::Exact("a::u::x".into()), "t\nu 1..2\nok_1_x\nnot_ok_2_y\n", "u::x=pass")]
#[case(Filter::Part("u::".into()), "t\nu 1..1\nok_1_x\n", "u::x=pass")]
#[case::its_test_broke_first(Filter::Exact("u::x".into()), "t\nu crash", "u=crash")]
#[case::its_test_broke_later(Filter::Exact("u::x".into()), "t\nu 1..2\nok_1_x\n", "u::x=pass, u=fail")]
fn a_subtest_is_run_through_its_test(
    #[case] filter: Filter,
    #[case] script: &'static str,
    #[case] outcomes: &str,
) {
    let ran = run_so(LISTED, (1, 0), script, |spec| spec.tests.filter = filter);
    assert_eq!(ran.outcomes(), outcomes);
}

#[rstest]
#[case::empty("\n", "(suite)=error")]
#[case::failed("fail", "(suite)=error")]
fn a_list_that_names_no_test_is_no_pass(#[case] script: &'static str, #[case] outcomes: &str) {
    assert_eq!(run(LISTED, (1, 0), script).outcomes(), outcomes);
}

#[test]
fn a_run_tells_of_its_steps_in_order() {
    let ran = run(ONE, (1, 0), "pass");
    assert_eq!(ran.ended.unwrap().exit_status(false), 0);
    assert_eq!(
        ran.events.join(" "),
        "run-started cell-started guest-booted test-finished cell-finished run-finished"
    );
}

#[test]
fn a_cancelled_run_keeps_what_it_had_and_does_not_pass() {
    let ran = run(TWO, (1, 0), "pass cancel");
    assert!(matches!(ran.ended, Err(Error::Cancelled)));
    let tests = &ran.stored.cells[0].tests;
    assert_eq!(
        (tests.len(), tests[0].stage, &*tests[1].name),
        (2, Some(Stage::NotRun), "a")
    );
    assert_eq!(
        (ran.stored.exit_status(false), &*ran.trace),
        (125, "[.][.]")
    );
}
