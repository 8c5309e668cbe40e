//! `script` and `report` print what perf prints of the same file.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bpfperf::record::file::{Body, Order, Reader};
use object::{Object, ObjectSection};
use rstest::rstest;

use crate::tiny_elf::{self, Symbol};
use crate::{Bench, lines};

/// The lines of both tools' `script`. Debian's perf adds a C++ function's parameters, which are cut.
fn scripts(bench: &Bench, before: &str, flags: &str) -> [Vec<String>; 2] {
    let cut = r"s/([^ ])\([^/]*\)( const)?(\+0x| \(|$)/\1\3/";
    bench.both(&format!(
        "{before} $TOOL script -i perf.data {flags} >text && sed -E '{cut}' text"
    ))
}

fn write_app(bench: &Bench, name: &str, id: u8) {
    let pieces = [
        (Symbol::Function(name), tiny_elf::spin(300)),
        (Symbol::Stripped, tiny_elf::spin(100)),
        (
            Symbol::Function("_ZN3app6Parser4scanEl"),
            tiny_elf::spin(100),
        ),
        (Symbol::Function("end"), tiny_elf::read_and_exit()),
    ];
    tiny_elf::write(&bench.0.path().join("app"), &pieces, Some(id));
    tiny_elf::let_the_clock_move();
}

#[rstest]
#[case::plain("-m 64K -F max", "")]
#[case::chains("--call-graph fp -F 499", "")]
#[case::fields("-g -F 499", "-G --ns -F comm,pid,tid,time,ip,sym")]
#[case::pipe_mode("-F 499 -o - >perf.data", "-F -period,+pid")]
fn script_equals_perfs(#[case] recording: &str, #[case] flags: &str) {
    let bench = Bench::new();
    write_app(&bench, "first", 1);
    // At the highest rate an emulated CPU would do nothing else.
    let limit = "/proc/sys/kernel/perf_event_max_sample_rate";
    bench.run(&format!(
        "old=$(cat {limit}); echo 1000 >{limit}
        $BPFPERF record -N -e cpu-clock:u {recording} -- ./app </dev/null; s=$?; echo $old >{limit}; exit $s"
    ));
    let [ours, perfs] = scripts(&bench, "", flags);
    assert_eq!(ours, perfs);
    assert!(
        ours.iter().any(|line| line.contains(" app::Parser::scan")),
        "{ours:#?}"
    );
    if recording.contains("max") {
        assert!(ours[0].contains(" 1000000 cpu-clock:u:"), "{ours:#?}");
    }
}

/// Moves a real recording's samples to even steps through one section of a mapped library.
fn spread_samples(recording: &Path, library: &str, section: &str, count: u64) {
    let mut code = None;
    let reading = Reader::open(recording)
        .unwrap()
        .for_each(Order::File, |record, _| {
            if let Body::Mapping(mapping) = &record.body
                && mapping.path.to_string_lossy().contains(library)
            {
                code = Some(mapping.clone());
            }
            Ok::<(), bpfperf::Error>(())
        });
    let (code, mut file) = (
        reading.map(|_| code.unwrap()).unwrap(),
        fs::read(recording).unwrap(),
    );
    let elf = fs::read(&code.path).unwrap();
    let elf = object::read::elf::ElfFile64::<object::Endianness>::parse(&*elf).unwrap();
    let (offset, size) = elf.section_by_name(section).unwrap().file_range().unwrap();
    let mut addresses =
        (0..count).map(|step| code.start + offset - code.offset + size * step / count);
    // The header has the records' start. A sample has its type, mode and size, an id, and its address.
    let mut at = usize::from_ne_bytes(*file[40..].first_chunk().unwrap());
    while addresses.size_hint().0 > 0 {
        if file[at..].starts_with(&9u32.to_ne_bytes()) {
            file[at + 4..][..2].copy_from_slice(&2u16.to_ne_bytes());
            file[at + 16..][..8].copy_from_slice(&addresses.next().unwrap().to_ne_bytes());
        }
        at += usize::from(u16::from_ne_bytes(*file[at + 6..].first_chunk().unwrap()));
    }
    fs::write(recording, file).unwrap();
}

/// Debian's libraries are stripped, have aliases, and call each other through stubs.
#[rstest]
#[case::stubs("libgnutls.so", ".plt")]
#[case::functions("libc.so", ".text")]
fn a_library_has_every_name_that_perf_gives(#[case] library: &str, #[case] section: &str) {
    let bench = Bench::new();
    bench.run(
        "$BPFPERF record -N -e syscalls:sys_enter_getppid -- $PERF bench syscall basic -l 1000",
    );
    spread_samples(&bench.0.path().join("perf.data"), library, section, 1000);
    let [ours, perfs] = bench.both("$TOOL script -i perf.data -F ip,sym,symoff,dso");
    let is_named = |line: &String| !line.contains(" [unknown] ");
    let (same, different): (Vec<_>, Vec<_>) = (ours.iter().zip(&perfs))
        .filter(|both| is_named(both.1))
        .partition(|both| both.0 == both.1);
    assert!(
        different.is_empty() && same.len() > 200,
        "{} and {different:#?}",
        same.len()
    );
}

