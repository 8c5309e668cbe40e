// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* A program whose map is pinned by name, as in a service. */
#include "kernel.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
} service_runs SEC(".maps");

SEC("raw_tp")
int counts_runs(void *ctx)
{
	__u32 key = 0;
	__u64 *runs = bpf_map_lookup_elem(&service_runs, &key);

	if (runs)
		*runs += 1;
	return 0;
}
