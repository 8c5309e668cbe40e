//! What holds for every way of counting that needs no trampolines.

use bpfperf::counter::{Scope, Target, Value};
use bpfperf::cpu::CpuSet;
use rstest::rstest;

use crate::fixtures::{
    CALLS, Opens, RETURNS, Way, assert_nothing_beyond, by_cpu, call, first_count, on_each, open,
    quota, resources, started, times,
};
use crate::support::guest;

#[rstest]
#[case::shared_system(Way::SharedSystem)]
#[case::shared_process(Way::SharedProcess)]
#[case::shared_thread(Way::SharedThread)]
#[case::cgroup(Way::Cgroup)]
#[case::direct(Way::Direct)]
fn on_each_cpu_while_enabled_and_nothing_is_left(#[case] way: Way) {
    let online = guest().online;
    let before = resources();
    let mut counter = open(&format!("{CALLS},{RETURNS}"), &way.target());
    on_each(&online, call);
    counter.enable().unwrap();
    let work = on_each(&online, call);
    assert_eq!(by_cpu(&first_count(&counter)), work, "read while enabled");

    counter.disable().unwrap();
    on_each(&online, call);
    counter.enable().unwrap();
    on_each(&online, call);
    counter.disable().unwrap();
    on_each(&online, call);

    let reading = counter.read().unwrap();
    assert_eq!(reading.gaps(), []);
    assert_eq!(reading.rows()[0].counts().len(), 2);
    for count in reading.rows()[0].counts() {
        assert_eq!(by_cpu(count), times(2, &work), "{}", count.event());
        let total = 2 * work.values().sum::<u64>();
        assert_eq!(count.total().value, Value::Counted(total));
    }
    drop(counter);
    assert_nothing_beyond(&before);
}

#[test]
fn a_cpu_list_leaves_out_the_other_cpus() {
    let online = guest().online;
    let last = online.iter().last().unwrap();
    let scope = Scope::Cpus(CpuSet::from_iter([last]));
    // The second has the shared event opened on the other CPUs too.
    let [shared, everywhere, direct] = [
        Target::Shared(scope.clone()),
        Target::Shared(Scope::System),
        Target::Direct(scope),
    ]
    .map(|target| started(CALLS, &target));
    let work = on_each(&online, call);
    assert_eq!(by_cpu(&first_count(&everywhere)), work);
    for counter in [shared, direct] {
        let expected = [(last.get(), quota(last))].into();
        assert_eq!(by_cpu(&first_count(&counter)), expected);
    }
}

#[test]
fn events_are_opened_on_online_cpus_only() {
    let online = guest().online.count().get() as u64;
    let opens = Opens::watch();
    for (way, sets) in [(Way::Direct, 1), (Way::Cgroup, 2)] {
        let counter = started("cpu-clock", &way.target());
        assert_eq!(first_count(&counter).cpus(), guest().online);
        assert_eq!(opens.count(), sets * online, "{way:?}");
    }
}
