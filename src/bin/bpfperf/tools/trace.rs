//! `bpfperf trace`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bpfperf::tools::trace::{Call, Filter, SocketAddress, Tracer, Value};
use serde_json::{Value as Json, json};

use super::common::{self, Buffer, Common, Tasks, nanoseconds};
use super::trace_summary::Summary;
use crate::recording::output::{JSON_FORMAT, Thousandths, append_to, printable};

#[derive(clap::Args)]
#[command(mut_arg("tid", |tid| tid.short('t')))]
#[command(mut_arg("output", |output| output.help("Print to FILE, not to standard error")))]
pub struct Arguments {
    /// Only these calls, such as 'open*,connect'; or with ! in front, all but these
    #[arg(short, long, value_name = "CALLS", visible_alias = "expr")]
    event: Vec<String>,
    /// Only calls that fail
    #[arg(long)]
    failure: bool,
    /// Only calls that take MS milliseconds or more
    #[arg(long, value_name = "MS", value_parser = milliseconds)]
    duration: Option<Duration>,
    /// Show only each thread's totals for each call
    #[arg(short, long)]
    summary: bool,
    /// Show those totals after the calls
    #[arg(short = 'S', long)]
    with_summary: bool,
    /// Leave out these processes, such as the one that shows the output
    #[arg(long, value_name = "PIDS", value_delimiter = ',')]
    filter_pids: Vec<u32>,
    #[command(flatten)]
    buffer: Buffer,
    #[command(flatten)]
    tasks: Tasks,
    #[command(flatten)]
    common: Common,
}

fn milliseconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse::<f64>()? / 1e3)?)
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let mut run = self.common.prepare(&self.tasks)?;
        self.buffer.apply(&mut run.options);
        // On standard error, a remark would be a line among the JSON.
        let is_quiet = self.common.json && self.common.output.is_none();
        run.is_quiet = is_quiet;
        let tracer = Tracer::start(&self.filter(), &run.options)?;
        let warning = tracer.warning();
        let (out, mut earlier) = self.open_output()?;
        let mut out = BufWriter::with_capacity(64 << 10, out);
        let mut summary = (self.summary || self.with_summary).then(Summary::default);
        let mut take = |out: &mut BufWriter<_>, call: &Call| {
            if let Some(summary) = &mut summary {
                summary.add(call);
            }
            if self.summary {
                Ok(())
            } else {
                self.print(out, call)
            }
        };
        let poll = &mut |tracer: &mut Tracer| {
            earlier.take().map(|file| file.set_len(0)).transpose()?;
            (tracer.poll()).try_for_each(|call| take(&mut out, &call))?;
            Ok(out.flush()?)
        };
        let ((calls, losses), status) = run.watch(tracer, Some(poll), Tracer::finish)?;
        (calls.iter()).try_for_each(|call| take(&mut out, call))?;
        let json = || {
            let mut report = json!({ "warnings": warning.as_slice() });
            if let Some(summary) = &summary {
                report["summary"] = summary.to_json();
            }
            report
        };
        let text = |out: &mut dyn Write| {
            summary.iter().try_for_each(|summary| summary.print(out))?;
            Ok(warning.map_or(Ok(()), |w| writeln!(out, "# warning: {w}"))?)
        };
        (self.common).print(&mut out, ("trace", losses), json, text)?;
        out.flush()?;
        if !is_quiet {
            common::warn(losses, true);
        }
        Ok(status)
    }

    fn filter(&self) -> Filter {
        let mut filter = Filter::default();
        filter.ignored_pids.clone_from(&self.filter_pids);
        for list in &self.event {
            let (names, list) = match list.strip_prefix('!') {
                Some(list) => (&mut filter.except, list),
                None => (&mut filter.only, &**list),
            };
            names.extend(list.split(',').map(str::to_owned));
        }
        filter
    }

    /// The output, and a file that is to be emptied once the command has really started.
    fn open_output(&self) -> Result<(Box<dyn Write>, Option<File>)> {
        let path = match &self.common.output {
            None => return Ok((Box::new(io::stderr()), None)),
            Some(path) if path == Path::new("-") => return Ok((Box::new(io::stdout()), None)),
            Some(path) => path,
        };
        let file = append_to(path)?;
        let earlier = file.metadata()?.is_file().then(|| file.try_clone());
        Ok((Box::new(file), earlier.transpose()?))
    }

    fn print(&self, out: &mut impl Write, call: &Call) -> Result<()> {
        // One that is unfinished may be the longest of all.
        let is_unfinished = call.entry_seen && call.duration.is_none();
        let is_short = !is_unfinished && call.duration < self.duration;
        let got_a_signal = !call.entry_seen && call.result.is_none();
        if self.failure && call.error().is_none() && !got_a_signal || is_short {
            return Ok(());
        }
        if self.common.json {
            return Ok(writeln!(out, "{}", call_json(call))?);
        }
        let milliseconds = |time| Thousandths(nanoseconds(time) / 1000);
        write!(out, "{:10} ", milliseconds(call.time))?;
        match call.duration {
            Some(duration) => write!(out, "({:7} ms)", milliseconds(duration))?,
            None => write!(out, "({:10})", "")?,
        }
        let (name, tid) = (printable(&call.thread.name), call.thread.tid);
        let abi = if call.is_32_bit { " [32-bit]" } else { "" };
        Ok(writeln!(out, ": {name}/{tid} {call}{abi}")?)
    }
}

fn call_json(call: &Call) -> Json {
    let arguments = call.arguments.iter();
    let arguments = arguments.map(|a| json!({ "name": a.name, "value": value_json(&a.value) }));
    json!({
        "format": JSON_FORMAT,
        "syscall": call.name,
        "is_32_bit": call.is_32_bit,
        "entry_seen": call.entry_seen,
        "thread": call.thread,
        "cpu": call.cpu.get(),
        "time_ns": nanoseconds(call.time),
        "duration_ns": call.duration.map(nanoseconds),
        "arguments": arguments.collect::<Json>(),
        "result": call.result,
        "error": call.error(),
    })
}

/// A string, or the bytes where they are not UTF-8.
fn text_json(text: &OsStr) -> Json {
    text.to_str()
        .map_or_else(|| text.as_bytes().into(), Json::from)
}

fn value_json(value: &Value) -> Json {
    match value {
        Value::Signed(number) => json!(number),
        Value::Unsigned(number) | Value::Hex(number) => json!(number),
        Value::Mode(mode) => json!(mode),
        Value::Text(text) => text_json(text),
        Value::LongText(start) => json!({ "starts_with": text_json(start) }),
        Value::SocketAddress(SocketAddress::Internet(address)) => json!({
            "family": if address.is_ipv4() { "inet" } else { "inet6" },
            "address": address.ip().to_string(),
            "port": address.port(),
        }),
        Value::SocketAddress(SocketAddress::Path(path)) => {
            json!({ "family": "unix", "path": text_json(path) })
        }
        Value::SocketAddress(SocketAddress::Abstract(name)) => {
            json!({ "family": "unix", "abstract": text_json(name) })
        }
        Value::SocketAddress(SocketAddress::Other { family }) => json!({ "family": family }),
        Value::EventAttr(attr) => json!(attr),
        Value::Time {
            seconds,
            nanoseconds,
        } => json!({ "tv_sec": seconds, "tv_nsec": nanoseconds }),
        other => other.to_string().into(),
    }
}
