/* Accepts connections. */
#ifndef DAEMON_LISTENER_H
#define DAEMON_LISTENER_H

#include "daemon/watch.h"

struct listener {
    uv_poll_t poll;
    uv_timer_t pause;
    int socket; /* Borrowed. */
    struct watch *watch;
};

/* Returns 0 or -errno. */
int listener_start(struct listener *listener, uv_loop_t *loop, int socket, struct watch *watch);

#endif
