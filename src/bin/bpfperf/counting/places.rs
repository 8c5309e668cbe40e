//! What `stat` gives a line each: CPUs, cores, sockets or threads.

use std::collections::BTreeMap;
use std::fs;

use bpfperf::counter::{Count, Row};
use bpfperf::cpu::{CpuId, CpuSet};

use crate::recording::output::printable;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    None,
    Cpu,
    Core,
    Socket,
    Thread,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Place {
    All,
    Cpu(CpuId),
    /// Its kind in JSON, its name and its CPUs.
    Cpus(&'static str, String, CpuSet),
    /// Its name and its id.
    Thread(String, u32),
}

/// Remembers what the kernel forgets: where an offline CPU lies, and an ended thread's name.
pub struct Places {
    pub split: Split,
    online_at_start: CpuSet,
    /// Socket, die and core.
    cores: BTreeMap<CpuId, [i64; 3]>,
    names: BTreeMap<u32, String>,
}

impl Places {
    /// `sum` is of a reading from before the count.
    pub fn new(split: Split, sum: &Row) -> bpfperf::Result<Self> {
        let mut places = Self {
            split,
            online_at_start: CpuSet::online()?,
            cores: BTreeMap::new(),
            names: BTreeMap::new(),
        };
        places.of(sum, None);
        Ok(places)
    }

    pub fn of(&mut self, sum: &Row, chosen: Option<&CpuSet>) -> Vec<Place> {
        let cpus = chosen.cloned().unwrap_or_else(|| {
            let counted = sum.counts().iter().map(Count::cpus);
            let all = counted.flat_map(|cpus| cpus.iter().collect::<Vec<_>>());
            all.chain(&self.online_at_start).collect()
        });
        match self.split {
            Split::None => vec![Place::All],
            Split::Cpu => cpus.iter().map(Place::Cpu).collect(),
            Split::Core => self.groups(&cpus, "core", 3),
            Split::Socket => self.groups(&cpus, "socket", 1),
            Split::Thread => {
                let threads = sum.counts()[0].threads();
                threads
                    .map(|tid| Place::Thread(self.name(tid), tid))
                    .collect()
            }
        }
    }

    fn name(&mut self, tid: u32) -> String {
        if let Ok(name) = fs::read(format!("/proc/{tid}/comm")) {
            self.names.insert(
                tid,
                printable(&String::from_utf8_lossy(name.trim_ascii_end())),
            );
        }
        self.names.get(&tid).cloned().unwrap_or_default()
    }

    fn groups(&mut self, cpus: &CpuSet, kind: &'static str, levels: usize) -> Vec<Place> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for cpu in cpus {
            let read = |file| -> Option<i64> {
                let text =
                    fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}"));
                text.ok()?.trim().parse().ok()
            };
            if let (Some(socket), Some(core)) = (read("physical_package_id"), read("core_id")) {
                self.cores
                    .insert(cpu, [socket, read("die_id").unwrap_or(0).max(0), core]);
            }
            let ids = self.cores.get(&cpu).map(|ids| ids[..levels].to_vec());
            groups.entry(ids).or_default().push(cpu);
        }
        let place = |(ids, cpus): (Option<Vec<i64>>, Vec<_>)| {
            let name = ids.map_or("offline".to_owned(), |ids| {
                let parts = ["S", "-D", "-C"].iter().zip(ids);
                parts
                    .map(|(mark, id)| format!("{mark}{id}"))
                    .collect::<Vec<_>>()
                    .concat()
            });
            Place::Cpus(kind, name, cpus.into_iter().collect())
        };
        groups.into_iter().map(place).collect()
    }
}
