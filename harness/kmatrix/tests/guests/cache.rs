//! Downloads, snapshots and the cache that holds them.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use crate::mirror::{Fault, Mirror};
use crate::support::*;

const FETCH: &str = "fetch --kernel 6.12 --arch x86_64";

#[test]
fn bad_mirrors_are_retried_then_passed_over_and_nothing_bad_is_cached() {
    let kmatrix = Installed::new();
    let bad = [
        Fault::Stalls,
        Fault::CutsShort,
        Fault::Gone,
        Fault::Corrupts,
    ]
    .map(Mirror::with);
    let flags = bad
        .each_ref()
        .map(|mirror| format!("--mirror {}", mirror.url))
        .join(" ");
    let ran = finish(
        &kmatrix
            .command(&format!("{FETCH} {flags}"))
            .env("KMATRIX_STALL_TIMEOUT", "2s"),
    );
    ran.exits(125)
        .says("timed out")
        .says("404")
        .says("SHA-256")
        .says("kmatrix cache import")
        .says("kmatrix lock --update");
    assert_eq!(
        bad.each_ref().map(|mirror| mirror.requests("")),
        [3, 3, 1, 1]
    );
    assert!(kmatrix.entries("downloads").is_empty());

    let resuming = Mirror::with(Fault::DropsOnce);
    kmatrix
        .run(&format!(
            "{FETCH} --mirror {} --mirror {}/{{timestamp}}",
            bad[2].url, resuming.url
        ))
        .exits(0);
    assert_eq!(
        [
            resuming.requests("linux-image"),
            resuming.requests("Z/pool/")
        ],
        [2, 6]
    );

    for download in kmatrix.entries("downloads") {
        fs::write(download.join("file"), "rotten").unwrap();
    }
    let faithful = Mirror::faithful();
    kmatrix
        .run(&format!("{FETCH} --mirror {}", faithful.url))
        .exits(0);
    assert_eq!(faithful.requests(""), 3);

    let other = Installed::new();
    kmatrix.run("cache export all.tar").exits(0);
    fs::rename(
        kmatrix.project.path("all.tar"),
        other.project.path("all.tar"),
    )
    .unwrap();
    other
        .run("cache import all.tar")
        .exits(0)
        .says("imported 3 files");
    other
        .run(&format!("{FETCH} --mirror {}", bad[2].url))
        .exits(0);
    other
        .run("cache import bin/kmatrix")
        .exits(2)
        .says("not a file from");
}

#[test]
fn a_slow_but_steady_download_finishes() {
    let (kmatrix, slow) = (Installed::new(), Mirror::with(Fault::Trickles));
    let fetch = kmatrix.command(&format!("{FETCH} --mirror {}", slow.url));
    finish(&fetch.env("KMATRIX_STALL_TIMEOUT", "3s")).exits(0);
    assert_eq!(slow.requests(""), 3);
}

#[test]
fn each_redirect_has_its_own_proxy_and_a_login_stays_with_its_server() {
    let (seen, requests) = std::sync::mpsc::channel();
    let [first, second, proxy] = ["first", "second", "proxy"].map(|name| {
        let seen = seen.clone();
        crate::server::start(move |request| {
            let login = request.authorization.as_deref().unwrap_or("nobody");
            seen.send(format!("{name} for {login}")).unwrap();
            Err(404)
        })
    });
    let hops = [&first, &second, "far.invalid"].map(|next| format!("/moved/http://{next}"));
    let (hops, hash, kmatrix) = (hops.concat(), "0".repeat(64), Installed::new());
    let url = format!("http://bob:p%40ss@{first}{hops}/vmlinuz#sha256={hash}");
    let fetch = kmatrix.command(&format!("fetch --arch x86_64 --kernel {url}"));
    let mirror = Mirror::faithful();
    let fetch = (fetch.env("KMATRIX_MIRROR", &mirror.url)).env("http_proxy", proxy);
    let ran = finish(&fetch.env("no_proxy", "localhost, 127.0.0.0/8"));
    ran.exits(125).says("vmlinuz: http status: 404");
    // As `printf bob:p@ss | base64` gives.
    let bob = "first for Basic Ym9iOnBAc3M=";
    assert_eq!(
        requests.try_iter().collect::<Vec<_>>(),
        [bob, bob, "second for nobody", "proxy for nobody"]
    );
}

