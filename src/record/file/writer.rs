//! Writes a file that every perf from 5.10 on reads.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::bytes::Put;
use super::encode::Records;
use super::header::{MAGIC, SIZE};
use super::record::{kind, misc};
use super::{Mapping, feature};
use crate::error::{Context, Error, Result};
use crate::sys::perf::ATTR_SIZE;

/// An event, with the id that it has on each CPU.
#[derive(Clone, Debug)]
pub(crate) struct Declaration {
    pub(crate) name: String,
    pub(crate) attr: [u8; ATTR_SIZE],
    pub(crate) ids: Vec<u64>,
}

/// Feature sections by their numbers.
pub(crate) type Features = BTreeMap<u8, Vec<u8>>;

/// Where a recording goes.
pub(crate) trait Output: Send + Sync {
    /// Appends the records and empties `records`.
    fn append(&mut self, records: &mut Records) -> Result<()>;

    /// Returns the size.
    fn finish(self: Box<Self>, features: Features) -> Result<u64>;
}

impl Output for Writer {
    fn append(&mut self, records: &mut Records) -> Result<()> {
        Self::append(self, records)
    }

    fn finish(self: Box<Self>, features: Features) -> Result<u64> {
        Self::finish(*self, features)
    }
}

/// A file under a temporary name. Only [`Writer::finish`] touches the real one.
pub(crate) struct Writer {
    file: NamedTempFile,
    path: PathBuf,
    action: String,
    events: Vec<Declaration>,
    attrs_start: u64,
    data_start: u64,
    data_size: u64,
}

impl Writer {
    pub(crate) fn create(path: &Path, events: Vec<Declaration>) -> Result<Self> {
        let action = format!("write {}", path.display());
        // Write through a symbolic link, not over it.
        let path =
            (fs::canonicalize(path).or_else(|_| std::path::absolute(path))).context(&action)?;
        let replaceable = fs::metadata(&path).map_or(true, |status| status.is_file());
        let folder = path
            .parent()
            .filter(|_| replaceable)
            .ok_or_else(|| Error::invalid(format!("cannot {action}: it is not a regular file")))?;
        let file = tempfile::Builder::new()
            .prefix("perf.data.")
            .suffix(".partial")
            .tempfile_in(folder)
            .context(&action)?;

        let (mut ids, mut attrs) = (Vec::new(), Vec::new());
        for event in &events {
            attrs.extend_from_slice(&event.attr);
            attrs.put::<u64>(SIZE + ids.len() as u64);
            attrs.put::<u64>(event.ids.len() as u64 * 8);
            ids.extend(event.ids.iter().flat_map(|id| id.to_ne_bytes()));
        }
        let attrs_start = SIZE + ids.len() as u64;
        let mut writer = Self {
            file,
            path,
            action,
            events,
            attrs_start,
            data_start: attrs_start + attrs.len() as u64,
            data_size: 0,
        };
        // With this much in place, the records of a killed recorder can still be read.
        let start = [writer.header(0), ids, attrs].concat();
        writer.file.write_all(&start).context(&writer.action)?;
        Ok(writer)
    }

    fn header(&self, features: u64) -> Vec<u8> {
        let attrs = [self.attrs_start, self.data_start - self.attrs_start];
        let data = [self.data_start, self.data_size];
        let words: [&[u64]; 5] = [
            &[MAGIC, SIZE, ATTR_SIZE as u64 + 16],
            &attrs,
            &data,
            &[0, 0],
            &[features, 0, 0, 0],
        ];
        let words = words.into_iter().flatten();
        words.flat_map(|word| word.to_ne_bytes()).collect()
    }

    /// Appends the records and empties `records`.
    pub(crate) fn append(&mut self, records: &mut Records) -> Result<()> {
        if let Err(error) = self.file.write_all(&records.bytes) {
            return Err(Error::os(self.keep(), error));
        }
        self.data_size += records.bytes.len() as u64;
        records.bytes.clear();
        Ok(())
    }

    /// Completes the file and gives it its name. A file that had this name gets `.old` added.
    /// Returns the size.
    pub(crate) fn finish(mut self, mut features: Features) -> Result<u64> {
        // A data size of 0 would mean "never finished".
        let mut last = Records::default();
        last.finished_round();
        self.append(&mut last)?;
        features.insert(feature::EVENT_NAMES, self.event_names());
        let action = self.keep();
        self.complete(&features).context(action)
    }

    /// Lets the temporary file outlive a failure, and returns the action to name in its error.
    fn keep(&mut self) -> String {
        self.file.disable_cleanup(true);
        let kept = self.file.path().display();
        format!("{} (the recording so far is in {kept})", self.action)
    }

    fn complete(mut self, features: &Features) -> io::Result<u64> {
        let mut end = self.data_start + self.data_size + 16 * features.len() as u64;
        let mut tail = Vec::new();
        for section in features.values() {
            tail.put::<u64>(end);
            tail.put::<u64>(section.len() as u64);
            end += section.len() as u64;
        }
        for section in features.values() {
            tail.extend_from_slice(section);
        }
        self.file.write_all(&tail)?;
        let header = self.header(features.keys().map(|number| 1 << number).sum());
        self.file.as_file().write_all_at(&header, 0)?;
        if fs::metadata(&self.path).is_ok_and(|status| status.len() > 0) {
            fs::rename(&self.path, self.path.with_added_extension("old"))?;
        }
        self.file.persist(&self.path)?;
        Ok(end)
    }

    fn event_names(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.count32(self.events.len());
        out.count32(ATTR_SIZE);
        for event in &self.events {
            out.extend_from_slice(&event.attr);
            out.count32(event.ids.len());
            out.string(event.name.as_bytes());
            out.extend(event.ids.iter().flat_map(|id| id.to_ne_bytes()));
        }
        out
    }
}

/// The build-id section. It has room for ids of up to 20 bytes.
pub(crate) fn build_id_section<'a>(files: impl Iterator<Item = (&'a Path, Vec<u8>)>) -> Vec<u8> {
    let mut entries = Records::default();
    for (path, id) in files {
        let Ok(length @ ..=20) = u8::try_from(id.len()) else {
            continue;
        };
        let kernel = path == Path::new(Mapping::KERNEL_NAME);
        let mode = if kernel { misc::KERNEL } else { misc::USER };
        entries.framed(kind::BUILD_ID, mode | misc::BUILD_ID_SIZE, |out| {
            let mut field = [0; 24];
            field[..id.len()].copy_from_slice(&id);
            field[20] = length;
            out.put::<u32>(u32::MAX); // the host, as opposed to a guest's process
            out.extend_from_slice(&field);
            out.padded(path.as_os_str().as_bytes());
        });
    }
    entries.bytes
}
