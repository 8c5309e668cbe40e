//! Makes a guest that has booted the machine that its settings describe.
//!
//! Most steps are scripts and not the agent's own work, since the kernel may wait in any of them for
//! a module, which the agent has to fetch meanwhile.

use std::io::Write;

use anyhow::{Result, bail};
use kmatrix_model::protocol::{Command, MODPROBE, NEXT_ROOT, Request, Status};
use kmatrix_model::verdict::End;

use super::devices::SERIALS;
use super::live::{HANG_AFTER, Vm};
use super::{Crash, Guest, Options};
use crate::image::payload::bytes_of;

/// Takes the new root's place, and the disks' serial numbers.
const MOUNT_DISKS: &str = r"
for disk in /sys/block/vd*; do
    read -r serial <$disk/serial || :
    case $serial in $2) root=/dev/${disk##*/} ;; $3) kernel=/dev/${disk##*/} ;; esac
done
mount -t ext4 -o noatime $root $1
mkdir /run/kmatrix/kernel
mount -t ext4 -o noatime $kernel /run/kmatrix/kernel
cd /run/kmatrix/kernel
for folder in usr/lib/modules/* usr/lib/linux-* usr/src/*; do
    if [ -d $folder ]; then mkdir -p $1/$folder && mount --bind $folder $1/$folder; fi
done
if [ -d boot ]; then cp boot/* $1/boot; fi
busybox --install -s $1/usr/bin";

/// The addresses are those of QEMU's user networking.
const START_NETWORK: &str = r"
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
rm -f /etc/resolv.conf
echo nameserver 10.0.2.3 >/etc/resolv.conf";

/// Takes a name, its id and its home.
const ADD_USER: &str = r#"
sed -i "/^$1:/d; /^[^:]*:[^:]*:$2:/d" /etc/passwd
echo "$1:x:$2:$2:$1:$3:/bin/sh" >>/etc/passwd
grep -q "^[^:]*:[^:]*:$2:" /etc/group || echo "$1:x:$2:" >>/etc/group
mkdir -p $3
chown $2:$2 $3 $KMATRIX_DISKS"#;

/// Takes a path under /proc/sys, and its value.
const SET_SYSCTL: &str = r#"
printf %s "$2" >"/proc/sys/$1"
if [ "$1" = kernel/hostname ]; then echo "127.0.1.1 $2" >>/etc/hosts; fi"#;

/// Takes modules. s390x finds its devices all at once, so its disks are named anew, in the order of their slots.
const LOAD_DRIVERS: &str = r"
for name; do $modprobe -q $name || :; done
set -- /sys/bus/ccw/devices/*/virtio*/block
[ $# -gt 1 ] || exit 0
for verb in unbind bind; do
    for disk; do basename ${disk%/*} >/sys/bus/virtio/drivers/virtio_blk/$verb; done
done";

impl Vm<'_> {
    /// Done before a snapshot, so that a restored guest has them. A driver that is built in fails to load.
    pub(super) fn load_drivers(&mut self) -> Result<()> {
        let modules: Vec<_> = self
            .machine
            .devices
            .drivers()
            .into_iter()
            .map(|(_, module)| module)
            .collect();
        if modules.is_empty() {
            return Ok(());
        }
        self.script(
            "loading drivers",
            &format!("modprobe={MODPROBE}{LOAD_DRIVERS}"),
            &modules,
        )
    }

    pub(super) fn provision(&mut self) -> Result<()> {
        let devices = self.machine.devices.clone();
        let (layout, settings) = (&devices.layout, &devices.settings);
        if layout.disks.is_some() {
            self.script(
                "mounting the disks",
                MOUNT_DISKS,
                &[NEXT_ROOT, SERIALS[0], SERIALS[1]],
            )?;
            self.ask(&Request::SwitchRoot, HANG_AFTER)?;
        }
        layout
            .system
            .iter()
            .try_for_each(|payload| self.put(payload))?;
        if devices.has_network() {
            self.script("starting the network", START_NETWORK, &[])?;
        }
        for (name, value) in &settings.sysctls {
            // As for sysctl(8), a name with slashes keeps its dots.
            let path = if name.contains('/') {
                name.clone()
            } else {
                name.replace('.', "/")
            };
            self.script(
                &format!("sysctl {name}"),
                SET_SYSCTL,
                &[&path, value.expose()],
            )?;
        }
        if let Some(user) = settings.unprivileged() {
            self.script(
                "adding the user",
                ADD_USER,
                &[&user.to_string(), &user.id().to_string(), &user.home()],
            )?;
            self.ask(&Request::SetOwner(user.id()), HANG_AFTER)?;
        }
        self.put(&layout.own)?;
        // Last, so that no copy is written into a share.
        for (index, share) in settings.shares.iter().enumerate() {
            let (place, mode) = (
                share.guest().to_string_lossy(),
                if share.is_writable { "rw" } else { "ro" },
            );
            let script = r#"mkdir -p "$2"; mount -t $4 -o $3 $1 "$2""#;
            let kind = if devices.has_9p { "9p" } else { "virtiofs" };
            self.script(
                &format!("sharing {share}"),
                script,
                &[&format!("share{index}"), &place, mode, kind],
            )?;
        }
        Ok(())
    }

    /// Runs it as root. busybox's shell has its tools built in, whatever the packages have replaced.
    fn script(&mut self, purpose: &str, script: &str, arguments: &[&str]) -> Result<()> {
        let start = ["/bin/busybox", "sh", "-ec", script, "sh"];
        let variables = self.machine.devices.settings.variables();
        let command = Command {
            argv: start.iter().chain(arguments).map(bytes_of).collect(),
            env: (variables
                .iter()
                .map(|(name, value)| (bytes_of(name), bytes_of(value))))
            .collect(),
            folder: bytes_of("/"),
            ..Command::default()
        };
        let options = Options {
            timeout: Some(HANG_AFTER),
            ..Options::default()
        };
        let mut complaint = Vec::new();
        match self
            .run(&command, &options, &mut |_, data| complaint.write_all(data))?
            .0
        {
            End::Exited(Status::Code(0)) => Ok(()),
            End::Crashed(report) => Err(Crash(report).into()),
            _ => bail!(
                "in the guest: {purpose}: {}",
                String::from_utf8_lossy(&complaint).trim()
            ),
        }
    }
}
