//! Live progress on a terminal, and plain lines elsewhere.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use indicatif::ProgressBar;

use super::tally;
use crate::results::{CellResult, TestResult};
use crate::ui;
use crate::vm::Accelerator;

pub struct Progress {
    /// Made with the first cell, since cargo has the terminal until then.
    overall: Option<ProgressBar>,
    running: HashMap<String, ProgressBar>,
    announced: HashSet<(crate::arch::Arch, Accelerator)>,
    finished: usize,
    total: usize,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        Self {
            overall: None,
            running: HashMap::new(),
            announced: HashSet::new(),
            finished: 0,
            total,
        }
    }

    pub fn started(&mut self, cell: &CellResult) {
        self.overall
            .get_or_insert_with(|| {
                ui::bar(self.total as u64, "[{bar:30}] {pos}/{len} cells, {elapsed}")
            })
            .enable_steady_tick(Duration::from_secs(1));
        let bar = ui::bar(0, "  {prefix:32} {elapsed:>4}  {wide_msg}")
            .with_prefix(cell.id.clone())
            .with_message("starting");
        bar.enable_steady_tick(Duration::from_secs(1));
        self.running.insert(cell.id.clone(), bar);
    }

    pub fn booted(&mut self, cell: &CellResult, accelerator: Accelerator) {
        // The reason for emulating the host's own architecture has been given already.
        let is_news = accelerator == Accelerator::Kvm || !cell.arch.is_host();
        if is_news && self.announced.insert((cell.arch, accelerator)) {
            let how = if accelerator == Accelerator::Kvm {
                "using KVM for"
            } else {
                "emulating"
            };
            ui::note(format_args!("{how} {}", cell.arch));
        }
    }

    pub fn tested(&self, cell: &CellResult, test: &TestResult) {
        if let Some(bar) = self.running.get(&cell.id) {
            bar.set_message(format!(
                "{} done, last {}",
                cell.tests.len(),
                super::terminal::one_line(&test.full_name())
            ));
        }
        if !test.outcome.is_as_expected() {
            ui::line(super::terminal::headline(cell, test));
        }
    }

    pub fn finished(&mut self, cell: &CellResult) {
        self.finished += 1;
        if let Some(bar) = self.running.remove(&cell.id) {
            bar.finish_and_clear();
        }
        self.overall.iter().for_each(|bar| bar.inc(1));
        let (position, width) = (self.finished, self.total.to_string().len());
        ui::line(format_args!(
            "[{position:width$}/{}] {:32} {:6.1}s  {}",
            self.total,
            cell.id,
            cell.seconds,
            tally(&cell.tests)
        ));
    }

    pub fn clear(&mut self) {
        for bar in self
            .running
            .drain()
            .map(|(_, bar)| bar)
            .chain(self.overall.take())
        {
            bar.finish_and_clear();
        }
    }
}
