//! Keeps a program's `func_info` and `line_info` true when instructions are put in front of it.

use libbpf_rs::libbpf_sys::{bpf_func_info, bpf_line_info};

/// Moves both tables past `inserted` new instructions.
pub(super) fn shift(functions: &mut [bpf_func_info], lines: &mut [bpf_line_info], inserted: u32) {
    // The kernel wants a record at instruction 0 in each table, so the first records stay where
    // they are and grow to cover the prologue.
    for function in functions.iter_mut().filter(|record| record.insn_off != 0) {
        function.insn_off = function.insn_off.saturating_add(inserted);
    }
    for line in lines.iter_mut().filter(|record| record.insn_off != 0) {
        line.insn_off = line.insn_off.saturating_add(inserted);
    }
}
