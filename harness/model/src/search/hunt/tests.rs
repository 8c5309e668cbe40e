use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rstest::rstest;

use super::*;
use crate::arch::Arch;
use crate::topology::Topology;

fn can_be(machine: &Machine) -> bool {
    machine.cpus.check().is_ok() && (machine.arch.obstacle)(&machine.cpus, false).is_none()
}

fn space(seed: u64) -> Space<'static> {
    let all: crate::config::Map<_> = Topology::built_in().collect();
    Space {
        kernels: vec!["new".into(), "old".into()],
        arches: Arch::DEFAULT.into(),
        layouts: LAYOUTS.iter().map(|name| all[*name].clone()).collect(),
        is_layout_fixed: false,
        seed,
        can_be: &can_be,
    }
}

/// Hunts until `machines` are searched. `failing` gives the tests that fail in a probe.
fn hunt(
    space: Space,
    machines: usize,
    width: usize,
    failing: impl Fn(&Probe) -> Vec<&'static str>,
) -> Findings {
    hunt_so(Manner::default(), space, machines, width, failing)
}

/// Every sample has the tests whose names start with `s`, and the third has `third`.
fn hunt_so(
    manner: Manner,
    space: Space,
    machines: usize,
    width: usize,
    failing: impl Fn(&Probe) -> Vec<&'static str>,
) -> Findings {
    let mut hunt = Hunt::new(space, manner).unwrap();
    while let Next::Try(phase, probes) = hunt.advance(width) {
        let is_whole = phase == Phase::Search && probes[0].sample.is_none();
        if is_whole && hunt.findings.tried.len() >= machines {
            break;
        }
        // The guesses come first, as they may on a real host.
        for probe in probes.into_iter().take(width).rev() {
            let failure = |name: &str| Failure {
                test: ("s".into(), Some(name.into())),
                outcome: Outcome::Fail,
                reason: format!("lost {} events", probe.machine.cpus.possible.len()),
            };
            let mut names = failing(&probe);
            let has = |sample, name: &str| name.starts_with('s') || (sample, name) == (3, "third");
            names.retain(|name| probe.sample.is_none_or(|sample| has(sample, name)));
            let mut failures: Vec<_> = names.into_iter().map(failure).collect();
            failures.retain(|own| probe.tests.is_empty() || probe.tests.contains(&own.test));
            hunt.record(
                probe,
                Trial {
                    failures,
                    has_pass: true,
                    ..Trial::default()
                },
            );
        }
    }
    hunt.findings
}

fn only(fails: impl Fn(&Machine) -> bool) -> impl Fn(&Probe) -> Vec<&'static str> {
    move |probe| Vec::from_iter(fails(&probe.machine).then_some("t"))
}

fn summary(findings: &Findings) -> Vec<String> {
    let line = |own: &Finding| {
        format!(
            "{} | {} | {}",
            own.conditions.join(" and "),
            own.smallest.machine,
            own.nearest.machine
        )
    };
    findings.found.iter().map(line).collect()
}

#[rstest]
#[case(|own: &Machine| own.cpus.online != own.cpus.possible,
    "CPUs are offline | new/x86_64 with CPUs 0 of 0-1 | new/x86_64 with CPUs 0-1 of 0-1")]
#[case(|own: &Machine| own.cpus.online.has_hole() && own.cpus.online.contains(0),
    "online has a hole | new/x86_64 with CPUs 0,2 of 0-2 | new/x86_64 with CPUs 0-1 of 0-2")]
#[case(|own: &Machine| !own.cpus.online.contains(0),
    "CPU 0 is offline | new/aarch64 with CPUs 1 of 0-1 | new/aarch64 with CPUs 0 of 0-1")]
#[case(|own: &Machine| own.cpus.online.highest() > 1023,
    "a CPU with an id from 1024 on is online | new/x86_64 with CPUs 0,1024 of 0-1024 | new/x86_64 with CPUs 0,1023 of 0-1024")]
