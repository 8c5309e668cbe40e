//! The checks of reports and CI files that need outside tools.

pub mod browser;
mod page;
mod workflow;

use anyhow::{Context, Result};

use crate::repository::Repository;
use crate::setup::Need;

/// Prints its path. Fedora has it under the second name.
const CHROMIUM: &str = "command -v chromium || command -v chromium-browser";
pub const NEEDS: &[Need] = &[Need(&["sh", "-c", CHROMIUM], ["chromium"; 3])];

pub fn check(repository: &Repository) -> Result<()> {
    page::check(repository).context("report.html")?;
    workflow::lint(repository)?;
    workflow::rehearse(repository).context("the action's steps")
}
