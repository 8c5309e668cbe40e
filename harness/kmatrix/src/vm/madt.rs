//! Gives an `x86_64` guest more possible CPUs than virtual ones. Linux numbers CPUs by their order
//! in ACPI's MADT and touches none until it comes online, so a second MADT can list any number.
//!
//! The layout is in the ACPI specification, "Multiple APIC Description Table".

use std::fs;

use anyhow::Result;

use super::Machine;
use crate::cache::{self, Cache, Entry, Kind};
use crate::cpus::CpuList;

pub const FILE: &str = "madt";
/// Has Linux read our table, which comes after QEMU's own.
pub const KERNEL_ARG: &str = "acpi_apic_instance=2";

pub fn get(cache: &Cache, machine: &Machine) -> Result<Entry> {
    let table = table(&machine.cpus.possible, &machine.real_cpus)?;
    let key = format!("madt-{}", cache::key(&table));
    cache.entry(Kind::Tool, &key, |folder| {
        Ok(fs::write(folder.join(FILE), &table)?)
    })
}

/// QEMU adds the table's header. `path` must have no comma or colon.
pub fn qemu_args(path: &str) -> [String; 2] {
    ["-acpitable".into(), format!("sig=APIC,rev=1,data={path}")]
}

/// All but the CPUs is as in the table that QEMU makes for the q35 board.
fn table(possible: &CpuList, real: &CpuList) -> Result<Vec<u8>> {
    const LOCAL_APIC_ADDRESS: u32 = 0xfee0_0000;
    const IO_APIC_ADDRESS: u32 = 0xfec0_0000;
    const HAS_8259: u32 = 1;
    const ENABLED: u8 = 1;
    const LEVEL_ACTIVE_HIGH: u8 = 0b1101;

    let mut table = [LOCAL_APIC_ADDRESS, HAS_8259]
        .map(u32::to_le_bytes)
        .concat();
    let mut add = |kind: u8, body: &[u8]| -> Result<()> {
        table.extend([kind, u8::try_from(2 + body.len())?]);
        table.extend(body);
        Ok(())
    };
    // QEMU gives its CPUs the APIC ids from 0 on. The ids after those are free.
    let (mut real_ids, mut free_ids) = (0.., real.len()..);
    for cpu in possible.iter() {
        let ids = if real.contains(cpu) {
            &mut real_ids
        } else {
            &mut free_ids
        };
        let id = u8::try_from(ids.next().unwrap_or(usize::MAX))?;
        add(0, &[id, id, ENABLED, 0, 0, 0])?;
    }
    add(
        1,
        &[&[0, 0][..], &IO_APIC_ADDRESS.to_le_bytes(), &[0; 4]].concat(),
    )?;
    // Interrupt source overrides: the timer, and then PCI's lines.
    add(2, &[0, 0, 2, 0, 0, 0, 0, 0])?;
    for irq in [5, 9, 10, 11] {
        add(2, &[0, irq, irq, 0, 0, 0, LEVEL_ACTIVE_HIGH, 0])?;
    }
    // Every CPU has its NMI on LINT1.
    add(4, &[0xff, 0, 0, 1])?;
    Ok(table)
}
