use std::ffi::CStr;
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use bpfperf::counter::Scope;
use bpfperf::cpu::CpuId;
use bpfperf::tools::lock::{Group, Grouping, Locks};
use libbpf_rs::query::ProgInfoIter;
use libbpf_rs::{MapCore, MapFlags, ObjectBuilder, Program};
use rustix::pipe::{SpliceFlags, splice};

use crate::common::{line_with, run, spawn, tid, tool, until_blocked_in, watching};
use crate::support::arch::is_realtime;
use crate::support::{guest, or_skip, pin_to, skip};

const HOLD: Duration = Duration::from_millis(50);

pub fn has_tracepoints() -> bool {
    fs::exists("/sys/kernel/tracing/events/lock/contention_begin").unwrap()
}

pub fn mutex_type() -> &'static str {
    if is_realtime() { "rt-mutex" } else { "mutex" }
}

/// Makes one thread on `cpu` wait for a pipe's mutex in `pipe_ioctl`, for `HOLD` or longer. A splice
/// into a full socket sleeps with that mutex.
pub fn contend(cpu: CpuId) {
    let (pipe, mut filler) = io::pipe().unwrap();
    let (mut socket, mut peer) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 1 << 14]).is_ok() {}
    // Older kernels still add spliced bytes to the last packet. One byte stays in the pipe.
    while filler.write_all(b"x").is_ok()
        && splice(&pipe, None, &socket, None, 1, SpliceFlags::empty()).is_ok()
    {}
    socket.set_nonblocking(false).unwrap();

    let source = pipe.try_clone().unwrap();
    let (holder, holding) = spawn(move || {
        splice(source, None, socket, None, 1, SpliceFlags::empty()).unwrap();
    });
    until_blocked_in(holder, libc::SYS_splice);
    let (waiter, waiting) = spawn(move || {
        pin_to(cpu);
        rustix::thread::set_name(c"waiter").unwrap();
        rustix::io::ioctl_fionread(&pipe).unwrap();
        // Exiting takes locks too.
        rustix::thread::set_name(c"done").unwrap();
    });
    until_blocked_in(waiter, libc::SYS_ioctl);
    thread::sleep(HOLD);
    peer.read_to_end(&mut Vec::new()).unwrap();
    holding.join().unwrap();
    waiting.join().unwrap();
}

#[test]
fn one_arranged_contention_on_each_cpu() {
    let tool = or_skip(Locks::start(Grouping::Caller, &watching(Scope::System)));
    let allowed = guest().allowed;
    allowed.iter().for_each(contend);
    let report = tool.finish().unwrap();

    let ours = Group::Caller(Some("pipe_ioctl".into()));
    let mut rows = report.contentions.iter();
    let row = rows.find(|row| row.group == ours && row.lock_type == mutex_type());
    let times = row.unwrap_or_else(|| panic!("{report:#?}")).times;
    assert_eq!(times.count, allowed.count().get() as u64);
    assert!(times.average() >= HOLD && times.max >= times.average());
    assert_eq!(report.losses.map_full, 0);
}

/// The workload is this test again.
#[test]
fn the_command_shows_the_wait_or_names_the_tracepoint() {
    if std::env::var_os("CONTEND").is_some() {
        return contend(guest().allowed.iter().last().unwrap());
    }
    let mut command = tool("lock -b -t -Y Mutex,rt-mutex,rwsem:w -o /tmp/locks");
    command.arg(std::env::current_exe().unwrap());
    command.arg("names_the_tracepoint").env("CONTEND", "1");
    fs::write("/tmp/locks", "earlier").unwrap();
    if !has_tracepoints() {
        let (out, err) = run(&mut command, 1);
        assert!(err.contains("no tracepoint lock:contention_begin (Linux 5.19)"));
        assert_eq!(out + &fs::read_to_string("/tmp/locks").unwrap(), "earlier");
        skip(err.trim());
    }
    run(&mut command, 0);
    let table = fs::read_to_string("/tmp/locks").unwrap();
    print!("{table}");
    let row = line_with(&table, "waiter");
    assert_eq!((row[0], row[7]), ("1", mutex_type()));
    assert!(row[2] == "s" || row[2] == "ms" && row[1].parse::<f64>().unwrap() >= 50.0);
    assert!(!table.contains("spinlock") && table.contains("map full: 0"));

    let mut command = tool("lock -Y semaphore");
    command.arg(std::env::current_exe().unwrap());
    let (out, _) = run(command.arg("names_the_tracepoint").env("CONTEND", "1"), 0);
    assert!(out.contains("# lines not shown: ") && !out.contains("No wait"));
}

