/* Each user's usage and limits, and the closing of descriptors that came from clients. */
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/ipc/socket.h"
#include "common/util/clock.h"
#include "common/util/process.h"
#include "common/util/text.h"
#include "daemon/core/accounts.h"

bool refuse(struct outcome *outcome, muster_code code, const char *format, ...)
{
    char raw[sizeof outcome->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    outcome->code = code;
    text_escape(raw, outcome->message, sizeof outcome->message);
    return false;
}

bool refuse_for_memory(struct outcome *outcome)
{
    return refuse(outcome, MUSTER_E_LIMIT, "musterd is out of memory; try again later");
}

#define INTERRUPT_SIGNAL SIGURG
#define INTERRUPT_EVERY_NS NS_PER_MS

struct closer_batch {
    uv_async_t *done;
    bool is_closed;
    size_t count;
    size_t room;
    int fd[];
};

static void on_interrupt(int signal)
{
    (void)signal;
}

static void closer_setup(void)
{
    struct sigaction action = { .sa_handler = on_interrupt, .sa_flags = SA_RESTART };
    sigaction(INTERRUPT_SIGNAL, &action, NULL);
}

static void *batch_close_all(void *argument)
{
    struct closer_batch *batch = argument;
    uv_async_t *done = batch->done;

    /* A timer keeps interrupting this thread. The signal ends a socket's SO_LINGER wait, and the
     * descriptor is closed all the same. */
    timer_t timer;
    struct sigevent interrupt = { .sigev_notify = SIGEV_THREAD_ID,
                                  .sigev_signo = INTERRUPT_SIGNAL };
    interrupt._sigev_un._tid = process_thread_id();
    struct itimerspec often = { clock_timespec(INTERRUPT_EVERY_NS),
                                clock_timespec(INTERRUPT_EVERY_NS) };
    bool is_interrupted = timer_create(CLOCK_MONOTONIC, &interrupt, &timer) == 0;
    if (is_interrupted)
        timer_settime(timer, 0, &often, NULL);
    for (size_t i = 0; i < batch->count; i++)
        close(batch->fd[i]);
    if (is_interrupted)
        timer_delete(timer);

    /* Pairs with the acquire load in closer_collect(), which then frees the batch. */
    __atomic_store_n(&batch->is_closed, true, __ATOMIC_RELEASE);
    uv_async_send(done);
    return NULL;
}

static void batch_start(struct closer *closer, uv_async_t *done)
{
    if (closer->closing || !closer->waiting)
        return;
    closer->closing = closer->waiting;
    closer->waiting = NULL;
    closer->closing->done = done;
    pthread_t thread;
    if (pthread_create(&thread, NULL, batch_close_all, closer->closing) == 0)
        pthread_detach(thread);
    else
        batch_close_all(closer->closing);
}

/* Takes over fd, and signals `done` once it is closed. False: it had to be closed on the spot. */
static bool closer_add(struct closer *closer, int fd, uv_async_t *done)
{
    struct closer_batch *batch = closer->waiting;
    size_t count = batch ? batch->count : 0;
    if (!batch || count == batch->room) {
        size_t room = 2 * count + 8;
        batch = realloc(batch, sizeof *batch + room * sizeof fd);
        if (!batch) {
            close(fd);
            return false;
        }
        *batch = (struct closer_batch){ .count = count, .room = room };
        closer->waiting = batch;
    }
    batch->fd[batch->count++] = fd;
    batch_start(closer, done);
    return true;
}

/* Call it when `done` was signalled. Starts the next batch, and returns how many descriptors were
 * closed since the last call. */
static size_t closer_collect(struct closer *closer, uv_async_t *done)
{
    /* Pairs with the release store in batch_close_all(): the thread is done with the batch. */
    if (!closer->closing || !__atomic_load_n(&closer->closing->is_closed, __ATOMIC_ACQUIRE))
        return 0;
    size_t count = closer->closing->count;
    free(closer->closing);
    closer->closing = NULL;
    batch_start(closer, done);
    return count;
}

/* Descriptors that users may not fill: those for the daemon's own files, and as many as one read
 * from a socket can bring in. */
#define OWN_DESCRIPTORS 32
#define RESERVED_DESCRIPTORS (2 * OWN_DESCRIPTORS + FRAME_KERNEL_FDS)

/* One user may hold up to 8/9 of the descriptors that other users are not using. */
#define HELD_PER_SPARE_DESCRIPTOR 8

/* The most descriptors from one user that may wait to be closed. Ordinary use, in which barriers
 * discard their inboxes, stays far below this. */
#define CLOSE_BACKLOG_MAX 4096

static uint64_t descriptor_limit(void)
{
    struct rlimit files = { 0 };
    getrlimit(RLIMIT_NOFILE, &files);
    return MIN(files.rlim_cur, UINT32_MAX);
}

uint64_t accounts_descriptor_budget(void)
{
    uint64_t limit = descriptor_limit();
    return limit - MIN(RESERVED_DESCRIPTORS, limit / 2);
}

static bool descriptors_fit(const struct account *account, uint64_t more)
{
    uint64_t for_others = (account->held.descriptors + more) / HELD_PER_SPARE_DESCRIPTOR;
    return account->accounts->descriptors + more + for_others <= accounts_descriptor_budget();
}

static void on_descriptors_closed(uv_async_t *closed)
{
    struct accounts *accounts = closed->data;
    for (struct account *account = LIST_FIRST(&accounts->all), *next; account; account = next) {
        next = LIST_NEXT(account, link);
        size_t received = closer_collect(&account->received, closed);
        size_t sockets = closer_collect(&account->sockets, closed);
        account->received_open -= received;
        account_refund(account, (struct usage){ .descriptors = received + sockets });
    }
}

int accounts_init(struct accounts *accounts, uv_loop_t *loop, const struct config *config)
{
    *accounts = (struct accounts){ .config = config, .closed.data = accounts };
    closer_setup();
    return uv_async_init(loop, &accounts->closed, on_descriptors_closed);
}

bool accounts_are_over_budget(const struct accounts *accounts)
{
    return accounts->descriptors > accounts_descriptor_budget() + OWN_DESCRIPTORS;
}

struct account *account_open(struct accounts *accounts, uid_t uid, struct usage first)
{
    struct account *account = LIST_FIRST(&accounts->all);
    while (account && account->uid != uid)
        account = LIST_NEXT(account, link);
    if (!account) {
        account = malloc(sizeof *account);
        if (!account)
            return NULL;
        *account = (struct account){ .accounts = accounts, .uid = uid };
        LIST_INSERT_HEAD(&accounts->all, account, link);
    }
    account_charge(account, first);
    return account;
}

static bool limit_holds(uint64_t held, uint64_t more, uint64_t limit, const char *what,
                        const char *key, struct outcome *outcome)
{
    return !more || held + more <= limit ||
           refuse(outcome, MUSTER_E_LIMIT,
                  "musterd allows a user %" PRIu64 " %s, and you have %" PRIu64
                  " and ask for %" PRIu64
                  " more; close some barriers, or raise limits.%s_per_user in its config",
                  limit, what, held, more, key);
}

bool account_has_room(const struct account *account, struct usage more, struct outcome *outcome)
{
    const struct config_limits *limits = &account->accounts->config->per_user;
    const struct usage *held = &account->held;
    if (!limit_holds(held->connections, more.connections, limits->connections, "connections",
                     "connections", outcome) ||
        !limit_holds(held->barriers, more.barriers, limits->barriers, "barriers", "barriers",
                     outcome) ||
        !limit_holds(held->bytes, more.bytes, limits->memory_bytes, "bytes of memory", "memory",
                     outcome))
        return false;
    return !more.descriptors || descriptors_fit(account, more.descriptors) ||
           refuse(outcome, MUSTER_E_LIMIT,
                  "musterd is short of file descriptors: you use %" PRIu64 " of its %" PRIu64
                  "; close some barriers, or raise its limit on open files",
                  held->descriptors, descriptor_limit());
}

void account_charge(struct account *account, struct usage more)
{
    account->held.connections += more.connections;
    account->held.barriers += more.barriers;
    account->held.bytes += more.bytes;
    account->held.descriptors += more.descriptors;
    account->accounts->descriptors += more.descriptors;
}

void account_refund(struct account *account, struct usage less)
{
    struct usage *held = &account->held;
    held->connections -= less.connections;
    held->barriers -= less.barriers;
    held->bytes -= less.bytes;
    held->descriptors -= less.descriptors;
    account->accounts->descriptors -= less.descriptors;
    if (!held->connections && !held->barriers && !held->bytes && !held->descriptors) {
        LIST_REMOVE(account, link);
        free(account);
    }
}

void account_discard(struct account *account, int fd)
{
    if (closer_add(&account->received, fd, &account->accounts->closed)) {
        account->received_open++;
        account_charge(account, (struct usage){ .descriptors = 1 });
    }
}

void account_hang_up(struct account *account, int socket)
{
    /* Closing a socket also closes the descriptors that lie unread in it, which can block. None can
     * lie there without unread bytes, and none can come after the shutdown. */
    int unread = 0;
    shutdown(socket, SHUT_RDWR);
    if (ioctl(socket, FIONREAD, &unread) == 0 && unread == 0)
        close(socket);
    else if (closer_add(&account->sockets, socket, &account->accounts->closed))
        account_charge(account, (struct usage){ .descriptors = 1 });
}

bool account_has_close_backlog(const struct account *account)
{
    return account->received_open > CLOSE_BACKLOG_MAX ||
           (account->received_open > OWN_DESCRIPTORS && !descriptors_fit(account, 0));
}
