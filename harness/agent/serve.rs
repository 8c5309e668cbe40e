//! Answers the host's requests, and relays a running command's streams.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::input::Feed;
use crate::kernel::Kernel;
use crate::port::Port;
use crate::process::{self, PATH, Process};
use crate::protocol::{
    self, ARTIFACTS_FOLDER, Bytes, Command, Exit, METRICS_FILE, Reply, Request, Status,
};
use crate::{Context, boot, cpus, files, modprobe};

/// One byte more than the host accepts, so that it can tell a full file from a cut one.
const MAX_METRICS: u64 = 1024 * 1024 + 1;

struct Agent {
    port: Port,
    kernel: Kernel,
    files: files::Receiver,
    child_signals: UnixStream,
    modprobe: Option<UnixListener>,
    buffer: Vec<u8>,
}

/// A command in progress.
struct Running {
    process: Process,
    awaiting_modules: Option<UnixStream>,
}

#[derive(Clone, Copy)]
enum Source {
    Host,
    Children,
    KernelLog,
    Modprobe,
    Stdin,
    Stdout,
    Stderr,
}

pub fn serve(port: Port) -> io::Result<()> {
    let (child_signals, notifier) = UnixStream::pair().context("the kernel needs CONFIG_UNIX")?;
    signal_hook::low_level::pipe::register(signal_hook::consts::SIGCHLD, notifier)?;
    let mut agent = Agent {
        port,
        kernel: Kernel::open()?,
        files: files::Receiver::default(),
        child_signals,
        modprobe: None,
        buffer: vec![0; 64 * 1024],
    };
    loop {
        let request = agent.port.receive()?;
        if let Some(reply) = agent.answer(request)? {
            agent.port.send(&reply)?;
        }
    }
}

fn done(result: io::Result<()>) -> Reply {
    Reply::Done(result.map_err(|error| error.to_string()))
}

impl Agent {
    fn answer(&mut self, request: Request) -> io::Result<Option<Reply>> {
        Ok(Some(match request {
            Request::Inspect => Reply::State(self.kernel.state(&mut self.port)?),
            Request::Settle(least) => {
                self.kernel.settle(&mut self.port, least)?;
                Reply::State(self.kernel.state(&mut self.port)?)
            }
            Request::SetCpus(wanted) => {
                let result = cpus::arrange(&wanted);
                self.kernel.watched = wanted.watched;
                // Not sooner: the kernel could wait for a module while the agent waits for a CPU.
                self.modprobe = modprobe::listen();
                done(result)
            }
            Request::Configure(settings) => match self.kernel.configure(&settings) {
                Ok(()) => Reply::State(self.kernel.state(&mut self.port)?),
                failure => done(failure),
            },
            Request::SwitchRoot => done(boot::switch_root()),
            Request::SetOwner(owner) => {
                self.files.owner = owner;
                done(Ok(()))
            }
            Request::File(part) => {
                self.files.take(&part);
                return Ok(None);
            }
            Request::Sync => done(self.files.finish()),
            Request::Retain(wanted) => {
                let wanted = wanted
                    .iter()
                    .map(|(path, version)| (files::as_path(path).into(), *version));
                let missing = self
                    .files
                    .ledger
                    .get_or_insert_default()
                    .retain(wanted.collect());
                Reply::Missing(missing, self.kernel.state(&mut self.port)?)
            }
            Request::Which(name) => {
                Reply::Found(process::which(files::as_path(&name), PATH.as_bytes()).is_some())
            }
            Request::Run(command) => Reply::Exited(self.run(&command)?),
            Request::Ping => Reply::Pong,
            // Meant for a command that has just ended.
            Request::Stdin(_)
            | Request::StdinEnd
            | Request::Resize(_)
            | Request::Kill
            | Request::ModulesSent(_) => return Ok(None),
        }))
    }

    fn run(&mut self, command: &Command) -> io::Result<Exit> {
        files::make_folder(ARTIFACTS_FOLDER.as_ref(), command.user)?;
        self.kernel.rearm_warnings()?;
        let hotplug = cpus::Hotplug::start(&command.hotplug)?;
        let status = match Process::start(command) {
            Ok(process) => self.supervise(process, hotplug.as_ref())?,
            Err(status) => process::kill_leftovers().map(|()| status)?,
        };
        cpus::undo(&command.hotplug)?;
        files::send_artifacts(&mut self.port)?;
        let mut metrics = Vec::new();
        if let Ok(file) = File::open(METRICS_FILE) {
            let _ = file.take(MAX_METRICS).read_to_end(&mut metrics);
            let _ = fs::remove_file(METRICS_FILE);
        }
        Ok(Exit {
            status,
            metrics: metrics.into(),
            state: self.kernel.state(&mut self.port)?,
        })
    }

