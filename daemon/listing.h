/* Answers a Status one barrier at a time, as fast as the client reads. */
#ifndef DAEMON_LISTING_H
#define DAEMON_LISTING_H

#include "daemon/connection.h"
#include "daemon/watch.h"

/* All zeros is one that has ended. */
struct listing {
    struct connection *connection;
    struct watch *watch;
    struct cursor cursor;
    struct process newest; /* As for registry_review(), from when it started. */
    bool is_of_all_users;
    uint32_t history;
    uint64_t last_ended; /* The number of the last one dealt with. */
    char job[LIMIT_NAME + 1];
};

/* Sends the first reply. The status's job must be within LIMIT_NAME. */
void listing_start(struct listing *listing, struct connection *connection, struct watch *watch,
                   const Muster__Status *status, bool is_of_all_users);

/* Sends the next. The last has no barrier. */
void listing_resume(struct listing *listing);

/* For a connection that closes, perhaps half way. */
void listing_stop(struct listing *listing);

#endif
