/* Closes descriptors that came from clients, off the loop. Such a close can block for as long as
 * the client likes: think of a lingering socket, or a file on its own FUSE mount. */
#ifndef DAEMON_CLOSER_H
#define DAEMON_CLOSER_H

#include <stdbool.h>
#include <uv.h>

struct closer_batch;

/* A queue with at most one thread, which lives only while there is work. Starts zeroed. */
struct closer {
    struct closer_batch *waiting;
    struct closer_batch *closing;
};

/* Call it once, before any disposal. */
void closer_setup(void);

/* Takes over fd, and later signals `done`. False: it had to be closed on the spot. */
bool closer_add(struct closer *closer, int fd, uv_async_t *done);

/* Call it when `done` was signalled. Returns how many were closed since the last call. */
size_t closer_collect(struct closer *closer, uv_async_t *done);

#endif
