//! Resolves packages with an apt of our own in the cache. It checks the archive's signatures,
//! needs no root, and sees nothing of what the host has installed. The program is the host's on a
//! current Debian, where it works even once the mirror has dropped the pinned one.

use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Archive, program};
use crate::host::{self, Host};
use crate::store::cache::{self, Entry, Kind};
use kmatrix_model::arch::Arch;
use kmatrix_model::lock::{DEFAULT_RELEASE, PackageRequest, Pin, PinnedFile};
use kmatrix_model::secret::Url;
use kmatrix_model::usage;

const KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";
const METHODS: [&str; 7] = ["copy", "file", "gpgv", "http", "https", "rred", "store"];
/// Where Debian and Fedora keep their certificates. The others have one of these too.
const CERTIFICATES: [&str; 2] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
];
const INDEX_LIFETIME: Duration = Duration::from_mins(10);
const DATE_FORMAT: &str = "%Y%m%dT%H%M%SZ";

pub struct Apt {
    state: Entry,
    suite: String,
    /// The pinned apt, unless the host's is used.
    tree: Option<(Entry, Arch)>,
    _turn: File,
}

/// apt with its keyring, and dpkg for its tables of architectures.
pub fn packages(host: Arch) -> PackageRequest {
    PackageRequest {
        dependencies: true,
        ..PackageRequest::alone(DEFAULT_RELEASE, host, ["apt", "dpkg", "gpgv"])
    }
}

/// Keeps a name from being read as an option, a pattern or a line of sources.list.
fn check_name(kind: &str, name: &str) -> Result<()> {
    let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    if plain {
        Ok(())
    } else {
        Err(usage!("`{name}` is not the name of a Debian {kind}"))
    }
}

