//! ureq looks a name up for every request, even on an open connection. A name server may drop part
//! of such a burst, and each loss takes five seconds.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

use crate::store::files::lock;

const LIFETIME: Duration = Duration::from_mins(1);

#[derive(Debug, Default)]
pub struct Remembering<R> {
    inner: R,
    known: Mutex<HashMap<String, (Instant, ResolvedSocketAddrs)>>,
}

impl<R: Resolver> Resolver for Remembering<R> {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let server = format!("{:?} {:?}", uri.scheme(), uri.authority());
        let known = lock(&self.known).get(&server).cloned();
        if let Some((_, addresses)) = known.filter(|(since, _)| since.elapsed() < LIFETIME) {
            return Ok(addresses);
        }
        let addresses = self.inner.resolve(uri, config, timeout)?;
        lock(&self.known).insert(server, (Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use ureq::unversioned::transport::time;

    use super::*;

    #[derive(Debug, Default)]
    struct Asked(Mutex<Vec<String>>);

    impl Resolver for Asked {
        fn resolve(
            &self,
            uri: &Uri,
            _: &Config,
            _: NextTimeout,
        ) -> Result<ResolvedSocketAddrs, ureq::Error> {
            lock(&self.0).push(uri.to_string());
            Ok(self.empty())
        }
    }

    #[test]
    fn each_server_is_looked_up_once() {
        let (resolver, config) = (Remembering::<Asked>::default(), Config::default());
        let servers = ["http://a/", "https://a/", "http://a:81/", "http://b/"];
        for url in servers.iter().chain(&["http://a/more", "http://b/more"]) {
            let timeout = NextTimeout {
                after: time::Duration::NotHappening,
                reason: ureq::Timeout::Resolve,
                per_read: None,
                per_write: None,
            };
            (resolver.resolve(&url.parse().unwrap(), &config, timeout)).unwrap();
        }
        assert_eq!(*lock(&resolver.inner.0), servers);
    }
}
