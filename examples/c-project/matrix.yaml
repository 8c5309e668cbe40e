# A project that is not in Rust: `make test` builds a C program for both architectures and runs it.
format: 1

suites:
  cpus:
    command: ["build/{arch}/cpus"]
    output: tap

profiles:
  default:
    - { kernels: ["6.12"], topologies: [equal, hole] }
