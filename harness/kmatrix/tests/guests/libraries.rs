//! A dynamically linked program gets in a guest the libraries that it gets on the host.

use rstest::rstest;

use crate::support::{FOREIGN, HOST, Project, finish};

/// `library PATH [FLAG]..` makes one whose `which` gives its path. `program` prints that.
/// The C library and Debian's base tools have others of the names libm and libacl.
const TOOLS: &str = r#"
set -e
library() { mkdir -p "${1%/*}"; "$CC" -shared -fPIC "-DNAME=\"$1\"" which.c -Wl,-soname,"${1##*/}" -o "$@" $LIBC; }
program() { mkdir -p "${1%/*}"; "$CC" main.c -Wl,--allow-shlib-undefined -o "$@" $LIBC; }
relay() { mkdir -p "${1%/*}"; "$CC" -shared -fPIC relay.c -Wl,-soname,"${1##*/}" -o "$@" $LIBC; }
RUNPATH=-Wl,--enable-new-dtags,-rpath RPATH=-Wl,--disable-new-dtags,-rpath
"#;

/// kmatrix's compiler has only a static C library, so this one stands in for linking.
const STUB: &str = r#"
echo 'void __libc_start_main() {} void abort() {} void open() {} void puts() {}' >stub.c
"$CC" -shared -nostdlib -fno-builtin stub.c -Wl,-soname,libc.so.6 -o stub.so
LIBC="-nodefaultlibs stub.so"
"#;

const PROGRAMS: &str = r#"
for own in one two; do
    library $own/lib/libacl.so.1
    program $own/main $own/lib/libacl.so.1 $RUNPATH,'$ORIGIN/lib'
done
library deep/lib/more/libm.so.6
relay deep/lib/librelay.so deep/lib/more/libm.so.6 $RUNPATH,'${ORIGIN}/more'
program deep/main -Dwhich=relay deep/lib/librelay.so $RUNPATH,'$ORIGIN/lib'
library handed/lib/libm.so.6
relay handed/lib/librelay.so handed/lib/libm.so.6
program handed/main -Dwhich=relay handed/lib/librelay.so $RPATH,'$ORIGIN/lib'
library linked/real/libown.so.1.0
mv linked/real/libown.so.1.0 linked/real/file && ln -s real linked/lib && ln -s file linked/real/libown.so.1.0
program linked/main linked/real/file $RUNPATH,'$ORIGIN/lib'
library far/libfar.so && mkdir aside
program around/main far/libfar.so -Xlinker -rpath="$PWD/aside/../far"
library long/libm.so.6
program long/main long/libm.so.6 $RUNPATH,"$(seq -s: -f /nowhere/%g 600)":'$ORIGIN'
library bare/libm.so.6
program bare/main bare/libm.so.6 $RUNPATH,'$ORIGIN'
# It has no sections then.
for field in 'seek=40 count=8' 'seek=60 count=4'; do dd if=/dev/zero of=bare/main bs=1 conv=notrunc $field; done
library variable/libboth.so && library old/libboth.so && library new/libboth.so
program old/main old/libboth.so $RPATH,'$ORIGIN'
program new/main new/libboth.so $RUNPATH,'$ORIGIN'
"#;

fn built(compiler: &str, script: &str) -> Project {
    let project = Project::empty();
    project.write("which.c", "const char *which(void) { return NAME; }");
    project.write(
        "relay.c",
        "const char *which(void); const char *relay(void) { return which(); }",
    );
    project.write(
        "main.c",
        "#define _GNU_SOURCE\n#include <fcntl.h>\n#include <stdio.h>\nconst char *which(void);\n\
         int main(void) { return open(\"/tmp\", O_TMPFILE | O_RDWR, 0600) < 0 || puts(which()) < 0; }",
    );
    let build = project.program("sh", ["-c", &format!("{TOOLS}{script}")]);
    finish(&build.env("CC", compiler)).exits(0);
    project
}

