//! The syntax of `perf stat -e`.

use std::path::Path;
use std::str::FromStr;

use perf_event_open_sys::bindings as abi;

use super::terms::{Pmu, Selection};
use super::{Event, Modifiers, Role, names, pmu, tracefs};
use crate::error::{Error, Result};

impl Event {
    /// Parses what `perf stat -e` takes: events and `{groups}`, apart by commas. `*` and `?` in a
    /// tracepoint's name stand for every tracepoint that matches.
    pub fn parse_list(list: &str) -> Result<Vec<Self>> {
        let mut events = Vec::new();
        for text in Self::split_list(list) {
            let Some(group) = text.strip_prefix('{') else {
                events.extend(expand(text)?);
                continue;
            };
            let Some((members, letters)) = group.split_once('}').filter(|_| !group.contains('{'))
            else {
                bail!("bad event {text:?}: a group has one {{ and one }}");
            };
            let first = events.len();
            for member in Self::split_list(members) {
                for event in expand(member)? {
                    let mut event = event.modified(letters.trim_start_matches(':'))?;
                    event.role = if events.len() == first {
                        Role::Leader
                    } else {
                        Role::Member
                    };
                    events.push(event);
                }
            }
        }
        Ok(events)
    }

    /// Cuts a list at the commas that are outside groups and a PMU's terms.
    pub fn split_list(list: &str) -> Vec<&str> {
        let (mut items, mut start) = (Vec::new(), 0);
        let (mut in_group, mut in_terms) = (false, false);
        for (at, letter) in list.char_indices() {
            match letter {
                '{' | '}' => in_group = letter == '{',
                '/' if in_terms => in_terms = false,
                // A path has slashes too.
                '/' => {
                    let name = list[start..at].trim();
                    in_terms = !name.is_empty() && !name.contains('.') && !name.starts_with('/');
                }
                ',' if in_terms && [".c", ".o"].iter().any(|end| list[..at].ends_with(end))
                    || !in_group && !in_terms =>
                {
                    items.push(list[start..at].trim());
                    (start, in_terms) = (at + 1, false);
                }
                _ => {}
            }
        }
        items.push(list[start..].trim());
        items
    }

    fn new(name: &str, (kind, config): (u32, u64)) -> Self {
        Self {
            name: name.to_owned(),
            selection: Selection {
                kind,
                configs: [config, 0, 0],
                ..Selection::default()
            },
            modifiers: Modifiers::default(),
            role: Role::Alone,
            filter: None,
        }
    }

    /// The same event with more modifiers, which its name then shows.
    pub(super) fn modified(mut self, letters: &str) -> Result<Self> {
        let has_mark = !self.modifiers.0.is_empty() || self.name.ends_with('/');
        self.modifiers = Modifiers::parse(&format!("{}{letters}", self.modifiers.0))
            .map_err(|why| Error::invalid(format!("bad event {:?}: {why}", self.name)))?;
        if !letters.is_empty() && self.selection.name.is_none() {
            self.name += if has_mark { "" } else { ":" };
            self.name += letters;
        }
        Ok(self)
    }
}

/// The events that one item of a list stands for.
fn expand(text: &str) -> Result<Vec<Event>> {
    let root = Path::new(pmu::ROOT);
    let of_pmu = |pmu: &Pmu, terms: &str| -> Result<Event> {
        let selection = pmu.select(terms)?;
        let name = (selection.name.clone()).unwrap_or_else(|| format!("{}/{terms}/", pmu.name));
        Ok(Event {
            selection,
            ..Event::new(&name, (0, 0))
        })
    };
    let (first, rest) = text.split_once(':').unwrap_or((text, ""));
    let (events, letters): (Result<Vec<_>>, _) = if let Some((name, rest)) = text.split_once('/') {
        let Some((terms, letters)) = rest.split_once('/') else {
            bail!("bad event {text:?}: a PMU's terms end with /");
        };
        let pmus = Pmu::find(root, name)?;
        let events = pmus.iter().map(|pmu| of_pmu(pmu, terms));
        (events.collect(), letters.trim_start_matches(':'))
    } else if let Some(code) = names::lookup(first) {
        (Ok(vec![Event::new(first, code)]), rest)
    } else if rest
        .chars()
        .all(|letter| Modifiers::LETTERS.contains(letter))
    {
        let pmus = Pmu::all(root).filter(|pmu| pmu.alias(first).is_some());
        (pmus.map(|pmu| of_pmu(&pmu, first)).collect(), rest)
    } else {
        let (name, letters) = rest.split_once(':').unwrap_or((rest, ""));
        let found = if text.contains(['*', '?']) {
            tracefs::matching(first, name)?
        } else {
            vec![format!("{first}:{name}")]
        };
        let tracepoint = |whole: &String| {
            let (system, name) = whole.split_once(':').unwrap_or_default();
            Ok(Event::new(
                whole,
                (abi::PERF_TYPE_TRACEPOINT, tracefs::id(system, name)?),
            ))
        };
        (found.iter().map(tracepoint).collect(), letters)
    };
    let events = events?;
    if events.is_empty() {
        return Err(names::unknown(first));
    }
    events
        .into_iter()
        .map(|event| event.modified(letters))
        .collect()
}

impl FromStr for Event {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match <[Self; 1]>::try_from(Self::parse_list(text)?) {
            Ok([event]) => Ok(event),
            Err(several) => bail!("{text:?} is {} events, not one", several.len()),
        }
    }
}
