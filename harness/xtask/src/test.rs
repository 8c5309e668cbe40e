//! `cargo xtask test`: every check, as CI runs them.

use std::time::Instant;

use anyhow::{Context, Result};
use xshell::{Cmd, cmd};

use crate::repository::Repository;
use crate::setup::{LLVM_TOOLS, Need, PPC64LE, RISCV64, S390X};
use crate::{
    byte_order, consumer, cross, dist, ecosystem, hosts, kernels, nested, projects, proxy,
    regressions, reports, root,
};

#[derive(clap::Args)]
pub struct Args {
    /// Also the slow checks: every cell, older perfs, installs, a built kernel, all regressions
    #[arg(long)]
    full: bool,
    /// Only the steps with these names, slow or not; `ecosystem`, `hosts`, `hunts` and `projects` are all of their kind
    #[arg(value_parser = STEPS.iter().map(|step| step.name).chain(["hosts", "projects"]).collect::<Vec<_>>())]
    steps: Vec<String>,
}

type Check = fn(&Repository) -> Result<()>;

struct Step {
    name: &'static str,
    is_slow: bool,
    needs: &'static [Need],
    run: Check,
}

const fn step(name: &'static str, needs: &'static [Need], run: Check) -> Step {
    Step {
        name,
        is_slow: false,
        needs,
        run,
    }
}

const fn slow(name: &'static str, needs: &'static [Need], run: Check) -> Step {
    Step {
        is_slow: true,
        ..step(name, needs, run)
    }
}

const SHELLCHECK: Need = Need(
    &["shellcheck", "--version"],
    ["shellcheck", "ShellCheck", "shellcheck"],
);

const GO: Need = Need(&["go", "version"], ["golang-go", "golang", "go"]);
const FOR_HARNESS: &[Need] = &[GO, LLVM_TOOLS];
const FOR_ARCHITECTURES: &[Need] = &[GO, S390X, PPC64LE, RISCV64];
const PYTHON_LINTERS: [&str; 3] = ["ruff==0.17.8", "mypy==2.5.0", "pytest==8.3.5"];

const STEPS: &[Step] = &[
    step("lint", &[SHELLCHECK], lint),
    step("host", &[], |repository| {
        for package in ["bpfperf", "xtask"] {
            cmd!(repository, "cargo test --locked --package {package}").run()?;
        }
        Ok(())
    }),
    step("harness", FOR_HARNESS, |repository| {
        let packages = dist::CRATES.map(|name| format!("--package={name}"));
        Ok(cmd!(repository, "cargo test --locked {packages...}").run()?)
    }),
    step("matrix", &[S390X], |repository| matrix(repository, "ci")),
    step("reports", reports::NEEDS, reports::check),
    step("consumer", &[], consumer::check),
    step("regression", &[], regressions::check),
    slow("full-matrix", FOR_ARCHITECTURES, |repository| {
        matrix(repository, "full")
    }),
    slow("slow-harness", FOR_HARNESS, |own| {
        slow_guests(
            own,
            "bisect:: cache:: frameworks:: hosts:: kernels:: launchers:: machine:: --skip behind_squid",
        )
    }),
    slow("architectures", FOR_ARCHITECTURES, |own| {
        slow_guests(own, "architectures")
    }),
    slow("byte-order", &[S390X], byte_order::check),
    slow("topologies", FOR_ARCHITECTURES, |own| {
        slow_guests(own, "topologies::")
    }),
    slow("soak", FOR_ARCHITECTURES, |own| {
        slow_guests(own, "parallel::")
    }),
    slow("hunts", FOR_ARCHITECTURES, |own| slow_guests(own, "hunt::")),
    slow("hunts-planted", &[], regressions::check_hunts),
    slow("hunts-quiet", &[], |own| {
        for suite in ["counting", "synthesis", "sched", "loader", "tools"] {
            let out = own.target.join("hunts").join(suite);
            cmd!(
                own,
                "kmatrix hunt --locked --restart --budget 2m --suite {suite} --out {out}"
            )
            .run()?;
        }
        Ok(())
    }),
    slow("projects-libbpf-rs", projects::NEEDS, |own| {
        projects::LIBBPF_RS.check(own)
    }),
    slow("projects-aya", projects::NEEDS, |own| {
        projects::AYA.check(own)
    }),
    slow("projects-cilium-ebpf", projects::NEEDS, |own| {
        projects::CILIUM.check(own)
    }),
    slow("projects-bcc", projects::NEEDS, |own| {
        projects::BCC.check(own)
    }),
    slow("projects-perf", projects::NEEDS, |own| {
        projects::PERF.check(own)
    }),
    slow("projects-kselftest", projects::NEEDS, |own| {
        projects::KSELFTEST.check(own)
    }),
    slow("ecosystem", ecosystem::NEEDS, ecosystem::check),
    slow(
        "ecosystem-architectures",
        &[S390X, PPC64LE, RISCV64],
        ecosystem::check_architectures,
    ),
    slow("installs", root::NEEDS, dist::check_installs),
    slow("proxy", root::NEEDS, proxy::check),
    slow("hosts-11", root::NEEDS, |own| hosts::DEBIAN_11.check(own)),
    slow("hosts-12", root::NEEDS, |own| hosts::DEBIAN_12.check(own)),
    slow("hosts-13", root::NEEDS, |own| hosts::DEBIAN_13.check(own)),
    slow("kvm-aarch64", &[], |repository| {
        nested::AARCH64.check(repository)
    }),
    slow("kvm-x86_64", &[], |repository| {
        nested::X86_64.check(repository)
    }),
    slow("kernels-built", kernels::FOR_BUILDING, kernels::check_built),
    slow(
        "kernels-packaged",
        kernels::FOR_PACKAGING,
        kernels::check_packaged,
    ),
    slow(
        "all-regressions",
        regressions::NEEDS,
        regressions::check_all,
    ),
];

