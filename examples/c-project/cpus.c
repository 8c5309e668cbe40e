/* Checks three things that programs assume about CPUs, and reports them in TAP. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

static int results;

static void check(bool holds, const char *name)
{
	printf("%s %d - %s\n", holds ? "ok" : "not ok", ++results, name);
}

static bool can_run_on(int cpu)
{
	cpu_set_t only;

	CPU_ZERO(&only);
	CPU_SET(cpu, &only);
	return sched_setaffinity(0, sizeof(only), &only) == 0 && sched_getcpu() == cpu;
}

int main(void)
{
	cpu_set_t online;
	bool runs_on_online = true, runs_on_offline = false;

	if (sched_getaffinity(0, sizeof(online), &online) != 0) {
		puts("Bail out! sched_getaffinity failed");
		return 1;
	}
	/* Counting from 0 to the number of online CPUs would be wrong: try it in `hole`. */
	for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); cpu++) {
		if (CPU_ISSET(cpu, &online))
			runs_on_online &= can_run_on(cpu);
		else
			runs_on_offline |= can_run_on(cpu);
	}
	check(CPU_COUNT(&online) == sysconf(_SC_NPROCESSORS_ONLN), "the affinity mask has every online CPU");
	check(runs_on_online, "a task can move to each online CPU");
	check(!runs_on_offline, "a task cannot move to an offline CPU");
	printf("1..%d\n", results);
	return 0;
}
