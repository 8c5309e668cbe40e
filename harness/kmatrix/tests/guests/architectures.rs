//! The architectures that a profile has only if it names them.

use rstest::rstest;

use crate::support::*;

#[rstest]
#[case("s390x", "bookworm")]
#[case("ppc64le", "bookworm")]
#[case("riscv64", "trixie")]
#[ignore = "fetches three more QEMUs and kernels; `cargo xtask test architectures` runs it"]
fn it_has_packages_disks_a_network_and_shares(#[case] arch: &str, #[case] release: &str) {
    let project = Project::empty();
    project.write("shared/file", "from the host\n");
    let script = "set -e; uname -m; sed --version | grep -om1 GNU; stat -f -c %T /
        for disk in $KMATRIX_DISKS; do blockdev --getsize64 $disk; done
        ping -qc1 10.0.2.2 >/dev/null; modprobe dummy; test ! -d shared || cat shared/file";
    let flags = format!("--arch {arch} --package {release}/sed --disk 1G --disk 16M --network");
    let expected = format!("{arch}\nGNU\next2/ext3\n1073741824\n16777216\n");
    // The second guest comes from the first one's snapshot.
    for _ in 0..2 {
        project.shell(&flags, script).exits(0).prints(&expected);
    }
    (project.shell(&format!("{flags} --share shared"), script))
        .exits(0)
        .prints(&(expected + "from the host\n"));
}

/// Otherwise a snapshot that is taken just after a reply leaves the agent deaf.
#[test]
#[ignore = "fetches another QEMU and kernel; `cargo xtask test architectures` runs it"]
fn requests_and_replies_have_their_own_interrupts_on_ppc64le() {
    let script = "grep -o 'virtio0-.*put$' /proc/interrupts | sort -u";
    (Project::empty().shell("--arch ppc64le", script).exits(0))
        .prints("virtio0-input\nvirtio0-output\n");
}

#[rstest]
#[case("s390x", "s390x", "big")]
#[case("ppc64le", "ppc64le", "little")]
#[case("riscv64", "riscv64", "little")]
#[ignore = "fetches three more QEMUs and kernels; `cargo xtask test architectures` runs it"]
fn cargo_and_go_suites_run_and_a_crash_is_seen(
    #[case] arch: &str,
    #[case] go_arch: &str,
    #[case] endian: &str,
) {
    let project = Project::new(
        "suites:
  crash: { command: [sh, -c, 'echo c >/proc/sysrq-trigger'] }
  go: { go: {} }
  rust: { cargo: { test: order } }",
    );
    project.write("go.mod", "module example.test/m\n");
    project.write(
        "m_test.go",
        format!(
            "package m\nimport (\"runtime\"; \"testing\")
            func TestArch(t *testing.T) {{ if runtime.GOARCH != {go_arch:?} {{ t.Fail() }} }}"
        ),
    );
    project.write("Cargo.toml", "[package]\nname = 'm'\nedition = '2021'");
    project.write(
        "tests/order.rs",
        format!("#[test] fn bytes() {{ assert!(cfg!(target_endian = {endian:?})); }}"),
    );
    (project.run(&format!("matrix --arch {arch}")).exits(1)).says("sysrq triggered crash");
    assert_eq!(
        project.outcomes(),
        [
            "crash::crash=crash",
            "go::TestArch=pass",
            "rust::bytes=pass"
        ]
    );
    project
        .run(&format!("matrix --arch {arch} --suite go"))
        .exits(0);
    assert_eq!(
        project.results()["cells"][0]["provenance"]["restored"],
        true
    );
}
