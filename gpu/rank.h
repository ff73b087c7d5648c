/* A GPU rank: what the GPU library keeps beside a member. It may outlive the member, because device
 * memory cannot always be freed at once. */
#ifndef GPU_RANK_H
#define GPU_RANK_H

#include <muster/gpu.h>

#include "client/backend.h"
#include "gpu/card.h"

/* One channel's stream steps. */
struct queue {
    /* Under the handle. */
    void *last_stream;
    bool is_unreported; /* A stream's step may still be at work. */
    uint64_t expected;  /* The generation of the newest arrival enqueued, or one below it. */

    uint64_t shortest_timeout_ms; /* Atomic. Of a parked rank's steps that are still to run. */

    /* The library's thread's, for a parked stream's deadline, and for pauses. */
    uint64_t paused_at;
    uint64_t watched;
    uint64_t watched_since_ns;
};

struct gpu_rank {
    struct member *member; /* NULL before it is announced, and once it is closed. */
    struct card *card;
    struct mapping *mapping;  /* Pinned, if not NULL. */
    struct segment on_device; /* The segment by the card's addresses. */

    struct muster_detail_rank *shared; /* Device memory, with the channels behind it. */
    muster_device device;              /* For channel 0. Whole once connected. */

    char *inboxes; /* Device addresses, with room for every rank's inbox; or NULL. */
    size_t inbox_size;
    uint32_t ranks;
    struct seat_set mapped;
    /* A sibling on the card that has mapped every inbox. Mapping them again would take long, and
     * crowd the card's address cache. */
    struct gpu_rank *lender;
    uint32_t borrowers;
    uint32_t probe_stage;

    /* Set when it connects. */
    uint32_t is_connected; /* Atomic. */
    uint32_t siblings;     /* Ranks of this barrier in this process, with this one. */
    uint32_t siblings_on_card;
    bool is_parked;

    /* The library's thread's. */
    uint64_t lag_ms; /* Of the uptime behind the monotonic clock, at the last tick. */
    bool has_pauses; /* Some channel's record tells of one. */

    uint32_t has_unseen_work; /* Atomic. Graphs or users' kernels may wait on it at any time. */
    bool is_closed;
    struct gpu_rank *next;
    struct queue queue[];
};

extern const struct backend gpu_backend;

static inline struct gpu_rank *gpu_rank_of(const muster_barrier *b)
{
    return b->member->gpu;
}

static inline muster_code gpu_handle_check(const muster_barrier *b)
{
    muster_code code = handle_check(b);
    if (code == MUSTER_OK && b->member->backend != &gpu_backend)
        return error_set(MUSTER_E_INVALID,
                         "this barrier has no GPU of this kind; open it with muster_gpu_open()");
    return code;
}

static inline muster_code gpu_handle_enter(muster_barrier *b)
{
    muster_code code = gpu_handle_check(b);
    return code == MUSTER_OK ? handle_enter(b) : code;
}

static inline struct muster_wire_record *own_record(const muster_barrier *b)
{
    return &b->records[b->member->settings.seat];
}

/* What a rank puts first in its device inbox, for the others' probes. Never 0. */
static inline uint64_t inbox_token(uint64_t incarnation, uint32_t rank)
{
    return muster_wire_checksum(incarnation, rank, 1) | 1;
}

#endif
