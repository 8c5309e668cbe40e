//! `/tmp/perf-PID.map`, in which a runtime lists the code that it generates. Each line has a start,
//! a length and a name.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::files::open_regular;
use crate::record::file::Mapping;
use crate::record::synth::tasks;

/// A large JVM's map has some tens of megabytes.
const MAX_SIZE: u64 = 1 << 30;

#[derive(Debug, Default)]
pub(super) struct JitMap {
    /// Pieces that do not overlap, by their start: the end, and their function's start and name.
    pieces: BTreeMap<u64, (u64, u64, Arc<str>)>,
}

/// Whether no real file lies behind a mapping.
pub(super) fn is_anonymous(mapping: &Mapping) -> bool {
    let starts = [
        "//anon",
        "/dev/zero",
        "/anon_hugepage",
        "/memfd:",
        "/SYSV",
        "[anon",
        "[heap]",
        "[stack",
    ];
    let path = mapping.path.as_os_str().as_bytes();
    starts
        .iter()
        .any(|start| path.starts_with(start.as_bytes()))
}

impl JitMap {
    /// The map, and its path as the process sees it.
    pub(super) fn of_process(pid: u32) -> Option<(Self, String)> {
        let name = |pid| format!("tmp/perf-{pid}.map");
        // In a container the process has another id, and another /tmp.
        let inside =
            tasks::innermost_id(pid).map(|own| (tasks::folder(pid).join("root"), name(own)));
        let mut places = inside.into_iter().chain([(PathBuf::from("/"), name(pid))]);
        let (file, name) =
            places.find_map(|(root, name)| Some((open_regular(&root.join(&name))?, name)))?;
        Some((
            Self::parse(BufReader::new(file.take(MAX_SIZE))),
            format!("/{name}"),
        ))
    }

    fn parse(text: impl BufRead) -> Self {
        let mut map = Self::default();
        for line in text.split(b'\n').map_while(Result::ok) {
            map.add(String::from_utf8_lossy(&line).trim_start_matches('\u{feff}'));
        }
        map
    }

    /// The file has no times, so where code has been replaced the later line wins.
    fn add(&mut self, line: &str) -> Option<()> {
        let (start, rest) = line.trim().split_once(char::is_whitespace)?;
        let (length, name) = rest.trim_start().split_once(char::is_whitespace)?;
        let hex = |text: &str| {
            u64::from_str_radix(text.trim_start_matches("0x").trim_start_matches("0X"), 16).ok()
        };
        let start = hex(start)?;
        let end = start.checked_add(hex(length)?).filter(|end| *end > start)?;
        while let Some((&at, old)) = self
            .pieces
            .range(..end)
            .next_back()
            .filter(|old| old.1.0 > start)
        {
            let old = old.clone();
            self.pieces.remove(&at);
            self.pieces
                .extend((at < start).then(|| (at, (start, old.1, old.2.clone()))));
            self.pieces.extend((old.0 > end).then_some((end, old)));
        }
        self.pieces.insert(start, (end, start, name.trim().into()));
        Some(())
    }

    /// The function around `address`, and how far into it that lies.
    pub(super) fn function_at(&self, address: u64) -> Option<(Arc<str>, u64)> {
        let (_, (end, start, name)) = self.pieces.range(..=address).next_back()?;
        (address < *end).then(|| (name.clone(), address - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_line_wins_however_it_is_typed() {
        let map = JitMap::parse(
            "\u{feff}100 100 old code\r\n\nnonsense\n0x140  0X1A\tJS:*new a.js:1\n300 8".as_bytes(),
        );
        let found = [0xff, 0x13f, 0x141, 0x15a, 0x200, 0x300].map(|at| map.function_at(at));
        let (old, new) = (
            |at| Some(("old code".into(), at)),
            Some(("JS:*new a.js:1".into(), 1)),
        );
        assert_eq!(found, [None, old(0x3f), new, old(0x5a), None, None]);
    }
}
