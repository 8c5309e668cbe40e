//! `-e FILE`: BPF filters as events.

use std::path::Path;

use bpfperf::event::Event;
use bpfperf::loader::{Attached, Loaded, Object};

use super::{CompileFlags, has_extension};

/// The flags of a command whose `-e` takes BPF files too.
#[derive(clap::Args)]
pub struct EventFiles {
    #[command(flatten)]
    compile: CompileFlags,
}

impl EventFiles {
    /// Parses the values of `-e`. A `.o`, a `.c` or a folder of pins is attached, and stands for
    /// the events that it filters. Drop the filters after what was opened on the events.
    pub fn events(&self, lists: &[String]) -> anyhow::Result<(Vec<Event>, Vec<Attached>)> {
        let items: Vec<&str> = lists.iter().flat_map(|list| split(list)).collect();
        let compiler = self.compile.compiler(&items)?;
        let (mut events, mut filters) = (Vec::new(), Vec::new());
        for item in items {
            let path = Path::new(item);
            if !names_file(path) {
                events.extend(Event::parse_list(item)?);
                continue;
            }
            let loaded = if path.is_dir() {
                Loaded::reopen(path)?
            } else {
                Object::open_with(path, &compiler)?.load()?
            };
            let filter = loaded.attach()?;
            anyhow::ensure!(
                !filter.events().is_empty(),
                "{item} gives no event: none of its programs is on a kprobe or a tracepoint"
            );
            events.extend_from_slice(filter.events());
            filters.push(filter);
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
    list.split(',').map(str::trim).collect()
}
