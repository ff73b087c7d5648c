/* The host barrier: arrive, then wait until every member's stamp is above the last release. The
 * caller has entered the handle. */
#ifndef CLIENT_BARRIER_H
#define CLIENT_BARRIER_H

#include "client/member.h"

#define BARRIER_NO_LIMIT UINT64_MAX

/* With `leaves`, the caller will not wait straight away. */
muster_code barrier_arrive(muster_barrier *b, const struct arrival *arrival, bool leaves);

/* After MUSTER_OK, b->threshold is the release stamp, and b->seen has every member's arrival. */
muster_code barrier_await(muster_barrier *b, uint64_t limit_ms);

/* Tells why a handle that is not between generations cannot arrive. */
muster_code barrier_refuse(muster_barrier *b) SHARED_WITH_GPU(barrier_refuse);

/* Whether muster_cancel() was called since this last said so, or the caller's hook says to stop. */
static inline bool barrier_takes_cancel(muster_barrier *b)
{
    /* The flag carries no data. futex_announce() orders it against a sleep. */
    if (__atomic_load_n(&b->is_cancelled, __ATOMIC_RELAXED) &&
        __atomic_exchange_n(&b->is_cancelled, 0, __ATOMIC_RELAXED))
        return true;
    return b->member->should_cancel && b->member->should_cancel(b->member->cancel_context);
}

#endif
