//! Baselines, reruns, shards and reports.

use rstest::rstest;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::{HOST, KMATRIX, Project, eventually, finish, kill, qemus_under, text};

const COST: &str = "
suites:
  cost: { command: [sh, cost.sh], files: [cost.sh], output: tap }
tolerances:
  - { metrics: instructions, within: 50% }
  - { suites: [cost], metrics: 'instr*', within: 2, direction: up }";

/// Makes the suite of `COST` report one test with these metrics.
fn measure(project: &Project, test: &str, metrics: &[&str]) {
    let lines = metrics
        .iter()
        .map(|metric| format!("echo {test}.{metric} >>$KMATRIX_METRICS"));
    let lines = lines.collect::<Vec<_>>().join("\n");
    project.write("cost.sh", format!("echo 1..1; echo ok 1 {test}\n{lines}\n"));
}

#[test]
fn a_metric_that_moves_or_goes_missing_fails() {
    let project = Project::new(COST);
    measure(&project, "a", &["instructions 100", "noise 1"]);
    project.run("matrix --out old").exits(0);
    project
        .run("matrix --out old --baseline old")
        .exits(2)
        .says("would replace its baseline");
    let compare = |test, metrics: &[&str]| {
        measure(&project, test, metrics);
        project.run("matrix --baseline old")
    };
    compare("a", &["instructions 102", "noise 900"]).exits(0);
    compare("a", &["instructions 103"])
        .exits(1)
        .says("metric instructions went from 100 to 103, past its tolerance of 2");
    // Without its baseline, the rerun would pass.
    project
        .run("matrix --failed")
        .exits(1)
        .says("went from 100 to 103");
    compare("a", &[])
        .exits(1)
        .says("metric instructions is missing");
    compare("b", &["instructions 100"])
        .exits(1)
        .says("lacks the test")
        .says("1 new");

    measure(&project, "a", &["instructions 100"]);
    let mut old = json(&project, "old/results.json");
    let mut dropped = old["cells"][0].clone();
    dropped["id"] = format!("6.12/{HOST}/wide").into();
    dropped["topology"] = "wide".into();
    old["cells"].as_array_mut().unwrap().push(dropped);
    project.write("old/results.json", old.to_string());
    project
        .run("matrix --baseline old")
        .exits(1)
        .says("wide cost::a: the baseline has metrics for it, but this run lacks the cell");
    project
        .run("matrix --baseline old -t hole")
        .exits(0)
        .says("1 more outside");
    project
        .run("matrix --baseline old -t equal")
        .exits(2)
        .says("nothing to compare");
    let profile = "  wide: [{ kernels: [6.12], topologies: [wide] }]\n";
    project.write("matrix.yaml", project.read("matrix.yaml") + profile);
    project
        .run("matrix --baseline old --profile default")
        .exits(0)
        .says("1 more outside");
}

#[test]
fn git_bisect_gets_the_statuses_that_it_knows() {
    let project = Project::new(
        "suites:
  good: { command: ['true'] }
  bad: { command: [sh, -c, 'exit 125'] }
  skips: { command: [sh, -c, 'exit 77'], skips: allow }
  absent: { command: [./later.sh], files: [later.sh] }
  unbuildable: { cargo: { lib: true } }",
    );
    project.write(
        "Cargo.toml",
        "[package]\nname = 'broken'\nedition = '2021'\n[workspace]",
    );
    project.write("src/lib.rs", "not Rust");
    for (flags, status) in [
        ("--suite good", 0),
        ("--suite bad,unbuildable", 1),
        ("--suite good,unbuildable", 125),
        ("--suite skips", 125),
        ("--suite absent", 125),
        ("--suite not-yet-written", 125),
        ("--suite good no-such-test", 125),
        ("--suite good --topology hoel", 128),
        ("--suite good --out /proc/nowhere", 128),
        ("--no-such-flag", 128),
    ] {
        let ran = project.run(&format!("matrix --git-bisect {flags}"));
        assert_eq!(ran.status, status, "{flags}: {ran:?}");
    }
}

