// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The flip-flop in subprograms, under each kind of section name, and behind
 * prologues of several lengths. Each program has a slot of its own. */
#include "common.h"

ARRAY(state, u32, 8);

SUBPROGRAM int invert(u32 slot)
{
	u32 *on = map_lookup_elem(&state, &slot);

	if (!on)
		return 0;
	*on = !*on;
	return *on;
}

SUBPROGRAM int flip(u32 slot)
{
	return is_owner() && invert(slot);
}

SEC("kprobe/do_epoll_ctl")
int libbpf_probe(void *ctx)
{
	return flip(0);
}

SEC("syscalls:sys_enter_epoll_pwait")
int perf_tracepoint(void *ctx)
{
	return flip(1);
}

SEC("tp/syscalls/sys_exit_epoll_pwait")
int libbpf_tracepoint(void *ctx)
{
	return flip(2);
}

SEC("one=do_epoll_ctl epfd")
int one_argument(void *ctx, int error, s64 fd)
{
	return !error && fd == -111 && flip(3);
}

SEC("three=do_epoll_ctl epfd op epds->data")
int three_arguments(void *ctx, int error, s64 fd, s64 operation, u64 data)
{
	return !error && fd == -111 && operation == 1 && data == 0x1122334455667788 && flip(4);
}

SEC("result=do_epoll_ctl%return $retval")
int result(void *ctx, int error, s64 value)
{
	/* EBADF */
	return !error && value == -9 && flip(5);
}

SEC("?ksyscall/epoll_pwait")
int optional_syscall(void *ctx)
{
	return flip(6);
}

/* No flip-flop: calls that return at once on several CPUs would race for it. */
SEC("?kretsyscall/epoll_pwait")
int optional_return(void *ctx)
{
	return is_owner();
}
