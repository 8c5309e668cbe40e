//! Recording a process that is running already: this one.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, mpsc};
use std::{fs, process, thread};

use rstest::rstest;

use crate::counting::{CALLS, call, on_each};
use crate::support::{eventually, guest};
use crate::{Bench, lines};

fn tid() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}

/// Does `work` on this thread while `record`, a command line without its command, is recording.
#[inline(never)]
pub fn during<T>(bench: &Bench, record: &str, work: impl FnOnce() -> T) -> T {
    bench.run("rm -f started; mkfifo gate");
    thread::scope(|scope| {
        let recorder =
            scope.spawn(|| bench.run(&format!("{record} -- sh -c ': >started; cat gate'")));
        eventually("the recording starts", || {
            bench.0.path().join("started").exists() || recorder.is_finished()
        });
        assert!(!recorder.is_finished());
        let result = work();
        fs::write(bench.0.path().join("gate"), "").unwrap();
        fs::remove_file(bench.0.path().join("gate")).unwrap();
        result
    })
}

/// The samples of each thread, as perf reads them.
fn by_thread(bench: &Bench) -> BTreeMap<i32, u64> {
    let mut counts = BTreeMap::new();
    for line in lines(&bench.run("$PERF script -i perf.data -F tid")) {
        *counts.entry(line.parse().unwrap()).or_default() += 1;
    }
    counts
}

#[rstest]
fn a_process_has_its_later_threads_and_a_thread_is_alone(#[values(false, true)] whole: bool) {
    let bench = Bench::new();
    let target = if whole {
        format!("-p {}", process::id())
    } else {
        format!("-t {}", tid())
    };
    let work = || (tid(), on_each(&guest().allowed, call).values().sum::<u64>());
    let (own, later) = during(
        &bench,
        &format!("$BPFPERF record -N -e {CALLS} {target}"),
        || (work(), thread::spawn(work).join().unwrap()),
    );
    assert_eq!(
        by_thread(&bench),
        [own].into_iter().chain(whole.then_some(later)).collect()
    );
}

/// Such a thread can have inherited events, events of its own, both, or at first none.
#[test]
fn threads_that_start_while_the_recorder_does_are_recorded_once() {
    let (bench, started) = (Bench::new(), AtomicBool::new(false));
    let (go, (tell, told)) = (std::sync::RwLock::new(()), mpsc::channel());
    let (closed, ready) = (go.write().unwrap(), Barrier::new(2));
    let mut expected = BTreeMap::new();
    thread::scope(|scope| {
        let spawner = scope.spawn(|| {
            let mut threads = 0;
            ready.wait();
            while !started.load(Ordering::Relaxed) && threads < 150 {
                scope.spawn(|| {
                    drop(go.read());
                    call(3);
                    tell.send(tid()).unwrap();
                });
                threads += 1;
                thread::sleep(std::time::Duration::from_millis(10));
            }
            threads
        });
        ready.wait();
        during(
            &bench,
            &format!("$BPFPERF record -N -e {CALLS} -p {}", process::id()),
            || {
                started.store(true, Ordering::Relaxed);
                let threads = spawner.join().unwrap();
                drop(closed);
                expected.extend(told.iter().take(threads).map(|tid| (tid, 3)));
            },
        );
    });
    assert_eq!(by_thread(&bench), expected);
}

#[inline(never)]
fn descend(depth: u32) {
    let frame = black_box([0u8; 512]);
    if depth == 0 {
        call(5);
    } else {
        descend(depth - 1);
    }
    black_box(frame);
}

#[inline(never)]
fn dive() {
    descend(6);
    // Otherwise that would be a jump, which leaves no frame.
    black_box(());
}

/// Rust keeps no frame pointer on x86-64, and neither does the C library.
#[rstest]
fn dwarf_finds_every_caller(#[values("$BPFPERF", "$PERF")] recorder: &str) {
    let bench = Bench::new();
    let record = |size| {
        format!(
            "{recorder} record -N -o perf.data --call-graph dwarf,{size} -e {CALLS} -t {}",
            tid()
        )
    };
    during(&bench, &record(32768), dive);
    let folded = bench.run("$BPFPERF report -s comm -g folded,caller");
    let (own, descents) = (
        "perf_daily::service",
        "perf_daily::service::descend;".repeat(7),
    );
    let expected = format!("{own}::dive;{descents}perf_daily::counting::call;");
    let chain = folded.lines().find(|line| line.starts_with("100.00% "));
    assert!(
        chain.is_some_and(
            |chain| chain.contains(&expected) && chain.contains(&format!("{own}::during"))
        ),
        "{folded}"
    );

    during(&bench, &record(1024), dive);
    let report = bench.json("$BPFPERF report --children --json 2>/dev/null");
    assert!(
        report["warnings"][0]
            .as_str()
            .unwrap()
            .starts_with("5 call chains lack"),
        "{report}"
    );
}
