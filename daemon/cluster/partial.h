/* A *partial result* is what the ranks of one host bring to a generation. The store merges those of
 * all hosts into the *result*, which has the same form. */
#ifndef DAEMON_CLUSTER_PARTIAL_H
#define DAEMON_CLUSTER_PARTIAL_H

#include "common/shm/shm.h"

#define SPLIT_CALL_ID (MUSTER_WIRE_SPLIT + 1) /* As muster_wire_call_id() gives it. */

/* One rank's label or call, on which all ranks must agree. */
struct partial_value {
    uint64_t key; /* What is compared. 0: no rank gave one. */
    rank_id rank;
    char text[LIMIT_LABEL + 1];
};

/* The values with the highest and the lowest key. Their keys differ if and only if two ranks
 * disagree. */
struct partial_range {
    struct partial_value highest, lowest;
};

struct partial {
    uint32_t hosts_staying; /* The hosts that have a rank which has not dropped. */
    uint64_t stamp;
    struct muster_wire_reductions reductions;
    struct partial_range labels; /* Key: the label's hash. Text: the label. */
    struct partial_range calls;  /* Key: muster_wire_call_id(). Text: the call site. */
};

static inline bool partial_range_is_one(const struct partial_range *range)
{
    return range->highest.key == range->lowest.key;
}

/* Makes the partial result from the arrivals of the seats in *members. False while an arrival is
 * missing. Once all have arrived, the seats that drop are removed from *members. */
bool partial_gather(const struct segment *s, uint64_t generation, struct seat_set *members,
                    struct partial *out);

void partial_pack(const struct partial *partial, struct packed_partial *out);
bool partial_unpack(const char *bytes, size_t size, struct partial *out);

#endif
