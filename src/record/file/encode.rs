//! Records that we make up, in the shape that the kernel gives ours.

use std::os::unix::ffi::OsStrExt;

use perf_event_open_sys::bindings as abi;

use super::bytes::Put;
use super::record::{BpfEvent, Comm, Ksymbol, Mapping, Origin, Task, kind, misc};

/// The fields that every event of ours samples, and so the trailer of every other record.
pub(crate) const COMMON_FIELDS: u32 = abi::PERF_SAMPLE_IDENTIFIER
    | abi::PERF_SAMPLE_TID
    | abi::PERF_SAMPLE_TIME
    | abi::PERF_SAMPLE_CPU;

/// Encoded records, one after the other.
#[derive(Debug, Default)]
pub(crate) struct Records(pub(crate) Vec<u8>);

impl Records {
    /// A record with time 0 and id 0, which readers take as "from the start" and "the first event".
    fn synthesized(&mut self, kind: u32, misc: u16, body: impl FnOnce(&mut Vec<u8>)) {
        self.framed(kind, misc, |out| {
            body(out);
            trailer(out, Origin::default(), 0);
        });
    }

    pub(crate) fn framed(&mut self, kind: u32, misc: u16, body: impl FnOnce(&mut Vec<u8>)) {
        let start = self.0.len();
        self.0.u32(kind);
        self.0.u16(misc);
        self.0.u16(0);
        body(&mut self.0);
        match u16::try_from(self.0.len() - start) {
            Ok(size) => self.0[start + 6..start + 8].copy_from_slice(&size.to_ne_bytes()),
            // Only a path far beyond PATH_MAX gets here, and no reader could open that.
            Err(_) => self.0.truncate(start),
        }
    }

    pub(crate) fn finished_round(&mut self) {
        self.framed(kind::FINISHED_ROUND, 0, |_| {});
    }

    pub(crate) fn lost(&mut self, count: u64, origin: Origin, id: u64) {
        self.framed(kind::LOST, 0, |out| {
            out.u64(id);
            out.u64(count);
            trailer(out, origin, id);
        });
    }

    pub(crate) fn comm(&mut self, comm: &Comm) {
        self.synthesized(kind::COMM, u16::from(comm.exec) * misc::EXEC, |out| {
            out.u32(comm.pid);
            out.u32(comm.tid);
            out.padded(comm.name.as_bytes());
        });
    }

    pub(crate) fn fork(&mut self, task: &Task) {
        let misc = u16::from(task.preexisting) * misc::EXEC;
        self.synthesized(kind::FORK, misc, |out| {
            for id in [task.pid, task.parent_pid, task.tid, task.parent_tid] {
                out.u32(id);
            }
            out.u64(0);
        });
    }

    pub(crate) fn mapping(&mut self, mapping: &Mapping) {
        let (mode, tid) = match mapping.pid {
            Mapping::KERNEL_PID => (misc::KERNEL, 0),
            pid => (misc::USER, pid),
        };
        let misc = mode | (u16::from(!mapping.executable) * misc::MMAP_DATA);
        let (kind, misc) = match mapping.build_id {
            Some(_) => (kind::MMAP2, misc | misc::MMAP_BUILD_ID),
            None => (kind::MMAP, misc),
        };
        self.synthesized(kind, misc, |out| {
            out.u32(mapping.pid);
            out.u32(tid);
            for word in [mapping.start, mapping.length, mapping.offset] {
                out.u64(word);
            }
            if let Some(id) = &mapping.build_id {
                out.extend(build_id_field(id));
                out.u32((libc::PROT_READ | libc::PROT_EXEC).cast_unsigned());
                out.u32(libc::MAP_PRIVATE.cast_unsigned());
            }
            out.padded(mapping.path.as_os_str().as_bytes());
        });
    }

    /// One of the kernel's MMAP2 records, with `id` in the place of its device and inode.
    pub(crate) fn mapping_with_build_id(&mut self, record: &[u8], id: &[u8]) {
        let misc = u16::from_ne_bytes([record[4], record[5]]) | misc::MMAP_BUILD_ID;
        self.framed(kind::MMAP2, misc, |out| {
            out.extend([&record[8..40], &build_id_field(id), &record[64..]].concat());
        });
    }

    pub(crate) fn ksymbol(&mut self, symbol: &Ksymbol) {
        self.synthesized(kind::KSYMBOL, 0, |out| {
            out.u64(symbol.address);
            out.u32(symbol.length);
            out.u16(if symbol.bpf { 1 } else { 2 });
            out.u16(symbol.unregister.into());
            out.padded(symbol.name.as_bytes());
        });
    }

    pub(crate) fn bpf_event(&mut self, event: &BpfEvent) {
        self.synthesized(kind::BPF_EVENT, 0, |out| {
            out.u16(if event.unload { 2 } else { 1 });
            out.u16(0);
            out.u32(event.id);
            out.extend_from_slice(&event.tag);
        });
    }
}

/// It has room for 20 bytes.
fn build_id_field(id: &[u8]) -> [u8; 24] {
    let mut field = [0; 24];
    for (&byte, length) in id.iter().zip(1..=20) {
        (field[0], field[3 + usize::from(length)]) = (length, byte);
    }
    field
}

fn trailer(out: &mut Vec<u8>, origin: Origin, id: u64) {
    out.u32(origin.pid);
    out.u32(origin.tid);
    out.u64(origin.time);
    out.u32(origin.cpu.unwrap_or(0));
    out.u32(0);
    out.u64(id);
}
