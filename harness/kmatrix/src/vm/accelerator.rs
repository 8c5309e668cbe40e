//! Whether KVM works. `/dev/kvm` can open and create a machine whose guest then never runs, so
//! only a trial boot tells.

use std::fs;
use std::time::Duration;

use anyhow::Result;

use super::{Machine, boot_cold};
use crate::cache::{self, Cache, Kind};
use crate::config::{Launcher, keywords};
use crate::cpus::Topology;

keywords!(Accelerator "accelerator" { Kvm = "kvm", Tcg = "tcg" });

const TRIAL_DEADLINE: Duration = Duration::from_secs(10);

/// Changes when the host reboots, which may bring another kernel or processor.
pub fn host_boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Why KVM cannot run `machine`, if it cannot. A trial's answer is kept until the host reboots.
pub fn kvm_obstacle(
    cache: &Cache,
    machine: &Machine,
    boot_deadline: Duration,
    try_again: bool,
) -> Result<Option<String>> {
    if let Err(error) = fs::File::options().read(true).write(true).open("/dev/kvm") {
        return Ok(Some(format!("/dev/kvm: {error}")));
    }
    let key = format!(
        "kvm-{}",
        cache::key((host_boot(), cache::file_identity(&machine.qemu)?))
    );
    if let Some(answer) = cache.find(Kind::Tool, &key).filter(|_| try_again) {
        Cache::discard(answer)?;
    }
    let answer = cache.entry(Kind::Tool, &key, |folder| {
        let cpus = (0..2).collect::<crate::cpus::CpuList>();
        let trial = |accelerator| Machine {
            accelerator,
            launcher: Launcher::Qemu,
            cpus: Topology {
                possible: cpus.clone(),
                online: cpus.clone(),
            },
            real_cpus: cpus.clone(),
            own_kernel_args: Vec::new(),
            own_qemu_args: Vec::new(),
            mebibytes: super::BASE_MEBIBYTES,
            ..machine.clone()
        };
        if boot_cold(cache, &trial(Accelerator::Kvm), TRIAL_DEADLINE).is_ok() {
            return Ok(fs::write(folder.join("works"), "")?);
        }
        // A kernel that boots under neither says nothing about KVM.
        boot_cold(cache, &trial(Accelerator::Tcg), boot_deadline).map(drop)
    })?;
    Ok((!answer.join("works").exists()).then(|| "a trial boot under KVM failed".into()))
}
