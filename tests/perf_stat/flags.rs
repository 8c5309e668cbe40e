//! The flags and errors of `bpfperf stat`, which do not depend on the topology.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::fixtures::{CALLS, Sysctl, columns, has_cycles, report, script, stat};
use crate::support::guest;

const NOBODY: u32 = 65534;

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success(), "{command:?}: {message}");
    assert!(message.contains(cause), "{command:?}: {message}");
}

#[test]
fn the_table_is_printed_and_the_workloads_status_returned() {
    let workload = format!("{}; echo out; exit 7", script(25));
    let mut command = stat(&format!("-e {CALLS},task-clock -e cycles"));
    let output = command.args(["ash", "-c", &workload]).output().unwrap();
    assert_eq!(
        (output.status.code(), &*output.stdout),
        (Some(7), &b"out\n"[..])
    );
    let table = String::from_utf8(output.stderr).unwrap();
    for part in [
        &format!(" Performance counter stats for 'ash -c {workload}':\n"),
        &format!("\n                25      {CALLS}  "),
        " msec task-clock ",
        " CPUs utilized\n",
        " seconds time elapsed\n",
        " seconds user\n",
    ] {
        assert!(table.contains(part), "no {part:?} in {table}");
    }
    let refused = table.contains("   <not supported>      cycles\n");
    assert_eq!(refused, !has_cycles(), "{table}");

    let killed = stat("-e cs ash -c").arg("kill -9 $$").output().unwrap();
    assert_eq!(killed.status.code(), Some(128 + 9));
}

#[test]
fn intervals_add_up_and_end_with_the_process_or_a_signal() {
    guest();
    let mut shell = Command::new("ash");
    shell.args(["-c", &format!("read line; {}", script(400))]);
    let mut shell = shell.stdin(Stdio::piped()).spawn().unwrap();
    let flags = [
        format!("-p {}", shell.id()),
        format!("-t {}", shell.id()),
        "-a".to_owned(),
    ];
    let watchers = flags.map(|scope| {
        let mut command = stat(&format!("-I 50 -x, -e {CALLS} {scope}"));
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        lines.next().unwrap().unwrap();
        (scope, child, lines)
    });
    drop(shell.stdin.take());
    for (scope, mut child, lines) in watchers {
        if scope == "-a" {
            kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        }
        let report: Vec<_> = lines.map(Result::unwrap).collect();
        let counts = columns(&report.join("\n"), &[1]);
        let sum: u64 = counts.iter().filter_map(|n| n.parse::<u64>().ok()).sum();
        assert_eq!(sum, 400, "{scope}: {report:?}");
        assert!(child.wait().unwrap().success(), "{scope}");
    }
    // Only now, since a task has ended before it is reaped.
    shell.wait().unwrap();
}

#[test]
fn a_limit_ends_the_workload() {
    let output = stat("-I 10 --interval-count 3 -x, -e cs sleep 1000").output();
    assert_eq!(columns(&report(output.unwrap()), &[3]), ["cs"; 3]);
    let output = stat("--timeout 10 -x, -e cs sleep 1000").output();
    assert_eq!(columns(&report(output.unwrap()), &[2]), ["cs"]);
}

#[test]
fn the_output_file_is_replaced_only_by_a_run() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("counts");
    fs::write(&file, "precious").unwrap();
    let to_file = |rest: &str| stat(&format!("-x, -o {} {rest}", file.display()));
    assert_fails(&mut to_file("-e cs /no/such"), "cannot run /no/such");
    assert_eq!(fs::read_to_string(&file).unwrap(), "precious");

    for rest in ["-e cs true", "--append -e faults true"] {
        assert_eq!(report(to_file(rest).output().unwrap()), "");
    }
    let text = fs::read_to_string(&file).unwrap();
    assert!(text.starts_with("# started on "), "{text}");
    assert_eq!(columns(&text, &[2]), ["cs", "faults"]);
}

#[test]
fn a_wrong_target_is_named() {
    let beyond = guest().possible.id_limit();
    for (flags, cause) in [
        (&*format!("-C {beyond}"), &*format!("has no CPU {beyond}")),
        ("-p 4000000", "there is no process 4000000"),
        ("-b 4000000", "no loaded BPF program has the id 4000000"),
        ("-b /sys/fs/bpf/none", "pinned at /sys/fs/bpf/none"),
        ("--for-each-cgroup ../none", "has no cgroup \"../none\""),
        ("-A", "-A needs"),
    ] {
        assert_fails(&mut stat(&format!("-e cs {flags} true")), cause);
    }
}

#[test]
fn without_privilege_the_capability_or_sysctl_is_named() {
    let _paranoid = Sysctl::set("kernel.perf_event_paranoid", "2");
    let unprivileged = |flags: &str| {
        let mut command = stat(&format!("-x, -e faults {flags} true"));
        command.uid(NOBODY).gid(NOBODY).current_dir("/");
        command
    };
    for (flags, cause) in [
        (
            "-a",
            "CAP_PERFMON, or the sysctl kernel.perf_event_paranoid at 0 or lower (it is 2)",
        ),
        ("-b 1", "CAP_SYS_ADMIN"),
        ("--bpf-counters", "CAP_BPF and CAP_PERFMON"),
    ] {
        assert_fails(&mut unprivileged(flags), cause);
    }
    let allowed = report(unprivileged("-e cs:H").output().unwrap());
    assert_eq!(columns(&allowed, &[2]), ["faults:u", "cs:Hu"]);
}
