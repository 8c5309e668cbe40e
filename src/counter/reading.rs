//! What a counter has counted.

use std::collections::BTreeMap;

use super::count::Count;
use crate::cpu::{Gap, PerCpu};

/// A counter's totals at one moment.
#[derive(Clone, Debug)]
pub struct Reading {
    pub(super) rows: Vec<Row>,
    pub(super) gaps: Vec<Gap>,
    pub(super) shortfalls: BTreeMap<Shortfall, u64>,
}

/// A reason why counts may be too low.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Shortfall {
    /// A task executed the set-user-id, set-group-id or unreadable program with this name, and the
    /// kernel ended its direct count. The children that it forked afterwards have none.
    Detached(String),
    /// For this reason, a [`Detached`](Self::Detached) task may have gone unnoticed.
    UnseenExecs(String),
    /// For this reason no kprobe is on the exits of tasks, so a shared count ends a little earlier in
    /// each than a direct one.
    EarlyExits(String),
    /// See [`Reading::late_moves`].
    LateMove,
    /// A task ran more than 64 levels below any counted cgroup, and was charged to none.
    DeepCgroup,
}

impl Shortfall {
    /// A warning for users, if it arose this many times.
    pub fn describe(&self, times: u64) -> String {
        match self {
            Self::Detached(program) => format!(
                "{times} tasks and their children were not counted after their exec of {program:?}, \
             which is set-user-id, set-group-id or unreadable; --bpf-counters counts them"
            ),
            Self::UnseenExecs(why) => format!(
                "a set-user-id program ends its task's count, and not all execs were checked for one: {why}"
            ),
            Self::EarlyExits(why) => format!(
                "tasks are not counted after sched_process_exit, which is before they close their files: {why}"
            ),
            Self::LateMove => format!(
                "after {times} moves between cgroups, a running task may have stayed charged to \
             its old one until the next timer"
            ),
            Self::DeepCgroup => {
                "tasks that ran more than 64 levels below any of these cgroups were not counted"
                    .into()
            }
        }
    }
}

impl Reading {
    /// A row for each program or cgroup, in the order given; otherwise one row.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The intervals in which the counter was enabled and a CPU may have run uncounted.
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    /// The moves between cgroups after which a running task may have stayed charged to its old
    /// cgroup until its CPU's next timer. That takes a kernel without kprobes, or one whose
    /// `perf_event` controller is not active in cgroup v2.
    pub fn late_moves(&self) -> u64 {
        self.times(&Shortfall::LateMove)
    }

    /// What else the counts may lack, and how often that arose. A lasting cause arises once.
    pub fn shortfalls(&self) -> impl Iterator<Item = (&Shortfall, u64)> {
        let all = self.shortfalls.iter();
        all.filter_map(|(what, &times)| (times > 0).then_some((what, times)))
    }

    fn times(&self, what: &Shortfall) -> u64 {
        self.shortfalls.get(what).copied().unwrap_or(0)
    }

    /// What was added after `earlier`, a reading of the same counter.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let rows = self.rows.iter().zip(&earlier.rows);
        let added = |(what, times): (&Shortfall, u64)| {
            (what.clone(), times.saturating_sub(earlier.times(what)))
        };
        Self {
            rows: rows.map(|(now, then)| now.merge(then, false)).collect(),
            gaps: self.gaps.iter().skip(earlier.gaps.len()).copied().collect(),
            shortfalls: self.shortfalls().map(added).collect(),
        }
    }

    /// The sum of all rows, without a name. Nested cgroups are in it more than once.
    #[expect(clippy::missing_panics_doc, reason = "a counter has at least one row")]
    pub fn sum(&self) -> Row {
        let rows = self.rows.iter().cloned();
        let sum = rows.reduce(|sum, row| sum.merge(&row, true));
        Row {
            name: String::new(),
            ..sum.expect("a row")
        }
    }
}

/// The counts of one program, one cgroup, or a whole scope.
#[derive(Clone, Debug)]
pub struct Row {
    pub(super) name: String,
    pub(super) counts: Vec<Count>,
    pub(super) runs: Option<Runs>,
}

impl Row {
    pub(super) fn new(name: impl Into<String>, counts: Vec<Count>) -> Self {
        Self {
            name: name.into(),
            counts,
            runs: None,
        }
    }

    /// The program as `ID:NAME`, or the cgroup's name; otherwise empty.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A count for each event, in the order given.
    pub fn counts(&self) -> &[Count] {
        &self.counts
    }

    /// How often the program ran, if this is a program's row.
    pub fn runs(&self) -> Option<&Runs> {
        self.runs.as_ref()
    }

    /// Adds or subtracts a row of the same counter.
    fn merge(&self, other: &Self, add: bool) -> Self {
        let number = |a: u64, b: u64| if add { a + b } else { a.saturating_sub(b) };
        let counts = self
            .counts
            .iter()
            .zip(&other.counts)
            .map(|(a, b)| a.merge(b, add));
        let runs = self.runs.as_ref().zip(other.runs.as_ref());
        Self {
            name: self.name.clone(),
            counts: counts.collect(),
            runs: runs.map(|(a, b)| Runs {
                per_cpu: a.per_cpu.combine(&b.per_cpu, number),
                unmeasured: number(a.unmeasured, b.unmeasured),
                skipped: number(a.skipped, b.skipped),
            }),
        }
    }
}

/// How often a program ran while the counter was enabled.
#[derive(Clone, Debug)]
pub struct Runs {
    pub(super) per_cpu: PerCpu<u64>,
    pub(super) unmeasured: u64,
    /// Runs at whose end the kernel skipped the probe. It does not say on which CPU.
    pub(super) skipped: u64,
}

impl Runs {
    /// The runs on all CPUs.
    pub fn total(&self) -> u64 {
        self.per_cpu.values().sum::<u64>() + self.skipped
    }

    /// The runs on each CPU. Some [unmeasured](Self::unmeasured) runs are only in the total.
    pub fn per_cpu(&self) -> &PerCpu<u64> {
        &self.per_cpu
    }

    /// Runs whose events may be missing from the counts: no event could be read, or the run
    /// overlapped the probes of another run.
    pub fn unmeasured(&self) -> u64 {
        self.unmeasured + self.skipped
    }
}
