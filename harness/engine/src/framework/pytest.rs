//! `pytest` suites: a project's pytest and unittest tests, under the guest's Python.

use std::fs;

use anyhow::Result;
use kmatrix_model::arch::Arch;
use kmatrix_model::config::Suite;
use kmatrix_model::verdict::{Cause, Outcome, Parsed, Parser, Stream, Verdict, brief, failure_for};
use kmatrix_model::yaml::Section;

use super::{Builder, Built, Driver, Framework, Needs, Program, Test, Tests, wheel};
use crate::store::cache::{self, Kind};

const PLUGIN: &str = include_str!("kmatrix_pytest.py");
/// Starts each of the plug-in's lines.
const MARK: &str = "kmatrix-pytest: ";

/// pytest and unittest tests; one process and one result for each.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Pytest {
    /// Files and folders with tests. Default: what pytest finds by itself.
    paths: Vec<String>,
    /// More arguments for pytest, such as -k or -m with its expression.
    args: Vec<String>,
    /// The folder of a maturin project, whose abi3 wheel is built for the guest and can be imported.
    wheel: Option<String>,
    /// Debian packages with the libraries that the wheel links, such as libelf-dev and libelf1.
    libraries: Vec<String>,
}

impl Framework for Pytest {
    const KEY: &str = "pytest";

    fn parse(options: &Section, _: &Suite) -> Result<Result<Self, String>> {
        let own: Self = options.parse()?;
        Ok(if own.wheel.is_none() && !own.libraries.is_empty() {
            Err("`libraries` goes with `wheel`".into())
        } else {
            Ok(own)
        })
    }

    fn needs(&self, arch: Arch) -> Needs {
        Needs {
            libraries: self
                .wheel
                .as_ref()
                .map(|_| wheel::libraries(arch, &self.libraries)),
            is_compiled: self.wheel.is_some(),
            packages: &["python3-pytest"],
            sources: match self.wheel {
                None => &["*.py", "*.toml", "*.ini", "*.cfg"],
                Some(_) => &[
                    "*.py",
                    "*.toml",
                    "*.ini",
                    "*.cfg",
                    "*.rs",
                    "*.c",
                    "*.h",
                    ":!*target/*",
                ],
            },
            ..Needs::default()
        }
    }

    fn build(suites: &[(Self, &Suite)], builder: &Builder) -> Built {
        let (project, cache) = (&builder.spec.project.folder, builder.host.cache);
        let program = |(own, _): &(Self, &Suite)| {
            let plugin = cache.entry(
                Kind::Tool,
                &format!("pytest-{}", cache::key(PLUGIN)),
                |folder| Ok(fs::write(folder.join("kmatrix_pytest.py"), PLUGIN)?),
            )?;
            let plugin = plugin.join("kmatrix_pytest.py");
            let argv = vec!["python3".into(), plugin.display().to_string()];
            // Names of parameters must not depend on the order of a set.
            let mut env = vec![("PYTHONHASHSEED".into(), "0".into())];
            let build = |folder| wheel::build(builder, &project.join(folder), &own.libraries);
            let site = own
                .wheel
                .as_ref()
                .map(build)
                .transpose()?
                .map(|made| made.join("site"));
            // On the host such a project would be installed.
            let imported = site
                .clone()
                .or(Some(project.join("src")).filter(|src| src.is_dir()));
            env.extend(imported.map(|folder| ("PYTHONPATH".into(), folder.display().to_string())));
            Ok(vec![Program {
                env: env.into_iter().collect(),
                files: site.into_iter().chain([plugin]).collect(),
                sources: vec![project.clone()],
                ..Program::new(argv, project, own.clone())
            }])
        };
        suites.iter().map(program).collect()
    }
}

/// A line of the plug-in's.
#[derive(serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    /// Each test's id and file, and those of the files that failed or skipped as a whole.
    Listed {
        root: String,
        tests: Vec<(String, String)>,
    },
    Ended {
        outcome: Outcome,
        reason: String,
    },
}

fn said(line: &str) -> Option<Said> {
    serde_json::from_str(line.split_once(MARK)?.1).ok()
}

impl Driver for Pytest {
    fn tests(&self, argv: &[String]) -> Tests {
        Tests::Listed([argv, &["list".into()], &self.args, &self.paths].concat())
    }

    fn parse_listing(
        &self,
        argv: &[String],
        [stdout, _]: [&str; 2],
    ) -> Result<Vec<Test>, &'static str> {
        let Some(Said::Listed { root, tests }) = stdout.lines().rev().find_map(said) else {
            return Err("could not collect the tests");
        };
        let test = |(id, file): (String, String)| {
            // An id starts at pytest's root, which would otherwise depend on the file.
            let own = ["run".into(), id.clone(), format!("--rootdir={root}")];
            (id, [argv, &own, &self.args, &[file]].concat())
        };
        Ok(tests.into_iter().map(test).collect())
    }

    fn parser(&self) -> Option<Box<dyn Parser>> {
        Some(Box::new(Output(None)))
    }
}

struct Output(Option<Verdict>);

impl Parser for Output {
    fn line(&mut self, _: Stream, line: &str) {
        if let Some(Said::Ended { outcome, reason }) = said(line) {
            self.0 = Some(match outcome {
                Outcome::Skip => Verdict::skip(brief(&reason)),
                Outcome::Fail => Verdict::fail(Cause::Reported, brief(&reason)),
                other => Verdict::new(other, brief(&reason)),
            });
        }
    }

    fn finish(&mut self, status: Option<u8>) -> Parsed {
        let status = status.map(|status| match self.0.take() {
            Some(verdict) if status == 0 || verdict.outcome == Outcome::Fail => verdict,
            None if status == 0 => Verdict::fail(
                Cause::BrokenOutput,
                "exit status 0, but pytest did not finish the test",
            ),
            _ => failure_for(status),
        });
        Parsed {
            status,
            ..Parsed::default()
        }
    }
}
