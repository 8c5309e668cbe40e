//! Filters keep exactly the calls that they choose.

use std::fs;

use bpfperf::event::Event;
use libbpf_rs::{MapCore, MapHandle};
use rstest::rstest;

use crate::fixture::{Flavour, attach, count, object, probes};
use crate::support::{guest, or_skip};
use crate::workload::{
    CALLS, FLIPS, SEEKS, epoll_calls, epoll_calls_with_bystander, overlapping_epoll_calls,
    seeks_with_bystander,
};

#[rstest]
#[case::debug(Flavour::Debug)]
#[case::legacy(Flavour::Legacy)]
fn flip_flop_keeps_56_of_111(#[case] flavour: Flavour) {
    let filter = attach(object("flip_flop", flavour).load().unwrap());
    assert_eq!(filter.events()[0].name(), "bpfperf:func");
    assert_eq!(count(filter.events(), epoll_calls_with_bystander), [FLIPS]);
    drop(filter);
    assert_eq!(probes(), "");
}

#[rstest]
#[case::debug(Flavour::Debug)]
#[case::legacy(Flavour::Legacy)]
fn flip_flop_under_every_section_name_and_prologue(#[case] flavour: Flavour) {
    let filter = attach(object("flip_flops", flavour).load().unwrap());
    let names: Vec<_> = filter.events().iter().map(Event::name).collect();
    let expected = [
        "bpfperf:libbpf_probe",
        "syscalls:sys_enter_epoll_pwait",
        "syscalls:sys_exit_epoll_pwait",
        "bpfperf:one",
        "bpfperf:three",
        "bpfperf:result",
    ];
    assert_eq!(names, expected);
    assert_eq!(
        count(filter.events(), epoll_calls_with_bystander),
        [FLIPS; 6]
    );
}

#[test]
fn argument_filter_as_written_for_perf() {
    let filter = attach(or_skip(object("seeks", Flavour::DebugLegacy).load()));
    let kept = count(filter.events(), || seeks_with_bystander("/dev/null"));
    assert_eq!(kept, [SEEKS]);
}

#[rstest]
#[case::debug(Flavour::Debug)]
#[case::legacy(Flavour::Legacy)]
fn argument_filter_keeps_28_of_222(#[case] flavour: Flavour) {
    let mut seeks = object("seeks", flavour);
    seeks.select(&["by_mode", "by_inode", "by_path"]).unwrap();
    let filter = attach(seeks.load().unwrap());
    // Two of them tell the files apart by device. /dev/zero seeks with the same function.
    let kept = count(filter.events(), || seeks_with_bystander("/dev/zero"));
    assert_eq!(kept, [SEEKS; 3]);
}

#[test]
fn an_optional_program_on_a_system_call() {
    let mut flip_flops = object("flip_flops", Flavour::Debug);
    flip_flops.select(&["optional_syscall"]).unwrap();
    let filter = attach(flip_flops.load().unwrap());
    assert_eq!(count(filter.events(), epoll_calls), [FLIPS]);
}

/// The kernel's default is two for each possible CPU, and at least ten.
#[test]
fn a_return_probe_follows_111_calls_at_once() {
    let mut flip_flops = object("flip_flops", Flavour::Debug);
    flip_flops.select(&["optional_return"]).unwrap();
    let filter = attach(flip_flops.load().unwrap());
    let returns = count(filter.events(), overlapping_epoll_calls);
    assert_eq!(returns, [CALLS as u64]);
}

#[test]
fn filters_with_one_name_stay_apart_and_leftovers_go() {
    guest();
    let definitions = "p:bpfperf/left_over null_lseek\np:someone/else null_lseek\n";
    fs::write("/sys/kernel/tracing/kprobe_events", definitions).unwrap();
    let filters = [(); 2].map(|()| attach(object("flip_flop", Flavour::Debug).load().unwrap()));
    let events = filters.each_ref().map(|filter| filter.events()[0].clone());
    assert_eq!(events[1].name(), "bpfperf:func_1");
    assert_eq!(count(&events, epoll_calls), [FLIPS; 2]);
    drop(filters);
    let left = probes();
    fs::write("/sys/kernel/tracing/kprobe_events", "").unwrap();
    assert_eq!(left, "p:someone/else null_lseek\n");
}

#[test]
fn legacy_maps_mix_with_globals_and_cover_every_cpu_id() {
    let filter = attach(object("maps", Flavour::Legacy).load().unwrap());
    epoll_calls();
    let map = |name| filter.loaded().map(name).unwrap();
    let total = map("private").lookup(&2u32.to_ne_bytes()).unwrap().unwrap();
    assert_eq!(total, (7 * CALLS as u64).to_ne_bytes());
    let events = MapHandle::from_map_id(map("per_cpu_events").id()).unwrap();
    let highest = guest().possible.iter().last().unwrap();
    assert_eq!(events.max_entries(), highest.get() + 1);
}
