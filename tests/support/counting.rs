//! Workloads with a known answer, and what the tests observe them with. The suites that
//! count include it as `fixtures`.
#![allow(dead_code, reason = "each suite uses a part")]

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::{fs, process};

use bpfperf::counter::{Cgroup, Count, Counter, Scope, Target};
use bpfperf::cpu::{CpuId, CpuSet};
use bpfperf::event::Event;
use libbpf_rs::query::{LinkInfoIter, ProgInfoIter};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{self, bpfperf, eventually, guest, pin_to};

/// Nothing else in a guest calls `times(2)`, and ash's builtin of that name calls it once.
pub const CALLS: &str = "syscalls:sys_enter_times";
pub const RETURNS: &str = "syscalls:sys_exit_times";

#[expect(unsafe_code, reason = "rustix has no times(2)")]
#[inline(never)]
pub fn call(times: u64) {
    for _ in 0..times {
        // SAFETY: Linux takes a null pointer here.
        unsafe { libc::times(std::ptr::null_mut()) };
    }
}

/// A command for ash that makes this many calls. bash would make none.
pub fn script(times: u64) -> String {
    format!("i=0; while [ $i -lt {times} ]; do times; i=$((i+1)); done >/dev/null")
}

/// A different amount of work for each CPU, so that no mix-up can cancel out.
pub fn quota(cpu: CpuId) -> u64 {
    20 + u64::from(cpu.get())
}

pub type ByCpu = BTreeMap<u32, u64>;

/// Moves the calling thread to each of `cpus` to do its quota, and returns what was done where.
pub fn on_each(cpus: &CpuSet, work: impl Fn(u64)) -> ByCpu {
    let done = cpus.iter().map(|cpu| {
        pin_to(cpu);
        work(quota(cpu));
        (cpu.get(), quota(cpu))
    });
    done.collect()
}

pub fn times(factor: u64, work: &ByCpu) -> ByCpu {
    work.iter().map(|(&cpu, n)| (cpu, factor * n)).collect()
}

/// The possible CPUs on which anything was counted. The total must be their sum.
#[track_caller]
pub fn by_cpu(count: &Count) -> ByCpu {
    let possible = guest().possible;
    let all = possible.iter().map(|cpu| (cpu.get(), count.on(cpu).raw));
    let counted: ByCpu = all.filter(|&(_, raw)| raw > 0).collect();
    assert_eq!(count.total().raw, counted.values().sum::<u64>());
    counted
}

pub fn first_count(counter: &Counter) -> Count {
    counter.read().unwrap().rows()[0].counts()[0].clone()
}

pub fn open(events: &str, target: &Target) -> Counter {
    guest();
    Counter::open(&Event::parse_list(events).unwrap(), target).unwrap()
}

pub fn started(events: &str, target: &Target) -> Counter {
    let mut counter = open(events, target);
    counter.enable().unwrap();
    counter
}

pub fn this_thread() -> Scope {
    Scope::Threads(vec![rustix::thread::gettid().as_raw_pid().cast_unsigned()])
}

pub fn this_process() -> Scope {
    Scope::Processes(vec![process::id()])
}

/// The ways of counting that tell CPUs apart and take in the calling thread.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    SharedSystem,
    SharedProcess,
    SharedThread,
    Cgroup,
    Direct,
}

impl Way {
    pub fn target(self) -> Target {
        guest();
        match self {
            Self::SharedSystem => Target::Shared(Scope::System),
            Self::SharedProcess => Target::Shared(this_process()),
            Self::SharedThread => Target::Shared(this_thread()),
            Self::Cgroup => Target::Cgroups(vec![Cgroup::open("/").unwrap()]),
            Self::Direct => Target::Direct(Scope::System),
        }
    }
}

/// Counts this process's calls of `perf_event_open(2)`, with plain perf events.
pub struct Opens(Counter);

impl Opens {
    pub fn watch() -> Self {
        let event = "syscalls:sys_exit_perf_event_open";
        Self(started(event, &Target::Direct(this_process())))
    }

    pub fn count(&self) -> u64 {
        first_count(&self.0).total().raw
    }
}

/// The maps are not opened. The kernel leaks a program array that is opened and closed again while
/// it is being cleared (`prog_array_map_clear`).
#[expect(unsafe_code, reason = "libbpf-rs opens each map that it lists")]
fn map_ids() -> impl Iterator<Item = u32> {
    let mut id = 0;
    std::iter::from_fn(move || {
        // SAFETY: the pointer is to a live u32.
        let status = unsafe { libbpf_rs::libbpf_sys::bpf_map_get_next_id(id, &raw mut id) };
        assert!([0, -libc::ENOENT].contains(&status), "error {status}");
        (status == 0).then_some(id)
    })
}

/// All that a counter could leave behind.
pub fn resources() -> BTreeSet<String> {
    guest();
    let programs = ProgInfoIter::default().map(|program| format!("program {}", program.id));
    let maps = map_ids().map(|id| format!("map {id}"));
    let links = LinkInfoIter::default().map(|link| format!("link {}", link.id));
    let mut all: BTreeSet<_> = programs.chain(maps).chain(links).collect();
    for folder in ["/proc/self/fd", "/proc/self/task", "/sys/fs/bpf"] {
        let entries = fs::read_dir(folder).unwrap();
        all.extend(entries.map(|entry| entry.unwrap().path().display().to_string()));
    }
    all
}

