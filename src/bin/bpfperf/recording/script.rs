//! `bpfperf script`: each sample as text, in the form of `perf script`.

use std::io::{self, Write};

use anyhow::{Result, anyhow, ensure};
use bpfperf::cpu::{CpuId, CpuSet};
use bpfperf::record::file::{EventInfo, Format, Value};
use bpfperf::record::{NamedSample, Place, Site, for_each_sample};
use clap::ValueEnum;

use super::header;
use super::output::{self, Input, Seconds, printable};
use super::rows::{UNKNOWN, line_name, object, symbol};

#[derive(clap::Args)]
pub struct Script {
    #[command(flatten)]
    input: Input,
    /// The fields to print, or with + and - those to add and drop: comm, pid, tid, cpu, time, period,
    /// event, trace, ip, sym, symoff, dso, srcline and srccode
    #[arg(
        short = 'F',
        long,
        value_name = "FIELDS",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    fields: Vec<String>,
    /// Leave out the callers
    #[arg(short = 'G', long)]
    hide_call_graph: bool,
    /// Print at most N frames of each stack
    #[arg(long, value_name = "N")]
    max_stack: Option<usize>,
    /// Print times in nanoseconds
    #[arg(long)]
    ns: bool,
    /// Start with where and how the recording was made
    #[arg(long)]
    header: bool,
    /// Only the samples on these CPUs
    #[arg(short = 'C', long, value_name = "LIST")]
    cpu: Option<CpuSet>,
    /// Only those of these commands
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    comms: Vec<String>,
    /// Only those of these processes
    #[arg(long, value_name = "PIDS", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only those of these threads
    #[arg(long, value_name = "TIDS", value_delimiter = ',')]
    tid: Vec<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Field {
    Comm,
    Pid,
    Tid,
    Cpu,
    Time,
    Period,
    Event,
    Trace,
    Ip,
    Sym,
    Symoff,
    Dso,
    Srcline,
    Srccode,
}

#[derive(Clone, Copy, Default)]
struct Fields(u16);

impl Fields {
    fn of(fields: &[Field]) -> Self {
        Self(fields.iter().map(|&field| 1 << field as u16).sum())
    }

    fn has(self, field: Field) -> bool {
        self.0 >> field as u16 & 1 != 0
    }
}

/// What `-F` names plainly, with `+` and with `-`.
#[derive(Default)]
struct Choice([Fields; 3]);

impl Choice {
    fn parse(words: &[String]) -> Result<Self> {
        let mut choice = Self::default();
        for word in words.iter().map(|word| word.trim()) {
            let name = word.trim_start_matches(['+', '-']);
            let field = Field::from_str(name, true).map_err(|_| {
                anyhow!("the field {name:?} is not supported; --help lists those that are")
            })?;
            let list = ['+', '-'].iter().position(|&sign| word.starts_with(sign));
            choice.0[list.map_or(0, |sign| sign + 1)].0 |= Fields::of(&[field]).0;
        }
        let [only, added, dropped] = choice.0;
        ensure!(
            only.0 == 0 || added.0 | dropped.0 == 0,
            "-F takes plain fields or fields with + and -, not both"
        );
        Ok(choice)
    }

    fn for_event(&self, event: &EventInfo, has_stack: bool) -> Fields {
        use Field::{Comm, Cpu, Dso, Event, Ip, Period, Sym, Symoff, Tid, Time, Trace};
        let [only, added, dropped] = self.0;
        let mut usual = Fields::of(&[
            Comm,
            Tid,
            Cpu,
            Time,
            Event,
            if event.is_tracepoint() { Trace } else { Period },
        ]);
        if has_stack || !event.is_tracepoint() {
            usual.0 |= Fields::of(&[Ip, Sym, Symoff, Dso]).0;
        }
        if only.0 == 0 {
            Fields((usual.0 | added.0) & !dropped.0)
        } else {
            only
        }
    }
}

/// A place's names, ready to print.
struct Names {
    symbol: Option<String>,
    object: String,
}

impl Names {
    fn of(place: &Place) -> Self {
        Self {
            symbol: symbol(place).map(printable),
            object: printable(place.path.as_deref().unwrap_or(object(place))),
        }
    }
}

impl Script {
    pub fn run(self) -> Result<()> {
        let choice = Choice::parse(&self.fields)?;
        let (mut out, mut names, mut owes_header) = (output::stdout(), Vec::new(), self.header);
        let contents = for_each_sample(self.input.path(), |named| {
            if std::mem::take(&mut owes_header) {
                header::print(named.metadata, &mut out)?;
            }
            names.extend(named.places[names.len()..].iter().map(Names::of));
            for share in named.sample.periods().filter(|_| self.shows(&named)) {
                self.print(&named, share, &choice, &names, &mut out)?;
            }
            anyhow::Ok(())
        })?;
        if owes_header {
            header::print(&contents.metadata, &mut out)?;
        }
        out.flush()?;
        output::warn(&contents.warnings);
        Ok(())
    }

