//! Counting events for BPF programs, CPUs, tasks and cgroups.
//!
//! A [`Counter`] is opened for some events and a [`Target`], then enabled, disabled and read.
//!
//! ```no_run
//! use bpfperf::counter::{Counter, Program, Target};
//! use bpfperf::event::Event;
//!
//! let events = Event::parse_list("cycles,instructions")?;
//! let programs = Program::find("xdp_firewall")?;
//! let mut counter = Counter::open(&events, &Target::Programs(programs))?;
//! counter.enable()?;
//! std::thread::sleep(std::time::Duration::from_secs(1));
//! counter.disable()?;
//!
//! for row in counter.read()?.rows() {
//!     for count in row.counts() {
//!         println!("{}: {} {}", row.name(), count.total().value, count.event());
//!     }
//! }
//! # Ok::<(), bpfperf::Error>(())
//! ```

mod cgroup;
mod cost;
mod count;
mod direct;
mod event_array;
mod execs;
mod follower;
mod monitor;
mod per_cgroup;
mod per_program;
mod program;
mod reading;
mod registry;
mod request;
mod shared;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use self::cgroup::Cgroup;
pub use self::cost::instructions_per_run;
pub use self::count::{Amount, Count, Value};
pub use self::monitor::{Activity, Monitor};
pub use self::program::{Program, Usage};
pub use self::reading::{Reading, Row, Runs, Shortfall};
use crate::cpu::CpuSet;
pub use crate::cpu::Gap;
use crate::cpu::hotplug::{CpuEvents, Hotplug};
use crate::cpu::watcher::Watcher;
use crate::error::{Error, Result};
use crate::event::{Event, Role};
pub use crate::scope::Scope;

/// How often an offline CPU is seen to be still offline. It bounds the length given to a gap.
const HOTPLUG_PERIOD: Duration = Duration::from_millis(500);

/// What to count for, and by which means.
#[derive(Debug)]
#[non_exhaustive]
pub enum Target {
    /// While each of these BPF programs runs. There is a [`Row`] for each.
    Programs(Vec<Program>),
    /// While tasks of each of these cgroups, or of those below it, run. There is a [`Row`] for each.
    Cgroups(Vec<Cgroup>),
    /// With one set of perf events for all processes that count the same event.
    Shared(Scope),
    /// With perf events of its own and no BPF, as plain `perf stat` does.
    Direct(Scope),
    /// As [`Direct`](Self::Direct), for a held [`Workload`](crate::workload::Workload) with this
    /// process id. The counter enables itself at the exec.
    FromExec(u32),
    /// As [`FromExec`](Self::FromExec), with the perf events of [`Shared`](Self::Shared).
    SharedFromExec(u32),
}

/// One way of counting.
trait Backend: Send {
    /// The CPU-wide events that it reads, which hotplug can kill.
    fn cpu_events(&mut self) -> Vec<&mut dyn CpuEvents>;

    fn set_enabled(&mut self, enabled: bool) -> Result<()>;

    fn rows(&mut self) -> Result<Vec<Row>>;

    /// See [`Reading::shortfalls`].
    fn shortfalls(&self) -> Result<BTreeMap<Shortfall, u64>> {
        Ok(BTreeMap::new())
    }
}

/// Counts events. It starts disabled, and dropping it releases all that it holds in the kernel.
///
/// A counter that uses CPU-wide events runs a thread, which reopens them when a CPU comes online.
/// One that counts tasks directly runs a thread that watches their execs.
///
/// This example counts for its own thread, which takes no privilege on most machines:
///
/// ```
/// use bpfperf::counter::{Counter, Scope, Target};
///
/// let this_thread = Target::Direct(Scope::Threads(vec![std::process::id()]));
/// match Counter::open(&["page-faults:u".parse()?], &this_thread) {
///     Ok(mut counter) => {
///         counter.enable()?;
///         std::hint::black_box(vec![1u8; 1 << 24]);
///         counter.disable()?;
///         assert!(counter.read()?.rows()[0].counts()[0].total().raw > 0);
///     }
///     Err(bpfperf::Error::Permission { needs, .. }) => println!("this needs {needs}"),
///     Err(other) => println!("{other}"),
/// }
/// # Ok::<(), bpfperf::Error>(())
/// ```
#[derive(derive_more::Debug)]
pub struct Counter {
    // Dropped first, so that the last reference to the state is this one.
    #[debug(skip)]
    _watcher: Option<Watcher>,
    #[debug(skip)]
    state: Arc<Mutex<State>>,
    pub(crate) unshared: Option<Error>,
}