#[expect(unsafe_code, reason = "libbpf-rs attaches only its own programs")]
fn attach(program: impl AsFd, tracepoint: &CStr) -> OwnedFd {
    let program = program.as_fd().as_raw_fd();
    // SAFETY: the name is live, and the descriptor is new.
    unsafe {
        let link = libbpf_rs::libbpf_sys::bpf_raw_tracepoint_open(tracepoint.as_ptr(), program);
        assert!(link >= 0, "error {link}");
        OwnedFd::from_raw_fd(link)
    }
}

/// No workload makes an interrupt wait for a lock at a chosen instruction. So the tool's programs
/// are also put on a signal's tracepoint, where each signal is a wait that ends at once.
#[test]
#[expect(unsafe_code, reason = "rustix has no raise(3)")]
fn a_wait_within_the_end_of_another_is_not_left_open() {
    const INTERRUPTER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tests/interrupter.bpf.o"));
    if is_realtime() {
        skip("on PREEMPT_RT a thread sends a program's signals, after the program has ended");
    }
    let tool = or_skip(Locks::start(
        Grouping::Lock,
        &watching(crate::fixtures::this_thread()),
    ));
    if !crate::support::arch::has_trampolines() {
        skip("no BPF trampolines, which the test needs");
    }
    let info = |name: &str| {
        ProgInfoIter::default()
            .filter(|info| info.name.to_str() == Some(name))
            .last()
            .unwrap()
    };
    let names = [
        "bpfperf_contend",
        "bpfperf_got1",
        "bpfperf_got2",
        "bpfperf_got3",
    ];
    let programs = names.map(|name| Program::fd_from_id(info(name).id).unwrap());
    let _links = programs
        .each_ref()
        .map(|program| attach(program, c"signal_generate"));
    let _running = attach(&programs[1], c"sys_exit");
    let mut interrupter = ObjectBuilder::default().open_memory(INTERRUPTER).unwrap();
    let mut probe = interrupter.progs_mut().next().unwrap();
    probe
        .set_attach_target(programs[1].as_raw_fd(), Some(names[1].into()))
        .unwrap();
    let interrupter = interrupter.load().unwrap();
    let _probe = interrupter.progs_mut().next().unwrap().attach().unwrap();

    let (armed, start) = (
        interrupter
            .maps()
            .find(|map| map.name() == "armed")
            .unwrap(),
        Instant::now(),
    );
    armed
        .update(&[0; 4], &tid().to_ne_bytes(), MapFlags::ANY)
        .unwrap();
    let mut bound = start.elapsed();
    thread::sleep(HOLD);
    let start = Instant::now();
    // SAFETY: this signal is ignored.
    unsafe { libc::raise(libc::SIGWINCH) };
    bound += start.elapsed();
    assert!(info(names[1]).recursion_misses > 0, "no end was skipped");

    let report = tool.finish().unwrap();
    let signal = Group::Lock(libc::SIGWINCH.unsigned_abs().into());
    let waits = report.contentions.iter().filter(|row| row.group == signal);
    let (count, total) = waits.fold((0, Duration::ZERO), |(n, t), row| {
        (n + row.times.count, t + row.times.total)
    });
    assert!(
        count == 2 && total <= bound,
        "{count}, {total:?}, {bound:?}"
    );
}