    fn shows(&self, named: &NamedSample<'_>) -> bool {
        let (origin, is_in) = (named.origin, |ids: &[u32], id| {
            ids.is_empty() || ids.contains(&id)
        });
        is_in(&self.pid, origin.pid)
            && is_in(&self.tid, origin.tid)
            && (self.comms.is_empty() || self.comms.iter().any(|name| **name == **named.command))
            && (self.cpu.as_ref())
                .is_none_or(|cpus| origin.cpu.is_some_and(|cpu| cpus.contains(CpuId::new(cpu))))
    }

    fn print(
        &self,
        named: &NamedSample<'_>,
        (event, period): (usize, u64),
        choice: &Choice,
        texts: &[Names],
        out: &mut impl Write,
    ) -> io::Result<()> {
        let (origin, events) = (named.origin, &named.metadata.events);
        let has_stack = events[named.sample.event].has_call_chains() && !self.hide_call_graph;
        let fields = choice.for_event(&events[event], has_stack);
        let has_stack = has_stack && fields.has(Field::Ip);
        if fields.has(Field::Comm) {
            // Readers of stacks take an indented line for a frame.
            let width = if has_stack { 0 } else { 16 };
            write!(out, "{:>width$} ", printable(named.command))?;
        }
        let (pid, tid) = (origin.pid.cast_signed(), origin.tid.cast_signed());
        match (fields.has(Field::Pid), fields.has(Field::Tid)) {
            (true, true) => write!(out, "{pid:7}/{tid:<7} ")?,
            (true, false) => write!(out, "{pid:7} ")?,
            (false, true) => write!(out, "{tid:7} ")?,
            (false, false) => {}
        }
        if let Some(cpu) = origin.cpu.filter(|_| fields.has(Field::Cpu)) {
            write!(out, "[{cpu:03}] ")?;
        }
        match fields.has(Field::Time) && events[event].has_times() {
            true if self.ns => write!(
                out,
                "{:5}.{:09}: ",
                origin.time / 1_000_000_000,
                origin.time % 1_000_000_000
            )?,
            true => write!(out, "{:12}: ", Seconds(origin.time))?,
            false => {}
        }
        if fields.has(Field::Period) {
            write!(out, "{period:10} ")?;
        }
        if fields.has(Field::Event) {
            write!(out, "{}: ", printable(&events[event].name))?;
        }
        if fields.has(Field::Trace) && event == named.sample.event {
            trace(named, out)?;
        }
        let depth = if has_stack {
            self.max_stack.unwrap_or(usize::MAX)
        } else {
            1
        };
        for site in named
            .stack
            .iter()
            .take(depth)
            .filter(|_| fields.has(Field::Ip))
        {
            let lead = if has_stack { "\n\t" } else { " " };
            write!(out, "{lead}{:16x}", site.address)?;
            frame(
                site,
                (&named.places[site.place], &texts[site.place]),
                fields,
                out,
            )?;
        }
        let line = named.places[named.stack[0].place].line.as_ref();
        if let Some(line) = line.filter(|_| fields.has(Field::Srccode)) {
            write!(out, "\n|{:<8} {}", line.number, printable(&line.text))?;
        }
        out.write_all(if has_stack { b"\n\n" } else { b"\n" })
    }
}

fn trace(named: &NamedSample<'_>, out: &mut impl Write) -> io::Result<()> {
    let fields = named.metadata.events[named.sample.event]
        .format
        .iter()
        .flat_map(Format::fields);
    for (index, field) in fields
        .filter(|field| !field.name().starts_with("common_"))
        .enumerate()
    {
        let (gap, name) = (if index == 0 { "" } else { " " }, printable(field.name()));
        match field.value(named.sample) {
            Some(Value::Text(text)) => write!(out, "{gap}{name}={}", printable(&text))?,
            Some(value) => write!(out, "{gap}{name}={value}")?,
            None => {}
        }
    }
    Ok(())
}

fn frame(
    site: &Site,
    (place, names): (&Place, &Names),
    fields: Fields,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut put = |parts: &[&str]| {
        parts
            .iter()
            .try_for_each(|part| out.write_all(part.as_bytes()))
    };
    if fields.has(Field::Sym) {
        put(&[" ", names.symbol.as_deref().unwrap_or(UNKNOWN)])?;
        if fields.has(Field::Symoff) && names.symbol.is_some() {
            put(&[&format!("+{:#x}", site.offset)])?;
        }
    }
    if fields.has(Field::Dso) {
        put(&[" (", &names.object, ")"])?;
    }
    match place.line.as_ref().filter(|_| fields.has(Field::Srcline)) {
        Some(line) => put(&["\n  ", &printable(&line_name(line))]),
        None => Ok(()),
    }
}
