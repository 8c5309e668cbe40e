//! `kmatrix run` behaves like a local command.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStringExt;

use rstest::rstest;
use rustix::process::Signal;

use crate::support::*;

#[rstest]
#[case("exit 22", 22)]
#[case("exit 255", 255)]
#[case("kill -9 $$", 137)]
fn the_status_is_the_commands(#[case] script: &str, #[case] status: i32) {
    let ran = Project::empty().shell("", script).exits(status).prints("");
    assert_eq!(ran.stderr, "");
}

#[test]
fn a_command_that_cannot_start_says_why() {
    let project = Project::empty();
    project
        .run("run -- no-such-command")
        .exits(127)
        .says("no-such-command: command not found");
    project
        .run("run -- ./absent")
        .exits(127)
        .says("./absent: command not found");
    let foreign = finish(&project.program(KMATRIX, ["run", "--arch", FOREIGN, "--", KMATRIX]));
    foreign.exits(126).says(&format!(
        "it is built for {HOST}, and the guest is {FOREIGN}"
    ));
    project.write("plain", "text");
    project
        .run("run -- ./plain")
        .exits(126)
        .says("Permission denied");
    project.write("dos.sh", "#!/bin/sh\r\ntrue\r\n");
    project.run("run -- ./dos.sh").exits(126).says("CRLF");
    project.write("orphan", "#!/no/such/shell\n");
    project
        .run("run -- ./orphan")
        .exits(126)
        .says("its interpreter is not in the guest");
}

#[test]
fn its_own_failures_are_125() {
    let project = Project::empty();
    project.run("run --no-such-flag -- true").exits(125);
    project
        .run("run --kernel 6.21 -- true")
        .exits(125)
        .says("did you mean `6.");
    project
        .run("run --copy absent -- true")
        .exits(125)
        .says("cannot copy absent");
    project
        .run("run --sysctl no.such=1 -- true")
        .exits(125)
        .says("sysctl no.such");
}

#[rstest]
fn a_panic_is_123_with_its_text(#[values(HOST, FOREIGN)] arch: &str) {
    let ran = Project::empty().shell(&format!("--arch {arch}"), "echo c > /proc/sysrq-trigger");
    ran.exits(123)
        .prints("")
        .says("Kernel panic - not syncing: sysrq triggered crash");
}

#[rstest]
fn a_warning_is_123_though_the_command_succeeds(
    #[values("5.10", "7.2")] kernel: &str,
    #[values(HOST, FOREIGN)] arch: &str,
) {
    let ran = Project::empty().shell(
        &format!("--kernel {kernel} --arch {arch}"),
        &format!("{WARN} && echo fine"),
    );
    ran.exits(123)
        .prints("fine\n")
        .says("kernel splat: WARNING: ")
        .says("ext4_handle_error");
}

#[test]
fn a_timeout_is_124() {
    Project::empty()
        .run("run --timeout 2s -- sleep 600")
        .exits(124)
        .says("no end within 2s");
}

#[test]
fn arguments_arrive_byte_for_byte() {
    let arguments: [&[u8]; 7] = [
        b"'a' \"b\"",
        b"$x",
        b"two\nlines",
        b" spaced  out ",
        b"\xff\xfe",
        b"",
        &vec![b'x'; 64 << 10],
    ];
    let words = ["run", "--", "printf", r"%s\0"].map(OsString::from);
    let words = words
        .into_iter()
        .chain(arguments.map(|bytes| OsString::from_vec(bytes.into())));
    let printed = capture(&Project::empty().program(KMATRIX, words)).stdout;
    assert!(printed == arguments.map(|bytes| [bytes, b"\0"].concat()).concat());
}

#[test]
fn binary_input_comes_back_and_ends() {
    let data: Vec<u8> = (0..3_000_000_u32)
        .map(|n| n.wrapping_mul(2_654_435_761).to_be_bytes()[0])
        .collect();
    let project = Project::empty();
    let output = capture(&project.command("run -- cat").stdin_bytes(data.clone()));
    assert!(output.status.success() && output.stdout == data);
    // A command that stops reading must not hang the feed.
    finish(
        &project
            .command("run -- sh -c 'exec <&-; sleep 1; echo done'")
            .stdin_bytes(data),
    )
    .exits(0)
    .prints("done\n");
}

#[rstest]
#[case::a_file("exec <list")]
#[case::a_pipe("exec < <(cat list)")]
fn only_the_input_that_the_command_read_is_taken(#[case] redirection: &str) {
    let project = Project::empty();
    project.write("list", format!("one\ntwo\n{}three\n", "x".repeat(100_000)));
    let script = format!(
        "{redirection}; \"$0\" run -- true; \"$0\" run -- sh -c 'read a; echo $a'; read b; echo $b
        \"$0\" run -- dd bs=1000 count=100 iflag=fullblock of=/dev/null status=none; cat"
    );
    finish(&project.program("bash", ["-c", &script, KMATRIX]))
        .exits(0)
        .prints("one\ntwo\nthree\n");
}

