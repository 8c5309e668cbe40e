//! Runs one command in a guest, to its end or the guest's.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::guest::{Crash, Event, Guest, HANG_AFTER};
use crate::cache::Cache;
use crate::image::modules;
use crate::image::payload::bytes_of;
use crate::protocol::{self, Command, FilePart, Reply, Request, WindowSize};
use crate::verdict::{End, Execution, Stream};

const PING_AFTER: Duration = Duration::from_secs(5);
/// For a killed command to end, before the guest is given up.
const KILL_GRACE: Duration = Duration::from_secs(12);
const MODULES_FOLDER: &str = "/run/kmatrix/modules";

#[derive(Default)]
pub struct Options<'a> {
    pub timeout: Option<Duration>,
    /// Made when the first artifact arrives. With none, artifacts are dropped.
    pub artifacts: Option<&'a Path>,
    /// From [`Guest::input`].
    pub input_taken: Option<SyncSender<()>>,
    /// A debugger may stop the guest for any time.
    pub may_be_silent: bool,
}

/// Passes the user's input to a running command, from other threads.
pub struct Feeder {
    events: SyncSender<Event>,
    taken: Receiver<()>,
}

impl Feeder {
    /// One chunk is under way at a time, so a command that reads slowly holds the input back.
    pub fn pump(self, mut input: impl Read) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = input.read(&mut buffer) {
            let chunk = Request::Stdin(buffer[..length].to_vec().into());
            if self.events.send(Event::Input(chunk)).is_err() || self.taken.recv().is_err() {
                return;
            }
        }
        let _ = self.events.send(Event::Input(Request::StdinEnd));
    }

    pub fn resizer(&self) -> impl Fn(WindowSize) + use<> {
        let events = self.events.clone();
        move |size| drop(events.send(Event::Input(Request::Resize(size))))
    }
}

/// Deadlines are kept on the host, since a guest's clock may race or stand still.
struct Watch {
    started: Instant,
    last_heard: Instant,
    last_pinged: Instant,
    killed: Option<Instant>,
}

impl Guest {
    pub fn input(&self, options: &mut Options) -> Feeder {
        let (acknowledge, taken) = mpsc::sync_channel(1);
        options.input_taken = Some(acknowledge);
        Feeder {
            events: self.event_sender.clone(),
            taken,
        }
    }