/// Squid, by default, forwards plain requests and refuses a tunnel to any port but 443.
#[test]
fn an_http_proxy_is_asked_for_the_url_and_not_for_a_tunnel() {
    let (kmatrix, proxy, gone) = (
        Installed::new(),
        Mirror::faithful(),
        Mirror::with(Fault::Gone),
    );
    let fetch = kmatrix.command(&format!("{FETCH} --mirror {}", gone.url));
    let fetch = fetch
        .env("http_proxy", proxy.url.trim_end_matches("/debian"))
        .env("https_proxy", &gone.url);
    finish(
        &fetch
            .env_remove("no_proxy")
            .env_remove("NO_PROXY")
            .env_remove("HTTP_PROXY"),
    )
    .exits(0);
    assert_eq!(
        [
            proxy.requests(&format!("{}/pool/", gone.url)),
            gone.requests("")
        ],
        [3, 0]
    );
}

#[test]
fn a_killed_download_is_not_cached() {
    let (kmatrix, stalling, faithful) = (
        Installed::new(),
        Mirror::with(Fault::Stalls),
        Mirror::faithful(),
    );
    let fetching = kmatrix
        .command(&format!("{FETCH} --mirror {}", stalling.url))
        .stderr_null()
        .start()
        .unwrap();
    eventually("the download began", || {
        (stalling.requests("") > 0).then_some(())
    });
    fetching.kill().unwrap();
    fetching.wait().unwrap();
    assert!(kmatrix.entries("downloads").is_empty());
    kmatrix
        .run(&format!("{FETCH} --mirror {}", faithful.url))
        .exits(0);
    assert_eq!(faithful.requests(""), 3);
}

/// One story, since each fresh cache costs an unpacking and a boot.
#[test]
#[ignore = "slow; `cargo xtask test slow-harness` runs it"]
fn snapshots_are_shared_kept_current_and_replaced_when_damaged() {
    let (kmatrix, mirror, gone) = (
        Installed::new(),
        Mirror::faithful(),
        Mirror::with(Fault::Gone),
    );
    let run = |mirror: &Mirror, flags: &str, command: &str| {
        kmatrix
            .run(&format!(
                "run --arch x86_64 --mirror {} {flags} -- {command}",
                mirror.url
            ))
            .exits(0)
            .stdout
    };
    // The kernel's log has the timing of one particular boot.
    let boot = |flags: &str| run(&gone, flags, "sh -c 'dmesg | head -200'");

    std::thread::scope(|threads| {
        threads.spawn(|| run(&mirror, "", "true"));
        threads.spawn(|| run(&mirror, "", "true"));
    });
    assert_eq!(
        [
            mirror.requests("linux-image"),
            kmatrix.entries("snapshots").len()
        ],
        [1, 2]
    );

    let first = boot("");
    assert_eq!(
        boot("--possible 0-7 --online 0-1"),
        first,
        "a topology of the same shape shares the boot"
    );
    assert_ne!(boot("--cold"), first);
    assert_eq!(gone.requests(""), 0, "a warm cache works offline");

    let seconds = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, clock, after) = (seconds(), run(&gone, "", "date +%s"), seconds());
    assert!(
        (before..=after).contains(&clock.trim().parse().unwrap()),
        "{clock} is outside {before}..={after}"
    );
    let random = || run(&gone, "", "od -N16 -An -tx1 /dev/urandom");
    assert_ne!(random(), random());

    let written = |path: &str| run(&gone, "", &format!("sh -c 'ls {path}; touch {path}'"));
    assert_eq!(
        [written("/tmp/mark"), written("/tmp/mark")],
        ["", ""],
        "a guest's writes never reach its snapshot"
    );
    assert_eq!(boot(""), first);

    // One bit, in the memory of one snapshot and in the record of the next.
    for (snapshot, name) in
        (kmatrix.entries("snapshots").iter()).zip(["memory", "record"].iter().cycle())
    {
        let file = fs::File::options()
            .read(true)
            .write(true)
            .open(snapshot.join(name))
            .unwrap();
        let (middle, mut byte) = (file.metadata().unwrap().len() / 2, [0]);
        file.read_exact_at(&mut byte, middle).unwrap();
        file.write_all_at(&[byte[0] ^ 1], middle).unwrap();
    }
    let rebuilt = kmatrix
        .run("run --arch x86_64 -- sh -c 'dmesg | head -200'")
        .exits(0);
    assert!(rebuilt.stdout != first && rebuilt.stderr.is_empty());
    assert_eq!(boot(""), rebuilt.stdout);

    let initramfs = || fs::read(kmatrix.entries("initramfs")[0].join("initramfs")).unwrap();
    let earlier = initramfs();
    kmatrix.run("cache").exits(0).says("snapshots  3");
    kmatrix
        .run("cache prune --kind snapshots --kind initramfs --kind packages")
        .exits(0);
    assert!(kmatrix.entries("initramfs").is_empty());
    run(&gone, "", "true");
    assert!(
        initramfs() == earlier,
        "the same inputs give the same initramfs"
    );
    let another = kmatrix.command("run --arch x86_64 --possible 0-7 --online 0-1 -- true");
    finish(&another.env("KMATRIX_CACHE_LIMIT", "1M")).exits(0);
    assert!(kmatrix.entries("snapshots").is_empty(), "the limit is kept");
}

