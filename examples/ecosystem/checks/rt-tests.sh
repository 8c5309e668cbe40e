# shellcheck shell=bash

# Each of these promises a thread on every CPU. The kernel says where they are bound.
binds_to_each_cpu() {
  "$@" >out 2>&1 &
  sleep 2
  kill -0 $!
  bound=$(cat /proc/$!/task/*/status | grep -P '^Cpus_allowed_list:\t\d+$' | numbers)
  kill $!
  wait $! || true
  # A kernel without CPU idle states lacks that device.
  same complaints "" "$(grep -iE 'could not|fail|bug' out | grep -v cpu_dma_latency)"
  same "the threads' CPUs" "$CPUS" "$bound"
}

check_cyclictest() { binds_to_each_cpu cyclictest -q --smp -i 100000; }
check_signaltest() { binds_to_each_cpu signaltest -q --smp; }
check_ptsematest() { binds_to_each_cpu ptsematest -q --smp -i 100000; }

check_pi_stress() {
  pi_stress --quiet --inversions 10 >out 2>&1
}
