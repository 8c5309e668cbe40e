// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* What real applications have, and what makes verifying one program alone hard. */
#include "common.h"

/* The application would set its size. */
MAP(sized_later, 1, u64, 0);

SEC("xdp")
int tail_called(void *ctx)
{
	return 2;
}

#ifndef LEGACY_MAPS
struct {
	int (*type)[3];
	int (*key_size)[4];
	int (*max_entries)[1];
	int (*values[])(void *);
} programs SEC(".maps") = { .values = { tail_called } };
#endif

/* libbpf before 1.0 took this name. */
SEC("socket1")
int old_section_name(void *ctx)
{
	return 0;
}

SEC("kprobe/no_such_function_here")
int missing_function(void *ctx)
{
	return 0;
}

SEC("struct_ops/good")
u32 good_operation(void *ctx)
{
	return 1;
}

SEC("struct_ops/bad")
u32 bad_operation(u64 *ctx)
{
	return ctx[99];
}

struct tcp_congestion_ops {
	u32 (*ssthresh)(void *);
	u32 (*undo_cwnd)(u64 *);
} operations SEC(".struct_ops") = { good_operation, bad_operation };

struct task_struct {
	int absent;
} __attribute__((preserve_access_index));

#ifndef LEGACY_MAPS
SEC("raw_tp/sys_enter")
int missing_member(void *ctx)
{
	return __builtin_preserve_field_info(((struct task_struct *)ctx)->absent, 0);
}
#endif
