//! Adds a profile's stacks up into the rows of `bpfperf report`.

use std::cmp::Reverse;

use bpfperf::record::file::{Mode, SourceLine};
use bpfperf::record::{EventProfile, Place, Stack};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

pub const UNKNOWN: &str = "[unknown]";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Key {
    #[value(alias = "command")]
    Comm,
    /// The thread and its last name, as in perf
    #[value(alias = "tid")]
    Pid,
    /// The process
    Tgid,
    Cpu,
    #[value(alias = "object")]
    Dso,
    #[value(alias = "sym")]
    Symbol,
    /// In a BPF program the source line, and elsewhere the function
    Srcline,
}

/// What a row has under one key.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Cell<'a> {
    Name(&'a str),
    Number(Option<u32>),
    Thread(Option<u32>, &'a str),
    Symbol(char, &'a str),
    Line(&'a SourceLine),
}

impl Key {
    /// The column's heading, and its name in JSON.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Comm => ("Command", "command"),
            Self::Pid => ("Pid:Command", "tid"),
            Self::Tgid => ("Tgid", "pid"),
            Self::Cpu => ("CPU", "cpu"),
            Self::Dso => ("Shared Object", "object"),
            Self::Symbol => ("Symbol", "symbol"),
            Self::Srcline => ("Source:Line", "line"),
        }
    }

    fn of<'a>(self, stack: &'a Stack, place: &'a Place, with_mode: bool) -> Cell<'a> {
        let name = symbol(place).unwrap_or(UNKNOWN);
        match self {
            Self::Comm => Cell::Name(&stack.command),
            Self::Pid => Cell::Thread(stack.task.map(|task| task.1), &stack.last_command),
            Self::Tgid => Cell::Number(stack.task.map(|task| task.0)),
            Self::Cpu => Cell::Number(stack.cpu),
            Self::Dso => Cell::Name(object(place)),
            Self::Symbol if with_mode => Cell::Symbol(letter(place.mode), name),
            Self::Symbol => Cell::Name(name),
            Self::Srcline => place.line.as_deref().map_or(Cell::Name(name), Cell::Line),
        }
    }
}

impl Cell<'_> {
    pub fn text(self) -> String {
        let signed = |number: Option<u32>| number.map_or(-1, u32::cast_signed);
        match self {
            Self::Name(name) => name.to_owned(),
            Self::Number(number) => format!("{:03}", signed(number)),
            Self::Thread(tid, command) => format!("{:7}:{command}", signed(tid)),
            Self::Symbol(mode, name) => format!("[{mode}] {name}"),
            Self::Line(line) => format!("{}  {}", line_name(line), line.text),
        }
    }

    pub fn json(self) -> Value {
        match self {
            Self::Name(name) | Self::Symbol(_, name) => name.into(),
            Self::Number(number) | Self::Thread(number, _) => number.into(),
            Self::Line(line) => {
                json!({ "file": line.file, "number": line.number, "text": line.text })
            }
        }
    }
}

pub fn line_name(line: &SourceLine) -> String {
    format!(
        "{}:{}",
        line.file.rsplit('/').next().unwrap_or_default(),
        line.number
    )
}

/// perf's mark for a mode.
fn letter(mode: Mode) -> char {
    match mode {
        Mode::Kernel => 'k',
        Mode::Hypervisor => 'H',
        Mode::GuestKernel => 'g',
        Mode::GuestUser => 'u',
        _ => '.',
    }
}

pub fn object(place: &Place) -> &str {
    place.location.as_ref().map_or(UNKNOWN, |at| &at.object)
}

pub fn symbol(place: &Place) -> Option<&str> {
    place.location.as_ref()?.symbol.as_deref()
}

/// A frame's name in a graph.
pub fn frame_name(place: &Place) -> &str {
    symbol(place).unwrap_or_else(|| object(place))
}

#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub samples: u64,
    pub period: u64,
}

impl Weight {
    fn plus(self, stack: &Stack) -> Self {
        Self {
            samples: self.samples + stack.samples,
            period: self.period.saturating_add(stack.period),
        }
    }

    pub fn of(event: &EventProfile) -> Self {
        event.stacks.iter().fold(Self::default(), Self::plus)
    }
}

#[derive(Default)]
pub struct Row<'a> {
    pub cells: Vec<Cell<'a>>,
    /// The samples that fell here.
    pub own: Weight,
    /// Those, and the ones in what was called from here.
    pub children: Weight,
    /// All their stacks, each with the innermost of its frames that belongs to this row.
    pub stacks: Vec<(&'a Stack, usize)>,
}

/// The heaviest comes first. With `children`, a caller gets a row too.
pub fn add_up<'a>(
    event: &'a EventProfile,
    keys: &[Key],
    children: bool,
    with_mode: bool,
) -> Vec<Row<'a>> {
    let (mut rows, mut cells) = (FxHashMap::<Vec<Cell<'a>>, Row<'a>>::default(), Vec::new());
    for stack in &event.stacks {
        for (depth, place) in
            stack
                .frames
                .iter()
                .enumerate()
                .take(if children { usize::MAX } else { 1 })
        {
            cells.clear();
            cells.extend(keys.iter().map(|key| key.of(stack, place, with_mode)));
            let row = match rows.get_mut(&cells) {
                Some(row) => row,
                None => rows.entry(cells.clone()).or_default(),
            };
            // A recursive function counts once in each sample.
            if row
                .stacks
                .last()
                .is_none_or(|last| !std::ptr::eq(last.0, stack))
            {
                row.stacks.push((stack, depth));
                row.children = row.children.plus(stack);
                row.own = if depth == 0 {
                    row.own.plus(stack)
                } else {
                    row.own
                };
            }
        }
    }
    let mut rows: Vec<_> = rows
        .into_iter()
        .map(|(cells, row)| Row { cells, ..row })
        .collect();
    rows.sort_by(|a, b| {
        (Reverse(a.children.period), &a.cells).cmp(&(Reverse(b.children.period), &b.cells))
    });
    rows
}
