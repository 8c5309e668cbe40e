//! From a machine that fails to the smallest that does, and what its failure depends on.

use std::rc::Rc;

use super::space::Machine;
use crate::topology::properties::{self, Property};
use crate::topology::{CpuList, NodeCpus, NodeId, Topology};

/// Up to this many CPUs it is cheap to bring all online, or to try without each one.
const FEW: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    /// In the way that is being shrunk.
    Fails,
    Passes,
    /// It fails in another way, or cannot be judged.
    Other,
}

/// Something without which the failure goes. Its words follow "where".
#[derive(Clone)]
pub struct Condition {
    pub words: String,
    holds: Rc<dyn Fn(&Machine) -> bool>,
}

impl Condition {
    fn new(words: String, holds: impl Fn(&Machine) -> bool + 'static) -> Self {
        Self {
            words,
            holds: Rc::new(holds),
        }
    }

    fn of((words, holds): Property) -> Self {
        Self::new(words.into(), move |machine| holds(&machine.cpus))
    }

    pub fn holds(&self, machine: &Machine) -> bool {
        (self.holds)(machine)
    }
}

pub struct Shrunk {
    pub smallest: Machine,
    /// One step from it, if any such machine passes.
    pub nearest: Option<Machine>,
    pub conditions: Vec<Condition>,
}

/// One way to make a machine smaller.
struct Axis<'a> {
    /// From the boldest step to the least.
    values: Vec<u32>,
    make: Box<dyn Fn(u32) -> Machine + 'a>,
    /// What is shown if the least step passes.
    condition: Option<Condition>,
}

pub struct Shrinker<'a> {
    pub control: &'a Machine,
    pub is_layout_fixed: bool,
    pub can_be: &'a dyn Fn(&Machine) -> bool,
    pub try_on: &'a mut dyn FnMut(&Machine) -> Seen,
}

impl Shrinker<'_> {
    fn see(&mut self, machine: &Machine) -> Seen {
        if (self.can_be)(machine) {
            (self.try_on)(machine)
        } else {
            Seen::Other
        }
    }

    /// Goes round the axes until none makes it smaller.
    pub fn shrink(mut self, mut machine: Machine) -> Shrunk {
        let mut first = 0;
        loop {
            let mut axes = axes(&machine, self.control, self.is_layout_fixed)
                .into_iter()
                .enumerate()
                .collect::<Vec<_>>();
            axes.sort_by_key(|(place, _)| *place < first);
            let (mut passing, mut smaller) = (Vec::new(), None);
            for (place, mut axis) in axes {
                if machine.cpus.socket_size().is_some() {
                    axis.values
                        .retain(|&value| (self.can_be)(&(axis.make)(value)));
                }
                (smaller, first) = (self.least(&axis), place);
                if smaller.is_some() {
                    break;
                } else if let Some(next) = axis.values.last().map(|&least| (axis.make)(least))
                    && self.see(&next) == Seen::Passes
                {
                    passing.push((place, (axis.condition, next)));
                }
            }
            let Some(smaller) = smaller else {
                passing.sort_by_key(|(place, _)| *place);
                return self.conclude(machine, passing.into_iter().map(|own| own.1).collect());
            };
            machine = smaller;
        }
    }

    /// Most failures need little, so the boldest step goes first. Then the range is halved.
    fn least(&mut self, axis: &Axis) -> Option<Machine> {
        let (mut low, mut high, mut found) = (0, axis.values.len(), None);
        while low < high {
            let middle = if low == 0 {
                0
            } else {
                usize::midpoint(low, high)
            };
            let machine = (axis.make)(axis.values[middle]);
            if self.see(&machine) == Seen::Fails {
                (high, found) = (middle, Some(machine));
            } else {
                low = middle + 1;
            }
        }
        found
    }

    fn conclude(
        mut self,
        smallest: Machine,
        mut passing: Vec<(Option<Condition>, Machine)>,
    ) -> Shrunk {
        // One CPU more than the online ones can matter as a number, or by being offline.
        let cpus = &smallest.cpus;
        let has_spare = !cpus.online.has_hole() && cpus.possible.count() == cpus.online.count() + 1;
        let filled = smallest.with(|cpus| cpus.online = cpus.possible.clone());
        if has_spare
            && !self.is_layout_fixed
            && cpus.possible.count() <= FEW
            && self.see(&filled) == Seen::Passes
        {
            passing.retain(|(_, other)| other.cpus.possible == cpus.possible);
            passing.push((Some(Condition::of(properties::OFFLINE)), filled));
        }
        passing.sort_by_key(|(condition, _)| condition.is_some());
        let nearest = passing.last().map(|(_, machine)| machine.clone());
        let mut conditions: Vec<_> = passing.into_iter().filter_map(|own| own.0).collect();
        conditions.dedup_by(|one, other| one.words == other.words);
        Shrunk {
            smallest,
            nearest,
            conditions,
        }
    }
}

