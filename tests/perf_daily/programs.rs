//! What BPF programs cost: `top`, `list`, and source lines.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use libbpf_rs::{ProgramInput, ProgramMut};
use rstest::rstest;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, tcgetattr};
use serde_json::Value;

use crate::fixtures::{self, ENTRY};
use crate::service::during;
use crate::support::bpfperf;
use crate::{Bench, lines};

fn run(program: &ProgramMut<'_>, repeat: u32) {
    let input = ProgramInput {
        data_in: Some(&[0; 64]),
        repeat,
        ..Default::default()
    };
    program.test_run(input).unwrap();
}

/// The kernel's own count, which moves only while its statistics are on.
fn counted_runs(program: &ProgramMut<'_>) -> String {
    use std::os::fd::{AsFd, AsRawFd};
    let info =
        fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd())).unwrap();
    info.lines()
        .find_map(|line| line.strip_prefix("run_cnt:"))
        .unwrap()
        .trim()
        .to_owned()
}

#[test]
fn top_counts_each_run_and_its_events_and_lets_go() {
    let mut top = bpfperf();
    let object = fixtures::load_layered();
    let (entry, idle) = (
        fixtures::program(&object, ENTRY),
        fixtures::program(&object, "single_function"),
    );
    top.args("top -j -d 0.2 -e cpu-clock,page-faults".split(' '));
    let mut top = top.stdout(Stdio::piped()).spawn().unwrap();
    let output = BufReader::new(top.stdout.take().unwrap()).lines();
    let mut intervals = output.map(|line| {
        line.unwrap().parse::<Value>().unwrap()["programs"]
            .as_array()
            .unwrap()
            .clone()
    });
    let row = |rows: &[Value], id: u32| rows.iter().find(|row| row["id"] == id).cloned();
    let (id, idle_id) = (fixtures::identity(&entry).0, fixtures::identity(&idle).0);

    let first = intervals.next().unwrap();
    assert_eq!(first.len(), 2, "its own probes are not shown: {first:?}");
    let (mut made, mut runs, mut profiled) = (0, 0, 0);
    // An idle program loses its probes, and gets them again once it has run.
    while profiled == 0 || runs < made {
        if profiled == 0 {
            run(&entry, 1000);
            made += 1000;
        }
        let rows = intervals.next().unwrap();
        let own = row(&rows, id).unwrap();
        assert_eq!(
            (&own["name"], &own["type"]),
            (&ENTRY.into(), &"socket_filter".into())
        );
        assert_eq!(row(&rows, idle_id).unwrap()["runs"], 0);
        runs += own["runs"].as_u64().unwrap();
        if own["events"][0]["runs"].as_u64() > Some(0) {
            profiled += 1;
            assert!(own["events"][0]["per_run"].as_f64() > Some(0.0), "{own}");
            assert_eq!(
                own["events"][1]["count"], 0,
                "a socket filter has no page faults"
            );
        }
    }
    assert_eq!((runs, counted_runs(&entry)), (made, made.to_string()));
    drop(object);
    assert!(
        intervals.take(100).any(|rows| rows.is_empty()),
        "it keeps the programs loaded"
    );
    top.kill().unwrap();
    top.wait().unwrap();

    let object = fixtures::load_layered();
    let entry = fixtures::program(&object, ENTRY);
    run(&entry, 10);
    assert_eq!(counted_runs(&entry), "0");
}

#[rstest]
fn top_gives_the_terminal_back(#[values("q", "\x03", "SIGTERM")] end: &str) {
    let mut top = bpfperf();
    let _object = fixtures::load_layered();
    let mut master = File::from(
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap(),
    );
    pty::unlockpt(&master).unwrap();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = File::from(pty::ioctl_tiocgptpeer(&master, flags).unwrap());
    top.args(["top", "-d", "0.1"])
        .stdin(terminal.try_clone().unwrap());
    let mut top = top.stdout(terminal.try_clone().unwrap()).spawn().unwrap();
    let read_until = |mut master: &File, text: &str| {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            seen.push(0);
            master
                .read_exact(seen.last_chunk_mut::<1>().unwrap())
                .unwrap();
        }
    };
    let echoes = || {
        tcgetattr(&terminal)
            .unwrap()
            .local_modes
            .contains(LocalModes::ECHO | LocalModes::ICANON)
    };
    read_until(&master, "single_function");
    assert!(!echoes());
    if end == "SIGTERM" {
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&top),
            rustix::process::Signal::TERM,
        )
        .unwrap();
    } else {
        master.write_all(end.as_bytes()).unwrap();
    }
    read_until(&master, "\x1b[?25h\x1b[?1049l");
    assert!(top.wait().unwrap().success() && echoes());
}

#[test]
fn list_has_perfs_events_and_the_programs() {
    let bench = Bench::new();
    let object = fixtures::load_layered();
    let (id, tag) = fixtures::identity(fixtures::program(&object, ENTRY));
    let expected = format!(
        "{ENTRY} [BPF program {id}, socket_filter, tag {:016x}]",
        u64::from_be_bytes(tag)
    );
    assert_eq!(lines(&bench.run("$BPFPERF list Layered")), [expected]);
    let [ours, perfs] = bench.both("$TOOL list 'sched:*' | grep Tracepoint");
    assert_eq!(ours, perfs);
    bench.run(
        "$BPFPERF stat -e $($BPFPERF list hw sw cache | awk '{ printf \"%s,\", $1 }')cs -- true",
    );
}

#[rstest]
fn a_sample_in_a_program_has_its_line_after_the_unload(
    #[values("", "-o - >perf.data")] output: &str,
) {
    let bench = Bench::new();
    let object = fixtures::load_layered();
    during(
        &bench,
        &format!("$BPFPERF record -N -a -e cpu-clock:k -F 199 {output}"),
        || {
            fixtures::keep_busy(&fixtures::program(&object, ENTRY));
        },
    );
    drop(object);
    let source: Vec<_> = include_str!("../bpf/layered.bpf.c")
        .lines()
        .map(str::trim)
        .collect();
    let report = bench.json("$BPFPERF report -s symbol,srcline --json");
    let mut rows = report["events"][0]["rows"].as_array().unwrap().clone();
    rows.retain(|row| {
        row["symbol"]
            .as_str()
            .unwrap()
            .ends_with("_layered_static_part")
    });
    for line in rows.iter().map(|row| &row["line"]) {
        let number = usize::try_from(line["number"].as_u64().unwrap()).unwrap();
        assert!(
            (8..=13).contains(&number) && line["text"] == source[number - 1],
            "{line}"
        );
    }
    assert!(
        rows.iter().any(|row| row["line"]["text"] == "sink += i;"),
        "{report}"
    );
    let script = bench.run("$BPFPERF script -F ip,sym,srcline,srccode");
    assert!(
        script.contains("\n  layered.bpf.c:11\n|11       sink += i;\n"),
        "{script}"
    );
    assert!(
        bench
            .run("$PERF script -i perf.data -F ip,sym")
            .contains("_layered_static_part")
    );
}