#[case(|own: &Machine| own.cpus.possible.has_hole(),
    "possible has a hole | new/aarch64 with CPUs 0 of 0,2 | new/aarch64 with CPUs 0 of 0-2")]
#[case(|own: &Machine| !own.cpus.memoryless.is_empty(),
    "there are several NUMA nodes and a node has no memory | new/x86_64 with CPUs 0-1 of 0-1, node 0=0, node 1=1, memoryless 1 | new/x86_64 with CPUs 0-1 of 0-1, node 0=0, node 1=1")]
#[case(|own: &Machine| own.kernel == "old",
    "the kernel is old | old/x86_64 with CPUs 0 of 0 | new/x86_64 with CPUs 0 of 0")]
#[case(|own: &Machine| own.arch.name == "aarch64" && own.cpus.online.len() > 2,
    "the architecture is aarch64 and 3 or more CPUs are online | new/aarch64 with CPUs 0-2 of 0-2 | new/aarch64 with CPUs 0,2 of 0-2")]
fn a_fault_is_found_once_with_its_cause(
    #[case] fails: fn(&Machine) -> bool,
    #[case] expected: &str,
) {
    assert_eq!(summary(&hunt(space(1), 30, 2, only(fails))), [expected]);
}

#[test]
fn tests_that_fail_alike_are_one_finding_and_another_cause_is_another() {
    let findings = hunt(space(1), 20, 2, |probe| {
        let cpus = &probe.machine.cpus;
        let tests = [
            ("a", cpus.online.has_hole()),
            ("b", cpus.online.has_hole()),
            ("c", cpus.threads() > 1),
        ];
        tests
            .into_iter()
            .filter_map(|(name, fails)| fails.then_some(name))
            .collect()
    });
    let seen = findings
        .found
        .iter()
        .map(|own| (own.conditions.join(""), own.tests.len()));
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [
            ("online has a hole".into(), 2),
            ("cores have several threads".into(), 1)
        ]
    );
}

#[rstest]
#[case(|probe: &Probe| probe.round == 0 && probe.machine.cpus.possible.len() == 160, "did not fail so again")]
#[case(|probe: &Probe| probe.round > 0 || probe.machine.cpus.possible.len() == 160, "control then did not pass")]
fn a_failure_counts_only_if_it_repeats_and_the_control_passes(
    #[case] fails: fn(&Probe) -> bool,
    #[case] why: &str,
) {
    let findings = hunt(space(1), 10, 1, |probe| {
        Vec::from_iter(fails(probe).then_some("t"))
    });
    assert!(findings.found.is_empty());
    assert!(findings.dismissed[0].remark.as_ref().unwrap().contains(why));
}

#[test]
fn a_stray_failure_while_shrinking_is_not_reported_as_the_smallest() {
    let findings = hunt(space(1), 1, 1, |Probe { machine, round, .. }| {
        let online = machine.cpus.online.to_string();
        Vec::from_iter((online == "0,2,5" || (online == "0,2" && *round == 1)).then_some("t"))
    });
    assert_eq!(
        summary(&findings),
        [" | new/x86_64 with CPUs 0,2,5 of 0-7 | new/x86_64 with CPUs 0-1 of 0-1"]
    );
}

