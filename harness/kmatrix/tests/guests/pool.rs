//! `kmatrix pool`, and `matrix --changed`: the two ways of not starting a guest.

use rustix::process::Signal;

use crate::support::*;

/// `run` is `kmatrix run`, and `guest` prints a name that a guest keeps for as long as it lives.
fn in_pool(project: &Project, jobs: usize, script: &str) -> duct::Expression {
    let start = format!(
        "#!/bin/bash\nrun() {{ '{KMATRIX}' run --quiet \"$@\"; }}
        guest() {{ run \"$@\" -- sh -c 'test -e /tmp/id || cat /proc/sys/kernel/random/uuid >/tmp/id; cat /tmp/id'; }}
        since() {{ new=$(guest); if [ \"$new\" = \"$old\" ]; then echo \"$1: same\"; else echo \"$1: new\"; fi; old=$new; }}\n"
    );
    project.write("work", start + script);
    project.command(&format!("pool -j {jobs} -- bash work"))
}

#[test]
fn a_command_has_its_own_files_variables_and_input() {
    let project = Project::empty();
    project.write("a", "one\n");
    let script = r#"old=$(guest)
        run --copy a --env X=1 -- sh -c 'cat a; echo $X; echo spoilt >a'
        run --copy a -- sh -c 'cat a; echo "[$X]"'
        echo two >a; run --copy a -- cat a
        run -- sh -c 'test -e a || echo gone; echo made >$KMATRIX_ARTIFACTS/b'; cat kmatrix-artifacts/b
        printf 'first\nrest\n' | { run -- sh -c 'read line; echo $line'; cat; }
        mkfifo idle; exec 3<>idle; run -- true <idle; echo mine | run -- cat; echo kept >&3; head -1 <&3
        since files
        run --copy a:/etc/hosts -- cat /etc/hosts; run -- grep -c -m1 localhost /etc/hosts; since replaced
        exit 7"#;
    let expected = "one\n1\none\n[]\ntwo\ngone\nmade\nfirst\nrest\nmine\nkept\nfiles: same\ntwo\n1\nreplaced: new\n";
    finish(&in_pool(&project, 1, script))
        .exits(7)
        .prints(expected);
}

#[test]
fn a_guest_that_was_crashed_tainted_or_reshaped_is_replaced() {
    let script = r#"old=$(guest)
        for work in 'echo c >/proc/sysrq-trigger' 'echo 64 >/proc/sys/kernel/tainted' \
            'echo 0 >/sys/devices/system/cpu/cpu5/online' 'exit 3'; do
            run -- sh -c "$work"; since $?
        done
        run --topology equal -- cat /sys/devices/system/cpu/online
        run -- cat /sys/devices/system/cpu/online"#;
    let ran = finish(&in_pool(&Project::empty(), 1, script)).exits(0);
    ran.prints("123: new\n0: new\n0: new\n3: new\n0-1\n0,2,5\n");
}

/// The kernel prints its trace buffer when an address has not answered for 600 ms.
#[test]
fn a_report_after_the_last_command_fails_the_pool() {
    let project = Project::empty();
    project.write(
        "defer",
        "#!/bin/sh\ncd /sys/kernel/tracing; echo planted hard LOCKUP >trace_marker
        echo arp_error_report:dump >set_ftrace_filter
        ip link add type veth; ip link set veth0 up; ip link set veth1 up; ip addr add 192.0.2.1/24 dev veth0
        echo 200 >/proc/sys/net/ipv4/neigh/veth0/retrans_time_ms; exec bash -c 'echo >/dev/udp/192.0.2.2/9'",
    );
    // On a busy host the report can come before the command's end.
    finish(&in_pool(&project, 1, "run -- ./defer"))
        .exits(123)
        .says("planted hard LOCKUP");
}

#[test]
fn commands_run_side_by_side_and_no_guest_outlives_a_killed_pool() {
    let project = Project::empty();
    let script = "stat -c %a $KMATRIX_POOL >mode; echo $KMATRIX_POOL >folder
        for n in 1 2; do run -- sh -c 'echo up; sleep 1000' >up$n & done; wait";
    let pool = in_pool(&project, 2, script)
        .stdin_null()
        .stderr_null()
        .start()
        .unwrap();
    let is_up = |name| project.path(name).exists() && project.read(name) == "up\n";
    eventually("both run", || (is_up("up1") && is_up("up2")).then_some(()));
    let qemus = qemus_under(pool.pids()[0]);
    assert_eq!((qemus.len(), &*project.read("mode")), (2, "700\n"));
    kill(pool.pids()[0], Signal::KILL);
    eventually("the guests end", || {
        (!qemus.iter().copied().any(is_running_qemu)).then_some(())
    });
    let folder = project.read("folder");
    let late = project
        .command("run -- true")
        .env("KMATRIX_POOL", folder.trim());
    finish(&late).exits(125).says("cannot reach the pool");
    std::fs::remove_dir_all(folder.trim()).unwrap();
}

#[test]
fn only_a_clean_result_with_the_same_inputs_is_reused() {
    let project = Project::new(
        "suites:\n  a: { command: [./a] }\n  b: { command: [sh, -c, 'test $X = 1'], env: { X: 1 } }",
    );
    let reused = |flags: &str, status| {
        project.run(&format!("matrix {flags}")).exits(status);
        let tests = project.tests();
        let marked = tests.iter().filter(|test| test["reused"].is_string());
        marked.map(|test| text(&test["suite"])).collect::<String>()
    };
    project.write("a", "#!/bin/sh\nexit 0");
    assert_eq!(reused("", 0), "");
    // Written again, it is still the same file.
    project.write("a", "#!/bin/sh\nexit 0");
    assert_eq!(reused("--changed", 0), "ab");
    assert_eq!(project.outcomes(), ["a::a=pass", "b::b=pass"]);
    for format in ["text", "markdown", "html", "junit"] {
        project
            .run(&format!("report kmatrix-results --format {format}"))
            .exits(0)
            .says("reused");
    }
    assert_eq!(reused("--suite b", 0), "");
    assert_eq!(
        reused("--changed --suite b --sysctl vm.swappiness=1", 0),
        ""
    );
    project.write("a", "#!/bin/sh\nexit 1");
    assert_eq!([reused("--changed", 1), reused("--changed", 1)], ["b", "b"]);
    project.write(
        "matrix.yaml",
        project.read("matrix.yaml").replace("X: 1", "X: 2"),
    );
    assert_eq!(reused("--changed --suite b", 1), "");
}
