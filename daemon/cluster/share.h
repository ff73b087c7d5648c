/* What one host's ranks bring to a generation. The store merges all hosts' shares into the result,
 * which has the same form. */
#ifndef DAEMON_CLUSTER_SHARE_H
#define DAEMON_CLUSTER_SHARE_H

#include "common/shm/shm.h"

#define SHARE_TEXT_SIZE 2048

/* What one rank said of something that all must agree on. */
struct share_claim {
    uint64_t key; /* 0 if no rank said anything. */
    uint32_t job_rank;
    char text[LIMIT_LABEL + 1];
};

/* By key. The two differ if any two ranks do. */
struct share_range {
    struct share_claim highest, lowest;
};

struct share {
    uint64_t hosts_staying; /* Those with a rank that has not dropped. */
    uint64_t stamp;
    struct muster_wire_reductions reductions;
    struct share_range labels; /* The hash, and the label. */
    struct share_range calls;  /* As muster_wire_call_id() gives it, and the call site. */
};

static inline bool share_range_is_one(const struct share_range *range)
{
    return range->highest.key == range->lowest.key;
}

/* False while a member has not arrived. If all have, those that drop are taken out of *members. */
bool share_gather(const struct segment *s, uint64_t generation, struct seat_set *members,
                  struct share *out);

void share_write(const struct share *share, char text[SHARE_TEXT_SIZE]);
bool share_read(const char *text, struct share *out);

#endif
