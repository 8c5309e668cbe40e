//! `kmatrix matrix`: one result for each test, and no false green.

use rstest::rstest;

use crate::support::*;

/// A cargo project whose suite `t` has these tests. `sh` runs a script in them.
fn cargo_project(tests: &str, suite_settings: &str, more: &str) -> Project {
    let project = Project::new(&format!(
        "suites:\n  t: {{ cargo: {{ test: t }}, {suite_settings} }}\n{more}"
    ));
    project.write(
        "Cargo.toml",
        "[package]\nname = 'sample'\nedition = '2021'\n[workspace]\n[profile.dev]\ndebug = false",
    );
    let sh = "#![allow(dead_code)]
        fn sh(script: &str) { assert!(std::process::Command::new(\"sh\").args([\"-c\", script]).status().unwrap().success()); }";
    project.write(
        "tests/t.rs",
        format!("{sh}\nconst WARN: &str = {WARN:?};\n{tests}"),
    );
    project
}

fn message(project: &Project, name: &str) -> String {
    let test = project
        .tests()
        .into_iter()
        .find(|test| test["name"] == name)
        .unwrap();
    text(&test["message"]).into()
}

#[test]
fn each_test_gets_its_own_outcome_and_a_clean_guest_after_trouble() {
    let tests = r#"
        const CLEAN: &str = "[ ! -e /tmp/dirty ] && [ $(cat /sys/devices/system/cpu/online) = 0,2,5 ] && touch /tmp/dirty";
        #[test] fn a_fails() { sh(CLEAN); println!("some output"); panic!("planted") }
        #[test] fn b_warns() { sh(CLEAN); sh(WARN) }
        #[test] fn c_panics_the_kernel() { sh(CLEAN); sh("echo c >/proc/sysrq-trigger") }
        #[test] fn d_takes_a_cpu_offline() { sh(CLEAN); sh("echo 0 >/sys/devices/system/cpu/cpu2/online") }
        #[test] fn e_exits_early() { sh(CLEAN); std::process::exit(0) }
        #[test] fn f_skips() { sh(CLEAN); eprintln!("no pmu"); std::process::exit(77) }
        #[test] #[should_panic] fn g_should_panic() { sh(CLEAN); panic!() }
        #[test] #[should_panic] fn h_should_panic_and_does_not() {}
        #[test] #[IGNORE] fn i_is_ignored() { panic!() }
        #[test] fn j_finds_its_files() {
            sh("grep -q kept tests/data/file");
            sh(&format!("'{}' | grep -q program", env!("CARGO_BIN_EXE_sample")));
            sh("echo speed 1.5 >>$KMATRIX_METRICS; echo made >$KMATRIX_ARTIFACTS/file");
        }"#;
    let project = cargo_project(
        &tests.replace("IGNORE", "ignore"),
        "files: [tests/data]",
        "",
    );
    project.write("tests/data/file", "kept");
    project.write("src/main.rs", "fn main() { println!(\"program\") }");
    let expected = [
        "t::a_fails=fail",
        "t::b_warns=splat",
        "t::c_panics_the_kernel=crash",
        "t::d_takes_a_cpu_offline=pass",
        "t::e_exits_early=fail",
        "t::f_skips=fail",
        "t::g_should_panic=pass",
        "t::h_should_panic_and_does_not=fail",
        "t::i_is_ignored=ignored",
        "t::j_finds_its_files=pass",
    ];
    project.run("matrix").exits(1);
    assert_eq!(project.outcomes(), expected);
    assert!(message(&project, "a_fails").contains("planted"));
    assert!(message(&project, "b_warns").starts_with("WARNING: "));
    assert!(message(&project, "c_panics_the_kernel").starts_with("Kernel panic"));
    assert!(message(&project, "e_exits_early").contains("libtest did not say"));
    assert!(message(&project, "f_skips").ends_with("no `expect` entry says so: no pmu"));

    let (results, tests) = (project.results(), project.tests());
    let cell = &results["cells"][0];
    assert_eq!(
        [&cell["observed"]["possible"], &cell["observed"]["online"]],
        ["0-7", "0,2,5"]
    );
    assert!(text(&cell["observed"]["release"]).starts_with("6.12."));
    let file = |path: &str| project.read(format!("kmatrix-results/{path}"));
    assert!(file(text(&tests[0]["log"])).contains("some output"));
    assert_eq!(
        file(&format!("{}/file", text(&tests[9]["artifacts"]))),
        "made\n"
    );
    assert_eq!(tests[9]["metrics"]["speed"], 1.5);
    assert!(file(&format!("{}/console.log", text(&cell["logs"]))).contains("Kernel panic"));
    assert!(file(&format!("{}/kernel.log", text(&cell["logs"]))).contains("Linux version 6.12"));
    assert_eq!(file("junit.xml").matches("<failure").count(), 6);

    let rerun = text(&tests[1]["rerun"]).strip_prefix("kmatrix ").unwrap();
    for flag in ["", "--cold"] {
        project.run(&format!("{rerun} {flag}")).exits(1);
        assert_eq!(project.outcomes(), ["t::b_warns=splat"]);
    }
    project.run("matrix finds_its").exits(0);
    project
        .run("matrix no_such_test")
        .exits(2)
        .says("no test was selected");
}

#[test]
fn after_a_timeout_or_a_hang_the_rest_go_on() {
    let project = Project::new(
        "suites:
  slow: { command: [sleep, 600], timeout: 1 }
  hung: { command: [sh, -c, 'echo 0 >/proc/sys/kernel/panic; echo c >/proc/sysrq-trigger'], timeout: 5s }
  fine: { command: [true] }",
    );
    project.run("matrix -j1").exits(1);
    assert_eq!(
        project.outcomes(),
        ["slow::slow=timeout", "hung::hung=crash", "fine::fine=pass"]
    );
}

#[test]
fn expectations_hold_or_fail() {
    let tests = "#[test] fn fails() { panic!() } #[test] fn mended() {} #[test] fn skips() { std::process::exit(77) }";
    let expect = "expect:
  - { tests: 't::skips', kernels: [6.12], outcome: skip, reason: known }
  - { tests: 't::fails', outcome: xfail, reason: known }
  - { tests: ['t::mended', 't::renamed'], outcome: xfail, reason: old }";
    let project = cargo_project(tests, "", expect);
    project.run("matrix").exits(1).says("is stale");
    assert_eq!(
        project.outcomes(),
        [
            "t::fails=xfail",
            "t::mended=fail",
            "t::skips=skip",
            "t::(expect t::renamed)=fail"
        ]
    );
    project.run("matrix t::*s").exits(0);
}

#[test]
fn an_xfail_excuses_results_and_no_producer() {
    let project = Project::new(
        r"suites:
          gone: { command: [bash, ./renamed.sh], output: tap }
          cut: { command: [printf, '1..2\nnot ok 1 a\n'], output: tap }
          script: { command: [bash, ./renamed.sh] }
          skips: { command: [sh, -c, 'echo 1..5; echo ok 2 \# SKIP why; exit 4'], output: ktap }
expect:
  - { tests: [gone, 'cut::*', script], outcome: xfail, reason: known }
  - { tests: skips, outcome: skip, reason: known }",
    );
    project.run("matrix").exits(1);
    assert_eq!(
        project.outcomes(),
        [
            "gone::gone=fail",
            "cut::a=xfail",
            "cut::cut=fail",
            "script::script=fail",
            "skips::skips=skip"
        ]
    );
}

#[test]
fn cargo_tests_run_as_they_do_on_the_host() {
    let tests = r#"#[cfg(configured)] #[test] fn has_the_flags() { assert_eq!(std::env::var("OWN").unwrap(), "set") }
        #[test] #[IGNORE] fn needs_root() { assert_eq!(std::env::var("CARGO_PKG_NAME").unwrap(), "other") }
        #[test] fn slow() { panic!() }"#;
    let project = cargo_project(&tests.replace("IGNORE", "ignore"), "", "");
    let suite =
        "suites: { t: { cargo: { args: [--workspace, --, --include-ignored, --skip, slow] } } }";
    let profiles =
        format!("profiles: {{ default: {{ kernel: 6.12, arch: {FOREIGN}, topology: hole }} }}");
    project.write("matrix.yaml", format!("format: 1\n{suite}\n{profiles}"));
    project.write(
        "Cargo.toml",
        project
            .read("Cargo.toml")
            .replace("[workspace]", "[workspace]\nmembers = ['derive']"),
    );
    project.write(
        "derive/Cargo.toml",
        "[package]\nname = 'derive'\nedition = '2021'\n[lib]\nproc-macro = true",
    );
    project.write("derive/src/lib.rs", "#[test] fn on_the_host() {}");
    project.write(
        ".cargo/config.toml",
        "build.rustflags = ['--cfg', 'configured']\nenv.OWN = 'set'",
    );
    finish(&project.command("matrix").env_remove("RUSTFLAGS")).exits(1);
    assert_eq!(
        project.outcomes(),
        [
            "t::t::has_the_flags=pass",
            "t::t::needs_root=fail",
            "t::derive::(proc-macro)=ignored"
        ]
    );
}

#[rstest]
#[case::executable("#!/bin/bash -e\nfalse\ntrue", 0o755)]
#[case::not_executable("#!/bin/bash -e\nfalse\ntrue", 0o644)]
#[case::through_env("#!/usr/bin/env -S bash -e\nfalse\ntrue", 0o755)]
fn init_keeps_a_scripts_own_interpreter_line(#[case] script: &str, #[case] mode: u32) {
    use std::os::unix::fs::PermissionsExt;
    let project = Project::empty();
    project.write("test.sh", script);
    std::fs::set_permissions(project.path("test.sh"), PermissionsExt::from_mode(mode)).unwrap();
    project.run("init").exits(0);
    let run = || project.run(&format!("matrix --profile quick --arch {HOST}"));
    run().exits(1).says("exit status 1\n");
    project.write("test.sh", script.replace("false", "true"));
    run().exits(0);
}

#[test]
fn where_init_finds_no_tests_its_file_does_not_pass() {
    let project = Project::empty();
    project.run("init").exits(0);
    let ran = project.run(&format!("matrix --profile quick --arch {HOST}"));
    ran.exits(1).says("has no test command yet");
}

#[test]
fn a_splat_after_the_last_test_fails_the_cell() {
    // The second suite's guest runs meanwhile, and must not get the blame.
    let project = Project::new("suites: { s: { command: [./s] }, next: { command: [true] } }");
    // The kernel prints its trace buffer when the agent waits for deferred work, and not before.
    project.write(
        "s",
        "#!/bin/sh -e\ncd /sys/kernel/tracing; echo planted hard LOCKUP >trace_marker; echo '*sys_membarrier:dump' >set_ftrace_filter",
    );
    project.run("matrix").exits(1).says("planted hard LOCKUP");
    assert_eq!(
        project.outcomes(),
        ["s::s=pass", "(cell)::after s=splat", "next::next=pass"]
    );
    project
        .run("run -- ./s")
        .exits(123)
        .says("planted hard LOCKUP");
}

#[test]
fn differing_results_are_flaky_and_a_steady_failure_is_not() {
    let project = Project::new(
        "suites: { once: { command: [mkdir, /tmp/once] }, never: { command: [false] } }",
    );
    project
        .run("matrix --repeat 2 --retries 1 --allow-flaky")
        .exits(1);
    assert_eq!(
        project.outcomes(),
        ["once::once=flaky", "never::never=fail"]
    );
    project
        .run("matrix --failed once")
        .exits(1)
        .says("Still failing, outside what this run chose: never::never");
    assert_eq!(project.outcomes(), ["once::once=flaky"]);
    project.run("matrix --failed").exits(1);
    assert_eq!(
        project.outcomes(),
        ["once::once=flaky", "never::never=fail"]
    );
    project.run("matrix --repeat 2 --allow-flaky once").exits(0);
}

#[test]
fn commands_speak_tap_and_are_held_to_patterns() {
    let project = Project::new(
        r"suites:
  tap: { command: [printf, '1..3\nok 1 a\nnot ok 2 b\n# because\nok 3 c # SKIP later\n'], output: tap, skips: allow }
  cut: { command: [printf, '1..2\nok 1 a\n'], output: ktap }
  quiet: { command: [echo, No data found], forbid: [No data] }
  wanted: { command: [sh, -c, 'echo $A $B {arch}'], require: ['^suite cell (x86_64|aarch64)$'], env: { A: suite } }
  absent: { command: [no-such-command] }
guests: [{ env: { A: cell, B: cell } }]",
    );
    project.run("matrix").exits(1).says("# because");
    let expected = [
        "tap::a=pass",
        "tap::b=fail",
        "tap::c=ignored",
        "tap::tap=pass",
        "cut::a=pass",
        "cut::cut=fail",
        "quiet::quiet=fail",
        "wanted::wanted=pass",
        "absent::absent=error",
    ];
    assert_eq!(project.outcomes(), expected);
    project.run("matrix --suite absent").exits(125);
    project
        .run("matrix --suite wanted --env A=flag")
        .exits(1)
        .says("flag cell");
}

#[rstest]
fn a_guest_that_is_not_the_planned_machine_is_an_error(#[values(HOST, FOREIGN)] arch: &str) {
    // This makes possible == online, as the obvious QEMU flags silently do on new kernels.
    let project = Project::new(
        "suites: { s: { command: [true] } }\ntopologies: { few: { possible: 0-3, online: 0-1 } }",
    );
    let ran = project.run(&format!(
        "matrix --cell 6.12/{arch}/few --kernel-arg nr_cpus=2"
    ));
    ran.exits(125)
        .says("it has CPUs 0-1 possible and 0-1 online, not 0-3 and 0-1");
    assert_eq!(project.outcomes(), ["s::s=error"]);
    assert_eq!(project.results()["cells"][0]["observed"]["possible"], "0-1");
}

#[test]
fn a_wrong_file_stops_the_run_before_anything_is_written() {
    let project = Project::new("suites:\n  s: { comand: [true] }");
    project
        .run("matrix")
        .exits(2)
        .says("matrix.yaml:3: unknown key `comand`; did you mean `command`?");
    assert!(!project.path("kmatrix-results").exists());
    Project::empty().run("matrix").exits(2).says("kmatrix init");
}

#[test]
fn a_shell_script_with_crlf_is_refused() {
    let project = Project::new("suites: { s: { command: [bash, -x, s.sh], files: [s.sh] } }");
    project.write("s.sh", "set -e\r\nfalse\r\necho done\r\n");
    project.run("matrix").exits(2).says("s.sh has CRLF");
}

#[test]
fn a_locked_run_takes_no_pin_from_the_built_in_lock() {
    let project = Project::new("suites: { s: { command: [true] } }");
    project
        .run("matrix --locked")
        .exits(2)
        .says("run `kmatrix lock`");
    project.run("lock").exits(0);
    project.run("matrix --locked").exits(0);
}

#[test]
fn tests_that_do_not_build_or_do_not_exist_are_errors() {
    let project = cargo_project("not rust", "", "");
    project
        .run("matrix")
        .exits(125)
        .says("the tests do not build");
    project.write("tests/t.rs", "");
    project
        .run("matrix")
        .exits(125)
        .says("the suite has no tests");
}

#[test]
fn a_cargo_project_joins_by_init_or_as_a_target_runner() {
    let tests = r#"#[test] fn in_a_guest() { sh("[ $(cat /sys/devices/system/cpu/online) = 0,2,5 ] && [ -e tests/t.rs ]") }"#;
    let project = cargo_project(tests, "", "");
    project.write("src/lib.rs", "#[test] fn unit() {}");
    project.run("init").exits(2).says("matrix.yaml");
    std::fs::remove_file(project.path("matrix.yaml")).unwrap();
    project.run("init").exits(0);
    project.run("matrix --profile quick").exits(0);
    assert_eq!(
        project.outcomes(),
        ["tests::sample::unit=pass", "tests::t::in_a_guest=pass"].repeat(2)
    );

    let target = format!("{FOREIGN}-unknown-linux-gnu");
    let runner = format!("[{KMATRIX:?}, 'run', '--arch', '{FOREIGN}', '--copy', 'tests', '--']");
    let (linker, flags) = (
        crate::hosts::compiler(FOREIGN),
        "['-Ctarget-feature=+crt-static']",
    );
    project.write(
        ".cargo/config.toml",
        format!("[target.{target}]\nlinker = {linker:?}\nrustflags = {flags}\nrunner = {runner}"),
    );
    finish(&project.program("cargo", ["test", "--test", "t", "--target", &target]))
        .exits(0)
        .says("test in_a_guest ... ok");
}

#[test]
fn the_example_project_passes() {
    let project = Project::empty();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/c-project/.");
    finish(&project.program("cp", ["-r", example, "."])).exits(0);
    finish(&project.program("make", ["test", &format!("KMATRIX={KMATRIX}")])).exits(0);
    assert_eq!(
        project
            .outcomes()
            .iter()
            .filter(|result| result.ends_with("=pass"))
            .count(),
        16
    );
}

#[test]
fn the_schema_and_completions_know_the_interface() {
    let project = Project::empty();
    let schema: serde_json::Value =
        serde_json::from_str(&project.run("schema").exits(0).stdout).unwrap();
    assert!(schema["$defs"]["Suite"]["properties"]["packages"].is_object());
    for shell in ["bash", "zsh", "fish"] {
        project
            .run(&format!("completions {shell}"))
            .exits(0)
            .says("boot-timeout");
    }
}
