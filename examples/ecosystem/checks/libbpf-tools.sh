# shellcheck shell=bash

# Debian 12 has them without the suffix.
tool() { command -v "$1-libbpf" || echo "$1"; }

check_syscount() {
  start Tracing "$(tool syscount)" -T 500
  kmatrix-workload
  stop
  same calls "$TOTAL" "$(awk '$1 == "getsid" { print $2 }' out)"
}

check_opensnoop() {
  start PID "$(tool opensnoop)" -n kmatrix-workloa
  kmatrix-workload --open /marker 1
  sleep 1
  stop
  same calls "$(wc -w <<<"$CPUS")" "$(grep -c /marker out)"
}

check_profile() {
  start Sampling profile-libbpf -K -F 99
  spin
  stop
  same "sampled CPUs" "$CPUS" "$(grep -oE 'spin[0-9]+' out | numbers)"
}

check_profile_of_a_process_that_ended() {
  start Sampling profile-libbpf -F 99
  spin
  stop
}
