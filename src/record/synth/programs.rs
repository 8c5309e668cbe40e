//! Describes loaded BPF programs: their symbols, and the program-info and BTF sections.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use libbpf_rs::libbpf_sys as ffi;

use super::kernel::LazyKallsyms;
use crate::error::{Context, Result};
use crate::record::file::bytes::{Put, text};
use crate::record::file::encode::Records;
use crate::record::file::writer::Features;
use crate::record::file::{BpfEvent, Ksymbol, feature};
use crate::sys::bpf::{function_names, program_by_id, program_ids};
use crate::sys::program_info::{self as sys, Arrays};

/// Names up to this long are never cut short, on any kernel.
const SAFE_NAME_LENGTH: usize = 127;

pub(in crate::record) struct Program {
    info: ffi::bpf_prog_info,
    arrays: Arrays,
    /// Each function's name in the program's BTF, if it has any.
    function_names: Vec<String>,
}

impl Program {
    pub(super) fn load_event(&self) -> BpfEvent {
        BpfEvent {
            id: self.info.id,
            tag: self.info.tag,
            unload: false,
        }
    }

    pub(in crate::record) fn is_hidden(&self) -> bool {
        self.info.nr_jited_ksyms > 0 && functions(&self.arrays).next().is_none()
    }

    /// Whether attaching a program of this type makes a trampoline or a dispatcher.
    pub(super) fn may_have_trampoline(&self) -> bool {
        matches!(
            self.info.type_,
            ffi::BPF_PROG_TYPE_TRACING
                | ffi::BPF_PROG_TYPE_LSM
                | ffi::BPF_PROG_TYPE_STRUCT_OPS
                | ffi::BPF_PROG_TYPE_XDP
        )
    }

    /// One symbol for each compiled function, as the kernel announced it.
    pub(super) fn symbols(&self, kallsyms: &LazyKallsyms) -> Vec<Ksymbol> {
        let functions = functions(&self.arrays).enumerate();
        let symbols = functions.map(|(index, (address, length))| Ksymbol {
            address,
            length,
            bpf: true,
            unregister: false,
            name: self.name(index, address, kallsyms),
        });
        // An interpreted program has no code of its own.
        symbols.filter(|symbol| symbol.length > 0).collect()
    }

    fn name(&self, index: usize, address: u64, kallsyms: &LazyKallsyms) -> String {
        let [.., tags] = &self.arrays;
        let tags: &[[u8; 8]] = tags.as_chunks().0;
        let in_btf = self.function_names.get(index);
        let program = text(&self.info.name.map(|letter| letter.to_ne_bytes()[0]));
        let as_program = symbol_name(self.info.tag, in_btf.unwrap_or(&program));
        let as_function = match tags.get(index) {
            Some(&tag) if tags.len() > 1 => symbol_name(tag, in_btf.map_or("F", |name| name)),
            _ => as_program.clone(),
        };
        let usual = if index == 0 {
            &as_program
        } else {
            &as_function
        };
        if *usual == as_function && usual.len() <= SAFE_NAME_LENGTH {
            return as_function;
        }
        // Older kernels announce the first of several functions under its own tag, newer ones
        // under the whole program's, and they cut long names at different points. Ask this one.
        let listed = [&as_function, usual].into_iter().find_map(|name| {
            let mut names = kallsyms.bpf_names_at(address);
            names.find(|listed| name.starts_with(listed))
        });
        listed.unwrap_or(usual).to_owned()
    }

    /// Appends the program's entry of the info section, where pointers are offsets.
    fn encode(&self, out: &mut Vec<u8>) {
        /// perf's bits for the arrays that follow: all of its first nine but the two before the addresses.
        const PRESENT: u64 = 0b1_1111_1001;
        let (mut info, mut data) = (self.info, Vec::new());
        for ((pointer, _), array) in sys::places(&mut info).into_iter().zip(&self.arrays) {
            *pointer = data.len() as u64;
            data.extend_from_slice(array);
            data.resize(data.len().next_multiple_of(8), 0);
        }
        let info = sys::info_bytes(&info);
        out.count32(info.len());
        out.count32(data.len());
        out.put::<u64>(PRESENT);
        out.extend(info.into_iter().chain(data));
    }
}