#[rstest]
#[case::children("--children -s sym", 2)]
#[case::by_thread_and_cpu("--no-children -s pid,cpu", 1)]
fn report_equals_perfs(#[case] flags: &str, #[case] shares: usize) {
    let bench = Bench::new();
    let online = crate::support::guest().online;
    let [first, last] = [online.iter().next(), online.iter().last()].map(Option::unwrap);
    bench.run(&format!(
        "$PERF record -o perf.data -N --no-bpf-event --sample-cpu -g --kernel-callchains -e kmem:mm_page_alloc -- \
         taskset -c {first} sh -c '/bin/true; taskset -c {last} /bin/true'"
    ));
    let both = bench.both(&format!(
        "$TOOL report -i perf.data --stdio -n -g none {flags}"
    ));
    let [ours, perfs] = both.map(|rows| {
        let rows = rows.iter().filter(|row| !row.starts_with('#'));
        // perf pads its rows with a dash for each column that has no data.
        rows.map(|row| row.trim_end_matches([' ', '-']).to_owned())
            .collect::<BTreeSet<_>>()
    });
    assert!(ours.len() > 2 * shares, "{ours:#?}");
    assert_eq!(ours, perfs);
}

#[test]
fn flame_graph_tools_read_the_script() {
    use inferno::collapse::{Collapse, perf::Folder};
    let bench = Bench::new();
    write_app(&bench, "first", 2);
    bench.run("$BPFPERF record -N -g -e cpu-clock:u -c 2000000 -- ./app </dev/null");
    let mut folded = Vec::new();
    let script = bench.run("$BPFPERF script --header");
    Folder::default()
        .collapse(script.as_bytes(), &mut folded)
        .unwrap();
    let perfs = lines(&bench.run("$PERF script -i perf.data -G -F ip,sym"));
    let samples = perfs.iter().filter(|line| line.ends_with(" first")).count();
    let folded = String::from_utf8(folded).unwrap();
    assert!(
        folded.contains(&format!("app;first {}\n", samples * 2_000_000)),
        "{folded}"
    );

    let [ours, perfs] = bench.both("$TOOL report -i perf.data --header-only");
    for line in ours.iter().filter(|line| !line.starts_with("# event")) {
        assert!(perfs.contains(line), "{line} in {perfs:#?}");
    }
    assert!(
        ours.iter().any(|line| line.contains("record -N -g")),
        "{ours:#?}"
    );
}

#[rstest]
fn a_rebuilt_program_keeps_its_names(#[values("$BPFPERF", "$PERF")] recorder: &str) {
    let bench = Bench::new();
    let cache =
        "export PERF_BUILDID_DIR=$PWD/cache HOME=$PWD; ln -sfn cache .debug; mkdir -p cache";
    write_app(&bench, "before", 3);
    bench.run(&format!(
        "{cache}; {recorder} record -o perf.data -e cpu-clock:u -F 499 -- ./app </dev/null; rm app"
    ));
    write_app(&bench, "after", 4);
    let [ours, perfs] = scripts(&bench, &format!("{cache};"), "-F ip,sym");
    assert!(
        ours.iter().any(|line| line.ends_with(" before")),
        "{ours:#?}"
    );
    assert_eq!(ours, perfs);
}

#[rstest]
#[case::its_own(5, true)]
#[case::of_another_build(6, false)]
fn a_debug_file_is_found_by_build_id(#[case] id: u8, #[case] is_named: bool) {
    let bench = Bench::new();
    let folder = Path::new("/usr/lib/debug/.build-id/05");
    fs::create_dir_all(folder).unwrap();
    let write = |path: &Path, symbol, id| {
        let pieces = [
            (symbol, tiny_elf::spin(300)),
            (Symbol::Stripped, tiny_elf::read_and_exit()),
        ];
        tiny_elf::write(path, &pieces, Some(id));
    };
    write(&bench.0.path().join("app"), Symbol::Stripped, 5);
    write(
        &folder.join("05".repeat(19) + ".debug"),
        Symbol::Function("hidden"),
        id,
    );
    bench.run("$BPFPERF record -N -e cpu-clock:u -F 499 -- ./app </dev/null");
    let [ours, perfs] = scripts(&bench, "", "-F ip,sym");
    assert_eq!(
        ours.iter().any(|line| line.ends_with(" hidden")),
        is_named,
        "{ours:#?}"
    );
    assert_eq!(ours, perfs);
}
