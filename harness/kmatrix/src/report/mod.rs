//! Results, for people and for other programs.

pub mod compare;
mod coverage;
mod explain;
pub mod failures;

mod grid;
mod html;
pub mod hunt;
mod junit;
mod logs;
mod markdown;
pub mod terminal;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use compare::Changes;
pub use logs::Logs;

use kmatrix_engine::{HTML_FILE, JUNIT_FILE, LCOV_FILE, replace_file, replace_with};
use kmatrix_model::keywords;
use kmatrix_model::results::{self, Results, Stage, TestResult, status};
use kmatrix_model::verdict::Outcome;

keywords!(Rendering "format" {
    Text = "text",
    Html = "html",
    Junit = "junit",
    Markdown = "markdown",
    Json = "json",
});

pub struct Report<'a> {
    pub results: &'a Results,
    /// From an earlier run, if it is compared with one.
    pub changes: Option<&'a [Changes]>,
    pub logs: Logs,
}

impl<'a> Report<'a> {
    pub fn of_folder(results: &'a Results, folder: &Path) -> Self {
        Self {
            results,
            changes: None,
            logs: Logs::new([folder]),
        }
    }

    pub fn render(&self, rendering: Rendering) -> Result<String> {
        let mut text = Vec::new();
        self.write(rendering, &mut text)?;
        Ok(String::from_utf8(text)?)
    }

    fn write(&self, rendering: Rendering, out: &mut dyn Write) -> Result<()> {
        let Self {
            results, changes, ..
        } = *self;
        let text = match rendering {
            Rendering::Text => terminal::summary(results, changes),
            Rendering::Markdown => markdown::summary(results, changes),
            Rendering::Html => html::page(self),
            Rendering::Junit => return Ok(junit::write(results, out)?),
            Rendering::Json => return results.write(out),
        };
        Ok(out.write_all(text.as_bytes())?)
    }

    pub fn save(&self, rendering: Rendering, path: &Path) -> Result<()> {
        replace_with(path, 0o666, |out| self.write(rendering, out))
    }

    /// Writes the files that are made from results.json.
    pub fn write_renderings(&self, folder: &Path) -> Result<()> {
        let coverage = self.results.coverage();
        if !coverage.is_empty() {
            replace_file(&folder.join(LCOV_FILE), coverage.to_lcov().as_bytes())?;
        }
        self.save(Rendering::Junit, &folder.join(JUNIT_FILE))?;
        self.save(Rendering::Html, &folder.join(HTML_FILE))
    }
}

/// Says where a folder's files are.
pub fn pointers(folder: &Path) -> String {
    let [results, page] = [results::FILE, HTML_FILE].map(|name| folder.join(name));
    format!(
        "Report:  {}\nResults: {}\n",
        page.display(),
        results.display()
    )
}

/// Such as `3 cells`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A whole run in a few words.
fn verdict(results: &Results) -> String {
    let count = |is_counted: fn(&TestResult) -> bool| {
        (results.cells.iter())
            .filter(|cell| cell.failures().any(is_counted))
            .count()
    };
    let failed = count(|test| test.stage != Some(Stage::NotRun));
    let not_run = count(|test| test.stage == Some(Stage::NotRun));
    let cells = counted(results.cells.len(), "cell");
    let verdict = match (failed, not_run) {
        _ if results.exit_status(false) == status::USAGE => "no test ran".into(),
        (0, 0) => format!("all as expected in {cells}"),
        (_, 0) => format!("{failed} of {cells} failed"),
        (0, _) => format!("{not_run} of {cells} not run"),
        _ => format!("{failed} of {cells} failed, {not_run} not run"),
    };
    match &results.shard {
        Some(shard) => format!("{verdict} (shard {}/{})", shard.index, shard.count),
        None => verdict,
    }
}

fn totals(results: &Results) -> String {
    format!(
        "{} in {}, {:.1}s",
        tally(results.tests().map(|(_, test)| test)),
        counted(results.cells.len(), "cell"),
        results.seconds
    )
}

/// Names the failures outside what a run chose, if there are any.
fn outstanding(results: &Results) -> Option<String> {
    let cells = results.outstanding.iter();
    let names: Vec<_> = cells
        .flat_map(|cell| {
            cell.tests
                .iter()
                .map(|test| format!("{} in {}", test.full_name(), cell.id))
        })
        .collect();
    (!names.is_empty()).then(|| {
        format!(
            "Still failing, outside what this run chose: {}",
            failures::some_of(names.into_iter(), 10)
        )
    })
}

/// Such as `12 pass, 1 skip`.
pub fn tally<'a>(tests: impl IntoIterator<Item = &'a TestResult>) -> String {
    let mut counts = BTreeMap::<Outcome, usize>::new();
    let mut reused = 0;
    for test in tests {
        reused += usize::from(test.reused.is_some());
        *counts.entry(test.outcome).or_default() += 1;
    }
    let parts: Vec<_> = counts
        .iter()
        .map(|(outcome, count)| format!("{count} {outcome}"))
        .collect();
    if parts.is_empty() {
        "no tests".into()
    } else if reused > 0 {
        format!("{} ({reused} reused)", parts.join(", "))
    } else {
        parts.join(", ")
    }
}
