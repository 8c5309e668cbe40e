//! HTTP requests, each through the proxy that applies to it.

mod resolver;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use kmatrix_model::secret::{Secret, Url, without_credentials};
use kmatrix_model::text::TimeSpan;
use kmatrix_model::usage;
use percent_encoding::percent_decode_str;
use ureq::http::header::{AUTHORIZATION, LOCATION};
use ureq::http::{self, HeaderName, Method};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Body, Proxy};

use super::{Environment, Host};
use crate::store::files::lock;

const MAX_REDIRECTS: usize = 10;

pub type Response = http::Response<Body>;

/// By proxy. They keep their connections, which take longer to make than most packages to fetch.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<Option<String>, Agent>>);

pub enum Failure {
    /// Worth another try at the same place.
    Passing(String),
    Final(String),
    /// No other place would do better.
    Local(anyhow::Error),
}

impl Failure {
    pub fn passing(error: impl Into<ureq::Error>) -> Self {
        let reason = match error.into() {
            ureq::Error::Timeout(_) => "it timed out".into(),
            ureq::Error::Io(error) => error.to_string(),
            error => error.to_string(),
        };
        Self::Passing(without_credentials(&reason).into())
    }
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Passing(reason) | Failure::Final(reason) => anyhow!("no answer: {reason}"),
            Failure::Local(error) => error,
        }
    }
}

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: Vec<(HeaderName, Secret)>,
    /// Applies where the usual variables name none.
    pub proxy: Option<Url>,
}

impl Request {
    pub fn get(url: Url) -> Self {
        Self {
            method: Method::GET,
            url,
            headers: Vec::new(),
            proxy: None,
        }
    }

    pub fn with(mut self, name: HeaderName, value: Option<Secret>) -> Self {
        self.headers.extend(value.map(|value| (name, value)));
        self
    }

    /// Redirects are followed here, since each may need another proxy.
    pub fn send(&self, host: Host) -> Result<Response, Failure> {
        let unusable = || Failure::Final("it is not a usable http or https URL".into());
        let mut url = url::Url::parse(self.url.expose()).map_err(|_| unusable())?;
        let mut headers = self.headers.clone();
        for _ in 0..=MAX_REDIRECTS {
            if !matches!(url.scheme(), "http" | "https") {
                return Err(unusable());
            }
            if let Some(login) = take_login(&mut url) {
                headers.retain(|(name, _)| name != AUTHORIZATION);
                headers.push((AUTHORIZATION, login));
            }
            let request = http::Request::builder().method(&self.method);
            let request = (headers.iter()).fold(request.uri(url.as_str()), |own, (name, value)| {
                own.header(name, value.expose())
            });
            let proxy = proxy_for(host.environment, url.scheme()).or(self.proxy.clone());
            let direct = host.environment.in_either_case("no_proxy");
            let proxy = proxy.filter(|_| !direct.is_some_and(|list| is_listed(list, &url)));
            let client = client(host, proxy.as_ref()).map_err(Failure::Local)?;
            let response = (client.run(request.body(()).map_err(|_| unusable())?))
                .map_err(Failure::passing)?;
            let location = response.headers().get(LOCATION);
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let next = url.join(&String::from_utf8_lossy(location.as_bytes()));
            let next = next.map_err(|_| unusable())?;
            if next.origin() != url.origin() {
                headers.retain(|(name, _)| name != AUTHORIZATION);
            }
            url = next;
        }
        Err(Failure::Final("too many redirects".into()))
    }
}

/// Moves a URL's credentials into the value of an `Authorization` header.
pub fn take_login(url: &mut url::Url) -> Option<Secret> {
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    url.set_username("").and(url.set_password(None)).ok()?;
    let encoded = BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>());
    (login != ":").then(|| Secret::new(format!("Basic {encoded}")))
}

/// From the usual variables, but for `no_proxy`.
pub fn proxy_for(environment: &Environment, scheme: &str) -> Option<Url> {
    let variable = |scheme| environment.in_either_case(&format!("{scheme}_proxy"));
    let proxy = variable(scheme).or_else(|| variable("all"))?;
    let scheme = if proxy.contains("://") { "" } else { "http://" };
    Some(Url::new(format!("{scheme}{proxy}")))
}

/// Reads `no_proxy` as curl does. ureq's own reading leaves out a name's subdomains, and networks.
fn is_listed(no_proxy: &str, url: &url::Url) -> bool {
    let bare = |name: &str| name.trim_matches([' ', '.', '[', ']']).to_lowercase();
    let host = bare(url.host_str().unwrap_or_default());
    no_proxy.split(',').map(bare).any(|entry| {
        let is_within = match (host.parse::<IpAddr>(), entry.parse::<IpNet>()) {
            (Ok(address), network) => network.is_ok_and(|own| own.contains(&address)),
            _ => host.ends_with(&format!(".{entry}")),
        };
        entry == "*" || entry == host || is_within
    })
}

fn client(host: Host, proxy: Option<&Url>) -> Result<Agent> {
    let (mut known, key) = (lock(&host.clients.0), proxy.map(|own| own.expose().into()));
    if let Some(client) = known.get(&key) {
        return Ok(client.clone());
    }
    let patience = host.environment.setting("KMATRIX_STALL_TIMEOUT")?;
    let patience = Some(patience.map_or(Duration::from_secs(30), |span: TimeSpan| span.0));
    let proxy = proxy.map(|own| {
        let parsed = url::Url::parse(own.expose()).ok();
        let parsed = parsed.filter(|url| matches!(url.scheme(), "http" | "https"));
        (parsed.and_then(|url| Proxy::new(url.as_str()).ok()))
            .ok_or_else(|| usage!("the proxy {own} is no http or https URL"))
    });
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange; these files are public, and checked by hash"
    )]
    let cryptography = rustls::crypto::ring::default_provider();
    // A program that embeds the engine may have chosen its own.
    let _ = cryptography.install_default();
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let config = Agent::config_builder()
        .proxy(proxy.transpose()?)
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections_per_host(10)
        .timeout_resolve(patience)
        .timeout_connect(patience)
        .timeout_per_write(patience)
        .timeout_per_read(patience);
    let resolver = resolver::Remembering::<DefaultResolver>::default();
    let client = Agent::with_parts(config.build(), DefaultConnector::default(), resolver);
    Ok(known.entry(key).or_insert(client).clone())
}

#[cfg(test)]
mod tests {
    #[rstest::rstest]
    #[case("example.org", "http://example.org:81/", true)]
    #[case("a.test, .EXAMPLE.org", "http://deb.example.org./", true)]
    #[case("example.org", "http://deb.example.org/", true)]
    #[case("example.org,", "http://badexample.org/", false)]
    #[case("*", "https://any/", true)]
    #[case("10.0.0.0/8", "http://10.1.2.3/", true)]
    #[case("10.0.0.0/8,2.3", "http://11.1.2.3/", false)]
    #[case("::1", "http://[::1]:80/", true)]
    fn no_proxy_has_domains_and_networks(#[case] list: &str, #[case] url: &str, #[case] is: bool) {
        assert_eq!(super::is_listed(list, &url.parse().unwrap()), is);
    }
}