impl Counter {
    /// Sets up counting. An event that this machine lacks is no error: it reads as
    /// [`Value::NotSupported`].
    pub fn open(events: &[Event], target: &Target) -> Result<Self> {
        ensure!(!events.is_empty(), "there are no events to count");
        for event in events {
            ensure!(
                !event.is_uncore()
                    || matches!(target, Target::Direct(Scope::System | Scope::Cpus(_))),
                "{event} counts for a whole package, so it can only be counted directly, on CPUs"
            );
            ensure!(
                event.role == Role::Alone
                    || !matches!(target, Target::Shared(_) | Target::SharedFromExec(_)),
                "a group cannot be shared, since each shared event is scheduled alone"
            );
        }
        let cpus = match target {
            Target::Shared(scope) | Target::Direct(scope) => scope.cpus()?,
            _ => CpuSet::possible()?,
        };
        let mut unshared = None;
        let mut share = |scope, from_exec| -> Result<_> {
            let mut shared = shared::Shared::open(events, &scope, from_exec)?;
            unshared = shared.unshared.take();
            Ok(Box::new(shared))
        };
        let mut backend: Box<dyn Backend> = match target {
            Target::Programs(programs) => {
                Box::new(per_program::PerProgram::open(events, programs)?)
            }
            Target::Cgroups(cgroups) => Box::new(per_cgroup::PerCgroup::open(events, cgroups)?),
            Target::Shared(scope) => share(scope.clone(), false)?,
            Target::SharedFromExec(pid) => share(Scope::Processes(vec![*pid]), true)?,
            Target::Direct(scope) => direct::open(events, scope, false)?,
            Target::FromExec(pid) => direct::open(events, &Scope::Processes(vec![*pid]), true)?,
        };
        let sets = backend.cpu_events().len();
        let mut state = State {
            backend,
            hotplug: (sets > 0).then(|| Hotplug::new(cpus, sets)).transpose()?,
            enabled: false,
            gaps: Vec::new(),
        };
        state.sync()?;
        state.enabled = matches!(target, Target::SharedFromExec(_));
        let state = Arc::new(Mutex::new(state));
        let shared = Arc::clone(&state);
        let look = move || lock(&shared).watch();
        let watch = |hotplug: &Hotplug| {
            Watcher::start("hotplug", Some(hotplug.as_fd()), HOTPLUG_PERIOD, look)
        };
        let watcher = lock(&state).hotplug.as_ref().map(watch).transpose()?;
        Ok(Self {
            _watcher: watcher,
            state,
            unshared,
        })
    }

    /// Starts or resumes counting. Nothing from before this call is counted.
    pub fn enable(&mut self) -> Result<()> {
        lock(&self.state).set_enabled(true)
    }

    /// Stops counting. All from before this call is counted.
    pub fn disable(&mut self) -> Result<()> {
        lock(&self.state).set_enabled(false)
    }

    /// The counts so far. The counter may be enabled. When this returns, every CPU that was online
    /// at the call is being counted.
    pub fn read(&self) -> Result<Reading> {
        let mut state = lock(&self.state);
        state.sync()?;
        Ok(Reading {
            rows: state.backend.rows()?,
            gaps: state.gaps.clone(),
            shortfalls: state.backend.shortfalls()?,
        })
    }

    /// Why a [`Target::Shared`] counter has perf events of its own. Its counts are as exact.
    pub fn unshared_reason(&self) -> Option<&Error> {
        self.unshared.as_ref()
    }
}

struct State {
    backend: Box<dyn Backend>,
    hotplug: Option<Hotplug>,
    enabled: bool,
    gaps: Vec<Gap>,
}

fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    /// Brings the totals up to date and has every online CPU counted.
    fn sync(&mut self) -> Result<()> {
        let Some(hotplug) = &mut self.hotplug else {
            return Ok(());
        };
        let outcome = hotplug.sync(self.backend.cpu_events());
        let gaps = hotplug.take_gaps();
        if self.enabled {
            self.gaps.extend(gaps);
        }
        outcome
    }

    /// The watcher's turn. It disturbs the other CPUs only if one has come or gone.
    fn watch(&mut self) {
        if self.hotplug.as_mut().is_some_and(Hotplug::has_changed) {
            // The owner's next call tries again, and gets the error.
            let _ = self.sync();
        }
    }

    fn set_enabled(&mut self, enabled: bool) -> Result<()> {
        self.sync()?;
        self.backend.set_enabled(enabled)?;
        self.enabled = enabled;
        Ok(())
    }
}
