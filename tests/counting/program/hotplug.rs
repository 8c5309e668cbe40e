//! CPUs that come and go while a program is profiled.

use std::time::Instant;

use super::{PRINTS, THRICE, load, runs, started, try_open};
use crate::fixtures::{Plug, by_cpu, times};
use crate::hotplug::assert_gap;
use crate::support::bpf::{program, run};
use crate::support::or_skip;

#[test]
fn a_cpu_that_comes_goes_and_returns_is_counted() {
    let object = load();
    let target = program(&object, THRICE);
    // A skip must come before the online mask is changed.
    drop(or_skip(try_open("cs", &[&target])));
    let (plug, opened) = (Plug::spare(), Instant::now());
    let counter = started(PRINTS, &[&target]);
    for round in 1..=2 {
        plug.set(true);
        assert_gap(&counter, &plug, opened);
        let work = plug.work(|quota| run(&target, quota));
        plug.set(false);

        let reading = counter.read().unwrap();
        let row = &reading.rows()[0];
        assert_eq!(runs(row), times(round, &work));
        assert_eq!(by_cpu(&row.counts()[0]), times(3 * round, &work));
    }
}
