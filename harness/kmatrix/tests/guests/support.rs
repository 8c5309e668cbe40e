//! A scratch project, and kmatrix run inside it.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;

pub const KMATRIX: &str = env!("CARGO_BIN_EXE_kmatrix");
pub const HOST: &str = std::env::consts::ARCH;
pub const FOREIGN: &str = if cfg!(target_arch = "aarch64") {
    "x86_64"
} else {
    "aarch64"
};

/// Makes the kernel warn once, harmlessly. Bash, so it can stand in a script or after `sh -c`.
pub const WARN: &str = "truncate -s 8M /tmp/disk && mke2fs -F /tmp/disk >/dev/null && mkdir -p /mnt && modprobe loop && \
    mount -t ext4 -o loop,warn_on_error,errors=continue /tmp/disk /mnt && echo planted >/sys/fs/ext4/loop0/trigger_fs_error && \
    umount /mnt";

pub struct Project {
    folder: tempfile::TempDir,
    state: tempfile::TempDir,
}

/// How a call of kmatrix ended.
#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    /// Its path has a space and a comma, which trip shells and QEMU's options.
    pub fn empty() -> Self {
        Self {
            folder: tempfile::Builder::new()
                .prefix("a project, ")
                .tempdir()
                .unwrap(),
            state: tempfile::tempdir().unwrap(),
        }
    }

    /// `matrix` is matrix.yaml after its `format` line. Unless it has profiles, it gets one cell:
    /// 6.12 with `hole` on the host's architecture.
    pub fn new(matrix: &str) -> Self {
        let project = Self::empty();
        let one_cell = format!(
            "profiles:\n  default: [{{ kernels: [6.12], arches: [{HOST}], topologies: [hole] }}]"
        );
        let profiles = if matrix.contains("profiles:") {
            ""
        } else {
            &one_cell
        };
        project.write("matrix.yaml", format!("format: 1\n{matrix}\n{profiles}\n"));
        project
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A file that starts with `#!` is made executable.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, &content).unwrap();
        if content.as_ref().starts_with(b"#!") {
            fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
        }
    }

    pub fn read(&self, name: impl AsRef<Path>) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into()
    }

    /// Any program, in the project's folder, with no input unless the caller gives it some.
    pub fn program<S: Into<OsString>>(
        &self,
        program: &str,
        arguments: impl IntoIterator<Item = S>,
    ) -> duct::Expression {
        // A shell starts background jobs with SIGINT ignored, and the tests that send it would hang.
        let start = ["--default-signal", program].map(OsString::from);
        duct::cmd(
            "/usr/bin/env",
            start
                .into_iter()
                .chain(arguments.into_iter().map(Into::into)),
        )
        .dir(self.folder.path())
        .env_remove("KMATRIX_INVOKED_AS")
        .env("XDG_STATE_HOME", self.state.path())
        // As a target runner, kmatrix would copy the program that this names into each guest.
        .env_remove("CARGO_BIN_EXE_kmatrix")
        .unchecked()
    }

    /// kmatrix with arguments split as a shell would.
    pub fn command(&self, arguments: &str) -> duct::Expression {
        self.program(KMATRIX, shlex::split(arguments).unwrap())
    }

    pub fn run(&self, arguments: &str) -> Ran {
        finish(&self.command(arguments))
    }

    /// `kmatrix run FLAGS -- sh -c SCRIPT`.
    pub fn shell(&self, flags: &str, script: &str) -> Ran {
        self.run(&format!(
            "run --quiet {flags} -- sh -c {}",
            shlex::try_quote(script).unwrap()
        ))
    }

    pub fn results(&self) -> Value {
        serde_json::from_str(&self.read("kmatrix-results/results.json")).unwrap()
    }

    /// The results of every cell.
    pub fn tests(&self) -> Vec<Value> {
        let results = self.results();
        results["cells"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|cell| cell["tests"].as_array().unwrap().clone())
            .collect()
    }

    /// Each result as `SUITE::NAME=OUTCOME`.
    pub fn outcomes(&self) -> Vec<String> {
        let line = |test: &Value| {
            format!(
                "{}::{}={}",
                text(&test["suite"]),
                text(&test["name"]),
                text(&test["outcome"])
            )
        };
        self.tests().iter().map(line).collect()
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn capture(command: &duct::Expression) -> Output {
    command
        .stdin_null()
        .stdout_capture()
        .stderr_capture()
        .run()
        .unwrap()
}

pub fn finish(command: &duct::Expression) -> Ran {
    let Output {
        status,
        stdout,
        stderr,
    } = capture(command);
    Ran {
        status: status.code().unwrap(),
        stdout: String::from_utf8_lossy(&stdout).into(),
        stderr: String::from_utf8_lossy(&stderr).into(),
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(
            self.status, status,
            "stdout:\n{}\nstderr:\n{}",
            self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub fn prints(self, stdout: &str) -> Self {
        assert_eq!(self.stdout, stdout, "stderr:\n{}", self.stderr);
        self
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, part: &str) -> Self {
        assert!(
            self.stdout.contains(part) || self.stderr.contains(part),
            "no {part:?} in:\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }
}

/// Waits for a condition. The deadline only keeps a broken test from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(
            started.elapsed() < Duration::from_mins(8),
            "never saw that {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The QEMU processes among the descendants of `process`.
pub fn qemus_under(process: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{process}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let children: String = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    let children = children.split_whitespace().map(|id| id.parse().unwrap());
    children
        .flat_map(|child| {
            if is_running_qemu(child) {
                vec![child]
            } else {
                qemus_under(child)
            }
        })
        .collect()
}

pub fn is_running_qemu(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat"))
        .is_ok_and(|stat| stat.contains("(qemu-system") && !stat.contains(") Z "))
}

pub fn kill(process: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(process.cast_signed()).unwrap(), signal).unwrap();
}

/// The user's cache has the file that the lock pins at `path`, once something has fetched it.
pub fn pinned_file(path: &str) -> Option<PathBuf> {
    static CACHE: LazyLock<PathBuf> = LazyLock::new(|| {
        let project = Project::empty();
        project.run("fetch --kernel 6.12").exits(0);
        project
            .run("cache")
            .exits(0)
            .stdout
            .lines()
            .next()
            .unwrap()
            .into()
    });
    let (_, rest) = include_str!("../../../../vm-images/kernels.lock").split_once(path)?;
    Some(
        CACHE
            .join("downloads")
            .join(&rest.split_once("sha256: ")?.1[..64])
            .join("file"),
    )
}

/// Debian's package of the default kernel.
pub fn kernel_package(arch: &str) -> PathBuf {
    let arch = if arch == "x86_64" { "amd64" } else { "arm64" };
    pinned_file(&format!("/linux-image-6.12.117+deb13-cloud-{arch}_")).unwrap()
}

/// The command that starts the default kernel with the pinned QEMU.
pub fn qemu_line(arch: &str) -> Vec<String> {
    let project = Project::new("suites: { s: { command: 'true' } }");
    finish(
        &project
            .command(&format!("matrix --arch {arch}"))
            .env_remove("KMATRIX_QEMU"),
    )
    .exits(0);
    let mut results = project.results();
    serde_json::from_value(results["cells"][0]["provenance"]["command_line"].take()).unwrap()
}

/// The pinned QEMU in the user's cache, as one program.
pub fn pinned_qemu(arch: &str) -> PathBuf {
    Path::new(&qemu_line(arch)[0]).with_file_name("run")
}

/// kmatrix as the archive from `cargo xtask dist` has it, with an empty cache of its own.
pub struct Installed {
    pub project: Project,
}

impl Installed {
    pub fn new() -> Self {
        let project = Project::empty();
        project.run("doctor --export-agents bin").exits(0);
        // By another process: a descriptor open for writing here could leak into a fork on another
        // thread, and make the copy "busy".
        finish(&project.program("cp", [KMATRIX, "bin"])).exits(0);
        Self { project }
    }

    pub fn cache(&self) -> PathBuf {
        self.project.path("a cache, too")
    }

    /// It borrows a QEMU, since each empty cache would unpack its own.
    pub fn command(&self, arguments: &str) -> duct::Expression {
        static QEMU: LazyLock<PathBuf> = LazyLock::new(|| pinned_qemu("x86_64"));
        let command = self.project.program(
            self.project.path("bin/kmatrix").to_str().unwrap(),
            shlex::split(arguments).unwrap(),
        );
        command
            .env("KMATRIX_CACHE", self.cache())
            .env("KMATRIX_QEMU", &*QEMU)
            .env("KMATRIX_ACCEL", "tcg")
            .env_remove("KMATRIX_MIRROR")
    }

    pub fn run(&self, arguments: &str) -> Ran {
        finish(&self.command(arguments))
    }

    /// The cache's entries of one kind.
    pub fn entries(&self, kind: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.cache().join(kind))
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_none()).collect()
    }
}
