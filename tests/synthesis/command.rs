//! `bpfperf record` and `bpfperf report`, as users run them.

use std::io::{BufRead, BufReader};
use std::num::NonZeroU64;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, hint, thread};

use bpfperf::record::file::Body;
use bpfperf::record::{Options, Rate, Recorder, Target};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::fixtures::{self, ENTRY};
use crate::read;
use crate::support::{bpfperf, guest};

pub fn bpfperf_in(folder: &TempDir, arguments: &str) -> Command {
    let mut command = bpfperf();
    command.current_dir(folder).args(arguments.split(' '));
    // Otherwise one test would find the builds that another has kept.
    command.env("PERF_BUILDID_DIR", folder.path().join("builds"));
    command
}

#[inline(never)]
fn spin_in_user_space() {
    for round in 0..1_000_000u32 {
        hint::black_box(round);
    }
}

#[test]
fn ctrl_c_leaves_a_file_whose_report_names_bpf_kernel_and_user_code() {
    guest();
    let object = fixtures::load_layered();
    let folder = TempDir::new().unwrap();
    let arguments = "record -g -e cpu-clock,signal:signal_generate -F 250";
    let mut recorder = bpfperf_in(&folder, arguments);
    let mut recorder = recorder.stderr(Stdio::piped()).spawn().unwrap();
    let mut messages = BufReader::new(recorder.stderr.take().unwrap()).lines();
    assert!(messages.next().unwrap().unwrap().contains("Ctrl-C"));

    // The recorder ignores this one. Sending it is a sample at a known place in the kernel.
    kill_process(Pid::from_child(&recorder), Signal::WINCH).unwrap();
    fixtures::repeat_for_a_while(spin_in_user_space);
    fixtures::keep_busy(&fixtures::program(&object, ENTRY));
    kill_process(Pid::from_child(&recorder), Signal::INT).unwrap();
    assert!(recorder.wait().unwrap().success());
    // The program's name must come from the file.
    drop(object);

    let report = bpfperf_in(&folder, "report --json").output().unwrap();
    let report: Value = serde_json::from_slice(&report.stdout).unwrap();
    assert_eq!(report["warnings"], serde_json::json!([]));
    let command = rustix::thread::name().unwrap().into_string().unwrap();
    let has = |event: usize, object: &str, part_of_symbol: &str| {
        let mut rows = report["events"][event]["rows"].as_array().unwrap().iter();
        rows.any(|row| {
            let text = |key: &str| row[key].as_str().unwrap();
            (text("command"), text("object")) == (&command, object)
                && text("symbol").contains(part_of_symbol)
        })
    };
    let this_file = std::env::current_exe().unwrap();
    let this_file = this_file.file_name().unwrap().to_str().unwrap();
    let (object, symbol) = if crate::support::arch::has_jit() {
        ("[bpf]", "_layered_static_part")
    } else {
        ("[kernel.kallsyms]", "___bpf_prog_run")
    };
    assert!(has(0, object, symbol), "{report}");
    assert!(has(0, this_file, "::spin_in_user_space"), "{report}");
    assert!(has(1, "[kernel.kallsyms]", "signal"), "{report}");
}

#[test]
fn ctrl_c_during_the_set_up_runs_no_command_and_keeps_the_earlier_file() {
    const READ_IN_SET_UP: &str = "/proc/modules";
    guest();
    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("perf.data"), "earlier").unwrap();
    // With a pipe in that file's place, the set-up lasts as long as the other end is open.
    mkfifoat(CWD, path("gate"), Mode::RWXU).unwrap();
    mount_bind(path("gate"), READ_IN_SET_UP).unwrap();
    let mut recorder = bpfperf_in(&folder, "record -e cpu-clock touch ran");
    let mut recorder = recorder.spawn().unwrap();
    let gate = fs::File::options().write(true).open(path("gate")).unwrap();
    unmount(READ_IN_SET_UP, UnmountFlags::DETACH).unwrap();
    kill_process(Pid::from_child(&recorder), Signal::INT).unwrap();
    drop(gate);

    assert_eq!(recorder.wait().unwrap().code(), Some(130));
    assert_eq!(fs::read(path("perf.data")).unwrap(), b"earlier");
    let names = fs::read_dir(&folder).unwrap();
    let mut names: Vec<_> = names.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["gate", "perf.data"]);
}

