#include "daemon/listener.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "daemon/cluster/cluster.h"
#include "daemon/idle.h"
#include "daemon/log.h"
#include "daemon/session.h"

#define PAUSE_MS 20
#define REPAIR_AFTER_MS 200 /* The socket's whole folder may be about to go. */
#define REPAIR_AGAIN_MS 2000

static void on_pause_over(uv_timer_t *pause);

/* One a turn, so that a connection that closed before this one came no longer counts. */
static void on_connection(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    struct listener *listener = poll->data;
    if (!accounts_are_over_budget(listener->watch->registry->accounts)) {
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

static void on_repair(uv_timer_t *timer);

static void on_file_event(uv_fs_event_t *handle, const char *name, int events, int status)
{
    (void)name, (void)events, (void)status;
    struct listener *listener = handle->data;
    if (!uv_is_active((uv_handle_t *)&listener->repair))
        uv_timer_start(&listener->repair, on_repair, REPAIR_AFTER_MS, 0);
}

static int socket_serve(struct listener *listener)
{
    listener->socket = listener->endpoint->socket;
    int err = uv_poll_init(listener->pause.loop, &listener->poll, listener->socket);
    if (err)
        return err;
    listener->poll.data = listener;
    if (!listener->endpoint->is_passed) {
        uv_fs_event_stop(&listener->file_events);
        /* Linux may be out of watches. */
        if (uv_fs_event_start(&listener->file_events, on_file_event, listener->endpoint->path, 0))
            uv_timer_start(&listener->repair, on_repair, REPAIR_AGAIN_MS, REPAIR_AGAIN_MS);
    }
    return uv_poll_start(&listener->poll, UV_READABLE, on_connection);
}

static void on_closed(uv_fs_t *closing)
{
    uv_fs_req_cleanup(closing);
    free(closing);
}

static void on_old_socket_closed(uv_handle_t *poll)
{
    struct listener *listener = poll->data;
    uv_fs_t *closing = malloc(sizeof *closing); /* Closing unread connections could block. */
    if (closing)
        uv_fs_close(poll->loop, closing, listener->socket, on_closed);
    if (socket_serve(listener))
        uv_stop(poll->loop);
}

/* Ranks hand their barriers to the daemon that has the place, once this one is gone. */
static void exit_for_other_daemon(struct listener *listener, const char *why)
{
    if (cluster_has_proxies()) /* Those would break. */
        return;
    log_info("exits, since %s", why);
    uv_stop(listener->pause.loop);
}

static void on_repair(uv_timer_t *timer)
{
    struct listener *listener = timer->data;
    struct endpoint *endpoint = listener->endpoint;
    struct registry *registry = listener->watch->registry;
    if (endpoint_has_socket(endpoint))
        return;
    uv_timer_start(timer, on_repair, REPAIR_AGAIN_MS, 0);
    bool has_folder = endpoint_has_folder(endpoint);
    if (!has_folder && listener->is_on_demand && !idle_is_in_use(registry)) {
        exit_for_other_daemon(listener, "its folder was deleted");
        return;
    }
    listener->has_waited = !has_folder && !listener->has_waited;
    if (listener->has_waited)
        return;
    enum endpoint_claim claim = endpoint_reclaim(endpoint);
    if (claim == ENDPOINT_TAKEN)
        exit_for_other_daemon(listener, "another daemon has taken its socket's place");
    if (claim != ENDPOINT_CLAIMED || !endpoint_listen(endpoint))
        return;
    log_info("its socket was deleted, and it listens on %s again", endpoint->path);
    registry_note_again(registry);
    uv_timer_stop(&listener->pause);
    uv_close((uv_handle_t *)&listener->poll, on_old_socket_closed);
}

int listener_start(struct listener *listener, uv_loop_t *loop, struct endpoint *endpoint,
                   struct watch *watch, bool is_on_demand)
{
    *listener =
        (struct listener){ .watch = watch, .endpoint = endpoint, .is_on_demand = is_on_demand };
    uv_timer_init(loop, &listener->pause);
    uv_timer_init(loop, &listener->repair);
    uv_fs_event_init(loop, &listener->file_events);
    listener->pause.data = listener->repair.data = listener->file_events.data = listener;
    return socket_serve(listener);
}