impl Apt {
    pub fn open(archive: &Archive, suite: &str, arch: Arch) -> Result<Self> {
        let Archive {
            host, ref mirrors, ..
        } = *archive;
        let cache = host.cache;
        check_name("release", suite)?;
        let newest_key = format!("/usr/share/keyrings/debian-archive-{DEFAULT_RELEASE}-stable.gpg");
        let has_own =
            Path::new(&newest_key).exists() && host.environment.which("apt-get").is_some();
        let tree = Arch::host()
            .filter(|_| !has_own)
            .map(|own| anyhow::Ok((archive.tree(&packages(own))?, own)));
        let tree = tree.transpose()?;
        let root = tree
            .as_ref()
            .map_or(Path::new("/"), |(tree, _)| tree.path());
        let keyring = host
            .environment
            .get("KMATRIX_KEYRING")
            .map_or(root.join(KEYRING), PathBuf::from);
        ensure!(
            keyring.exists(),
            "{} is missing; install debian-archive-keyring or set KMATRIX_KEYRING",
            keyring.display()
        );
        let key = cache::key(("apt", root, suite, arch, mirrors.list()?));
        let state = cache.entry(Kind::Tool, &key, |folder| {
            // apt keeps the mirror's URL here, with any password.
            fs::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
            for name in [
                "lists/partial",
                "cache/archives/partial",
                "empty",
                "keys",
                "methods",
            ] {
                fs::create_dir_all(folder.join(name))?;
            }
            Ok(fs::write(folder.join("status"), "")?)
        })?;
        let apt = Self {
            _turn: cache.exclusive("apt")?,
            suite: suite.into(),
            state,
            tree,
        };
        apt.configure(host, arch, &keyring)?;

        let stamp = apt.state.join("updated");
        let age = stamp
            .metadata()
            .and_then(|file| file.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age < INDEX_LIFETIME) {
            return Ok(apt);
        }
        let mut failure = anyhow!("no mirror");
        for root in mirrors.urls(&chrono::Utc::now().format(DATE_FORMAT).to_string(), "")? {
            match apt.update(archive, &root) {
                Ok(()) => {
                    File::create(stamp)?.set_modified(SystemTime::now())?;
                    return Ok(apt);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn configure(&self, host: Host, arch: Arch, keyring: &Path) -> Result<()> {
        fs::copy(keyring, self.state.join("keys/keyring.gpg"))?;
        let (folder, arch) = (self.state.path().display(), arch.debian);
        let mut settings = format!(
            r#"Dir::Etc "{folder}"; Dir::Etc::Parts "empty"; Dir::Etc::Main "status";
            Dir::Etc::SourceParts "empty"; Dir::Etc::PreferencesParts "empty";
            Dir::Etc::TrustedParts "keys";
            Dir::State "{folder}"; Dir::State::Status "{folder}/status"; Dir::Cache "{folder}/cache";
            APT::Architecture "{arch}"; APT::Architectures {{ "{arch}"; }};
            APT::Install-Recommends "false"; APT::Sandbox::User "root"; APT::Update::Error-Mode "any";
            APT::Cmd::Pattern-Only "true"; Acquire::Languages "none"; Acquire::Retries "2"; Debug::NoLocking "true";
            "#
        );
        if let Some((tree, own)) = &self.tree {
            let script = |name: &str, path: &str| {
                program::write_script(
                    &self.state.join("methods").join(name),
                    &program::command_line(tree.path(), *own, path),
                )
            };
            (METHODS.iter())
                .try_for_each(|name| script(name, &format!("usr/lib/apt/methods/{name}")))?;
            script("verify", "usr/bin/gpgv")?;
            let certificates = CERTIFICATES
                .map(Path::new)
                .into_iter()
                .find(|path| path.exists());
            let certificates = host
                .environment
                .get("SSL_CERT_FILE")
                .map(Path::new)
                .or(certificates);
            let (root, certificates) = (
                tree.path().display(),
                certificates.unwrap_or("".as_ref()).display(),
            );
            write!(
                settings,
                r#"Dir::Bin::Methods "{folder}/methods"; APT::Key::GPGVCommand "{folder}/methods/verify";
                APT::System "Debian dpkg interface"; Acquire::https::CaInfo "{certificates}";
                Dir::dpkg::cputable "{root}/usr/share/dpkg/cputable"; Dir::dpkg::tupletable "{root}/usr/share/dpkg/tupletable";
                "#
            )?;
        }
        Ok(fs::write(self.state.join("apt.conf"), settings)?)
    }

    fn update(&self, archive: &Archive, root: &Url) -> Result<()> {
        // A partial suite such as trixie-backports takes its dependencies from the whole one.
        let whole = self.suite.split_once('-').map(|(whole, _)| whole);
        let sources: Vec<_> = whole
            .into_iter()
            .chain([&*self.suite])
            .map(|suite| format!("deb {} {suite} main\n", root.expose()))
            .collect();
        fs::write(self.state.join("sources.list"), sources.concat())?;
        let mut update = self.command("apt-get", &["update"]);
        // apt reads only these spellings.
        if let Some(proxy) = archive.proxies.to(root) {
            let direct = archive.host.environment.in_either_case("no_proxy");
            update = update
                .env("http_proxy", proxy.expose())
                .env("https_proxy", proxy.expose())
                .env("no_proxy", direct.unwrap_or_default().replace(' ', ""));
        }
        host::output_of("apt-get", &update).map(drop)
    }

    fn run(&self, name: &str, arguments: &[&str]) -> Result<String> {
        host::output_of(name, &self.command(name, arguments))
    }

    fn command(&self, name: &str, arguments: &[&str]) -> duct::Expression {
        let mut line = match &self.tree {
            Some((tree, own)) => {
                program::command_line(tree.path(), *own, &format!("usr/bin/{name}"))
            }
            None => vec![name.into()],
        };
        line.extend(arguments.iter().map(ToString::to_string));
        duct::cmd(&line[0], &line[1..])
            .env("APT_CONFIG", self.state.join("apt.conf"))
            .env("LC_ALL", "C")
            .dir(self.state.join("empty"))
    }

    pub fn package_names(&self) -> Result<Vec<String>> {
        Ok(self
            .run("apt-cache", &["pkgnames"])?
            .lines()
            .map(String::from)
            .collect())
    }

    pub fn resolve(&self, request: &PackageRequest) -> Result<Pin> {
        let names = self.package_names()?;
        for name in &request.packages {
            check_name("package", name)?;
            if !names.contains(name) {
                let nearest = names
                    .iter()
                    .min_by_key(|other| strsim::levenshtein(name, other));
                let hint = nearest
                    .map(|other| format!("; did you mean `{other}`?"))
                    .unwrap_or_default();
                return Err(usage!(
                    "{} has no package `{name}` for {}{hint}",
                    self.suite,
                    request.arch
                ));
            }
        }
        let mut chosen: Vec<_> = request.packages.iter().cloned().collect();
        if request.dependencies {
            let mut arguments = vec!["install", "--simulate", "--target-release", &self.suite];
            arguments.extend(chosen.iter().map(String::as_str));
            // Each line reads `Inst NAME (VERSION ...`.
            chosen = (self.run("apt-get", &arguments)?.lines())
                .filter_map(|line| line.strip_prefix("Inst ")?.split_once(" ("))
                .filter_map(|(name, rest)| Some(format!("{name}={}", rest.split(' ').next()?)))
                .collect();
        } else {
            self.complete_kernels(&mut chosen, &names)?;
            self.complete_headers(&mut chosen)?;
        }
        let mut files: Vec<_> = self
            .records(&chosen)?
            .split("\n\n")
            .filter_map(pinned_file)
            .collect();
        ensure!(
            files.len() == chosen.len(),
            "apt describes {} of {} packages",
            files.len(),
            chosen.len()
        );
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Pin {
            suite: request.suite.clone(),
            arch: request.arch,
            packages: request.packages.clone(),
            dependencies: request.dependencies,
            date: self.index_date()?,
            files,
        })
    }

    fn records(&self, packages: &[String]) -> Result<String> {
        let mut arguments = vec!["show", "--no-all-versions", "--target-release", &self.suite];
        arguments.extend(packages.iter().map(String::as_str));
        self.run("apt-cache", &arguments)
    }

    /// Adds the rest of a kernel: the release that a metapackage stands for and, from Linux 6.19,
    /// the separate packages of its image, config and modules.
    fn complete_kernels(&self, chosen: &mut Vec<String>, available: &[String]) -> Result<()> {
        const PARTS: [&str; 3] = ["linux-binary-", "linux-base-", "linux-modules-"];
        let release_of = |name: &str| {
            let release = ["linux-image-"]
                .iter()
                .chain(&PARTS)
                .find_map(|prefix| name.strip_prefix(prefix))?;
            release
                .starts_with(|c: char| c.is_ascii_digit())
                .then(|| release.to_owned())
        };
        let records = self.records(chosen)?;
        let dependencies = records
            .lines()
            .filter_map(|line| line.strip_prefix("Depends: "))
            .flat_map(|list| list.split([' ', ',']));
        let images = dependencies
            .filter(|name| name.starts_with("linux-image-") && release_of(name).is_some());
        if chosen.iter().all(|name| name.starts_with("linux-image-")) {
            chosen.extend(images.map(String::from));
        }
        let releases: Vec<_> = chosen.iter().filter_map(|name| release_of(name)).collect();
        let parts = releases
            .iter()
            .flat_map(|release| PARTS.map(|part| format!("{part}{release}")));
        chosen.extend(parts.filter(|name| available.contains(name)));
        chosen.sort();
        chosen.dedup();
        Ok(())
    }

    /// Adds the headers that all flavours share, and kbuild, but no compiler or kernel.
    fn complete_headers(&self, chosen: &mut Vec<String>) -> Result<()> {
        let mut next = 0;
        while let Some(name) = chosen
            .get(next)
            .filter(|name| name.starts_with("linux-headers-"))
        {
            let record = self.records(std::slice::from_ref(name))?;
            let names = field(&record, "Depends")
                .unwrap_or_default()
                .split([' ', ',']);
            for part in ["linux-headers-", "linux-kbuild-"] {
                chosen.extend(
                    names
                        .clone()
                        .filter(|name| name.starts_with(part))
                        .map(String::from),
                );
            }
            next += 1;
        }
        Ok(())
    }

    fn index_date(&self) -> Result<String> {
        let endings = ["InRelease", "Release"].map(|name| format!("_{}_{name}", self.suite));
        let is_release = |file: &fs::DirEntry| {
            endings
                .iter()
                .any(|end| file.file_name().to_string_lossy().ends_with(end))
        };
        let release = fs::read_dir(self.state.join("lists"))?
            .flatten()
            .find(is_release)
            .context("apt kept no Release file")?;
        let release = fs::read_to_string(release.path())?;
        let date = field(&release, "Date").context("the Release file has no date")?;
        let date = chrono::DateTime::parse_from_rfc2822(&date.replace("UTC", "+0000"))?;
        Ok(date.to_utc().format(DATE_FORMAT).to_string())
    }
}

fn field<'a>(record: &'a str, name: &str) -> Option<&'a str> {
    record
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

fn pinned_file(record: &str) -> Option<PinnedFile> {
    Some(PinnedFile {
        path: field(record, "Filename")?.into(),
        size: field(record, "Size")?.parse().ok()?,
        sha256: field(record, "SHA256")?.into(),
    })
}
