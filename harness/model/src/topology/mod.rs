//! The shape of a machine's CPUs, and what a guest must then observe. The doc comments of
//! [`Topology`] become the JSON Schema's descriptions.

mod hotplug;
mod list;
mod nodes;
pub mod properties;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use list::CpuList;
pub use nodes::{Node, NodeCpus, NodeId};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::protocol::CPUSET;

/// Which CPUs a machine could have, which of them run, and how they are arranged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Topology {
    /// A CPU list such as "0-7".
    pub possible: CpuList,
    /// A CPU list such as "0,2,5", within the possible CPUs.
    pub online: CpuList,
    /// The CPUs that are plugged in. Default: all possible ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub present: Option<CpuList>,
    /// How many sockets share the possible CPUs. Default: as few as keep each within a node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sockets: Option<u32>,
    /// The threads of each core, which have consecutive ids. Default: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub threads: Option<u32>,
    /// NUMA nodes by id, each with its possible CPUs or `none`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub nodes: BTreeMap<NodeId, NodeCpus>,
    /// The nodes that have no memory. The others share it equally.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub memoryless: Vec<NodeId>,
    /// The online CPUs that tests may run on, as in a container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpuset: Option<CpuList>,
    /// CPUs that go and come while each test runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hotplug: Option<CpuList>,
    /// Chooses the order and the times of `hotplug`. Default: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
}

/// What an axis that is left out means, beside a file's own. Format 1 fixes these.
pub const DEFAULT_TOPOLOGIES: [&str; 6] = ["equal", "spare", "hole", "no-cpu0", "sparse", "wide"];

const BUILT_IN: &str = r#"
equal: { possible: 0-1, online: 0-1 }
spare: { possible: 0-31, online: 0-2 }
hole: { possible: 0-7, online: "0,2,5" }
no-cpu0: { possible: 0-7, online: 1-2 }
sparse: { possible: "0-1,4-31", online: "0-1,5,31" }
wide: { possible: 0-159, online: "0,129" }
wider: { possible: 0-299, online: "0,257" }
huge: { possible: 0-1039, online: "0,257,513,1030" }
absent: { possible: 0-31, online: 0-2, present: 0-3 }
smt: { possible: 0-7, online: "0-2,4-5", sockets: 2, threads: 2 }
nosmt: { possible: 0-7, online: "0,2,4,6", sockets: 2, threads: 2 }
numa: { possible: 0-7, online: "0-2,4-5", nodes: { "0": 0-3, "2": 4-7 }, threads: 2 }
uneven: { possible: 0-3, online: 0-2, nodes: { "0": 0-1, "1": 2-3, "2": none }, memoryless: ["1"] }
cpuset: { possible: 0-7, online: 0-3, cpuset: "1,3" }
hotplug: { possible: 0-7, online: "0,2,5", hotplug: "2-3,5" }
"#;

const MOST_THREADS: u32 = 8;

impl Topology {
    pub fn built_in() -> impl Iterator<Item = (String, Self)> {
        let all: indexmap::IndexMap<String, Self> =
            crate::yaml::from_str(BUILT_IN).expect("a test checks these");
        all.into_iter()
    }

    pub fn flat(possible: CpuList, online: CpuList) -> Self {
        Self {
            possible,
            online,
            ..Self::default()
        }
    }

    pub fn present(&self) -> &CpuList {
        self.present.as_ref().unwrap_or(&self.possible)
    }

    /// The CPUs that could be brought online.
    pub fn offline(&self) -> CpuList {
        self.present().without(&self.online)
    }

    /// The CPUs that a test may run on as it starts.
    pub fn allowed(&self) -> &CpuList {
        self.cpuset.as_ref().unwrap_or(&self.online)
    }

    /// The CPUs that are online throughout.
    pub fn steady(&self) -> CpuList {
        self.online
            .without(&self.hotplug.clone().unwrap_or_default())
    }

    /// The CPUs that have to work: the boot CPU, those that are ever online, and one spare for
    /// tests of hotplug.
    pub fn used(&self) -> CpuList {
        let moving = self.hotplug.clone().unwrap_or_default();
        let spare = self.offline().without(&moving).iter().find(|&cpu| cpu != 0);
        let running = self.online.iter().chain(moving.iter());
        running.chain([0]).chain(spare).collect()
    }

    pub fn threads(&self) -> u32 {
        self.threads.unwrap_or(1)
    }

    /// The CPUs in each socket. Nothing if the topology leaves sockets and cores open.
    pub fn socket_size(&self) -> Option<u32> {
        let count = self.possible.highest() + 1;
        if let Some(sockets) = self.sockets {
            return count.checked_div(sockets);
        } else if self.threads.is_none() && self.nodes.is_empty() {
            return None;
        }
        (1..=count).rfind(|&size| count.is_multiple_of(size) && self.nodes_keep_together(size))
    }

    /// The CPUs that share a core or a socket of this size with `cpu`.
    fn group_of(cpu: u32, size: u32) -> CpuList {
        (cpu - cpu % size..).take(size as usize).collect()
    }

