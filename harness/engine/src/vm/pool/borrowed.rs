//! A command's side of a pool: a guest that a keeper drives for it.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use kmatrix_model::config::GuestSettings;
use kmatrix_model::plan::Cell;
use kmatrix_model::protocol::{self, Command, State};
use kmatrix_model::results::Provenance;
use kmatrix_model::verdict::{Execution, KernelLog};

use super::wire::{self, Answer, Ask, Hello};
use super::{check_peer, socket_in};
use crate::image::{Files, Payload};
use crate::vm::guest::Output;
use crate::vm::{Crash, Guest, Hypervisor, Options, Qemu};

/// The way into a pool.
#[derive(Clone)]
pub struct Ticket {
    /// The value of [`POOL_VARIABLE`](super::POOL_VARIABLE).
    pub folder: PathBuf,
    /// A program and its arguments, which under [`KEEPER_VARIABLE`](super::KEEPER_VARIABLE) call
    /// [`Engine::keep`](crate::Engine::keep) with the same spec and command.
    pub keeper: Vec<OsString>,
}

pub struct Pooled<'a>(pub &'a Qemu<'a>, pub &'a Ticket);

impl Hypervisor for Pooled<'_> {
    fn start(
        &self,
        cell: &Cell,
        settings: &GuestSettings,
        files: &Files,
    ) -> Result<Box<dyn Guest + '_>> {
        let Self(qemu, ticket) = self;
        let machine = qemu.accelerated(cell, settings, files)?;
        // These are promised a new machine, or blank disks.
        let may_share = !machine.is_cold && !machine.icount && settings.disks.is_empty();
        let Some(identity) = machine.identity().filter(|_| may_share) else {
            return qemu.start(cell, settings, files);
        };
        let environment = machine.host.environment;
        let hello = Hello {
            identity,
            cell: cell.id.to_string(),
            argv: ticket.keeper.clone(),
            variables: environment.variables.clone().into_iter().collect(),
            folder: environment.folder.clone().into(),
        };
        let own = &machine.devices.layout.own;
        loop {
            let connect = || {
                let mut socket = UnixStream::connect(socket_in(&File::open(&ticket.folder)?))?;
                check_peer(&socket)?;
                anyhow::Ok(protocol::send(&mut socket, &hello).map(|()| socket)?)
            };
            let socket = connect()
                .with_context(|| format!("cannot reach the pool in {}", ticket.folder.display()))?;
            let mut guest = Borrowed {
                socket,
                state: State::default(),
                log: KernelLog::default(),
            };
            if let Answer::Ready(state, missing) = guest.ask(&Ask::Begin(own.versions()))? {
                guest.state = state;
                guest.put(&own.only(&missing))?;
                return Ok(Box::new(guest));
            }
        }
    }
}

struct Borrowed {
    socket: UnixStream,
    state: State,
    log: KernelLog,
}

impl Borrowed {
    fn ask(&mut self, ask: &Ask) -> Result<Answer> {
        // If the keeper has gone, its last answer says why.
        let _ = protocol::send(&mut self.socket, ask);
        self.answer()
    }

    fn answer(&mut self) -> Result<Answer> {
        match protocol::receive(&mut self.socket) {
            Ok(Answer::Crashed(report)) => Err(Crash(report).into()),
            Ok(Answer::Failed(message)) => Err(anyhow!(message)),
            answer => answer.map_err(|_| anyhow!("the pool's guest has gone")),
        }
    }
}

impl Guest for Borrowed {
    fn state(&self) -> &State {
        &self.state
    }

    fn log(&mut self) -> &mut KernelLog {
        &mut self.log
    }

    fn provenance(&self) -> Result<Provenance> {
        bail!("a pool's guests run no suites")
    }

    fn put(&mut self, payload: &Payload) -> Result<()> {
        if payload.is_empty() {
            return Ok(());
        }
        let _ = payload.send(|part| protocol::send(&mut self.socket, &Ask::File(part)))?;
        self.ask(&Ask::Sync).map(drop)
    }

    fn has_program(&mut self, name: &Path) -> Result<bool> {
        Ok(matches!(
            self.ask(&Ask::Which(name.into()))?,
            Answer::Found(true)
        ))
    }

    fn execute(
        &mut self,
        command: &Command,
        options: &Options,
        output: Output,
    ) -> Result<Execution> {
        let artifacts = |(folder, place): (&Path, &Path)| {
            anyhow::Ok((std::path::absolute(folder)?.into(), place.into()))
        };
        let run = Ask::Run {
            command: command.clone(),
            timeout: options.timeout,
            artifacts: options.artifacts.map(artifacts).transpose()?,
            has_input: options.input.is_some(),
        };
        protocol::send(&mut self.socket, &run)
            .map_err(|error| anyhow!("the pool's guest has gone: {error}"))?;
        if let Some(input) = &options.input {
            wire::send_descriptor(&self.socket, input.as_fd())?;
        }
        loop {
            match self.answer()? {
                Answer::Output(stream, data) => output(stream, &data)?,
                Answer::Ended(execution) => return Ok(execution),
                _ => bail!("the pool answered out of turn"),
            }
        }
    }

    fn settle(&mut self) -> Result<()> {
        if let Answer::Log(log) = self.ask(&Ask::Settle)? {
            self.log = *log;
        }
        Ok(())
    }

    fn stop(&mut self) -> String {
        String::new()
    }
}
