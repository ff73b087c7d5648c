/* One client's socket: requests in, replies out. It never blocks, and reads no request while a
 * reply is unsent, so a client that does not read holds up only itself. */
#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/param.h>

#include "daemon/server.h"
#include "proto/limit.h"

#define LINGER_FIRST_CHECK_MS 10
#define LINGER_SLOWEST_CHECK_MS 2000

/* A closed connection whose client has not read a descriptor that was sent to it.
 *
 * Linux lets an unprivileged user have only so many descriptors in flight, and counts this one
 * against the daemon until the client reads it or closes. So the client stays charged until then.
 * Otherwise one user could use up the daemon's allowance, and nobody would get a segment. */
struct lingering_socket {
    uv_timer_t timer; /* Not a uv_poll_t, since a socket that is shut down always polls as ready. */
    struct account *account;
    struct usage cost;
    int socket;
    uint64_t pause_ms;
};

static bool linger_has_unread_replies(int socket)
{
    int unread = 0;
    return ioctl(socket, SIOCOUTQ, &unread) == 0 && unread > 0;
}

static void on_linger_closed(uv_handle_t *timer)
{
    free(timer->data);
}

static void on_linger_check(uv_timer_t *timer)
{
    struct lingering_socket *linger = timer->data;
    if (linger_has_unread_replies(linger->socket)) {
        linger->pause_ms = MIN(2 * linger->pause_ms, LINGER_SLOWEST_CHECK_MS);
        uv_timer_start(timer, on_linger_check, linger->pause_ms, 0);
        return;
    }
    account_hang_up(linger->account, linger->socket);
    account_refund(linger->account, linger->cost);
    uv_close((uv_handle_t *)timer, on_linger_closed);
}

/* As account_hang_up(), but the user is charged `cost` for as long as replies are unread. */
static void linger_start(uv_loop_t *loop, struct account *account, int socket, struct usage cost)
{
    struct lingering_socket *linger =
        linger_has_unread_replies(socket) ? malloc(sizeof *linger) : NULL;
    if (!linger) {
        account_hang_up(account, socket);
        return;
    }
    *linger = (struct lingering_socket){
        .account = account, .cost = cost, .socket = socket, .pause_ms = LINGER_FIRST_CHECK_MS
    };
    shutdown(socket, SHUT_RDWR);
    account_charge(account, cost);
    uv_timer_init(loop, &linger->timer);
    linger->timer.data = linger;
    uv_timer_start(&linger->timer, on_linger_check, linger->pause_ms, 0);
}

static const struct usage connection_cost = { .connections = 1, .descriptors = 1 };

static Muster__Reply outcome_reply(struct core *core, const struct outcome *outcome)
{
    Muster__Reply reply = MUSTER__REPLY__INIT;
    counters_add_code(core->counters.refusals, outcome->code);
    reply.version = PROTOCOL_VERSION;
    reply.code = outcome->code;
    reply.message = (char *)outcome->message;
    return reply;
}

void connection_reject(struct core *core, int socket, const struct outcome *outcome)
{
    uint8_t bytes[2 * sizeof outcome->message];
    Muster__Reply reply = outcome_reply(core, outcome);
    frame_pack(&reply.base, bytes);
    frame_send(socket, bytes, frame_size(&reply.base), -1);
}

static void output_flush(struct connection *connection, int pass_fd)
{
    ssize_t sent = frame_send(connection->socket, connection->output + connection->output_sent,
                              connection->output_size - connection->output_sent, pass_fd);
    if (sent < 0 || (sent == 0 && pass_fd >= 0)) {
        connection->has_failed = true;
        return;
    }
    connection->output_sent += (size_t)sent;
    if (connection->output_sent == connection->output_size) {
        free(connection->output);
        connection->output = NULL;
        connection->output_size = connection->output_sent = 0;
    }
}

void connection_reply(struct connection *connection, Muster__Reply *reply, int pass_fd)
{
    /* Linux limits the descriptors that the daemon may have in flight, for all clients together. So
     * a client gets no second one before it has read the first. */
    if (pass_fd >= 0 && connection->has_passed_fd &&
        linger_has_unread_replies(connection->socket)) {
        connection->has_failed = true;
        return;
    }
    connection->has_passed_fd |= pass_fd >= 0;
    connection->owes_more = reply->more;
    reply->version = PROTOCOL_VERSION;
    connection->output_size = frame_size(&reply->base);
    connection->output = malloc(connection->output_size);
    if (!connection->output) {
        connection->has_failed = true;
        return;
    }
    frame_pack(&reply->base, connection->output);
    output_flush(connection, pass_fd);
}

