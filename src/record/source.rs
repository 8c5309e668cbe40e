//! One event of a recording, on each of its CPUs and for each of its threads.

use std::collections::BTreeMap;

use super::Target;
use crate::cpu::{CpuId, CpuSet};
use crate::error::{Error, Result};
use crate::event::{Attr, Event, PerfEvent, Scope};

pub(super) struct Source {
    pub(super) event: Event,
    pub(super) attr: Attr,
    pub(super) target: Target,
    pub(super) cpus: CpuSet,
    pub(super) enabled: bool,
    /// Each CPU has one, or one for each thread.
    pub(super) events: BTreeMap<CpuId, Vec<PerfEvent>>,
    /// The ids that the file's header lists: that of each CPU's first event.
    pub(super) ids: Vec<u64>,
}

impl Source {
    /// Opens the event, disabled, on those of `cpus` that can have it now. For [`Target::Tasks`]
    /// that is left to [`Source::add`].
    pub(super) fn open(
        event: &Event,
        mut attr: Attr,
        target: Target,
        cpus: &CpuSet,
    ) -> Result<Self> {
        // A workload's events start by themselves.
        attr.set_enable_on_exec(matches!(target, Target::Workload(_)).into());
        let mut source = Self {
            event: event.clone(),
            attr,
            target,
            cpus: cpus.iter().filter(|&cpu| event.belongs_on(cpu)).collect(),
            enabled: false,
            events: BTreeMap::new(),
            ids: Vec::new(),
        };
        match target {
            Target::System => source.add(None, false)?,
            Target::Workload(pid) => source.add(Some(pid), true)?,
            // This shows what is allowed before any thread has a part of its events.
            Target::Tasks => {
                source.add(Some(0), false)?;
                (source.events, source.ids) = Default::default();
            }
        }
        Ok(source)
    }

    /// Opens it for a thread, and with `inherit` for the tasks that it starts; or else CPU-wide.
    pub(super) fn add(&mut self, tid: Option<u32>, inherit: bool) -> Result<()> {
        let online = CpuSet::online()?;
        self.attr.set_inherit(inherit.into());
        for cpu in self
            .cpus
            .iter()
            .filter(|&cpu| tid.is_some() || online.contains(cpu))
        {
            let scope = tid.map_or(Scope::Cpu(cpu), |tid| Scope::TaskOnCpu(tid, cpu));
            match self.event.open(&self.attr, scope, None) {
                Ok(event) => {
                    let own = self.events.entry(cpu).or_default();
                    self.ids
                        .extend(own.is_empty().then(|| event.id()).transpose()?);
                    own.push(event);
                }
                // A PMU may not know a CPU that has never been online.
                Err(Error::Unsupported { .. }) if !online.contains(cpu) => {}
                Err(error)
                    if error.errno() == Some(libc::ENODEV) && !CpuSet::online()?.contains(cpu) => {}
                Err(ended)
                    if ended.errno() == Some(libc::ESRCH) && self.target == Target::Tasks =>
                {
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &PerfEvent> {
        self.events.values().flatten()
    }

    pub(super) fn enable(&mut self) -> Result<()> {
        self.enabled = !matches!(self.target, Target::Workload(_));
        self.all()
            .filter(|_| self.enabled)
            .try_for_each(PerfEvent::enable)
    }
}