    /// Files of the guest, each with its content, that show all but the two masks.
    pub fn observations(&self) -> Vec<(String, String)> {
        const CPUS: &str = "/sys/devices/system/cpu";
        let mut files = self.node_observations();
        let present = self.present.iter();
        files.extend(present.map(|cpus| (format!("{CPUS}/present"), cpus.to_string())));
        if let Some(cpus) = &self.cpuset {
            files.push((format!("{CPUSET}/cpuset.cpus.effective"), cpus.to_string()));
            // /proc/self/cpuset belongs to cgroup v1, which newer kernels leave out.
            files.push(("/proc/self/cgroup".into(), "0::/kmatrix".into()));
        }
        let Some(socket) = self.socket_size() else {
            return files;
        };
        for cpu in self.online.iter() {
            for (name, size) in [("thread", self.threads()), ("core", socket)] {
                let siblings = Self::group_of(cpu, size).within(&self.online);
                let path = format!("{CPUS}/cpu{cpu}/topology/{name}_siblings_list");
                files.push((path, siblings.to_string()));
            }
        }
        files
    }

    /// Each key that it has beside the two masks, with its value as the flag of that name takes it.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        fn each<T: ToString>(
            key: &'static str,
            values: impl IntoIterator<Item = T>,
        ) -> Vec<(&'static str, String)> {
            let values = values.into_iter();
            values.map(|value| (key, value.to_string())).collect()
        }
        let nodes = self.nodes.iter().map(|(id, cpus)| format!("{id}={cpus}"));
        [
            each("present", &self.present),
            each("sockets", self.sockets),
            each("threads", self.threads),
            each("node", nodes),
            each("memoryless", &self.memoryless),
            each("cpuset", &self.cpuset),
            each("hotplug", &self.hotplug),
            each("hotplug-seed", self.seed),
        ]
        .concat()
    }

    /// Such as `threads 2, node 0=0-3`.
    pub fn detail_text(&self) -> String {
        let details = self.details().into_iter();
        let words: Vec<_> = details.map(|(key, own)| format!("{key} {own}")).collect();
        words.join(", ")
    }

    /// The flags that define it.
    pub fn words(&self) -> Vec<String> {
        let masks = [("possible", &self.possible), ("online", &self.online)];
        let all =
            (masks.into_iter().map(|(key, cpus)| (key, cpus.to_string()))).chain(self.details());
        all.flat_map(|(key, value)| [format!("--{key}"), value])
            .collect()
    }

    pub fn check(&self) -> Result<(), String> {
        let (possible, present) = (("possible", &self.possible), ("present", self.present()));
        for (name, cpus, (whole, within)) in [
            ("online", Some(&self.online), possible),
            ("present", self.present.as_ref(), possible),
            ("online", Some(&self.online), present),
            ("hotplug", self.hotplug.as_ref(), present),
            ("cpuset", self.cpuset.as_ref(), ("online", &self.online)),
        ] {
            let outside = cpus.map(|cpus| cpus.without(within)).unwrap_or_default();
            if !outside.is_empty() {
                let enough: CpuList = within.iter().chain(outside.iter()).collect();
                return Err(format!(
                    "{name} CPUs {outside} are outside the {whole} set {within}; drop them, or make it \"{enough}\""
                ));
            }
        }
        if self.online.is_empty() {
            return Err("no CPU is online".into());
        } else if let Some((name, _)) = [possible, present].iter().find(|own| !own.1.contains(0)) {
            return Err(format!(
                "CPU 0 boots the machine, so add it to the {name} set"
            ));
        } else if self.steady().within(self.allowed()).is_empty() {
            return Err("`hotplug` has to leave the tests one CPU that stays online".into());
        } else if self.seed.is_some() && self.hotplug.is_none() {
            return Err("a seed goes with `hotplug`".into());
        }
        self.check_sockets()?;
        self.check_nodes()
    }

    fn check_sockets(&self) -> Result<(), String> {
        if self.sockets.is_none() && self.threads.is_none() && self.nodes.is_empty() {
            return Ok(());
        }
        let (count, threads) = (self.possible.highest() + 1, self.threads());
        let sockets = self.sockets.unwrap_or(1);
        let is_whole_core = |cpu| Self::group_of(cpu, threads).is_within(self.present());
        if self.possible.has_hole() {
            Err("sockets, threads and nodes need possible CPUs without gaps".into())
        } else if !(1..=MOST_THREADS).contains(&threads) {
            Err(format!("a core has from 1 to {MOST_THREADS} threads"))
        } else if !count.is_multiple_of(sockets.saturating_mul(threads)) {
            Err(format!(
                "{count} possible CPUs do not make equal sockets of whole cores, with `sockets: {sockets}` and `threads: {threads}`"
            ))
        } else if !self.present().iter().all(is_whole_core) {
            Err("the threads of a core are present together".into())
        } else {
            Ok(())
        }
    }
}
