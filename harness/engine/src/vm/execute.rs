//! Runs one command in a guest, to its end or the guest's.

use std::fs::File;
use std::io::{PipeReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::Input;
use kmatrix_model::protocol::{self, Command, FilePart, Reply, Request};
use kmatrix_model::verdict::{End, Stream};

use super::guest::Output;
use super::live::{HANG_AFTER, Message, Vm};
use super::{Crash, Options};
use crate::image::payload::bytes_of;
use crate::source::modules;

const PING_AFTER: Duration = Duration::from_secs(5);
/// For a killed command to end, before the guest is given up.
const KILL_GRACE: Duration = Duration::from_secs(12);
const MODULES_FOLDER: &str = "/run/kmatrix/modules";

/// Deadlines are kept on the host, since a guest's clock may race or stand still.
struct Watch {
    started: Instant,
    last_heard: Instant,
    last_pinged: Instant,
    killed: Option<Instant>,
    /// Tells the thread that reads the input how much the command has read.
    input_taken: Option<Sender<usize>>,
}

impl Vm<'_> {
    /// One chunk is under way at a time, so a command that reads slowly holds the input back.
    fn feed(&self, input: Arc<Input>, started: Instant, stop: PipeReader) -> Sender<usize> {
        let (events, (acknowledge, taken)) = (self.event_sender.clone(), mpsc::channel());
        std::thread::spawn(move || {
            while let Some(chunk) = input.peek(&stop).ok().filter(|chunk| !chunk.is_empty()) {
                let length = chunk.len();
                if events
                    .send(Message::Input(started, Request::Stdin(chunk.into())))
                    .is_err()
                    || taken.recv() != Ok(length)
                {
                    return;
                }
            }
            let _ = events.send(Message::Input(started, Request::StdinEnd));
        });
        acknowledge
    }

    /// Returns its end and its metrics.
    pub fn run(
        &mut self,
        command: &Command,
        options: &Options,
        output: Output,
    ) -> Result<(End, Vec<u8>)> {
        let (started, (stop, _running)) = (Instant::now(), std::io::pipe()?);
        let mut watch = Watch {
            started,
            last_heard: started,
            last_pinged: started,
            killed: None,
            input_taken: options
                .input
                .clone()
                .map(|input| self.feed(input, started, stop)),
        };
        let ended = self
            .send(&Request::Run(command.clone()))
            .and_then(|()| self.follow(options, &mut watch, output));
        ended.or_else(|error| Ok((End::Crashed(error.downcast::<Crash>()?.0), Vec::new())))
    }

    fn follow(
        &mut self,
        options: &Options,
        watch: &mut Watch,
        output: Output,
    ) -> Result<(End, Vec<u8>)> {
        let (mut artifact, mut size) = (None, None);
        loop {
            if let Some(now) = options.window.map(|window| window())
                && size.replace(now) != Some(now)
            {
                self.send(&Request::Resize(now))?;
            }
            let is_late =
                (options.timeout).is_some_and(|timeout| watch.started.elapsed() >= timeout);
            let timed_out = End::TimedOut(options.timeout.unwrap_or_default());
            if is_late && watch.killed.is_none() {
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
            let reply = match self.next_event(PING_AFTER)? {
                Some(Message::Reply(reply)) => reply,
                Some(Message::Input(started, request)) if started == watch.started => {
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
                Reply::StdinTaken(length) => {
                    if let Some((input, taken)) =
                        options.input.as_ref().zip(watch.input_taken.as_ref())
                    {
                        input.take(length).context("reading the input")?;
                        let _ = taken.send(length);
                    }
                }
                Reply::NeedModule(name) => self.send_module(&name)?,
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
        if watch.last_heard.elapsed() < PING_AFTER {
            Ok(())
        } else if watch.last_pinged <= watch.last_heard {
            watch.last_pinged = Instant::now();
            self.send(&Request::Ping)
        } else if watch.last_pinged.elapsed() > HANG_AFTER && !options.may_be_silent {
            Err(self.hung(watch.last_heard.elapsed()))
        } else {
            Ok(())
        }
    }

    fn send_module(&mut self, name: &str) -> Result<()> {
        let files = match self
            .machine
            .image
            .module_files(self.machine.host.cache, name)
        {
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

fn store_artifact(
    (folder, place): (&Path, &Path),
    open: &mut Option<File>,
    part: &FilePart,
) -> Result<()> {
    match (part, &mut *open) {
        (FilePart::Start { path, mode }, _) => {
            let relative = place.join(std::ffi::OsStr::from_bytes(path));
            *open = Some(crate::store::output::create_artifact(
                folder,
                &relative,
                mode & 0o111 != 0,
            )?);
        }
        (FilePart::Data(data), Some(file)) => file.write_all(data)?,
        _ => bail!("only plain files can be artifacts"),
    }
    Ok(())
}
