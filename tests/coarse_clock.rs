//! Counting in a guest whose perf clock moves only once a jiffy, so that live events seem to stand
//! still. An unstable clock, as on a busy virtual machine, does the same now and then.

#[path = "support/counting.rs"]
mod fixtures;
mod support;

use std::fs;

use fixtures::{CALLS, Opens, Way, by_cpu, call, first_count, on_each, started};
use support::guest;

#[test]
fn a_new_sharer_leaves_the_live_events_alone() {
    let online = guest().online;
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap();
    assert!(cpus.contains(" fpu ") && !cpus.contains(" tsc "), "{cpus}");
    let user = || started(CALLS, &Way::SharedSystem.target());
    let first = user();
    let work = on_each(&online, call);

    let opens = Opens::watch();
    let _others = [(); 3].map(|()| user());
    assert_eq!(opens.count(), 0);
    assert_eq!(first.read().unwrap().gaps(), []);
    assert_eq!(by_cpu(&first_count(&first)), work);
}
