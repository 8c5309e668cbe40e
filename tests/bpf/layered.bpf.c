// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Programs with something to name: subprograms, a name longer than the 15
 * characters of a program's own, and one that needs a trampoline. */
#include "kernel.h"

volatile __u64 sink;

static __noinline int layered_static_part(void)
{
	for (int i = 0; i < 100; i++)
		sink += i;
	return sink & 1;
}

__noinline int layered_global_part(int step)
{
	sink ^= step;
	return sink & 2;
}

SEC("socket")
int layered_entry_with_a_long_name(void *context)
{
	return layered_static_part() + layered_global_part(3);
}

SEC("socket")
int single_function(void *context)
{
	return 7;
}

SEC("?fentry")
int watcher(void *context)
{
	return 0;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