/// The mirrors that `doctor` finds where apt has these repositories, of which `labelled` is Debian.
fn mirrors_from_apt(repositories: &[&str], labelled: Option<&str>) -> String {
    let project = Project::empty();
    let source = |path| format!("deb [trusted=yes arch=amd64] http://127.0.0.1/{path} stable main");
    let sources: Vec<_> = repositories.iter().map(source).collect();
    project.write("etc/apt/sources.list", sources.join("\n"));
    project.write("var/lib/dpkg/status", "");
    if let Some(path) = labelled {
        let lists = format!("var/lib/apt/lists/127.0.0.1_{path}_dists_stable");
        project.write(&format!("{lists}_Release"), "Label: Debian\n");
        project.write(&format!("{lists}_main_binary-amd64_Packages"), "");
    }
    let root = project.path("");
    let config = format!("Dir \"{}\";\nDir::Cache::pkgcache \"\";\n", root.display());
    project.write("apt.conf", config + "Dir::Cache::srcpkgcache \"\";\n");
    let doctor = project
        .command("doctor")
        .env("APT_CONFIG", project.path("apt.conf"))
        .env("XDG_CONFIG_HOME", project.path("config"))
        .env_remove("KMATRIX_MIRROR");
    let report = finish(&doctor).stdout;
    let found = report.split_whitespace();
    let found: Vec<_> = found
        .filter_map(|word| word.strip_prefix("http://127.0.0.1/"))
        .collect();
    found.join(" ")
}

#[rstest::rstest]
#[case::a_fresh_container(&["debian", "debian-security"], None, "debian/")]
#[case::a_mirror_of_any_name(&["copy"], Some("copy"), "copy/")]
#[case::beside_a_vendor(&["vendor/debian", "copy"], Some("copy"), "copy/")]
#[case::another_distribution(&["ubuntu"], None, "")]
fn the_mirror_is_the_one_that_apt_gets_debian_from(
    #[case] repositories: &[&str],
    #[case] labelled: Option<&str>,
    #[case] expected: &str,
) {
    assert_eq!(mirrors_from_apt(repositories, labelled), expected);
}
