#!/bin/bash
# `check.sh TOOL` lists a tool's checks, and `check.sh TOOL CHECK` runs one.
# Each compares what the tool says with what the workload did, or with what the kernel shows.
set -euo pipefail

CPUS=$(kmatrix-workload --cpus | xargs)
TOTAL=$(kmatrix-workload --total)
HERE=$(realpath "$(dirname "$0")")
export CPUS TOTAL HERE

# same WHAT EXPECTED GOT
same() {
  if [ "$2" != "$3" ]; then
    echo "$1: expected '$2', and got '$3'"
    exit 1
  fi
}

skip() {
  echo "$1"
  exit 77
}

# Keeps each CPU busy for a while, in a process named spinN. That waits once at the end, since nothing need
# preempt it, and a scheduler's trace names a task only when it leaves the CPU.
spin() {
  for cpu in $CPUS; do
    # shellcheck disable=SC2016
    taskset -c "$cpu" bash -c 'printf spin$0 >/proc/self/comm
      end=$((${EPOCHREALTIME/./} + 300000)); while ((${EPOCHREALTIME/./} < end)); do :; done
      sleep 0.01 & wait' "$cpu"
  done
}
export -f spin

# The distinct numbers on stdin, in one line.
numbers() { { grep -oE '[0-9]+' || true; } | sed -E 's/^0+(.)/\1/' | sort -nu | xargs; }

# start READY COMMAND...: runs a tool into the file `out`, until `stop`, and waits for it to print READY.
start() {
  env --default-signal=INT stdbuf -oL "${@:2}" >>out 2>&1 &
  until grep -qs "$1" out; do
    kill -0 $!
    sleep 0.1
  done
}

stop() {
  kill -INT $!
  wait $!
}

# shellcheck source=/dev/null
. "$HERE/checks/$1.sh"
if [ $# = 1 ]; then
  compgen -A function check_ | cut -d_ -f2-
else
  PATH=$HERE/built/$1:$PATH
  cd "$(mktemp -d)"
  trap '[ $? = 0 ] || tail -qn 30 out 2>/dev/null' EXIT
  "check_$2"
fi
