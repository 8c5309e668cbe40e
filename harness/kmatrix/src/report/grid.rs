//! The cells as a table: a row for each kernel and architecture, a column for each topology.

use kmatrix_model::results::{CellResult, Results, Stage};

pub struct Grid<'a> {
    /// The first cell of each column.
    pub columns: Vec<&'a CellResult>,
    /// The first cell of each row.
    pub rows: Vec<&'a CellResult>,
    results: &'a Results,
}

/// A cell's column: its topology and any suffix.
pub fn column(cell: &CellResult) -> &str {
    cell.id.splitn(3, '/').nth(2).unwrap_or(&cell.topology)
}

fn share_row(one: &CellResult, other: &CellResult) -> bool {
    one.kernel == other.kernel && one.arch == other.arch
}

/// Such as `ok 12` or `FAIL 1/12`.
pub fn state(cell: &CellResult) -> String {
    let bad: Vec<_> = cell.failures().collect();
    let reused = cell
        .tests
        .iter()
        .filter(|test| test.reused.is_some())
        .count();
    match bad.iter().map(|test| test.outcome).min() {
        _ if bad.iter().any(|test| test.stage == Some(Stage::NotRun)) => "NOT RUN".into(),
        Some(outcome) => format!(
            "{} {}/{}",
            outcome.to_string().to_uppercase(),
            bad.len(),
            cell.tests.len()
        ),
        None if cell.tests.is_empty() => "no tests".into(),
        None if reused == cell.tests.len() => format!("reused {}", cell.tests.len()),
        None if reused > 0 => format!("ok {} ({reused} reused)", cell.tests.len()),
        None => format!("ok {}", cell.tests.len()),
    }
}

impl<'a> Grid<'a> {
    pub fn new(results: &'a Results) -> Self {
        let (mut columns, mut rows) = (Vec::<&CellResult>::new(), Vec::<&CellResult>::new());
        for cell in &results.cells {
            if !columns.iter().any(|first| column(first) == column(cell)) {
                columns.push(cell);
            }
            if !rows.iter().any(|first| share_row(first, cell)) {
                rows.push(cell);
            }
        }
        Self {
            columns,
            rows,
            results,
        }
    }

    pub fn cells(&self, row: &CellResult) -> impl Iterator<Item = Option<&'a CellResult>> {
        self.columns.iter().map(move |first| {
            (self.results.cells.iter())
                .find(|cell| share_row(cell, row) && column(cell) == column(first))
        })
    }

    /// As text, with a row of headings.
    pub fn table(&self) -> Vec<Vec<String>> {
        let headings = ["kernel", "arch"]
            .into_iter()
            .chain(self.columns.iter().map(|cell| column(cell)));
        let mut table = vec![headings.map(String::from).collect()];
        for row in &self.rows {
            let states = self.cells(row).map(|cell| cell.map_or("-".into(), state));
            table.push(
                [row.kernel.clone(), row.arch.to_string()]
                    .into_iter()
                    .chain(states)
                    .collect(),
            );
        }
        table
    }
}
