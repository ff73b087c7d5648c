#include <stdbool.h>

#include "common/util/clock.h"

/* A pause adds this much to the uptime, so that a process that hardly ever runs still times out. */
#define PAUSE_COUNTS_MS 10

#define READING_BITS 24
#define READING_MASK ((1U << READING_BITS) - 1)

/* The high bits are the uptime. The low READING_BITS are the monotonic clock at the last reading.
 * Both are in milliseconds, and share a word so that one swap updates both. The word publishes no
 * other data. */
static uint64_t state = 1U << READING_BITS;

uint64_t uptime_ms(void)
{
    /* Acquire, so that the clock is read after `state`, and is never behind the reading in it. */
    for (uint64_t old = __atomic_load_n(&state, __ATOMIC_ACQUIRE);;) {
        uint64_t reading = (clock_monotonic_ns() / NS_PER_MS) & READING_MASK;
        uint64_t gap_ms = (reading - old) & READING_MASK;
        uint64_t now_ms =
            (old >> READING_BITS) + (gap_ms > 2 * UPTIME_READ_EVERY_MS ? PAUSE_COUNTS_MS : gap_ms);
        if (!gap_ms || __atomic_compare_exchange_n(&state, &old, now_ms << READING_BITS | reading,
                                                   false, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE))
            return now_ms;
    }
}
