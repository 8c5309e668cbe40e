format: 1
kernels: vm-images/kernels.yaml

topologies:
  # The machine on which `perf stat -b` first crashed.
  original: { possible: "0-31", online: "0-23" }

suites:
  counting: { cargo: { test: counting, libraries: &libbpf [libelf-dev, zlib1g-dev] } }
  synthesis: { cargo: { test: synthesis, libraries: *libbpf } }
  sched: { cargo: { test: sched, libraries: *libbpf } }
  loader: { cargo: { test: loader, libraries: *libbpf } }
  tools: { cargo: { test: tools, libraries: *libbpf } }
  loader-cli: { cargo: { test: loader_cli, libraries: *libbpf } }
  loader-minimal: { cargo: { test: loader_minimal, libraries: *libbpf } }
  tools-minimal: { cargo: { test: tools_minimal, libraries: *libbpf } }
  loader-limits: { cargo: { test: loader_limits, libraries: *libbpf }, timeout: 5m }
  verify-debian: { cargo: { test: loader_debian, libraries: *libbpf }, packages: [trixie/libbpf-tools, trixie/xdp-tools], timeout: 30m }
  cost: { cargo: { test: cost, libraries: *libbpf } }
  coarse-clock: { cargo: { test: coarse_clock, libraries: *libbpf } }
  perf-stat: { cargo: { test: perf_stat, libraries: *libbpf }, packages: [trixie/linux-perf] }
  perf-6.12: { cargo: { test: perf_files, libraries: *libbpf }, packages: [trixie/linux-perf] }
  perf-daily: { cargo: { test: perf_daily, libraries: *libbpf }, packages: [trixie/linux-perf] }
  python:
    pytest: { paths: [python/tests], wheel: python, libraries: [libelf-dev, libelf1, zlib1g-dev, zlib1g] }
    packages: [libelf1t64, zlib1g]
  perf-exchange: { cargo: { test: perf_exchange, libraries: *libbpf }, packages: [bookworm/linux-perf] }
  perf-modes: { cargo: { test: perf_modes, libraries: *libbpf }, packages: [trixie/linux-perf] }
  perf-6.1: { cargo: { test: perf_files, libraries: *libbpf }, packages: [bookworm/linux-perf] }
  perf-5.10: { cargo: { test: perf_files, libraries: *libbpf }, packages: [bullseye/linux-perf-5.10] }

guests:
  # Without a TSC, perf's clock counts jiffies.
  - { suites: [coarse-clock], kernel_args: [clearcpuid=4] }
  # Its JIT, and the names of what that makes, are off until they are asked for.
  - { arches: [riscv64], sysctls: { net.core.bpf_jit_enable: 1, net.core.bpf_jit_kallsyms: 1 } }

