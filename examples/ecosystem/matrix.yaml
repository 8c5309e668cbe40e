# BPF and tracing tools, each held to a known answer. docs/findings.md explains the failures.
# `cargo xtask test ecosystem` makes what `built` and `vendor` hold, and runs the matrix.
format: 1

topologies:
  spare-one: { possible: "0-2", online: "0-1" }
  online-gap: { possible: "0-2", online: "0,2" }
  possible-gap: { possible: "0,2", online: "0,2" }
  cpu0-off: { possible: "0-1", online: "1" }
  cpuless: { possible: "0-1", online: "0-1", nodes: { 0: "0-1", 1: none } }
  cpus-128: { possible: "0-127", online: "0" }
  cpus-129: { possible: "0-128", online: "0" }
  cpus-1024: { possible: "0-1023", online: "0" }
  cpus-1025: { possible: "0-1024", online: "0" }

x-script: &script { files: [check.sh, checks], timeout: 5m }

suites:
  perf: { <<: *script, list: [./check.sh, perf], command: [./check.sh, perf, "{test}"], packages: [trixie-backports/linux-perf] }
  perf-bpf: { <<: *script, list: [./check.sh, perf-bpf], command: [./check.sh, perf-bpf, "{test}"], packages: [trixie-backports/bpftool], files: [check.sh, checks, built/perf-bpf/perf, built/printer.bpf.o] }
  bpftrace: { <<: *script, list: [./check.sh, bpftrace], command: [./check.sh, bpftrace, "{test}"], packages: [bpftrace] }
  libbpf-tools: { <<: *script, list: [./check.sh, libbpf-tools], command: [./check.sh, libbpf-tools, "{test}"], packages: [libbpf-tools] }
  bpftool: { <<: *script, list: [./check.sh, bpftool], command: [./check.sh, bpftool, "{test}"], packages: [bpftool] }
  trace-cmd: { <<: *script, list: [./check.sh, trace-cmd], command: [./check.sh, trace-cmd, "{test}"], packages: [trace-cmd] }
  cyclictest: { <<: *script, command: [./check.sh, rt-tests, cyclictest], packages: [rt-tests] }
  rt-tests: { <<: *script, list: [./check.sh, rt-tests], command: [./check.sh, rt-tests, "{test}"], packages: [rt-tests] }
  bcc: { pytest: { paths: [checks/test_bcc.py] }, packages: [python3-bpfcc], timeout: 10m }
  crates: { cargo: { test: crates, libraries: [libelf-dev, zlib1g-dev] } }
  cilium: { go: { packages: [.] } }
  # Debian 13's and 12's own versions, for the architectures on which those above were not to be had.
  perf-13: { <<: *script, list: [./check.sh, perf], command: [./check.sh, perf, "{test}"], packages: [linux-perf] }
  perf-12: { <<: *script, list: [./check.sh, perf], command: [./check.sh, perf, "{test}"], packages: [bookworm/linux-perf] }
  bpftrace-12: { <<: *script, list: [printf, 'count\ninterval'], command: [./check.sh, bpftrace, "{test}"], packages: [bookworm/bpftrace] }
  libbpf-tools-12: { <<: *script, list: [printf, 'opensnoop\nsyscount'], command: [./check.sh, libbpf-tools, "{test}"], packages: [bookworm/libbpf-tools, bookworm/auditd] }
  bpftool-12: { <<: *script, list: [./check.sh, bpftool], command: [./check.sh, bpftool, "{test}"], packages: [bookworm/bpftool] }
  trace-cmd-12: { <<: *script, list: [./check.sh, trace-cmd], command: [./check.sh, trace-cmd, "{test}"], packages: [bookworm/trace-cmd] }
  rt-tests-12: { <<: *script, list: [./check.sh, rt-tests], command: [./check.sh, rt-tests, "{test}"], packages: [bookworm/rt-tests] }

guests:
  - { suites: [bcc], headers: true }
  - { memory: 1G }
  # These are about the tools. Without the JIT they would all meet the kernel's fault that `bpftrace` shows.
  - { arches: [riscv64], suites: [crates, bcc, bpftool], sysctls: { net.core.bpf_jit_enable: 1 } }

