#include "fake_clock.h"

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util/clock.h"

/* Each word stands alone, so relaxed access is enough. */
static uint64_t frozen;
static int64_t offset;
static _Thread_local int64_t thread_offset;

static int (*real_gettime)(clockid_t, struct timespec *);

__attribute__((constructor)) static void find_real_clock(void)
{
    *(void **)&real_gettime = dlsym(RTLD_NEXT, "clock_gettime");
}

void fake_clock_set(uint64_t frozen_ns, int64_t offset_ns)
{
    __atomic_store_n(&frozen, frozen_ns, __ATOMIC_RELAXED);
    __atomic_store_n(&offset, offset_ns, __ATOMIC_RELAXED);
}

void fake_clock_set_thread(int64_t offset_ns)
{
    thread_offset = offset_ns;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    /* Other libraries' constructors may run before ours. */
    int failed =
        real_gettime ? real_gettime(clock, now) : (int)syscall(SYS_clock_gettime, clock, now);
    if (failed || clock != CLOCK_REALTIME)
        return failed;
    uint64_t ns = __atomic_load_n(&frozen, __ATOMIC_RELAXED);
    if (!ns)
        ns = (uint64_t)now->tv_sec * NS_PER_S + (uint64_t)now->tv_nsec;
    int64_t shift = __atomic_load_n(&offset, __ATOMIC_RELAXED) + thread_offset;
    *now = clock_timespec(ns + (uint64_t)shift);
    return 0;
}
