//! Where a recording's samples fell.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Warning;
use super::file::{Body, Frame, Order, Reader};
use super::resolver::Resolver;
use super::symbols::Location;
use crate::error::{Error, Result};

/// A recording's samples, added up by command and call stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The events that have samples, in the file's order.
    pub events: Vec<EventProfile>,
    /// What the file or the names lack.
    pub warnings: Vec<Warning>,
}

/// The samples of one event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventProfile {
    /// The event's name.
    pub name: String,
    /// Its distinct stacks, the heaviest first.
    pub stacks: Vec<Stack>,
}

/// The samples that one command took with one call stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stack {
    /// The thread's name at the time.
    pub command: Arc<str>,
    /// The sampled place, then its callers if they were recorded. Never empty.
    pub frames: Vec<Place>,
    /// The number of samples.
    pub samples: u64,
    /// The number of events that they stand for.
    pub period: u64,
}

/// A function, or the object around an address that has no name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Place {
    /// Whether it is in the kernel.
    pub kernel: bool,
    /// `None` if the recording maps nothing there.
    pub location: Option<Location>,
}

impl Profile {
    /// Reads a recording. Functions are named from the files and the kernel of this machine,
    /// where those are the recorded ones; BPF programs from the recording itself.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let mut resolver = Resolver::default();
        let mut totals = FxHashMap::<_, (u64, u64)>::default();
        let contents = Reader::open(path)?.for_each(Order::Time, |record, metadata| {
            let Body::Sample(sample) = &record.body else {
                resolver.follow(&record.body, metadata);
                return Ok::<(), Error>(());
            };
            // A chain starts with the sampled address. The rest are return addresses, which may
            // lie just past the end of the calling function.
            let callers = sample.call_chain().skip(1).map(|frame| Frame {
                address: frame.address.saturating_sub(1),
                ..frame
            });
            let frames = [sample.at].into_iter().chain(callers).map(|frame| Place {
                kernel: frame.kernel,
                location: resolver.locate(record.origin.pid, frame, metadata),
            });
            let frames: Vec<_> = frames.collect();
            let command = resolver.command(record.origin.tid);
            let total = totals.entry((sample.event, command, frames)).or_default();
            *total = (total.0 + 1, total.1.saturating_add(sample.period));
            Ok(())
        })?;
        let events = contents.metadata.events.into_iter();
        let events = events.map(|event| EventProfile {
            name: event.name,
            stacks: Vec::new(),
        });
        let mut events: Vec<_> = events.collect();
        for ((event, command, frames), (samples, period)) in totals {
            events[event].stacks.push(Stack {
                command,
                frames,
                samples,
                period,
            });
        }
        events.retain(|event| !event.stacks.is_empty());
        for event in &mut events {
            (event.stacks).sort_by_key(|stack| std::cmp::Reverse(stack.period));
        }
        let mut warnings = contents.warnings;
        warnings.extend(resolver.warnings());
        Ok(Self { events, warnings })
    }
}
