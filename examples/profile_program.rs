//! Counts for a loaded BPF program for a second: `profile_program ID|NAME|TAG|PIN [EVENTS]`.

use std::error::Error;
use std::time::Duration;
use std::{env, thread};

use bpfperf::counter::{Counter, Program, Runs, Target};
use bpfperf::event::Event;

fn main() -> Result<(), Box<dyn Error>> {
    let program = env::args().nth(1).ok_or("name a loaded BPF program")?;
    let events = Event::parse_list(env::args().nth(2).as_deref().unwrap_or("cpu-clock,cycles"))?;

    let mut counter = Counter::open(&events, &Target::Programs(Program::find(&program)?))?;
    counter.enable()?;
    thread::sleep(Duration::from_secs(1));
    counter.disable()?;

    let reading = counter.read()?;
    for row in reading.rows() {
        println!("{}: {} runs", row.name(), row.runs().map_or(0, Runs::total));
        for count in row.counts() {
            println!("{:>16} {}", count.total().value, count.event());
        }
    }
    for gap in reading.gaps() {
        println!("CPU {} was missed for up to {:?}", gap.cpu, gap.at_most);
    }
    Ok(())
}
