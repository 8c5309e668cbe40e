// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Section names that the loader must explain. */
#include "common.h"

#define PROGRAM(name, section)           \
	SEC(section) int name(void *ctx) \
	{                                \
		return 1;                \
	}

PROGRAM(good, "syscalls:sys_enter_epoll_pwait")
PROGRAM(function, "func=do_epol_wait")
PROGRAM(function_with_arguments, "func=noop_lseek offset")
PROGRAM(parameter, "func=noop_llseek ofset")
PROGRAM(member, "func=noop_llseek file->f_mod")
PROGRAM(tracepoint, "sched:sched_swich")
PROGRAM(module, "module=absent;func=noop_llseek")
PROGRAM(too_many, "func=noop_llseek file offset whence file")
PROGRAM(no_type, "whatever")