impl Args {
    fn steps(&self) -> impl Iterator<Item = &'static Step> {
        let is_chosen = |step: &&Step| {
            if self.steps.is_empty() {
                self.full || !step.is_slow
            } else {
                let group = step.name.split('-').next().filter(|_| step.is_slow);
                self.steps
                    .iter()
                    .any(|name| name == step.name || Some(&**name) == group)
            }
        };
        STEPS.iter().filter(is_chosen)
    }

    pub fn needs(&self) -> Vec<Need> {
        self.steps().flat_map(|step| step.needs).copied().collect()
    }
}

pub fn run(repository: &Repository, args: &Args) -> Result<()> {
    for Step { name, run, .. } in args.steps() {
        let started = Instant::now();
        eprintln!("=== {name}");
        run(repository).with_context(|| format!("`cargo xtask test {name}` failed"))?;
        eprintln!("=== {name} passed in {}s", started.elapsed().as_secs());
    }
    Ok(())
}

fn lint(repository: &Repository) -> Result<()> {
    cmd!(repository, "cargo fmt --all --check").run()?;
    cmd!(
        repository,
        "cargo fmt --check --manifest-path=examples/ecosystem/Cargo.toml"
    )
    .run()?;
    let scripts = cmd!(repository, "git ls-files *.sh .ci/run").read()?;
    cmd!(repository, "shellcheck").args(scripts.lines()).run()?;
    lint_python(repository)?;
    cmd!(repository, "kmatrix lock --locked").run()?;

    let clippy = |flags: &[&str]| {
        cmd!(
            repository,
            "cargo clippy --locked {flags...} -- --deny=warnings"
        )
        .run()
    };
    // `--all-targets` leaves out the guest suites, which have `test = false`, even beside `--test`.
    for targets in ["--all-targets", "--test=*"] {
        clippy(&["--workspace", "--all-features", targets])?;
        // Only bpfperf has code that is compiled for one architecture alone.
        let foreign = cross::cargo(repository, "clippy", cross::other_arch())?;
        foreign
            .args([
                "--package=bpfperf",
                "--all-features",
                targets,
                "--",
                "--deny=warnings",
            ])
            .run()?;
    }
    Ok(clippy(&[
        "--package=bpfperf",
        "--lib",
        "--no-default-features",
    ])?)
}

fn lint_python(repository: &Repository) -> Result<()> {
    let tools = repository
        .target
        .join("python")
        .join(PYTHON_LINTERS.concat());
    if !tools.exists() {
        cmd!(repository, "python3 -m pip install --quiet --no-compile --only-binary=:all: --target {tools} {PYTHON_LINTERS...}").run()?;
    }
    let files = cmd!(repository, "git ls-files *.py *.pyi").read()?;
    for tool in [
        "ruff format --check --no-cache",
        "ruff check --no-cache",
        "mypy --strict --cache-dir=/dev/null",
    ] {
        // The module's tests have no annotations.
        let is_checked =
            |file: &&str| !tool.starts_with("mypy") || !file.starts_with("python/tests/");
        let python = cmd!(repository, "python3 -m")
            .args(tool.split(' '))
            .args(files.lines().filter(is_checked));
        python.env("PYTHONPATH", &tools).run()?;
    }
    Ok(())
}

fn slow_guests(repository: &Repository, filters: &str) -> Result<()> {
    Ok(slow_tests(repository, filters).run()?)
}

/// kmatrix's tests that take too long for every run.
pub fn slow_tests<'a>(repository: &'a Repository, filters: &str) -> Cmd<'a> {
    let cargo = cmd!(
        repository,
        "cargo test --locked --package=kmatrix --test=guests -- --ignored"
    );
    cargo.args(filters.split(' '))
}

fn matrix(repository: &Repository, profile: &str) -> Result<()> {
    Ok(cmd!(repository, "kmatrix matrix --locked --profile {profile}").run()?)
}
