//! What kind of program a file of the host is, and a script's interpreter.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use object::{Object, ObjectSection};

pub enum Program {
    Elf {
        architecture: object::Architecture,
        is_dynamic: bool,
    },
    /// The programs that its `#!` line runs: one, or `env` and the next.
    Script {
        interpreters: Vec<String>,
        has_crlf: bool,
    },
    Other,
}

/// The words of a script's `#!` line, split as the kernel and `env -S` split them.
pub fn interpreter_line(path: &Path) -> Option<Vec<String>> {
    let mut start = Vec::new();
    File::open(path)
        .ok()?
        .take(256)
        .read_to_end(&mut start)
        .ok()?;
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!")?.lines().next()?.trim();
    let (program, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let arguments = match argument
        .trim()
        .strip_prefix("-S")
        .filter(|_| program.ends_with("/env"))
    {
        Some(words) => shlex::split(words)?,
        None => Vec::from_iter((!argument.is_empty()).then(|| argument.trim().into())),
    };
    Some([vec![program.into()], arguments].concat())
}

impl Program {
    pub fn inspect(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| path.display().to_string())?;
        let mut start = Vec::new();
        // The kernel reads this much of a script.
        (&file).take(256).read_to_end(&mut start)?;
        if let Some(rest) = String::from_utf8_lossy(&start).strip_prefix("#!") {
            let line = rest.split('\n').next().unwrap_or_default();
            let mut words = line
                .split_whitespace()
                .filter(|word| !word.starts_with('-') && !word.contains('='));
            let first = words.next().unwrap_or_default();
            let next = words.next().filter(|_| first.ends_with("/env"));
            let interpreters = [first].into_iter().chain(next).map(String::from).collect();
            return Ok(Self::Script {
                interpreters,
                has_crlf: line.ends_with('\r'),
            });
        }
        let data = object::ReadCache::new(file);
        Ok(
            object::File::parse(&data).map_or(Self::Other, |elf| Self::Elf {
                architecture: elf.architecture(),
                is_dynamic: elf
                    .section_by_name(".interp")
                    .is_some_and(|section| section.size() > 0),
            }),
        )
    }
}
