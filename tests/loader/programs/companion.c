// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* No filter: one program that libbpf can attach, and one that names no place. */
#include "common.h"

SEC("raw_tp/sched_process_exec")
int on_exec(void *ctx)
{
	return 0;
}

SEC("kprobe")
int nowhere(void *ctx)
{
	return 0;
}
