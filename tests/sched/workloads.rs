//! Workloads whose scheduling is known beforehand. Other suites share this.
#![allow(dead_code, reason = "each suite uses a part")]

use std::io::{Read, Write, pipe};
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use bpfperf::cpu::CpuId;
use rustix::time::{ClockId, clock_gettime};

use crate::support::{eventually, pin_to};

pub fn tid() -> u32 {
    rustix::thread::gettid().as_raw_pid().cast_unsigned()
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

pub fn burn(time: Duration) {
    let end = cpu_time() + time;
    // Each look at the CPU clock is a scheduler event, so the wall clock does the waiting.
    while let Some(left) = end.checked_sub(cpu_time()) {
        let start = Instant::now();
        while start.elapsed() < left {}
    }
}

/// Two threads that fault on the same page of code would wake each other over its lock.
pub fn fault_code_in() {
    rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT).unwrap();
}

/// One thread for each of `cpus` passes a token to the next, `laps` times around, and computes for
/// `work` at each turn. Each wakes its successor exactly `laps` times. Returns their ids.
pub fn ring(cpus: &[CpuId], laps: usize, work: Duration) -> Vec<u32> {
    fault_code_in();
    let pipes: Vec<_> = cpus.iter().map(|_| pipe().unwrap()).collect();
    let gates: Vec<_> = cpus.iter().map(|_| mpsc::channel::<fs::File>()).collect();
    thread::scope(|scope| {
        // Threads that start or end together wake one another over locks, so they take turns,
        // and hear only from this thread meanwhile.
        let mut members = Vec::new();
        for (index, (&cpu, (opener, gate))) in cpus.iter().zip(gates).enumerate() {
            let (mut input, mut output) = (&pipes[index].0, &pipes[(index + 1) % cpus.len()].1);
            let (report, reports) = mpsc::channel();
            let member = move || {
                pin_to(cpu);
                report.send(tid()).unwrap();
                let successor = gate.recv().unwrap();
                for lap in 0..laps + usize::from(index == 0) {
                    if index > 0 || lap > 0 {
                        input.read_exact(&mut [0]).unwrap();
                    }
                    if lap < laps {
                        burn(work);
                        wait_until_reading(&successor);
                        output.write_all(&[0]).unwrap();
                    }
                }
                report.send(tid()).unwrap();
                gate.recv().unwrap_err();
            };
            let builder = thread::Builder::new().name(format!("ring-{index}"));
            let handle = builder.spawn_scoped(scope, member).unwrap();
            members.push((reports.recv().unwrap(), opener, reports, handle));
        }
        let tids: Vec<_> = members.iter().map(|member| member.0).collect();
        for (index, (_, opener, ..)) in members.iter().enumerate() {
            let successor = tids[(index + 1) % tids.len()];
            let call = fs::File::open(format!("/proc/self/task/{successor}/syscall"));
            opener.send(call.unwrap()).unwrap();
        }
        for (_, _, reports, _) in &members {
            reports.recv().unwrap();
        }
        for (tid, opener, _, handle) in members {
            drop(opener);
            handle.join().unwrap();
            // A joined thread has yet to take the address space's lock one last time.
            let task = format!("/proc/self/task/{tid}");
            eventually("the thread is gone", || !fs::exists(&task).unwrap());
        }
        tids
    })
}

/// The kernel shows a thread's system call only while that thread is asleep in it.
fn wait_until_reading(call: &fs::File) {
    let expected = libc::SYS_read.to_string() + " ";
    let mut start = [0; 8];
    while call.read_at(&mut start, 0).is_ok() && !start.starts_with(expected.as_bytes()) {
        thread::yield_now();
    }
}
