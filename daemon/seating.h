/* Decides which incarnation an open joins, and takes seats back after a restart. */
#ifndef DAEMON_SEATING_H
#define DAEMON_SEATING_H

#include "daemon/registry.h"

struct requester {
    struct account *account;
    struct process process;
    struct seat_ref *ref; /* Gets the seat. */
};

/* Serves both kinds of Open. To keep a handed-back segment, it sets *segment_fd to -1. */
bool admission_open(struct registry *registry, const struct requester *requester,
                    const Muster__Open *open, int *segment_fd, struct outcome *outcome);

uint64_t admission_timeout_ms(const struct registry *registry, const Muster__Open *open);

#endif