    fn supervise(
        &mut self,
        process: Process,
        hotplug: Option<&cpus::Hotplug>,
    ) -> io::Result<Status> {
        let mut running = Running {
            process,
            awaiting_modules: None,
        };
        let mut status = None;
        let status = loop {
            if let Some(status) = status {
                break status;
            }
            for source in self.wait(&running)? {
                match source {
                    Source::Host => self.obey(&mut running)?,
                    Source::Children => {
                        let _ = self.child_signals.read(&mut self.buffer)?;
                        status = running.process.reap();
                    }
                    Source::KernelLog => drop(self.kernel.forward_log(&mut self.port)?),
                    Source::Modprobe => running.awaiting_modules = self.ask_for_module()?,
                    Source::Stdin => self.feed(&mut running)?,
                    Source::Stdout => drop(self.relay(&mut running.process.stdout, Reply::Stdout)?),
                    Source::Stderr => drop(self.relay(&mut running.process.stderr, Reply::Stderr)?),
                }
            }
        };
        hotplug.map(cpus::Hotplug::check).transpose()?;
        process::kill_leftovers()?;
        if let Some(taken @ 1..) = running
            .process
            .stdin
            .as_ref()
            .map(Feed::taken)
            .transpose()?
        {
            self.port.send(&Reply::StdinTaken(taken))?;
        }
        while self.relay(&mut running.process.stdout, Reply::Stdout)? {}
        while self.relay(&mut running.process.stderr, Reply::Stderr)? {}
        Ok(status)
    }

    fn wait(&self, running: &Running) -> io::Result<Vec<Source>> {
        let process = &running.process;
        let mut watched: Vec<(Source, Option<BorrowedFd>)> =
            vec![(Source::Host, Some(self.port.as_fd()))];
        // While the host writes modules it reads nothing, so writing to it could block both ends.
        let mut tick = None;
        if running.awaiting_modules.is_none() {
            let room;
            (room, tick) = process
                .stdin
                .as_ref()
                .map(Feed::awaited)
                .unwrap_or_default();
            watched.extend([
                (Source::Stdin, room),
                (Source::Stdout, process.stdout.as_ref().map(AsFd::as_fd)),
                (Source::Stderr, process.stderr.as_ref().map(AsFd::as_fd)),
                (Source::KernelLog, Some(self.kernel.as_fd())),
                (Source::Modprobe, self.modprobe.as_ref().map(AsFd::as_fd)),
                (Source::Children, Some(self.child_signals.as_fd())),
            ]);
        }
        let (sources, mut fds): (Vec<_>, Vec<_>) = watched
            .into_iter()
            .filter_map(|(source, fd)| {
                let flags = if matches!(source, Source::Stdin) {
                    PollFlags::OUT
                } else {
                    PollFlags::IN
                };
                Some((source, PollFd::from_borrowed_fd(fd?, flags)))
            })
            .unzip();
        let buffered = self.port.has_buffered();
        match poll(&mut fds, buffered.then(Timespec::default).or(tick).as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(std::iter::zip(sources, fds)
            .filter(|(source, fd)| match source {
                Source::Host => buffered || fd.revents().contains(PollFlags::IN),
                _ => !fd.revents().is_empty(),
            })
            .map(|(source, _)| source)
            .chain(tick.map(|_| Source::Stdin))
            .collect())
    }

    fn obey(&mut self, running: &mut Running) -> io::Result<()> {
        match self.port.receive()? {
            Request::Stdin(data) => {
                if let Some(feed) = &mut running.process.stdin {
                    feed.offer(data.into_vec());
                }
            }
            Request::StdinEnd => running.process.stdin = None,
            Request::Resize(size) => running.process.resize(size),
            Request::Kill => running.process.kill(),
            Request::Ping => self.port.send(&Reply::Pong)?,
            Request::File(part) => self.files.take(&part),
            Request::ModulesSent(paths) => {
                let paths = self
                    .files
                    .finish()
                    .map_err(|error| error.to_string())
                    .and(paths);
                if let Some(mut helper) = running.awaiting_modules.take() {
                    let _ = protocol::send(&mut helper, &paths);
                }
            }
            other => return Err(io::Error::other(format!("{other:?} while a command runs"))),
        }
        Ok(())
    }

    fn ask_for_module(&mut self) -> io::Result<Option<UnixStream>> {
        let Some(Ok((mut helper, _))) = self.modprobe.as_ref().map(UnixListener::accept) else {
            return Ok(None);
        };
        let Ok(name) = protocol::receive(&mut helper) else {
            return Ok(None);
        };
        self.port.send(&Reply::NeedModule(name))?;
        Ok(Some(helper))
    }

    fn feed(&mut self, running: &mut Running) -> io::Result<()> {
        if let Some(feed) = &mut running.process.stdin
            && let Some(taken) = feed.advance()?
        {
            self.port.send(&Reply::StdinTaken(taken))?;
        }
        Ok(())
    }

    /// Says whether there was anything to pass on.
    fn relay(&mut self, stream: &mut Option<File>, wrap: fn(Bytes) -> Reply) -> io::Result<bool> {
        match stream.as_mut().map(|file| file.read(&mut self.buffer)) {
            Some(Ok(length @ 1..)) => {
                self.port
                    .send(&wrap(self.buffer[..length].to_vec().into()))?;
                return Ok(true);
            }
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            // A terminal ends with an error, a pipe with nothing.
            _ => *stream = None,
        }
        Ok(false)
    }
}
