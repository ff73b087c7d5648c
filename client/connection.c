/* A seat's connection to the daemon: the open, inboxes, and the hand-back after a restart. */
#include "client/binding.h"
#include "client/client.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/launcher.h"
#include "common/util/process.h"

#define REPLY_NS (10 * NS_PER_S)
#define RESTART_NS (5 * NS_PER_S) /* How long an open that was cut off waits for a new daemon. */
/* How long an open without a timeout waits for a reply, or keeps retrying after MUSTER_PENDING. */
#define HELD_MS 600000
/* The least time that an open waits for a reply, however short its timeout. */
#define PAUSE_LEAST_MS 30000
#define RETRY_NS (2 * NS_PER_MS)
/* The service thread's deadline for a hand back or a reply. It is short, since that thread reads
 * only once the socket is ready, and must stay free to end waits. */
#define SERVICE_NS NS_PER_MS

static int open_send(int fd, struct settings *settings, uint64_t incarnation, int segment_fd,
                     uint64_t deadline_ns)
{
    Muster__Open open = MUSTER__OPEN__INIT;
    open.job = settings->job;
    open.name = settings->name;
    open.rank = settings->seat;
    open.ranks = settings->shape.seats;
    open.job_rank = settings->rank;
    open.job_ranks = settings->shape.job_ranks;
    open.channels = settings->shape.channels;
    open.first_generation = settings->shape.first_generation;
    open.timeout_ms = settings->timeout_ms;
    open.after_incarnation = settings->after_incarnation;
    open.incarnation = incarnation;
    open.segment_version = SEGMENT_VERSION;
    open.family = settings->family.id;
    open.n_family = family_count(&settings->family);
    open.node = settings->node;
    open.is_one_launch = settings->is_one_launch;
    open.slurm_job = settings->slurm_job;
    open.script_depth = settings->script_depth;

    Muster__Watch watch = MUSTER__WATCH__INIT;
    if (settings->shape.is_watch) {
        watch.rank = settings->watch.rank;
        watch.ranks = settings->watch.ranks;
        watch.monitor = settings->watch.monitor;
        watch.pid = (uint32_t)getpid();
        watch.pid_namespace = process_namespace("pid");
        open.watch = &watch;
    }

    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_OPEN;
    request.open = &open;
    return socket_send(fd, &request, segment_fd, deadline_ns);
}

static int share_send(const struct connection *connection, uint64_t deadline_ns)
{
    Muster__Share share = MUSTER__SHARE__INIT;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_SHARE;
    request.share = &share;
    return socket_send(connection->fd, &request, connection->inbox_fd, deadline_ns);
}

static muster_code connect_to_daemon(struct connection *connection, struct settings *settings,
                                     uint64_t deadline_ns, char error[SOCKET_ERROR_SIZE])
{
    char path[SOCKET_PATH_SIZE];
    bool is_known = settings->socket[0];
    muster_code code = socket_connect(is_known ? settings->socket : NULL, deadline_ns,
                                      &connection->fd, path, error);
    if (code != MUSTER_OK)
        connection->fd = -1;
    else if (!is_known)
        memcpy(settings->socket, path, sizeof path);
    connection->identity = descriptor_identity(connection->fd);
    return code;
}

/* Sets the error line to the daemon's refusal of an open, with its advice in the caller's terms. */
static muster_code refusal_report(const Muster__Reply *reply)
{
    static const char advice[] = ADVICE_THIS_HOST_OPTION ADVICE_THIS_HOST_END;
    int start = (int)strlen(reply->message) - (int)strlen(advice);
    if (reply->code != MUSTER_E_UNSUPPORTED || start < 0 ||
        strcmp(reply->message + start, advice) != 0)
        return error_set((muster_code)reply->code, "%s", reply->message);
    return error_set(MUSTER_E_UNSUPPORTED, "%.*s%s" ADVICE_THIS_HOST_END, start, reply->message,
                     error_term(TERM_THIS_HOST));
}

static muster_code opened_take(struct connection *connection, struct settings *settings,
                               const Muster__Reply *reply, int segment_fd)
{
    if (reply->code != MUSTER_OK)
        return refusal_report(reply);
    if (reply->body_case != MUSTER__REPLY__BODY_OPENED || segment_fd < 0)
        return error_set(MUSTER_E_NO_DAEMON,
                         "%s gave no shared memory; check that it is musterd's socket",
                         settings->socket);
    if (!reply->opened->keeps_apart &&
        (settings->family.id[0] || settings->node || settings->shape.job_ranks))
        return error_set(MUSTER_E_UNSUPPORTED,
                         "musterd at %s is older than libmuster " MUSTER_VERSION
                         ", and could let this "
                         "job meet another; upgrade it, and restart it",
                         settings->socket);
    connection->incarnation = reply->opened->incarnation;
    connection->pid = reply->opened->pid;
    if (!settings->timeout_ms)
        settings->timeout_ms = reply->opened->timeout_ms;
    return MUSTER_OK;
}