impl Machine {
    fn with(&self, change: impl FnOnce(&mut Topology)) -> Self {
        let mut machine = self.clone();
        change(&mut machine.cpus);
        let cpus = &mut machine.cpus;
        cpus.present.take_if(|present| *present == cpus.possible);
        cpus.cpuset.take_if(|cpuset| *cpuset == cpus.online);
        machine
    }

    /// Gives each CPU another id, or takes it away.
    fn renumbered(&self, new: impl Fn(u32) -> Option<u32>) -> Self {
        let apply = |list: &mut CpuList| *list = list.iter().filter_map(&new).collect();
        self.with(|cpus| {
            let lists = [&mut cpus.possible, &mut cpus.online].into_iter();
            lists
                .chain(&mut cpus.present)
                .chain(&mut cpus.cpuset)
                .for_each(apply);
            cpus.nodes.retain(|_, NodeCpus(own)| {
                let had_none = own.is_empty();
                apply(own);
                had_none || !own.is_empty()
            });
        })
    }

    /// Takes an online CPU offline, and brings `other` online in its place.
    fn moved(&self, cpu: u32, other: Option<u32>) -> Self {
        let new = |own| if own == cpu { other } else { Some(own) };
        self.with(|cpus| {
            for list in [&mut cpus.online].into_iter().chain(&mut cpus.cpuset) {
                *list = list.iter().filter_map(new).collect();
            }
        })
    }
}

fn close_node_gaps(cpus: &mut Topology) {
    let old: Vec<_> = cpus.nodes.keys().copied().collect();
    let new = |id: &NodeId| {
        NodeId(
            (0..)
                .zip(&old)
                .find(|(_, own)| *own == id)
                .map_or(0, |own| own.0),
        )
    };
    cpus.memoryless = cpus.memoryless.iter().map(new).collect();
    cpus.nodes = cpus
        .nodes
        .iter()
        .map(|(id, own)| (new(id), own.clone()))
        .collect();
}

/// With the way to take it from a topology.
type Feature = (Property, fn(&mut Topology));

const FEATURES: [Feature; 9] = [
    (properties::CPUSET, |cpus| cpus.cpuset = None),
    (properties::ABSENT, |cpus| cpus.present = None),
    (properties::THREADS, |cpus| cpus.threads = None),
    (properties::SOCKETS, |cpus| cpus.sockets = None),
    (properties::NODES, |cpus| {
        (cpus.nodes, cpus.memoryless) = Default::default();
    }),
    (properties::MEMORYLESS, |cpus| cpus.memoryless.clear()),
    (properties::CPULESS, |cpus| {
        cpus.nodes.retain(|_, own| !own.0.is_empty());
    }),
    (properties::NODE_GAP, close_node_gaps),
    (properties::SPARSE, |cpus| {
        cpus.possible = (0..=cpus.possible.highest()).collect();
    }),
];

/// The possible and the online CPUs of the least machines with the commonest causes.
const LEAST: [(Property, &[u32], &[u32]); 4] = [
    (properties::SPARSE, &[0, 2], &[0, 2]),
    (properties::NO_CPU0, &[0, 1], &[1]),
    (properties::OFFLINE, &[0, 1], &[0]),
    (properties::HOLE, &[0, 1, 2], &[0, 2]),
];

