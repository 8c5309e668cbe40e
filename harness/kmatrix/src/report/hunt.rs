//! What a hunt found: for the terminal, and for the tracker of the project that has the fault.

use std::collections::BTreeSet;
use std::fmt::Write;

use kmatrix_engine::{Catch, Evidence, REPORT_FILE};
use kmatrix_model::arch::Hardware;
use kmatrix_model::search::hunt::{Finding, Machine, Visit};
use kmatrix_model::spec::SAMPLE_STEP;
use kmatrix_model::text::{one_line, printable};
use kmatrix_model::topology::{CpuList, Topology};

use super::markdown::{code, fence};

const CPUS: &str = "/sys/devices/system/cpu";
/// Of the machines that were skipped or dismissed.
const LISTED: usize = 10;

/// How to run a finding's test on one machine.
pub struct Call {
    pub with_kmatrix: String,
    /// Inside such a machine. A suite has no such command.
    pub alone: Option<String>,
    pub each_cpu: bool,
}

type Row = (&'static str, fn(&Machine) -> String);
type Caller<'a> = &'a dyn Fn(&Finding, &Evidence) -> Call;

pub fn headline(finding: &Finding) -> String {
    one_line(&match &finding.conditions[..] {
        [] => format!(
            "it fails on {}, and shrinking could not tell why",
            finding.smallest.machine
        ),
        conditions => format!("it fails where {}", conditions.join(" and ")),
    })
}

/// A topology, and a profile's line that has it.
fn entry(number: usize, Machine { kernel, arch, cpus }: &Machine) -> String {
    let fields = serde_json::to_value(cpus).unwrap_or_default();
    let mut fields = fields.as_object().into_iter().flatten().collect::<Vec<_>>();
    fields.sort_by_key(|(key, _)| (*key != "possible", *key != "online"));
    let fields: Vec<_> = fields
        .iter()
        .map(|(key, value)| format!("{key}: {value}"))
        .collect();
    format!(
        "topologies:\n  found-{number}: {{ {} }}\nprofiles:\n  default:\n    - {{ kernels: [\"{kernel}\"], arches: [{arch}], topologies: [found-{number}] }}\n",
        fields.join(", ")
    )
}

fn coverage(catch: &Catch) -> String {
    fn list(values: impl Iterator<Item = String>) -> String {
        Vec::from_iter(values.collect::<BTreeSet<_>>()).join(", ")
    }
    let findings = &catch.findings;
    let (skipped, judged): (Vec<_>, Vec<_>) =
        findings.tried.iter().partition(|own| own.remark.is_some());
    let layouts: std::collections::HashSet<_> =
        judged.iter().map(|own| &own.machine.cpus).collect();
    let mut text = String::new();
    if !judged.is_empty() {
        let _ = writeln!(
            text,
            "Machines beside the control: {}, with {} layouts, on {} and {}.",
            judged.len(),
            layouts.len(),
            list(judged.iter().map(|own| own.machine.kernel.clone())),
            list(judged.iter().map(|own| own.machine.arch.to_string())),
        );
    }
    if !findings.sampled.is_empty() {
        let _ = writeln!(
            text,
            "Machines that had only one test in {SAMPLE_STEP}: {}.",
            findings.sampled.len()
        );
    }
    if findings.unreached > 0 {
        let _ = writeln!(
            text,
            "The search ended with {} of the known kinds of machine not fully tried.",
            findings.unreached
        );
    }
    if !findings.set_aside.is_empty() {
        let _ = writeln!(
            text,
            "Left out, since they fail on the control: {}",
            findings.set_aside.len()
        );
    }
    for failure in findings.set_aside.iter().take(LISTED) {
        let _ = writeln!(text, "  {}", one_line(&failure.describe()));
    }
    for (title, visits) in [
        ("Skipped", skipped),
        (
            "Failures that did not count",
            findings.dismissed.iter().collect(),
        ),
    ] {
        if !visits.is_empty() {
            let _ = writeln!(text, "{title}: {}", visits.len());
        }
        for Visit { machine, remark } in visits.into_iter().take(LISTED) {
            let _ = writeln!(
                text,
                "  {machine}: {}",
                one_line(remark.as_deref().unwrap_or_default())
            );
        }
    }
    text
}

/// Its last line is the command for the smallest machine that fails.
pub fn summary(catch: &Catch, call: Caller) -> String {
    let (mut text, found) = (coverage(catch), &catch.findings.found);
    for (number, (finding, [failing, passing])) in (1..).zip(found.iter().zip(&catch.evidence)) {
        let others = match finding.tests.len() - 1 {
            0 => String::new(),
            count => format!(" (and {count} more tests)"),
        };
        let _ = write!(
            text,
            "\nFault {number}: {}\n  {}{others}\n  fails:  {}\n  passes: {}\n  for matrix.yaml:\n",
            headline(finding),
            one_line(&finding.failure.describe()),
            call(finding, failing).with_kmatrix,
            call(finding, passing).with_kmatrix,
        );
        let entry = entry(number, &finding.smallest.machine);
        text.extend(entry.lines().map(|line| format!("    {line}\n")));
    }
    let size = |(own, _): &(&Finding, _)| {
        let cpus = &own.smallest.machine.cpus;
        (cpus.possible.len(), cpus.details().len(), cpus.online.len())
    };
    let report = catch.out.join(REPORT_FILE);
    let _ = match found.iter().zip(&catch.evidence).min_by_key(size) {
        Some((finding, [failing, _])) => writeln!(
            text,
            "\nreport: {}\n{}",
            report.display(),
            call(finding, failing).with_kmatrix
        ),
        None if catch.findings.set_aside.is_empty() => writeln!(text, "Nothing was found."),
        None => writeln!(
            text,
            "The control fails, and the other tests showed nothing."
        ),
    };
    text
}

fn block(language: &str, text: &str) -> String {
    let text = printable(text);
    format!(
        "{0}{language}\n{1}\n{0}\n\n",
        fence(&text, 3),
        text.trim_end()
    )
}

pub fn markdown(catch: &Catch, call: Caller) -> String {
    let mut text = String::new();
    for (finding, evidence) in catch.findings.found.iter().zip(&catch.evidence) {
        let [failing, passing] = [&finding.smallest.machine, &finding.nearest.machine];
        let calls = evidence.each_ref().map(|own| call(finding, own));
        let _ = write!(
            text,
            "# I{}\n\n{}\n\n| | Fails | Passes |\n|---|---|---|\n",
            &headline(finding)[1..],
            code(&finding.failure.describe())
        );
        let rows: [Row; 5] = [
            ("Kernel", |own| own.kernel.clone()),
            ("Architecture", |own| own.arch.to_string()),
            ("Possible CPUs", |own| own.cpus.possible.to_string()),
            ("Online CPUs", |own| own.cpus.online.to_string()),
            ("And", |own| own.cpus.detail_text()),
        ];
        for (title, value) in rows {
            let (one, other) = (value(failing), value(passing));
            if !(one.is_empty() && other.is_empty()) {
                let _ = writeln!(text, "| {title} | {one} | {other} |");
            }
        }
        let packages = evidence[0]
            .packages
            .iter()
            .map(|name| code(name))
            .collect::<Vec<_>>()
            .join(", ");
        text += "\nBoth results were seen twice, under QEMU.";
        if !packages.is_empty() {
            let _ = write!(text, " The failing machine had Debian's {packages}.");
        }
        text += "\n\n";
        for (title, own) in ["where it fails", "where it passes"]
            .into_iter()
            .zip(evidence)
        {
            if !own.output.trim().is_empty() {
                let _ = write!(
                    text,
                    "The output {title}:\n\n{}",
                    block("text", &own.output)
                );
            }
        }
        text += "## To reproduce\n\n";
        text += &recipe(failing, &calls[0]);
        let both = format!("{}\n{}", calls[0].with_kmatrix, calls[1].with_kmatrix);
        let _ = write!(
            text,
            "With kmatrix, the first of these fails and the second passes:\n\n{}",
            block("sh", &both)
        );
    }
    text + "# What was tried\n\n" + &block("text", &coverage(catch))
}

/// For a maintainer who has no kmatrix.
fn recipe(Machine { kernel, arch, cpus }: &Machine, call: &Call) -> String {
    let real = cpus.present().count();
    let hardware = Hardware {
        cpus: &Topology::flat(cpus.possible.clone(), cpus.online.clone()),
        real: &cpus.possible,
        mebibytes: 0,
        is_kvm: false,
        page_size: None,
        qemu: 10,
    };
    let (board, shaped) = ((arch.board)(&hardware), Hardware { cpus, ..hardware });
    let nodes = cpus.nodes_in(1024 * cpus.nodes_with_memory().count());
    let mut qemu = vec![
        format!(
            "{} -M {} -cpu {} {}",
            arch.qemu, board.machine, board.cpu, board.other_args
        )
        .trim_end()
        .into(),
    ];
    qemu.push(format!(
        "-smp {} -m {}G",
        shaped.smp(),
        cpus.nodes_with_memory().count().max(1)
    ));
    // QEMU refuses a gap in the ids, and takes a node with nothing in it.
    for id in 0..nodes.last().map_or(0, |last| last.id + 1) {
        let Some(node) = nodes.iter().find(|node| node.id == id) else {
            qemu.push(format!("-numa node,nodeid={id}"));
            continue;
        };
        let list = node.cpus.to_string();
        let ranges: String = list
            .split(',')
            .filter(|own| !own.is_empty())
            .flat_map(|own| [",cpus=", own])
            .collect();
        qemu.push(if node.memory.is_empty() {
            format!("-numa node,nodeid={id}{ranges}")
        } else {
            format!("-object memory-backend-ram,id=m{id},size=1G -numa node,nodeid={id}{ranges},memdev=m{id}")
        });
    }
    let arguments = [&board.kernel_args[..], &["maxcpus=1"]].concat().join(" ");
    qemu.push(format!(
        "-nographic -vga none -kernel KERNEL -initrd INITRAMFS -append 'console={} {arguments}'",
        arch.console
    ));

    let each = |list: &CpuList| {
        list.iter()
            .map(|cpu| cpu.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let others = cpus.online.without(&CpuList::from_iter([0]));
    let mut steps = Vec::from_iter((!others.is_empty()).then(|| {
        format!(
            "for n in {}; do echo 1 >{CPUS}/cpu$n/online; done",
            each(&others)
        )
    }));
    steps.push(format!(
        "for f in {CPUS}/cpu[0-9]*/online; do n=${{f%/*}}; case ${{n##*cpu}} in {}) ;; *) echo 0 >$f; esac; done",
        each(&cpus.online).replace(' ', "|")
    ));
    steps.extend(cpus.cpuset.iter().map(|list| {
        format!("g=/sys/fs/cgroup; echo +cpuset >$g/cgroup.subtree_control; mkdir $g/few; echo {list} >$g/few/cpuset.cpus; echo $$ >$g/few/cgroup.procs")
    }));
    steps.push(match &call.alone {
        Some(command) if call.each_cpu => format!(
            "for n in {}; do taskset -c $n {command}; done",
            each(cpus.allowed())
        ),
        Some(command) => command.clone(),
        None => "# Now run the test.".into(),
    });

    let mut text = format!("Run this as root on {arch} with Linux {kernel}");
    let is_plain = cpus.details().iter().all(|own| own.0 == "cpuset") && !cpus.possible.has_hole();
    let _ = if is_plain {
        write!(
            text,
            " and {real} or more CPUs. It takes CPUs offline, so use a machine that can spare them:"
        )
    } else {
        write!(text, " and the layout above:")
    };
    let _ = write!(
        text,
        "\n\n{}QEMU makes such a machine:\n\n{}",
        block("sh", &steps.join("\n")),
        block("sh", &qemu.join(" \\\n  "))
    );
    let has_gap = !nodes.is_empty() && cpus.node_ids().has_hole();
    if cpus.possible.has_hole() || has_gap || cpus.present.is_some() || real > 255 {
        text += "QEMU's own tables may not give that layout: a hole in the possible mask or in the node ids, absent CPUs, and over 255 CPUs can need a device tree or ACPI tables of your own, or KVM.\n\n";
    }
    text
}
