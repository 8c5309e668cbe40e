//! Perf events, by the names that Linux perf gives them.
//!
//! ```
//! use bpfperf::event::Event;
//!
//! let events = Event::parse_list("cycles:u,L1-dcache-load-misses,task-clock,r1a8")?;
//! assert_eq!(events[0].name(), "cycles:u");
//! assert!(events[2].is_clock());
//! # Ok::<(), bpfperf::Error>(())
//! ```

mod available;
pub(crate) mod names;
mod open;
mod parse;
pub(crate) mod pmu;
mod terms;
pub(crate) mod tracefs;

use std::ffi::CString;
use std::os::fd::AsFd;

use perf_event_open_sys::bindings as abi;
pub(crate) use perf_event_open_sys::bindings::perf_event_attr as Attr;

pub use self::available::Kind;
pub(crate) use self::open::{Scope, require_armed_kprobes};
use self::terms::Selection;
use crate::cpu::CpuId;
use crate::error::{Error, Result};
pub(crate) use crate::sys::perf::PerfEvent;

/// Something that the kernel can count: a hardware, cache, software, raw or tracepoint event, or
/// one of a named PMU.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{name}")]
pub struct Event {
    name: String,
    selection: Selection,
    modifiers: Modifiers,
    pub(crate) role: Role,
    filter: Option<CString>,
}

/// An event's place in a group, whose events have hardware counters at the same times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Alone,
    Leader,
    /// It belongs to the nearest leader before it in the list.
    Member,
}

impl Event {
    /// The same tracepoint, which fires only where `expression` holds, such as `fd == 1 && count > 64`.
    /// The kernel checks the expression when the event is opened.
    pub fn with_filter(mut self, expression: &str) -> Result<Self> {
        ensure!(
            self.tracepoint().is_some(),
            "a filter is for tracepoints, and {self} is none"
        );
        let whole = match &self.filter {
            Some(earlier) => format!("({}) && ({expression})", earlier.to_string_lossy()),
            None => expression.to_owned(),
        };
        self.filter =
            Some(CString::new(whole).map_err(|_| Error::invalid("a filter holds a NUL"))?);
        Ok(self)
    }

    /// The event for user mode alone, unless it names its modes or is a tracepoint.
    pub fn in_user_mode(&self) -> Result<Self> {
        let is_chosen = self.tracepoint().is_some() || self.modifiers.0.contains(['u', 'k', 'h']);
        self.clone().modified(if is_chosen { "" } else { "u" })
    }

    /// The factor that turns a count into a unit, and that unit, where sysfs gives them.
    pub fn unit(&self) -> Option<(f64, &str)> {
        let Selection { scale, unit, .. } = &self.selection;
        (scale.is_some() || !unit.is_empty()).then(|| (scale.map_or(1.0, f64::from_bits), &**unit))
    }

    /// Whether it counts for a whole package, as a memory controller does, and cannot follow a task.
    pub fn is_uncore(&self) -> bool {
        self.selection.is_uncore
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..self
        }
    }

    /// Whether its PMU wants it opened on `cpu`. On each CPU, a package would be counted many times.
    pub(crate) fn belongs_on(&self, cpu: CpuId) -> bool {
        (self.selection.cpus.as_ref()).is_none_or(|cpus| cpus.contains(cpu))
    }

    /// The name as it was written, with its modifiers.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether this is `cpu-clock` or `task-clock`, which count nanoseconds.
    pub fn is_clock(&self) -> bool {
        self.is_software(abi::PERF_COUNT_SW_CPU_CLOCK)
            || self.is_software(abi::PERF_COUNT_SW_TASK_CLOCK)
    }

    pub(crate) fn is_software(&self, config: u32) -> bool {
        (self.selection.kind, self.selection.configs[0]) == (abi::PERF_TYPE_SOFTWARE, config.into())
    }

    /// Whether any type of core may count this, each with its own performance monitoring unit.
    pub(crate) fn is_hardware(&self) -> bool {
        let kinds = [
            abi::PERF_TYPE_HARDWARE,
            abi::PERF_TYPE_HW_CACHE,
            abi::PERF_TYPE_RAW,
        ];
        kinds.contains(&self.selection.kind) && self.selection.cpus.is_none()
    }

    /// A tracepoint's system and name.
    pub fn tracepoint(&self) -> Option<(&str, &str)> {
        let mut parts = self.name.split(':');
        let names = parts.next().zip(parts.next());
        names.filter(|_| self.selection.kind == abi::PERF_TYPE_TRACEPOINT)
    }

    /// An attr that selects this event and nothing more: enabled, counting, no read format.
    pub(crate) fn attr(&self) -> Attr {
        let [config, config1, config2] = self.selection.configs;
        let mut attr = new_attr(self.selection.kind, config);
        (attr.config1, attr.config2) = (config1, config2);
        self.modifiers.apply(&mut attr);
        attr
    }

    /// As [`attr`](Self::attr), and a read gives the count with its enabled and running times.
    pub(crate) fn counting_attr(&self) -> Attr {
        let times = abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING;
        Attr {
            read_format: times.into(),
            ..self.attr()
        }
    }

    /// Opens `attr`, which is made from this event's, with the filter.
    pub(crate) fn open(
        &self,
        attr: &Attr,
        scope: Scope,
        leader: Option<&PerfEvent>,
    ) -> Result<PerfEvent> {
        let event = PerfEvent::open_in(&self.name, attr, scope, leader)?;
        if let Some(filter) = &self.filter {
            event.set_filter(filter).map_err(|error| {
                Error::invalid(format!("the kernel refuses the filter {filter:?} for {self}: {error}; its fields are in tracefs, in the event's file `format`"))
            })?;
        }
        Ok(event)
    }

    /// Has `program` run at this tracepoint or probe, for every task, while the result is open.
    pub(crate) fn attach(&self, program: impl AsFd) -> Result<PerfEvent> {
        let mut attr = self.attr();
        attr.set_disabled(1);
        let anchor = PerfEvent::open(&self.name, &attr, Scope::Task(0))?;
        anchor.attach(program, &self.name).map(|()| anchor)
    }

    /// Equal for events that count the same, however they were spelled.
    pub(crate) fn identity(&self) -> Result<[u64; 3]> {
        let ([config, 0, 0], None) = (self.selection.configs, &self.filter) else {
            return Err(Error::unsupported(format!(
                "sharing {self}, which has a filter or terms beyond config"
            )));
        };
        let flags = self.attr()._bitfield_1.get(0, 64);
        Ok([self.selection.kind.into(), config, flags])
    }
}

