#include "daemon/listener.h"

#include <errno.h>
#include <sys/socket.h>

#include "daemon/session.h"

#define PAUSE_MS 20

static void on_pause_over(uv_timer_t *pause);

/* One a turn, so that a connection that closed before this one came no longer counts. */
static void on_connection(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    struct listener *listener = poll->data;
    if (!accounts_are_overdrawn(listener->watch->registry->accounts)) {
        int socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (socket >= 0)
            session_start(listener->watch, socket);
        if (socket >= 0 || errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
            return;
    }
    /* Out of descriptors. Clients wait in the backlog, which would make the loop spin. */
    uv_poll_stop(poll);
    uv_timer_start(&listener->pause, on_pause_over, PAUSE_MS, 0);
}

static void on_pause_over(uv_timer_t *pause)
{
    struct listener *listener = pause->data;
    uv_poll_start(&listener->poll, UV_READABLE, on_connection);
}

int listener_start(struct listener *listener, uv_loop_t *loop, int socket, struct watch *watch)
{
    *listener = (struct listener){ .socket = socket, .watch = watch };
    int err = uv_poll_init(loop, &listener->poll, socket);
    if (err)
        return err;
    uv_timer_init(loop, &listener->pause);
    listener->poll.data = listener->pause.data = listener;
    return uv_poll_start(&listener->poll, UV_READABLE, on_connection);
}
