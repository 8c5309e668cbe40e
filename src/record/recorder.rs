//! Moves records from the ring buffers to a file.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{panic, thread};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::file::bytes::Put;
use super::file::encode::Records;
use super::file::pipe::Pipe;
use super::file::writer::{Declaration, Features, Output, Writer, build_id_section};
use super::file::{Comm, Mapping, feature, tracing};
use super::gaps::Gaps;
use super::processor::Processor;
use super::sources::Sources;
use super::symbols::build_id;
use super::synth::kernel::{self, LazyKallsyms, Listed};
use super::synth::programs::Program;
use super::synth::{dedup, tasks};
use super::{Options, Target, Warning};
use crate::cpu::CpuSet;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::sys::Namespace;

/// The longest wait between two passes over the buffers. A BPF program that is unloaded sooner
/// than this after its load may miss the info section.
const PASS_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// What a finished recording holds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The number of samples.
    pub samples: u64,
    /// The file's size.
    pub bytes: u64,
    /// What it lacks.
    pub warnings: Vec<Warning>,
}

/// A running recording. Dropping it leaves no file.
pub struct Recorder {
    sources: Sources,
    writer: Box<dyn Output>,
    /// `None` in pipe mode.
    path: Option<PathBuf>,
    features: Features,
    processor: Processor,
    gaps: Gaps,
    batch: Vec<u8>,
    /// When the last pass over the buffers began.
    drained: Instant,
    passes_in_round: u8,
}

impl Recorder {
    /// Describes what exists already, and starts to record. The file gets its name at the end.
    pub fn start(options: &Options, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::open(options, Some(path), |events, _| {
            Ok(Box::new(Writer::create(path, events)?))
        })
    }

    /// As [`start`](Self::start), but writes perf's pipe mode, which can be read while it is written.
    pub fn stream(options: &Options, pipe: File) -> Result<Self> {
        Self::open(options, None, |events, features| {
            Ok(Box::new(Pipe::start(pipe, &events, features)?))
        })
    }

    fn open(
        options: &Options,
        path: Option<&Path>,
        create: impl FnOnce(Vec<Declaration>, &Features) -> Result<Box<dyn Output>>,
    ) -> Result<Self> {
        let mut processor = Processor::default();
        processor.builds.kept =
            (options.cache_builds && options.mappings && path.is_some()).then(Default::default);
        processor.execs = (options.target != Target::System).then(Default::default);
        let online = CpuSet::online()?;
        let mut sources = Sources::open(options, &mut processor.summary.warnings)?;
        processor.twins = sources.may_have_twins.then(Default::default);
        let features = machine_sections(&options.events, &online)?;
        let writer = create(sources.declarations(), &features)?;
        let drained = Instant::now();
        sources.start_tracking()?;
        let mut recorder = Self {
            gaps: Gaps::start(options, &mut sources)?,
            sources,
            writer,
            path: path.map(Into::into),
            features,
            processor,
            batch: Vec::new(),
            drained,
            passes_in_round: 0,
        };
        recorder.synthesize(options)?;
        recorder.sources.start_sampling()?;
        Ok(recorder)
    }

    fn synthesize(&mut self, options: &Options) -> Result<()> {
        let processor = &mut self.processor;
        let kallsyms = LazyKallsyms::new(Listed::read);
        if let Err(error) = processor.programs.walk() {
            processor.leave_out_programs(&error);
        }
        let found = dedup::describe(&processor.programs, &kallsyms);
        let mut hidden = processor.programs.iter().any(Program::is_hidden);
        if options.mappings {
            let kernel = kernel::mappings(&kallsyms);
            hidden |= kernel.is_empty();
            for mapping in &kernel {
                processor.out.mapping(mapping);
            }
        }
        if hidden {
            processor.summary.warnings.push(Warning::HiddenAddresses);
        }
        if options.target == Target::System && Namespace::Pid.is_nested() {
            processor.out.comm(&Comm {
                pid: 0,
                tid: 0,
                name: Comm::OUTSIDE.to_owned(),
                exec: false,
            });
        }
        let processes = match (options.target, tasks::proc_is_ours()) {
            (Target::System, true) => tasks::processes(),
            (_, true) => options.processes(),
            (Target::System | Target::Tasks, false) => {
                processor.summary.warnings.push(Warning::ForeignProc);
                Vec::new()
            }
            // Its exec names it.
            (Target::Workload(_), false) => Vec::new(),
        };
        for pid in processes {
            for (task, comm) in tasks::threads(pid) {
                processor.out.fork(&task);
                processor.out.comm(&comm);
            }
            // A workload's present mappings are this program's, and end with the exec.
            if options.mappings && !matches!(options.target, Target::Workload(_)) {
                processor.describe_mappings(pid);
            }
        }
        self.drain()?;
        self.processor
            .dedup
            .synthesize(found, &mut self.processor.out);
        self.write()
    }

