/* Closes descriptors that came from clients, off the loop. Such a close can block for as long as
 * the client likes: think of a lingering socket, or a file on its own FUSE mount. */
#ifndef DAEMON_DISPOSAL_H
#define DAEMON_DISPOSAL_H

#include <stdbool.h>
#include <uv.h>

struct disposal_batch;

/* A queue with at most one thread, which lives only while there is work. Starts zeroed. */
struct disposal {
    struct disposal_batch *waiting;
    struct disposal_batch *closing;
};

/* Call it once, before any disposal. */
void disposal_setup(void);

/* Takes over fd, and later signals `done`. False: it had to be closed on the spot. */
bool disposal_add(struct disposal *disposal, int fd, uv_async_t *done);

/* Call it when `done` was signalled. Returns how many were closed since the last call. */
size_t disposal_collect(struct disposal *disposal, uv_async_t *done);

#endif
