//! The virtme-ng launcher, the choice of accelerator, and what the host has to have.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::process::Signal;

use crate::support::*;

#[test]
fn virtme_ng_gives_the_same_verdicts_as_qemu() {
    let project = Project::new(&format!(
        "suites:
  masks: {{ command: [cat, /sys/devices/system/cpu/possible, /sys/devices/system/cpu/online], require: ['^0-7$', '^0,2,5$'] }}
  skips: {{ command: [sh, -c, exit 77], skips: allow }}
  warns: {{ command: [./warn] }}
profiles:
  default: [{{ kernels: [6.12], arches: [{FOREIGN}], topologies: [hole], launchers: [qemu, virtme-ng] }}]"
    ));
    project.write("warn", format!("#!/bin/sh\n{WARN}"));
    project
        .run("matrix --jobs 1")
        .exits(1)
        .says("hole/virtme-ng");
    assert_eq!(
        project.outcomes(),
        [
            "masks::masks=pass",
            "skips::skips=ignored",
            "warns::warns=splat"
        ]
        .repeat(2)
    );
}

#[test]
fn under_virtme_ng_the_hosts_files_are_there_but_safe_and_a_kill_leaves_no_qemu() {
    let project = Project::empty();
    project.write("file", "from the host\n");
    let script = "sh -c 'cat file; echo changed >file; git --version; cat /proc/1/comm; sleep 600'";
    let running = project
        .command(&format!("run --quiet --launcher virtme-ng -- {script}"))
        .stdin_null()
        .reader()
        .unwrap();
    let lines: Vec<_> = BufReader::new(&running)
        .lines()
        .take(3)
        .map(Result::unwrap)
        .collect();
    assert!(
        matches!(&lines[..], [file, git, init] if file == "from the host" && git.starts_with("git version") && init != "init"),
        "{lines:?}"
    );
    assert_eq!(project.read("file"), "from the host\n");
    let [qemu] = qemus_under(running.pids()[0])[..] else {
        panic!("not one QEMU")
    };
    kill(running.pids()[0], Signal::KILL);
    eventually("QEMU ended", || (!is_running_qemu(qemu)).then_some(()));
}

#[test]
fn virtme_ng_refuses_a_kernel_without_9p() {
    let deb = kernel_package(HOST);
    let ran = finish(&Project::empty().program(
        KMATRIX,
        [
            "run",
            "--launcher=virtme-ng",
            "--kernel",
            deb.to_str().unwrap(),
            "true",
        ],
    ));
    ran.exits(125)
        .says("virtme-ng cannot boot this kernel")
        .says("CONFIG_9P_FS");
}

/// Stands in for QEMU on a host whose KVM opens but cannot run a guest.
fn broken_kvm(project: &Project) -> String {
    let real = which::which(format!("qemu-system-{HOST}")).unwrap();
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in *'-accel kvm'*) echo KVM internal error; exit 1;; esac\nexec {} \"$@\"",
        real.display()
    );
    project.write(&format!("bin/qemu-system-{HOST}"), script);
    format!(
        "{}:{}",
        project.path("bin").display(),
        std::env::var("PATH").unwrap()
    )
}

#[test]
fn without_a_working_kvm_it_emulates_and_says_so_once() {
    let project = Project::empty();
    let path = broken_kvm(&project);
    let run = |arguments| {
        finish(
            &project
                .command(arguments)
                .env("PATH", &path)
                .env_remove("KMATRIX_ACCEL"),
        )
    };
    let ran = run("run --cold --topology equal,hole -- true").exits(0);
    assert_eq!(
        ran.stderr.matches(&format!("emulating {HOST} (")).count(),
        1,
        "{}",
        ran.stderr
    );
    run("run --accel kvm -- true")
        .exits(125)
        .says("--accel kvm, but");
}

#[test]
fn doctor_names_missing_tools_for_three_distributions_and_finds_versioned_ones() {
    let project = Project::empty();
    project.write("bin/clang-9", "#!/bin/sh");
    project.write("bin/clang-14", "#!/bin/sh");
    symlink("clang-9", project.path("bin/clang-format")).unwrap();
    let without_tools = |arguments| {
        finish(
            &project
                .command(arguments)
                .env("PATH", project.path("bin"))
                .env("XDG_CONFIG_HOME", project.path("config"))
                .env_remove("KMATRIX_MIRROR"),
        )
    };
    let ran = without_tools("doctor")
        .exits(1)
        .says("bin/clang-14")
        .says("rustup target add aarch64-unknown-linux-gnu")
        .says("--save-mirror");
    ran.says("apt-get install qemu-system-x86")
        .says("dnf install qemu-system-x86-core")
        .says("pacman -S qemu-system-x86");
    without_tools("run -- true")
        .exits(125)
        .says(&format!("qemu-system-{HOST} is missing"));
    without_tools("doctor --save-mirror http://127.0.0.1:9/debian");
    assert!(
        !without_tools("doctor")
            .says("http://127.0.0.1:9/debian")
            .stdout
            .contains("--save-mirror")
    );
}

#[test]
fn an_ordinary_user_without_rust_can_run_it_whatever_the_paths() {
    let installed = Installed::new();
    let project = &installed.project;
    let long = project.path("t".repeat(200));
    std::fs::create_dir(&long).unwrap();
    for folder in [project.path(""), long.clone()] {
        std::fs::set_permissions(folder, PermissionsExt::from_mode(0o777)).unwrap();
    }
    let mirror = crate::mirror::Mirror::faithful();
    let become_nobody = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
    ];
    let prefix = if rustix::process::geteuid().is_root() {
        &become_nobody[..]
    } else {
        &[]
    };
    let words = [
        prefix,
        &[
            "./bin/kmatrix",
            "run",
            "--accel=tcg",
            "--mirror",
            &mirror.url,
            "--",
            "id",
            "-u",
        ],
    ]
    .concat();
    let command = project
        .program("env", words)
        .env("TMPDIR", long)
        .env("PATH", "/usr/bin:/bin")
        .env("KMATRIX_CACHE", installed.cache());
    finish(&command).exits(0).prints("0\n");
}