/// The address and the length of each compiled function.
fn functions([_, addresses, lengths, ..]: &Arrays) -> impl Iterator<Item = (u64, u32)> {
    let both = addresses.as_chunks().0.iter().zip(lengths.as_chunks().0);
    both.map(|(&at, &length)| (u64::from_ne_bytes(at), u32::from_ne_bytes(length)))
}

fn symbol_name(tag: [u8; 8], suffix: &str) -> String {
    let joint = if suffix.is_empty() { "" } else { "_" };
    format!("bpf_prog_{:016x}{joint}{suffix}", u64::from_be_bytes(tag))
}

/// Every program that the recording has come across.
#[derive(Default)]
pub(in crate::record) struct Programs {
    by_id: BTreeMap<u32, Program>,
    btf: BTreeMap<u32, Vec<u8>>,
    /// The programs that [`Programs::announce`] has yet to write, and whether their BTF is new.
    fresh: Vec<(u32, bool)>,
}

impl Programs {
    /// Adds all that are loaded now. One that cannot be described does not stop the walk.
    pub(in crate::record) fn walk(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for id in program_ids()? {
            outcome = outcome.and(self.add(id));
        }
        outcome
    }

    /// The length of every loaded function, by its address. Empty without the privilege to ask.
    pub(in crate::record) fn function_lengths() -> BTreeMap<u64, u32> {
        let mut lengths = BTreeMap::new();
        for id in program_ids().into_iter().flatten() {
            if let Ok(Some(program)) = program_by_id(id)
                && let Ok((_, arrays)) = sys::program_arrays(program.as_fd())
            {
                lengths.extend(functions(&arrays));
            }
        }
        lengths
    }

    /// Adds one, unless it has been unloaded since its id was seen.
    pub(in crate::record) fn add(&mut self, id: u32) -> Result<()> {
        if self.by_id.contains_key(&id) {
            return Ok(());
        }
        // The descriptor keeps the program and its BTF alive to the end of this function.
        let Some(program) = program_by_id(id)? else {
            return Ok(());
        };
        let action = format!("describe BPF program {id}");
        let (info, arrays) = sys::program_arrays(program.as_fd()).context(&action)?;
        let function_names = function_names(program.as_fd())?;
        let has_new_btf = info.btf_id != 0 && !self.btf.contains_key(&info.btf_id);
        if has_new_btf {
            let raw = sys::btf_by_id(info.btf_id).context(&action)?;
            self.btf.insert(info.btf_id, raw);
        }
        let program = Program {
            info,
            arrays,
            function_names,
        };
        self.by_id.insert(id, program);
        self.fresh.push((id, has_new_btf));
        Ok(())
    }

    pub(in crate::record) fn iter(&self) -> impl Iterator<Item = &Program> {
        self.by_id.values()
    }

    pub(in crate::record) fn add_sections(&self, features: &mut Features) {
        features.extend(self.sections(self.iter().collect(), self.btf.keys().copied().collect()));
    }

    /// For pipe mode: the sections of each program that is new since the last call.
    pub(in crate::record) fn announce(&mut self, out: &mut Records) {
        for (id, has_new_btf) in std::mem::take(&mut self.fresh) {
            let program = &self.by_id[&id];
            let btf = Vec::from_iter(has_new_btf.then_some(program.info.btf_id));
            for (number, section) in self.sections(vec![program], btf) {
                out.feature(number, &section);
            }
        }
    }

    fn sections(&self, mut programs: Vec<&Program>, btf: Vec<u32>) -> Features {
        // perf would follow a hidden array's count into the wrong data.
        programs.retain(|program| !program.is_hidden());
        let mut features = Features::new();
        if !programs.is_empty() {
            let out = features.entry(feature::BPF_PROGRAMS).or_default();
            out.count32(programs.len());
            for program in programs {
                program.encode(out);
            }
        }
        if !btf.is_empty() {
            let out = features.entry(feature::BPF_BTF).or_default();
            out.count32(btf.len());
            for id in btf {
                out.put::<u32>(id);
                out.count32(self.btf[&id].len());
                out.extend_from_slice(&self.btf[&id]);
            }
        }
        features
    }
}
