//! An image in a registry, pinned by its digest: `oci://HOST/NAME:TAG@sha256:DIGEST`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kmatrix_model::arch::Arch;
use kmatrix_model::config::KernelSource;
use kmatrix_model::secret::{Secret, Url};
use kmatrix_model::usage;
use serde_json::Value;
use sha2::{Digest, Sha256};
use ureq::http::Method;
use ureq::http::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};

use super::{Blob, Descriptor, MAX_DOCUMENT_MEBIBYTES, Store, read_json};
use crate::debian::Archive;
use crate::host::Host;
use crate::host::download::{self, Wanted};
use crate::host::http::{self, Request, Response};
use crate::source::Kernel;
use crate::store::cache::DOWNLOAD;
use crate::store::files::read_text;

/// Without these a registry converts an image, which changes its digest.
const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

pub fn get(
    host: Host,
    _: &Archive,
    source: &KernelSource,
    arch: Option<Arch>,
) -> Option<Result<Kernel>> {
    let KernelSource::Url { url, sha256 } = source else {
        return None;
    };
    let kernel = Registry::of(host, url)?.and_then(|registry| {
        Kernel::unpacked(host, sha256, arch, &|site| {
            let top = Descriptor {
                digest: format!("sha256:{sha256}"),
                size: None,
                platform: None,
            };
            super::unpack(&registry, read_json(&registry.manifest(&top)?.0)?, site)
        })
    });
    Some(kernel.with_context(|| format!("kernel {url}")))
}

/// The digest that a reference's tag has now. Nothing for a URL of another kind.
pub fn digest_today(host: Host, url: &Url) -> Option<Result<String>> {
    Some(Registry::of(host, url)?.and_then(|registry| {
        let place = registry.place(&format!("manifests/{}", registry.tag))?;
        let manifest = body_of(host, &place)?;
        Ok(hex::encode(Sha256::digest(manifest)))
    }))
}

struct Registry<'a> {
    host: Host<'a>,
    /// The server alone, without credentials.
    server: url::Url,
    /// The header for the reference's own credentials, if it has some.
    login: Option<Secret>,
    name: String,
    tag: String,
}

impl<'a> Registry<'a> {
    fn of(host: Host<'a>, url: &Url) -> Option<Result<Self>> {
        let (scheme, rest) = match url.expose().split_once("://")? {
            ("oci", rest) => ("https", rest),
            ("oci+http", rest) => ("http", rest),
            _ => return None,
        };
        let parse = || {
            let mut server = url::Url::parse(&format!("{scheme}://{rest}")).ok()?;
            let path = server.path()[1..].to_owned();
            let (name, tag) = path.split_once(':').unwrap_or((&path, "latest"));
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
            let is_sound = |text: &str| !text.is_empty() && text.chars().all(is_plain);
            let has_password = server.password().is_some();
            let login = http::take_login(&mut server).filter(|_| has_password);
            (is_sound(name) && is_sound(tag)).then(|| Self {
                host,
                server,
                login,
                name: name.into(),
                tag: tag.into(),
            })
        };
        Some(parse().ok_or_else(|| usage!("write an image as oci://HOST/NAME:TAG@sha256:DIGEST")))
    }

    fn fetch(&self, kind: &str, descriptor: &Descriptor, most: u64) -> Result<Blob> {
        let sha256 = descriptor.sha256()?;
        let wanted = Wanted {
            name: &format!("{}@sha256:{}", self.name, &sha256[..12]),
            sha256,
            size: descriptor.size,
            most,
            advice: "",
        };
        let places = || Ok(vec![self.place(&format!("{kind}/sha256:{sha256}"))?]);
        let entry = download::fetch(self.host, &wanted, places)?;
        Ok((entry.join(DOWNLOAD), Some(entry)))
    }

