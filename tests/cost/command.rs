//! `bpfperf cost`.

use std::fs;
use std::process::Output;

use libbpf_rs::{MapCore, MapFlags, MapHandle};

use crate::OBJECT;
use crate::support::{bpf, bpfperf, guest, pin_to};

/// Also gives what was added to the metrics file.
fn run(elf: &[u8], program: &str, data: Option<&[u8]>) -> (Output, String) {
    let folder = tempfile::tempdir().unwrap();
    let [object, input, metrics] = ["object", "input", "metrics"].map(|n| folder.path().join(n));
    fs::write(&object, elf).unwrap();
    let mut command = bpfperf();
    command.arg("cost").arg(object).args(["--prog", program]);
    if let Some(data) = data {
        fs::write(&input, data).unwrap();
        command.arg("--data").arg(input);
    }
    let output = command.env("KMATRIX_METRICS", &metrics).output().unwrap();
    (output, fs::read_to_string(metrics).unwrap_or_default())
}

fn cost(program: &str, data: Option<&[u8]>) -> u64 {
    let (output, metric) = run(OBJECT, program, data);
    assert_eq!(metric.as_bytes(), output.stdout);
    let value = metric.strip_prefix(&format!("{program}.instructions "));
    let value = value.unwrap_or_else(|| panic!("{output:?}"));
    value.trim_end().parse().unwrap()
}

#[test]
fn is_exact_on_each_cpu() {
    for cpu in &guest().online {
        pin_to(cpu);
        // Two instructions clear the register that is added to.
        assert_eq!(cost("adds_100", None), 102, "CPU {cpu}");
    }
    assert_eq!(cost("empty", None), 0);
    let longer = cost("adds_103", None);
    assert_eq!(longer, 105);
    crate::support::metric("adds_103.instructions", longer);
}

#[test]
fn follows_the_data() {
    let short = cost("depends_on_data", None);
    assert!(short > 0);
    assert_eq!(cost("depends_on_data", Some(&[1; 64])), short + 51);
}

#[test]
fn leaves_the_pinned_map_of_a_running_copy_alone() {
    const PINNED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tests/count_pinned.bpf.o"));
    guest();
    let _service = bpf::load(PINNED, &["counts_runs"]);
    let pin = "/sys/fs/bpf/service_runs";
    let (output, _) = run(PINNED, "counts_runs", None);
    assert!(output.status.success(), "{output:?}");
    let runs = MapHandle::from_pinned_path(pin).unwrap();
    fs::remove_file(pin).unwrap();
    let runs = runs.lookup(&[0; 4], MapFlags::ANY).unwrap();
    assert_eq!(runs.unwrap(), [0; 8]);
}

#[test]
fn names_what_is_wrong() {
    for (program, data, cause) in [
        ("adds", None, "has no program adds; it has: adds_100, "),
        ("depends_on_data", Some(&[0][..]), "on an input of 1 bytes"),
    ] {
        let (output, metric) = run(OBJECT, program, data);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(message.contains(cause), "{message}");
        assert_eq!((output.status.code(), &*metric), (Some(1), ""));
    }
}
