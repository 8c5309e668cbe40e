//! The tasks that exist already, and their code, from `/proc`. Any of them may exit meanwhile.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::cpu::{CpuId, CpuSet};
use crate::record::file::{Comm, Inode, Mapping, Task};

/// The kernel's records hold this much of a name. `/proc` shows more for kernel threads.
const NAME_LENGTH: usize = 15;

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.collect()
}

pub(in crate::record) fn processes() -> Vec<u32> {
    numbered_entries("/proc")
}

/// Whether `/proc` has this process's ids, and not those of an outer PID namespace.
pub(in crate::record) fn proc_is_ours() -> bool {
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    // The line has one id for each namespace from that of `/proc` down to ours.
    let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    !status.is_empty() && ids.is_none_or(|ids| ids.split_whitespace().count() == 1)
}

/// Whether one of a process's threads last ran on one of `cpus`.
pub(in crate::record) fn ran_on(pid: u32, cpus: &CpuSet) -> bool {
    /// The position of `processor` after the name.
    const FIELD: usize = 37;
    let last_cpu = |tid| {
        let stat = fs::read(format!("/proc/{pid}/task/{tid}/stat")).ok()?;
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        fields.split(' ').nth(FIELD)?.parse().ok().map(CpuId::new)
    };
    let tids = numbered_entries(&format!("/proc/{pid}/task"));
    tids.into_iter()
        .filter_map(last_cpu)
        .any(|cpu| cpus.contains(cpu))
}

/// Whether a process is `root` or one of its descendants.
pub(in crate::record) fn descends_from(pid: u32, root: u32) -> bool {
    let parent = |pid: &u32| Some(parse_stat(&fs::read(format!("/proc/{pid}/stat")).ok()?)?.1);
    std::iter::successors(Some(pid), parent).any(|ancestor| ancestor == root)
}

/// A process's threads, the leader first.
pub(in crate::record) fn threads(pid: u32) -> impl Iterator<Item = (Task, Comm)> {
    let tids = numbered_entries(&format!("/proc/{pid}/task"));
    tids.into_iter().filter_map(move |tid| {
        let stat = fs::read(format!("/proc/{pid}/task/{tid}/stat")).ok()?;
        let (name, parent) = parse_stat(&stat)?;
        let parent = if tid == pid { parent } else { pid };
        let task = Task {
            pid,
            tid,
            parent_pid: parent,
            parent_tid: parent,
            preexisting: true,
        };
        let exec = false;
        Some((
            task,
            Comm {
                pid,
                tid,
                name,
                exec,
            },
        ))
    })
}

/// The name and the parent in `PID (NAME) STATE PARENT ...`. A name may hold any byte.
fn parse_stat(stat: &[u8]) -> Option<(String, u32)> {
    let open = stat.iter().position(|&byte| byte == b'(')?;
    let close = stat.iter().rposition(|&byte| byte == b')')?;
    let name = stat.get(open + 1..close)?;
    let mut name = String::from_utf8_lossy(name).into_owned();
    name.truncate(name.floor_char_boundary(NAME_LENGTH));
    let parent = str::from_utf8(&stat[close..]).ok()?.split(' ').nth(2)?;
    Some((name, parent.parse().ok()?))
}

/// The folder that shows a process's memory and files. Its own stops doing so when its main thread ends.
pub(in crate::record) fn folder(pid: u32) -> PathBuf {
    let of = |tid| PathBuf::from(format!("/proc/{tid}"));
    let has_ended = |tid| fs::read_link(of(tid).join("root")).is_err();
    let others = has_ended(pid).then(|| numbered_entries(&format!("/proc/{pid}/task")));
    of(others
        .into_iter()
        .flatten()
        .find(|&tid| !has_ended(tid))
        .unwrap_or(pid))
}

/// The id that a running process has in its own PID namespace.
pub(in crate::record) fn innermost_id(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let ids = status
        .lines()
        .find_map(|line| line.strip_prefix("NStgid:"))?;
    ids.split_whitespace().last()?.parse().ok()
}

/// A process's executable mappings.
pub(in crate::record) fn mappings(pid: u32) -> Vec<Mapping> {
    mappings_in(&folder(pid), pid)
}

pub(in crate::record) fn mappings_in(folder: &Path, pid: u32) -> Vec<Mapping> {
    let maps = fs::read(folder.join("maps")).unwrap_or_default();
    let lines = maps.split(|&byte| byte == b'\n');
    lines.filter_map(|line| parse_mapping(pid, line)).collect()
}

/// Parses `START-END PERMISSIONS OFFSET DEVICE INODE PATH`.
fn parse_mapping(pid: u32, line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let ((start, end), permissions, offset) = (word()?.split_once('-')?, word()?, word()?);
    if !permissions.contains('x') {
        return None;
    }
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let ((major, minor), number) = (word()?.split_once(':')?, word()?.parse().ok()?);
    let inode = Inode {
        major: u32::from_str_radix(major, 16).ok()?,
        minor: u32::from_str_radix(minor, 16).ok()?,
        number,
        generation: 0,
    };
    let path = match fields.next().unwrap_or_default().trim_ascii_start() {
        [] => b"//anon",
        path => path,
    };
    Some(Mapping {
        pid,
        start: hex(start)?,
        length: hex(end)?.checked_sub(hex(start)?)?,
        offset: hex(offset)?,
        path: OsStr::from_bytes(path).into(),
        executable: true,
        build_id: None,
        inode: (number != 0).then_some(inode),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_may_contain_brackets_and_spaces() {
        let parsed = parse_stat(b"7 (a) S 9 (b) R 42 7 7 0");
        assert_eq!(parsed, Some(("a) S 9 (b".to_owned(), 42)));
    }

    #[test]
    fn only_code_is_mapped_and_paths_keep_their_spaces() {
        let code = parse_mapping(1, b"1000-3000 r-xp 00000400 fe:00 12      /my app/a b").unwrap();
        assert_eq!(
            (code.start, code.length, code.offset),
            (0x1000, 0x2000, 0x400)
        );
        assert_eq!(code.path.to_str(), Some("/my app/a b"));
        assert_eq!(parse_mapping(1, b"1000-3000 rw-p 00000000 00:00 0 "), None);
    }
}
