//! `bpfperf features`.

use std::io::{self, Write};
use std::process::ExitCode;

use bpfperf::cpu::CpuSet;
use bpfperf::{Error, features};
use serde_json::json;

#[derive(clap::Args)]
pub struct Features {
    /// Print JSON
    #[arg(short, long)]
    json: bool,
}

impl Features {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        // Failures are expected here, and each is explained below.
        libbpf_rs::set_print(None);
        let system = rustix::system::uname();
        let machine = [
            ("release", system.release().to_string_lossy().into_owned()),
            ("arch", system.machine().to_string_lossy().into_owned()),
            ("possible", CpuSet::possible()?.to_string()),
            ("online", CpuSet::online()?.to_string()),
        ];
        let findings = features::ALL.iter().map(|feature| {
            let (answer, reason) = match feature.probe() {
                Ok(()) => ("yes", None),
                Err(Error::Unsupported { missing, .. }) => ("no", Some(format!("lacks {missing}"))),
                Err(error) => ("unknown", Some(super::explain(&error))),
            };
            (feature.name(), answer, reason)
        });
        let mut out = io::stdout().lock();
        if self.json {
            let mut report = json!({ "format": 1 });
            for (name, value) in machine {
                report[name] = value.into();
            }
            for (name, answer, reason) in findings {
                report["features"][name] = json!({ "available": answer, "reason": reason });
            }
            writeln!(out, "{report:#}")?;
        } else {
            for (name, value) in machine {
                writeln!(out, "{name:<17} {value}")?;
            }
            writeln!(out)?;
            for (name, answer, reason) in findings {
                let line = format!("{name:<17} {answer:<8}{}", reason.unwrap_or_default());
                writeln!(out, "{}", line.trim_end())?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
