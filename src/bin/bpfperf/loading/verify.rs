//! `bpfperf verify`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use bpfperf::loader::{Effort, Object, Verdict, Verification};

use super::{CompileFlags, target};
use crate::recording::output::append_to;

#[derive(clap::Args)]
pub struct Verify {
    /// BPF objects, or .c files to compile
    #[arg(required = true, value_name = "OBJECT")]
    files: Vec<PathBuf>,
    #[arg(long, help = target::HELP)]
    target: Option<String>,
    /// Attach PROGRAM to FUNCTION, not to the one in its section name (repeatable)
    #[arg(long, value_name = "PROGRAM=FUNCTION", value_parser = assignment)]
    function: Vec<(String, String)>,
    /// Print the verifier's full log for every program
    #[arg(long)]
    log: bool,
    /// Print a row of CSV for each program, in place of TAP
    #[arg(long, conflicts_with = "log")]
    csv: bool,
    /// Append `NAME VALUE` lines with the verifier's figures to FILE
    #[arg(long, value_name = "FILE", env = "KMATRIX_METRICS")]
    metrics: Option<PathBuf>,
    #[command(flatten)]
    compile: CompileFlags,
}

fn assignment(text: &str) -> anyhow::Result<(String, String)> {
    let (program, function) = text.split_once('=').context("expected PROGRAM=FUNCTION")?;
    Ok((program.trim().to_owned(), function.trim().to_owned()))
}

impl Verify {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let compiler = self.compile.compiler(&self.files)?;
        let target = self.target.as_ref();
        let target = target
            .map(|text| target::open(text, &self.compile.plain_compiler()))
            .transpose()?;
        let metrics = self.metrics.as_deref().map(append_to).transpose()?;
        let (mut tests, mut failed) = (0, false);
        let mut csv = self.csv.then(|| csv::Writer::from_writer(io::stdout()));
        match &mut csv {
            Some(csv) => csv.write_record(COLUMNS)?,
            None => writeln!(io::stdout(), "TAP version 13")?,
        }
        let mut report = |file: &str, result: Result<&Verification, &str>| -> anyhow::Result<()> {
            let row = Row::new(file, result);
            (tests, failed) = (tests + 1, failed || row.verdict == FAILURE);
            if let (Some(mut file), Some(effort)) = (metrics.as_ref(), row.effort) {
                let (
                    name,
                    Effort {
                        instructions,
                        states,
                        ..
                    },
                ) = (row.name(), effort);
                writeln!(
                    file,
                    "{name}.instructions {instructions}\n{name}.states {states}"
                )?;
            }
            match &mut csv {
                Some(csv) => Ok(csv.write_record(row.fields())?),
                None => Ok(row.print_tap(tests, result.ok())?),
            }
        };
        let mut unused: Vec<_> = self.function.iter().map(|(program, _)| program).collect();
        for file in &self.files {
            let label = self.label(file);
            let mut object = match Object::open_with(file, &compiler) {
                Ok(object) => object,
                Err(error) => {
                    report(&label, Err(&format!("{:#}", anyhow::Error::new(error))))?;
                    continue;
                }
            };
            if let Some(target) = &target {
                object.set_target(target.try_clone()?)?;
            }
            for (program, function) in &self.function {
                if object.set_function(program, function).is_ok() {
                    unused.retain(|&name| name != program);
                }
            }
            for result in object.verify(self.log)? {
                report(&label, Ok(&result))?;
            }
        }
        match &mut csv {
            Some(csv) => csv.flush()?,
            None => writeln!(io::stdout(), "1..{tests}")?,
        }
        anyhow::ensure!(
            unused.is_empty(),
            "--function: no object has a program {}",
            unused[0]
        );
        Ok(u8::from(failed).into())
    }

    /// The file's name, or its whole path if another file has the same name.
    fn label(&self, file: &Path) -> String {
        let namesakes = self
            .files
            .iter()
            .filter(|other| other.file_name() == file.file_name());
        match file.file_name() {
            Some(name) if namesakes.count() == 1 => name.display().to_string(),
            _ => file.display().to_string(),
        }
    }
}

