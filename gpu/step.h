/* Puts one agent on a stream, in the handle's order. The caller has entered the handle and the
 * card, and the rank is connected. */
#ifndef GPU_STEP_H
#define GPU_STEP_H

#include "gpu/rank.h"

/* Everything but the handle's own fields starts as for a plain step of this kind. */
struct step_launch step_prepare(const muster_barrier *b, enum step_kind kind, struct tag tag);

muster_code step_enqueue(muster_barrier *b, void *stream, bool is_captured,
                         struct step_launch *launch);

static inline uint64_t step_served(const muster_barrier *b)
{
    /* Pairs with the fence in the step's kernel, where the step is the host's. */
    return __atomic_load_n(&own_record(b)->served, __ATOMIC_ACQUIRE);
}

static inline uint64_t step_enqueued(const muster_barrier *b)
{
    /* Only the handle's user writes it. */
    return __atomic_load_n(&own_record(b)->enqueued, __ATOMIC_RELAXED);
}

#endif
