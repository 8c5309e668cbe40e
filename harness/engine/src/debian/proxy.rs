//! The proxy on the way to a mirror: the one in the usual variables, or else the host's apt's.

use std::sync::OnceLock;

use kmatrix_model::secret::Url;

use crate::host::{self, Environment};

pub struct Proxies<'a> {
    environment: &'a Environment,
    apt_settings: OnceLock<String>,
}

impl<'a> Proxies<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        Self {
            environment,
            apt_settings: OnceLock::new(),
        }
    }

    /// Whoever uses it must still heed `no_proxy`.
    pub fn to(&self, mirror: &Url) -> Option<Url> {
        let mirror = url::Url::parse(mirror.expose()).ok()?;
        if let Some(proxy) = host::http::proxy_for(self.environment, mirror.scheme()) {
            return Some(proxy);
        }
        let settings = self.apt_settings.get_or_init(|| {
            let dump = duct::cmd!("apt-config", "dump", "--format=%f %v%n", "Acquire");
            host::output_of("apt-config", &dump).unwrap_or_default()
        });
        of_apt(settings, mirror.scheme(), mirror.host_str()?).map(Url::new)
    }
}

/// As apt-transport-http(1) has it: a setting for the host comes first, and https falls back on http.
fn of_apt<'a>(settings: &'a str, scheme: &str, host: &str) -> Option<&'a str> {
    let setting = |name: String| {
        let mut pairs = settings.lines().filter_map(|line| line.split_once(' '));
        pairs.find(|(key, value)| key.eq_ignore_ascii_case(&name) && !value.is_empty())
    };
    let names = [&format!("::{host}"), ""]
        .map(|suffix| [scheme, "http"].map(|scheme| format!("Acquire::{scheme}::Proxy{suffix}")));
    let (_, proxy) = names.into_iter().flatten().find_map(setting)?;
    // The other values are `DIRECT`, and SOCKS proxies.
    proxy.starts_with("http").then_some(proxy)
}

#[cfg(test)]
mod tests {
    #[rstest::rstest]
    #[case("http", "any", Some("http://general"))]
    #[case("https", "any", Some("http://general"))]
    #[case("http", "near", None)]
    #[case("https", "near", None)]
    #[case("https", "far", Some("http://special"))]
    #[case("http", "far", Some("http://general"))]
    fn the_most_special_setting_wins(
        #[case] scheme: &str,
        #[case] host: &str,
        #[case] proxy: Option<&str>,
    ) {
        let settings = "Acquire::HTTP::Proxy http://general\nAcquire::HTTP::Proxy::near DIRECT\n\
            Acquire::https::Proxy \nAcquire::https::Proxy::far http://special\n";
        assert_eq!(super::of_apt(settings, scheme, host), proxy);
    }
}