/// `cargo xtask test hosts` has the other architecture without packages.
#[rstest]
#[case(HOST, "")]
#[case(HOST, "--package bookworm/sed")]
#[case(FOREIGN, "--package bookworm/sed")]
fn each_program_keeps_its_own(#[case] arch: &str, #[case] packages: &str) {
    let project = if arch == HOST {
        built("cc", PROGRAMS)
    } else {
        let compiler = Project::empty().run(&format!("compiler --arch {arch}"));
        built(compiler.exits(0).stdout.trim(), &[STUB, PROGRAMS].concat())
    };
    project.write(
        "all",
        "#!/bin/sh\nfor own in one two deep handed linked around long bare old new; do $own/main; done\n\
         echo sed runs | sed -n p\n",
    );
    let expected = "one/lib/libacl.so.1\ntwo/lib/libacl.so.1\ndeep/lib/more/libm.so.6\n\
        handed/lib/libm.so.6\nlinked/real/libown.so.1.0\nfar/libfar.so\nlong/libm.so.6\n\
        bare/libm.so.6\nold/libboth.so\nvariable/libboth.so\nsed runs\n";
    let prints_it = |command: duct::Expression| {
        let command = command.env("LD_LIBRARY_PATH", project.path("variable"));
        finish(&command).exits(0).prints(expected);
    };
    if arch == HOST {
        prints_it(project.program("sh", ["all"]));
    }
    // Some come with their folders, some alone, and one to another place.
    let copies =
        "all one two/main deep/main linked around/main long/main bare/main old/main new/main";
    let copies = copies.replace(' ', " --copy ");
    let moved = "--copy handed/main:/opt/elsewhere/main";
    project.write(
        "all",
        project.read("all").replace(" handed ", " /opt/elsewhere "),
    );
    prints_it(project.command(&format!(
        "run --arch {arch} {packages} --copy {copies} {moved} -- sh all"
    )));
}

#[test]
fn a_bundle_with_its_own_loader_and_c_library_stays_whole() {
    let script = r#"
        library bundle/libm.so.6
        program bundle/main bundle/libm.so.6 $RUNPATH,'$ORIGIN'
        loader=$(ldd bundle/main | grep -o '/[^ ]*/ld-linux[^ ]*' | tail -1)
        cp "$loader" "$("$CC" -print-file-name=libc.so.6)" bundle
        program bundle/main bundle/libm.so.6 $RUNPATH,'$ORIGIN' -Xlinker --dynamic-linker="$PWD/bundle/${loader##*/}"
    "#;
    let project = built("cc", script);
    let ran = project.run("run --package bookworm/sed -- bundle/main");
    ran.exits(0).prints("bundle/libm.so.6\n");
}

#[test]
fn a_packages_library_gets_the_own_build_of_what_it_needs() {
    let script = r#"
        mkdir variable && cp "$("$CC" -print-file-name=libgcc_s.so.1)" variable
        printf '%s\n' '#define _GNU_SOURCE' '#include <dlfcn.h>' 'const char *which(void) { Dl_info own;' \
            'return dladdr(dlsym(RTLD_DEFAULT, "_Unwind_Resume"), &own) ? own.dli_fname : "none"; }' >where.c
        program ./main where.c -ldl -Wl,--no-as-needed -l:libstdc++.so.6
    "#;
    let project = built("cc", script);
    let expected = format!("{}\n", project.path("variable/libgcc_s.so.1").display());
    let in_guest = project.command("run --package bookworm/libstdc++6 -- ./main");
    for command in [project.program("./main", [""; 0]), in_guest] {
        let command = command.env("LD_LIBRARY_PATH", project.path("variable"));
        finish(&command).exits(0).prints(&expected);
    }
}

#[test]
fn a_missing_library_is_named() {
    let script = "library lib/libown.so; program ./main lib/libown.so";
    let ran = built("cc", script).run("run -- ./main");
    ran.exits(126).says("needs libown.so");
}
