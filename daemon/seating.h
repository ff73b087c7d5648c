/* Decides which incarnation an open joins, and takes seats back after a restart. */
#ifndef DAEMON_SEATING_H
#define DAEMON_SEATING_H

#include "daemon/registry.h"

struct applicant {
    struct account *account;
    struct process process;
    struct ticket *ticket; /* Gets the seat. */
};

/* Serves both kinds of Open. To keep a handed-back segment, it sets *segment_fd to -1. */
bool seating_open(struct registry *registry, const struct applicant *applicant,
                  const Muster__Open *open, int *segment_fd, struct outcome *outcome);

uint64_t seating_timeout_ms(const struct registry *registry, const Muster__Open *open);

#endif
