/* How long and how often a waiter spins before it sleeps. Ranks and the daemon use the same rule.
 */
#ifndef COMMON_UTIL_SPIN_H
#define COMMON_UTIL_SPIN_H

#include <stdbool.h>

#include "common/util/clock.h"

/* It must be longer than a sleeping peer takes to wake. Otherwise that peer would be late for the
 * next wait, and one sleep would make all later waits sleep. */
#define SPIN_NS (200 * NS_PER_US)

#define SPIN_MOST_FAILURES 9 /* With this many, only one wait in 65 spins. */

/* The scheduler may put two processes on one core, where one's spin only keeps the other from
 * running. So after a few spins in a row have failed, more and more waits skip the spin. */
struct spin_backoff {
    uint32_t failures; /* How many spins in a row ran out. */
    uint32_t to_skip;
};

static inline bool spin_backoff_allows(struct spin_backoff *backoff)
{
    if (!backoff->to_skip)
        return true;
    backoff->to_skip--;
    return false;
}

static inline void spin_backoff_record(struct spin_backoff *backoff, bool has_succeeded)
{
    backoff->failures =
        has_succeeded ? 0 : backoff->failures + (backoff->failures < SPIN_MOST_FAILURES);
    backoff->to_skip = (1U << backoff->failures) / 8;
}

#endif
