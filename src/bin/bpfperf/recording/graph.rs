//! `bpfperf report -g`: the call chains under a row.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::str::FromStr;

use anyhow::{Error, bail};

use super::output::{percent, printable};
use super::rows::{Row, frame_name};

/// Deeper branches are left out, since each is indented further.
const MAX_BRANCHES: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    None,
    Tree,
    Flat,
    Folded,
}

#[derive(Clone, Copy)]
pub struct Graph {
    form: Form,
    /// The smallest share that is shown, in percent.
    threshold: f64,
    from_caller: Option<bool>,
}

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut graph = Self {
            form: Form::Tree,
            threshold: 0.5,
            from_caller: None,
        };
        for word in text.to_lowercase().split(',').map(str::trim) {
            match (word, word.parse()) {
                ("none", _) => graph.form = Form::None,
                ("graph", _) => graph.form = Form::Tree,
                ("flat", _) => graph.form = Form::Flat,
                ("folded", _) => graph.form = Form::Folded,
                ("caller" | "callee", _) => graph.from_caller = Some(word == "caller"),
                ("function" | "percent", _) => {}
                (_, Ok(threshold @ 0.0..=100.0)) => graph.threshold = threshold,
                _ => bail!(
                    "{word:?} is not supported; there are graph, flat, folded, none, a percentage, caller and callee"
                ),
            }
        }
        Ok(graph)
    }
}

/// The names of some frames, and their period.
type Chain<'a> = (Vec<&'a str>, u64);

fn weight(chains: &[Chain<'_>]) -> u64 {
    chains
        .iter()
        .fold(0, |sum, chain| sum.saturating_add(chain.1))
}

impl Graph {
    pub fn is_shown(self) -> bool {
        self.form != Form::None
    }

    /// `total` is the event's period.
    pub fn print(
        self,
        row: &Row<'_>,
        children: bool,
        total: u64,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        if percent(row.children.period, total) < self.threshold {
            return Ok(());
        }
        let chains = row.stacks.iter().map(|&(stack, depth)| {
            let names = |frames| <[_]>::iter(frames).map(frame_name);
            // As in perf, a row's own samples show their whole stacks, and a caller what it called.
            let names = match (self.from_caller.unwrap_or(children), depth) {
                (true, 0) => names(&stack.frames[..]).rev().collect(),
                (true, _) => names(&stack.frames[..=depth]).rev().collect(),
                (false, _) => names(&stack.frames[depth..]).collect(),
            };
            (names, stack.period)
        });
        let mut chains: Vec<Chain<'_>> = chains.collect();
        chains.sort_unstable();
        if self.form == Form::Tree {
            writeln!(out, "{:12}|", "")?;
            if chains.iter().all(|chain| chain.0[0] == chains[0].0[0]) {
                self.trunk(
                    &chains,
                    0,
                    ("            ---", "               "),
                    total,
                    out,
                )?;
            } else {
                self.branches(&chains, 0, "            ", total, out)?;
            }
            return writeln!(out);
        }
        for same in self.heaviest(chains.chunk_by(|a, b| a.0 == b.0), total) {
            let (share, names) = (
                percent(weight(same), total),
                same[0].0.iter().map(|name| printable(name)),
            );
            if self.form == Form::Folded {
                writeln!(out, "{share:.2}% {}", names.collect::<Vec<_>>().join(";"))?;
            } else {
                writeln!(out, "{share:16.2}%")?;
                names.chain([String::new()]).try_for_each(|name| {
                    writeln!(out, "{}", format!("{:16}{name}", "").trim_end())
                })?;
            }
        }
        Ok(())
    }

    fn heaviest<'a, 'b>(
        self,
        groups: impl Iterator<Item = &'a [Chain<'b>]>,
        total: u64,
    ) -> Vec<&'a [Chain<'b>]> {
        let mut groups: Vec<_> = groups
            .filter(|group| percent(weight(group), total) >= self.threshold)
            .collect();
        groups.sort_by_cached_key(|group| Reverse(weight(group)));
        groups
    }

    /// Prints the frames from `depth` on that all of the sorted `chains` share, and then their branches.
    fn trunk(
        self,
        chains: &[Chain<'_>],
        mut depth: usize,
        (first, indent): (&str, &str),
        total: u64,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (low, high, mut lead) = (&chains[0].0, &chains[chains.len() - 1].0, first);
        while let Some(name) = low.get(depth).filter(|&name| high.get(depth) == Some(name)) {
            writeln!(out, "{lead}{}", printable(name))?;
            (depth, lead) = (depth + 1, indent);
        }
        self.branches(chains, depth, indent, total, out)
    }

    fn branches(
        self,
        chains: &[Chain<'_>],
        depth: usize,
        indent: &str,
        total: u64,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let groups = chains.chunk_by(|a, b| a.0.get(depth) == b.0.get(depth));
        let groups = self.heaviest(groups.filter(|group| group[0].0.len() > depth), total);
        for (index, group) in groups.iter().enumerate() {
            if indent.len() > MAX_BRANCHES * 11 {
                return writeln!(out, "{indent}...");
            } else if depth + index > 0 {
                writeln!(out, "{indent}|")?;
            }
            let stem = if index + 1 == groups.len() { ' ' } else { '|' };
            let first = format!("{indent}{stem}--{:.2}%--", percent(weight(group), total));
            self.trunk(
                group,
                depth,
                (&first, &format!("{indent}{stem}{:10}", "")),
                total,
                out,
            )?;
        }
        Ok(())
    }
}
