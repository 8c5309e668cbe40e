//! The kernel stops a task's own events at the exec of a set-user-id program.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rstest::rstest;

use crate::fixtures::{
    Background, CALLS, Plug, Sysctl, columns, folder_with_set_user_id_shell, report, script, stat,
};

const LOST: &str = "tasks and their children were not counted after their exec of \"ash\"";

fn warnings(report: &str) -> Vec<&str> {
    let all = report.lines().filter(|line| line.contains("warning"));
    all.filter(|line| !line.contains("unshared")).collect()
}

#[test]
fn a_direct_count_says_whom_it_lost_and_a_shared_one_is_whole() {
    let folder = folder_with_set_user_id_shell();
    // The innermost shell is the child of one that is lost already.
    let work = format!(
        "{}; ./ash -c '{}; ./ash -c true; true'; ./ash -c '{}'; /bin/true; true",
        script(1),
        script(20),
        script(300)
    );
    let count = |flags: &str| {
        let mut command = stat(&format!("{flags} -e {CALLS} ash -c"));
        report(command.arg(&work).current_dir(&folder).output().unwrap())
    };
    let direct = count("-x,");
    assert_eq!(columns(&direct, &[0]), ["1"]);
    assert!(
        matches!(warnings(&direct)[..], [line] if line.contains(&format!(" 2 {LOST}"))),
        "{direct}"
    );
    let shared = count("-x, --bpf-counters");
    assert_eq!(columns(&shared, &[0]), ["321"]);
    assert_eq!(warnings(&shared), [""; 0]);
}

#[test]
fn an_ordinary_user_is_told_too_in_json() {
    let folder = folder_with_set_user_id_shell();
    let _paranoid = Sysctl::set("kernel.perf_event_paranoid", "2");
    let mut command = Command::new(folder.path().join("bpfperf"));
    command.args("stat -j -e page-faults ash -c".split(' '));
    command.arg("/bin/true; ./ash -c true; true").uid(1000);
    let report = report(command.current_dir(&folder).output().unwrap());
    let [line] = warnings(&report)[..] else {
        panic!("{report}")
    };
    let object: serde_json::Value = line.parse().unwrap();
    assert!(
        object["warning"]
            .as_str()
            .unwrap()
            .starts_with(&format!("1 {LOST}"))
    );
}

#[test]
fn a_running_task_is_watched_and_a_stranger_is_not() {
    let folder = folder_with_set_user_id_shell();
    let mut shells = [(); 2].map(|()| {
        let mut shell = Command::new("ash");
        shell.args(["-c", "read line; exec ./ash -c true"]);
        shell
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap()
    });
    let id = shells[0].id();
    let counts = ["-p", "-t"].map(|flag| Background::start(&format!("-e cs {flag} {id}")));
    for shell in &mut shells {
        shell.stdin.take().unwrap().write_all(b"\n").unwrap();
        assert!(shell.wait().unwrap().success());
    }
    for report in counts.map(Background::finish) {
        assert!(
            matches!(warnings(&report)[..], [line] if line.contains(&format!(" 1 {LOST}"))),
            "{report}"
        );
    }
}

/// The allowance has room for the online CPUs alone, as on an old kernel with many spare ones.
#[rstest]
#[case::they_stay_offline(false)]
#[case::one_comes_online(true)]
fn offline_cpus_need_no_locked_memory(#[case] comes: bool) {
    let (folder, plug) = (folder_with_set_user_id_shell(), Plug::spare());
    let _paranoid = Sysctl::set("kernel.perf_event_paranoid", "2");
    let ring = 128 + rustix::param::page_size() / 1024;
    let _allowance = Sysctl::set("kernel.perf_event_mlock_kb", &ring.to_string());
    let script =
        "ulimit -l 0; exec ./bpfperf stat -e cs ash -c './ash -c true; echo; read line; true'";
    let mut command = Command::new("ash");
    command.args(["-c", script]).uid(1000).current_dir(&folder);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    if comes {
        plug.set(true);
        plug.set(false);
    }
    let report = report(child.wait_with_output().unwrap());
    assert!(report.contains(&format!(" 1 {LOST}")), "{report}");
    assert_eq!(report.contains("not all execs"), comes, "{report}");
}
