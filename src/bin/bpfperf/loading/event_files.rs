//! `-e FILE`: BPF filters as events.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use bpfperf::event::Event;
use bpfperf::loader::{Attached, Loaded, Object};

use super::{CompileFlags, EventFlags, has_extension};

/// The flags of a command whose `-e` takes BPF files too.
#[derive(clap::Args)]
pub struct EventFiles {
    #[command(flatten)]
    compile: CompileFlags,
    #[command(flatten)]
    attach: AttachFlags,
}

#[derive(clap::Args)]
pub struct AttachFlags {
    /// Allow BPF programs on tracepoints, which hide what they drop from other perf users too
    #[arg(long)]
    filter_tracepoints: bool,
}

impl AttachFlags {
    pub fn attach(&self, loaded: Loaded) -> bpfperf::Result<Attached> {
        if self.filter_tracepoints {
            return loaded.attach_filtering_tracepoints();
        }
        loaded.attach()
    }
}

/// Attached filters. What they skipped and nobody has reported is printed when they are dropped.
#[derive(Default)]
pub struct Filters {
    pub(super) attached: Vec<Attached>,
    reported: HashMap<Event, u64>,
}

impl Filters {
    /// A warning for each event of which the kernel has skipped firings since the last call.
    pub fn warnings(&mut self) -> Vec<String> {
        let mut warnings = Vec::new();
        for skipped in self.attached.iter().map(Attached::skipped) {
            let unknown = |error| warnings.push(format!("skipped events are unknown: {error}"));
            for (event, total) in skipped.map_err(unknown).unwrap_or_default() {
                let reported = self.reported.entry(event.clone()).or_default();
                if total > *reported {
                    let new = total - std::mem::replace(reported, total);
                    warnings.push(format!(
                        "the kernel skipped {new} firings of {event}, by any task, without running the filter"
                    ));
                }
            }
        }
        warnings
    }

    /// Detaches the filters without a further look.
    pub fn discard(mut self) {
        self.attached.clear();
    }
}

impl Drop for Filters {
    fn drop(&mut self) {
        for warning in self.warnings() {
            let _ = writeln!(io::stderr(), "bpfperf: warning: {warning}");
        }
    }
}

impl EventFiles {
    /// Parses the values of `-e`. A `.o`, a `.c` or a folder of pins is attached, and stands for
    /// the events that it filters. Drop the filters after what was opened on the events.
    pub fn events(&self, flags: &EventFlags) -> anyhow::Result<(Vec<Event>, Filters)> {
        let lists = flags.0.iter();
        let items: Vec<_> = (lists
            .flat_map(|(list, own)| split(list).into_iter().map(move |item| (item, own))))
        .collect();
        let compiler = self
            .compile
            .compiler(&items.iter().map(|item| item.0).collect::<Vec<_>>())?;
        let (mut events, mut filters) = (Vec::new(), Filters::default());
        for (item, expressions) in items {
            let mut add = |more: Vec<Event>| -> bpfperf::Result<()> {
                for event in more {
                    events.push(
                        expressions
                            .iter()
                            .try_fold(event, |event, text| event.with_filter(text))?,
                    );
                }
                Ok(())
            };
            let path = Path::new(item);
            if !names_file(path) {
                add(Event::parse_list(item)?)?;
                continue;
            }
            let loaded = if path.is_dir() {
                Loaded::reopen(path)?
            } else {
                Object::open_with(path, &compiler)?.load()?
            };
            let filter = self.attach.attach(loaded)?;
            anyhow::ensure!(
                !filter.events().is_empty(),
                "{item} gives no event: none of its programs is on a kprobe or a tracepoint"
            );
            add(filter.events().to_vec())?;
            filters.attached.push(filter);
        }
        Ok((events, filters))
    }
}

fn names_file(path: &Path) -> bool {
    has_extension(path, "o")
        || has_extension(path, "c")
        || path.has_root()
        || path.starts_with(".")
        || path.starts_with("..")
}

fn split(list: &str) -> Vec<&str> {
    // A file's name may hold a comma.
    if names_file(list.as_ref()) && Path::new(list).exists() {
        return vec![list];
    }
    Event::split_list(list)
}
