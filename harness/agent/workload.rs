//! A known amount of work on each CPU, against which a tool's counts can be checked.

use std::fs::{self, File};
use std::io;
use std::process::ExitCode;

use crate::cpus::CPUS;
use crate::sys;

pub const NAME: &str = "kmatrix-workload";
const USAGE: &str = "usage: kmatrix-workload [--total | --cpus | --open FILE] [CALLS]";
const DEFAULT_CALLS: u64 = 100;

/// The online CPUs that this process can move to, which a cpuset may make fewer.
fn reachable() -> io::Result<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in fs::read_to_string(format!("{CPUS}/online"))?
        .trim()
        .split(',')
    {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(|id| id.parse::<u32>().map_err(io::Error::other));
        cpus.extend((first?..=last?).filter(|&cpu| sys::move_to(cpu).is_ok()));
    }
    Ok(cpus)
}

fn run(words: &[&str]) -> io::Result<()> {
    let (mode, calls) = match words {
        ["--open", _, rest @ ..] => (&words[..2], rest),
        ["--total" | "--cpus", rest @ ..] => (&words[..1], rest),
        _ => (&words[..0], words),
    };
    let calls = match calls {
        [] => Some(DEFAULT_CALLS),
        [calls] => calls.parse::<u32>().ok().map(u64::from),
        _ => None,
    };
    let (calls, cpus) = (calls.ok_or_else(|| io::Error::other(USAGE))?, reachable()?);
    if mode == ["--total"] {
        println!("{}", calls * cpus.len() as u64);
        return Ok(());
    }
    for cpu in cpus {
        sys::move_to(cpu)?;
        match mode {
            ["--cpus"] => println!("{cpu}"),
            [_, path] => (0..calls).for_each(|_| drop(File::open(path))),
            // No shell or C library makes this call by itself.
            _ => (0..calls).for_each(|_| sys::getsid()),
        }
    }
    Ok(())
}

pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let Err(error) = run(&words.iter().map(String::as_str).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{NAME}: {error}");
    ExitCode::from(125)
}