pub(crate) fn new_attr(kind: u32, config: u64) -> Attr {
    Attr {
        type_: kind,
        size: crate::sys::bpf::size_u32::<Attr>(),
        config,
        ..Attr::default()
    }
}

/// The letters after an event's name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Modifiers(String);

impl Modifiers {
    const LETTERS: &str = "ukhGHIp";

    fn parse(letters: &str) -> Result<Self, String> {
        if let Some(wrong) = letters.chars().find(|&c| !Self::LETTERS.contains(c)) {
            bail!("{wrong:?} is no modifier; there are u, k, h, G, H, I and p");
        }
        ensure!(
            letters.matches('p').count() <= 3,
            "the highest precision is ppp"
        );
        Ok(Self(letters.to_owned()))
    }

    fn apply(&self, attr: &mut Attr) {
        // Naming some members of a family leaves out the others.
        let left_out = |letter: char, family: &[char]| {
            u64::from(self.0.contains(family) && !self.0.contains(letter))
        };
        let (levels, sides) = (['u', 'k', 'h'], ['G', 'H']);
        attr.set_exclude_user(left_out('u', &levels));
        attr.set_exclude_kernel(left_out('k', &levels));
        attr.set_exclude_hv(left_out('h', &levels));
        // Where neither side is named, perf 6.12 leaves guests out in just these cases.
        let host_only =
            !self.0.contains(sides) && (self.0.is_empty() || self.0.contains(['u', 'p']));
        attr.set_exclude_guest(left_out('G', &sides) | u64::from(host_only));
        attr.set_exclude_host(left_out('H', &sides));
        attr.set_exclude_idle(self.0.contains('I').into());
        attr.set_precise_ip(self.0.matches('p').count() as u64);
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    // The numbers are those of perf_event_open(2).
    #[rstest]
    #[case("cycles", 0, 0)]
    #[case("Instructions", 0, 1)]
    #[case("branches:u", 0, 4)]
    #[case("ref-cycles", 0, 9)]
    #[case("cs", 1, 3)]
    #[case("major-faults", 1, 6)]
    #[case("L1-dcache-loads", 3, 0)]
    #[case("L1-icache-misses", 3, 0x1_0001)]
    #[case("LLC-store-misses", 3, 0x1_0102)]
    #[case("dTLB-prefetches", 3, 0x203)]
    #[case("branch-load-misses", 3, 0x1_0005)]
    #[case("r1a8:k", 4, 0x1a8)]
    #[case("r0x11", 4, 0x11)]
    fn names(#[case] name: &str, #[case] kind: u32, #[case] config: u64) {
        let attr = name.parse::<Event>().unwrap().attr();
        assert_eq!((attr.type_, attr.config), (kind, config));
    }

    #[rstest]
    #[case("cycles", [0, 0, 0])]
    #[case("cycles:u", [0, 1, 1])]
    #[case("cycles:k", [1, 0, 1])]
    #[case("cycles:uk", [0, 0, 1])]
    fn modifiers(#[case] name: &str, #[case] excluded: [u64; 3]) {
        let attr = name.parse::<Event>().unwrap().attr();
        let found = [
            attr.exclude_user(),
            attr.exclude_kernel(),
            attr.exclude_hv(),
        ];
        assert_eq!(found, excluded);
    }

    #[test]
    fn a_groups_modifiers_go_to_each_member() {
        let events = Event::parse_list("cs, {cycles:p, faults}:u,r1").unwrap();
        let found: Vec<_> = events.iter().map(|e| (e.name(), e.role)).collect();
        let expected = [
            ("cs", Role::Alone),
            ("cycles:pu", Role::Leader),
            ("faults:u", Role::Member),
            ("r1", Role::Alone),
        ];
        assert_eq!(found, expected);
    }

    #[rstest]
    #[case("a,cpu/x=1,y=2/u,{b,cpu/z,w/},c", &["a", "cpu/x=1,y=2/u", "{b,cpu/z,w/}", "c"])]
    #[case("bpf/f.c,./g.o,/a/b/pins,cs", &["bpf/f.c", "./g.o", "/a/b/pins", "cs"])]
    fn commas_within_an_item_do_not_split(#[case] list: &str, #[case] items: &[&str]) {
        assert_eq!(Event::split_list(list), items);
    }

    #[rstest]
    #[case("cylces", "did you mean cycles?")]
    #[case("cylces:u", "did you mean cycles?")]
    #[case("cycles:x", "'x' is no modifier")]
    #[case("cycles,", "empty")]
    #[case("{cycles,instructions", "one { and one }")]
    #[case("{cycles,{cs}}", "one { and one }")]
    #[case("{cycles,cs}:S", "'S' is no modifier")]
    #[case("software/config=2", "end with /")]
    #[case("r12345678901234567", "unknown event")]
    fn refusals(#[case] list: &str, #[case] cause: &str) {
        let message = Event::parse_list(list).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