#[test]
fn a_sysctl_may_load_a_module() {
    let name = "net/ipv4/tcp_congestion_control";
    let ran = Project::empty().run(&format!("run --sysctl {name}=bbr -- cat /proc/sys/{name}"));
    ran.exits(0).prints("bbr\n");
}

#[test]
fn limits_hold_for_sums_and_pipes_and_a_large_copy_below_them_works() {
    let project = Project::empty();
    for (name, mebibytes) in [("a", 5000), ("b", 5000), ("c", 600)] {
        std::fs::File::create(project.path(name))
            .unwrap()
            .set_len(mebibytes << 20)
            .unwrap();
    }
    project
        .run("run --copy a --copy b -- true")
        .exits(125)
        .says("limit of 8 GiB");
    project
        .run("run --copy c --memory 512M --launcher virtme-ng -- true")
        .exits(125)
        .says("files take 600 MiB");
    project
        .run("run --copy c -- stat -c %s c")
        .exits(0)
        .prints("629145600\n");
    let endless = "yes '# x' | \"$0\" plan --file /dev/stdin";
    finish(&project.program("sh", ["-c", endless, KMATRIX]))
        .exits(2)
        .says("limit of 4 MiB");
}

#[rstest]
fn no_input_is_no_hang(#[values("<&-", "</dev/null")] redirection: &str) {
    let script = format!("setsid --wait \"$0\" run -- sh -c 'cat; echo end' {redirection}");
    finish(&Project::empty().program("sh", ["-c", &script, KMATRIX]))
        .exits(0)
        .prints("end\n");
}

#[test]
fn streams_stay_apart_and_lookalikes_are_just_output() {
    let script = "echo out; echo err >&2; echo path >/dev/stdout; echo errpath >/dev/stderr
        echo 'Kernel panic - not syncing: x' | tee /dev/console /dev/kmsg; echo '<0>WARNING: CPU: 0' >/dev/kmsg
        echo 'kmatrix-agent: gone' | tee /dev/console";
    let ran = Project::empty()
        .shell("", script)
        .exits(0)
        .prints("out\npath\nKernel panic - not syncing: x\nkmatrix-agent: gone\n");
    assert_eq!(ran.stderr, "err\nerrpath\n");
}

#[rstest]
fn output_comes_at_once_and_no_signal_leaves_qemu(
    #[values(Signal::INT, Signal::TERM, Signal::KILL)] signal: Signal,
) {
    let project = Project::empty();
    let running = project
        .command("run --quiet -- sh -c 'echo a; sleep 600'")
        .stdin_null()
        .reader()
        .unwrap();
    let mut line = String::new();
    BufReader::new(&running).read_line(&mut line).unwrap();
    assert_eq!(line, "a\n");
    let [qemu] = qemus_under(running.pids()[0])[..] else {
        panic!("not one QEMU")
    };
    kill(running.pids()[0], signal);
    eventually("QEMU ended", || (!is_running_qemu(qemu)).then_some(()));
}

#[test]
fn a_million_lines_arrive_on_one_core() {
    let core = rustix::thread::sched_getcpu().to_string();
    let ran = finish(&Project::empty().program(
        "taskset",
        ["--cpu-list", &core, KMATRIX, "run", "--", "seq", "1000000"],
    ))
    .exits(0);
    assert!(
        ran.stdout
            .lines()
            .map(|line| line.parse::<u32>().unwrap())
            .eq(1..=1_000_000)
    );
}

#[test]
fn endless_output_ends_with_its_reader() {
    let pipeline = "set -o pipefail; \"$0\" run --quiet -- yes | head -1";
    let ran = finish(&Project::empty().program("bash", ["-c", pipeline, KMATRIX]))
        .exits(141)
        .prints("y\n");
    assert_eq!(ran.stderr, "");
}

#[test]
fn background_processes_are_neither_awaited_nor_left_as_zombies() {
    let script =
        "(sleep 0 & echo $! >/tmp/orphan); while [ -e /proc/$(cat /tmp/orphan) ]; do :; done
        setsid sleep 600 & sleep 600 & echo done";
    Project::empty()
        .shell("--timeout 2m", script)
        .exits(0)
        .prints("done\n");
}

