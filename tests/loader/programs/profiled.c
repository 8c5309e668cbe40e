// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Behind a prologue and in a subprogram, fires bpf_trace_printk once for each seek that it keeps. */
#include "common.h"

static long (*const trace_printk)(const char *format, u32 size, ...) = (void *)6;

SUBPROGRAM int announce(s64 offset)
{
	char format[] = "%lld";

	trace_printk(format, sizeof(format), offset);
	return 1;
}

SEC("prototype=noop_llseek;func=null_lseek file->f_mode offset whence")
int profiled(void *ctx, int error, u64 mode, s64 offset, s64 whence)
{
	if (error || mode & 2 || offset & 1 || whence == 1 || !is_owner())
		return 0;
	return announce(offset);
}