    /// An error is the harness's or `output`'s. A crash is an [`End`].
    pub fn execute(
        &mut self,
        cache: &Cache,
        command: &Command,
        options: &Options,
        mut output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<Execution> {
        let started = Instant::now();
        let mut watch = Watch {
            started,
            last_heard: started,
            last_pinged: started,
            killed: None,
        };
        let ended = self
            .send(&Request::Run(command.clone()))
            .and_then(|()| self.follow(cache, options, &mut watch, &mut output));
        let (end, metrics) = match ended {
            Ok(ended) => ended,
            Err(error) => (End::Crashed(error.downcast::<Crash>()?.0), Vec::new()),
        };
        Ok(Execution {
            end,
            metrics,
            duration: started.elapsed(),
            splats: self.log.take_splats(),
            out_of_memory: self.log.take_out_of_memory(),
        })
    }

    /// For a guest's only command: what its deferred kernel work then logs counts against it too.
    pub fn execute_and_settle(
        &mut self,
        cache: &Cache,
        command: &Command,
        options: &Options,
        output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<Execution> {
        let mut execution = self.execute(cache, command, options, output)?;
        if matches!(execution.end, End::Exited(_)) {
            if let Err(error) = self.settle() {
                execution.end = End::Crashed(error.downcast::<Crash>()?.0);
            }
            execution.splats.extend(self.log.take_splats());
        }
        Ok(execution)
    }

    fn follow(
        &mut self,
        cache: &Cache,
        options: &Options,
        watch: &mut Watch,
        output: &mut dyn FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<(End, Vec<u8>)> {
        let mut artifact = None;
        loop {
            let left = options
                .timeout
                .map(|timeout| timeout.saturating_sub(watch.started.elapsed()));
            let timed_out = End::TimedOut(options.timeout.unwrap_or_default());
            if left == Some(Duration::ZERO) && watch.killed.is_none() {
                self.send(&Request::Kill)?;
                self.send(&Request::Ping)?;
                watch.killed = Some(Instant::now());
            }
            if let Some(killed) = watch.killed.filter(|killed| killed.elapsed() > KILL_GRACE) {
                // The kernel lives if it has answered since, though the command cannot be killed.
                return if watch.last_heard > killed {
                    Ok((timed_out, Vec::new()))
                } else {
                    Err(self.hung(watch.last_heard.elapsed()))
                };
            }
            let patience = left
                .filter(|left| !left.is_zero())
                .unwrap_or(PING_AFTER)
                .min(PING_AFTER);
            let reply = match self.next_event(patience)? {
                Some(Event::Reply(reply)) => reply,
                Some(Event::Input(request)) => {
                    self.send(&request)?;
                    continue;
                }
                _ => {
                    self.check_alive(watch, options)?;
                    continue;
                }
            };
            match reply {
                Reply::Stdout(data) => output(Stream::Out, &data)?,
                Reply::Stderr(data) => output(Stream::Err, &data)?,
                Reply::StdinTaken => {
                    let _ = options.input_taken.as_ref().map(|taken| taken.try_send(()));
                }
                Reply::NeedModule(name) => self.send_module(cache, &name)?,
                Reply::Artifact(part) => {
                    if let Some(folder) = options.artifacts {
                        store_artifact(folder, &mut artifact, &part)
                            .context("storing an artifact")?;
                    }
                }
                Reply::Exited(exit) => {
                    self.take_state(exit.state);
                    let end = if watch.killed.is_some() {
                        timed_out
                    } else {
                        End::Exited(exit.status)
                    };
                    return Ok((end, exit.metrics.into_vec()));
                }
                Reply::Pong => {}
                _ => bail!("the agent answered out of turn"),
            }
            watch.last_heard = Instant::now();
        }
    }

    /// Counts from the question, so that time spent stopped or blocked on output is no hang.
    fn check_alive(&mut self, watch: &mut Watch, options: &Options) -> Result<()> {
        if watch.last_pinged <= watch.last_heard {
            watch.last_pinged = Instant::now();
            self.send(&Request::Ping)
        } else if watch.last_pinged.elapsed() > HANG_AFTER && !options.may_be_silent {
            Err(self.hung(watch.last_heard.elapsed()))
        } else {
            Ok(())
        }
    }

    fn send_module(&mut self, cache: &Cache, name: &str) -> Result<()> {
        let files = match self.image.module_files(cache, name) {
            Ok(files) => files,
            Err(error) => return self.send(&Request::ModulesSent(Err(format!("{error:#}")))),
        };
        let mut paths = Vec::new();
        for file in files {
            let path = format!(
                "{MODULES_FOLDER}/{}.ko",
                modules::name_of(&file).unwrap_or_default()
            );
            self.send(&Request::File(FilePart::Start {
                path: bytes_of(&path),
                mode: 0o644,
            }))?;
            for chunk in modules::read(&file)?.chunks(protocol::CHUNK) {
                self.send(&Request::File(FilePart::Data(chunk.to_vec().into())))?;
            }
            paths.push(path);
        }
        self.send(&Request::ModulesSent(Ok(paths)))
    }
}

/// The guest is not trusted with paths: it gets plain files under `folder` and nothing else.
fn store_artifact(folder: &Path, open: &mut Option<File>, part: &FilePart) -> Result<()> {
    match (part, &mut *open) {
        (FilePart::Start { path, mode }, _) => {
            let relative = Path::new(std::ffi::OsStr::from_bytes(path));
            let is_plain = relative
                .components()
                .all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                is_plain && !path.is_empty(),
                "{} leads out of the artifacts folder",
                relative.display()
            );
            let path = folder.join(relative);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            *open = Some(
                File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o666 | (mode & 0o111))
                    .open(path)?,
            );
        }
        (FilePart::Data(data), Some(file)) => file.write_all(data)?,
        _ => bail!("only plain files can be artifacts"),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_cannot_write_outside_the_artifacts_folder() {
        let outside = tempfile::tempdir().unwrap();
        let (folder, escaped) = (
            outside.path().join("artifacts"),
            outside.path().join("escaped"),
        );
        let start = |path: &Path| FilePart::Start {
            path: bytes_of(path),
            mode: 0o4777,
        };
        let link = FilePart::Symlink {
            path: bytes_of("link"),
            target: bytes_of(&escaped),
        };
        for part in [
            start(&escaped),
            start("../escaped".as_ref()),
            start("a/../../escaped".as_ref()),
            link,
        ] {
            assert!(store_artifact(&folder, &mut None, &part).is_err());
        }
        store_artifact(&folder, &mut None, &start("a/kept".as_ref())).unwrap();
        assert!(folder.join("a/kept").exists() && !escaped.exists());
    }
}