/// `shape` fails where CPUs are offline, unless the project has a file `mended`.
fn layouts() -> Project {
    let project = Project::new(&format!(
        "suites:
  cpus: {{ command: [sh, in/cpus.sh], files: [in], output: tap }}
  plain: {{ command: [sh, -c, 'echo fixed 7 >$KMATRIX_METRICS'] }}
profiles:
  default: [{{ kernels: [6.12], arches: [{HOST}], topologies: [equal, hole] }}]"
    ));
    project.write(
        "in/cpus.sh",
        r#"echo 1..2; echo ok 1 always
        [ -z "$KMATRIX_HOTPLUG" ] || [ -e in/mended ] || [ -z "$STRICT" ] || printf 'not '
        echo ok 2 shape"#,
    );
    project
}

fn json(project: &Project, file: &str) -> Value {
    serde_json::from_str(&project.read(file)).unwrap()
}

/// All that a run found, without its times and the accidents of its boots.
fn findings(mut results: Value) -> Value {
    for cell in results["cells"].as_array_mut().unwrap() {
        cell["seconds"].take();
        cell["provenance"]["command_line"].take();
        cell["provenance"]["restored"].take();
        for test in cell["tests"].as_array_mut().unwrap() {
            test["seconds"].take();
        }
    }
    results["seconds"].take();
    results["started"].take();
    results
}

#[test]
fn merged_shards_equal_one_whole_run() {
    let project = layouts();
    project
        .run("matrix -e STRICT=1 --out whole")
        .exits(1)
        .says("only where online has a hole");
    let plan = project
        .run("plan --format github --shards 5 --timings whole --by-arch")
        .exits(0);
    let jobs: Value = serde_json::from_str(&plan.stdout).unwrap();
    let mut statuses = Vec::new();
    for job in jobs["include"].as_array().unwrap() {
        assert_eq!(job["arch"], HOST);
        let flags = format!("--shard {} --out part{}", text(&job["shard"]), job["index"]);
        statuses.push(
            project
                .run(&format!(
                    "matrix -e STRICT=1 --timings whole --by-arch {flags}"
                ))
                .status,
        );
    }
    statuses.sort_unstable();
    assert_eq!(statuses, [0, 1]);
    project
        .run("report part2 part1 --out merged --compare whole")
        .exits(1)
        .says("No outcome or metric differs");
    assert_eq!(
        findings(json(&project, "merged/results.json")),
        findings(json(&project, "whole/results.json"))
    );
    let log = format!("merged/cells/6.12={HOST}=hole/tests/cpus/cpus.log");
    assert!(project.read(log).contains("not ok 2 shape"));

    project
        .run("report part1")
        .exits(2)
        .says("shard 2/2 is missing");
    project
        .run("report part1 part1 part2")
        .exits(2)
        .says("shard 1/2 is repeated");
    project
        .run("report part1 part2 --out part1")
        .exits(2)
        .says("would replace part1");
    project
        .run("matrix --suite plain --shard 2/2 --out other")
        .exits(0);
    project
        .run("report part1 other")
        .exits(2)
        .says("other is foreign");
    project
        .run("matrix --shard 3/3 --out idle")
        .exits(0)
        .says("this shard has no test");

    let gitlab = project.run("plan --format gitlab").exits(0).stdout;
    let gitlab: Value = serde_yaml::from_str(&gitlab).unwrap();
    assert_eq!(
        gitlab[".kmatrix-shards"]["parallel"]["matrix"][1]["KMATRIX_SHARD"],
        "2/2"
    );
}

#[test]
fn only_what_failed_runs_again_and_with_the_same_flags() {
    let project = layouts();
    project
        .run("matrix --failed")
        .exits(2)
        .says("needs an earlier run");
    project.run("matrix -e STRICT=1").exits(1);
    let first = project.read("kmatrix-results/results.json");
    project.run("matrix --failed").exits(1);
    assert_eq!(project.outcomes(), ["cpus::shape=fail"]);
    project.write("in/mended", "");
    project.run("matrix --failed").exits(0);
    assert_eq!(project.outcomes(), ["cpus::shape=pass"]);
    project
        .run("matrix --failed")
        .exits(0)
        .says("nothing failed");

    project.write("kmatrix-results/results.json", first);
    project.write("in/cpus.sh", "echo 1..1; echo ok 1 renamed");
    project
        .run("matrix --failed")
        .exits(1)
        .says("no test of this name");
}

