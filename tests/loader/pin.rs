//! Pins outlive their creator.

use bpfperf::loader::Loaded;

use crate::fixture::{Flavour, attach, count, file, pins, run};
use crate::support::bpfperf;
use crate::workload::{SEEKS, seeks_with_bystander};

#[test]
fn pins_survive_their_creator() {
    let (before, folder) = (pins(), "/sys/fs/bpf/survivor");
    let seeks = file("seeks", Flavour::Debug);
    let creator = [
        "load",
        &seeks,
        "--program=by_mode",
        "--json",
        "--pin",
        folder,
    ];
    let (created, _) = run(bpfperf().args(creator), 0);
    let created: serde_json::Value = serde_json::from_str(&created).unwrap();

    let loaded = Loaded::reopen(folder).unwrap();
    assert_eq!(created["programs"][0]["id"], loaded.programs()[0].id());
    let filter = attach(loaded);
    let kept = count(filter.events(), || seeks_with_bystander("/dev/null"));
    assert_eq!(kept, [SEEKS]);

    run(bpfperf().args(["load", "--unpin", folder]), 0);
    assert_eq!(pins(), before);
}