profiles:
  default:
    - { topologies: [hole], suites: &core [counting, synthesis, sched, loader, tools] }
    - { kernels: ["6.12"], topologies: [equal, spare, no-cpu0, sparse, wide], suites: *core }
    - { kernels: ["6.12"], topologies: [spare], launchers: [virtme-ng], suites: *core }
    - &exact { kernels: ["6.12"], arches: [aarch64], topologies: [hole], icount: true, suites: [cost] }
    - &coarse { kernels: ["6.12"], arches: [x86_64], topologies: [hole], suites: [coarse-clock] }
    # The slower suites cover each kernel and architecture once.
    - { kernels: ["5.10", "6.12", "7.2"], arches: [x86_64], topologies: [hole], suites: &slow [loader-cli, perf-stat, perf-6.12] }
    - { kernels: ["6.1", "6.18"], arches: [aarch64], topologies: [hole], suites: *slow }
    - { kernels: ["6.12"], arches: [aarch64], topologies: [hole], suites: [perf-modes] }
    - { kernels: ["6.12"], topologies: [hole], suites: [perf-daily, python] }
  ci:
    # The oldest and the newest kernel each run all of these on one architecture.
    - { kernels: ["5.10"], arches: [x86_64], topologies: [hole], suites: *core }
    - { kernels: ["7.2"], arches: [aarch64], topologies: [hole], suites: *core }
    - { kernels: ["6.12"], arches: [aarch64], topologies: [sparse], suites: [counting] }
    - { kernels: ["6.12"], arches: [x86_64], topologies: [spare], launchers: [virtme-ng], suites: [sched] }
    - *exact
    - *coarse
    - { kernels: ["7.2"], arches: [aarch64], topologies: [hole], suites: *slow }
    - { kernels: ["6.12"], arches: [s390x], topologies: [hole], suites: [counting] }
  full:
    - { suites: *core }
    - { kernels: ["6.12"], topologies: [spare], launchers: [virtme-ng], suites: *core }
    - { kernels: ["6.1", "6.12", "6.18", "7.2"], arches: [aarch64], topologies: [hole], icount: true, suites: [cost] }
    - *coarse
    - { topologies: [hole], suites: *slow }
    - { kernels: ["6.12", "7.2"], topologies: [hole], suites: [perf-modes, perf-daily, python] }
    - { kernels: ["5.10", "7.2"], topologies: [hole], suites: [perf-5.10, perf-6.1] }
    - { kernels: ["6.12"], arches: [x86_64], topologies: [equal], suites: [verify-debian] }
    - { kernels: ["5.10", "7.2"], topologies: [hole], suites: [loader-limits] }
    - { kernels: ["6.12"], arches: [x86_64], topologies: [huge, absent, smt, nosmt, numa, uneven], suites: [counting] }
    - { kernels: ["6.12"], arches: [aarch64], topologies: [hole], parallel: true, suites: *core }
    - { kernels: [6.12-rt], topologies: [hole], suites: *core }
    - { kernels: [6.12-64k], arches: [ppc64le], topologies: [hole], suites: *core }
    - { kernels: ["6.12"], arches: [s390x, ppc64le], topologies: [hole], suites: *core }
    - { kernels: ["6.12"], arches: [s390x, ppc64le], topologies: [hole], suites: [perf-6.1] }
    # 6.12 refuses a kprobe at the start of a function there, which this suite does not need.
    - { kernels: ["6.12"], arches: [riscv64], topologies: [hole], suites: [sched] }
    - { kernels: ["7.2"], arches: [riscv64], topologies: [hole], suites: *core }
    - { kernels: ["7.2"], arches: [riscv64], topologies: [hole], suites: [perf-6.12] }
  # kmatrix compiles these kernels, which takes a cross compiler for any architecture but the host's.
  built:
    - { kernels: [6.12-debug], topologies: [hole], suites: *core }
    - { kernels: [6.12-minimal], topologies: [hole], suites: [loader-minimal, tools-minimal] }

expect:
  - kernels: ["5.10"]
    arches: [aarch64]
    tests:
      - counting::program::*
      - loader::tables::a_program_with_a_prologue_can_be_profiled
      - synthesis::programs::trampolines_equal_live_ones
    outcome: skip
    reason: arm64 has BPF trampolines from 6.0
  - kernels: ["5.10"]
    arches: [aarch64]
    tests: loader::filter::argument_filter_as_written_for_perf
    outcome: skip
    reason: this kernel's BTF describes no static function
  - kernels: ["5.10"]
    tests: tools::lock::*
    outcome: skip
    reason: the lock tracepoints came in 5.19
  - kernels: ["6.12", 6.12-64k]
    arches: [s390x, ppc64le]
    tests:
      - counting::program::*
      - loader::tables::a_program_with_a_prologue_can_be_profiled
      - synthesis::programs::trampolines_equal_live_ones
      - tools::lock::a_wait_within_the_end_of_another_is_not_left_open
    outcome: skip
    reason: ppc64le has BPF trampolines from 6.13, and Debian's s390x kernel has no JIT to make them
  - kernels: ["6.12"]
    arches: [s390x]
    tests:
      - synthesis::names::a_bpf_function_ends_where_its_code_does
      - synthesis::programs::loaded_beforehand_agree_with_kallsyms
      - perf-6.1::perf_names_programs_in_our_profile
    outcome: skip
    reason: Debian's s390x kernel has no BPF JIT, so a program has no code of its own
  - kernels: [6.12-rt]
    tests: tools::lock::a_wait_within_the_end_of_another_is_not_left_open
    outcome: skip
    reason: PREEMPT_RT delivers a program's signals later, from a thread
  - arches: [riscv64]
    tests: counting::events::a_thread_is_counted_once_on_each_type_of_core
    outcome: skip
    reason: QEMU's PMU has a single counter for cycles there
  - arches: [ppc64le, riscv64]
    tests: tools::trace_abi::a_32_bit_program_has_its_own_names_and_registers
    outcome: skip
    reason: these kernels of Debian's run no 32-bit programs
  - tests: perf-5.10::we_read_perfs_recording::case_2_compressed
    outcome: skip
    reason: Debian's perf 5.10 is built without zstd

tolerances:
  # Only `bpfperf cost` is exact. The suite's other metrics take in the scheduler and hash tables.
  - { suites: [cost], icount: true, metrics: "*.instructions", within: 0 }
