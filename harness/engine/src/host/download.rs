//! Downloads into the cache. A file counts as cached only once its hash is right.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kmatrix_model::secret::{Secret, Url, without_credentials};
use kmatrix_model::text::{TimeSpan, is_sha256};
use kmatrix_model::usage;
use reqwest::blocking::{Client, ClientBuilder, RequestBuilder};
use reqwest::header::HeaderName;
use reqwest::{NoProxy, Proxy};

use super::Host;
use crate::event::Event;
use crate::store::cache::{Cache, DOWNLOAD, Entry, Kind};
use crate::store::files::sha256_of;

const ATTEMPTS: u32 = 3;
/// For a file whose size is not in the lock.
pub const MAX_SIZE: u64 = 4 << 30;

enum Failure {
    /// Worth another try at the same place.
    Passing(String),
    Final(String),
    Local(anyhow::Error),
}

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

/// Where a file may be had.
pub struct Place {
    pub url: Url,
    /// Without one a new client is made, to which the usual proxy variables apply.
    pub client: Option<Client>,
    pub headers: Vec<(HeaderName, Secret)>,
}

impl Place {
    pub fn at(url: Url) -> Self {
        Self {
            url,
            client: None,
            headers: Vec::new(),
        }
    }

    /// reqwest drops `Authorization` when it is redirected to another server.
    pub fn request(&self, client: &Client) -> RequestBuilder {
        let headers = self.headers.iter();
        headers.fold(client.get(self.url.expose()), |request, (name, value)| {
            request.header(name, value.expose())
        })
    }
}

pub fn fetch(
    host: Host,
    wanted: &Wanted,
    places: impl FnOnce() -> Result<Vec<Place>>,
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
            let client = (place.client.clone()).map_or_else(|| client(host, None), Ok)?;
            match transfer.retrying(&client, place)? {
                Ok(()) => return Ok(()),
                Err(reason) => reasons.push(format!("  {}: {reason}", place.url)),
            }
        }
        reasons.extend((!advice.is_empty()).then(|| advice.into()));
        bail!("could not download {name}:\n{}", reasons.join("\n"))
    })
}

/// Its timeout is for each read, not for a whole body.
pub fn client(host: Host, proxy: Option<Url>) -> Result<Client> {
    let patience = host.environment.setting("KMATRIX_STALL_TIMEOUT")?;
    let patience = patience.map_or(Duration::from_secs(30), |span: TimeSpan| span.0);
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange; these files are public, and checked by hash"
    )]
    let cryptography = rustls::crypto::ring::default_provider();
    // A program that embeds the engine may have chosen its own.
    let _ = cryptography.install_default();
    let direct = host.environment.in_either_case("no_proxy");
    let proxy =
        proxy.map(|own| Proxy::all(own.expose()).map_err(|_| usage!("the proxy {own} is no URL")));
    let proxy = proxy
        .transpose()?
        .map(|own| own.no_proxy(direct.and_then(NoProxy::from_string)));
    let builder = || {
        proxy
            .iter()
            .cloned()
            .fold(Client::builder().timeout(patience), ClientBuilder::proxy)
    };
    // That fails on a host without certificates, which can still use http.
    Ok((builder().build()).or_else(|_| builder().tls_certs_only([]).build())?)
}

/// Its own text has the URL, and leaves out the cause.
pub fn describe(error: impl Into<anyhow::Error>) -> String {
    without_credentials(&error.into().root_cause().to_string()).into()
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
    fn retrying(&self, client: &Client, place: &Place) -> Result<Result<(), String>> {
        let mut file = File::create(self.path)?;
        let (mut failures, mut furthest) = (0, 0);
        loop {
            self.host.cancel.check()?;
            match self.attempt(client, place, &mut file) {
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

    fn attempt(&self, client: &Client, place: &Place, file: &mut File) -> Result<(), Failure> {
        let mut position = file.stream_position()?;
        let mut request = place.request(client);
        if position > 0 {
            request = request.header("Range", format!("bytes={position}-"));
        }
        let mut response = request.send().map_err(|error| {
            if error.is_builder() {
                Failure::Final("it is not a usable http or https URL".into())
            } else {
                Failure::Passing(describe(error))
            }
        })?;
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
        let announced = response
            .content_length()
            .map(|length| length.saturating_add(position));

        let mut buffer = vec![0; 1 << 17];
        loop {
            let length = response
                .read(&mut buffer)
                .map_err(|error| Failure::Passing(describe(error)))?;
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
