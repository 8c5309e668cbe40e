//! The readers of recordings against this machine's perf. A short real recording is made, and
//! then repeated to a million and to ten million events.

use std::cell::Cell;
use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use xshell::cmd;

use super::Target::{AtLeast, AtMost};
use super::{medians, peak_memory};
use crate::repository::{Repository, quietly};

const SAMPLE: u32 = 9;
const FINISHED_ROUND: u32 = 68;
/// Our samples begin with a header, an id, an address and the task.
const SAMPLE_TIME: usize = 32;
/// Where a file's header has the start and the size of the records, and the feature bits.
const DATA_START: usize = 40;
const DATA_SIZE: usize = 48;
const FEATURES: usize = 72;

/// The two tools, and a recording at two lengths.
struct Contest<'a> {
    repository: &'a Repository,
    scratch: tempfile::TempDir,
    tools: [PathBuf; 2],
    version: String,
}

impl<'a> Contest<'a> {
    fn new(repository: &'a Repository) -> Result<Self> {
        let perf = env::var_os("PERF").unwrap_or_else(|| OsString::from("perf"));
        let version = repository.command(&perf).arg("--version").read();
        Ok(Self {
            repository,
            scratch: tempfile::tempdir()?,
            version: version.context("install perf (Debian: linux-perf), or name one in $PERF")?,
            tools: [
                crate::dist::build(repository, env::consts::ARCH)?.join("bpfperf"),
                perf.into(),
            ],
        })
    }

    fn lengthen(&self, seed: &[u8]) -> Result<()> {
        repeat(seed, 1_000_000, &self.scratch.path().join("1M"))?;
        repeat(seed, 10_000_000, &self.scratch.path().join("10M"))
    }

    /// Gives bpfperf's time and peak memory at ten million to those at one million.
    fn compare(&self, words: &str, least: f64) -> Result<[f64; 2]> {
        let measure = |tool: usize, file: &str, peak: &Cell<f64>| {
            let mut command = Command::from(self.repository.command(&self.tools[tool]));
            command
                .args(words.split(' '))
                .arg("-i")
                .arg(self.scratch.path().join(file));
            peak.set(
                peak_memory(command.stdout(Stdio::null()).stderr(Stdio::null()))?
                    / f64::from(1 << 20),
            );
            Ok(())
        };
        let peaks = <[Cell<f64>; 3]>::default();
        let jobs: [&dyn Fn() -> Result<()>; 3] = [
            &|| measure(0, "1M", &peaks[0]),
            &|| measure(1, "1M", &peaks[1]),
            &|| measure(0, "10M", &peaks[2]),
        ];
        let ([ours, perfs, long], [our_peak, perf_peak, long_peak]) =
            (medians(3, jobs)?, peaks.map(Cell::into_inner));
        let what = format!(
            "`{words}`, a million samples: speed to that of {}",
            self.version
        );
        AtLeast(least, "×").report(&what, &format!("{perfs:.3} s / {ours:.3} s"), perfs / ours);
        let basis = format!("{our_peak:.1} MiB / {perf_peak:.1} MiB");
        AtMost(1.0, "×").report(
            "The same: peak memory to perf's",
            &basis,
            our_peak / perf_peak,
        );
        Ok([long / ours, long_peak / our_peak])
    }
}

pub fn sched(repository: &Repository) -> Result<()> {
    let contest = Contest::new(repository)?;
    contest.lengthen(&record(
        repository,
        &contest.tools[0],
        contest.scratch.path(),
    )?)?;
    let [_, memory] = contest.compare("sched latency", 3.0)?;
    AtMost(1.1, "×").report(
        "The same: peak memory at ten million to that at one million",
        "",
        memory,
    );
    Ok(())
}

/// It is recorded on the host, so that both tools find the kernel and the programs.
pub fn profile(repository: &Repository) -> Result<()> {
    let contest = Contest::new(repository)?;
    let (bpfperf, seed) = (&contest.tools[0], contest.scratch.path().join("seed"));
    let work = "for round in 1 2 3 4 5; do git grep -c . HEAD; tar -c src harness | gzip | sha256sum; find /usr/share; done";
    quietly(cmd!(
        repository,
        "{bpfperf} record -N -g -e cpu-clock -o {seed} -- sh -c {work}"
    ))?;
    contest.lengthen(&fs::read(seed)?)?;
    for words in [
        "report --stdio --no-children -g none",
        "report --stdio --children -g graph",
        "script",
    ] {
        let [time, _] = contest.compare(words, 2.0)?;
        AtMost(10.0, "×").report(
            "The same: time at ten million to that at one million",
            "",
            time,
        );
    }
    Ok(())
}

/// Records 80 tasks that pass messages. perf's package has that workload.
fn record(repository: &Repository, bpfperf: &Path, out: &Path) -> Result<Vec<u8>> {
    let script = "/bin/bpfperf sched record -o $KMATRIX_ARTIFACTS/seed -- \
        perf bench sched messaging --pipe --group 2 --nr_loops 100";
    quietly(cmd!(
        repository,
        "kmatrix run --package trixie/linux-perf --copy {bpfperf}:/bin/bpfperf --artifacts {out} -- sh -c {script}"
    ))?;
    Ok(fs::read(out.join("seed"))?)
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_ne_bytes(*bytes[at..].first_chunk().expect("a whole recording"))
}

/// Writes `seed` with its samples and rounds repeated, each time later, up to `samples` samples.
fn repeat(seed: &[u8], samples: u64, path: &Path) -> Result<()> {
    let (head, rest) = seed.split_at(word(seed, DATA_START).try_into()?);
    let (mut data, tail) = rest.split_at(word(seed, DATA_SIZE).try_into()?);
    let mut records = Vec::new();
    while let Some(&[kind @ .., _, _, low, high]) = data.first_chunk::<8>() {
        let record = data.split_off(..u16::from_ne_bytes([low, high]).into());
        records.push((u32::from_ne_bytes(kind), record.context("a cut record")?));
    }
    let times = records.iter().filter(|(kind, _)| *kind == SAMPLE);
    let times = times.map(|(_, record)| word(record, SAMPLE_TIME));
    let (first, last) = (times.clone().min().zip(times.max())).context("no samples")?;

    let mut out = BufWriter::new(File::create(path)?);
    out.write_all(head)?;
    let (mut left, mut size) = (samples, 0);
    let laps = (0..).flat_map(|lap| records.iter().map(move |record| (lap, record)));
    for (lap, &(kind, record)) in laps {
        match kind {
            _ if left == 0 => break,
            SAMPLE => {
                let time = word(record, SAMPLE_TIME) + lap * (last - first + 1);
                out.write_all(&record[..SAMPLE_TIME])?;
                out.write_all(&time.to_ne_bytes())?;
                out.write_all(&record[SAMPLE_TIME + 8..])?;
                left -= 1;
            }
            _ if lap == 0 || kind == FINISHED_ROUND => out.write_all(record)?,
            _ => continue,
        }
        size += record.len() as u64;
    }
    // The table of feature sections holds their offsets in the file.
    let (table, sections) = tail.split_at(word(seed, FEATURES).count_ones() as usize * 16);
    for entry in table.chunks(16) {
        let offset = word(entry, 0) + size - word(seed, DATA_SIZE);
        out.write_all(&offset.to_ne_bytes())?;
        out.write_all(&entry[8..])?;
    }
    out.write_all(sections)?;
    let file = out.into_inner()?;
    Ok(file.write_all_at(&size.to_ne_bytes(), DATA_SIZE as u64)?)
}