#[test]
fn a_named_layout_is_never_changed_and_the_search_ends() {
    let hole = space(1).layouts.remove(1);
    let fixed = Space {
        layouts: vec![hole.clone()],
        is_layout_fixed: true,
        ..space(1)
    };
    let findings = hunt(fixed, usize::MAX, 3, |probe| {
        assert_eq!(probe.machine.cpus, hole);
        only(|own| own.kernel == "old")(probe)
    });
    assert_eq!((findings.tried.len(), findings.found.len()), (3, 1));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_threshold_is_found_exactly(limit in 3..=160_usize) {
        let findings = hunt(space(1), 7, 2, only(|own| own.cpus.possible.len() >= limit));
        let [Finding { smallest, nearest, conditions, .. }] = &findings.found[..] else {
            panic!("{:?}", summary(&findings));
        };
        prop_assert_eq!([smallest, nearest].map(|own| own.machine.cpus.possible.len()), [limit, limit - 1]);
        prop_assert_eq!(conditions, &[format!("{limit} or more CPUs are possible")]);
    }

    /// The fault follows no rule, so shrinking meets every kind of neighbour.
    #[test]
    fn any_number_of_cores_gives_the_same_true_findings(seed: u64, has_samples: bool, width in 2..6_usize) {
        let is_small = |own: &Machine| own.cpus.possible.len() < 20 && can_be(own);
        let manner = Manner { has_samples, ..Manner::default() };
        let space_of = |seed| Space { layouts: space(seed).layouts[..2].into(), can_be: &is_small, ..space(seed) };
        let control = space(seed).known().remove(0);
        let fails = |own: &Machine| *own != control && crate::text::draw(&(seed, own)).is_multiple_of(3);
        let [one, many] = [1, width].map(|width| hunt_so(manner, space_of(seed), 5, width, |probe| {
            assert!(can_be(&probe.machine));
            Vec::from_iter(fails(&probe.machine).then_some("sampled"))
        }));
        let (one, many_lines) = (summary(&one), summary(&many));
        prop_assert_eq!(&one[..], &many_lines[..one.len()]);
        for finding in many.found {
            prop_assert!(fails(&finding.smallest.machine) && !fails(&finding.nearest.machine));
        }
    }

    #[test]
    fn mixes_follow_the_seed(seed: u64) {
        let mixes = |seed| (0..5).map(|number| space(seed).mix(number).unwrap()).collect::<Vec<_>>();
        prop_assert_eq!(mixes(seed), mixes(seed));
        prop_assert_ne!(mixes(seed), mixes(seed ^ 1));
        prop_assert!(mixes(seed).iter().all(|own| can_be(own) && own.cpus.allowed().len() > 1));
    }
}

#[test]
fn a_test_that_fails_on_the_control_is_set_aside_and_the_others_are_hunted() {
    let findings = hunt(space(1), 20, 2, |probe| {
        let cpus = &probe.machine.cpus;
        ["always", "t"][..=usize::from(cpus.online != cpus.possible)].into()
    });
    let name = |own: &Failure| own.test.1.clone().unwrap();
    assert_eq!(
        findings.set_aside.iter().map(name).collect::<Vec<_>>(),
        ["always"]
    );
    let [found] = &findings.found[..] else {
        panic!("{:?}", summary(&findings))
    };
    assert_eq!((name(&found.failure), found.tests.len()), ("t".into(), 1));
    assert!(findings.dismissed.is_empty());
}

const SAMPLING: Manner = Manner {
    same_output: false,
    has_samples: true,
    first: false,
};

#[test]
fn a_sample_finds_the_first_fault_before_any_whole_suite_runs() {
    let first = Manner {
        first: true,
        ..SAMPLING
    };
    let findings = hunt_so(first, space(1), 30, 2, |probe| {
        assert!(probe.sample.is_some() || probe.tests.len() == 1);
        let has_hole = probe.machine.cpus.possible.has_hole();
        ["s1", "s2"].into_iter().filter(|_| has_hole).collect()
    });
    assert_eq!(
        summary(&findings),
        ["possible has a hole | new/aarch64 with CPUs 0 of 0,2 | new/aarch64 with CPUs 0 of 0-2"]
    );
    assert!(findings.tried.is_empty());
}

#[test]
fn whole_suites_find_what_the_samples_miss_and_only_they_count_as_tried() {
    let findings = hunt_so(SAMPLING, space(1), 3, 2, |probe| {
        let cpus = &probe.machine.cpus;
        let tests = [
            ("s-always", true),
            ("always", true),
            ("other", cpus.online.has_hole()),
        ];
        (tests.into_iter())
            .filter_map(|(name, fails)| fails.then_some(name))
            .collect()
    });
    assert_eq!(findings.found[0].conditions, ["online has a hole"]);
    assert_eq!((findings.found.len(), findings.set_aside.len()), (1, 2));
    let (known, tried) = (space(1).known(), findings.tried.len());
    assert_eq!(findings.sampled, known[tried + 1..]);
    assert_eq!(findings.unreached, known.len() - tried - 1);
}