    /// Waits briefly for records, and writes them. It returns early on a signal, or when `wake`
    /// becomes readable. Call it in a loop, or the buffers overflow and CPUs that come online
    /// go unrecorded.
    pub fn poll(&mut self, wake: Option<BorrowedFd<'_>>) -> Result<()> {
        let buffers = self
            .sources
            .buffers
            .values()
            .map(|buffer| buffer.owner.as_fd());
        let fds = buffers.chain([self.gaps.hotplug.as_fd()]).chain(wake);
        let mut waits: Vec<_> = fds
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        match rustix::event::poll(&mut waits, Some(&PASS_INTERVAL)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(Error::os("wait for records", errno)),
        }
        self.gaps.check(&mut self.sources, &mut self.processor)?;
        // All that happened before the end of the last pass is read in this one.
        let settled = self.processor.latest;
        let wrote = self.drain()?;
        self.processor.release(settled);
        // Deduplication delays a record by up to one pass, so a round spans two.
        self.passes_in_round += u8::from(wrote || self.passes_in_round > 0);
        if self.passes_in_round == 2 {
            self.passes_in_round = 0;
            self.processor.out.finished_round();
        }
        self.write()
    }

    /// Records while `work` runs in a thread of its own.
    pub fn during<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> Result<T> {
        thread::scope(|scope| {
            let worker = scope.spawn(work);
            while !worker.is_finished() {
                self.poll(None)?;
            }
            Ok(worker.join().unwrap_or_else(|p| panic::resume_unwind(p)))
        })
    }

    fn write(&mut self) -> Result<()> {
        if self.path.is_none() {
            // A program's sections must precede the record of its load, which is held for a pass.
            let mut sections = Records::default();
            self.processor.programs.announce(&mut sections);
            self.writer.append(&mut sections)?;
        }
        self.writer.append(&mut self.processor.out)
    }

    /// Empties every buffer. Returns whether any had records.
    fn drain(&mut self) -> Result<bool> {
        let mut any = false;
        let previous = std::mem::replace(&mut self.drained, Instant::now());
        for buffer in self.sources.buffers.values_mut() {
            buffer.drain(&mut self.batch, previous);
            any |= !self.batch.is_empty();
            self.processor
                .take_all(&self.batch, &self.sources.listed_ids);
            self.writer.append(&mut self.processor.out)?;
        }
        Ok(any)
    }

    /// Stops, completes the file and gives it its name. An earlier file of that name is kept, with
    /// `.old` added.
    pub fn finish(mut self) -> Result<Summary> {
        self.gaps.close(&mut self.sources, &mut self.processor)?;
        self.sources.stop()?;
        self.drain()?;
        self.collect_last_losses();
        self.processor.release(u64::MAX);
        self.write()?;
        let processor = &mut self.processor;

        processor.programs.add_sections(&mut self.features);
        self.features
            .entry(feature::BUILD_ID)
            .or_default()
            .extend(build_id_section(processor.builds.listed()));

        let mut summary = self.processor.summary;
        summary.bytes = self.writer.finish(self.features)?;
        let uncached = self
            .path
            .and_then(|path| self.processor.builds.cache_sampled(&path).err());
        summary
            .warnings
            .extend(uncached.map(|why| Warning::NotCached(why.to_string())));
        if self.processor.lost > 0 {
            summary.warnings.push(Warning::Lost(self.processor.lost));
        }
        summary.warnings.extend(self.gaps.warnings());
        if let Some((_, detached)) = self.processor.execs {
            summary.warnings.extend(detached.warnings());
        }
        Ok(summary)
    }

    fn collect_last_losses(&mut self) {
        for (&cpu, buffer) in &mut self.sources.buffers {
            let Some(since) = buffer.half_full_since else {
                continue;
            };
            let Ok(losses) = buffer.last_losses(cpu) else {
                // Nothing can say how many records were lost, if any, but only when.
                self.gaps.write(&[(cpu, since)], &mut self.processor);
                continue;
            };
            // They are written anew, as the event that caused them is not one of the file's.
            for (count, origin) in losses {
                self.processor.lost += count;
                self.processor.out.lost(count, origin, 0);
            }
        }
    }
}

/// The feature sections that are known from the start.
fn machine_sections(events: &[Event], online: &CpuSet) -> Result<Features> {
    let mut features = Features::new();
    let mut tracepoints = events.iter().filter_map(Event::tracepoint).peekable();
    if tracepoints.peek().is_some() {
        features.insert(feature::TRACING_DATA, tracing::collect(tracepoints)?);
    }
    let system = rustix::system::uname();
    for (number, text) in [
        (feature::HOSTNAME, system.nodename()),
        (feature::OS_RELEASE, system.release()),
        (feature::ARCH, system.machine()),
    ] {
        features.entry(number).or_default().string(text.to_bytes());
    }
    let kernel = build_id::of_kernel().map(|id| (Path::new(Mapping::KERNEL_NAME), id));
    features.insert(feature::BUILD_ID, build_id_section(kernel.into_iter()));
    let words = features.entry(feature::COMMAND_LINE).or_default();
    words.count32(std::env::args_os().len());
    std::env::args_os().for_each(|word| words.string(word.as_bytes()));
    let counts = features.entry(feature::CPU_COUNTS).or_default();
    counts.put::<u32>(CpuSet::present()?.id_limit());
    counts.count32(online.count().get());
    Ok(features)
}
