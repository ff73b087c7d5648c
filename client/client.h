/* A whole wait, for the calls that are built on one. */
#ifndef CLIENT_CLIENT_H
#define CLIENT_CLIENT_H

#include "client/backend.h"
#include "common/shm/shm.h"

/* Arrives and awaits, on a handle that the caller has entered. result may be NULL. */
muster_code wait_whole(muster_barrier *b, const struct arrival *arrival, muster_result *result);

/* muster_exchange(), as one of the muster_wire_call. */
muster_code words_exchange(muster_barrier *b, uint32_t call, const char *label, uint64_t word,
                           uint64_t *words, size_t count, muster_result *result);

/* A rank's clock, for events other than arrivals. */

/* Makes a stamp that is later than `seen` and than all of this rank's so far. Any thread. */
muster_stamp stamp_next(muster_barrier *b, uint64_t now_ns, muster_stamp seen);

/* What the host counts of its own syncs. Every word stands alone, so all access is relaxed. */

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

/* Asks the daemon about the marks of other hosts. A ticket outlasts the call that drew it, so a
 * caller that only tests gets its answer the next time. */

enum ticket_state {
    TICKET_NONE_FREE,
    TICKET_ASKED,
    TICKET_SURVEYED, /* No host had such a mark when it was first asked. */
    TICKET_ANSWERED
};

/* Does not block. Call it again and again while the answer is wanted. Any thread. */
enum ticket_state ticket_ask(struct member *m, const struct segment_query *query,
                             struct segment_find *answer);

/* One wait for a mark: among this host's ranks, and through the daemon among the others. */

struct search {
    struct scan scan;
    uint64_t started_ns; /* Monotonic. */
    muster_code far;     /* The other hosts' prospect, which is final unless it is PENDING. */
    bool was_surveyed;   /* They have all been asked once. */
    bool is_cut_off;     /* It ended in DIED since a rank could not be asked. */
};

/* Checks the caller's arguments. */
muster_code search_start(struct search *search, const muster_barrier *b, int32_t rank,
                         const char *label, muster_stamp after);

/* MUSTER_PENDING, or how the search has ended: OK, LIMIT, DIED, LEFT, UNSUPPORTED, or BROKEN for a
 * verdict. Unless the step is the last, a mark is held back while other hosts may have an earlier
 * one. */
muster_code search_step(struct search *search, muster_barrier *b, bool is_last);

/* Gives the caller of the library the point, and the code with its line. point may be NULL. */
muster_code search_tell(const struct search *search, muster_barrier *b, muster_code outcome,
                        muster_point *point);

#endif