#[test]
fn a_command_is_recorded_with_its_children_and_nothing_else() {
    guest();
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("perf.data"), "earlier").unwrap();
    let mut command = bpfperf_in(&folder, "record -e syscalls:sys_enter_sethostname -- sh -c");
    command.arg("hostname a; hostname b; hostname c; exit 3");
    let mut child = command.spawn().unwrap();
    let status = loop {
        rustix::system::sethostname(b"stranger").unwrap();
        thread::sleep(Duration::from_millis(20));
        if let Some(status) = child.try_wait().unwrap() {
            break status;
        }
    };
    assert_eq!(status.code(), Some(3));
    let sampled = |origin: bpfperf::record::file::Origin, body: &Body<'_>| {
        matches!(body, Body::Sample(_)).then_some(origin.pid)
    };
    let (mut pids, warnings) = read(&folder, sampled);
    assert_eq!((pids.len(), warnings), (3, vec![]));
    pids.dedup();
    assert_eq!(pids.len(), 3);
    assert_eq!(
        fs::read(folder.path().join("perf.data.old")).unwrap(),
        b"earlier"
    );
}

#[test]
fn a_set_user_id_program_is_recorded_or_named_as_missing() {
    let folder = crate::counting::folder_with_set_user_id_shell();
    let lost = r#"2 tasks and their children were not recorded after their exec of "ash""#;
    for (flag, samples) in [("-q", 1), ("-a", 3)] {
        let arguments = format!("record {flag} -e {} ash -c", crate::counting::CALLS);
        let mut command = bpfperf_in(&folder, &arguments);
        command.arg("times; ./ash -c times; ./ash -c times; /bin/true; true");
        let said = crate::counting::report(command.output().unwrap());
        let report = bpfperf_in(&folder, "report --json").output().unwrap();
        let report: Value = serde_json::from_slice(&report.stdout).unwrap();
        assert_eq!(report["events"][0]["samples"], samples);
        let warnings = report["warnings"].as_array().unwrap().iter();
        let repeated = warnings.filter(|warning| warning.as_str().unwrap().contains(lost));
        let expected = usize::from(samples < 3);
        assert_eq!(
            [said.matches(lost).count(), repeated.count()],
            [expected; 2],
            "{said}"
        );
    }
}

#[test]
fn a_program_that_is_replaced_is_not_named_after_its_successor() {
    guest();
    let folder = TempDir::new().unwrap();
    let program = folder.path().join("program");
    let mut options = Options::new(vec!["page-faults:u".parse().unwrap()], Target::System);
    options.rate = Some(Rate::Period(NonZeroU64::MIN));
    let mut recorder = Recorder::start(&options, folder.path().join("perf.data")).unwrap();
    let mut pids = Vec::new();
    for build in ["/bin/busybox", crate::support::BPFPERF] {
        let _ = fs::remove_file(&program);
        fs::copy(build, &program).unwrap();
        crate::tiny_elf::let_the_clock_move();
        let mut child = Command::new(&program).arg("--version").spawn().unwrap();
        pids.push(child.id());
        child.wait().unwrap();
        recorder.poll(None).unwrap();
    }
    recorder.finish().unwrap();

    let (own_ids, _) = read(&folder, |_, body| match body {
        Body::Mapping(m) if m.path == program => Some((m.pid, m.build_id.clone()?)),
        _ => None,
    });
    assert_eq!([own_ids[0].0, own_ids[1].0][..], pids);
    assert_ne!(own_ids[0].1, own_ids[1].1);
    let report = bpfperf_in(&folder, "report").output().unwrap();
    let [rows, warnings] = [report.stdout, report.stderr].map(|t| String::from_utf8(t).unwrap());
    assert!(warnings.contains(program.to_str().unwrap()), "{warnings}");
    assert!(rows.contains("clap_builder::"), "{rows}");
}

#[test]
fn an_ordinary_user_records_user_space_and_is_told_what_is_missing() {
    const SYSCTL: &str = "/proc/sys/kernel/perf_event_paranoid";
    guest();
    let folder = TempDir::new().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    let program = folder.path().join("bpfperf");
    fs::copy(crate::support::BPFPERF, &program).unwrap();
    let before = fs::read(SYSCTL).unwrap();
    fs::write(SYSCTL, "2").unwrap();
    let mut command = Command::new(program);
    command.args(["record", "-e", "page-faults", "-c", "1", "true"]);
    let output = command.current_dir(&folder).uid(1000).output().unwrap();
    fs::write(SYSCTL, before).unwrap();

    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{messages}");
    for expected in ["user space only", "BPF programs are left out", "hidden"] {
        assert!(messages.contains(expected), "{messages}");
    }
    let (in_kernel, _) = read(&folder, |_, body| match body {
        Body::Sample(sample) => Some(sample.at.kernel),
        _ => None,
    });
    assert!(!in_kernel.is_empty() && !in_kernel.contains(&true));
}
