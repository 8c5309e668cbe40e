//! Cells in which each emulated CPU has a thread of its own.

use rstest::rstest;

use crate::support::*;

#[test]
fn a_parallel_cell_has_a_thread_for_each_cpu_and_reruns_as_one() {
    let project = Project::new(
        "suites: { s: { command: [false] } }
profiles: { default: { kernel: 6.12, arch: aarch64, topology: hole, parallel: all } }",
    );
    project.run("matrix --accel tcg").exits(1);
    let results = project.results();
    for (cell, suffix, threads) in [(0, "", "single"), (1, "/parallel", "multi")] {
        let (cell, id) = (
            &results["cells"][cell],
            format!("6.12/aarch64/hole{suffix}"),
        );
        assert!(text(&cell["tests"][0]["rerun"]).contains(&format!("--cell {id} ")));
        let line = cell["provenance"]["command_line"].to_string();
        assert!(line.contains(&format!("tcg,thread={threads}")), "{line}");
    }
}

/// QEMU crashes an `x86_64` guest whose kernel patches code that another CPU is running. So each of
/// these 500 starts has tracepoints turned on and off under CPUs that pass them.
#[rstest]
#[case("aarch64", "6.12", 95, 15)]
#[case("aarch64", "7.2", 260, 40)]
#[case("s390x", "6.12", 25, 5)]
#[case("ppc64le", "6.12", 25, 5)]
#[case("riscv64", "6.12", 25, 5)]
#[ignore = "starts 500 guests; `cargo xtask test soak` runs it"]
fn no_start_crashes(
    #[case] arch: &str,
    #[case] kernel: &str,
    #[case] warm: usize,
    #[case] cold: usize,
) {
    for (count, flag) in [(warm, ""), (cold, "--cold")] {
        let names = (0..count)
            .map(|number| format!("t{number}"))
            .collect::<Vec<_>>();
        let copies = names.join(": *hole, ");
        let project = Project::new(&format!(
            "x-hole: &hole {{ possible: 0-7, online: '0,2,5' }}
topologies: {{ {copies}: *hole }}
suites: {{ s: {{ command: [sh, patch.sh], files: [patch.sh] }} }}"
        ));
        project.write(
            "patch.sh",
            "set -e; for cpu in 2 5; do taskset -c $cpu dd if=/dev/zero of=/dev/null bs=1 & done
            for state in 1 0 1 0; do echo $state >/sys/kernel/tracing/events/kmem/enable; done",
        );
        let cells = format!(
            "--kernel {kernel} --arch {arch} --topology {}",
            names.join(",")
        );
        let flags = format!("--parallel --accel tcg --settle 10ms --jobs 1 {flag}");
        project.run(&format!("matrix {cells} {flags}")).exits(0);
        assert_eq!(project.outcomes(), vec!["s::s=pass"; count]);
    }
}
