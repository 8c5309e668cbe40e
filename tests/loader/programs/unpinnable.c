// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The last map's name is too long for a file, so pinning fails half way. */
#include "common.h"

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define FOUR_TIMES(name) JOIN(JOIN(name, name), JOIN(name, name))

ARRAY(FOUR_TIMES(FOUR_TIMES(a_rather_long_name)), u32, 1);

SEC("syscalls:sys_enter_epoll_pwait")
int keep_own(void *ctx)
{
	return is_owner();
}
