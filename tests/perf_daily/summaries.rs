//! `sched map`, `sched timehist -s`, `trace -s`, `lock contention` and `verify --csv`.

use crate::counting::script;
use crate::support::guest;
use crate::{Bench, lines};

#[test]
fn the_schedulers_map_and_summary_equal_perfs() {
    let bench = Bench::new();
    bench.run(
        "$BPFPERF sched record -- sh -c 'ash -c \"/bin/sleep 0.01; /bin/sleep 0.01; true\"; true'",
    );
    // perf tells a task's name again at other times, and has other tasks before the command.
    let switches = |rows: Vec<String>| {
        rows.iter()
            .filter_map(|row| Some(row.split_once(" secs")?.0.to_owned()))
            .collect::<Vec<_>>()
    };
    let [ours, perfs] = bench.both("$TOOL sched map -i perf.data").map(switches);
    assert!(ours.len() > 10 && ours[0].contains('*'), "{ours:#?}");
    assert_eq!(ours, perfs);

    // The name, the parent, the count and the total time. perf forgets the tasks that have ended.
    let start = |row: &String| row.split(' ').take(4).collect::<Vec<_>>().join(" ");
    let [ours, perfs] = bench.both("$TOOL sched timehist -s -i perf.data");
    let is_task = |row: &&String| row.contains("] ") && !row.starts_with(':');
    assert!(perfs.iter().any(|row| is_task(&row)), "{perfs:#?}");
    for row in perfs.iter().filter(is_task) {
        assert!(
            ours.iter().any(|own| start(own) == start(row)),
            "{row} in {ours:#?}"
        );
    }
    let switches = bench.run("$PERF script -i perf.data -F event | grep -c sched_switch");
    assert!(
        ours.contains(&format!(
            "Total number of context switches: {}",
            switches.trim()
        )),
        "{switches} in {ours:#?}"
    );
    assert_eq!(
        ours.iter().filter(|row| row.starts_with("sleep[")).count(),
        2
    );
}

#[test]
fn a_traces_summary_has_each_call_and_error() {
    let bench = Bench::new();
    let work = format!("{}; cd /missing; cd /; cd /missing; true", script(25));
    let text = bench.run(&format!(
        "$BPFPERF trace -s -e times,chdir -o - -- ash -c '{work}' 2>/dev/null"
    ));
    let has = |start: &str| lines(&text).iter().any(|line| line.starts_with(start));
    assert!(
        has("times 25 0 ") && has("chdir 3 2 ") && text.contains("), 56 events, 100.0%"),
        "{text}"
    );
    assert!(!text.contains("chdir("), "{text}");
}

#[test]
fn lock_contention_is_lock() {
    guest();
    let report = Bench::new().json("$BPFPERF lock contention -ab -j -- true");
    assert_eq!(report["tool"], "lock");
}

#[test]
fn verify_writes_a_row_for_each_program_and_broken_file() {
    let bench = Bench::new();
    let object = include_bytes!(concat!(env!("OUT_DIR"), "/tests/layered.bpf.o"));
    std::fs::write(bench.0.path().join("a,b.o"), object).unwrap();
    let text = bench.run(": >=c.o; ! $BPFPERF verify --csv a,b.o =c.o");
    let rows: Vec<_> = text.lines().collect();
    assert_eq!(
        rows[0],
        "file_name,prog_name,verdict,total_insns,total_states,peak_states,message"
    );
    // It sets a register and returns.
    assert!(
        rows.contains(&"\"a,b.o\",single_function,success,2,0,0,"),
        "{text}"
    );
    assert!(
        rows.last().unwrap().starts_with("'=c.o,,failure,,,,"),
        "{text}"
    );
}
