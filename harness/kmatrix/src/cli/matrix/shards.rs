//! The flags that split a plan, and the mark by which its shards know each other.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sha2::{Digest, Sha256};

use crate::config::Config;
use crate::plan::Cell;
use crate::plan::shard::{self, Load, Share};
use crate::results::{CellResult, Results, Shard};
use crate::runner;
use crate::verdict::Outcome;

#[derive(Args)]
#[command(next_help_heading = "Shards")]
pub struct ShardFlags {
    /// Only the Ith of N parts of the plan; `kmatrix report` merges them
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Share>,
    /// Balance the shards by the times in these earlier results
    #[arg(long, value_name = "DIR")]
    timings: Option<PathBuf>,
    /// Give each shard one architecture, so that it can run on a host of that kind
    #[arg(long)]
    by_arch: bool,
}

impl ShardFlags {
    /// Each cell's shard, from 1.
    pub fn split(&self, cells: &[Cell], count: usize) -> Result<Vec<usize>> {
        let earlier = self
            .timings
            .as_deref()
            .map(Results::read)
            .transpose()?
            .unwrap_or_default();
        // A cell that could not run was quick for no lasting reason.
        let ran = |cell: &&CellResult| {
            cell.seconds > 0.0 && cell.failures().all(|test| test.outcome != Outcome::Error)
        };
        let load = |cell: &Cell| Load {
            arch: cell.id.arch,
            guess: runner::weight(cell) as u64,
            measured_milliseconds: (earlier.cells.iter().filter(ran))
                .find(|old| old.place() == cell.id)
                .and_then(|old| std::time::Duration::try_from_secs_f64(old.seconds).ok())
                .and_then(|time| time.as_millis().try_into().ok()),
        };
        Ok(shard::split(
            &cells.iter().map(load).collect::<Vec<_>>(),
            count,
            self.by_arch,
        ))
    }

    /// Keeps this shard's cells. `settings` is whatever else all the shards must agree on.
    pub fn keep_own(
        &self,
        cells: &mut Vec<Cell>,
        config: &Config,
        settings: &str,
    ) -> Result<Option<Shard>> {
        let Some(Share { index, count }) = self.shard else {
            return Ok(None);
        };
        let shards = self.split(cells, count)?;
        // Nothing here has a path of the host in it. Kernels are compared by their pins.
        let Config {
            suites,
            expect,
            allow_splats,
            tolerances,
            guests,
            ..
        } = config;
        // The last entry is that of the flags, which may differ by machine.
        let guests = guests.split_last().map(|(_, from_file)| from_file);
        let machines: Vec<_> = cells
            .iter()
            .map(|cell| (&cell.id, &cell.cpus, &cell.suites))
            .collect();
        let plan = (
            env!("CARGO_PKG_VERSION"),
            settings,
            &shards,
            machines,
            suites,
            expect,
            allow_splats,
            tolerances,
            guests,
        );
        let shard = Shard {
            index,
            count,
            plan: hex::encode(Sha256::digest(format!("{plan:?}"))),
            cells: cells.iter().map(|cell| cell.id.to_string()).collect(),
        };
        let mut shards = shards.into_iter();
        cells.retain(|_| shards.next() == Some(index));
        Ok(Some(shard))
    }
}
