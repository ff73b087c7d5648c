/* Sleeping on a word of the segment. Bit 0 says that someone sleeps, and a wake adds one, which
 * clears that bit and makes any sleep that was about to start return. */
#ifndef PROTO_FUTEX_H
#define PROTO_FUTEX_H

#include <limits.h>
#include <linux/futex.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "proto/clock.h"

/* Announces a sleep. The caller looks at its condition once more, and then calls futex_sleep(). */
static inline uint32_t futex_announce(uint32_t *word)
{
    /* The fence pairs with the one in futex_wake_sleepers(): either the waker sees this bit, or the
     * caller's next look sees what the waker saw. It alone gives the order. */
    uint32_t announced = __atomic_or_fetch(word, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return announced;
}

static inline void futex_sleep(uint32_t *word, uint32_t announced, uint64_t longest_ns)
{
    struct timespec longest = clock_timespec(longest_ns);
    syscall(SYS_futex, word, FUTEX_WAIT, announced, &longest, NULL, 0);
}

/* Call it once the sleepers' condition is true. Safe in a signal handler, but for errno. */
static inline void futex_wake_sleepers(uint32_t *word)
{
    /* Pairs with the fence in futex_announce(). The word carries no data, so relaxed is enough.
     * If the swap fails, another waker got there first. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    uint32_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    if ((seen & 1) && __atomic_compare_exchange_n(word, &seen, seen + 1, false, __ATOMIC_RELAXED,
                                                  __ATOMIC_RELAXED))
        syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

#endif
