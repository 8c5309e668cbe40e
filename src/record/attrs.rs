//! The attrs of a recording's events. All agree on the fields up to the CPU, and on the trailer.

use std::fs;
use std::sync::LazyLock;

use perf_event_open_sys::bindings as abi;

use super::file::encode::COMMON_FIELDS;
use super::file::{Layout, link_register};
use super::{Options, Rate};
use crate::error::{Error, Result};
use crate::event::{Attr, Event, Role, new_attr};

const DEFAULT_FREQUENCY: u64 = 4000;
/// Enough for a return address above all the registers that an x86-64 function may save.
const STACK_BYTES: u32 = 64;
/// A record's size has 16 bits.
const MAX_STACK_BYTES: u32 = 65_528;

/// The layout of all our records other than samples.
pub(super) static TRACKING: LazyLock<Layout> = LazyLock::new(|| Layout::of_live(&tracking_attr()));

fn with_common_fields(mut attr: Attr, more: u32) -> Attr {
    attr.sample_type = (COMMON_FIELDS | abi::PERF_SAMPLE_IP | more).into();
    attr.set_sample_id_all(1);
    attr.set_disabled(1);
    attr
}

/// An event that never fires, and carries only the records that its flags ask for.
pub(super) fn tracking_attr() -> Attr {
    let mut attr = new_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_DUMMY.into());
    attr.__bindgen_anon_1.sample_period = 1;
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    with_common_fields(attr, abi::PERF_SAMPLE_PERIOD)
}

pub(super) fn sampling_attr(event: &Event, options: &Options) -> Result<Attr> {
    ensure!(
        event.role == Role::Alone,
        "cannot record a group; give its events without braces"
    );
    ensure!(
        !event.is_uncore(),
        "cannot record {event}, which counts for a whole package"
    );
    let tracepoint = event.tracepoint().is_some();
    let (by_frequency, amount) = match options.rate {
        Some(Rate::Period(period)) => (false, period.get()),
        Some(Rate::Frequency(hertz)) => (true, hertz.get().min(max_frequency())),
        None if tracepoint => (false, 1),
        None => (true, DEFAULT_FREQUENCY.min(max_frequency())),
    };
    // Asked for the period, the kernel samples every software event, whatever period is set. Not
    // asked, it takes one firing that counts n (sched_stat_runtime) for n of them.
    let with_period = by_frequency || amount == 1;
    let fields = [
        (with_period, abi::PERF_SAMPLE_PERIOD),
        (tracepoint, abi::PERF_SAMPLE_RAW),
        (options.call_chains, abi::PERF_SAMPLE_CALLCHAIN),
    ];
    let fields = fields.map(|(wanted, field)| if wanted { field } else { 0 });
    let mut attr = with_common_fields(event.attr(), fields.iter().sum());
    attr.__bindgen_anon_1.sample_period = amount;
    attr.set_freq(by_frequency.into());
    if let Some(bytes) = options.stack_bytes.filter(|_| options.call_chains) {
        ensure!(
            (1..=MAX_STACK_BYTES).contains(&bytes),
            "the copy of a stack has from 1 to {MAX_STACK_BYTES} bytes"
        );
        // All that perf asks for, so that it can unwind these too. x86-64 has no ds, es, fs and gs.
        attr.sample_regs_user = match std::env::consts::ARCH {
            "x86_64" => 0xff_0fff,
            "aarch64" => (1 << 33) - 1,
            other => return Err(Error::unsupported(format!("DWARF call chains on {other}"))),
        };
        attr.sample_type |= u64::from(abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER);
        attr.sample_stack_user = bytes.next_multiple_of(8);
        attr.set_exclude_callchain_user(1);
        if let Some(link) = link_register(std::env::consts::ARCH) {
            attr.sample_type |= u64::from(abi::PERF_SAMPLE_REGS_INTR);
            attr.sample_regs_intr = 1 << link;
        }
    } else if let Some(link) = link_register(std::env::consts::ARCH)
        && options.call_chains
    {
        // The caller of a function that has no frame is only in the link register.
        attr.sample_type |= u64::from(abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_REGS_INTR);
        attr.sample_regs_user = 1 << link;
        attr.sample_regs_intr = 1 << link;
    } else if cfg!(target_arch = "x86_64") && options.call_chains {
        // Here it is near the top of the stack.
        attr.sample_type |= u64::from(abi::PERF_SAMPLE_STACK_USER);
        attr.sample_stack_user = STACK_BYTES;
    }
    Ok(attr)
}

/// The kernel lowers this by itself when sampling takes too long.
fn max_frequency() -> u64 {
    let limit = fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
    (limit.ok().and_then(|text| text.trim().parse().ok())).unwrap_or(u64::MAX)
}

/// An event that reports forks, exits and names, and if asked, mappings of code.
pub(super) fn task_attr(mappings: bool) -> Attr {
    let mut attr = tracking_attr();
    attr.set_task(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_mmap(mappings.into());
    attr.set_mmap2(mappings.into());
    attr
}
