//! Files from other kernels and architectures than this one.

use bpfperf::sched::What;

use crate::events;
use crate::handmade::{Handmade, Layout};

fn story(layout: Layout, between: impl Fn(&mut Handmade)) -> Vec<String> {
    let mut file = Handmade::new(layout);
    file.fork((10, 1, 7), 8);
    between(&mut file);
    file.migrate((20, 1, 7), 8, 1, 5);
    file.wake((30, 1, 7), 8, 5);
    file.interrupt_wakes((35, 1, 7), 9);
    between(&mut file);
    file.charge((40, 1, 7), 1 << 33);
    file.switch((50, 1, 7), 2, 9);
    let (events, tasks) = events(file.save().path());
    let name = |task| &tasks[task].name;
    let tell = |event: &bpfperf::sched::Event| match event.what {
        What::Fork { parent, child, .. } => format!("{} forks {}", name(parent), name(child)),
        What::Migration {
            task,
            from_cpu,
            to_cpu,
            ..
        } => {
            format!("{} moves {from_cpu} to {to_cpu}", name(task))
        }
        What::Wakeup {
            by,
            task,
            target_cpu,
            ..
        } => {
            let by = by.map_or("an interrupt", |by| name(by));
            format!("{by} wakes {} on {target_cpu}", name(task))
        }
        What::Runtime {
            task, nanoseconds, ..
        } => format!("{} ran {nanoseconds}", name(task)),
        What::Switch {
            from, state, to, ..
        } => format!("{} {state} {}", name(from), name(to)),
        _ => unreachable!(),
    };
    events.iter().map(tell).collect()
}

const STORY: [&str; 6] = [
    "task-7 forks task-8",
    "task-8 moves 1 to 5",
    "task-7 wakes task-8 on 5",
    "an interrupt wakes task-9 on 0",
    "task-7 ran 8589934592",
    "task-7 D task-9",
];

#[test]
fn fields_are_where_the_files_own_formats_say() {
    for bits in 0..16 {
        let layout = Layout {
            big_endian: bits & 1 != 0,
            reversed_fields: bits & 2 != 0,
            dynamic_strings: bits & 4 != 0,
            gap: bits & 8,
        };
        assert_eq!(story(layout, |_| {}), STORY, "{layout:?}");
    }
}

#[test]
fn record_types_that_are_unknown_or_unneeded_are_skipped() {
    let others = |file: &mut Handmade| {
        for kind in [5, 17, 18, 19, 20, 22, 63, 79, 82, 84, 200, 0xffff_ffff] {
            file.record(kind, &[0; 40]);
        }
    };
    assert_eq!(story(Layout::default(), others), STORY);
}
