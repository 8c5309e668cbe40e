// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The time from a task's blocking until it runs again, by thread and stack. */
#include "stream.h"

#include <bpf/bpf_core_read.h>

/* One more than is shown, which tells that a stack goes on. */
#define FRAMES 65
#define STACK_WORDS 8
#define BPF_F_USER_STACK (1 << 8)
#define PF_KTHREAD 0x00200000
#define TASK_INTERRUPTIBLE 1
#define TASK_UNINTERRUPTIBLE 2
#define TASK_WAKING 0x200
#define TASK_RTLOCK_WAIT 0x1000 /* on PREEMPT_RT, for a spinlock or an rwlock */
#define TASK_FROZEN 0x8000

struct task_struct {
	void *stack;
	unsigned int flags;
	unsigned int __state;
	__u64 self_exec_id;
} __attribute__((preserve_access_index));

struct task_struct___old {
	long state;
} __attribute__((preserve_access_index));

struct pt_regs___x86 {
	unsigned long ip, sp;
} __attribute__((preserve_access_index));

struct pt_regs___arm64 {
	__u64 regs[31], pc;
} __attribute__((preserve_access_index));

struct pt_regs___s390 {
	struct {
		unsigned long addr;
	} __attribute__((preserve_access_index)) psw;
	unsigned long gprs[16], orig_gpr2;
} __attribute__((preserve_access_index));

struct pt_regs___riscv {
	unsigned long epc, ra;
} __attribute__((preserve_access_index));

/* Sent once, when it is first seen; the maps know it by its hash. A stack-trace
 * map would lose every stack whose slot is taken. */
struct place {
	__u64 hash;
	__u64 time;
	__u64 pid_tgid;
	__u64 state;
	__u64 exec_id;
	__u8 name[NAME_LENGTH];
	__u64 kernel[FRAMES];
	__u64 user[FRAMES];
	/* Where a function without a frame has its caller: in the link register of arm64,
	 * s390x and riscv64, or among the words at the top of x86-64's stack. */
	__u64 link;
	__u64 top[STACK_WORDS];
};

struct sleep {
	__u64 hash;
	__u64 since;
};

TABLE(pending, HASH, RESIZED, __u64, struct sleep);
TABLE(totals, HASH, RESIZED, __u64, struct times);
TABLE(scratch, PERCPU_ARRAY, 1, __u32, struct place);

/* Of everything after the time. */
static __always_inline __u64 hash_of(struct place *place)
{
	__u64 *words = (__u64 *)place;
	__u64 hash = 0;

	for (int i = 2; i < sizeof(*place) / 8; i++) {
		hash = (hash ^ words[i]) * 0x9e3779b97f4a7c15;
		hash ^= hash >> 32;
	}
	return hash;
}

/* Other words are left out, or each value of a variable would make a new place. */
static __always_inline bool follows_a_call(__u64 address)
{
	__u8 code[7];

	if (bpf_probe_read_user(code, sizeof(code), (void *)address - sizeof(code)))
		return false;
	/* A direct call has five bytes, and an indirect one 2, 3, 4, 6 or 7. */
	return code[2] == 0xe8 || code[5] == 0xff || code[4] == 0xff || code[3] == 0xff ||
	       code[1] == 0xff || code[0] == 0xff;
}

/* Of struct pt_regs, or 0 on ppc64, whose stacks have the link register already.
 * bpf_core_type_size() would need clang 12. */
static __always_inline __u32 size_of_registers(void *any)
{
	struct pt_regs___x86 *x86 = any;
	struct pt_regs___arm64 *arm64 = any;
	struct pt_regs___s390 *s390 = any;
	struct pt_regs___riscv *riscv = any;

	/* Without the barrier, clang 11 crashes on these branches. */
#define STRIDE(array, field) ({ \
	__u32 stride = bpf_core_field_offset(array[1].field) - bpf_core_field_offset(array[0].field); \
	barrier_var(stride); \
	stride; \
})
	if (bpf_core_field_exists(x86->ip))
		return STRIDE(x86, ip);
	if (bpf_core_field_exists(arm64->pc))
		return STRIDE(arm64, pc);
	if (bpf_core_field_exists(s390->orig_gpr2))
		return STRIDE(s390, orig_gpr2);
	if (bpf_core_field_exists(riscv->epc))
		return STRIDE(riscv, epc);
	return 0;
}

/* The user's registers end the kernel stack. No helper finds them before Linux 5.15,
 * and the stack's size and padding vary, so the right place is known by its address. */
