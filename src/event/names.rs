//! The names of the events that need no lookup in the kernel.

use perf_event_open_sys::bindings as abi;

use crate::error::Error;

// In each table a row's position is its number in perf_event_open(2), and it lists the spellings.
const HARDWARE: &[&[&str]] = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];
const SOFTWARE: &[&[&str]] = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];
const CACHES: &[&[&str]] = &[
    &["L1-dcache", "l1d"],
    &["L1-icache", "l1i"],
    &["LLC"],
    &["dTLB"],
    &["iTLB"],
    &["branch"],
    &["node"],
];
const CACHE_OPERATIONS: &[&[&str]] = &[
    &["-loads", "-load", "-read", ""],
    &["-stores", "-store", "-write"],
    &["-prefetches", "-prefetch"],
];
const CACHE_RESULTS: &[&[&str]] = &[&["", "-refs", "-access"], &["-misses", "-miss"]];

fn spellings(table: &'static [&[&str]]) -> impl Iterator<Item = (&'static str, u64)> {
    let rows = table.iter().zip(0..);
    rows.flat_map(|(row, number)| row.iter().map(move |&name| (name, number)))
}

/// Every name with its type and config. Hardware comes first, since it owns `branch-misses`.
fn all() -> impl Iterator<Item = (String, (u32, u64))> {
    let plain = |table, kind| spellings(table).map(move |(name, id)| (name.to_owned(), (kind, id)));
    let caches = spellings(CACHES).flat_map(|(cache, id)| {
        spellings(CACHE_OPERATIONS).flat_map(move |(operation, op)| {
            spellings(CACHE_RESULTS).map(move |(result, outcome)| {
                let code = (abi::PERF_TYPE_HW_CACHE, id | op << 8 | outcome << 16);
                (format!("{cache}{operation}{result}"), code)
            })
        })
    });
    plain(HARDWARE, abi::PERF_TYPE_HARDWARE)
        .chain(plain(SOFTWARE, abi::PERF_TYPE_SOFTWARE))
        .chain(caches)
}

/// The type and config of a named or raw event.
pub(super) fn lookup(name: &str) -> Option<(u32, u64)> {
    let named = all().find(|(known, _)| known.eq_ignore_ascii_case(name));
    named.map(|(_, code)| code).or_else(|| {
        let digits = name.strip_prefix("r0x").or(name.strip_prefix('r'))?;
        Some((abi::PERF_TYPE_RAW, u64::from_str_radix(digits, 16).ok()?))
    })
}

/// The usual name of a hardware, cache or software event.
pub(crate) fn name_of(kind: u32, config: u64) -> Option<String> {
    all().find_map(|(name, code)| (code == (kind, config)).then_some(name))
}

/// One name for each hardware, software or cache event.
pub(super) fn of_kind(kind: u32) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    let firsts = all().filter(|(_, code)| code.0 == kind && seen.insert(*code));
    // perf writes L1-dcache-load-misses.
    let singular = |name: String| {
        name.replace("ches-m", "ch-m")
            .replace("loads-m", "load-m")
            .replace("stores-m", "store-m")
    };
    firsts.map(|(name, _)| singular(name)).collect()
}

pub(super) fn unknown(name: &str) -> Error {
    if name.is_empty() {
        return Error::invalid("an event's name is empty");
    }
    let hint = suggestion(name, all().map(|(known, _)| known))
        .unwrap_or_else(|| "; a tracepoint is written SYSTEM:NAME".to_owned());
    Error::invalid(format!("unknown event {name:?}{hint}"))
}

/// "; did you mean X?", if one of `known` is close to `wrong`.
pub(crate) fn suggestion(wrong: &str, known: impl Iterator<Item = String>) -> Option<String> {
    let wrong = wrong.to_lowercase();
    known
        .map(|name| (strsim::osa_distance(&wrong, &name.to_lowercase()), name))
        .min()
        .filter(|(distance, _)| *distance <= wrong.len().div_ceil(4))
        .map(|(_, name)| format!("; did you mean {name}?"))
}
