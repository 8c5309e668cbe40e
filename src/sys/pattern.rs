//! The C library's pattern matching, whose syntax is the one that perf's users know.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::ptr;

/// Whether `name` matches a shell pattern.
pub(crate) fn wildcard_match(pattern: &str, name: &str) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else {
        return false;
    };
    // SAFETY: both are live C strings.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

/// Keeps the names that a POSIX basic regular expression matches. `None` if it is malformed.
pub(crate) fn grep(pattern: &str, mut names: Vec<String>) -> Option<Vec<String>> {
    let pattern = CString::new(pattern).ok()?;
    let mut compiled = MaybeUninit::uninit();
    let regex = compiled.as_mut_ptr();
    // SAFETY: `regex` has room for the result, and the pattern is a live C string.
    if unsafe { libc::regcomp(regex, pattern.as_ptr(), libc::REG_NOSUB) } != 0 {
        return None;
    }
    names.retain(|name| {
        CString::new(name.as_str()).is_ok_and(|name| {
            // SAFETY: `regex` is compiled, and no match positions are asked for.
            unsafe { libc::regexec(regex, name.as_ptr(), 0, ptr::null_mut(), 0) == 0 }
        })
    });
    // SAFETY: `regex` is compiled, and is not used again.
    unsafe { libc::regfree(regex) };
    Some(names)
}
