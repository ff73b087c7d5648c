/* Clocks. Stamps use wall time, and deadlines use monotonic time or the uptime. */
#ifndef COMMON_UTIL_CLOCK_H
#define COMMON_UTIL_CLOCK_H

#include <stdint.h>
#include <time.h>

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

static inline uint64_t clock_read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static inline uint64_t clock_wall_ns(void)
{
    return clock_read_ns(CLOCK_REALTIME);
}

static inline uint64_t clock_monotonic_ns(void)
{
    return clock_read_ns(CLOCK_MONOTONIC);
}

static inline struct timespec clock_timespec(uint64_t ns)
{
    return (struct timespec){ .tv_sec = (time_t)(ns / NS_PER_S), .tv_nsec = (long)(ns % NS_PER_S) };
}

/* A signal may cut the sleep short, so call this in a loop on a condition. */
static inline void clock_sleep(uint64_t ns)
{
    struct timespec length = clock_timespec(ns);
    nanosleep(&length, NULL);
}

/* The uptime stands still while this process does, as under SIGSTOP, a cgroup's freezer or a
 * debugger. Timeouts use it, so that nobody is blamed for the waiter's own pause. */

/* While a timeout runs, some thread must call uptime_ms() at least this often. A gap of more than
 * twice as long is taken for a pause. */
#define UPTIME_READ_EVERY_MS 100

/* Never 0. Any thread. */
uint64_t uptime_ms(void);

static inline uint64_t uptime_ns(void)
{
    return uptime_ms() * NS_PER_MS;
}

#endif