/* How long an open waits for a daemon that is paused. Watching must not hold a job up. */
static uint64_t reply_timeout_ms(const struct settings *settings)
{
    if (settings->shape.is_watch)
        return settings->timeout_ms;
    return settings->timeout_ms ? MAX(settings->timeout_ms, PAUSE_LEAST_MS) : HELD_MS;
}

/* As socket_receive(), but the timeout leaves out pauses of this process. */
static int reply_await(int fd, uint64_t timeout_ms, Muster__Reply **reply, int *passed_fd)
{
    uint64_t until_ms = uptime_ms() + timeout_ms;
    while (poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, UPTIME_READ_EVERY_MS) <= 0)
        if (uptime_ms() > until_ms)
            return -ETIMEDOUT;
    return socket_receive(fd, reply, passed_fd, clock_monotonic_ns() + REPLY_NS);
}

/* Sends one Open, and reads the reply. MUSTER_PENDING means try again: either the daemon said so,
 * or it hung up, and then connection->fd is -1. */
static muster_code open_try(struct connection *connection, struct settings *settings,
                            int *segment_fd)
{
    Muster__Reply *reply;
    /* A daemon that refuses the connection says why and hangs up, so read even if sending fails. */
    open_send(connection->fd, settings, 0, -1, clock_monotonic_ns() + REPLY_NS);
    int err = reply_await(connection->fd, reply_timeout_ms(settings), &reply, segment_fd);
    if (err == -ECONNRESET) {
        close(connection->fd);
        connection->fd = -1;
        return error_set(MUSTER_PENDING, "musterd at %s keeps hanging up; see its log",
                         settings->socket);
    }
    if (err == -EMFILE || err == -ENOMEM) {
        connection_withdraw(connection);
        return error_set_exhausted("receive the barrier's shared memory", -err);
    }
    if (err)
        return error_set(MUSTER_E_NO_DAEMON, "%s %s; check that musterd runs there, or restart it",
                         settings->socket,
                         err == -ETIMEDOUT ? "does not answer"
                                           : "gave an answer that makes no sense");

    muster_code code = opened_take(connection, settings, reply, *segment_fd);
    muster__reply__free_unpacked(reply, NULL);
    if (code != MUSTER_OK && *segment_fd >= 0)
        close(*segment_fd);
    return code;
}

muster_code connection_open(struct connection *connection, struct settings *settings,
                            int *segment_fd)
{
    *connection =
        (struct connection){ .lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1, .inbox_fd = -1 };
    launcher_slurm_job(settings->slurm_job);
    uint64_t held_ns = (settings->timeout_ms ? settings->timeout_ms : HELD_MS) * NS_PER_MS;
    uint64_t started_ns = uptime_ns();
    /* A job's own daemon is started again at once if it ends. */
    bool expects_daemon = settings->expects_daemon ||
                          socket_is_named(getenv("MUSTER_SOCKET"), SOCKET_JOB_PREFIX) ||
                          (getenv(BINDING_EXEC) && getenv("SLURM_JOB_ID"));
    uint64_t restart_ends_ns =
        expects_daemon && !settings->shape.is_watch ? started_ns + RESTART_NS : 0;
    muster_code code;

    for (;; clock_sleep(RETRY_NS)) {
        uint64_t now_ns = uptime_ns();
        char error[SOCKET_ERROR_SIZE];
        code = connection->fd < 0
                   ? connect_to_daemon(connection, settings, clock_monotonic_ns() + REPLY_NS, error)
                   : MUSTER_OK;
        if (code == MUSTER_E_NO_DAEMON && now_ns < restart_ends_ns)
            continue;
        if (code != MUSTER_OK)
            return error_set(code, "%s", error);

        code = open_try(connection, settings, segment_fd);
        now_ns = uptime_ns();
        if (code != MUSTER_PENDING)
            break;
        if (connection->fd >= 0)
            restart_ends_ns = 0;
        else if (!restart_ends_ns)
            restart_ends_ns = now_ns + RESTART_NS;
        if (now_ns > (connection->fd < 0 ? restart_ends_ns : started_ns + held_ns)) {
            code = connection->fd < 0 ? MUSTER_E_NO_DAEMON : MUSTER_E_TIMEOUT;
            break;
        }
    }
    if (code != MUSTER_OK)
        connection_close(connection);
    return code;
}

void connection_close(struct connection *connection)
{
    descriptor_close(connection->fd, connection->identity);
    descriptor_close(connection->inbox_fd, connection->inbox_identity);
    connection->fd = connection->inbox_fd = -1;
}

/* False while the daemon is away, and after the program has closed the descriptor. */
static bool is_connected(const struct connection *connection)
{
    return connection->fd >= 0 && descriptor_identity(connection->fd) == connection->identity;
}

/* Reads the reply to a request, and tells whether its code is MUSTER_OK. `err` is the result of
 * sending the request. If sending or receiving fails, the replies are out of step, so this shuts
 * the connection down, which makes the service thread build a new one. */
