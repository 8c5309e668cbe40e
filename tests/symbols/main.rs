//! Names in a real program of this host, whose main thread has ended. binutils is the witness.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use bpfperf::record::symbols::{AddressSpace, Objects};
use rstest::rstest;
use tempfile::TempDir;

struct App {
    folder: TempDir,
    child: Child,
    space: AddressSpace,
    /// The program's start, a static function, one in the vDSO, and generated code.
    addresses: Vec<u64>,
}

fn shell(folder: &TempDir, line: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", line])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

impl App {
    fn start(flags: &str, then: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("app.c"), include_str!("app.c")).unwrap();
        shell(
            &folder,
            &format!("cc -fPIE -pie -O1 {flags} app.c -o app -pthread -ldl; {then}"),
        );
        let mut command = Command::new(folder.path().join("app"));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let addresses = lines.next().unwrap().unwrap().split(' ').map(hex).collect();
        assert_eq!(lines.next().unwrap().unwrap(), "alone");
        // A thread can be joined a moment before it gives up its memory.
        while fs::read_link(format!("/proc/{}/root", child.id())).is_ok() {
            std::thread::yield_now();
        }
        let space = AddressSpace::of_process(child.id());
        Self {
            folder,
            child,
            space,
            addresses,
        }
    }

    fn name(&self, address: u64) -> Option<String> {
        let found = self.space.lookup(address, &mut Objects::default()).unwrap();
        found.symbol.map(|name| name.to_string())
    }
}

impl Drop for App {
    fn drop(&mut self) {
        self.child.wait().unwrap();
    }
}

#[rstest]
#[case::lazy("")]
#[case::bound("-Wl,-z,now")]
#[cfg_attr(
    target_arch = "x86_64",
    case::protected("-fcf-protection -Wl,-z,ibtplt")
)]
fn each_stub_has_the_name_that_objdump_gives(#[case] flags: &str) {
    let app = App::start(flags, "strip app");
    let stubs = shell(
        &app.folder,
        "objdump -d app | sed -n 's/ <\\([a-z_]*@plt\\)>:$/ \\1/p'",
    );
    assert!(stubs.lines().count() > 8, "{stubs}");
    for (address, name) in stubs.lines().filter_map(|line| line.split_once(' ')) {
        let found = [0, 7].map(|offset| app.name(app.addresses[0] + hex(address) + offset));
        assert_eq!(found.each_ref().map(Option::as_deref), [Some(name); 2]);
    }
}

#[rstest]
#[case::beside("", Some("hidden"))]
#[case::in_a_folder("mkdir .debug; mv app.dbg .debug", Some("hidden"))]
#[case::of_another_build("cc -O0 $FLAGS app.c -o app.dbg -pthread -ldl", None)]
#[case::missing("rm app.dbg", None)]
fn a_debug_link_leads_only_to_the_same_build(
    #[case] then: &str,
    #[case] expected: Option<&str>,
    #[values("-Wl,--build-id", "-Wl,--build-id=none")] flags: &str,
) {
    let split =
        "objcopy --only-keep-debug app app.dbg; strip app; objcopy --add-gnu-debuglink=app.dbg app";
    let app = App::start(flags, &format!("FLAGS={flags}; {split}; {then}"));
    assert_eq!(app.name(app.addresses[1]).as_deref(), expected);
}

#[test]
fn the_vdso_and_generated_code_have_names() {
    let app = App::start("", "");
    assert!(
        app.name(app.addresses[2])
            .unwrap()
            .ends_with("_clock_getres")
    );
    let (map, generated) = (
        format!("/tmp/perf-{}.map", app.child.id()),
        app.addresses[3],
    );
    fs::write(&map, format!("{generated:x} 10 LazyCompile:*main a.js:1\n")).unwrap();
    let found = [0xf, 0x10].map(|offset| app.name(generated + offset));
    fs::remove_file(map).unwrap();
    assert_eq!(found, [Some("LazyCompile:*main a.js:1".into()), None]);
}

#[rstest]
#[case("_ZN3app6Parser4scanEl", "app::Parser::scan")]
#[case(
    "_ZNSt6vectorIiSaIiEE9push_backERKi.cold",
    "std::vector<int, std::allocator<int> >::push_back"
)]
#[case("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write")]
#[case("_RNvCs1234_7mycrate4main", "mycrate::main")]
#[case("f", "f")]
fn names_are_demangled(#[case] mangled: &str, #[case] plain: &str) {
    let app = App::start("", &format!("objcopy --redefine-sym hidden={mangled} app"));
    assert_eq!(app.name(app.addresses[1]).as_deref(), Some(plain));
}
