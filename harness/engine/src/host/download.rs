//! Downloads into the cache. A file counts as cached only once its hash is right.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kmatrix_model::secret::Secret;
use kmatrix_model::text::is_sha256;
use kmatrix_model::usage;
use ureq::http::header::RANGE;

use super::Host;
use super::http::{Failure, Request};
use crate::event::Event;
use crate::store::cache::{Cache, DOWNLOAD, Entry, Kind};
use crate::store::files::sha256_of;

const ATTEMPTS: u32 = 3;
/// For a file whose size is not in the lock.
pub const MAX_SIZE: u64 = 4 << 30;

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Local(anyhow::Error::new(error).context("writing to the cache"))
    }
}

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub name: &'a str,
    pub sha256: &'a str,
    pub size: Option<u64>,
    /// The limit in bytes, whatever `size` says.
    pub most: u64,
    /// What to do if no place has it.
    pub advice: &'a str,
}

pub fn fetch(
    host: Host,
    wanted: &Wanted,
    places: impl FnOnce() -> Result<Vec<Request>>,
) -> Result<Entry> {
    let Wanted {
        name,
        sha256,
        size,
        most,
        advice,
    } = *wanted;
    if !is_sha256(sha256) {
        return Err(usage!("the hash of {name} is not a SHA-256"));
    }
    let sha256 = &sha256.to_lowercase();
    if let Some(entry) = host.cache.find(Kind::Download, sha256) {
        if sha256_of(&entry.join(DOWNLOAD)).is_ok_and(|found| found == *sha256) {
            return Ok(entry);
        }
        Cache::discard(entry)?;
    }
    let name = name.rsplit('/').next().unwrap_or(name);
    host.cache.entry(Kind::Download, sha256, |folder| {
        ensure!(
            size.is_none_or(|size| size <= most),
            "{name} is larger than the limit of {} MiB",
            most >> 20
        );
        let (places, path) = (places()?, &folder.join(DOWNLOAD));
        let transfer = Transfer {
            path,
            sha256,
            size,
            most,
            host,
            name,
        };
        transfer.tell(0, size, false);
        let mut reasons = Vec::new();
        for place in &places {
            match transfer.retrying(place)? {
                Ok(()) => return Ok(()),
                Err(reason) => reasons.push(format!("  {}: {reason}", place.url)),
            }
        }
        reasons.extend((!advice.is_empty()).then(|| advice.into()));
        bail!("could not download {name}:\n{}", reasons.join("\n"))
    })
}

struct Transfer<'a> {
    path: &'a Path,
    sha256: &'a str,
    size: Option<u64>,
    most: u64,
    host: Host<'a>,
    name: &'a str,
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.tell(
            self.path.metadata().map_or(0, |file| file.len()),
            self.size,
            true,
        );
    }
}

impl Transfer<'_> {
    fn tell(&self, bytes: u64, total: Option<u64>, is_over: bool) {
        self.host.emit(Event::Downloading {
            file: self.name,
            bytes,
            total,
            is_over,
        });
    }

    /// The inner error is this URL's; the outer one ends the download.
    fn retrying(&self, place: &Request) -> Result<Result<(), String>> {
        let mut file = File::create(self.path)?;
        let (mut failures, mut furthest) = (0, 0);
        loop {
            self.host.cancel.check()?;
            match self.attempt(place, &mut file) {
                Ok(()) if sha256_of(self.path)? == self.sha256 => return Ok(Ok(file.sync_all()?)),
                Ok(()) => return Ok(Err("its SHA-256 is not the pinned one".into())),
                Err(Failure::Final(reason)) => return Ok(Err(reason)),
                Err(Failure::Local(error)) => {
                    return Err(error);
                }
                Err(Failure::Passing(reason)) => {
                    let position = file.stream_position()?;
                    failures = if position > furthest { 1 } else { failures + 1 };
                    furthest = furthest.max(position);
                    if failures == ATTEMPTS {
                        return Ok(Err(format!("{reason} ({ATTEMPTS} tries)")));
                    }
                    std::thread::sleep(Duration::from_millis(250) * failures);
                }
            }
        }
    }

    fn attempt(&self, place: &Request, file: &mut File) -> Result<(), Failure> {
        let mut position = file.stream_position()?;
        let rest = (position > 0).then(|| Secret::new(format!("bytes={position}-")));
        let response = place.clone().with(RANGE, rest).send(self.host)?;
        match response.status().as_u16() {
            status @ (400..=407 | 409..=428) => {
                return Err(Failure::Final(format!("http status: {status}")));
            }
            status @ 300.. => return Err(Failure::Passing(format!("http status: {status}"))),
            _ => {}
        }
        if response.status() != 206 {
            position = 0;
            file.set_len(0).and_then(|()| file.rewind())?;
        }
        let announced =
            (response.body().content_length()).map(|length| length.saturating_add(position));

        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 17]);
        loop {
            let length = body.read(&mut buffer).map_err(Failure::passing)?;
            position += length as u64;
            if self.size.is_some_and(|size| position > size) {
                return Err(Failure::Final("it is larger than the pinned file".into()));
            } else if position.max(announced.filter(|_| self.size.is_none()).unwrap_or(0))
                > self.most
            {
                let reason = format!("it is larger than the limit of {} MiB", self.most >> 20);
                return Err(Failure::Final(reason));
            } else if length == 0 && self.size.is_some_and(|size| position < size) {
                return Err(Failure::Passing(format!("it ends after {position} bytes")));
            } else if length == 0 {
                return Ok(());
            }
            io::Write::write_all(file, &buffer[..length])?;
            self.tell(position, self.size.or(announced), false);
            self.host.cancel.check().map_err(Failure::Local)?;
        }
    }
}
