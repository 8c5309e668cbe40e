//! Loads and runs the tests' own BPF programs, without the code under test.

use std::os::fd::{AsFd, AsRawFd};

use libbpf_rs::{Object, ObjectBuilder, ProgramInput, ProgramMut};

/// Loads the named programs of an object.
pub fn load(elf: &[u8], programs: &[&str]) -> Object {
    load_onto(elf, programs, None).unwrap()
}

/// As [`load`], with `target` as what the programs' fentry and fexit sections refer to.
pub fn load_onto(
    elf: &[u8],
    programs: &[&str],
    target: Option<&ProgramMut<'_>>,
) -> libbpf_rs::Result<Object> {
    super::guest();
    let mut object = ObjectBuilder::default().open_memory(elf)?;
    for mut program in object.progs_mut() {
        program.set_autoload(programs.iter().any(|&name| program.name() == name));
        if let (Some(target), true) = (target, program.autoload()) {
            let function = target.name().to_string_lossy().into_owned();
            program.set_attach_target(target.as_fd().as_raw_fd(), Some(function))?;
        }
    }
    object.load()
}

pub fn program<'a>(object: &'a Object, name: &str) -> ProgramMut<'a> {
    object.progs_mut().find(|p| p.name() == name).expect(name)
}

/// Runs a raw tracepoint program on the calling thread's CPU, with one argument of zero.
pub fn run(program: &ProgramMut<'_>, times: u64) {
    for _ in 0..times {
        let input = ProgramInput {
            context_in: Some(&mut [0; 8]),
            ..ProgramInput::default()
        };
        program.test_run(input).unwrap();
    }
}
