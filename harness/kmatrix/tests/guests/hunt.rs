//! `kmatrix hunt`, `--each-cpu` and the known workload.

use std::path::Path;

use rstest::rstest;
use rustix::process::Signal;

use crate::support::*;

/// It fails from `limit` possible CPUs on.
fn below(limit: u32) -> String {
    format!(
        "sh -c 'test $(cut -d- -f2 /sys/devices/system/cpu/possible) -lt {}'",
        limit - 1
    )
}

fn hunt(flags: &str) -> String {
    format!("hunt --first --kernel 6.12 --arch {HOST} {flags}")
}

/// The shortest hunt. With more jobs, a second machine that finishes before the first would count too.
const ONE_MACHINE: &str = "--budget 1ms -j 1";

#[test]
fn the_last_line_and_the_entry_are_of_the_smallest_machine_that_fails() {
    let project = Project::empty();
    let ran = project.run(&hunt(&format!("-- {}", below(3)))).exits(1);
    let ran = ran.says("it fails where 3 or more CPUs are possible");
    let command = |line: &str| line.split_once("kmatrix ").unwrap().1.to_owned();
    let last = command(ran.stdout.lines().last().unwrap());
    assert!(last.contains("--possible 0-2 --online 0 "), "{last}");
    project.run(&last).exits(1);
    let control = ran.stdout.lines().find(|line| line.contains("passes:"));
    project.run(&command(control.unwrap())).exits(0);
    let report = project.read("kmatrix-hunt/report.md");
    assert!(report.contains("| Possible CPUs | 0-2 | 0-1 |"), "{report}");

    let entry = ran
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("    "));
    let entry = entry.collect::<Vec<_>>().join("\n");
    let suite = "suites: { s: { command: [grep, -x, 0-2, /sys/devices/system/cpu/possible] } }";
    Project::new(&format!("{suite}\n{entry}"))
        .run("matrix")
        .exits(0);
}

#[test]
fn a_failing_control_is_refused_and_a_sound_command_gives_nothing() {
    let project = Project::empty();
    project.run(&hunt("-- false")).exits(2).says("the control");
    let ran = project
        .run(&hunt(&format!("{ONE_MACHINE} -- true")))
        .exits(0);
    ran.says("Machines beside the control: 1,")
        .says("Nothing was found.");
}

#[test]
fn a_suite_that_partly_fails_on_the_control_is_never_clean() {
    let project =
        Project::new("suites: { s: { list: [printf, 'true\\nfalse'], command: ['{test}'] } }");
    let ran = project
        .run(&hunt(&format!("{ONE_MACHINE} --suite s")))
        .exits(2);
    ran.says("Machines beside the control: 1,")
        .says("since they fail on the control: 1\n  s::false");
    (project.run(&hunt("--suite s false")).exits(2)).says("fails: s::false");
}

#[test]
#[ignore = "boots many machines; `cargo xtask test hunts` runs it"]
fn a_sample_has_every_eighth_test_and_the_whole_suite_has_the_rest() {
    let failing = |number: u32| {
        let check = format!("test $0 != {number} || cmp cpu/online cpu/possible");
        Project::new(&format!(
            "suites: {{ s: {{ list: [seq, '9'], command: [sh, -c, 'cd /sys/devices/system; {check}', '{{test}}'] }} }}"
        ))
    };
    let words = hunt("--topology equal,hole --suite s");
    let ran = failing(9)
        .run(&words)
        .exits(1)
        .says("only one test in 8: 1.");
    assert!(!ran.stdout.contains("beside the control"), "{}", ran.stdout);
    (failing(2).run(&words).exits(1)).says("Machines beside the control: 1,");
}

/// A checkout's agent has its dependencies' debug assertions.
#[rstest]
fn the_workload_makes_its_calls_on_each_cpu_as_the_kernel_counts_them(
    #[values(false, true)] is_checkout: bool,
) {
    let script = "cd /sys/kernel/tracing; echo 1 >events/syscalls/sys_enter_getsid/enable
        kmatrix-workload 7; for n in $(kmatrix-workload --cpus); do echo $n $(grep -c getsid per_cpu/cpu$n/trace); done
        kmatrix-workload --total 7";
    let (project, target) = (Project::empty(), Path::new(KMATRIX).ancestors().nth(2));
    let mut command = project.program(
        KMATRIX,
        ["run", "--topology=hole", "--", "sh", "-c", script],
    );
    if is_checkout {
        command = command.env("KMATRIX_BUILT_IN", target.unwrap());
    }
    finish(&command).exits(0).prints("0 7\n2 7\n5 7\n21\n");
}

#[test]
fn each_cpu_pins_a_command_or_a_test_to_every_online_cpu() {
    let project = Project::new(
        "suites: { s: { command: [grep, -E, 'Cpus_allowed_list:.[05]$', /proc/self/status] } }",
    );
    let script = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    project
        .shell("--topology hole --each-cpu", script)
        .exits(0)
        .prints("0\n2\n5\n");
    project.run("matrix --each-cpu").exits(1).says("on CPU 2");
}