static __always_inline void find_caller(struct task_struct *task, struct place *place)
{
	void *stack = BPF_CORE_READ(task, stack);
	__u32 size = size_of_registers(stack);
	__u64 sp = 0;

	place->link = 0;
#pragma unroll
	for (int i = 0; i < 6; i++) {
		void *end = stack + (16384 << i / 2) - 16 * (i % 2);
		struct pt_regs___x86 *x86 = end - size;
		struct pt_regs___arm64 *arm64 = (void *)x86;
		struct pt_regs___s390 *s390 = (void *)x86;
		struct pt_regs___riscv *riscv = (void *)x86;

		if (bpf_core_field_exists(x86->ip) && BPF_CORE_READ(x86, ip) == place->user[0]) {
			sp = BPF_CORE_READ(x86, sp);
			break;
		}
		if (bpf_core_field_exists(arm64->pc) && BPF_CORE_READ(arm64, pc) == place->user[0]) {
			place->link = BPF_CORE_READ(arm64, regs[30]);
			break;
		}
		if (bpf_core_field_exists(s390->orig_gpr2) && BPF_CORE_READ(s390, psw.addr) == place->user[0]) {
			place->link = BPF_CORE_READ(s390, gprs[14]);
			break;
		}
		if (bpf_core_field_exists(riscv->epc) && BPF_CORE_READ(riscv, epc) == place->user[0]) {
			place->link = BPF_CORE_READ(riscv, ra);
			break;
		}
	}
	/* This clears what it cannot read. */
	bpf_probe_read_user(place->top, sizeof(place->top), (void *)sp);
	for (int i = 0; sp && i < STACK_WORDS; i++)
		if (!follows_a_call(place->top[i]))
			place->top[i] = 0;
}

static __always_inline void block(void *ctx, struct task_struct *task, __u32 state, __u64 now)
{
	struct place *place = entry(&scratch, 0);
	struct sleep sleep = { .since = now };
	struct times zero = {};

	if (!place || BPF_CORE_READ(task, flags) & PF_KTHREAD)
		return;
	place->time = now;
	place->pid_tgid = bpf_get_current_pid_tgid();
	place->state = state;
	place->exec_id = BPF_CORE_READ(task, self_exec_id);
	__builtin_memset(place->name, 0, sizeof(place->name));
	bpf_get_current_comm(place->name, sizeof(place->name));
	/* What these leave unfilled, they clear. */
	bpf_get_stack(ctx, place->kernel, sizeof(place->kernel), 0);
	bpf_get_stack(ctx, place->user, sizeof(place->user), BPF_F_USER_STACK);
	find_caller(task, place);
	place->hash = sleep.hash = hash_of(place);

	if (!bpf_map_lookup_elem(&totals, &sleep.hash)) {
		if (!store(&totals, &sleep.hash, &zero))
			return;
		if (!send(place, sizeof(*place))) {
			bpf_map_delete_elem(&totals, &sleep.hash);
			return;
		}
	}
	store(&pending, &task, &sleep);
}

static __always_inline void resume(__u64 task, __u64 now)
{
	struct sleep *sleep = bpf_map_lookup_elem(&pending, &task);
	struct times *times;

	if (!sleep)
		return;
	times = bpf_map_lookup_elem(&totals, &sleep->hash);
	if (times)
		add_time(times, now - sleep->since);
	bpf_map_delete_elem(&pending, &task);
}

/* The arguments are: whether it is a preemption, the old task, the new one. */
static __always_inline int on_switch(__u64 *args, __u32 state)
{
	__u64 now = bpf_ktime_get_ns();

	if (!counting)
		return 0;
	resume(args[2], now);
	/* As the kernel shows them. */
	if (state & (TASK_RTLOCK_WAIT | TASK_FROZEN))
		state = TASK_UNINTERRUPTIBLE;
	if (!args[0] && state & (TASK_INTERRUPTIBLE | TASK_UNINTERRUPTIBLE | TASK_WAKING) && in_scope())
		block(args, (void *)args[1], state & (TASK_INTERRUPTIBLE | TASK_UNINTERRUPTIBLE), now);
	return 0;
}

SEC("raw_tp/sched_switch")
int bpfperf_switch(__u64 *args)
{
	return on_switch(args, args[3]);
}

/* Where the state is no argument. Another CPU may be waking the task already. */
SEC("raw_tp/sched_switch")
int bpfperf_switch3(__u64 *args)
{
	struct task_struct *task = (void *)args[1];

	if (bpf_core_field_exists(task->__state))
		return on_switch(args, BPF_CORE_READ(task, __state));
	return on_switch(args, BPF_CORE_READ((struct task_struct___old *)task, state));
}
