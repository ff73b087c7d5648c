/* What the host counts of its own syncs. Every word stands alone, so all access is relaxed. */
#ifndef CLIENT_METRICS_H
#define CLIENT_METRICS_H

#include "client/member.h"

void metrics_time_pass(muster_barrier *b);

/* A host rank has passed a generation. Only the handle's user writes the channel's costs. */
static inline void metrics_count_pass(muster_barrier *b)
{
    __atomic_store_n(&b->costs->count, b->costs->count + 1, __ATOMIC_RELAXED);
    if (muster_wire_is_sampled(b->generation - 1))
        metrics_time_pass(b);
}

/* A wait for a mark, begun at this monotonic time, has succeeded. Any thread. */
void metrics_count_point(struct member *m, uint64_t started_ns);

#endif
