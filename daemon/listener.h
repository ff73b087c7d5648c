/* Accepts connections, and listens anew when the socket's file has been deleted. */
#ifndef DAEMON_LISTENER_H
#define DAEMON_LISTENER_H

#include "daemon/endpoint.h"
#include "daemon/watch.h"

struct listener {
    uv_poll_t poll;
    uv_timer_t pause;
    int socket;
    struct watch *watch;

    struct endpoint *endpoint;
    bool is_on_demand;
    uv_fs_event_t file_events;
    uv_timer_t repair;
    bool has_waited; /* For whoever deleted the folder to start another daemon there. */
};

/* The endpoint listens. Returns 0 or libuv's error. */
int listener_start(struct listener *listener, uv_loop_t *loop, struct endpoint *endpoint,
                   struct watch *watch, bool is_on_demand);

#endif