#[test]
#[ignore = "boots many machines; `cargo xtask test hunts` runs it"]
fn a_hunt_resumes_after_ctrl_c_and_finds_a_threshold_exactly() {
    let (project, words) = (Project::empty(), hunt(&format!("-- {}", below(65))));
    let first = project
        .command(&words)
        .stdin_null()
        .stdout_null()
        .stderr_path(project.path("progress"));
    let first = first.start().unwrap();
    eventually("it shrinks", || {
        project
            .read("progress")
            .matches("shrinking")
            .nth(2)
            .map(drop)
    });
    kill(first.pids()[0], Signal::INT);
    assert_eq!(first.wait().unwrap().status.code(), Some(130));

    let ran = project.run(&words).exits(1).says("resuming after");
    let ran = ran.says("it fails where 65 or more CPUs are possible");
    assert!(!ran.stderr.contains("CPUs 0,2,5 of 0-7"), "{}", ran.stderr);
}

#[test]
#[ignore = "boots many machines; `cargo xtask test hunts` runs it"]
fn same_output_finds_a_wrong_answer_that_exits_with_0() {
    let project = Project::empty();
    // It takes the online CPUs to be the first ones.
    let script = "sh -c 'taskset -c $(($(nproc) - 1)) echo reached; true'";
    project
        .run(&hunt(&format!("--budget 1ms -- {script}")))
        .exits(0);
    let ran = project.run(&hunt(&format!("--same-output -- {script}")));
    ran.exits(1).says("it fails where online has a hole");
    let noise = hunt("--same-output -- cat /proc/sys/kernel/random/uuid");
    project.run(&noise).exits(2).says("differs from run to run");
}

/// Packs busybox and `steps`, which its init runs.
const PACK: &str = r"mkdir -p /tmp/root/{bin,dev,sys,proc}; cp /bin/busybox /tmp/root/bin; cp steps /tmp/root; cd /tmp/root
    mknod dev/console c 5 1
    printf '%s\n' '#!/bin/busybox sh' '/bin/busybox --install -s /bin' 'mount -t sysfs sysfs /sys; mount -t proc proc /proc' \
        'mount -t cgroup2 none /sys/fs/cgroup; dmesg -n 1' 'sh /steps; echo status $?; sleep 1; poweroff -f' >init
    chmod +x init; find . | cpio -o -H newc >$KMATRIX_ARTIFACTS/INITRAMFS";

/// The command shows the machine, so plain QEMU has to print what the hunt's guest did.
#[rstest]
#[case(
    "x86_64",
    "smt",
    "test $(cat cpu/cpu0/topology/thread_siblings_list) = 0"
)]
#[case("x86_64", "uneven", "test $(cat node/online) = 0")]
#[case("x86_64", "cpuset", "taskset 1 true 2>&-")]
#[case("aarch64", "no-cpu0", "grep -q ^0 cpu/online")]
#[case("aarch64", "numa", "test $(cat node/online) = 0")]
#[case("s390x", "hole", "cmp -s cpu/online cpu/possible")]
#[case("ppc64le", "hole", "cmp -s cpu/online cpu/possible")]
#[case("riscv64", "hole", "cmp -s cpu/online cpu/possible")]
#[ignore = "boots many machines; `cargo xtask test hunts` runs it"]
fn the_reports_recipe_makes_the_machine_without_kmatrix(
    #[case] arch: &str,
    #[case] topology: &str,
    #[case] check: &str,
) {
    let project = Project::empty();
    let show = "cat cpu/possible cpu/online node/online cpu/cpu*/topology/thread_siblings_list";
    let script = format!("cd /sys/devices/system; echo seen $({show}); {check}");
    let cells = format!("--kernel 6.12 --arch {arch} --topology equal,{topology}");
    (project.run(&format!("hunt --first {cells} -- sh -c '{script}'"))).exits(1);
    let report = project.read("kmatrix-hunt/report.md");
    let seen = report.lines().find(|line| line.starts_with("seen "));
    let mut blocks = report.split("```sh\n").skip(1);
    let [steps, qemu] = [(); 2].map(|()| blocks.next().unwrap().split_once("```").unwrap().0);

    project.write("steps", steps);
    let flags = format!("--arch {arch} --copy steps --artifacts .");
    project.shell(&flags, PACK).exits(0);
    let line = qemu_line(arch);
    let kernel = line.iter().skip_while(|word| *word != "-kernel").nth(1);
    std::fs::copy(kernel.unwrap(), project.path("KERNEL")).unwrap();
    let program = Path::new(&line[0]).with_file_name("run");
    let script = format!("exec timeout 5m \"$0\" {}", qemu.split_once(' ').unwrap().1);
    finish(&project.program("sh", ["-c", &script, program.to_str().unwrap()]))
        .says(&format!("{}\r\n", seen.unwrap()))
        .says("status 1\r\n");
}
