use rstest::rstest;

use super::*;

const MATRIX: &str = "
format: 1
suites: { a: { command: [a] }, b: { command: [b] } }
profiles:
  default:
    - { kernels: [6.1, 6.12], topologies: [hole], suites: [a] }
    - { kernels: [6.12], topologies: [hole, no-cpu0], suites: [b] }
  lost:
    - { kernels: [6.12], suites: [a] }
    - { kernels: [6.1], launcher: virtme-ng, suites: [b] }
guests:
  - { memory: 1G, env: { A: 1, B: 1 } }
  - { arches: [aarch64], suites: [b], memory: 2G, env: { B: 2 } }
";

/// Flags are written `axis=value`, and cells come back as `id:suite+suite`.
fn plan(flags: &str) -> Result<Vec<String>> {
    let mut selection = Selection::default();
    for (axis, value) in flags
        .split_whitespace()
        .filter_map(|flag| flag.split_once('='))
    {
        match axis {
            "kernel" => selection.kernels.push(value.into()),
            "arch" if value == "all" => selection.all_arches = true,
            "arch" => selection.arches.push(value.parse().unwrap()),
            "topology" => selection.topologies.push(value.into()),
            "profile" => selection.profile = Some(value.into()),
            "suite" => selection.suites.push(value.into()),
            "launcher" => selection.launchers.push(value.parse().unwrap()),
            _ => selection.cells.push(value.into()),
        }
    }
    let plan = Plan::new(&crate::config::tests::parse(MATRIX)?, &selection)?;
    Ok(plan
        .cells
        .iter()
        .map(|cell| format!("{}:{}", cell.id, cell.suites.join("+")))
        .collect())
}

#[rstest]
#[case(
    "",
    "6.1/x86_64/hole:a 6.1/aarch64/hole:a 6.12/x86_64/hole:a+b 6.12/aarch64/hole:a+b 6.12/aarch64/no-cpu0:b"
)]
#[case("arch=x86_64", "6.1/x86_64/hole:a 6.12/x86_64/hole:a+b")]
#[case("suite=b arch=aarch64", "6.12/aarch64/hole:b 6.12/aarch64/no-cpu0:b")]
#[case("kernel=7.2", "7.2/x86_64/hole:a 7.2/aarch64/hole:a")]
#[case("topology=no-cpu0 arch=x86_64", "6.1/x86_64/no-cpu0:a")]
#[case("launcher=virtme-ng arch=aarch64", "6.12/aarch64/hole/virtme-ng:a")]
#[case("cell=6.12/arm64/HOLE/icount suite=b", "6.12/aarch64/hole/icount:b")]
#[case("cell=6.12/x86_64/hole cell=6.12/x86_64/hole", "6.12/x86_64/hole:a+b")]
#[case("cell=6.12/s390x/hole/PARALLEL", "6.12/s390x/hole/parallel:a")]
#[case(
    "arch=all kernel=6.12 topology=no-cpu0",
    "6.12/aarch64/no-cpu0:b 6.12/ppc64le/no-cpu0:a 6.12/riscv64/no-cpu0:a"
)]
fn flags_narrow_the_profile_or_add_to_it(#[case] flags: &str, #[case] cells: &str) {
    assert_eq!(plan(flags).unwrap().join(" "), cells);
}

#[rstest]
#[case(
    "cell=6.12/x86_64/no-cpu0 cell=6.1/x86_64/hole",
    "can take CPU 0 offline"
)]
#[case("arch=x86_64 topology=sparse topology=hole", "without gaps")]
#[case("kernel=6.1 launcher=virtme-ng", "needs a kernel with 9p")]
#[case("cell=6.12/x86_64/hole/icount", "no instruction counter")]
#[case("cell=6.12-16k/x86_64/hole", "does not exist for x86_64")]
#[case("profile=lost", "entry 2 of the profile `lost` has no cell")]
#[case("cell=6.12/aarch64/hole/icount/parallel", "in one thread")]
#[case("cell=6.12/x86_64/hole/parallel", "QEMU can crash")]
#[case("cell=6.1/s390x/hole", "does not exist for s390x")]
#[case("cell=6.12/aarch64/huge", "has up to")]
#[case("cell=6.12/s390x/numa", "no nodes")]
#[case("cell=6.12/hole", "KERNEL/ARCH/TOPOLOGY")]
#[case("topology=hoel", "did you mean `hole`")]
fn what_is_named_and_cannot_be_says_why(#[case] flags: &str, #[case] reason: &str) {
    let error = plan(flags).unwrap_err().to_string();
    assert!(error.contains(reason), "{error}");
}

