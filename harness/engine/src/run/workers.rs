//! Gives cells to workers. A guest mostly sleeps while it settles, so its worker goes on meanwhile.

use std::sync::Mutex;
use std::sync::mpsc::{self, SyncSender};

use super::cell::CellRun;
use super::prepare::Prepared;
use crate::host::Host;
use crate::store::files::lock;

type Chore<'a> = Box<dyn FnOnce() + Send + 'a>;

/// A worker's second thread, which does one chore at a time.
#[derive(Clone)]
pub struct Background<'a>(SyncSender<Chore<'a>>);

impl<'a> Background<'a> {
    /// Waits for the last chore, but not for this one.
    pub fn start(&self, chore: impl FnOnce() + Send + 'a) {
        // The thread is gone only after a panic, which its scope passes on.
        let _ = self.0.send(Box::new(chore));
    }

    pub fn wait(&self) {
        self.start(|| ());
    }
}

/// Each worker takes the next cell. When none is left, it helps with those that others have begun.
pub fn run<'a>(host: Host, jobs: usize, cells: &'a [CellRun<'a>], prepared: &'a Prepared) {
    let fresh = Mutex::new(cells.iter());
    let parts = cells.iter().map(|cell| lock(&cell.parts).unfinished());
    host.in_parallel(jobs, vec![(); jobs.min(parts.sum())], |()| {
        // QEMU is killed when the thread that started it ends, so that thread waits for its chores.
        std::thread::scope(|threads| {
            let (sender, chores) = mpsc::sync_channel::<Chore>(0);
            threads.spawn(|| chores.into_iter().for_each(|chore| chore()));
            let background = Background(sender);
            for cell in std::iter::from_fn(|| lock(&fresh).next()).chain(cells) {
                while host.cancel.check().is_ok() && cell.run_next_part(prepared, &background) {
                    host.cache.enforce_limit();
                }
            }
        });
    });
}