/// The later an axis stands, the more its condition says.
fn axes<'a>(machine: &'a Machine, control: &Machine, is_layout_fixed: bool) -> Vec<Axis<'a>> {
    let Machine { kernel, arch, cpus } = machine.clone();
    // An axis with nothing to do keeps its place, so that the others keep theirs.
    let step = |smaller: Machine, condition| Axis {
        values: Vec::from_iter((smaller != *machine).then_some(0)),
        make: Box::new(move |_| smaller.clone()),
        condition,
    };
    let mut axes = vec![
        step(
            Machine {
                kernel: control.kernel.clone(),
                ..machine.clone()
            },
            Some(Condition::new(
                format!("the kernel is {kernel}"),
                move |own| own.kernel == kernel,
            )),
        ),
        step(
            Machine {
                arch: control.arch,
                ..machine.clone()
            },
            Some(Condition::new(
                format!("the architecture is {arch}"),
                move |own| own.arch == arch,
            )),
        ),
    ];
    if is_layout_fixed {
        return axes;
    }
    // Each step costs a boot, and one of these mostly saves ten.
    axes.extend(LEAST.map(|((_, holds), possible, online)| {
        let [possible, online] = [possible, online].map(|own| own.iter().copied().collect());
        let least = Topology::flat(possible, online);
        let is_smaller = holds(&cpus) && least.possible.highest() < cpus.possible.highest();
        let layout = if is_smaller { least } else { cpus.clone() };
        step(machine.with(|cpus| *cpus = layout), None)
    }));
    let flat = Topology::flat(cpus.possible.clone(), cpus.online.clone());
    axes.push(step(machine.with(|cpus| *cpus = flat), None));
    axes.extend(FEATURES.map(|(property, remove)| {
        let holds = property.1(&cpus);
        step(machine.with(remove), holds.then(|| Condition::of(property)))
    }));

    let (online, count) = (cpus.online.iter().collect::<Vec<_>>(), cpus.online.len());
    let enough = Condition::new(format!("{count} or more CPUs are online"), move |own| {
        own.cpus.online.len() >= count
    });
    for &cpu in online.iter().rev().filter(|&&cpu| cpu != 0 && count > 1) {
        axes.push(step(
            machine.moved(cpu, None),
            (count > 2).then(|| enough.clone()),
        ));
    }
    for (position, &cpu) in online.iter().enumerate() {
        let lowest = position
            .checked_sub(1)
            .map_or(0, |before| online[before] + 1);
        let condition = match cpu - lowest {
            1 if position == 0 => Condition::of(properties::NO_CPU0),
            1 => Condition::of(properties::HOLE),
            _ => Condition::new(
                format!("a CPU with an id from {cpu} on is online"),
                move |own| own.cpus.online.highest() >= cpu,
            ),
        };
        axes.push(Axis {
            values: (lowest..cpu)
                .filter(|&id| cpus.present().contains(id))
                .collect(),
            make: Box::new(move |id| machine.moved(cpu, Some(id))),
            condition: Some(condition),
        });
    }
    let is_plain = cpus.details().is_empty() && !cpus.possible.has_hole();
    let (highest, most) = (cpus.online.highest(), cpus.possible.highest());
    let condition = Condition::new(
        format!("{} or more CPUs are possible", cpus.possible.len()),
        move |own| own.cpus.possible.highest() >= most,
    );
    axes.push(Axis {
        values: cpus
            .possible
            .iter()
            .filter(|id| (highest..most).contains(id))
            .collect(),
        make: Box::new(move |last| machine.renumbered(|id| (id <= last).then_some(id))),
        condition: Some(condition).filter(|_| is_plain),
    });
    // Only so can a hole or a node move down.
    for gone in (1..=most).filter(|_| !is_plain && most < FEW) {
        let closed = |id: u32| (id != gone).then(|| id - u32::from(id > gone));
        axes.push(step(machine.renumbered(closed), None));
    }
    axes
}
