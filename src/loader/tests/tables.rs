use libbpf_rs::libbpf_sys::{bpf_func_info, bpf_line_info};
use proptest::prelude::*;

use crate::loader::tables::shift;

/// The payload of the record that covers each instruction, as the kernel looks it up.
fn owners(records: &[(u32, u32)], length: u32) -> Vec<u32> {
    let owner = |at| records.iter().rfind(|(start, _)| *start <= at).unwrap().1;
    (0..length).map(owner).collect()
}

proptest! {
    #![proptest_config(super::seeded())]

    /// Each instruction is marked as starting nothing (0), a line (1) or a function too (2).
    #[test]
    fn every_instruction_keeps_its_function_and_line(
        marks in prop::collection::vec(0..3u8, 0..60),
        inserted in 0..200u32,
    ) {
        let marks = [vec![2], marks].concat();
        let starts = |level| (0u32..).zip(&marks).filter(move |(_, mark)| **mark >= level).map(|(at, _)| at);
        let mut functions: Vec<_> = starts(2).map(|at| bpf_func_info { insn_off: at, type_id: at + 1 }).collect();
        let mut lines: Vec<_> = starts(1)
            .map(|at| bpf_line_info { insn_off: at, line_col: at + 1, ..Default::default() })
            .collect();
        let both = |functions: &[bpf_func_info], lines: &[bpf_line_info]| -> [Vec<(u32, u32)>; 2] {
            let functions = functions.iter().map(|f| (f.insn_off, f.type_id)).collect();
            [functions, lines.iter().map(|l| (l.insn_off, l.line_col)).collect()]
        };
        let before = both(&functions, &lines);
        shift(&mut functions, &mut lines, inserted);

        let length = u32::try_from(marks.len()).unwrap();
        for (old, new) in before.iter().zip(both(&functions, &lines)) {
            prop_assert_eq!(new[0].0, 0);
            prop_assert!(new.is_sorted_by(|a, b| a.0 < b.0));
            let expected = [vec![old[0].1; inserted as usize], owners(old, length)].concat();
            prop_assert_eq!(owners(&new, length + inserted), expected);
        }
    }
}