static bool reply_is_ok(const struct connection *connection, int err, int *passed_fd,
                        uint64_t deadline_ns)
{
    Muster__Reply *reply;
    if (err || socket_receive(connection->fd, &reply, passed_fd, deadline_ns)) {
        shutdown(connection->fd, SHUT_RDWR);
        return false;
    }
    bool is_ok = reply->code == MUSTER_OK;
    muster__reply__free_unpacked(reply, NULL);
    return is_ok;
}

void connection_withdraw(struct connection *connection)
{
    Muster__Withdraw withdraw = MUSTER__WITHDRAW__INIT;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_WITHDRAW;
    request.withdraw = &withdraw;
    uint64_t deadline_ns = clock_monotonic_ns() + REPLY_NS;
    if (is_connected(connection))
        reply_is_ok(connection, socket_send(connection->fd, &request, -1, deadline_ns), NULL,
                    deadline_ns);
    connection_close(connection);
}

pid_t connection_find_ancestor(const char *socket, const char *program, uint64_t timeout_ms)
{
    char path[SOCKET_PATH_SIZE], error[SOCKET_ERROR_SIZE];
    Muster__Ancestor ancestor = MUSTER__ANCESTOR__INIT;
    ancestor.program = (char *)program;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_ANCESTOR;
    request.ancestor = &ancestor;
    uint64_t deadline_ns = clock_monotonic_ns() + REPLY_NS;
    Muster__Reply *reply = NULL;
    int fd;
    if (socket_connect(socket, deadline_ns, &fd, path, error) != MUSTER_OK)
        return -1;
    if (socket_send(fd, &request, -1, deadline_ns) == 0)
        reply_await(fd, timeout_ms ? timeout_ms : HELD_MS, &reply, NULL);
    close(fd);
    if (!reply)
        return -1;
    pid_t pid = reply->body_case == MUSTER__REPLY__BODY_PID ? (pid_t)reply->pid : 0;
    muster__reply__free_unpacked(reply, NULL);
    return pid;
}

void connection_share(struct connection *connection, int inbox_fd)
{
    uint64_t deadline_ns = clock_monotonic_ns() + REPLY_NS;
    pthread_mutex_lock(&connection->lock);
    connection->inbox_fd = inbox_fd;
    connection->inbox_identity = descriptor_identity(inbox_fd);
    if (is_connected(connection)) {
        int err = share_send(connection, deadline_ns);
        if (!err && connection->replies_due)
            connection->replies_due++;
        else
            reply_is_ok(connection, err, NULL, deadline_ns);
    }
    pthread_mutex_unlock(&connection->lock);
}

int connection_fetch(struct connection *connection, seat_id seat)
{
    Muster__Fetch fetch = MUSTER__FETCH__INIT;
    fetch.rank = seat;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_FETCH;
    request.fetch = &fetch;

    uint64_t deadline_ns = clock_monotonic_ns() + REPLY_NS;
    int inbox_fd = -1;
    pthread_mutex_lock(&connection->lock);
    if (is_connected(connection) && !connection->replies_due)
        reply_is_ok(connection, socket_send(connection->fd, &request, -1, deadline_ns), &inbox_fd,
                    deadline_ns);
    pthread_mutex_unlock(&connection->lock);
    return inbox_fd;
}

static void hang_up(struct connection *connection)
{
    descriptor_close(connection->fd, connection->identity);
    connection->fd = -1;
    connection->replies_due = 0;
}

static void hand_back(struct connection *connection, struct settings *settings, int segment_fd)
{
    char error[SOCKET_ERROR_SIZE];
    uint64_t deadline_ns = clock_monotonic_ns() + SERVICE_NS;
    if (connect_to_daemon(connection, settings, deadline_ns, error) != MUSTER_OK)
        return;
    bool has_inbox = connection->inbox_fd >= 0 &&
                     descriptor_identity(connection->inbox_fd) == connection->inbox_identity;
    connection->replies_due = has_inbox ? 2 : 1;
    if (open_send(connection->fd, settings, connection->incarnation, segment_fd, deadline_ns) ||
        (has_inbox && share_send(connection, deadline_ns)))
        hang_up(connection);
}

static void replies_take(struct connection *connection)
{
    while (connection->replies_due &&
           poll(&(struct pollfd){ connection->fd, POLLIN, 0 }, 1, 0) > 0) {
        connection->replies_due--;
        if (!is_connected(connection) ||
            !reply_is_ok(connection, 0, NULL, clock_monotonic_ns() + SERVICE_NS))
            hang_up(connection);
    }
}

bool connection_tend(struct connection *connection, struct settings *settings,
                     const struct segment *segment, int events)
{
    if (pthread_mutex_trylock(&connection->lock) != 0)
        return !events;
    if (events)
        hang_up(connection);
    replies_take(connection);
    /* If the program has closed the segment's descriptor, there is nothing to hand back. Waits
     * still work, since the mapping stays. */
    bool is_lost = connection->fd < 0 && descriptor_identity(segment->fd) != segment->identity;
    if (connection->fd < 0 && !is_lost)
        hand_back(connection, settings, segment->fd);
    bool is_settled = is_lost || (connection->fd >= 0 && !connection->replies_due);
    pthread_mutex_unlock(&connection->lock);
    return is_settled;
}
