//! Compiles the BPF programs into `OUT_DIR`.
//!
//! | Source | Outputs |
//! |---|---|
//! | `bpf/NAME.bpf.c` | `NAME.bpf.o`, `NAME.skel.rs`, and an entry in `objects.rs` |
//! | `tests/bpf/NAME.bpf.c` | the same under `tests/` |
//! | `tests/loader/programs/NAME.c` | `loader/NAME.FLAVOUR.o`, as clang writes them |

#[path = "src/loader/clang.rs"]
mod clang;

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use libbpf_cargo::SkeletonBuilder;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The ways in which users build the objects that they hand to the loader.
const FLAVOURS: [(&str, &[&str]); 3] = [
    ("debug", &["-g"]),
    ("legacy", &["-DLEGACY_MAPS"]),
    ("debug-legacy", &["-g", "-DLEGACY_MAPS"]),
];

fn main() -> ExitCode {
    if let Err(error) = build() {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-env-changed=CLANG");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let compiler = Compiler::find()?;
    compiler.skeletons(Path::new("bpf"), &out)?;
    // The published package has no tests.
    if Path::new("tests/bpf").is_dir() {
        compiler.skeletons(Path::new("tests/bpf"), &out.join("tests"))?;
    }
    if Path::new("tests/loader/programs").is_dir() {
        compiler.flavours(Path::new("tests/loader/programs"), &out.join("loader"))?;
    }
    Ok(())
}

struct Compiler {
    clang: PathBuf,
    /// Covers what goes into every output: clang, this script and the shared headers.
    common: DefaultHasher,
}

impl Compiler {
    fn find() -> Result<Self> {
        let clang = clang::find()?;
        let mut common = DefaultHasher::new();
        for program in [&clang, &env::current_exe()?] {
            (program, fs::metadata(program)?.modified()?).hash(&mut common);
        }
        hash_headers(Path::new("bpf"), &mut common)?;
        Ok(Self { clang, common })
    }

    fn skeletons(&self, sources: &Path, out: &Path) -> Result<()> {
        let mut index = String::from("[\n");
        self.each_source(sources, ".bpf.c", out, |source, name, changed| {
            let object = out.join(format!("{name}.bpf.o"));
            if changed {
                SkeletonBuilder::new()
                    .source(source)
                    .obj(&object)
                    .clang(&self.clang)
                    .clang_args(["-Ibpf", "-Wall"])
                    // An absent formatter is skipped. rustup's stand-in for one would fail the build.
                    .rustfmt(out.join("no-rustfmt"))
                    .build_and_generate(out.join(format!("{name}.skel.rs")))
                    .map_err(|error| format!("{error:#}"))?;
            }
            let path = object.to_string_lossy();
            writeln!(index, "({name:?}, include_bytes!({path:?}).as_slice()),")?;
            Ok(())
        })?;
        index.push_str("]\n");
        let index_path = out.join("objects.rs");
        if !holds(&index_path, &index) {
            fs::write(index_path, index)?;
        }
        Ok(())
    }

    fn flavours(&self, sources: &Path, out: &Path) -> Result<()> {
        self.each_source(sources, ".c", out, |source, name, changed| {
            for (flavour, flags) in FLAVOURS.iter().filter(|_| changed) {
                let status = Command::new(&self.clang)
                    .args(["-target", "bpf", "-O2", "-Wall", "-fno-stack-protector"])
                    .args(*flags)
                    .arg("-c")
                    .arg(source)
                    .arg("-o")
                    .arg(out.join(format!("{name}.{flavour}.o")))
                    .status()?;
                if !status.success() {
                    return Err(format!("cannot compile {}", source.display()).into());
                }
            }
            Ok(())
        })
    }

    /// Calls `make(source, name, changed)` for each source, and deletes the outputs of those that are gone.
    fn each_source(
        &self,
        sources: &Path,
        suffix: &str,
        out: &Path,
        mut make: impl FnMut(&Path, &str, bool) -> Result<()>,
    ) -> Result<()> {
        println!("cargo::rerun-if-changed={}", sources.display());
        fs::create_dir_all(out)?;
        let mut common = self.common.clone();
        out.hash(&mut common);
        hash_headers(sources, &mut common)?;

        let mut names = BTreeSet::from(["objects".to_owned()]);
        for (name, source) in files_ending(sources, suffix)? {
            let mut inputs = common.clone();
            fs::read(&source)?.hash(&mut inputs);
            let fingerprint = inputs.finish().to_string();
            let stamp = out.join(format!("{name}.stamp"));
            let changed = !holds(&stamp, &fingerprint);
            if changed {
                // Outputs that a failure leaves half written must match no source.
                fs::write(&stamp, "")?;
            }
            make(&source, &name, changed)?;
            if changed {
                fs::write(&stamp, fingerprint)?;
            }
            names.insert(name);
        }
        for (file_name, output) in files_ending(out, "")? {
            let made_from = |name| file_name.starts_with(&format!("{name}."));
            if !names.iter().any(made_from) {
                fs::remove_file(output)?;
            }
        }
        Ok(())
    }
}

fn holds(path: &Path, text: &str) -> bool {
    fs::read(path).is_ok_and(|found| found == text.as_bytes())
}

fn hash_headers(folder: &Path, hasher: &mut DefaultHasher) -> Result<()> {
    for (name, header) in files_ending(folder, ".h")? {
        (name, fs::read(header)?).hash(hasher);
    }
    Ok(())
}

/// The files whose names end in `suffix`, sorted, each with its name less the suffix.
fn files_ending(folder: &Path, suffix: &str) -> Result<BTreeSet<(String, PathBuf)>> {
    let mut files = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(suffix)
            && entry.path().is_file()
        {
            files.insert((name.to_owned(), entry.path()));
        }
    }
    Ok(files)
}
