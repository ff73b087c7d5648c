/* Keeps a daemon running for as long as a command needs one.
 *
 * A daemon that already runs is used as it is. Otherwise a private one starts where clients look:
 * at $MUSTER_SOCKET, or else on the user's own socket. Commands that overlap share it, and the last
 * to end stops it. */
#ifndef CLI_LEASE_H
#define CLI_LEASE_H

#include <stdbool.h>

#include "proto/call.h"

struct lease {
    char socket[CALL_PATH_SIZE];
    int fd;           /* The lease file, or -1 if the daemon is not a private one. */
    bool owns_folder; /* The socket's folder goes too, once it is empty. */
};

/* Returns an exit status. After EXIT_FINE, call lease_give_back() in the same process. */
int lease_take(struct lease *lease);
void lease_give_back(struct lease *lease);

/* Stops a private daemon whose last user was killed before it could. */
void lease_sweep(void);

#endif
