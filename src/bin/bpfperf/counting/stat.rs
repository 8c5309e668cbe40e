//! `bpfperf stat`: its flags, and how a count is run.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bpfperf::counter::{Cgroup, Counter, Program, Scope, Target};
use bpfperf::cpu::CpuSet;
use bpfperf::event::Event;
use bpfperf::workload::{Running, Supervisor, Wake, Workload};

use super::output::{Output, Style};
use super::places::{Places, Split};
use super::repeat::Repeats;
use super::report::{DURATION, View};
use super::run::{Run, milliseconds};
use crate::loading::{EventFlags, Filters};

const DEFAULT_EVENTS: &str = "task-clock,context-switches,cpu-migrations,page-faults,\
                              cycles,instructions,branches,branch-misses";
/// What each `-d` adds.
const DETAILS: [&str; 3] = [
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
];

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are perf's flags")]
pub struct Stat {
    #[command(flatten)]
    events: EventFlags,
    /// Add events of the caches; up to three times
    #[arg(short, long, action = clap::ArgAction::Count)]
    detailed: u8,
    #[command(flatten)]
    files: crate::loading::EventFiles,

    /// Count on all CPUs (the default without a command)
    #[arg(short, long, conflicts_with = "tasks")]
    all_cpus: bool,
    /// Count on these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "LIST", conflicts_with = "tasks")]
    cpu: Option<CpuSet>,
    /// Count for these processes, and for the children that they fork
    #[arg(short, long, value_delimiter = ',', group = "tasks")]
    pid: Vec<u32>,
    /// Count for these threads
    #[arg(short, long, value_delimiter = ',', group = "tasks")]
    tid: Vec<u32>,
    /// Count while these BPF programs run, each given by id, name, tag or pinned path
    #[arg(short, long, value_name = "PROGRAMS", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["tasks", "for_each_cgroup"])]
    bpf_prog: Vec<String>,
    /// Count for each of these cgroups, given by name or regular expression
    #[arg(
        long,
        value_name = "CGROUPS",
        value_delimiter = ',',
        conflicts_with = "tasks"
    )]
    for_each_cgroup: Vec<String>,
    /// Share perf events with the other users of this flag
    #[arg(long)]
    bpf_counters: bool,

    /// Print the counts every MS milliseconds
    #[arg(short = 'I', long, value_name = "MS")]
    interval_print: Option<NonZeroU32>,
    /// Stop after N intervals
    #[arg(long, value_name = "N", requires = "interval_print")]
    interval_count: Option<NonZeroU32>,
    /// Stop after MS milliseconds
    #[arg(long, value_name = "MS")]
    timeout: Option<NonZeroU32>,

    /// Start to count after MS milliseconds
    #[arg(
        short = 'D',
        long,
        value_name = "MS",
        default_value = "0",
        hide_default_value = true
    )]
    delay: u32,
    /// Run the command N times, and print the mean and its standard error
    #[arg(
        short,
        long,
        value_name = "N",
        requires = "command",
        conflicts_with = "interval_print"
    )]
    repeat: Option<NonZeroU32>,

    /// Print each CPU's counts
    #[arg(short = 'A', long, group = "split")]
    no_aggr: bool,
    /// Print each core's counts
    #[arg(long, group = "split")]
    per_core: bool,
    /// Print each socket's counts
    #[arg(long, group = "split")]
    per_socket: bool,
    /// Print the counts of each thread of -p or -t
    #[arg(
        long,
        group = "split",
        requires = "tasks",
        conflicts_with = "bpf_counters"
    )]
    per_thread: bool,
    /// Print each BPF program's counts, not their sum
    #[arg(long, requires = "bpf_prog")]
    per_prog: bool,
    /// Print fields apart by SEP
    #[arg(short = 'x', long, value_name = "SEP", allow_hyphen_values = true)]
    field_separator: Option<String>,
    /// Print a JSON object for each count
    #[arg(
        short,
        long,
        visible_alias = "json",
        conflicts_with = "field_separator"
    )]
    json_output: bool,
    /// Print to FILE, not to standard error
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add to the end of FILE
    #[arg(long, requires = "output")]
    append: bool,

    /// Run this command, stop when it ends, and exit with its status
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Stat {
    pub fn run(mut self) -> Result<ExitCode> {
        self.complete_events();
        let (events, mut filters) = self.files.events(&self.events)?;
        // As in perf, a command only times events that cannot follow it.
        self.all_cpus |= events.iter().any(Event::is_uncore)
            && events
                .iter()
                .all(|event| event.is_uncore() || event.name() == DURATION);
        let mut output = Output::open(self.output.as_deref(), self.append, self.style())?;
        let (mut repeats, mut status) = (Repeats::default(), 0);
        // It outlives the runs, so that a signal between two of them is not lost.
        let mut signals = Supervisor::new(if self.is_repeated() {
            &[libc::SIGINT, libc::SIGTERM]
        } else {
            &[]
        })?;
        for _ in 0..self.repeat.map_or(1, NonZeroU32::get) {
            let own = self.count(&events, &mut filters, &mut output, &mut repeats)?;
            status = if status == 0 { own } else { status };
            if signals.wait(Some(Instant::now()))? == Wake::Signal {
                break;
            }
        }
        if self.is_repeated() {
            output.mean(&self.title(), &repeats.mean(), &repeats.elapsed)?;
        }
        filters.discard();
        Ok(status.into())
    }

    fn is_repeated(&self) -> bool {
        self.repeat.is_some_and(|count| count.get() > 1)
    }

    fn complete_events(&mut self) {
        let lists = &mut self.events.0;
        let default = lists.is_empty().then_some(DEFAULT_EVENTS);
        let added = default
            .iter()
            .chain(DETAILS.iter().take(self.detailed.into()));
        lists.extend(added.map(|list| (list.to_string(), Vec::new())));
        // The kernel has no such event, so one that never fires keeps its place.
        let stand_in = format!("software/dummy,name={DURATION}/u");
        for (list, _) in lists
            .iter_mut()
            .filter(|list| list.0.to_lowercase().contains(DURATION))
        {
            let items = Event::split_list(list).into_iter();
            let items = items.map(|item| {
                if item.eq_ignore_ascii_case(DURATION) {
                    &stand_in
                } else {
                    item
                }
            });
            *list = items.collect::<Vec<_>>().join(",");
        }
    }

    /// Runs the command once, if there is one, and gives its status.
    fn count(
        &self,
        events: &[Event],
        filters: &mut Filters,
        output: &mut Output,
        repeats: &mut Repeats,
    ) -> Result<u8> {
        let held = crate::hold(&self.command)?;
        let mut target = self.target(held.as_ref())?;
        let own_command = matches!(target, Target::FromExec(_) | Target::SharedFromExec(_));
        target = match target {
            Target::FromExec(pid) if self.delay > 0 => Target::Direct(Scope::Processes(vec![pid])),
            Target::SharedFromExec(pid) if self.delay > 0 => {
                Target::Shared(Scope::Processes(vec![pid]))
            }
            target => target,
        };
        let mut supervisor = Supervisor::new(&[libc::SIGINT, libc::SIGTERM])?;
        let mut counter = open(events, &target)?;
        supervisor.watch(&self.pid, &self.tid)?;
        let view = View {
            places: Places::new(self.split(), &counter.read()?.sum())?,
            per_row: self.per_prog || !self.for_each_cgroup.is_empty(),
            cpus: self.cpu.clone(),
        };

        let start = Instant::now();
        if !own_command && self.delay == 0 {
            counter.enable()?;
        }
        held.map(|held| supervisor.release(held)).transpose()?;
        let deadline = self.timeout.map(|timeout| start + milliseconds(timeout));
        let mut run = Run {
            counter,
            filters,
            view,
            start,
            deadline,
        };
        let mut follow = || {
            if repeats.elapsed.count == 0 {
                output.begin()?;
                if let Some(reason) = run.counter.unshared_reason() {
                    output.warn(&format!("counting unshared: {}", super::explain(reason)))?;
                }
            }
            if self.delay > 0 {
                run.delay(&mut supervisor, Duration::from_millis(self.delay.into()))?;
            }
            if let Some(interval) = self.interval_print {
                return run.count_intervals(&mut supervisor, output, interval, self.interval_count);
            }
            let (report, elapsed) = run.count_once(&mut supervisor)?;
            if self.is_repeated() {
                repeats.add(report, elapsed);
                return Ok(());
            }
            let command = supervisor.command().filter(|_| own_command);
            output.summary(
                &self.title(),
                &report,
                elapsed,
                command.and_then(Running::cpu_times),
            )
        };
        let outcome = follow();
        drop(run);
        // After a failure of ours too, the command gets its chance to clean up.
        let status = supervisor.finish();
        outcome.and(Ok(status?))
    }

    fn split(&self) -> Split {
        let flags = [
            (self.no_aggr, Split::Cpu),
            (self.per_core, Split::Core),
            (self.per_socket, Split::Socket),
            (self.per_thread, Split::Thread),
        ];
        flags
            .iter()
            .find(|flag| flag.0)
            .map_or(Split::None, |flag| flag.1)
    }

    fn target(&self, workload: Option<&Workload>) -> Result<Target> {
        // Programs and cgroups are counted everywhere; -C only selects what is shown.
        self.cpu.iter().try_for_each(CpuSet::check_possible)?;
        if !self.bpf_prog.is_empty() {
            let mut programs = find_all(&self.bpf_prog, Program::find)?;
            // A program that was named twice would be in the sum twice.
            let mut seen = std::collections::HashSet::new();
            programs.retain(|program| seen.insert(program.id()));
            return Ok(Target::Programs(programs));
        }
        if !self.for_each_cgroup.is_empty() {
            return find_all(&self.for_each_cgroup, Cgroup::find).map(Target::Cgroups);
        }
        let target = match (&self.cpu, workload) {
            (Some(cpus), _) => Target::Direct(Scope::Cpus(cpus.clone())),
            _ if !self.pid.is_empty() => Target::Direct(Scope::Processes(self.pid.clone())),
            _ if !self.tid.is_empty() => Target::Direct(Scope::Threads(self.tid.clone())),
            (_, Some(workload)) if !self.all_cpus => Target::FromExec(workload.pid()),
            _ => Target::Direct(Scope::System),
        };
        Ok(match target {
            Target::FromExec(pid) if self.bpf_counters => Target::SharedFromExec(pid),
            Target::Direct(scope) if self.bpf_counters => Target::Shared(scope),
            Target::Direct(Scope::System | Scope::Cpus(_)) => target,
            _ if self.no_aggr => bail!("-A needs -a, -C or --bpf-counters"),
            _ if self.per_core || self.per_socket => {
                bail!("--per-core and --per-socket need -a, -C or --bpf-counters")
            }
            _ => target,
        })
    }

    fn style(&self) -> Style {
        match self.field_separator.as_deref() {
            Some("\\t") => Style::Fields("\t".to_owned()),
            Some(separator) => Style::Fields(separator.to_owned()),
            None if self.json_output => Style::Json,
            None => Style::Table,
        }
    }

    fn title(&self) -> String {
        let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let everything = self.all_cpus || !self.for_each_cgroup.is_empty();
        match &self.cpu {
            _ if !self.bpf_prog.is_empty() => {
                format!("'BPF program(s) {}'", self.bpf_prog.join(","))
            }
            Some(cpus) => format!("'CPU(s) {cpus}'"),
            _ if !self.pid.is_empty() => format!("process id '{}'", list(&self.pid)),
            _ if !self.tid.is_empty() => format!("thread id '{}'", list(&self.tid)),
            _ if everything || self.command.is_empty() => "'system wide'".to_owned(),
            _ => format!("'{}'", self.command.join(" ".as_ref()).display()),
        }
    }
}

fn find_all<T>(names: &[String], find: fn(&str) -> bpfperf::Result<Vec<T>>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for name in names {
        all.extend(find(name)?);
    }
    Ok(all)
}

/// Like perf, this counts in user mode only where no more is allowed. The events' names show it.
fn open(events: &[Event], target: &Target) -> bpfperf::Result<Counter> {
    match Counter::open(events, target) {
        Err(refusal @ bpfperf::Error::Permission { .. }) => {
            let events: Vec<_> = events
                .iter()
                .map(Event::in_user_mode)
                .collect::<Result<_, _>>()?;
            Counter::open(&events, target).or(Err(refusal))
        }
        opened => opened,
    }
}
