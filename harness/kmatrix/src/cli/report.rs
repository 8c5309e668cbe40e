//! `kmatrix report`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kmatrix_engine::{folder_at, open_results, read_results};
use kmatrix_model::results::{self, Results, status};
use kmatrix_model::usage;

use crate::report::compare::compare;
use crate::report::{self, Logs, Rendering, Report};

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Result folders, or results.json files; several are merged
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// Write results.json, report.html, junit.xml and the logs to this folder
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,
    /// What to print: text, html, junit, markdown or json
    #[arg(long, default_value = "text")]
    format: Rendering,
    /// Say what changed since these earlier results
    #[arg(long, value_name = "DIR")]
    compare: Vec<PathBuf>,
    /// Let flaky tests pass the run
    #[arg(long)]
    allow_flaky: bool,
}

fn merged(paths: &[PathBuf]) -> Result<Results> {
    let read = |path: &PathBuf| Ok((path.clone(), read_results(path)?));
    results::merge(paths.iter().map(read).collect::<Result<_>>()?)
}

/// Exits as the run itself would have, so that the job that merges can be the one that gates.
pub fn run(args: &ReportArgs) -> Result<u8> {
    let is_for_programs = matches!(args.format, Rendering::Json | Rendering::Junit);
    if is_for_programs && !args.compare.is_empty() && args.out.is_none() {
        return Err(usage!(
            "{} cannot show a comparison; text, markdown and html can",
            args.format
        ));
    }
    let results = merged(&args.folders)?;
    let changes = match &args.compare[..] {
        [] => None,
        earlier => Some(compare(&merged(earlier)?, &results)),
    };
    let folders: Vec<_> = args.folders.iter().map(|path| folder_at(path)).collect();
    let report = Report {
        results: &results,
        changes: changes.as_deref(),
        logs: Logs::new(folders.iter().map(PathBuf::as_path)),
    };
    let mut text = report.render(args.format)?;
    if let Some(out) = &args.out {
        args.write(&report, out)?;
        if args.format == Rendering::Text {
            text += &report::pointers(out);
        }
    }
    crate::ui::print(&text);
    match results.exit_status(args.allow_flaky) {
        status::USAGE => Err(usage!("these results have no test")),
        status => Ok(status),
    }
}

impl ReportArgs {
    fn write(&self, report: &Report, out: &Path) -> Result<()> {
        std::fs::create_dir_all(out)?;
        let own = out.canonicalize()?;
        let is_replaced = |path: &&PathBuf| {
            (folder_at(path).canonicalize())
                .is_ok_and(|folder| folder == own || folder.starts_with(own.join(results::LOGS)))
        };
        let is_in_place = matches!(&self.folders[..], [only]
            if only.canonicalize().is_ok_and(|only| only == own || only == own.join(results::FILE)));
        let replaced = self.folders.iter().chain(&self.compare).find(is_replaced);
        if let Some(input) = replaced.filter(|_| !is_in_place) {
            return Err(usage!(
                "that would replace {}; choose a different --out",
                input.display()
            ));
        }
        let folder = open_results(out, !is_in_place)?;
        if is_in_place {
            return report.write_renderings(out);
        }
        report.save(Rendering::Json, &out.join(results::FILE))?;
        report.logs.copy_to(out)?;
        report.write_renderings(out)?;
        folder.finish_run()
    }
}