#[test]
fn later_guest_entries_win_where_they_match() {
    let config = crate::config::tests::parse(MATRIX).unwrap();
    let cell = Cell::new(
        CellId::parse("6.12/aarch64/no-cpu0", &config).unwrap(),
        &config,
    )
    .unwrap();
    let summary = |suite| {
        let settings = cell.settings(&config, suite);
        format!(
            "{} {} {}",
            settings.memory.unwrap(),
            settings.env["A"],
            settings.env["B"]
        )
    };
    assert_eq!(
        [summary(Some("a")), summary(Some("b")), summary(None)],
        ["1024M 1 1", "2048M 1 2", "1024M 1 1"]
    );
    assert_eq!(cell.settings(&config, None).env["KMATRIX_HOTPLUG"], "0,3");
}

#[rstest]
#[case("6.18/aarch64/hole", true)]
#[case("6.18/x86_64/hole", false)]
#[case("6.12/aarch64/hole", false)]
fn only_the_kernel_that_needs_it_keeps_a_boot_console(#[case] id: &str, #[case] is_kept: bool) {
    let config = Config::without_file(crate::config::built_in_kernels().unwrap());
    let cell = Cell::new(CellId::parse(id, &config).unwrap(), &config).unwrap();
    assert_eq!(cell.kernel_args.contains(&"keep_bootcon".into()), is_kept);
}

#[rstest]
#[case("x86_64", "no-cpu0", "AuthenticAMD", true)]
#[case("x86_64", "no-cpu0", "GenuineIntel", false)]
#[case("x86_64", "wide", "AuthenticAMD", false)]
#[case("aarch64", "wide", "GICv2", true)]
#[case("aarch64", "hole", "GICv2", false)]
#[case("aarch64", "wide", "GICv3", false)]
fn kvm_cannot_give_every_topology_on_every_host(
    #[case] arch: Arch,
    #[case] topology: &str,
    #[case] host: &str,
    #[case] is_emulated: bool,
) {
    let (_, cpus) = crate::topology::Topology::built_in()
        .find(|(name, _)| *name == topology)
        .unwrap();
    assert_eq!(
        (arch.kvm_obstacle)(&cpus, &|_| host.into()).is_some(),
        is_emulated
    );
}

#[rstest]
#[case("0-7", false)]
#[case("0-8", true)]
fn a_gic_v2_must_reach_the_spare_cpu_too(#[case] possible: &str, #[case] is_emulated: bool) {
    let cpus = crate::topology::Topology::flat(possible.parse().unwrap(), "0-7".parse().unwrap());
    let arch: Arch = "aarch64".parse().unwrap();
    assert_eq!(
        (arch.kvm_obstacle)(&cpus, &|_| "GICv2".into()).is_some(),
        is_emulated
    );
}

fn cells_of(keys: &str, profile: &str) -> Vec<CellId> {
    let text = format!("format: 1\n{keys}\nprofiles: {{ default: [{{ {profile} }}] }}");
    let config = crate::config::tests::parse(&text).unwrap();
    let plan = Plan::new(&config, &Selection::default()).unwrap();
    plan.cells.into_iter().map(|cell| cell.id).collect()
}

fn along(cells: &[CellId], axis: fn(&CellId) -> String) -> String {
    let values: std::collections::BTreeSet<_> = cells.iter().map(axis).collect();
    Vec::from_iter(values).join(" ")
}

#[test]
fn an_axis_that_is_left_out_means_what_it_did_in_the_first_release() {
    let cells = cells_of("topologies: { NUMA: { possible: 0-1, online: 0 } }", "");
    assert_eq!(
        along(&cells, |id| id.kernel.clone()),
        "5.10 6.1 6.12 6.12-16k 6.18 7.2"
    );
    assert_eq!(along(&cells, |id| id.arch.to_string()), "aarch64 x86_64");
    assert_eq!(
        along(&cells, CellId::column),
        "NUMA equal hole no-cpu0 spare sparse wide"
    );
}

#[test]
fn the_word_all_asks_for_everything_unless_it_is_a_name() {
    let own = "kernels: { a: { path: a }, b: { path: b, on_request: true } }";
    let cells = cells_of(own, "kernels: all, arches: ALL, topologies: [hole, all]");
    assert_eq!(along(&cells, |id| id.kernel.clone()), "a b");
    assert_eq!(
        along(&cells, |id| id.arch.to_string()),
        "aarch64 ppc64le riscv64 s390x x86_64"
    );
    assert!(along(&cells, CellId::column).contains("hole hotplug huge"));
    assert_eq!(along(&cells_of(own, ""), |id| id.kernel.clone()), "a");
    let cells = cells_of(
        "topologies: { all: { possible: 0-3, online: 0-3 } }",
        "topologies: all",
    );
    assert_eq!(along(&cells, CellId::column), "all");
}
