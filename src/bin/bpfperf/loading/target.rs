//! `--target`: the program that fentry, fexit and freplace programs attach to.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::Context;
use bpfperf::loader::{Compiler, Object};
use libbpf_rs::Program;

use super::has_extension;

pub const HELP: &str = "The program that fentry, fexit and freplace programs attach to: \
                        an id, a pin, or FILE[:PROGRAM], which is loaded for the purpose";

pub fn open(text: &str, compiler: &Compiler) -> anyhow::Result<OwnedFd> {
    find(text, compiler).with_context(|| format!("bad --target {text}"))
}

fn find(text: &str, compiler: &Compiler) -> anyhow::Result<OwnedFd> {
    if let Ok(id) = text.parse() {
        return Program::fd_from_id(id).context("cannot open a loaded program with that id");
    }
    let (file, name) = match text.rsplit_once(':') {
        Some((file, name)) if !Path::new(text).exists() => (Path::new(file), Some(name)),
        _ => (Path::new(text), None),
    };
    // A BPF file system allows no dot in a name.
    if !has_extension(file, "o") && !has_extension(file, "c") {
        return Ok(Program::fd_from_pinned_path(text)?);
    }
    let mut object = Object::open_with(file, compiler)?;
    object.isolate();
    let names: Vec<_> = object.programs().map(str::to_owned).collect();
    match (name, &names[..]) {
        (Some(name), _) => object.select(&[name])?,
        (None, [_]) => object.select(&names)?,
        (None, _) => anyhow::bail!("add :PROGRAM to choose one of {}", names.join(", ")),
    }
    Ok(object.load()?.programs()[0].as_fd().try_clone_to_owned()?)
}
