//! The replay, judged by a recording of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bpfperf::sched::{Event, Replay, Tasks, What};

use crate::handmade::{Handmade, Layout};
use crate::support::arch::is_realtime;
use crate::support::guest;
use crate::workloads::{fault_code_in, ring};
use crate::{events, fixtures, record, wakeups};

/// The scheduler charges a running thread at every tick. A longer charge means that the host did
/// not run the guest, which says nothing about the thread.
const LONGEST_TICK_NS: u64 = 10_000_000;

/// Each thread's CPU time, with no charge counted as more than `cap`.
fn cpu_times(events: &[Event], tasks: &Tasks, cap: u64) -> BTreeMap<u32, u64> {
    let mut times = BTreeMap::new();
    for event in events {
        if let What::Runtime {
            task, nanoseconds, ..
        } = event.what
        {
            *times.entry(tasks[task].tid).or_default() += nanoseconds.min(cap);
        }
    }
    times
}

#[test]
fn has_the_wakeups_and_the_cpu_time_of_the_original() {
    const LAPS: usize = 20;
    let allowed = guest().allowed;
    let cpus: Vec<_> = allowed.iter().cycle().take(3).collect();
    let _program = fixtures::load_bare(c"bystander", 1, false);
    let (original, members) = record(|| ring(&cpus, LAPS, Duration::from_millis(2)));
    let replay = Replay::read(&original.path).unwrap();
    let (again, outcome) = record(|| replay.run(Duration::MAX).unwrap());
    assert!(outcome.completed);

    let recorded_as: BTreeMap<_, _> = (outcome.tasks.iter())
        .map(|task| (task.replayed_tid.unwrap(), task.recorded_tid))
        .collect();
    let (original, again) = (events(&original.path), events(&again.path));
    let expected = wakeups(&original.0, &original.1);
    assert_eq!(expected[&(members[0], members[1])], LAPS);
    let replayed = wakeups(&again.0, &again.1).into_iter();
    let replayed = replayed.filter_map(|((by, task), count)| {
        Some(((*recorded_as.get(&by)?, *recorded_as.get(&task)?), count))
    });
    let mut replayed: BTreeMap<_, _> = replayed.collect();
    // There a spinlock sleeps, so the kernel adds a wakeup whenever it hands over an eventfd's.
    if is_realtime() {
        replayed.retain(|pair, _| expected.contains_key(pair));
        for (pair, count) in &mut replayed {
            *count = expected[pair].min(*count);
        }
    }
    assert_eq!(replayed, expected);
    let reported: u64 = outcome.tasks.iter().map(|task| task.replayed_wakeups).sum();
    assert_eq!(reported, expected.values().sum::<usize>() as u64);

    let replayed = cpu_times(&again.0, &again.1, u64::MAX).into_iter();
    let replayed: BTreeMap<_, _> =
        (replayed.filter_map(|(tid, time)| Some((*recorded_as.get(&tid)?, time)))).collect();
    let mut recorded = cpu_times(&original.0, &original.1, u64::MAX);
    recorded.remove(&0);
    assert!(
        members
            .iter()
            .all(|tid| recorded[tid] >= 2_000_000 * LAPS as u64)
    );
    // Waking and sleeping cost some time on top.
    let ticked = cpu_times(&again.0, &again.1, LONGEST_TICK_NS);
    for (thread, tid) in recorded_as.iter().filter(|entry| members.contains(entry.1)) {
        let (replayed, time) = (ticked[thread], recorded[tid]);
        assert!(
            replayed <= 2 * time + 10 * LONGEST_TICK_NS,
            "{tid}: {replayed} of {time}"
        );
    }
    for (tid, time) in recorded {
        assert!(
            replayed[&tid] * 10 >= time * 9,
            "{tid}: {} of {time}",
            replayed[&tid]
        );
    }
}

#[test]
fn a_thread_computes_as_long_as_its_task_and_no_longer() {
    const WORK: u64 = 30 * LONGEST_TICK_NS;
    guest();
    fault_code_in();
    let mut file = Handmade::new(Layout::default());
    file.charge((1, 0, 7), WORK);
    let replay = Replay::read(file.save().path()).unwrap();
    let (again, outcome) = record(|| replay.run(Duration::MAX).unwrap());

    let (events, tasks) = events(&again.path);
    let time = |cap| cpu_times(&events, &tasks, cap)[&outcome.tasks[0].replayed_tid.unwrap()];
    let (all, ticked) = (time(u64::MAX), time(LONGEST_TICK_NS));
    assert!(all >= WORK && ticked <= WORK * 3 / 2, "{all} {ticked}");
}

#[test]
fn threads_start_and_end_without_waking_each_other() {
    const TASKS: u64 = 300;
    guest();
    fault_code_in();
    let mut strangers = Handmade::new(Layout::default());
    for task in 1..=TASKS {
        strangers.charge((task, 0, task), 1);
    }
    let replay = Replay::read(strangers.save().path()).unwrap();
    let (again, outcome) = record(|| replay.run(Duration::MAX).unwrap());

    let threads = outcome.tasks.iter().map(|task| task.replayed_tid.unwrap());
    let threads: BTreeSet<_> = threads.collect();
    assert_eq!(threads.len() as u64, TASKS);
    let (events, tasks) = events(&again.path);
    let mut among_them = wakeups(&events, &tasks);
    among_them.retain(|(by, task), _| threads.contains(by) && threads.contains(task));
    assert_eq!(among_them, BTreeMap::new());
}
