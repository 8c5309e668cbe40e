//! A guest in QEMU, and the requests that its agent answers at once.

use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow, bail};

use kmatrix_model::protocol::{self, Command, Cpus, Reply, Request, Settings, State};
use kmatrix_model::results::Provenance;
use kmatrix_model::text::last_lines;
use kmatrix_model::verdict::{self, Execution, KernelLog};

use super::guest::Output;
use super::launcher::snapshot::History;
use super::memory::Memory;
use super::monitor::Monitor;
use super::process::Process;
use super::{Crash, Guest, Machine, Options};
use crate::host::TICK;
use crate::image::Payload;
use crate::image::payload::bytes_of;
use crate::store::cache::Entry;
use crate::store::files::sha256_of;

/// An agent that says nothing for this long, when asked, has a hung kernel under it.
pub const HANG_AFTER: Duration = Duration::from_mins(1);

/// The agent's last words, when it cannot use its port to say them.
pub fn agent_complaint(console: &str) -> Option<&str> {
    (console.lines()).find_map(|line| Some(line.split_once("kmatrix-agent: ")?.1))
}

pub enum Message {
    Reply(Reply),
    Closed(io::Error),
    /// The user's input for the command that started at this time.
    Input(Instant, Request),
}

pub struct Vm<'a> {
    pub machine: Machine<'a>,
    process: Process,
    port: BufWriter<UnixStream>,
    events: Receiver<Message>,
    pub event_sender: SyncSender<Message>,
    pub monitor: Option<Monitor>,
    /// Where it is not anonymous.
    pub memory: Option<Memory>,
    /// Whether its launcher's exit status says nothing about QEMU's.
    pub hides_status: bool,
    /// Cache entries that QEMU reads.
    pub holds: Vec<Entry>,
    /// Those of its shared folders.
    pub servers: Vec<Process>,
    inherited: Option<(Vec<String>, String)>,
    pub log: KernelLog,
    /// As last reported.
    pub state: State,
}

impl<'a> Vm<'a> {
    pub fn new(machine: &Machine<'a>, process: Process, port: UnixStream) -> Result<Self> {
        port.set_write_timeout(Some(HANG_AFTER))?;
        // Bounded, so that a slow reader of the output slows the command and memory stays flat.
        let (event_sender, events) = mpsc::sync_channel(16);
        let (sender, mut replies) = (event_sender.clone(), BufReader::new(port.try_clone()?));
        std::thread::spawn(move || {
            loop {
                let event =
                    protocol::receive(&mut replies).map_or_else(Message::Closed, Message::Reply);
                let is_last = matches!(event, Message::Closed(_));
                if sender.send(event).is_err() || is_last {
                    return;
                }
            }
        });
        Ok(Self {
            process,
            port: BufWriter::with_capacity(1 << 16, port),
            events,
            event_sender,
            monitor: None,
            memory: None,
            machine: machine.clone(),
            hides_status: false,
            holds: Vec::new(),
            servers: Vec::new(),
            inherited: None,
            log: KernelLog::default(),
            state: State::default(),
        })
    }

    /// The command that booted this guest, or the one that it was restored from.
    pub fn command_line(&self) -> &[String] {
        self.inherited
            .as_ref()
            .map_or(&self.process.command_line, |(line, _)| line)
    }

    pub fn console(&self) -> String {
        self.inherited
            .as_ref()
            .map(|(_, console)| console.clone())
            .unwrap_or_default()
            + &self.process.console()
    }

    pub fn history(&self) -> History {
        History {
            command_line: self.command_line().into(),
            console: self.console(),
            log: self.log.clone(),
        }
    }

    pub fn inherit(&mut self, history: History) {
        self.inherited = Some((history.command_line, history.console));
        self.log = history.log;
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        protocol::send(&mut self.port, request)
            .and_then(|()| self.port.flush())
            .map_err(|error| self.lost(&error))
    }

    /// Nothing if no message comes soon. The kernel log is recorded on the way.
    pub fn next_event(&mut self, patience: Duration) -> Result<Option<Message>> {
        self.machine.host.cancel.check()?;
        match self.events.recv_timeout(patience.min(TICK)).ok() {
            Some(Message::Closed(error)) => Err(self.lost(&error)),
            Some(Message::Reply(Reply::KernelLog(messages))) => {
                for message in &messages {
                    self.log.record(message);
                }
                Ok(Some(Message::Reply(Reply::Pong)))
            }
            event => Ok(event),
        }
    }

    pub fn hung(&mut self, silence: Duration) -> anyhow::Error {
        self.process.stop();
        let what = format!("the guest hung: no answer for {}s", silence.as_secs());
        Crash(verdict::describe_crash(&what, &self.process.console())).into()
    }

