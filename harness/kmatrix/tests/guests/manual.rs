//! Runs the manual's `console` blocks, and holds kmatrix to the output that they show.

use std::fmt::Write;

use rstest::rstest;

use crate::support::{HOST, KMATRIX, Project, finish};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const MARK: &str = "--- next command ---";

/// Columns are as wide as the architecture's name.
fn words(line: &str) -> String {
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Most of them run only in slow steps.
#[test]
fn every_example_has_a_plan() {
    let folders = std::fs::read_dir(format!("{REPOSITORY}/examples")).unwrap();
    let files = folders.map(|own| own.unwrap().path().join("matrix.yaml"));
    let files: Vec<_> = files.filter(|own| own.exists()).collect();
    assert!(!files.is_empty());
    for file in files {
        let words = ["plan".into(), "-f".into(), file];
        finish(&Project::empty().program(KMATRIX, words)).exits(0);
    }
}

#[rstest]
#[case("README.md", "examples", 2)]
#[case("docs/kmatrix/tutorial.md", "examples/tutorial/.", 12)]
fn the_commands_print_what_the_page_shows(
    #[case] page: &str,
    #[case] files: &str,
    #[case] count: usize,
) {
    let project = Project::empty();
    finish(&project.program("cp", ["-r", &format!("{REPOSITORY}/{files}"), "."])).exits(0);
    let page = std::fs::read_to_string(format!("{REPOSITORY}/{page}")).unwrap();
    let page = page
        .replace("cargo xtask kmatrix --yes", "kmatrix")
        .replace("/tmp/", "./");
    let blocks = page
        .split("```console")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap());
    let steps: Vec<_> = blocks
        .flat_map(|block| block.split("\n$ ").skip(1))
        .collect();
    assert_eq!(steps.len(), count);

    let mut script = String::from("kmatrix() { \"$KMATRIX\" \"$@\"; }\n");
    let on_this_host = |step: &str| {
        if step.starts_with("kmatrix plan") {
            step.into()
        } else {
            step.replace("x86_64", HOST)
        }
    };
    for step in &steps {
        let command = on_this_host(step.lines().next().unwrap());
        writeln!(
            script,
            "{command}\nstatus=$?; echo '{MARK}'; (exit $status)"
        )
        .unwrap();
    }
    let ran = finish(
        &project
            .program("bash", ["-c", &script])
            .env("KMATRIX", KMATRIX),
    );
    for (step, printed) in steps.iter().zip(ran.stdout.split(MARK)) {
        let mut lines = printed.lines().map(words);
        for shown in on_this_host(step).lines().skip(1).map(words) {
            assert!(
                lines.any(|line| line == shown),
                "no {shown:?} in:\n{printed}\n{}",
                ran.stderr
            );
        }
    }
    assert_eq!(ran.stdout.matches(MARK).count(), count, "{}", ran.stderr);
}

#[test]
fn every_relative_link_leads_to_a_file() {
    let pages = duct::cmd!("git", "ls-files", "*.md")
        .dir(REPOSITORY)
        .read()
        .unwrap();
    for page in pages
        .lines()
        .map(|page| std::path::Path::new(REPOSITORY).join(page))
        .filter(|page| !page.is_symlink())
    {
        let text = std::fs::read_to_string(&page).unwrap();
        let targets = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.is_empty() && !target.contains("://")) {
            assert!(
                page.with_file_name(target).exists(),
                "{} links to {target}",
                page.display()
            );
        }
    }
}

#[test]
fn events_are_json_lines_in_place_of_the_summary() {
    let project = Project::new("suites: { a: { command: [sh, -c, 'exit 3'] } }");
    let ran = project.run("matrix --message-format json").exits(1);
    let events: Vec<serde_json::Value> = ran
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let of_kind = |kind: &str| events.iter().find(|event| event["event"] == kind).unwrap();
    assert_eq!(
        of_kind("test-finished")["test"]["cause"],
        serde_json::json!({ "kind": "exit-status", "status": 3 })
    );
    assert_eq!(events.last().unwrap()["results"], project.results());
}