#[rstest]
#[case(|cpus: &Topology| cpus.online != cpus.possible, [1, 0])]
#[case(|_: &Topology| true, [0, 1])]
fn a_test_that_the_controls_sample_lacks_is_found_or_set_aside(
    #[case] fails: fn(&Topology) -> bool,
    #[case] expected: [usize; 2],
) {
    let findings = hunt_so(SAMPLING, space(1), 0, 1, |probe| {
        Vec::from_iter(fails(&probe.machine.cpus).then_some("third"))
    });
    assert_eq!([findings.found.len(), findings.set_aside.len()], expected);
    assert!(findings.dismissed.is_empty() && findings.tried.is_empty());
}

#[rstest]
fn a_failure_behind_a_slow_machine_is_shrunk_when_the_search_is_cut_short(
    #[values(Manner::default(), SAMPLING)] manner: Manner,
) {
    let known = space(1).known();
    let (slow, failing) = (&known[2], &known[3]);
    let mut hunt = Hunt::new(space(1), manner).unwrap();
    while let Next::Try(phase, mut probes) = hunt.advance(2) {
        if phase != Phase::Shrink {
            probes.retain(|own| own.machine != *slow && known[..4].contains(&own.machine));
        }
        // Only the slow machine is left when the time is up.
        if probes.is_empty() && !hunt.visit_early_failure() {
            break;
        }
        for probe in probes {
            let failure = (probe.machine == *failing).then(|| Failure {
                test: TestId::default(),
                outcome: Outcome::Fail,
                reason: "lost".into(),
            });
            let trial = Trial {
                failures: Vec::from_iter(failure),
                has_pass: true,
                ..Trial::default()
            };
            hunt.record(probe, trial);
        }
    }
    let [found] = &hunt.findings.found[..] else {
        panic!("{:?}", summary(&hunt.findings))
    };
    assert!(found.smallest.machine == *failing);
    let whole = if manner.has_samples { 0 } else { 2 };
    assert_eq!(hunt.findings.unreached, known.len() - 1 - whole);
}

#[test]
fn a_common_cause_is_shrunk_without_the_machines_on_the_way() {
    let findings = hunt(space(1), 1, 1, |Probe { machine, .. }| {
        assert!(machine.cpus == space(1).layouts[1] || machine.cpus.possible.len() <= 3);
        Vec::from_iter(machine.cpus.online.has_hole().then_some("t"))
    });
    assert_eq!(findings.found[0].conditions, ["online has a hole"]);
}

#[test]
fn a_machine_on_which_the_failure_is_expected_can_be_the_smallest() {
    let first = Manner {
        first: true,
        ..Manner::default()
    };
    let mut hunt = Hunt::new(space(1), first).unwrap();
    while let Next::Try(_, mut probes) = hunt.advance(1) {
        let probe = probes.remove(0);
        let cpus = &probe.machine.cpus;
        let (outcome, reason) = match cpus.possible.len() {
            3 => (Outcome::Xfail, "it is known (lost 1)"),
            _ => (Outcome::Fail, "lost 2"),
        };
        let failure = cpus.online.has_hole().then(|| Failure {
            test: TestId::default(),
            outcome,
            reason: reason.into(),
        });
        let trial = Trial {
            failures: Vec::from_iter(failure),
            ..Trial::default()
        };
        hunt.record(probe, trial);
    }
    assert_eq!(
        summary(&hunt.findings),
        ["online has a hole | new/x86_64 with CPUs 0,2 of 0-2 | new/x86_64 with CPUs 0-1 of 0-2"]
    );
}