    /// Asks anew for each file, since a token may last for only a minute.
    fn place(&self, path: &str) -> Result<Request> {
        let url = self.server.join(&format!("/v2/{}/{path}", self.name))?;
        let get = Request::get(Url::new(url)).with(ACCEPT, Some(Secret::new(MANIFESTS)));
        let head = Request {
            method: Method::HEAD,
            ..get.clone()
        };
        let answer = head.send(self.host)?;
        let proof = (answer.status() == 401).then(|| self.meet_challenge(&answer));
        Ok(get.with(AUTHORIZATION, proof.transpose()?))
    }

    /// Public registries want a token too, and give one to anybody.
    fn meet_challenge(&self, answer: &Response) -> Result<Secret> {
        let texts = answer.headers().get_all(WWW_AUTHENTICATE).iter();
        let mut challenges = texts
            .filter_map(|text| http_auth::parse_challenges(text.to_str().ok()?).ok())
            .flatten();
        let login = self.login.clone().or_else(|| self.saved_login());
        let Some(bearer) = challenges.find(|own| own.scheme.eq_ignore_ascii_case("bearer")) else {
            return login.context("the registry wants a password; log in with docker or podman");
        };
        let parameter = |name: &str| {
            let mut all = bearer.params.iter();
            all.find_map(|(own, value)| {
                own.eq_ignore_ascii_case(name).then(|| value.to_unescaped())
            })
        };
        let realm = parameter("realm").and_then(|realm| url::Url::parse(&realm).ok());
        let mut realm =
            realm.context("the registry wants a token, and names no place to get one")?;
        ensure!(
            realm.scheme() == "https" || self.server.scheme() == "http",
            "the registry's tokens come over an unencrypted connection"
        );
        realm
            .query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.name));
        let request = Request::get(Url::new(realm)).with(AUTHORIZATION, login);
        let grant = body_of(self.host, &request);
        let grant = grant.context("getting the registry's token; a private image needs a login")?;
        let grant: Value = serde_json::from_slice(&grant).unwrap_or_default();
        let token = grant["token"].as_str().or(grant["access_token"].as_str());
        let token = token.context("the registry gave no token")?;
        Ok(Secret::new(format!("Bearer {token}")))
    }

    /// The header for a password that docker or podman has saved.
    fn saved_login(&self) -> Option<Secret> {
        let under =
            |variable, name| Some(Path::new(self.host.environment.get(variable)?).join(name));
        let files = match self.host.environment.get("REGISTRY_AUTH_FILE") {
            Some(file) => vec![Some(PathBuf::from(file))],
            None => vec![
                under("XDG_RUNTIME_DIR", "containers/auth.json"),
                under("DOCKER_CONFIG", "config.json").or(under("HOME", ".docker/config.json")),
            ],
        };
        files.into_iter().flatten().find_map(|file| {
            let saved: Value = serde_json::from_str(&read_text(&file, 1).ok()?).ok()?;
            let login = saved["auths"][self.server.authority()]["auth"].as_str()?;
            Some(Secret::new(format!("Basic {login}")))
        })
    }
}

impl Store for Registry<'_> {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Blob> {
        self.fetch("manifests", descriptor, MAX_DOCUMENT_MEBIBYTES << 20)
    }

    fn blob(&self, descriptor: &Descriptor) -> Result<Blob> {
        self.fetch("blobs", descriptor, download::MAX_SIZE)
    }
}

fn body_of(host: Host, request: &Request) -> Result<Vec<u8>> {
    let answer = request.send(host)?;
    let (status, most, mut body) = (answer.status(), MAX_DOCUMENT_MEBIBYTES << 20, Vec::new());
    ensure!(status.is_success(), "http status: {}", status.as_u16());
    let mut reader = answer.into_body().into_reader().take(most + 1);
    ensure!(
        reader.read_to_end(&mut body)? as u64 <= most,
        "the answer is larger than the limit of {MAX_DOCUMENT_MEBIBYTES} MiB"
    );
    Ok(body)
}
