/* The last word on barriers that have ended, kept for a while in bounded memory. Old ones go when
 * the list is next used, so it never wakes the daemon. */
#ifndef DAEMON_ENDED_H
#define DAEMON_ENDED_H

#include <sys/queue.h>
#include <sys/types.h>

#include "common/util/clock.h"
#include "proto/muster.pb-c.h"

#define ENDED_KEEP_NS (3600 * NS_PER_S)

struct ended_barrier {
    TAILQ_ENTRY(ended_barrier) link;
    uint64_t number; /* Grows along the list, from 1. */
    uint64_t expires_ns;
    uid_t uid;
    uint64_t incarnation, party;
    const char *job;
    size_t size;
    uint8_t packed[]; /* A Barrier. */
};

struct ended {
    TAILQ_HEAD(ended_list, ended_barrier) all;
    uint64_t last_number;
    size_t bytes;
};

void ended_init(struct ended *ended);
void ended_add(struct ended *ended, const Muster__Barrier *barrier);

/* The first after that number, or NULL. It lasts until the next call. */
const struct ended_barrier *ended_after(struct ended *ended, uint64_t number);

#endif
