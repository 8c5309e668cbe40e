// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Programs whose length is known, and the floors that overheads are set against. */
#include "kernel.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* The JIT makes one machine instruction of each addition. */
#define ADDS(n)                                                                   \
	SEC("raw_tp") int adds_##n(void *ctx)                                     \
	{                                                                         \
		asm volatile("r2 = r1\n r2 -= r1\n"                               \
			     ".rept " #n "\n r2 += r2\n .endr" ::: "r2");         \
		return 0;                                                         \
	}

ADDS(100)
ADDS(103)

struct xdp_md {
	__u32 data;
	__u32 data_end;
};

SEC("xdp")
int depends_on_data(struct xdp_md *ctx)
{
	__u8 *packet = (void *)(long)ctx->data;

	if (packet + 1 <= (__u8 *)(long)ctx->data_end && *packet)
		asm volatile("r2 = 0\n .rept 50\n r2 += r2\n .endr" ::: "r2");
	return 0;
}

SEC("raw_tp")
int empty(void *ctx)
{
	return 0;
}

SEC("fentry")
int empty_entry(void *ctx)
{
	return 0;
}

SEC("fexit")
int empty_exit(void *ctx)
{
	return 0;
}

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(max_entries, 1024);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(__u32));
} events SEC(".maps");

SEC("raw_tp")
int reads_a_counter(void *ctx)
{
	struct bpf_perf_event_value value;

	return bpf_perf_event_read_value(&events, BPF_F_CURRENT_CPU, &value, sizeof(value));
}
