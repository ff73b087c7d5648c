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

/* What came with a member's arrival. Valid from seeing that until this rank arrives again. */
static inline struct muster_wire_cargo barrier_cargo(const muster_barrier *b, uint32_t rank)
{
    const struct muster_wire_cargo *cargo = &b->records[rank].slot[b->generation & 1].cargo;
    if (!(b->seen[rank] & MUSTER_WIRE_HAS_CARGO))
        return (struct muster_wire_cargo){ 0 };
    /* Ordered by the acquire load of the stamp. */
    return (struct muster_wire_cargo){ .label = __atomic_load_n(&cargo->label, __ATOMIC_RELAXED),
                                       .word = __atomic_load_n(&cargo->word, __ATOMIC_RELAXED) };
}

/* Whether muster_cancel() was called since this last said so. */
static inline bool barrier_takes_cancel(muster_barrier *b)
{
    /* The flag carries no data. futex_announce() orders it against a sleep. */
    return __atomic_load_n(&b->is_cancelled, __ATOMIC_RELAXED) &&
           __atomic_exchange_n(&b->is_cancelled, 0, __ATOMIC_RELAXED);
}

#endif
