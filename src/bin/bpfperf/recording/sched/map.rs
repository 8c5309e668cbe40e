//! `bpfperf sched map`: a line for each context switch, with a column for each CPU.

use std::collections::{BTreeMap, HashMap};

use bpfperf::cpu::{CpuId, CpuSet};
use bpfperf::sched::{TaskId, What, for_each_event};

use crate::recording::output::{self, Input, Seconds, printable};

#[derive(clap::Args)]
pub struct Command {
    #[command(flatten)]
    input: Input,
    /// Show only these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST")]
    cpus: Option<CpuSet>,
    /// Leave out the columns of CPUs that never switch, such as offline ones
    #[arg(long)]
    compact: bool,
}

/// The kernel has no more, so a higher id is damage, which must not make endless lines.
const MAX_CPUS: u32 = 8192;

/// A0 to Z9 as in perf, which then starts again. These go on with A10.
fn short_name(number: usize) -> String {
    let letter = ('A'..='Z').nth(number % 26).unwrap_or('?');
    format!("{letter}{}", number / 26)
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        let shows = |cpu| {
            cpu < MAX_CPUS && (self.cpus.as_ref()).is_none_or(|cpus| cpus.contains(CpuId::new(cpu)))
        };
        // The columns are known only at the end.
        let (mut switches, mut running) = (Vec::new(), BTreeMap::new());
        let mut known = HashMap::from([(TaskId::IDLE, (".".to_owned(), None))]);
        let trace = for_each_event(self.input.path(), |event, tasks| {
            if let What::Switch { to, .. } = event.what
                && shows(event.cpu)
            {
                let (next, task) = (known.len() - 1, &tasks[to]);
                let (_, told) = known.entry(to).or_insert_with(|| (short_name(next), None));
                let is_new = told.as_ref() != Some(&task.name);
                let legend = is_new
                    .then(|| format!("{}:{}", printable(told.insert(task.name.clone())), task.tid));
                switches.push((event.time, event.cpu, to, legend));
                running.insert(event.cpu, "");
            }
            anyhow::Ok(())
        })?;
        output::warn(&trace.warnings);
        let last = running.keys().last().copied().filter(|_| !self.compact);
        running.extend(
            (0..last.unwrap_or(0))
                .filter(|&cpu| shows(cpu))
                .map(|cpu| (cpu, "")),
        );
        let width = short_name(known.len().saturating_sub(2)).len();
        Ok(output::print(|out| {
            for (time, cpu, task, legend) in &switches {
                let short = &*known[task].0;
                running.insert(*cpu, short);
                write!(out, "  ")?;
                for (column, name) in &running {
                    write!(
                        out,
                        "{}{name:width$} ",
                        if column == cpu { '*' } else { ' ' }
                    )?;
                }
                write!(out, "  {:12} secs", Seconds(*time))?;
                legend
                    .iter()
                    .try_for_each(|name| write!(out, " {short:width$} => {name}"))?;
                writeln!(out)?;
            }
            Ok(())
        })?)
    }
}
