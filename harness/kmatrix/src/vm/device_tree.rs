//! Gives an aarch64 guest any possible mask. Linux numbers CPUs by their order in the device tree
//! and touches none until it comes online, so most of them need no virtual CPU behind them.

use std::collections::VecDeque;
use std::fs;

use anyhow::{Context, Result, anyhow};
use fdt::node::FdtNode;
use vm_fdt::FdtWriter;

use super::Machine;
use crate::cache::{self, Cache, Entry, Kind};
use crate::host;

pub const FILE: &str = "tree.dtb";
/// Affinity level 2, which QEMU's own CPUs leave at zero.
const UNUSED_MPIDR: u32 = 1 << 16;

pub fn get(cache: &Cache, machine: &Machine) -> Result<Entry> {
    cache.entry(
        Kind::Tool,
        &format!("dtb-{}", cache::key(machine.shape_key()?)),
        |folder| {
            let mut args = machine.board_args();
            let memory = machine.mebibytes.to_string();
            args.extend(
                [
                    "-m",
                    &memory,
                    "-nodefaults",
                    "-display",
                    "none",
                    "-M",
                    "dumpdtb=dump",
                ]
                .map(String::from),
            );
            host::output_of(
                "QEMU's device tree dump",
                &duct::cmd(&machine.qemu, args).dir(folder),
            )?;
            let dump = fs::read(folder.join("dump"))?;
            fs::remove_file(folder.join("dump"))?;
            let tree =
                fdt::Fdt::new(&dump).map_err(|error| anyhow!("QEMU's device tree: {error}"))?;
            let mut writer = FdtWriter::new()?;
            copy(
                tree.find_node("/").context("QEMU's device tree is empty")?,
                "",
                machine,
                &mut writer,
            )?;
            Ok(fs::write(folder.join(FILE), writer.finish()?)?)
        },
    )
}

fn copy(node: FdtNode, name: &str, machine: &Machine, writer: &mut FdtWriter) -> Result<()> {
    let open = writer.begin_node(name)?;
    // A cached seed would be the same for every boot.
    for property in node
        .properties()
        .filter(|property| !property.name.ends_with("-seed"))
    {
        writer.property(property.name, property.value)?;
    }
    if name == "cpus" {
        write_cpus(node, machine, writer)?;
    } else {
        node.children()
            .try_for_each(|child| copy(child, child.name, machine, writer))?;
    }
    Ok(writer.end_node(open)?)
}

/// Leaves out `cpu-map`, which would have to name every node.
fn write_cpus(cpus: FdtNode, machine: &Machine, writer: &mut FdtWriter) -> Result<()> {
    let mut real: VecDeque<_> = cpus
        .children()
        .filter_map(|cpu| cpu.property("reg")?.as_usize())
        .collect();
    for id in 0..=machine.cpus.possible.highest() {
        let mpidr = if machine.real_cpus.contains(id) {
            real.pop_front()
                .context("QEMU's device tree has too few CPUs")?
                .try_into()?
        } else {
            UNUSED_MPIDR + id
        };
        let open = writer.begin_node(&format!("cpu@{mpidr:x}"))?;
        writer.property_string("device_type", "cpu")?;
        writer.property_string("compatible", "arm,armv8")?;
        writer.property_u32("reg", mpidr)?;
        // A CPU that Linux has no way to start keeps its id, and is left out of the possible mask.
        writer.property_string(
            "enable-method",
            if machine.cpus.possible.contains(id) {
                "psci"
            } else {
                "none"
            },
        )?;
        writer.end_node(open)?;
    }
    Ok(())
}
