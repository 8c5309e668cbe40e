//! `kmatrix matrix`.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use kmatrix_engine::{Error, Event, Request, read_results};
use kmatrix_model::results::{Results, status};
use kmatrix_model::search::{Judge, Reading};
use kmatrix_model::spec::TestOptions;
use kmatrix_model::text::{one_line, shell_line};

use super::flags::{Choice, FilterFlags, GuestFlags, MessageFlags, ShardFlags};
use super::signals;
use crate::progress::Progress;
use crate::report::{self, Report, compare, terminal};
use crate::ui;

/// The statuses by which `git bisect run` skips a commit, and stops.
const BISECT_SKIP: u8 = 125;
pub const BISECT_ABORT: u8 = 128;

#[derive(Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct MatrixArgs {
    #[command(flatten)]
    filter: FilterFlags,
    /// Guests at a time [default: from the cores and free memory]
    #[arg(long, short, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    jobs: Option<usize>,
    /// The folder for results and logs [default: kmatrix-results, beside matrix.yaml]
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run each test N times; differing results are flaky
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroU32>,
    /// Run a failed test up to N more times; a later pass is flaky
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Run each test pinned to each online CPU in turn
    #[arg(long)]
    each_cpu: bool,
    /// Let flaky tests pass the run
    #[arg(long)]
    allow_flaky: bool,
    /// Fail where a metric has left its tolerance in matrix.yaml, compared with these results
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// Record the lines that Rust and Go tests run, in lcov.info and in the report
    #[arg(long)]
    coverage: bool,
    /// Exit as `git bisect run` expects: 0 good, 1 bad, 125 unbuildable or test absent, 128 stop
    #[arg(long)]
    git_bisect: bool,
    /// Only what failed or did not run, in the output folder's results or those of --from
    #[arg(long, conflicts_with = "profile")]
    failed: bool,
    /// Reuse a suite's last clean results wherever nothing that shaped them has changed
    #[arg(long, conflicts_with_all = ["coverage", "failed", "from", "repeat"])]
    changed: bool,
    /// Run the cells of these results again, with the same kernels and packages
    #[arg(long, value_name = "RESULTS", conflicts_with = "profile")]
    from: Option<PathBuf>,
    #[command(flatten)]
    messages: MessageFlags,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    guests: GuestFlags,
    #[command(flatten)]
    split: ShardFlags,
}

pub fn run(args: &MatrixArgs) -> Result<u8> {
    if args.git_bisect {
        // A panic's own status, 101, would blame the commit.
        let judged = std::panic::catch_unwind(|| args.judge_commit());
        return Ok(judged.unwrap_or(Ok(BISECT_ABORT)).unwrap_or_else(|error| {
            ui::note(format_args!("{error:#}"));
            if matches!(error.into(), Error::Untestable(_)) {
                BISECT_SKIP
            } else {
                BISECT_ABORT
            }
        }));
    }
    Ok(
        match args
            .run()?
            .map(|results| results.exit_status(args.allow_flaky))
        {
            Some(status::USAGE) => {
                ui::note("this shard has no test; merging fails if the others have none either");
                status::AS_EXPECTED
            }
            status => status.unwrap_or(status::AS_EXPECTED),
        },
    )
}

impl MatrixArgs {
    fn judge_commit(&self) -> Result<u8> {
        let Some(results) = self.run()? else {
            return Ok(status::AS_EXPECTED);
        };
        let judge = Judge {
            allows_flaky: self.allow_flaky,
            ..Judge::default()
        };
        Ok(
            match Reading::of(results.tests().map(|(_, test)| test), &judge)? {
                Reading::Good => status::AS_EXPECTED,
                Reading::Skip { .. } => BISECT_SKIP,
                _ => status::TEST_FAILED,
            },
        )
    }

    fn request(&self) -> Request {
        let rerun_command = format!(
            "{} matrix {}",
            super::program(),
            shell_line(self.choice.files.words())
        );
        Request {
            guests: self.guests.options(),
            tests: TestOptions {
                filter: self.filter.filter(),
                repeat: self.repeat,
                retries: self.retries,
                each_cpu: self.each_cpu,
                coverage: self.coverage,
                ..TestOptions::default()
            },
            baseline: self.baseline.clone(),
            from: self.from.clone(),
            only_failed: self.failed,
            only_changed: self.changed,
            split: self.split.split(),
            out: self.out.clone(),
            jobs: self.jobs,
            rerun_command: rerun_command.trim_end().into(),
            ..self.choice.request()
        }
    }

    /// There are no results if failures were to run again, and there were none.
    fn run(&self) -> Result<Option<Results>> {
        let (engine, project) = self.choice.files.open(true)?;
        let cancel =
            signals::catch(|| ui::note("interrupted; unfinished cells are marked as not run"))?;
        let (mut progress, mut written) = (Progress::default(), Ok(()));
        let mut on_event = |event: Event| {
            progress.show_cells(event);
            if let Event::RunStarted { out, results } | Event::RunFinished { out, results } = event
            {
                written = Report::of_folder(results, out).write_renderings(out);
            }
            self.messages.print(&event, || match event {
                Event::RunFinished { out, results } => {
                    terminal::summary(results, None) + &report::pointers(out)
                }
                _ => String::new(),
            });
        };
        let spec = engine.resolve(&project, &self.request(), &cancel, &mut on_event)?;
        if spec.cells.is_empty() && spec.shard.is_none() {
            ui::note("nothing failed in that run");
            return Ok(None);
        }
        let replayed = self.from.as_deref().map(read_results).transpose()?;
        let results = engine.run(&spec, &cancel, on_event)?;
        written?;
        if spec.baseline.path.is_some() {
            ui::note(format_args!(
                "metrics with a tolerance: {} in the baseline, {} more outside this run's flags, {} new",
                spec.baseline.chosen,
                spec.baseline.left_out,
                spec.baseline.count_new(&spec.project.config, &results)
            ));
        }
        for line in replayed
            .iter()
            .flat_map(|old| compare::differences(old, &results))
        {
            ui::note(one_line(&line));
        }
        Ok(Some(results))
    }
}
