//! For each way of running `perf record`, our report has the totals and the rows of perf's.

mod bench;
#[path = "../support/mod.rs"]
mod support;
#[path = "../synthesis/tiny_elf.rs"]
mod tiny_elf;

use std::collections::{BTreeMap, HashMap};
use std::fs;

use bench::Bench;
use rstest::rstest;
use serde_json::Value;
use tiny_elf::Symbol;

/// For each event, the samples and the period of each function.
type Report = BTreeMap<String, BTreeMap<String, [u64; 2]>>;

/// Adds rows up. Kernel functions can have several names, and the two tools choose differently.
struct Rows {
    addresses: HashMap<String, String>,
}

impl Rows {
    fn new(with_kernel: bool) -> Self {
        let kallsyms = with_kernel.then(|| fs::read_to_string("/proc/kallsyms").unwrap());
        let lines = kallsyms.iter().flat_map(|text| text.lines());
        let symbols = lines.map(|line| (line[19..].to_owned(), line[..16].to_owned()));
        Self {
            addresses: symbols.collect(),
        }
    }

    fn add(&self, report: &mut Report, event: &str, symbol: &str, [samples, period]: [u64; 2]) {
        let symbol = match self.addresses.get(symbol) {
            Some(address) => address,
            // perf shows the address of what it cannot name.
            None if symbol.starts_with("0x") || symbol.starts_with("0000") => "[unknown]",
            None => symbol,
        };
        let rows = report.entry(event.to_owned()).or_default();
        let row = rows.entry(symbol.to_owned()).or_default();
        *row = [row[0] + samples, row[1] + period];
    }

    fn of_perf(&self, text: &str) -> Report {
        let (mut report, mut event) = (Report::new(), "");
        for line in text.lines() {
            if line.starts_with("# Samples:") {
                event = line.split('\'').nth(1).unwrap();
            } else if let [samples, period, symbol] =
                line.split(';').map(str::trim).collect::<Vec<_>>()[..]
                && !line.starts_with('#')
            {
                let weight = [samples, period].map(|number| number.parse().unwrap());
                self.add(&mut report, event, &symbol["[.] ".len()..], weight);
            }
        }
        report
    }

    fn of_ours(&self, json: &Value) -> Report {
        let mut report = Report::new();
        for event in json["events"].as_array().unwrap() {
            let name = event["name"].as_str().unwrap();
            let weight = |of: &Value| ["samples", "period"].map(|key| of[key].as_u64().unwrap());
            for row in event["rows"].as_array().unwrap() {
                self.add(
                    &mut report,
                    name,
                    row["symbol"].as_str().unwrap(),
                    weight(row),
                );
            }
            let total = |column: usize| report[name].values().map(|row| row[column]).sum::<u64>();
            assert_eq!(weight(event), [0, 1].map(total));
        }
        report
    }
}

#[rstest]
#[case::frequency("-e cpu-clock:u -F 499", 1)]
#[case::period("-e cpu-clock:u -c 2000000", 1)]
#[case::kernel_and_chains("-g -e cpu-clock,page-faults -F 499", 2)]
#[case::group("-e '{cpu-clock,page-faults}:u' -F 499", 2)]
#[case::leader_sampling("-e '{cpu-clock,task-clock,page-faults}:uS' -c 2000000", 3)]
#[case::lone_counter("-e cpu-clock:uS -c 2000000", 1)]
#[case::compressed("-z -e cpu-clock:u -F 499", 1)]
#[case::pipe_mode("-e cpu-clock:u,page-faults:u -F 499 -o - >perf.data", 2)]
#[case::ids_in_mappings("--buildid-mmap -e cpu-clock:u -F 499", 1)]
#[case::more_fields("-d -W -I --sample-cpu -e cpu-clock:u -F 499", 1)]
#[case::dwarf("--call-graph dwarf -e cpu-clock:u -F 499", 1)]
fn our_report_equals_perfs(#[case] mode: &str, #[case] events: usize) {
    let bench = Bench::new();
    let pieces = [
        (Symbol::Function("long"), tiny_elf::spin(600)),
        (Symbol::Stripped, tiny_elf::spin(200)),
        (Symbol::Function("short"), tiny_elf::spin(200)),
        (Symbol::Function("end"), tiny_elf::read_and_exit()),
    ];
    tiny_elf::write(&bench.0.path().join("app"), &pieces, Some(7));
    bench.run(&format!(
        "$PERF record -N --no-bpf-event -o perf.data {mode} -- ./app </dev/null"
    ));

    let rows = Rows::new(mode.starts_with("-g"));
    let table = "--stdio --no-children --no-group -g none -t ';' -s sym -F sample,period,sym";
    let perfs = rows.of_perf(&bench.run(&format!("$PERF report -i perf.data {table}")));
    let json = bench.run("$BPFPERF report -s symbol --json 2>/dev/null");
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(rows.of_ours(&json), perfs);
    assert_eq!(perfs.len(), events, "{perfs:?}");
    assert!(
        perfs.values().any(|rows| rows.contains_key("long")),
        "{perfs:?}"
    );
    assert_eq!(json["warnings"], serde_json::json!([]));
}

/// perf tells of each loss twice: in a LOST record, and in its event's total at the end.
#[test]
fn lost_samples_are_counted_as_perf_counts_them() {
    let bench = Bench::new();
    let calls = "i=0; while [ $i -lt 500 ]; do times; i=$((i+1)); done >/dev/null";
    bench.run(&format!(
        "$PERF record -o perf.data -B -N --no-bpf-event -m 1 -e syscalls:sys_enter_times -- \
         taskset -c {} ash -c 'kill -STOP $PPID; {calls}; kill -CONT $PPID; sleep 0.2'",
        support::guest().online.iter().next().unwrap()
    ));
    let listing = bench.run("$PERF report -i perf.data -D");
    let sum = |mark: &str| -> u64 {
        let counts = listing.lines().filter_map(|line| line.split_once(mark));
        counts
            .map(|(_, rest)| {
                rest.rsplit(':')
                    .next()
                    .unwrap()
                    .trim()
                    .parse::<u64>()
                    .unwrap()
            })
            .sum()
    };
    let lost = sum("PERF_RECORD_LOST:").max(sum("PERF_RECORD_LOST_SAMPLES:"));
    let samples = listing.matches("PERF_RECORD_SAMPLE(").count() as u64;
    // A few records of tasks are lost too.
    assert!(
        lost > 0 && (500..520).contains(&(samples + lost)),
        "{samples} + {lost}"
    );
    let ours = bench.run("$BPFPERF report --json 2>/dev/null");
    assert!(
        ours.contains(&format!("\"{lost} events were lost")),
        "{ours}"
    );
}
