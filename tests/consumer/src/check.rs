//! A count with a known answer, through the library's public interface alone.

use std::error::Error;
use std::hint::black_box;

use bpfperf::counter::{Counter, Scope, Target, Value};
use bpfperf::{loader, record, sched};

const CALLS: u64 = 111;

pub fn check() -> Result<(), Box<dyn Error>> {
    keep_every_module();
    let event = "syscalls:sys_enter_times".parse()?;
    let this_process = Scope::Processes(vec![std::process::id()]);
    let mut counter = Counter::open(&[event], &Target::Shared(this_process))?;
    counter.enable()?;
    for _ in 0..CALLS {
        // SAFETY: Linux takes a null pointer here.
        unsafe { libc::times(std::ptr::null_mut()) };
    }
    match counter.read()?.rows()[0].counts()[0].total().value {
        Value::Counted(CALLS) => Ok(()),
        other => Err(format!("counted {other} of {CALLS} calls").into()),
    }
}

/// The linker drops code that nothing refers to, and its undefined symbols with it.
fn keep_every_module() {
    black_box::<fn(&str) -> bpfperf::Result<()>>(|path| {
        let object = loader::Object::open(path)?;
        object.verify(false)?;
        object.load()?.attach()?;
        record::Recorder::start(&sched::options()?, path)?.finish()?;
        record::Profile::read(path)?;
        sched::Latency::read(path)?;
        sched::Replay::read(path)?.run(std::time::Duration::ZERO)?;
        bpfperf::features::ALL.iter().try_for_each(|f| f.probe())
    });
}
