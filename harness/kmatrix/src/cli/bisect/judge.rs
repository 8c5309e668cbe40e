//! The judge of a search: a suite, some of its tests or a command, in one cell.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use crate::bisect::reading::COMMAND;
use crate::cli::flags::Setup;
use crate::config::{
    Axes, DEFAULT_KERNEL, DEFAULT_PROFILE, DEFAULT_TOPOLOGY, Launcher, List, Named, Project, Skips,
    Span, Suite, Text,
};
use crate::error::usage;
use crate::plan::{Cell, Plan, Selection};
use crate::runner::{Filter, Lab};

#[derive(Args)]
#[command(next_help_heading = "Judge")]
pub struct JudgeArgs {
    /// Only tests with this in their `SUITE::TEST` name; * and ? are wildcards
    #[arg(conflicts_with = "command")]
    filter: Option<String>,
    /// Match the filter against whole names
    #[arg(long, requires = "filter")]
    exact: bool,
    /// The suite in matrix.yaml
    #[arg(long, short, value_delimiter = ',', conflicts_with = "command")]
    suite: Vec<String>,
    /// The profile in matrix.yaml that has the cell [default: default]
    #[arg(long, short, conflicts_with = "command")]
    profile: Option<String>,
    /// Run each test N times; one failure makes the step bad
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub repeat: u32,
    /// A file or folder for the command [default: among a project's commits, the current folder]
    #[arg(long, short, value_name = "PATH", requires = "command")]
    copy: Vec<PathBuf>,
    /// A Debian package for the command, as NAME or RELEASE/NAME
    #[arg(long, value_delimiter = ',', requires = "command")]
    package: Vec<String>,
    /// A test that takes longer is bad [default: the suite's, or else 2m]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// A command to run in the guest instead of a suite: 0 is good, 77 and 125 skip, the rest is bad
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
}

impl JudgeArgs {
    pub fn project(&self, file: Option<&Path>) -> Result<Project> {
        if !self.command.is_empty() {
            Project::open_or_built_in(file)
        } else if self.suite.is_empty() && self.filter.is_none() {
            Err(usage!(
                "name the judge: --suite SUITE, a filter such as SUITE::TEST, or -- COMMAND"
            ))
        } else {
            Project::open(file)
        }
    }

    pub fn filter(&self) -> Filter {
        match self.filter.clone() {
            Some(name) if self.exact => Filter::Exact(name),
            Some(part) => Filter::Part(part),
            None => Filter::All,
        }
    }

    /// Of the cells that the flags leave, takes the nearest to the one that `kmatrix run` uses.
    pub fn plan(&self, setup: Setup, varies_kernel: bool) -> Result<(Lab, Cell)> {
        let Setup {
            mut lab,
            mut selection,
            ..
        } = setup;
        check_is_one_cell(&selection)?;
        let config = &mut lab.project.config;
        if self.command.is_empty() {
            selection.profile.clone_from(&self.profile);
            selection.suites.clone_from(&self.suite);
            let filter = self.filter();
            let named = filter
                .suite()
                .filter(|name| config.suites.get(name).is_some());
            if selection.suites.is_empty() {
                selection.suites.extend(named.map(String::from));
            }
        } else {
            config.suites = Named(vec![(COMMAND.into(), self.command_suite(varies_kernel))]);
            config.profiles = Named(vec![(DEFAULT_PROFILE.into(), vec![Axes::default()])]);
            config.expect.clear();
            lab.project.folder = std::env::current_dir()?;
        }
        for (_, suite) in &mut config.suites.0 {
            suite.timeout = self.timeout.or(suite.timeout);
        }
        let cells = Plan::new(config, &selection)?.cells.into_iter();
        let strangeness = |Cell { id, .. }: &Cell| {
            [
                id.launcher != Launcher::Qemu,
                id.icount,
                !id.arch.is_host(),
                id.topology != DEFAULT_TOPOLOGY,
                id.kernel != DEFAULT_KERNEL,
            ]
        };
        let cell = cells
            .filter(|cell| !cell.suites.is_empty())
            .min_by_key(strangeness);
        let cell = cell.ok_or_else(|| usage!("no chosen cell has a suite to run"))?;
        Ok((lab, cell))
    }

    fn command_suite(&self, varies_kernel: bool) -> Suite {
        let mut files = self.copy.clone();
        if files.is_empty() && !varies_kernel {
            files.push(".".into());
        }
        Suite {
            command: Some(self.command.iter().cloned().map(Text).collect()),
            files: List(files),
            packages: List(self.package.clone()),
            skips: Skips::Allow,
            ..Suite::default()
        }
    }
}

fn check_is_one_cell(selection: &Selection) -> Result<()> {
    let counts = [
        ("--kernel", selection.kernels.len()),
        ("--arch", selection.arches.len()),
        ("--topology", selection.topologies.len()),
        ("--launcher", selection.launchers.len()),
        ("--cell", selection.cells.len()),
    ];
    match counts.into_iter().find(|&(_, count)| count > 1) {
        Some(("--kernel", _)) => Err(usage!("to search among kernels, write --kernels")),
        Some((flag, _)) => Err(usage!("a search has one cell, so {flag} takes one value")),
        None => Ok(()),
    }
}
