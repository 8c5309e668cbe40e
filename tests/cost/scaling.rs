//! More events than hardware counters. QEMU's cycle is a nanosecond, so the right answer is known.

use std::time::Duration;

use bpfperf::counter::Value;
use rstest::rstest;

use crate::fixtures::{Way, started};
use crate::support::{guest, pin_to};

#[rstest]
#[case::cgroup(Way::Cgroup)]
#[case::direct(Way::Direct)]
fn multiplexed_counts_are_scaled_to_the_whole_time(#[case] way: Way) {
    let cpu = guest().online.iter().last().unwrap();
    pin_to(cpu);
    // 0x11 is the architecture's own number for cycles.
    let counter = started(&["cycles,r11"; 7].join(","), &way.target());
    std::thread::sleep(Duration::from_secs(1));
    let reading = counter.read().unwrap();
    for count in reading.rows()[0].counts() {
        let amount = count.on(cpu);
        let Value::Counted(cycles) = amount.value else {
            panic!("{amount:?}");
        };
        let (whole, scaled) = (amount.enabled, Duration::from_nanos(cycles));
        assert!(amount.running < whole * 3 / 4, "{amount:?}");
        assert!(scaled.abs_diff(whole) < whole / 50, "{amount:?}");
    }
}
