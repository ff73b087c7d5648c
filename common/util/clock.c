#include <stdbool.h>

#include "common/util/clock.h"

/* A pause counts for a little, so that a process that hardly ever runs still times out. */
#define PAUSE_COUNTS_MS 10

#define READING_BITS 24
#define READING_MASK ((1U << READING_BITS) - 1)

/* The uptime, above the low bits of the monotonic clock at its last reading. Both are in one word,
 * which publishes nothing else. */
static uint64_t state = 1U << READING_BITS;

uint64_t uptime_ms(void)
{
    /* Acquire, so that the clock is read after the word and is never behind it. */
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