void connection_reply_outcome(struct connection *connection, const struct outcome *outcome)
{
    Muster__Reply reply = outcome_reply(connection->core, outcome);
    connection_reply(connection, &reply, -1);
}

/* Reads and serves one request, if a whole one is there. False: the caller must hang up, and first
 * send the outcome if that is an error. */
static bool request_take(struct connection *connection, struct outcome *outcome)
{
    struct frame_reader *reader = &connection->reader;
    if (account_has_close_backlog(connection->account))
        return refuse(outcome, MUSTER_E_LIMIT,
                      "too many descriptors that you sent are still being closed; try again later");
    int progress = frame_read(reader, connection->socket);
    if (progress == -EMSGSIZE)
        return refuse(outcome, MUSTER_E_LIMIT,
                      "a request of %u bytes is longer than the limit of %u; is this a Muster "
                      "client?",
                      reader->length, LIMIT_REQUEST_BYTES);
    if (progress == -EPROTO)
        return refuse(outcome, MUSTER_E_INVALID, "a request may carry only one descriptor");
    if (progress <= 0)
        return progress == 0;
    if (reader->lost_fd)
        return refuse(outcome, MUSTER_E_LIMIT,
                      "musterd is out of file descriptors; raise its limit on open files");

    Muster__Request *request = muster__request__unpack(NULL, reader->length, reader->body);
    if (!request)
        return refuse(outcome, MUSTER_E_INVALID,
                      "the request cannot be decoded; is this a Muster client?");
    connection->handlers->request(connection, request);
    muster__request__free_unpacked(request, NULL);
    frame_reader_clear(reader);
    return true;
}

/* Charges the account for the unsent reply, and for the descriptor of a request that is not whole
 * yet. False if that exceeds a limit. */
static bool buffers_charge(struct connection *connection)
{
    struct outcome unused;
    account_refund(connection->account, connection->buffered);
    connection->buffered = (struct usage){ .bytes = connection->output_size,
                                           .descriptors = connection->reader.fd >= 0 };
    bool fits = account_has_room(connection->account, connection->buffered, &unused);
    account_charge(connection->account, connection->buffered);
    return fits;
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct connection *connection = handle->data;
    connection->handlers->release(connection);
}

static void connection_close(struct connection *connection)
{
    uv_close((uv_handle_t *)&connection->poll, on_handle_closed);
    connection->handlers->closed(connection);
    frame_reader_clear(&connection->reader);
    free(connection->output);
    if (connection->has_passed_fd)
        linger_start(connection->poll.loop, connection->account, connection->socket,
                     connection_cost);
    else
        account_hang_up(connection->account, connection->socket);
    account_refund(connection->account, connection->buffered);
    account_refund(connection->account, connection_cost);
}

/* Handles one request or one reply in each turn of the loop, so that no client can keep the loop to
 * itself. */
static void on_socket_ready(uv_poll_t *poll, int status, int events)
{
    (void)events;
    struct connection *connection = poll->data;
    struct outcome outcome = { .code = MUSTER_OK };
    if (status == 0 && connection->output)
        output_flush(connection, -1);
    else if (status == 0 && connection->owes_more)
        connection->handlers->resume(connection);
    else if (status < 0 || !request_take(connection, &outcome))
        connection->has_failed = true;

    if (outcome.code != MUSTER_OK)
        connection_reject(connection->core, connection->socket, &outcome);
    if (connection->has_failed || !buffers_charge(connection)) {
        connection_close(connection);
        return;
    }
    int wanted = connection->output || connection->owes_more ? UV_WRITABLE : UV_READABLE;
    wanted = connection->is_paused ? 0 : wanted;
    if (wanted != connection->events)
        uv_poll_start(poll, wanted, on_socket_ready);
    connection->events = wanted;
}

void connection_pause(struct connection *connection)
{
    connection->is_paused = connection->owes_more = true;
}

void connection_resume(struct connection *connection)
{
    connection->is_paused = false;
    connection->events = UV_WRITABLE;
    uv_poll_start(&connection->poll, connection->events, on_socket_ready);
}

static void descriptor_discard(void *account, int fd)
{
    account_discard(account, fd);
}

bool connection_start(struct connection *connection, struct core *core, int socket,
                      struct account *account, const struct connection_handlers *handlers)
{
    *connection = (struct connection){ .socket = socket,
                                       .events = UV_READABLE,
                                       .core = core,
                                       .account = account,
                                       .handlers = handlers };
    if (uv_poll_init(core->loop, &connection->poll, socket) < 0)
        return false;
    connection->poll.data = connection;
    frame_reader_init(&connection->reader, LIMIT_REQUEST_BYTES, descriptor_discard, account);
    account_charge(account, connection_cost);
    uv_poll_start(&connection->poll, connection->events, on_socket_ready);
    return true;
}
