//! `stat`'s groups, terms, filters, repeats and ways of splitting.

use rstest::rstest;

use crate::Bench;
use crate::counting::{CALLS, RETURNS, call, quota, script};
use crate::service::during;
use crate::support::guest;

fn columns(lines: &[String], count: usize) -> Vec<String> {
    let rows = lines.iter().filter(|line| !line.starts_with('#'));
    rows.map(|line| line.split(';').take(count).collect::<Vec<_>>().join(" "))
        .collect()
}

fn workload() -> String {
    let online = guest().online;
    let on = |cpu| format!("taskset -c {cpu} ash -c '{}'\n", script(quota(cpu)));
    online.iter().map(on).collect::<Vec<_>>().concat()
        + "dd if=/dev/zero of=/dev/null bs=77 count=9 2>/dev/null"
}

/// `ID` is the number of the tracepoint that the workload fires.
#[rstest]
#[case::group("-e '{CALLS,RETURNS}'", 3)]
#[case::group_on_cpus("-a -e '{CALLS,RETURNS}'", 3)]
#[case::terms("-e tracepoint/config=ID,name=calls/", 3)]
#[case::filter("-e syscalls:sys_enter_write --filter 'count == 77' -e CALLS", 3)]
#[case::filter_on_cpus("-a -e syscalls:sys_enter_write --filter 'count == 77'", 3)]
#[case::repeat("-r 3 -e CALLS", 4)]
#[case::per_core("-a --per-core -e CALLS", 5)]
#[case::per_socket("-a --per-socket -e CALLS", 5)]
fn counts_equal_perfs(#[case] flags: &str, #[case] compared: usize) {
    let bench = Bench::new();
    std::fs::write(bench.0.path().join("work"), workload()).unwrap();
    let id = bench.run("cat /sys/kernel/tracing/events/syscalls/sys_enter_times/id");
    let flags = flags
        .replace("CALLS", CALLS)
        .replace("RETURNS", RETURNS)
        .replace("ID", id.trim());
    let [ours, perfs] = bench.both(&format!("$TOOL stat -x';' {flags} -- ash work 2>&1"));
    assert_eq!(columns(&ours, compared), columns(&perfs, compared));
    assert!(
        !ours.is_empty()
            && ours
                .iter()
                .all(|line| !line.contains("<not") && !line.starts_with("0;")),
        "{ours:#?}"
    );
}

#[test]
fn a_groups_events_run_for_the_same_time() {
    let bench = Bench::new();
    let text = bench.run("$BPFPERF stat -x';' -t $PPID -e '{task-clock,cs,faults}' -- sleep 0.1 2>&1 >/dev/null; $BPFPERF stat -x';' -e '{task-clock,cs,faults}' -- true 2>&1");
    let times: Vec<_> = text
        .lines()
        .map(|line| line.split(';').nth(3).unwrap())
        .collect();
    assert_eq!(times, [[times[0]; 3], [times[3]; 3]].concat());
}

#[test]
fn a_repeat_has_the_mean_and_its_error() {
    let bench = Bench::new();
    // The runs make 10, 20 and 30 calls. Their standard deviation is 10, which is 28.87% of 20 × √3.
    let work = format!(
        "echo >>runs; for run in $(seq $(wc -l <runs)); do {}; done; exit 3",
        script(10)
    );
    let text = bench.run(&format!(
        "$BPFPERF stat -r 3 -e {CALLS} -- ash -c '{work}' 2>&1; echo status $?"
    ));
    let lines = crate::lines(&text);
    assert!(
        lines[0].ends_with("(3 runs):") && lines[3] == "status 3",
        "{text}"
    );
    assert_eq!(lines[1], format!("20 {CALLS} ( +- 28.87% )"));
}

#[test]
fn a_delay_leaves_out_the_start_and_the_duration() {
    let bench = Bench::new();
    let work = format!("{}; sleep 4; {}", script(7), script(11));
    let text = bench.run(&format!(
        "$BPFPERF stat -x';' -D 3000 -e {CALLS},duration_time -- ash -c '{work}' 2>&1"
    ));
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split(';').collect()).collect();
    assert_eq!(
        (rows[0][0], &rows[1][1..3]),
        ("11", &["ns", "duration_time"][..])
    );
    assert!(rows[1][0].parse::<u64>().unwrap() > 900_000_000, "{text}");
}

#[test]
fn details_and_aliases_are_perfs() {
    let bench = Bench::new();
    let names = |lines: Vec<String>| {
        lines
            .iter()
            .filter_map(|line| Some(line.split(';').nth(2)?.to_owned()))
            .collect::<Vec<_>>()
    };
    let [ours, perfs] = bench
        .both("$TOOL stat -x';' -e cs -ddd -- true 2>&1")
        .map(names);
    assert_eq!(ours, perfs);
    // x86 has the time-stamp counter, and arm64 a PMU.
    let alias = if cfg!(target_arch = "x86_64") {
        "msr/tsc/"
    } else {
        "cpu_cycles"
    };
    let text = bench.run(&format!("$BPFPERF stat -x';' -e {alias} -- true 2>&1"));
    assert!(
        text.split(';').next().unwrap().parse::<u64>().unwrap() > 0,
        "{text}"
    );
}

#[test]
fn each_thread_has_its_own_line() {
    let (bench, pid) = (Bench::new(), std::process::id());
    let (ask, asked) = std::sync::mpsc::channel();
    let (tell, told) = std::sync::mpsc::channel();
    let worker = std::thread::Builder::new().name("worker".into());
    let worker = worker.spawn(move || {
        tell.send(rustix::thread::gettid().as_raw_pid()).unwrap();
        call(asked.recv().unwrap());
    });
    let tid = told.recv().unwrap();
    during(
        &bench,
        &format!("$BPFPERF stat -x';' --per-thread -p {pid} -e {CALLS} -o counts"),
        || {
            call(5);
            ask.send(8).unwrap();
            worker.unwrap().join().unwrap();
        },
    );
    let counts = bench.run("cat counts");
    let own = rustix::thread::gettid().as_raw_pid();
    assert!(
        counts.contains(&format!("\nworker-{tid};8;;{CALLS};"))
            && counts.contains(&format!("-{own};5;;")),
        "{counts}"
    );
}

#[rstest]
#[case(
    "stat -e syscalls:sys_enter_write --filter 'nonsense > 1' true",
    "refuses the filter"
)]
#[case("stat -e cs --filter 'a > 1' true", "is for tracepoints")]
#[case(
    "stat --bpf-counters -e '{cs,faults}' true",
    "a group cannot be shared"
)]
#[case("record --call-graph lbr true", "lbr is not supported")]
#[case("record -p 999999 true", "there is no process 999999")]
fn the_rest_is_refused_by_name(#[case] line: &str, #[case] cause: &str) {
    let said = Bench::new().run(&format!("! $BPFPERF {line} 2>&1"));
    assert!(said.contains(cause), "{said}");
}
