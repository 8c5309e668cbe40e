//! Pinning and unpinning leave nothing half done, and harm nothing that exists.

use std::fs;

use bpfperf::loader::{self, Loaded};
use libbpf_rs::ProgramHandle;
use rstest::rstest;

use crate::fixture::{Flavour, assert_contains, message, object, pins};
use crate::support::eventually;

#[test]
fn unpinning_unloads_and_spares_what_is_not_ours() {
    let folder = "/sys/fs/bpf/unpinned";
    let loaded = object("maps", Flavour::Legacy).load().unwrap();
    loaded.pin(folder).unwrap();
    let id = loaded.programs()[0].id();
    drop(loaded);
    // A name with a dot, which no pin can have.
    assert!(Loaded::reopen(folder).unwrap().map("maps.data").is_some());

    let stranger = format!("{folder}/progs/stranger");
    ProgramHandle::from_prog_id(id)
        .unwrap()
        .pin(&stranger)
        .unwrap();
    assert_contains(
        &message(&loader::unpin(folder).unwrap_err()),
        "progs/stranger",
    );
    assert_contains(
        &message(&loader::unpin("/sys/fs/bpf").unwrap_err()),
        "not a folder of bpfperf's pins",
    );
    fs::remove_file(stranger).unwrap();

    loader::unpin(folder).unwrap();
    // The kernel lets go of a removed pin after an RCU grace period.
    eventually("the program is unloaded", || {
        ProgramHandle::from_prog_id(id).is_err()
    });
}

#[rstest]
#[case::half_way(
    "unpinnable",
    Flavour::Legacy,
    "/sys/fs/bpf/half",
    "pin the map a_rather_long"
)]
#[case::wrong_file_system("maps", Flavour::Debug, "/tmp/pins", "not in a BPF file system")]
fn a_failure_leaves_nothing(
    #[case] name: &str,
    #[case] flavour: Flavour,
    #[case] folder: &str,
    #[case] cause: &str,
) {
    let before = pins();
    let error = object(name, flavour)
        .load()
        .unwrap()
        .pin(folder)
        .unwrap_err();
    assert_contains(&message(&error), cause);
    assert_eq!(pins(), before);
    assert!(!fs::exists(folder).unwrap());
}

#[test]
fn existing_pins_are_kept() {
    let folder = "/sys/fs/bpf/taken";
    let [first, second] = [(); 2].map(|()| object("flip_flop", Flavour::Debug).load().unwrap());
    first.pin(folder).unwrap();
    assert_contains(&message(&second.pin(folder).unwrap_err()), "it exists");
    let found = Loaded::reopen(folder).unwrap();
    assert_eq!(found.programs()[0].id(), first.programs()[0].id());
    loader::unpin(folder).unwrap();
}
