# `perf test`, from Debian's package.
format: 1

suites:
  perf:
    list: [perf, test, list]
    list_pattern: '^ *(?<test>\d+): (?<name>.*)'
    command: [perf, test, -v, "{test}"]
    packages: [linux-perf, binutils, iputils-ping, procps, xz-utils]
    # perf exits with 0 whatever happens.
    require: [": Ok$"]
    forbid: [": FAILED!"]
    skip_if: ['^ *\d+: .*: Skip', ': Skip \(not compiled in\)']
    skips: allow
    # Its check of the PMU tables takes five minutes under emulation, on an idle host.
    timeout: 30m

guests:
  # `perf ftrace` overruns the usual trace buffer under emulation.
  - { kernel_args: [trace_buf_size=16M] }

profiles:
  default:
    # One test polls for an event a fixed number of times, which can end too soon where emulated CPUs take turns.
    - { kernels: ["6.1", "6.12"], arches: [x86_64], topologies: [equal, hole] }

expect:
  - tests: "perf::Test dwarf unwind"
    outcome: xfail
    reason: it looks for its own functions' names, and Debian strips perf
  - tests: "perf::probe libc's inet_pton*"
    outcome: xfail
    reason: it follows frame pointers through Debian's libc, which has none
  - tests: "perf::perf all metrics test"
    outcome: xfail
    reason: an emulated x86_64 processor has no PMU, and so no metric to try