#[test]
fn a_failure_that_was_seen_is_reported_and_remembered() {
    let project =
        Project::new("suites: { t: { command: [cat, t.tap], files: t.tap, output: tap } }");
    let run = |results: &str, flags: &str| {
        project.write("t.tap", format!("1..2\n{results}\n"));
        project.run(&format!("matrix {flags}"))
    };
    run("not ok 1 (a)\nok 2 b", "").exits(1);
    run("ok 1 (a)\nnot ok 2 b", "--failed").exits(1);
    assert_eq!(project.outcomes(), ["t::(a)=pass", "t::b=fail"]);
    run("ok 1 (a)\nnot ok 2 b", "--exact 't::(a)'")
        .exits(0)
        .says("outside what this run chose: t::b");
    run("ok 1 (a)\nnot ok 2 b", "--failed").exits(1);
    assert_eq!(project.outcomes(), ["t::b=fail"]);
}

#[test]
fn every_repeat_is_held_to_the_baseline() {
    let project = Project::new(COST);
    measure(&project, "a", &["instructions 100"]);
    project.run("matrix --out old").exits(0);
    measure(
        &project,
        "a",
        &["instructions $(mkdir /tmp/once && echo 100 || echo 200)"],
    );
    project
        .run("matrix --baseline old --repeat 2 --allow-flaky")
        .exits(1)
        .says("went from 100 to 200");
}

#[test]
fn a_shards_failures_are_not_split_again() {
    let project = Project::new(&format!(
        "suites: {{ s: {{ command: 'false' }} }}
profiles: {{ default: {{ kernel: 6.12, arch: {HOST}, topologies: [equal, hole, spare] }} }}"
    ));
    project.run("matrix").exits(1);
    project
        .run("matrix --failed --shard 2/2")
        .exits(1)
        .says("Still failing");
    project
        .run("matrix --failed --shard 1/2")
        .exits(2)
        .says("cannot be split again");
    project.run("matrix --failed --shard 2/2").exits(1);
    assert_eq!(project.outcomes(), ["s::s=fail"; 3]);
}

#[rstest]
#[case::kernel_arguments("", ("matrix.yaml", "args: []", "args: [mitigations=off]"), "its plan differs")]
#[case::a_script("", ("t.sh", "true", ":"), "it differs in the file t.sh")]
#[case::memory("--memory 600M", ("t.sh", "", ""), "its plan differs")]
#[case::a_variable("--env A=2", ("t.sh", "", ""), "its plan differs")]
fn shards_merge_only_if_all_that_shaped_them_is_equal(
    #[case] flags: &str,
    #[case] edit: (&str, &str, &str),
    #[case] reason: &str,
) {
    let project = Project::new(&format!(
        "kernels: {{ k: {{ suite: trixie, packages: 'linux-image-6.12.117+deb13-cloud-{{arch}}', args: [] }} }}
suites: {{ t: {{ command: [sh, t.sh], files: t.sh }} }}
profiles: {{ default: {{ arch: {HOST}, topologies: [equal, hole] }} }}"
    ));
    project.write("t.sh", "true");
    project
        .run("matrix --shard 1/2 --out one --env A=1")
        .exits(0);
    project.write(edit.0, project.read(edit.0).replace(edit.1, edit.2));
    project
        .run(&format!("matrix --shard 2/2 --out two --env A=1 {flags}"))
        .exits(0);
    project.run("report one two").exits(2).says(reason);
}

#[test]
fn anothers_results_give_their_cell_and_say_what_differs() {
    let suite = "suites: { cpus: { command: [sh, -c, 'test $(nproc) = 3'] } }";
    let theirs = Project::new(suite);
    theirs.run("matrix").exits(0);
    let mut results = theirs.results();
    results["cells"][0]["provenance"]["qemu_version"] = "1.0".into();
    results["guests"]["settings"]["qemu_args"] = serde_json::json!(["-no-such-option"]);

    // Here the same names mean other CPUs, and a kernel's files that do not exist.
    let ours = Project::new(&format!(
        "{suite}\ntopologies: {{ hole: {{ possible: 0-1, online: 0 }} }}"
    ));
    let mut pins = results["cells"][0]["provenance"]["pins"].clone();
    for pin in pins.as_array_mut().unwrap() {
        pin["files"] = serde_json::json!([]);
    }
    let lock = serde_yaml::to_string(&serde_json::json!({ "format": 1, "pins": pins })).unwrap();
    ours.write("kernels.lock", &lock);
    ours.write("theirs.json", results.to_string());
    ours.run("matrix --from theirs.json")
        .exits(0)
        .says("using that run's files for linux-")
        .says("here, 1.0 in that run")
        .says("add them if you trust them: '--qemu-arg=-no-such-option'");
    for field in ["/observed", "/provenance/kernel_sha256", "/provenance/pins"] {
        assert_eq!(
            ours.results()["cells"][0].pointer(field),
            results["cells"][0].pointer(field)
        );
    }
    assert_eq!(ours.read("kernels.lock"), lock);
}

