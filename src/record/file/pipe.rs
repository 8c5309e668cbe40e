//! Writes pipe mode, in which records carry what a file has in its header and sections.

use std::fs::File;
use std::io::Write;

use super::bytes::Put;
use super::encode::Records;
use super::header::{MAGIC, PIPE_SIZE};
use super::writer::{Declaration, Features, Output};
use super::{feature, kind};
use crate::error::{Context, Result};

pub(crate) struct Pipe {
    file: File,
    size: u64,
}

impl Pipe {
    pub(crate) fn start(file: File, events: &[Declaration], features: &Features) -> Result<Self> {
        const NAME: u64 = 2;
        let mut out = Records::default();
        out.bytes.put([MAGIC, PIPE_SIZE]);
        for event in events {
            ensure!(
                event.ids.len() <= 8000,
                "pipe mode has room for 8000 CPUs; name a file"
            );
            out.framed(kind::ATTR, 0, |out| {
                out.extend(event.attr);
                out.extend(event.ids.iter().flat_map(|id| id.to_ne_bytes()));
            });
        }
        for (&number, section) in features {
            out.feature(number, section);
        }
        for event in events.iter().filter(|event| !event.ids.is_empty()) {
            out.framed(kind::EVENT_UPDATE, 0, |out| {
                out.put([NAME, event.ids[0]]);
                out.padded(event.name.as_bytes());
            });
        }
        let mut pipe = Self { file, size: 0 };
        pipe.append(&mut out).map(|()| pipe)
    }
}

impl Records {
    /// A section as a record. Only the tracepoints' formats can exceed 64 KiB; others are left out.
    pub(crate) fn feature(&mut self, number: u8, section: &[u8]) {
        let padded = [section, &[0; 7][..section.len().wrapping_neg() % 8]].concat();
        match number {
            feature::TRACING_DATA => {
                self.framed(kind::TRACING_DATA, 0, |out| {
                    out.count32(padded.len());
                    out.put::<u32>(0);
                });
                self.bytes.extend(padded);
            }
            // Its entries are records already.
            feature::BUILD_ID => self.bytes.extend(section),
            _ => self.framed(kind::FEATURE, 0, |out| {
                out.put::<u64>(number.into());
                out.extend(padded);
            }),
        }
    }
}

impl Output for Pipe {
    fn append(&mut self, records: &mut Records) -> Result<()> {
        self.file
            .write_all(&records.bytes)
            .context("write the recording")?;
        self.size += records.bytes.len() as u64;
        records.bytes.clear();
        Ok(())
    }

    fn finish(self: Box<Self>, _: Features) -> Result<u64> {
        Ok(self.size)
    }
}
