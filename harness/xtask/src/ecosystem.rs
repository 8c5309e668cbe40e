//! Runs examples/ecosystem, in a copy that has what must be built from other projects' sources.

use anyhow::Result;
use xshell::cmd;

use crate::repository::{Repository, quietly};
use crate::setup::{Need, PPC64LE, RISCV64, S390X};
use crate::{kernels, projects};

pub const NEEDS: &[Need] = &[
    projects::CURL,
    projects::XZ,
    kernels::FLEX,
    kernels::BISON,
    S390X,
    PPC64LE,
    RISCV64,
    Need(
        &["pkg-config", "--exists", "libtraceevent"],
        ["libtraceevent-dev", "libtraceevent-devel", "libtraceevent"],
    ),
    Need(
        &["pkg-config", "--exists", "libcrypto"],
        ["libssl-dev", "openssl-devel", "openssl"],
    ),
    Need(&["llvm-strip", "--version"], ["llvm"; 3]),
];

const PERF: &str =
    "BUILD_BPF_SKEL=1 WERROR=0 NO_JEVENTS=1 NO_LIBPYTHON=1 NO_LIBLLVM=1 NO_SHELLCHECK=1 NO_RUST=1";

/// A shell in the folder that has the copy, beside the sources that are pinned under `name`.
fn copy(repository: &Repository, name: &str) -> Result<Repository> {
    let own = projects::sources(repository, name)?;
    let example = own.root.join("examples/ecosystem");
    cmd!(own, "cp -rT {example} example").run()?;
    Ok(own)
}

pub fn check_architectures(repository: &Repository) -> Result<()> {
    let own = copy(repository, "ecosystem-architectures")?;
    own.shell.change_dir("example");
    Ok(cmd!(own, "kmatrix matrix --profile architectures").run()?)
}

pub fn check(repository: &Repository) -> Result<()> {
    let own = &copy(repository, "ecosystem")?;
    let (shell, sources) = (&own.shell, own.shell.current_dir());
    if !shell.path_exists("example/built/perf-bpf/perf") {
        cmd!(own, "tar -xf usr/src/linux-source-7.3.tar.xz").run()?;
        let jobs = format!("-j{}", std::thread::available_parallelism()?);
        quietly(cmd!(own, "make {jobs} -C linux-source-7.3/tools/perf").args(PERF.split(' ')))?;
        shell.create_dir("example/built/perf-bpf")?;
        cmd!(
            own,
            "strip -o example/built/perf-bpf/perf linux-source-7.3/tools/perf/perf"
        )
        .run()?;
        shell.remove_path("linux-source-7.3")?;
    }
    shell.change_dir("example");
    cmd!(
        own,
        "clang -target bpf -O2 -g -c bpf/printer.bpf.c -o built/printer.bpf.o"
    )
    .run()?;

    // Vendored, Debian's copies need no module proxy.
    let mut list = String::new();
    for (module, version, from) in [
        (
            "github.com/cilium/ebpf",
            "v0.22.0",
            "golang-github-cilium-ebpf-0.22.0+ds1",
        ),
        (
            "golang.org/x/sys",
            "v0.50.0",
            "usr/share/gocode/src/golang.org/x/sys",
        ),
    ] {
        shell.create_dir(format!("vendor/{module}"))?;
        cmd!(own, "cp -rT ../{from} vendor/{module}").run()?;
        let folders = cmd!(own, "find vendor/{module} -type d -printf '%p\n'").read()?;
        list += &["# ", module, " ", version, "\n## explicit; go 1.25.0\n"].concat();
        list += &(folders.replace("vendor/", "") + "\n");
    }
    shell.write_file("vendor/modules.txt", list)?;
    shell.set_var("PATH", own.path_with(&sources.join("usr/lib/go-1.27/bin"))?);
    cmd!(own, "go vet .").run()?;
    cmd!(
        own,
        "cargo clippy --locked --all-targets -- --deny=warnings"
    )
    .run()?;
    Ok(cmd!(own, "kmatrix matrix").run()?)
}
