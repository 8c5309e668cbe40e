//! Watches directly counted tasks for the execs at which the kernel stops their events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::time::ClockId;

use super::{Scope, Shortfall, lock};
use crate::cpu::watcher::Watcher;
use crate::error::{Error, Result};
use crate::record::detached::Detached;
use crate::record::file::Body;
use crate::record::side_band::SideBand;

/// How often the ring buffers are emptied.
const PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Execs {
    _watcher: Watcher,
    state: Arc<Mutex<State>>,
}

struct State {
    side_band: SideBand,
    /// The counted processes, if the side band tells of others too.
    processes: Option<BTreeSet<u32>>,
    detached: Detached,
    outages: u64,
}

impl Execs {
    /// Call it before the counted events are opened, so that its thread does not inherit them.
    pub(super) fn watch(scope: &Scope, tids: &[u32]) -> Result<Self> {
        let (side_band, processes) = match scope {
            // Inherited events would add work for every CPU to each fork, and so to the counts.
            Scope::Processes(pids) => match SideBand::of_system() {
                Err(Error::Permission { .. }) => (SideBand::of_threads(tids, true)?, None),
                all => (all?, Some(pids.iter().copied().collect())),
            },
            _ => (SideBand::of_threads(tids, false)?, None),
        };
        let state = Arc::new(Mutex::new(State {
            side_band,
            processes,
            detached: Detached::default(),
            outages: 0,
        }));
        let shared = Arc::clone(&state);
        let watcher = Watcher::start("execs", None, PERIOD, move || lock(&shared).advance())?;
        Ok(Self {
            _watcher: watcher,
            state,
        })
    }

    pub(super) fn shortfalls(&self) -> BTreeMap<Shortfall, u64> {
        let mut state = lock(&self.state);
        // A loss is dated when it is found, so the call that finds one does not take it.
        state.advance();
        state.advance();
        let why = "records of them were lost, or a CPU came online".to_owned();
        let programs = state.detached.programs().into_iter();
        let detached = programs.map(|(program, tasks)| (Shortfall::Detached(program), tasks));
        let unseen = (Shortfall::UnseenExecs(why), state.outages);
        detached.chain([unseen]).collect()
    }
}

impl State {
    fn advance(&mut self) {
        // Every record from before this time is collected after it.
        let horizon = crate::sys::clock(ClockId::Monotonic);
        self.side_band.collect();
        while let Some((_, body)) = self.side_band.next(horizon) {
            self.outages += u64::from(matches!(body, Body::Lost(_)));
            if self.concerns(&body) {
                self.detached.follow(&body);
            }
        }
    }

    /// Whether inherited events would have seen a record.
    fn concerns(&mut self, body: &Body<'_>) -> bool {
        let Some(processes) = &mut self.processes else {
            return true;
        };
        let is_counted = |pid| processes.contains(&pid) && !self.detached.contains(pid);
        match body {
            Body::Comm(comm) => is_counted(comm.pid),
            Body::Mapping(mapping) => is_counted(mapping.pid),
            Body::Fork(task) if task.pid == task.tid => {
                if is_counted(task.parent_pid) {
                    processes.insert(task.pid);
                } else {
                    processes.remove(&task.pid);
                }
                true
            }
            _ => true,
        }
    }
}