/// The names and the verdicts are veristat's.
const COLUMNS: [&str; 7] = [
    "file_name",
    "prog_name",
    "verdict",
    "total_insns",
    "total_states",
    "peak_states",
    "message",
];
const FAILURE: &str = "failure";
const SKIPPED: &str = "skipped";

/// The result for a program, or for a file that cannot be opened.
struct Row<'a> {
    file: &'a str,
    program: &'a str,
    verdict: &'static str,
    effort: Option<Effort>,
    message: &'a str,
}

impl<'a> Row<'a> {
    fn new(file: &'a str, result: Result<&'a Verification, &'a str>) -> Self {
        let (verdict, message) = match result.map(|own| &own.verdict) {
            Ok(Verdict::Accepted) => ("success", ""),
            Ok(Verdict::NeedsTarget) => (
                SKIPPED,
                "needs a target program (--target) or a function (--function)",
            ),
            Ok(Verdict::Refused(reason)) => (FAILURE, &**reason),
            Ok(other) => unreachable!("the library is of the same version: {other:?}"),
            Err(reason) => (FAILURE, reason),
        };
        let (program, effort) = result.map_or(("", None), |own| (&*own.program, own.effort));
        Self {
            file,
            program,
            verdict,
            effort,
            message,
        }
    }

    /// One word, so that it can name a metric, and nothing that TAP would read as a directive.
    fn name(&self) -> String {
        let joint = if self.program.is_empty() { "" } else { "/" };
        let is_unfit = |c: char| c.is_whitespace() || c.is_control() || c == '#' || c == '\\';
        [self.file, joint, self.program]
            .concat()
            .replace(is_unfit, "_")
    }

    fn fields(&self) -> Vec<String> {
        let effort = self
            .effort
            .map(|own| [own.instructions, own.states, own.peak_states].map(|n| n.to_string()));
        let names = [self.file, self.program, self.verdict].map(text_cell);
        [
            &names[..],
            &effort.unwrap_or_default(),
            &[text_cell(self.message)],
        ]
        .concat()
    }

    /// One test in the Test Anything Protocol.
    fn print_tap(&self, number: usize, details: Option<&Verification>) -> io::Result<()> {
        let (name, message) = (self.name(), self.message);
        match self.verdict {
            SKIPPED => return writeln!(io::stdout(), "ok {number} - {name} # SKIP {message}"),
            FAILURE => writeln!(io::stdout(), "not ok {number} - {name}"),
            _ => writeln!(io::stdout(), "ok {number} - {name}"),
        }?;
        let Some(details) = details else {
            return comment(message);
        };
        comment(&if self.verdict == FAILURE {
            format!("refused: {message}")
        } else {
            "accepted".to_owned()
        })?;
        if let Some(Effort {
            instructions,
            states,
            peak_states,
            ..
        }) = self.effort
        {
            comment(&format!(
                "verified {instructions} instructions, {states} states (peak {peak_states})"
            ))?;
        }
        if let Some(why) = &details.missing_hook {
            comment(&format!("warning: it cannot be attached: {why}"))?;
        }
        comment(&details.log)
    }
}

/// A spreadsheet would run a cell that starts as a formula does.
fn text_cell(text: &str) -> String {
    let guard = if text.starts_with(['=', '+', '-', '@']) {
        "'"
    } else {
        ""
    };
    format!("{guard}{}", text.replace(char::is_control, " "))
}

fn comment(text: &str) -> io::Result<()> {
    // The log quotes the program's source, which could hold anything.
    let mut lines = text.lines().map(|line| line.replace(char::is_control, " "));
    lines.try_for_each(|line| writeln!(io::stdout(), "# {line}"))
}
