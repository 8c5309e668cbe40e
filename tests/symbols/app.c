// SPDX-License-Identifier: MIT OR Apache-2.0
/* Prints the addresses of some code, ends its main thread, and waits for its input to end. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

extern char __executable_start;

__attribute__((noinline)) static void *hidden(void *main_thread)
{
	pthread_join((pthread_t)main_thread, NULL);
	puts("alone");
	fflush(stdout);
	getchar();
	exit(0);
}

int main(void)
{
	void *vdso = dlopen("linux-vdso.so.1", RTLD_NOW | RTLD_NOLOAD);
	void *clock = dlsym(vdso, "__vdso_clock_getres") ?: dlsym(vdso, "__kernel_clock_getres");
	void *generated = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	pthread_t thread;

	printf("%p %p %p %p\n", &__executable_start, hidden, clock, generated);
	pthread_create(&thread, NULL, hidden, (void *)pthread_self());
	pthread_exit(NULL);
}
