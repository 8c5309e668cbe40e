//! The loading commands, and `-e FILE` for the others.

mod event_files;
mod event_flags;
pub mod load;
mod target;
pub mod verify;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use bpfperf::loader::Compiler;
pub use event_files::{EventFiles, Filters};
pub use event_flags::EventFlags;

/// How a `.c` file is compiled.
#[derive(clap::Args)]
struct CompileFlags {
    /// Pass a flag to clang when compiling a .c file (repeatable)
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    cflag: Vec<OsString>,
    /// Save the object that is compiled from the .c file
    #[arg(long, value_name = "PATH")]
    keep_object: Option<PathBuf>,
}

impl CompileFlags {
    fn plain_compiler(&self) -> Compiler {
        self.cflag.iter().fold(Compiler::default(), Compiler::flag)
    }

    /// The compiler for these `files`, which keeps the object if asked to.
    fn compiler(&self, files: &[impl AsRef<Path>]) -> anyhow::Result<Compiler> {
        let compiler = self.plain_compiler();
        let Some(path) = &self.keep_object else {
            return Ok(compiler);
        };
        let sources = files
            .iter()
            .filter(|file| has_extension(file.as_ref(), "c"))
            .count();
        anyhow::ensure!(
            sources == 1,
            "--keep-object needs exactly one .c file, not {sources}"
        );
        Ok(compiler.keep_object(path))
    }
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|found| found.eq_ignore_ascii_case(wanted))
}