#[track_caller]
pub fn assert_nothing_beyond(before: &BTreeSet<String>) {
    let mut shown = BTreeSet::new();
    eventually("all is released", || {
        let left: BTreeSet<_> = resources().difference(before).cloned().collect();
        if left != shown {
            println!("still there: {left:?}");
            shown = left;
        }
        shown.is_empty()
    });
}

/// Puts a CPU's state back, also when the test fails.
pub struct Plug {
    pub cpu: CpuId,
    was_online: bool,
}

impl Plug {
    /// A CPU that is offline: one that has been since boot, if there is one.
    pub fn spare() -> Self {
        let machine = guest();
        // A cpuset would keep the test off it.
        let cpu = machine
            .hotplug
            .iter()
            .last()
            .filter(|_| machine.allowed == machine.online);
        let spare = cpu.map_or_else(Self::running, |cpu| Self {
            cpu,
            was_online: false,
        });
        spare.set(false);
        spare
    }

    /// The highest allowed CPU.
    pub fn running() -> Self {
        Self {
            cpu: guest().allowed.iter().last().unwrap(),
            was_online: true,
        }
    }

    pub fn set(&self, online: bool) {
        pin_to(guest().allowed.iter().next().unwrap());
        support::set_online(self.cpu, online);
    }

    /// Does the CPU's quota on it.
    pub fn work(&self, work: impl Fn(u64)) -> ByCpu {
        on_each(&CpuSet::from_iter([self.cpu]), work)
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.set(self.was_online);
    }
}

/// The path of this process's cgroup, from the root.
pub fn own_cgroup() -> String {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let home = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::"));
    home.unwrap().to_owned()
}

/// Sets a sysctl until it is dropped.
pub struct Sysctl(String, String);

impl Sysctl {
    pub fn set(name: &str, value: &str) -> Self {
        guest();
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        let old = fs::read_to_string(&path).unwrap();
        fs::write(&path, value).unwrap();
        Self(path, old)
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

/// `bpfperf stat` with these flags, which are split at spaces.
pub fn stat(flags: &str) -> Command {
    let mut command = bpfperf();
    command.arg("stat").args(flags.split_whitespace());
    command
}

/// The standard error of a command that must succeed.
#[track_caller]
pub fn report(output: Output) -> String {
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{}: {text}", output.status);
    text
}

/// The given fields of each line of `-x,` output, joined by commas again.
pub fn columns(report: &str, wanted: &[usize]) -> Vec<String> {
    let lines = report
        .lines()
        .filter(|l| !l.is_empty() && !l.starts_with('#'));
    let pick = |line: &str| {
        let fields: Vec<_> = line.split(',').collect();
        let picked: Vec<_> = wanted.iter().map(|&column| fields[column]).collect();
        picked.join(",")
    };
    lines.map(pick).collect()
}

/// A `bpfperf stat` that counts from when it is made until it is finished.
pub struct Background(Child);

impl Background {
    pub fn start(flags: &str) -> Self {
        let mut command = stat(flags);
        command.args(["ash", "-c", "echo counting; read line; true"]);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = piped.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.next().is_some(), "{:?}", child.wait_with_output());
        Self(child)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn kill(mut self) {
        self.signal(Signal::KILL);
        self.0.wait().unwrap();
    }

    pub fn finish(self) -> String {
        report(self.0.wait_with_output().unwrap())
    }
}

/// Whether sysfs lists a CPU's PMU that has one of these events.
pub fn pmu_has(events: &[&str]) -> bool {
    let mut pmus = fs::read_dir("/sys/bus/event_source/devices").unwrap();
    pmus.any(|pmu| {
        let folder = pmu.unwrap().path();
        // That of RISC-V's firmware lists none, and always counts cycles and instructions.
        folder.join("format/firmware").exists()
            || events
                .iter()
                .any(|event| folder.join("events").join(event).exists())
    })
}

pub fn has_cycles() -> bool {
    let has = pmu_has(&["cpu-cycles", "cpu_cycles"]);
    assert!(has || !cfg!(target_arch = "aarch64"), "QEMU emulates a PMU");
    has
}

/// Sets the scheduling policy of the calling thread, which its children inherit.
#[expect(unsafe_code, reason = "rustix has no sched_setscheduler(2)")]
pub fn set_policy(policy: i32, sched_priority: i32) {
    // SAFETY: the parameter is live.
    let status =
        unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) };
    assert_eq!(status, 0);
}

/// Makes a program set-user-id and set-group-id, to a user that no test runs as.
pub fn make_set_user_id(program: &std::path::Path) {
    use std::os::unix::fs::{PermissionsExt, chown};
    chown(program, Some(77), Some(77)).unwrap();
    fs::set_permissions(program, fs::Permissions::from_mode(0o6755)).unwrap();
}

/// A folder that anyone may use, with `bpfperf` and a set-user-id `ash` in it.
pub fn folder_with_set_user_id_shell() -> tempfile::TempDir {
    use std::os::unix::fs::PermissionsExt;
    guest();
    let folder = tempfile::TempDir::new().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    fs::copy(support::BPFPERF, folder.path().join("bpfperf")).unwrap();
    fs::copy("/bin/busybox", folder.path().join("ash")).unwrap();
    make_set_user_id(&folder.path().join("ash"));
    folder
}