profiles:
  # The smallest machine for each fault, and its control.
  default:
    - kernels: ["6.12"]
      arches: [x86_64]
      topologies: [equal, online-gap]
      suites: [perf, perf-bpf, rt-tests, cilium]
    - kernels: ["6.12"]
      arches: [aarch64]
      topologies: [equal, possible-gap]
      suites: [bpftrace, libbpf-tools, bpftool, trace-cmd, cyclictest, bcc, crates, cilium]
    - kernels: ["6.1"]
      arches: [x86_64]
      topologies: [equal, cpu0-off]
      suites: [perf-bpf, bpftrace, crates, cilium]
    - { kernels: ["6.12"], arches: [x86_64], topologies: [spare-one], suites: [rt-tests] }
    - { kernels: ["6.12"], arches: [x86_64], topologies: [cpuless], suites: [perf] }
    - { kernels: ["6.12"], arches: [x86_64], topologies: [cpus-128, cpus-129], suites: [libbpf-tools] }
    - { kernels: ["6.12"], arches: [x86_64], topologies: [cpus-1024, cpus-1025], suites: [cyclictest] }
    - { kernels: ["6.12"], arches: [s390x, ppc64le, riscv64], topologies: [online-gap], suites: [cilium] }
    - { kernels: ["6.12"], arches: [riscv64], topologies: [equal], suites: [bpftrace] }
  architectures:
    - { kernels: ["6.12"], arches: [s390x, ppc64le], topologies: [online-gap], suites: [perf-12, bpftrace-12, bpftool-12, trace-cmd-12, rt-tests-12, crates] }
    - { kernels: ["6.12"], arches: [ppc64le], topologies: [online-gap], suites: [libbpf-tools-12] }
    - { kernels: ["6.12"], arches: [ppc64le], topologies: [equal], suites: [bpftrace-12] }
    - { kernels: ["6.12"], arches: [riscv64], topologies: [online-gap], suites: [perf-13, bpftool, trace-cmd, rt-tests, crates, bcc] }

allow_splats:
  - { topologies: [possible-gap], pattern: "pc : perf_event_alloc", reason: "perf_event_open reads the data of a CPU that is not possible" }
  - { topologies: [possible-gap], pattern: "pc : bpf_prog_", reason: "bpf_map_lookup_percpu_elem gives the data of a CPU that is not possible" }

expect:
  - { tests: "libbpf-tools::profile_of_a_process_that_ended", outcome: xfail, reason: it looks up names in a table that it could not load }
  - { tests: "perf-bpf::program_exactly", outcome: xfail, reason: the first run on each CPU is dropped }
  - { topologies: [online-gap], tests: ["perf::stat_user_time", "perf-13::stat_user_time"], outcome: xfail, reason: a CPU's id is taken for its line in /proc/stat }
  - { topologies: [online-gap], tests: ["perf::timechart_topology", "perf-1?::timechart_topology"], outcome: xfail, reason: ids are held below the count of online CPUs }
  - { topologies: [online-gap], tests: "perf-bpf::program_on_each_cpu", outcome: xfail, reason: the event array is sized by the count of CPUs in use }
  - { topologies: [online-gap], tests: "perf-bpf::trace_paths", outcome: xfail, reason: an array in the order of the online CPUs is indexed by id }
  - { topologies: [online-gap], tests: "rt-tests*::signaltest", outcome: xfail, reason: ids are held below the count of online CPUs }
  - { topologies: [online-gap], tests: "rt-tests*::pi_stress", outcome: xfail, reason: it takes the online CPUs to be the first ones }
  - { topologies: [online-gap, spare-one], tests: "rt-tests*::ptsematest", outcome: xfail, reason: it binds a thread to every possible CPU }
  - { topologies: [online-gap], tests: "cilium::TestPerfBuffer", outcome: xfail, reason: a buffer's position is taken for its CPU }
  - { topologies: [cpuless], tests: "perf::record_threads_by_node", outcome: xfail, reason: a node without CPUs gives an empty mask }
  - { topologies: [cpus-129], tests: "libbpf-tools::profile", outcome: xfail, reason: its array holds 128 possible CPUs }
  - { topologies: [cpus-1025], tests: cyclictest, outcome: xfail, reason: the affinity mask does not fit in a cpu_set_t }
  - { topologies: [possible-gap], tests: cilium, outcome: xfail, reason: it reads only a single range of possible CPUs }
  - { topologies: [possible-gap], tests: "bpftool::per_cpu_values", outcome: xfail, reason: a value's position is shown as its CPU }
  - { topologies: [possible-gap], tests: ["libbpf-tools::profile", "bpftrace::count_read_in_the_kernel"], outcome: xfail, reason: the kernel oopses on a CPU that is not possible }
  - topologies: [possible-gap]
    tests: [trace-cmd, cyclictest, "libbpf-tools::opensnoop", "bcc::*::test_perf_buffer", "crates::*::perf_buffer"]
    outcome: xfail
    reason: ids are held below the count of possible CPUs
  - topologies: [cpu0-off]
    tests: ["perf-bpf::bpf_counters", "perf-bpf::ftrace_latency", "perf-bpf::program_on_each_cpu", bpftrace, crates, "cilium::TestPerfBuffer"]
    outcome: xfail
    reason: it names CPU 0 where any CPU would do
  - { kernels: ["6.1"], tests: "perf-bpf::trace_paths", outcome: xfail, reason: this kernel's verifier refuses perf's program }
  - { arches: [riscv64], tests: "bpftrace::count", outcome: xfail, reason: without its JIT the kernel gives 0 for every CPU }
  - { topologies: [online-gap], tests: "bpftrace-12::count", outcome: xfail, reason: the event array is sized by the count of online CPUs }
  - { tests: "perf-12::stat_user_time", outcome: xfail, reason: this version has only the workload's whole time }
  - { arches: [s390x], tests: "perf-12::record_threads_by_node", outcome: xfail, reason: this kernel shows no NUMA nodes }
