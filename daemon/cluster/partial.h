/* What one host's ranks bring to a generation. The store merges all hosts' shares into the result,
 * which has the same form. */
#ifndef DAEMON_CLUSTER_PARTIAL_H
#define DAEMON_CLUSTER_PARTIAL_H

#include "common/shm/shm.h"

#define PARTIAL_TEXT_SIZE 2048

/* What one rank said of something that all must agree on. */
struct partial_value {
    uint64_t key; /* 0 if no rank said anything. */
    rank_id rank;
    char text[LIMIT_LABEL + 1];
};

/* By key. The two differ if any two ranks do. */
struct partial_range {
    struct partial_value highest, lowest;
};

struct partial {
    uint64_t hosts_staying; /* Those with a rank that has not dropped. */
    uint64_t stamp;
    struct muster_wire_reductions reductions;
    struct partial_range labels; /* The hash, and the label. */
    struct partial_range calls;  /* As muster_wire_call_id() gives it, and the call site. */
};

static inline bool partial_range_is_one(const struct partial_range *range)
{
    return range->highest.key == range->lowest.key;
}

/* False while a member has not arrived. If all have, those that drop are taken out of *members. */
bool partial_gather(const struct segment *s, uint64_t generation, struct seat_set *members,
                    struct partial *out);

void partial_write(const struct partial *partial, char text[PARTIAL_TEXT_SIZE]);
bool partial_read(const char *text, struct partial *out);

#endif
