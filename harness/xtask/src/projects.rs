//! Runs other projects' own tests from the files under examples/, and counts their results against
//! what each project's runner lists. Their sources come from their packages, and stay unchanged.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, cmd};

use crate::repository::{Repository, list, quietly, text};
use crate::root;
use crate::setup::Need;

pub const CURL: Need = Need(&["curl", "--version"], ["curl"; 3]);
pub const XZ: Need = Need(&["xz", "--version"], ["xz-utils", "xz", "xz"]);
pub const NEEDS: &[Need] = &[CURL, XZ, Need(&["rsync", "--version"], ["rsync"; 3])];

/// Each line has a project, the SHA-256 of one of its files, and that file's path in Debian's archive.
const PINS: &str = include_str!("../projects.pins");

pub struct Project {
    name: &'static str,
    /// Gets the sources, in the shell's folder, and returns the path of the one for matrix.yaml.
    prepare: fn(&Repository) -> Result<&'static str>,
    /// In that folder.
    count: fn(&Repository) -> Result<usize>,
    is_subtest: fn(&str) -> bool,
}

pub const LIBBPF_RS: Project = Project {
    name: "libbpf-rs",
    prepare: |own| {
        unpack_crate(own, "libbpf-rs", "0.27.2")?;
        // Its package has the sources of the tests' objects, and not the helper that builds them.
        let script = "cd $KMATRIX_ARTIFACTS; cp -rL /usr/include/{asm-generic,*/asm} .; bpftool btf dump file /sys/kernel/btf/vmlinux format c >vmlinux.h";
        cmd!(
            own,
            "kmatrix run --package bpftool,linux-libc-dev --artifacts include -- sh -ec {script}"
        )
        .run()?;
        let libbpf = crate_folder(own, "source", "libbpf-sys")?.join("libbpf/src");
        cmd!(own, "cp -rT {libbpf} include/bpf").run()?;
        let arch = std::env::consts::ARCH
            .replace("x86_64", "x86")
            .replace("aarch64", "arm64");
        for source in own.shell.read_dir("source/tests/bin/src")? {
            let name = source.file_name().unwrap_or_default().to_string_lossy();
            if let Some(name) = name.strip_suffix(".c") {
                cmd!(own, "clang -target bpf -O2 -g -w -Iinclude -D__TARGET_ARCH_{arch} -c {source} -o source/tests/bin/{name}.o").quiet().run()?;
            }
        }
        Ok("source")
    },
    count: |own| {
        let cargo = cmd!(
            own,
            "cargo test --locked --lib --tests --features=dont-generate-test-files -- --list"
        );
        // Its own runner is sudo, which a listing does not need.
        let cargo = cargo.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "env");
        count_lines(cargo, |line| line.ends_with(": test"))
    },
    is_subtest: |_| false,
};

pub const AYA: Project = Project {
    name: "aya",
    prepare: |own| unpack_crate(own, "aya", "0.14.0").map(|()| "source"),
    count: |own| {
        count_lines(cmd!(own, "cargo test --locked --lib -- --list"), |line| {
            line.ends_with(": test")
        })
    },
    is_subtest: |_| false,
};

pub const CILIUM: Project = Project {
    name: "cilium-ebpf",
    prepare: |own| {
        // Debian's packages of Go's libraries make a GOPATH, which needs no module proxy.
        let here = own.shell.current_dir();
        own.shell
            .set_var("PATH", own.path_with(&here.join("usr/lib/go-1.24/bin"))?);
        own.shell.set_var("GOPATH", here.join("usr/share/gocode"));
        own.shell.set_var("GO111MODULE", "off");
        let place = "usr/share/gocode/src/github.com/cilium/ebpf";
        if !own.shell.path_exists(place) {
            own.shell.create_dir(Path::new(place).with_file_name(""))?;
            cmd!(own, "mv golang-github-cilium-ebpf-0.11.0 {place}").run()?;
        }
        Ok(place)
    },
    count: |own| {
        // Its packages probe the kernel as they start, so they list their tests in guests.
        let runner = format!("'{}' run --quiet --", own.kmatrix_path().display());
        let go = cmd!(
            own,
            "go test -vet=off -exec {runner} -list ^(Test|Example|Fuzz) . ./asm ./btf ./features ./internal/... ./link ./perf ./ringbuf ./rlimit"
        );
        count_lines(go, |line| !line.contains([' ', '\t']))
    },
    is_subtest: |name| {
        name.rsplit("::")
            .next()
            .is_some_and(|own| own.contains('/'))
    },
};

pub const BCC: Project = Project {
    name: "bcc",
    prepare: |_| Ok("bcc-0.35.0/tests/python"),
    count: |own| {
        let file = own.shell.read_file("matrix.yaml")?;
        let files = file
            .split([' ', ',', '[', ']', '\n'])
            .filter(|word| word.starts_with("test_"));
        let packages = "python3-pytest,python3-bpfcc,python3-netaddr,python3-pyroute2";
        let pytest = cmd!(
            own,
            "kmatrix run --package {packages} --copy . -- python3 -m pytest --collect-only -q"
        );
        count_lines(pytest.args(files), |line| line.contains(".py::"))
    },
    is_subtest: |_| false,
};

pub const PERF: Project = Project {
    name: "perf",
    prepare: |_| Ok("."),
    count: |own| {
        let perf = cmd!(
            own,
            "kmatrix run --package linux-perf -- sh -c 'perf test list 2>&1'"
        );
        count_lines(perf, |line| {
            line.split_once(": ")
                .is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok())
        })
    },
    is_subtest: |_| false,
};

