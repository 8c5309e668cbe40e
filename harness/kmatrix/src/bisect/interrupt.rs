//! Ctrl-C ends a search at any point, and the step that it broke is never recorded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;

use crate::{host, ui};

pub const POLL: Duration = Duration::from_millis(20);
/// For a build to be told, and for the runner to write what it has.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Interrupt(Arc<AtomicUsize>);

impl Interrupt {
    pub fn watch() -> Result<Self> {
        let interrupt = Self(host::catch_termination()?);
        let watched = interrupt.clone();
        std::thread::spawn(move || {
            let signal = loop {
                match watched.signal() {
                    Some(signal) => break signal,
                    None => std::thread::sleep(POLL),
                }
            };
            ui::note("stopping; the same command resumes the search");
            std::thread::sleep(GRACE);
            std::process::exit(128 + i32::from(signal));
        });
        Ok(interrupt)
    }

    pub fn signal(&self) -> Option<u8> {
        let signal = u8::try_from(self.0.load(Ordering::Relaxed)).ok();
        signal.filter(|&signal| signal != 0)
    }

    /// After a signal, waits for the end of the process.
    pub fn halt_if_caught(&self) {
        while self.signal().is_some() {
            std::thread::park();
        }
    }
}
