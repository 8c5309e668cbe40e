// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Programs that attach to another, and one to attach to. */
#include "common.h"

__attribute__((noinline)) int replaceable(int value)
{
	volatile int kept = value;

	return kept + 1;
}

SEC("socket")
int host(void *ctx)
{
	return replaceable(1);
}

SEC("fentry")
int on_any(void *ctx)
{
	return 0;
}

SEC("fexit/host")
int on_host(void *ctx)
{
	return 0;
}

SEC("freplace/replaceable")
int replacement(int value)
{
	return value;
}