#[test]
fn the_guest_is_furnished() {
    let script = "cut -d' ' -f2,3 /proc/mounts | grep -cxE '/proc proc|/sys sysfs|/tmp tmpfs|.*tracefs|.*debugfs|.* bpf|.*cgroup2'
        id -u; cat /sys/class/net/lo/flags; ls -d /sys/class/net/e* 2>/dev/null; ls /bin/busybox; echo $KMATRIX_CELL $KMATRIX_POSSIBLE $KMATRIX_ONLINE
        echo 1 >/sys/devices/system/cpu/cpu${KMATRIX_HOTPLUG%%[-,]*}/online; cat /sys/devices/system/cpu/online";
    for arch in [HOST, FOREIGN] {
        let expected = format!("7\n0\n0x9\n/bin/busybox\n6.12/{arch}/hole 0-7 0,2,5\n0-2,5\n");
        Project::empty()
            .shell(&format!("--arch {arch}"), script)
            .exits(0)
            .prints(&expected);
    }
}

#[test]
fn a_host_program_that_the_guest_lacks_is_borrowed() {
    let on_host = finish(&Project::empty().program("git", ["--version"]))
        .exits(0)
        .stdout;
    Project::empty()
        .run("run -- git --version")
        .exits(0)
        .prints(&on_host);
}

#[test]
fn running_out_of_memory_is_said() {
    // The kernel grants any request below its total, and always has more than 1 MiB in use.
    let ran = Project::empty().shell(
        "",
        "read _ total _ </proc/meminfo; exec dd if=/dev/zero of=/dev/null bs=$((total - 1024))k count=1",
    );
    ran.exits(137).says("the guest ran out of memory");
}

#[test]
fn files_go_in_and_artifacts_come_back() {
    let project = Project::empty();
    project.write("data/deep/one", "1");
    project.write("two", "2");
    let script = "cat data/deep/one /etc/renamed /opt/two; mkdir $KMATRIX_ARTIFACTS/a; echo made >$KMATRIX_ARTIFACTS/a/b
        ln -s /etc/passwd $KMATRIX_ARTIFACTS/link; echo changed >data/deep/one";
    project
        .shell(
            "--copy data --copy two:/etc/renamed --copy two:/opt/",
            script,
        )
        .exits(0)
        .prints("122");
    assert_eq!(project.read("kmatrix-artifacts/a/b"), "made\n");
    assert!(
        project
            .path("kmatrix-artifacts/link")
            .symlink_metadata()
            .is_err()
    );
    assert_eq!(project.read("data/deep/one"), "1");
}

#[rstest]
fn a_package_comes_with_its_dependencies_and_wins_over_busybox(
    #[values(HOST, FOREIGN)] arch: &str,
) {
    let ran = Project::empty().shell(
        &format!("--arch {arch} --package bookworm/sed"),
        "sed --version | head -1",
    );
    ran.exits(0).prints("sed (GNU sed) 4.9\n");
}

#[test]
fn settings_reach_the_guest() {
    let flags = "--memory 1G --kernel-arg planted=1 --sysctl kernel.hostname=box --env A=b=c --qemu-arg -device --qemu-arg virtio-rng-pci";
    let script = "awk '/MemTotal/ { print int($2 / 900000) }' /proc/meminfo; grep -o planted=1 /proc/cmdline; hostname; echo $A
        ls /sys/bus/virtio/devices | wc -l";
    Project::empty()
        .shell(flags, script)
        .exits(0)
        .prints("1\nplanted=1\nbox\nb=c\n2\n");
}

#[test]
fn several_cells_are_compared() {
    let project = Project::empty();
    let script = "cmp -s /sys/devices/system/cpu/possible /sys/devices/system/cpu/online && echo same || { echo differs; exit 3; }";
    let expected = format!(
        "== exit status 0 in 6.12/{HOST}/equal\n  | same\n\
         == exit status 3 in 6.12/{HOST}/hole, 6.12/{HOST}/custom\n  | differs\n\
         The 3 cells give 2 different results.\n"
    );
    project
        .shell("--topology equal,hole --possible 0-7 --online 0", script)
        .exits(3)
        .prints(&expected);
}

#[test]
fn a_debugger_can_attach() {
    use std::io::Write;
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let project = Project::empty();
    let running = project
        .command(&format!("run --gdb={port} -- sh -c 'echo; sleep 600'"))
        .stdin_null()
        .stderr_null()
        .reader()
        .unwrap();
    (&running).read_exact(&mut [0]).unwrap();
    let mut stub = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    // Asks why the target stopped. `T` starts the answer.
    stub.write_all(b"+$?#3f").unwrap();
    let mut answer = Vec::new();
    BufReader::new(stub).read_until(b'#', &mut answer).unwrap();
    running.kill().unwrap();
    assert!(
        String::from_utf8_lossy(&answer).contains("$T0"),
        "{answer:?}"
    );
}