/// One cell finishes, and then the second suite of the other never does.
#[rstest]
#[case::ctrl_c(Signal::INT)]
#[case::sigterm(Signal::TERM)]
#[case::sigkill(Signal::KILL)]
fn finished_results_outlive_the_run(#[case] signal: Signal) {
    let project = Project::new(&format!(
        "suites:
  quick: {{ command: ['true'] }}
  slow: {{ command: [sh, -c, 'test -n \"$KMATRIX_HOTPLUG\" || sleep 1000'], timeout: 10m }}
profiles:
  default: [{{ kernels: [6.12], arches: [{HOST}], topologies: [hole, equal] }}]"
    ));
    let run = project
        .command("matrix -j1")
        .stdin_null()
        .stdout_null()
        .stderr_null()
        .start()
        .unwrap();
    let kept = [
        "quick::quick=pass",
        "slow::slow=pass",
        "(cell)::not run=error",
        "quick::quick=pass",
    ];
    eventually("three tests were written", || {
        assert!(run.try_wait().unwrap().is_none());
        (project.path("kmatrix-results/results.json").exists() && project.outcomes() == kept)
            .then_some(())
    });
    kill(run.pids()[0], signal);
    assert!(!run.wait().unwrap().status.success());
    assert_eq!(project.outcomes(), kept);
    if signal == Signal::KILL {
        project
            .run("report kmatrix-results --out kmatrix-results")
            .exits(125)
            .says("NOT RUN");
    }
    assert!(
        project
            .read("kmatrix-results/report.html")
            .contains("1 of 2 cells not run")
    );
}

/// The first round of `slow` leaves an artifact, which tells that its guest is up. The second hangs.
#[test]
fn a_killed_qemu_costs_one_test() {
    let project = Project::new(
        "suites:
  slow: { command: [sh, -c, 'mkdir /tmp/once || sleep 1000; echo >$KMATRIX_ARTIFACTS/up'], timeout: 10m }
  next: { command: ['true'] }",
    );
    let run = project
        .command("matrix -j1 --repeat 2 --git-bisect")
        .stdin_null()
        .stdout_null()
        .stderr_null()
        .start()
        .unwrap();
    let artifact = format!("kmatrix-results/cells/6.12={HOST}=hole/tests/slow/slow.artifacts/up");
    eventually("the guest was up", || {
        assert!(run.try_wait().unwrap().is_none());
        project.path(&artifact).exists().then_some(())
    });
    kill(qemus_under(run.pids()[0])[0], Signal::KILL);
    assert_eq!(run.wait().unwrap().status.code(), Some(128));
    assert_eq!(project.outcomes(), ["slow::slow=error", "next::next=pass"]);
}

/// The guest of the second cell fills the disk with artifacts.
#[test]
fn a_full_disk_leaves_the_results_readable() {
    let project = Project::new(&format!(
        "suites:
  big: {{ command: [sh, -c, 'test -n \"$KMATRIX_HOTPLUG\" || head -c 3000000 /dev/zero >$KMATRIX_ARTIFACTS/a'] }}
profiles:
  default: [{{ kernels: [6.12], arches: [{HOST}], topologies: [hole, equal] }}]"
    ));
    let script = r#"mkdir small && mount -t tmpfs -o size=18m small small || exit 99
        "$0" matrix -j1 --out small; status=$?; cp -r small kmatrix-results; exit $status"#;
    let command = project.program(
        "unshare",
        ["--map-root-user", "--mount", "sh", "-c", script, KMATRIX],
    );
    finish(&command).exits(125).says("No space left on device");
    let mut outcomes = project.outcomes();
    // The second cell's logs may or may not have fitted.
    outcomes.pop_if(|last| last == "(cell)::logs=error");
    assert_eq!(outcomes, ["big::big=pass", "big::big=error"]);
    assert!(
        project
            .read("kmatrix-results/report.html")
            .contains("1 of 2 cells failed")
    );
}