pub const KSELFTEST: Project = Project {
    name: "kselftest",
    prepare: |own| {
        if !own
            .shell
            .path_exists("kselftest_install/kselftest-list.txt")
        {
            let parts =
                ["Makefile", "scripts", "tools"].map(|name| format!("linux-source-6.12/{name}"));
            cmd!(own, "tar -xf usr/src/linux-source-6.12.tar.xz {parts...}").run()?;
            let (place, targets) = (
                own.shell.current_dir().join("kselftest_install"),
                "cpu-hotplug kcmp proc timens",
            );
            quietly(cmd!(
                own,
                "make -C linux-source-6.12/tools/testing/selftests install TARGETS={targets} KSFT_INSTALL_PATH={place}"
            ))?;
        }
        Ok(".")
    },
    count: |own| {
        count_lines(
            cmd!(own, "kselftest_install/run_kselftest.sh --list"),
            |_| true,
        )
    },
    is_subtest: |name| name.contains("::"),
};

fn count_lines(command: Cmd, is_test: fn(&str) -> bool) -> Result<usize> {
    Ok(command
        .quiet()
        .read()?
        .lines()
        .filter(|line| is_test(line))
        .count())
}

/// A crate's package has its own lock, and cargo checks its hash.
fn unpack_crate(repository: &Repository, name: &str, version: &str) -> Result<()> {
    if repository.shell.path_exists("source") {
        return Ok(());
    }
    let manifest = format!(
        "[package]\nname = 'user'\n[lib]\npath = 'none'\n[workspace]\n[dependencies]\n{name} = '={version}'"
    );
    repository.shell.write_file("user/Cargo.toml", manifest)?;
    let folder = crate_folder(repository, "user", name)?;
    Ok(cmd!(repository, "cp -r {folder} source").run()?)
}

/// Where cargo has unpacked a dependency of the package in `user`.
fn crate_folder(repository: &Repository, user: &str, name: &str) -> Result<PathBuf> {
    let metadata = cmd!(
        repository,
        "cargo metadata --quiet --format-version=1 --manifest-path={user}/Cargo.toml"
    );
    let metadata: Value = metadata.read()?.parse()?;
    let package = list(&metadata["packages"])
        .iter()
        .find(|own| own["name"] == name);
    Ok(Path::new(text(
        &package.context("cargo lacks the crate")?["manifest_path"],
    ))
    .with_file_name(""))
}

impl Project {
    /// A shell in its sources.
    pub fn open(&self, repository: &Repository) -> Result<Repository> {
        let own = sources(repository, self.name)?;
        own.shell.change_dir((self.prepare)(&own)?);
        Ok(own)
    }

    pub fn check(&self, repository: &Repository) -> Result<()> {
        let own = &self.open(repository)?;
        own.shell.copy_file(
            own.root
                .join("examples")
                .join(self.name)
                .join("matrix.yaml"),
            ".",
        )?;
        cmd!(own, "kmatrix matrix").run()?;
        let (listed, cells) = ((self.count)(own)?, own.cells("kmatrix-results")?);
        ensure!(
            listed > 0 && cells.len() == 4,
            "{listed} tests in {} cells",
            cells.len()
        );
        for cell in cells {
            let names = list(&cell["tests"]).iter().map(|test| text(&test["name"]));
            let results = names.filter(|name| !(self.is_subtest)(name)).count();
            ensure!(
                results == listed,
                "{} has {results} results for {listed} tests",
                cell["id"]
            );
        }
        eprintln!(
            "{}: each cell has a result for each of {listed} tests",
            self.name
        );
        Ok(())
    }
}

/// Fetches a project's pinned files, and returns a shell in their folder.
pub fn sources(repository: &Repository, project: &str) -> Result<Repository> {
    let own = Repository {
        shell: repository.shell.clone(),
        root: repository.root.clone(),
        target: repository.target.clone(),
    };
    let mirror = root::mirror(&own)?;
    // Outside the checkout, whose workspace cargo would take them to be in.
    own.shell
        .change_dir(cache_folder(&format!("kmatrix-projects/{project}"))?);
    let arch = if cfg!(target_arch = "aarch64") {
        "_amd64."
    } else {
        "_arm64."
    };
    for line in PINS.lines().filter(|line| !line.contains(arch)) {
        let [name, hash, path] = line.split(' ').collect::<Vec<_>>()[..] else {
            continue;
        };
        let stamp = format!("{hash}.unpacked");
        if name != project || own.shell.path_exists(&stamp) {
            continue;
        }
        eprintln!("fetching {path}");
        let url = format!("{}/{path}", mirror.trim_end_matches('/'));
        cmd!(
            own,
            "curl --silent --show-error --fail --location --output download {url}"
        )
        .secret()
        .quiet()
        .run()?;
        cmd!(own, "sha256sum --check --quiet")
            .stdin(format!("{hash}  download"))
            .quiet()
            .run()?;
        let unpack = if path.contains(".orig.") {
            "tar -xf download"
        } else {
            "ar p download data.tar.xz | tar -xJ"
        };
        cmd!(own, "sh -ec {unpack}").quiet().run()?;
        own.shell.remove_path("download")?;
        own.shell.write_file(stamp, path)?;
    }
    Ok(own)
}

/// Outside the build folder, so that `cargo clean` does not cost a download and a build.
fn cache_folder(name: &str) -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    let base = chosen
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = base.context("there is no home folder")?.join(name);
    std::fs::create_dir_all(&folder)?;
    Ok(folder.canonicalize()?)
}
