// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Maps that need the loader's care. */
#include "common.h"

/* No size: it must get a slot for every CPU id. */
MAP(per_cpu_events, 4, u32, 0);

u64 global_variable = 7;

#ifdef LEGACY_MAPS
/* Referred to by section and offset. */
static ARRAY(private, u64, 3);
#else
ARRAY(private, u64, 3);
struct {
	int (*type)[2];
	u32 *key, *value;
	int (*max_entries)[1];
	int (*pinning)[1];
} pinned_by_name SEC(".maps");
#endif

SEC("syscalls:sys_enter_epoll_pwait")
int count_calls(void *ctx)
{
	u32 last = 2;
	u64 *calls = map_lookup_elem(&private, &last);

	if (calls && is_owner())
		*calls += global_variable;
	return 1;
}
