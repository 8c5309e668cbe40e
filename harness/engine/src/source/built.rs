//! A kernel that is built from Debian's source package and config fragments.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kmatrix_model::arch::Arch;
use kmatrix_model::config::{Kconfig, KernelSource};
use kmatrix_model::lock::Pin;
use kmatrix_model::text::last_lines;
use kmatrix_model::usage;
use walkdir::WalkDir;

use super::local::image_in_tree;
use super::package::root::{Member, Root, each_in_tar};
use super::{Kernel, Parts, Site, kbuild, modules};
use crate::debian::{Archive, deb};
use crate::host::tools::Tool;
use crate::host::{Host, script};
use crate::store::cache::{BUILD_TREE, DOWNLOAD};
use crate::store::compression;
use crate::store::files::read_text;

/// They would change the kernel, and the cache's key knows nothing of them.
const NOT_INHERITED: &str = "unset KBUILD_OUTPUT KBUILD_EXTMOD KCONFIG_CONFIG KCONFIG_ALLCONFIG \
    KCFLAGS KCPPFLAGS KAFLAGS LLVM LOCALVERSION
export KBUILD_BUILD_USER=kmatrix KBUILD_BUILD_HOST=kmatrix";

/// Kept beside the image, the modules and the headers. A debugger wants the last.
const KEPT: [&str; 5] = [
    "modules.order",
    "modules.builtin",
    "modules.builtin.modinfo",
    "System.map",
    "vmlinux",
];

pub fn get(
    host: Host,
    archive: &Archive,
    source: &KernelSource,
    arch: Option<Arch>,
) -> Option<Result<Kernel>> {
    let KernelSource::Built { package, config } = source else {
        return None;
    };
    let kernel = || {
        let config = Kconfig::merge(config, package.arch, |path| read_text(path, 4))?;
        let pin = archive.pin(package)?;
        let inputs = (pin.hashes(), package.arch, config.text());
        Kernel::unpacked(host, inputs, arch, &|site| {
            build((host, archive), &pin, &config, site)
        })
    };
    Some(kernel().with_context(|| format!("the kernel from {package}")))
}

fn build(
    (host, archive): (Host, &Archive),
    pin: &Pin,
    config: &Kconfig,
    site: Site,
) -> Result<Parts> {
    let (arch, started) = (pin.arch, Instant::now());
    check_tools(host, arch, config)?;

    // Kbuild refuses a path with a space or a colon, and trips over others.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-+".contains(c);
    let work = if site.folder.to_string_lossy().chars().all(is_plain) {
        tempfile::tempdir_in(site.folder)?
    } else {
        tempfile::tempdir()?
    };
    let log = host.cache.root().join(format!("kernel-build-{arch}.log"));
    // One build uses all cores, and has the log to itself.
    let _turn = host.cache.exclusive("kernel-build")?;
    host.remark(format_args!(
        "building a kernel from {}, which takes minutes; its log is {}",
        pin.request(),
        log.display()
    ));
    let tree = unpack_source(archive, pin, Root::new(work.path(), site.cancel)?)?;
    let fragments = tree.with_file_name("kmatrix.config");
    fs::write(&fragments, config.text())?;
    let variables = kbuild::variables(host, arch, fragments);
    let run = |steps: &str| {
        let native = if arch.is_host() {
            "unset CROSS_COMPILE"
        } else {
            ""
        };
        let steps = format!("{NOT_INHERITED}\n{native}\n{steps}");
        ensure!(
            script::run(host, &steps, &tree, &variables, &log)?,
            "the build failed; {} ends:\n{}",
            log.display(),
            last_lines(&String::from_utf8_lossy(&fs::read(&log)?), 20)
        );
        Ok(())
    };
    run(kbuild::CONFIGURE)?;
    let lost = config.lost_in(&fs::read_to_string(tree.join(".config"))?);
    if !lost.is_empty() {
        return Err(usage!(
            "its config does not come out with {}. Such an option is misspelt, is not in this \
             version, or depends on another",
            lost.join(", ")
        ));
    }
    run(kbuild::COMPILE)?;
    let kept = site.folder.join(BUILD_TREE);
    keep(&tree, &kept)?;
    host.remark(format_args!("built it in {}s", started.elapsed().as_secs()));
    Ok(Parts::beside(&image_in_tree(&kept)?))
}

fn check_tools(host: Host, arch: Arch, config: &Kconfig) -> Result<()> {
    let tools = [Tool::Gcc, Tool::Make, Tool::Flex, Tool::Bison, Tool::Bc].into_iter();
    let for_btf = config.is_on("DEBUG_INFO_BTF").then_some(Tool::Pahole);
    Tool::require_all(tools.chain(for_btf), host.environment)?;
    let compiler = format!("{}-gcc", arch.gnu_triplet);
    ensure!(
        arch.is_host()
            || host.environment.get("CROSS_COMPILE").is_some()
            || host.environment.which(&compiler).is_some(),
        "this needs {compiler}, or CROSS_COMPILE. Debian and Ubuntu have it in gcc-{}",
        arch.gnu_triplet.replace('_', "-")
    );
    Ok(())
}

/// The package holds the sources as one archive.
fn unpack_source(archive: &Archive, pin: &Pin, mut root: Root) -> Result<PathBuf> {
    for package in archive.fetch(pin)? {
        deb::with_files(&package.join(DOWNLOAD), |files| {
            each_in_tar(files, |name, member| match member {
                Member::File { content, .. } if is_sources(name) => {
                    root.add_tar(compression::whole_file(std::io::BufReader::new(content))?)
                }
                _ => Ok(()),
            })
        })?;
    }
    let mut folders = fs::read_dir(root.close()?)?.flatten().map(|own| own.path());
    let tree = folders.find(|folder| folder.join("Kconfig").exists());
    tree.ok_or_else(|| usage!("that package has no kernel's sources; name a linux-source-VERSION"))
}

fn is_sources(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("linux-source-") && name.contains(".tar")
}

/// Copies as much of the build tree as a guest or a module's build can use.
fn keep(tree: &Path, to: &Path) -> Result<()> {
    let image = image_in_tree(tree)?;
    for file in WalkDir::new(tree) {
        let file = file?;
        let name = file.path().strip_prefix(tree)?;
        let is_kept = file.path() == image
            || KEPT.iter().any(|own| name == *own)
            || modules::name_of(name).is_some()
            || kbuild::is_for_modules(name);
        if is_kept && file.path().is_file() {
            fs::create_dir_all(to.join(name).with_file_name(""))?;
            fs::copy(file.path(), to.join(name))?;
        }
    }
    Ok(())
}