    /// Tells a guest's crash from the death of QEMU itself.
    fn lost(&mut self, error: &io::Error) -> anyhow::Error {
        if error.kind() == io::ErrorKind::WouldBlock {
            return self.hung(HANG_AFTER);
        }
        let status = self.process.exit_within(Duration::from_secs(10));
        self.process.stop();
        let console = self.process.console();
        // A signal that QEMU catches ends it with status 0.
        let was_signalled = status.is_some_and(|status| status.signal().is_some())
            || console.contains("terminating on signal");
        if let Some(complaint) = agent_complaint(&console) {
            return anyhow!("the guest's agent gave up: {complaint}");
        }
        match status {
            Some(status) if !was_signalled && (status.success() || self.hides_status) => Crash(
                verdict::describe_crash("the guest reset or powered off", &console),
            )
            .into(),
            Some(status) => anyhow!(
                "QEMU ended unexpectedly ({status})\n{}",
                last_lines(&console, 10)
            ),
            None => anyhow!("the connection to the guest broke: {error}"),
        }
    }

    pub(super) fn ask(&mut self, request: &Request, patience: Duration) -> Result<Reply> {
        self.send(request)?;
        let started = Instant::now();
        loop {
            match self.next_event(patience.saturating_sub(started.elapsed()))? {
                Some(Message::Reply(Reply::Done(Err(message)))) => bail!("in the guest: {message}"),
                Some(Message::Reply(Reply::Pong)) if matches!(request, Request::Ping) => {
                    return Ok(Reply::Pong);
                }
                None | Some(Message::Reply(Reply::Pong) | Message::Input(..))
                    if started.elapsed() < patience => {}
                Some(Message::Reply(Reply::State(state))) => {
                    self.take_state(state);
                    return Ok(Reply::Done(Ok(())));
                }
                Some(Message::Reply(
                    reply @ (Reply::Done(_) | Reply::Found(_) | Reply::Missing(..)),
                )) => {
                    return Ok(reply);
                }
                Some(Message::Reply(reply)) if !matches!(reply, Reply::Pong) => {
                    bail!("the agent answered out of turn")
                }
                _ => return Err(self.hung(patience)),
            }
        }
    }

    pub fn take_state(&mut self, state: State) {
        self.log.observe(&state);
        self.state = state;
    }

    pub fn ping(&mut self, patience: Duration) -> Result<()> {
        self.ask(&Request::Ping, patience).map(drop)
    }

    /// Also reads the kernel log, so that a guest restored from here on need not.
    pub fn set_online(&mut self) -> Result<()> {
        let (cpus, patience) = (&self.machine.cpus, self.machine.boot_deadline);
        let wanted = Cpus {
            online: cpus.online.iter().collect(),
            cpuset: cpus.cpuset.as_ref().map(ToString::to_string),
            watched: cpus
                .observations()
                .into_iter()
                .map(|(path, _)| path)
                .collect(),
        };
        self.ask(&Request::SetCpus(wanted), patience)?;
        self.load_drivers()?;
        self.ask(&Request::Inspect, patience).map(drop)
    }

    /// Sets the clock, and seeds the random generator.
    pub fn configure(&mut self) -> Result<()> {
        let mut entropy = [0; 32];
        if !self.machine.icount {
            rustix::rand::getrandom(&mut entropy, rustix::rand::GetRandomFlags::empty())?;
        }
        let now = SystemTime::UNIX_EPOCH.elapsed()?;
        self.ask(&Request::Configure(Settings { now, entropy }), HANG_AFTER)
            .map(drop)
    }
}

impl Guest for Vm<'_> {
    fn state(&self) -> &State {
        &self.state
    }

    fn log(&mut self) -> &mut KernelLog {
        &mut self.log
    }

    fn provenance(&self) -> Result<Provenance> {
        let Machine {
            image,
            qemu,
            accelerator,
            ..
        } = &self.machine;
        Ok(Provenance {
            kernel_sha256: image.kernel.facts.sha256.clone(),
            initramfs_sha256: sha256_of(&image.initramfs())?,
            pins: Vec::new(),
            qemu_version: qemu.facts.version.clone(),
            qemu_sha256: qemu.facts.sha256.clone(),
            command_line: self.command_line().into(),
            accelerator: *accelerator,
            restored: self.inherited.is_some(),
            git_commit: None,
        })
    }

    fn put(&mut self, payload: &Payload) -> Result<()> {
        if payload.is_empty() {
            return Ok(());
        }
        let sent = payload.send(|part| protocol::send(&mut self.port, &Request::File(part)))?;
        sent.map_err(|error| self.lost(&error))?;
        self.ask(&Request::Sync, HANG_AFTER).map(drop)
    }

    fn has_program(&mut self, name: &Path) -> Result<bool> {
        let reply = self.ask(&Request::Which(bytes_of(name)), HANG_AFTER)?;
        Ok(matches!(reply, Reply::Found(true)))
    }

    fn execute(
        &mut self,
        command: &Command,
        options: &Options,
        output: Output,
    ) -> Result<Execution> {
        let started = Instant::now();
        let command = Command {
            hotplug: self.machine.cpus.hotplug_schedule(),
            ..command.clone()
        };
        let (end, metrics) = self.run(&command, options, output)?;
        Ok(Execution {
            end,
            metrics,
            duration: started.elapsed(),
            splats: self.log.take_splats(),
        })
    }

    fn settle(&mut self) -> Result<()> {
        let least = self.machine.settle;
        self.ask(&Request::Settle(least), HANG_AFTER + least * 5)
            .map(drop)
    }

    fn stop(&mut self) -> String {
        self.process.stop();
        self.console()
    }
}
