//! `func_info` and `line_info` stay true behind a prologue.
#![expect(unsafe_code, reason = "stale tables are made with libbpf itself")]

use std::collections::BTreeSet;
use std::ffi::CStr;

use bpfperf::loader::Verdict;
use libbpf_rs::{AsRawLibbpf, ObjectBuilder, ProgramType, libbpf_sys as ffi};

use crate::fixture::{
    Flavour, assert_contains, attach, bytes, message, object, stat_counts, while_running,
};
use crate::support::skip;
use crate::workload::{SEEKS, seeks_with_bystander};

/// Each call of a helper in a log, with the source line that the log last showed.
fn helper_calls(log: &str) -> Vec<(&str, &str)> {
    let mut source = "";
    let mut calls = Vec::new();
    for line in log.lines() {
        if line.starts_with("; ") {
            source = line;
        } else if line.starts_with(' ') {
            // New kernels first list the program, indented and without its source.
        } else if let Some((_, call)) = line.split_once(") call bpf_") {
            calls.push((call.split('#').next().unwrap(), source));
        }
    }
    calls
}

#[test]
fn the_log_shows_the_right_source_lines() {
    let mut lengths = BTreeSet::new();
    for result in object("lines", Flavour::Debug).verify(true).unwrap() {
        let (name, log) = (&result.program, &result.log);
        let mut seen = BTreeSet::new();
        for (helper, source) in helper_calls(log) {
            if helper.starts_with("probe_read") {
                // The prologue belongs to the program's first line.
                assert_eq!(
                    Some(source),
                    log.lines().find(|line| line.starts_with("; "))
                );
            } else {
                assert!(
                    source.contains(helper),
                    "{name}: {helper} under {source}\n{log}"
                );
                seen.insert(helper);
            }
        }
        if name == "refused" {
            assert_eq!(seen.len(), 2, "{log}");
            continue;
        }
        assert_eq!(result.verdict, Verdict::Accepted, "{name}");
        assert_eq!(seen.len(), 6, "{name}: {log}");
        let first = log
            .lines()
            .rfind(|line| line.contains("call bpf_ktime_get_ns"));
        lengths.insert(first.unwrap().split(':').next().unwrap().to_owned());
    }
    assert_eq!(lengths.len(), 4, "the prologues' lengths: {lengths:?}");
}

#[test]
fn a_refusal_points_at_the_faulty_line() {
    let mut lines = object("lines", Flavour::Debug);
    lines.select(&["refused"]).unwrap();
    let log = message(&lines.load().unwrap_err());
    assert_contains(&log, "invalid mem access");
    let calls = helper_calls(&log);
    assert_eq!(calls.len(), 2, "{log}");
    for (helper, source) in calls {
        assert_contains(source, helper);
    }
    let last_source = log.lines().rfind(|line| line.starts_with("; "));
    assert_contains(last_source.unwrap(), "return *not_a_pointer;");
}

/// Loads a program behind 64 idle instructions, shifting only the tables that are asked for.
fn load_with_padding(shift_functions: bool, shift_lines: bool) -> Result<(), String> {
    const PADDING: u32 = 64;
    let image = bytes("lines", Flavour::Debug);
    let mut open = ObjectBuilder::default().open_memory(image).unwrap();
    for mut program in open.progs_mut() {
        program.set_prog_type(ProgramType::Kprobe);
        program.set_autoload(program.name() == "no_prologue");
    }
    // SAFETY: the object is live.
    let status = unsafe { ffi::bpf_object__prepare(open.as_libbpf_object().as_ptr()) };
    assert_eq!(status, 0);
    let program = open.progs().find(libbpf_rs::OpenProgram::autoload).unwrap();
    let clear_r0 = ffi::bpf_insn {
        code: 0xb7,
        ..Default::default()
    };
    let mut code = [&[clear_r0; PADDING as usize], program.insns()].concat();
    let mut log = vec![0u8; 1 << 16];
    let raw = program.as_libbpf_object().as_ptr();
    // SAFETY: the program is live, the indexes are below its tables' counts, and the log outlives the load.
    unsafe {
        assert_eq!(
            ffi::bpf_program__set_insns(raw, code.as_mut_ptr(), code.len() as _),
            0
        );
        assert_eq!(
            ffi::bpf_program__set_log_buf(raw, log.as_mut_ptr().cast(), log.len() as _),
            0
        );
        for index in (1..ffi::bpf_program__func_info_cnt(raw)).filter(|_| shift_functions) {
            (*ffi::bpf_program__func_info(raw).add(index as usize)).insn_off += PADDING;
        }
        for index in (1..ffi::bpf_program__line_info_cnt(raw)).filter(|_| shift_lines) {
            (*ffi::bpf_program__line_info(raw).add(index as usize)).insn_off += PADDING;
        }
    }
    let loaded = open.load();
    let log = CStr::from_bytes_until_nul(&log).unwrap().to_string_lossy();
    loaded.map(drop).map_err(|_| log.into_owned())
}

#[test]
fn the_kernel_refuses_a_stale_table() {
    assert_eq!(load_with_padding(true, true), Ok(()));
    assert_contains(&load_with_padding(true, false).unwrap_err(), "line_info");
    assert_contains(&load_with_padding(false, true).unwrap_err(), "func_info");
}

#[test]
fn a_program_with_a_prologue_can_be_profiled() {
    let filter = attach(object("profiled", Flavour::Debug).load().unwrap());
    let id = filter.loaded().programs()[0].id().to_string();
    let event = "bpf_trace:bpf_trace_printk";
    let output = while_running(&["stat", "-x,", "-b", &id, "-e", event], || {
        seeks_with_bystander("/dev/null");
    });
    let said = String::from_utf8_lossy(&output.stderr);
    if said.contains("not supported here") {
        skip(said.trim());
    }
    // The program runs for the bystander too.
    assert_eq!(stat_counts(&output), [(event, SEEKS), ("runs", 2 * 222)]);
}
