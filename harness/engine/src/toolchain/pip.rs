//! Python's tools, installed into the cache.

use anyhow::Result;

use crate::host::tools::Tool;
use crate::host::{self, Host};
use crate::store::cache::{self, Entry, Kind};

/// `requirement` is `NAME==VERSION`. Its programs are in the result's `bin`.
pub fn install(host: Host, requirement: &str) -> Result<Entry> {
    let python = Tool::Python.require(host.environment)?;
    let (name, _) = requirement.split_once("==").unwrap_or_default();
    let key = cache::key((requirement, cache::file_identity(&python)?));
    host.cache
        .entry(Kind::Tool, &format!("{name}-{key}"), |folder| {
            host.remark(format_args!("installing {requirement} into the cache"));
            let words =
                "-m pip install --quiet --no-compile --only-binary=:all: --target .".split(' ');
            let pip = duct::cmd(&python, words.chain([requirement])).dir(folder);
            host::stdout_of("pip", &host.build("pip", &pip)?).map(drop)
        })
}
