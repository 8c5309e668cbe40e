//! How long interrupts, softirqs and work items run, and wait to run, on each CPU.

use std::cmp::Reverse;
use std::fs;

use super::session::{Parts, Session, low_half};
use super::{Losses, Options, Times};
use crate::counter::Scope;
use crate::counter::object::built_in;
use crate::cpu::CpuId;
use crate::error::{Error, Result};
use crate::record::symbols::KernelSymbols;

/// A kind of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Class {
    /// The handlers of numbered interrupts.
    Irq,
    /// Softirqs.
    Softirq,
    /// The items of workqueues.
    Workqueue,
}

impl Class {
    /// Every class.
    pub const ALL: &[Self] = &[Self::Irq, Self::Softirq, Self::Workqueue];

    /// `irq`, `softirq` or `workqueue`.
    pub fn name(self) -> &'static str {
        ["irq", "softirq", "workqueue"][self as usize]
    }

    /// The programs, each with its tracepoint.
    fn hooks(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Irq => &[
                ("bpfperf_irq_in", "irq:irq_handler_entry"),
                ("bpfperf_irq_out", "irq:irq_handler_exit"),
            ],
            Self::Softirq => &[
                ("bpfperf_raise", "irq:softirq_raise"),
                ("bpfperf_soft_in", "irq:softirq_entry"),
                ("bpfperf_soft_out", "irq:softirq_exit"),
            ],
            Self::Workqueue => &[
                ("bpfperf_queue", "workqueue:workqueue_activate_work"),
                ("bpfperf_work_in", "workqueue:workqueue_execute_start"),
                ("bpfperf_work_out", "workqueue:workqueue_execute_end"),
            ],
        }
    }
}

/// The runs of one interrupt, softirq or work function on one CPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Work {
    /// Its kind.
    pub class: Class,
    /// Where it started.
    pub cpu: CpuId,
    /// `ACTIONS:NUMBER` for an interrupt, the name in `/proc/softirqs`, or the function.
    pub name: String,
    /// From start to end, with whatever interrupted it.
    pub run: Times,
    /// From being raised or queued, on any CPU, to the start. Interrupts have none.
    pub latency: Times,
}

/// The runs that began and ended while the tool ran.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The longest total run time first.
    pub work: Vec<Work>,
    /// What is left out.
    pub losses: Losses,
}

/// Measures until it is finished or dropped.
pub struct Kwork(Session);

impl Kwork {
    /// Starts. The work is no task's, so the scope must be the system or some CPUs.
    pub fn start(classes: &[Class], options: &Options) -> Result<Self> {
        if !matches!(options.scope, Scope::System | Scope::Cpus(_)) {
            return Err(Error::invalid("kernel work belongs to CPUs, not to tasks"));
        }
        if classes.is_empty() {
            return Err(Error::invalid("no class of work is selected"));
        }
        let chosen = Class::ALL.iter().filter(|class| classes.contains(class));
        let hooks: Vec<_> = chosen.flat_map(|class| class.hooks()).collect();
        let parts = Parts {
            elf: built_in!("tool_kwork"),
            purpose: "time kernel work",
            programs: &hooks.iter().map(|hook| hook.0).collect::<Vec<_>>(),
            tables: &["queued", "pending", "totals"],
        };
        let mut session = Session::load(&parts, options, |_| Ok(()))?;
        for (program, tracepoint) in hooks {
            session.attach(program, tracepoint, "CONFIG_TRACEPOINTS")?;
        }
        session.begin()?;
        Ok(Self(session))
    }

    /// Stops, and reports.
    pub fn finish(mut self) -> Result<Report> {
        let mut losses = self.0.stop()?;
        let still_queued = self.0.size_of("queued")?;
        losses.map_full += self.0.count("waiting", 0)?.saturating_sub(still_queued);
        let softirqs = fs::read_to_string("/proc/softirqs").unwrap_or_default();
        let symbols = std::cell::LazyCell::new(KernelSymbols::load);
        let mut work = Vec::new();
        for (key, account) in self.0.entries("totals")? {
            let (class, id) = (Class::ALL[low_half(key[0]) as usize], key[2]);
            let name = match class {
                Class::Irq => Some(irq_name(id)),
                Class::Softirq => softirq_name(&softirqs, id),
                Class::Workqueue => symbols
                    .lookup(id)
                    .and_then(|at| Some(at.symbol?.to_string())),
            };
            work.push(Work {
                class,
                cpu: CpuId::new(low_half(key[1])),
                name: name.unwrap_or_else(|| format!("{id:#x}")),
                run: Times::from_words(&account),
                latency: Times::from_words(&account[3..]),
            });
        }
        work.sort_by_key(|work| (Reverse(work.run.total), work.cpu));
        Ok(Report { work, losses })
    }
}

fn irq_name(number: u64) -> String {
    let actions = fs::read(format!("/sys/kernel/irq/{number}/actions")).unwrap_or_default();
    match String::from_utf8_lossy(&actions).trim() {
        "" => format!("irq:{number}"),
        actions => format!("{actions}:{number}"),
    }
}

/// The file has a heading, and then a line for each vector in order.
fn softirq_name(softirqs: &str, vector: u64) -> Option<String> {
    let line = softirqs.lines().nth(usize::try_from(vector).ok()? + 1)?;
    Some(line.split_once(':')?.0.trim().to_owned())
}
