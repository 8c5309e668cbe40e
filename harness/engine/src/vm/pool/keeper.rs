//! Keeps one guest of a pool, and drives it for one client after the other.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kmatrix_model::config::GuestSettings;
use kmatrix_model::plan::Cell;
use kmatrix_model::protocol::{self, Bytes, Command, Reply, Request, Status};
use kmatrix_model::verdict::{self, End, Execution, Splat};
use rustix::event::{PollFd, PollFlags, poll};

use super::wire::{self, Answer, Ask, Word};
use crate::image::{Files, Payload};
use crate::vm::live::{HANG_AFTER, Vm};
use crate::vm::{Crash, Guest, Input, Options, Qemu};

struct Keeper<'a> {
    vm: Vm<'a>,
    line: &'a UnixStream,
    taint: u64,
    has_run: bool,
    /// Whether a command has made the guest unfit for another.
    is_spent: bool,
    /// Whether commands have passed whose deferred work has not been waited for.
    is_unsettled: bool,
}

/// Returns when the pool closes or the guest is used up. `judge` words what the kernel reported
/// while no command ran, unless that is allowed.
pub fn keep(
    qemu: &Qemu,
    (cell, settings, files): (&Cell, &GuestSettings, &Files),
    mut line: &UnixStream,
    judge: impl FnOnce(Result<Vec<Splat>>) -> Option<String>,
) -> Result<()> {
    let mut client = UnixStream::from(wire::receive_descriptor(line)?);
    let started = qemu
        .accelerated(cell, settings, files)
        .and_then(|mut machine| {
            // Each client sends its own.
            Arc::get_mut(&mut machine.devices.layout)
                .context("the layout is in use")?
                .own = Payload::default();
            qemu.boot(&machine)
        });
    let vm = started.inspect_err(|error| tell(&client, error))?;
    let mut keeper = Keeper {
        taint: vm.state.taint,
        vm,
        line,
        has_run: false,
        is_spent: false,
        is_unsettled: false,
    };
    let end = loop {
        let served = keeper.serve(&client);
        drop(client);
        if served.is_err() || keeper.is_spent {
            break served;
        }
        match protocol::send(&mut line, &Word::Idle).and_then(|()| wire::receive_descriptor(line)) {
            Ok(next) => client = next.into(),
            Err(_) => break Ok(()),
        }
    };
    let late = || {
        end.and_then(|()| keeper.vm.settle())
            .map(|()| keeper.vm.log.take_splats())
    };
    if let Some(report) = keeper.is_unsettled.then(late).and_then(judge) {
        protocol::send(&mut line, &Word::Late(report))?;
    }
    Ok(())
}

fn tell(mut client: &UnixStream, error: &anyhow::Error) {
    let answer = match error.downcast_ref() {
        Some(Crash(report)) => Answer::Crashed(report.clone()),
        None => Answer::Failed(format!("{error:#}")),
    };
    let _ = protocol::send(&mut client, &answer);
}

impl Keeper<'_> {
    fn serve(&mut self, mut client: &UnixStream) -> Result<()> {
        let mut is_sending = false;
        while let Ok(ask) = protocol::receive(&mut client) {
            is_sending = matches!(ask, Ask::File(_));
            let answer = match ask {
                Ask::Begin(files) => match self.begin(files) {
                    // What happened since the last command is not this one's doing.
                    begun @ (Ok(None) | Err(_)) if self.has_run => {
                        self.is_spent = true;
                        let _ = protocol::send(&mut client, &Answer::Retired);
                        return begun.map(drop);
                    }
                    begun => begun.map(|missing| {
                        Answer::Ready(self.vm.state.clone(), missing.unwrap_or_default())
                    }),
                },
                Ask::File(part) => match self.vm.send(&Request::File(part)) {
                    Ok(()) => continue,
                    Err(error) => Err(error),
                },
                Ask::Sync => self
                    .vm
                    .ask(&Request::Sync, HANG_AFTER)
                    .map(|_| Answer::Done),
                Ask::Which(name) => self.vm.has_program(name.as_ref()).map(Answer::Found),
                Ask::Run {
                    command,
                    timeout,
                    artifacts,
                    has_input,
                } => {
                    let input = has_input.then(|| Input::new(wire::receive_descriptor(client)?));
                    let options = Options {
                        timeout,
                        artifacts: (artifacts.as_ref())
                            .map(|(folder, place)| (Path::new(folder), Path::new(place))),
                        input: input.transpose()?.map(Arc::new),
                        ..Options::default()
                    };
                    self.run(client, &command, &options).map(Answer::Ended)
                }
                // After a failure the verdict is that of a guest of its own.
                Ask::Settle if self.is_spent => self
                    .vm
                    .settle()
                    .map(|()| Answer::Log(Box::new(self.vm.log.clone()))),
                Ask::Settle => Ok(Answer::Done),
            };
            let answer = answer.inspect_err(|error| tell(client, error))?;
            let _ = protocol::send(&mut client, &answer);
        }
        // A client that went in the middle has left half a file.
        self.is_spent |= is_sending;
        Ok(())
    }

    fn is_changed(&self) -> bool {
        let Vm {
            state,
            log,
            machine,
            ..
        } = &self.vm;
        log.is_spent()
            || state.taint != self.taint
            || verdict::wrong_machine(&machine.cpus, state).is_some()
    }

    /// `None` if the guest cannot be given these files and no others.
    fn begin(&mut self, files: Vec<(Bytes, u64)>) -> Result<Option<Vec<usize>>> {
        let Reply::Missing(missing, state) = self.vm.ask(&Request::Retain(files), HANG_AFTER)?
        else {
            bail!("the agent answered out of turn");
        };
        self.vm.take_state(state);
        Ok(missing.filter(|_| !self.has_run || !self.is_changed()))
    }

    fn run(
        &mut self,
        client: &UnixStream,
        command: &Command,
        options: &Options,
    ) -> Result<Execution> {
        (self.has_run, self.is_spent, self.is_unsettled) = (true, true, false);
        let (cancel, ends) = (self.vm.machine.host.cancel, [client, self.line]);
        let (ended, running) = io::pipe()?;
        let execution = std::thread::scope(|threads| {
            // A silent command would not notice that nobody waits for it any more.
            threads.spawn(|| {
                let all = [ended.as_fd(), ends[0].as_fd(), ends[1].as_fd()];
                let mut waits = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::RDHUP));
                let _ = rustix::io::retry_on_intr(|| poll(&mut waits, None));
                if waits[0].revents().is_empty() {
                    cancel.cancel();
                }
            });
            let (_running, mut client) = (running, client);
            self.vm.execute(command, options, &mut |stream, data| {
                protocol::send(&mut client, &Answer::Output(stream, data.to_vec().into()))
            })
        })?;
        self.is_spent = execution.end != End::Exited(Status::Code(0)) || self.is_changed();
        self.is_unsettled = !self.is_spent;
        Ok(execution)
    }
}
