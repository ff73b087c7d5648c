/* The service thread. It sleeps with all signals blocked, and ends when the last seat is released,
 * or when the program's last thread ends.
 *
 * It holds each seat's robust mutex, so Linux marks the seat when the process dies, whichever user
 * threads have come and gone. It also keeps the uptime running, hands segments back to a restarted
 * daemon, runs the watches for marks, and looks after GPU ranks, whose waits have no host
 * thread. */
#include "client/client.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/binding.h"

/* When a thread dies, Linux marks no more than 2,048 of its robust mutexes. */
#define MOST_SEATS 2000
#define GPU_TICK_MS 20
#define TASK_MS 1
#define FIRST_RETRY_MS 2
#define EXIT_WAIT_NS (100 * NS_PER_MS)

/* A seat to hold or release, on the stack of the caller that waits for it. */
struct command {
    struct member *member;
    bool holds;
    bool is_done;
    int err;
    struct command *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t command_done = PTHREAD_COND_INITIALIZER;

/* Guarded by `lock`, which the service thread holds except while it sleeps. The thread sleeps on a
 * condition variable, since the program could close a descriptor. */
static struct {
    bool is_running;
    pthread_t thread;
    pthread_cond_t wake;
    struct command *commands;
    struct member *members;
    struct task *tasks;
    uint32_t seats;
    uint32_t backends;
    uint64_t retry_ms; /* 0 while no connection is down. */
} service;

/* A barrier that spans hosts waits for a new daemon for as long as other hosts wait for this one.
 */
static void proxy_tend(struct member *m)
{
    if (!segment_lacks_daemon(&m->segment))
        m->daemon_lost_ms = 0;
    else if (!m->daemon_lost_ms)
        m->daemon_lost_ms = uptime_ms() | 1;
    else if (uptime_ms() > m->daemon_lost_ms + m->segment.proxy->lost_after_ms)
        segment_lose_proxy(&m->segment);
}

static void connections_tend(void)
{
    struct pollfd polled[MOST_SEATS];
    nfds_t count = 0;
    for (const struct member *m = service.members; m; m = m->next)
        polled[count++] = (struct pollfd){ .fd = m->connection.fd, .events = POLLRDHUP };
    poll(polled, count, 0);

    bool all_are_up = true;
    count = 0;
    for (struct member *m = service.members; m; m = m->next) {
        all_are_up &=
            connection_tend(&m->connection, &m->settings, &m->segment, polled[count++].revents);
        proxy_tend(m);
    }
    /* Back off, since a daemon that refused the hand back would only refuse it again. */
    service.retry_ms =
        all_are_up ? 0 : MIN(MAX(2 * service.retry_ms, FIRST_RETRY_MS), UPTIME_READ_EVERY_MS);
}

static void task_run(struct task *task)
{
    task->is_done = task->is_done || task->run(task);
}

/* Runs each unfinished task once. True if any is still unfinished. */
static bool tasks_run(void)
{
    bool any_is_left = false;
    for (struct task *task = service.tasks; task; task = task->next) {
        task_run(task);
        any_is_left |= !task->is_done;
    }
    return any_is_left;
}

static void tasks_end(const struct member *m)
{
    for (struct task **place = &service.tasks; *place;) {
        struct task *task = *place;
        if (task->member != m) {
            place = &task->next;
            continue;
        }
        *place = task->next;
        task->member = NULL;
        task_run(task);
    }
}

static int seat_hold(struct member *m)
{
    if (service.seats == MOST_SEATS)
        return ENOLCK;
    /* Locking a dead holder's mutex would wipe Linux's mark, so look first. */
    if (observe_seat(&m->segment, m->settings.seat) != SEAT_UNUSED ||
        pthread_mutex_trylock(segment_mutex(&m->segment, m->settings.seat)) != 0)
        return EBUSY;
    m->next = service.members;
    service.members = m;
    service.seats++;
    return 0;
}

static int seat_release(struct member *m)
{
    /* Pairs with the acquire load in observe_seat(). The closing thread's arrivals came before it
     * took the service's lock, so whoever sees LEFT sees them too. */
    if (m->is_announced)
        __atomic_store_n(&m->segment.liveness[m->settings.seat].presence, MUSTER_WIRE_LEFT,
                         __ATOMIC_RELEASE);
    pthread_mutex_unlock(segment_mutex(&m->segment, m->settings.seat));
    tasks_end(m);

    struct member **place = &service.members;
    while (*place != m)
        place = &(*place)->next;
    *place = m->next;
    service.seats--;
    service.backends -= m->backend != NULL;
    return 0;
}

static void commands_run(void)
{
    for (; service.commands; service.commands = service.commands->next) {
        struct command *command = service.commands;
        command->err = command->holds ? seat_hold(command->member) : seat_release(command->member);
        command->is_done = true;
        pthread_cond_broadcast(&command_done);
    }
}

static void service_sleep(uint64_t until_ns)
{
    uint64_t most_ms = tasks_run()        ? TASK_MS
                       : service.backends ? GPU_TICK_MS
                                          : UPTIME_READ_EVERY_MS;
    struct timespec until =
        clock_timespec(MIN(until_ns, clock_monotonic_ns() + most_ms * NS_PER_MS));
    pthread_cond_timedwait(&service.wake, &lock, &until);
}

/* Whether main() has called pthread_exit(), and the program's other threads have ended too. Then
 * /proc/self/exe is gone, and /proc/self/task lists just the main thread and this one. That folder
 * has two links, plus one for each thread. */
static bool is_last_thread(void)
{
    struct stat tasks;
    char unused;
    const nlink_t links_of_two = 2 + 2;
    return readlink("/proc/self/exe", &unused, 1) < 0 && errno == ENOENT &&
           stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == links_of_two;
}

static void *service_run(void *unused)
{
    (void)unused;
    pthread_setname_np(pthread_self(), "muster");
    uint64_t tend_at_ns = clock_monotonic_ns() + UPTIME_READ_EVERY_MS * NS_PER_MS;
    pthread_mutex_lock(&lock);
    for (commands_run(); service.members; commands_run()) {
        service_sleep(tend_at_ns);
        uptime_ms();
        for (struct member *m = service.members; m && service.backends; m = m->next)
            if (m->backend)
                m->backend->tick(m);
        if (clock_monotonic_ns() < tend_at_ns)
            continue;
        if (is_last_thread()) /* The C library then ends the process, from this thread. */
            break;
        connections_tend();
        tend_at_ns = clock_monotonic_ns() +
                     (service.retry_ms ? service.retry_ms : UPTIME_READ_EVERY_MS) * NS_PER_MS;
    }
    service.is_running = service.members != NULL;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static int service_start(void)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&service.wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    service.retry_ms = 0;
    int err = thread_start(&service.thread, service_run, NULL);
    if (err)
        return err;
    pthread_detach(service.thread);
    service.is_running = true;
    return 0;
}

static int command_send(struct member *m, bool holds)
{
    /* If pthread_cancel() ended the wait below, the list would keep pointing into a dead stack. */
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    struct command command = { .member = m, .holds = holds };
    pthread_mutex_lock(&lock);
    command.err = service.is_running ? 0 : service_start();
    if (!command.err) {
        command.next = service.commands;
        service.commands = &command;
        /* An exit handler runs on this thread. */
        if (pthread_equal(pthread_self(), service.thread))
            commands_run();
        pthread_cond_signal(&service.wake);
        while (!command.is_done)
            pthread_cond_wait(&command_done, &lock);
    }
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
    return command.err; /* NOLINT(clang-analyzer-core.StackAddressEscape): done means unlisted. */
}

muster_code service_hold(struct member *m)
{
    int err = command_send(m, true);
    if (err == ENOLCK)
        return error_set(MUSTER_E_LIMIT,
                         "this process has %d barriers open, which is the most; close some",
                         MOST_SEATS);
    if (err == EBUSY)
        return error_set(MUSTER_E_TAKEN,
                         "rank %u of %s/%s was taken meanwhile; give each rank to one "
                         "process",
                         m->settings.rank, m->settings.job, m->settings.name);
    return err ? error_set_exhausted("start the library's thread", err) : MUSTER_OK;
}

void service_release(struct member *m)
{
    command_send(m, false);
}

void service_attach(struct member *m, const struct backend *backend, void *gpu)
{
    pthread_mutex_lock(&lock);
    m->backend = backend;
    m->gpu = gpu;
    service.backends++;
    pthread_cond_signal(&service.wake);
    pthread_mutex_unlock(&lock);
}

uint64_t service_uptime_ms(void)
{
    return uptime_ms();
}

void service_lock(void)
{
    pthread_mutex_lock(&lock);
}

void service_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void service_add(struct task *task)
{
    task->next = service.tasks;
    service.tasks = task;
    task_run(task);
    if (!task->is_done)
        pthread_cond_signal(&service.wake);
}

void service_remove(struct task *task)
{
    for (struct task **place = &service.tasks; *place; place = &(*place)->next) {
        if (*place == task) {
            *place = task->next;
            return;
        }
    }
}

/* Runs in a forked child, which has no service thread and no seats. The child closes its copies of
 * the connections, since they would hide the parent's death from the daemon. */
static void fork_forget(void)
{
    for (struct member *m = service.members; m; m = m->next) {
        m->is_forked = true;
        connection_close(&m->connection);
    }
    for (struct task *task = service.tasks; task; task = task->next)
        task->member = NULL;
    service = (typeof(service)){ 0 };
    pthread_cond_init(&command_done, NULL);
    service_unlock();
}

/* The recorded status lets observers tell a process that exits without closing from a killed
 * one. */
void binding_note_exit(int status)
{
    /* exit() may be called from a signal handler that has interrupted the lock's holder. */
    struct timespec until = clock_timespec(clock_wall_ns() + EXIT_WAIT_NS);
    if (pthread_mutex_timedlock(&lock, &until) != 0)
        return;
    /* Relaxed: Linux marks the seat's mutex after this store, and observe_seat() reads that mark
     * with acquire order. */
    for (const struct member *m = service.members; m; m = m->next)
        __atomic_store_n(&m->segment.seat[m->settings.seat].exit_status_plus_one,
                         (uint32_t)(status & 0xff) + 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock);
}

static void on_process_exit(int status, void *unused)
{
    (void)unused;
    binding_note_exit(status);
}

__attribute__((constructor)) static void service_init(void)
{
    on_exit(on_process_exit, NULL);
    pthread_atfork(service_lock, service_unlock, fork_forget);
}
