use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::{fs, thread};

use bpfperf::counter::Scope;
use bpfperf::tools::kwork::{Class, Kwork, Work};

use crate::common::{json_lines, run, tool, watching};
use crate::fixtures::{Sysctl, on_each};
use crate::support::arch::has_jit;
use crate::support::{eventually, guest};

/// Runs a work item on every online CPU, and waits for them.
const REFRESH: &str = "/proc/sys/vm/stat_refresh";

/// By the line's name and the CPU.
type Counts = BTreeMap<(String, u32), u64>;

fn softirqs_and_numbered_irqs() -> Counts {
    let mut counts = Counts::new();
    for path in ["/proc/softirqs", "/proc/interrupts"] {
        let text = fs::read_to_string(path).unwrap();
        let mut lines = text.lines().map(str::split_whitespace);
        let cpus = lines.next().unwrap().map(|cpu| cpu[3..].parse().unwrap());
        let cpus: Vec<u32> = cpus.collect();
        for mut line in lines {
            let name = match line.next().unwrap().trim_end_matches(':') {
                // s390x shows its first three by their names.
                "EXT" => "0",
                "I/O" => "1",
                "AIO" => "2",
                name => name,
            };
            if path == "/proc/softirqs" || name.parse::<u32>().is_ok() {
                let cells = cpus.iter().zip(line);
                counts.extend(cells.map(|(&cpu, n)| ((name.into(), cpu), n.parse().unwrap())));
            }
        }
    }
    counts
}

fn irqs(counts: &Counts) -> u64 {
    let numbered = counts
        .iter()
        .filter(|(key, _)| key.0.parse::<u32>().is_ok());
    numbered.map(|(_, count)| count).sum()
}

#[test]
fn agrees_with_proc_softirqs_and_interrupts() {
    let options = watching(Scope::System);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    let before = softirqs_and_numbered_irqs();
    let tool = Kwork::start(Class::ALL, &options).unwrap();
    let first = softirqs_and_numbered_irqs();
    let sent = on_each(&guest().allowed, |datagrams| {
        for _ in 0..datagrams {
            socket.send(b"x").unwrap();
            socket.recv(&mut [0]).unwrap();
        }
    });
    for _ in 0..5 {
        fs::write(REFRESH, "1").unwrap();
    }
    let mut last = Counts::new();
    eventually("there are interrupts", || {
        fs::write("/dev/console", "\n").unwrap();
        last = softirqs_and_numbered_irqs();
        irqs(&last) > irqs(&first) + 2 * sent.len() as u64
    });
    let report = tool.finish().unwrap();
    let after = softirqs_and_numbered_irqs();
    println!("{report:?}");

    let find = |name: &str, cpu: u32| {
        let is_it = |w: &&Work| w.cpu.get() == cpu && w.name.rsplit(':').next() == Some(name);
        report.work.iter().find(is_it)
    };
    for (key @ (name, cpu), end) in &after {
        // The kernel counts a run at its start, so one may have been under way.
        let floor = (last[key] - first[key]).saturating_sub(1);
        let runs = find(name, *cpu).map_or(0, |work| work.run.count);
        let bounds = floor..=end - before[key];
        assert!(bounds.contains(&runs), "{key:?}: {runs}, not {bounds:?}");
    }
    for (&cpu, &datagrams) in &sent {
        let (work, key) = (find("NET_RX", cpu).unwrap(), ("NET_RX".to_owned(), cpu));
        assert_eq!(work.run.count, after[&key] - before[&key]);
        assert_eq!((work.class, work.run.count), (Class::Softirq, datagrams));
        assert!(work.latency.count > 0 && !work.run.total.is_zero());
        // All were queued on the last CPU.
        let work = find("refresh_vm_stats", cpu).unwrap();
        let counts = (work.run.count, work.latency.count);
        assert_eq!((work.class, counts), (Class::Workqueue, (5, 5)));
    }
    assert_eq!(report.losses.map_full, 0);
}

#[test]
fn an_item_that_lost_its_place_in_the_table_is_counted() {
    let mut options = watching(Scope::Cpus(guest().allowed.iter().take(1).collect()));
    options.max_entries = 16;
    let tool = Kwork::start(&[Class::Workqueue], &options).unwrap();
    on_each(&guest().allowed, |_| {
        thread::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| fs::write(REFRESH, "1").unwrap());
            }
        });
    });
    let report = tool.finish().unwrap();
    println!("{report:?}");
    let mut work = report.work.iter();
    let ours = work.find(|w| w.name == "refresh_vm_stats").unwrap();
    let without_latency = ours.run.count - ours.latency.count;
    assert!(without_latency <= report.losses.map_full + report.losses.dropped);
}

#[test]
fn the_command_keeps_to_its_cpus_and_classes() {
    let cpu = guest().allowed.iter().last().unwrap().get();
    let mut command = tool(&format!("kwork -j -k Workqueue -C {cpu} sh -c"));
    let (out, _) = run(command.arg(format!("echo >{REFRESH}; echo >{REFRESH}")), 0);
    let report = &json_lines(&out)[0];
    let work = report["work"].as_array().unwrap();
    assert!((work.iter()).all(|w| w["cpu"] == cpu && w["class"] == "workqueue"));
    let ours = work.iter().find(|w| w["name"] == "refresh_vm_stats");
    assert_eq!(ours.unwrap()["run"]["count"], 2);
}

#[test]
fn the_command_reports_a_full_map() {
    // Each CPU needs a row of its own.
    let mut command = tool("kwork -k softirq,irq -M 1 -- sh -c");
    let work = "for cpu in $0; do taskset -c $cpu ping -c1 127.0.0.1; done >/dev/null";
    let cpus: Vec<_> = guest().allowed.iter().map(|cpu| cpu.to_string()).collect();
    let (out, err) = run(command.args([work, &cpus.join(" ")]), 0);
    assert_eq!(out.matches("irq  ").count(), 1);
    assert!(out.contains("map full: ") && !out.contains("map full: 0"));
    assert!(err.contains("found a map full") && err.contains("-M"));
}

/// Some kernels interpret a call that their JIT would inline as one that gives 0.
#[test]
fn without_the_jit_each_cpu_is_itself_or_the_tool_refuses() {
    let online = guest().online;
    let _off = has_jit().then(|| Sysctl::set("net.core.bpf_jit_enable", "0"));
    let mut command = tool("kwork -j -k workqueue sh -c");
    let output = command.arg(format!("echo >{REFRESH}")).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    if output.status.success() {
        let report = &json_lines(&out)[0];
        let work = report["work"].as_array().unwrap();
        let has_work = |cpu: u32| {
            work.iter()
                .any(|own| own["cpu"] == cpu && own["name"] == "refresh_vm_stats")
        };
        assert!(online.iter().all(|cpu| has_work(cpu.get())), "{out}");
    } else {
        // The newest kernels refuse such a program themselves.
        let reasons = ["bpf_jit_enable to 1", "requires BPF JIT"];
        assert!(reasons.iter().any(|own| err.contains(own)), "{err}");
    }
}
