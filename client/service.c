#include "client/backend.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/binding.h"
#include "common/shm/shm.h"
#include "common/util/clock.h"

/* When a thread dies, Linux marks no more than 2,048 of its robust mutexes. */
#define MOST_SEATS 2000
#define GPU_TICK_MS 20
#define CHORE_MS 1
#define FIRST_RETRY_MS 2
#define EXIT_PATIENCE_NS (100 * NS_PER_MS)

/* A job for the thread, on the stack of the caller that waits for it. */
struct errand {
    struct member *member;
    bool holds;
    bool is_done;
    int err;
    struct errand *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t errand_done = PTHREAD_COND_INITIALIZER;

/* Guarded by the lock, which the thread holds except while it sleeps. It has no descriptor of its
 * own to sleep on, since the program could close that. */
static struct {
    bool is_running;
    pthread_t thread;
    pthread_cond_t wake;
    struct errand *errands;
    struct member *members;
    struct chore *chores;
    uint32_t seats;
    uint32_t backends;
    uint64_t retry_ms; /* 0 while no link is down. */
} keeper;

static void links_tend(void)
{
    struct pollfd polled[MOST_SEATS];
    nfds_t count = 0;
    for (const struct member *m = keeper.members; m; m = m->next)
        polled[count++] = (struct pollfd){ .fd = m->link.fd, .events = POLLRDHUP };
    poll(polled, count, 0);

    bool all_are_up = true;
    count = 0;
    for (struct member *m = keeper.members; m; m = m->next)
        all_are_up &= link_tend(&m->link, &m->settings, &m->segment, polled[count++].revents);
    /* A daemon that refused the segment would refuse it again just as fast. */
    keeper.retry_ms =
        all_are_up ? 0 : MIN(MAX(2 * keeper.retry_ms, FIRST_RETRY_MS), UPTIME_READ_EVERY_MS);
}

static void chore_run(struct chore *chore)
{
    chore->is_done = chore->is_done || chore->run(chore);
}

/* True if any is left to do. */
static bool chores_run(void)
{
    bool any_is_left = false;
    for (struct chore *chore = keeper.chores; chore; chore = chore->next) {
        chore_run(chore);
        any_is_left |= !chore->is_done;
    }
    return any_is_left;
}

static void chores_end(const struct member *m)
{
    for (struct chore **place = &keeper.chores; *place;) {
        struct chore *chore = *place;
        if (chore->member != m) {
            place = &chore->next;
            continue;
        }
        *place = chore->next;
        chore->member = NULL;
        chore_run(chore);
    }
}

static int seat_hold(struct member *m)
{
    if (keeper.seats == MOST_SEATS)
        return ENOLCK;
    /* Locking a dead holder's mutex would wipe Linux's mark, so look first. */
    if (observe_seat(&m->segment, m->settings.rank) != SEAT_UNUSED ||
        pthread_mutex_trylock(segment_mutex(&m->segment, m->settings.rank)) != 0)
        return EBUSY;
    m->next = keeper.members;
    keeper.members = m;
    keeper.seats++;
    return 0;
}

static int seat_release(struct member *m)
{
    /* Pairs with the acquire load in observe_seat(). The closing thread's arrivals came before it
     * took the keeper's lock, so whoever sees LEFT sees them too. */
    if (m->is_announced)
        __atomic_store_n(&m->segment.pulse[m->settings.rank].presence, MUSTER_WIRE_LEFT,
                         __ATOMIC_RELEASE);
    pthread_mutex_unlock(segment_mutex(&m->segment, m->settings.rank));
    chores_end(m);

    struct member **place = &keeper.members;
    while (*place != m)
        place = &(*place)->next;
    *place = m->next;
    keeper.seats--;
    keeper.backends -= m->backend != NULL;
    return 0;
}

static void errands_run(void)
{
    for (; keeper.errands; keeper.errands = keeper.errands->next) {
        struct errand *errand = keeper.errands;
        errand->err = errand->holds ? seat_hold(errand->member) : seat_release(errand->member);
        errand->is_done = true;
        pthread_cond_broadcast(&errand_done);
    }
}

static void keeper_sleep(uint64_t until_ns)
{
    uint64_t most_ms = chores_run()      ? CHORE_MS
                       : keeper.backends ? GPU_TICK_MS
                                         : UPTIME_READ_EVERY_MS;
    struct timespec until =
        clock_timespec(MIN(until_ns, clock_monotonic_ns() + most_ms * NS_PER_MS));
    pthread_cond_timedwait(&keeper.wake, &lock, &until);
}

/* Whether main() has called pthread_exit(), and the program's other threads have ended too. The
 * first thread then stays listed, and Linux no longer names the process's program. */
static bool is_last_thread(void)
{
    struct stat tasks;
    char unused;
    const nlink_t links_of_two = 2 + 2;
    return readlink("/proc/self/exe", &unused, 1) < 0 && errno == ENOENT &&
           stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == links_of_two;
}

static void *keeper_run(void *unused)
{
    (void)unused;
    pthread_setname_np(pthread_self(), "muster");
    uint64_t tend_at_ns = clock_monotonic_ns() + UPTIME_READ_EVERY_MS * NS_PER_MS;
    pthread_mutex_lock(&lock);
    for (errands_run(); keeper.members; errands_run()) {
        keeper_sleep(tend_at_ns);
        uptime_ms();
        for (struct member *m = keeper.members; m && keeper.backends; m = m->next)
            if (m->backend)
                m->backend->tick(m);
        if (clock_monotonic_ns() < tend_at_ns)
            continue;
        if (is_last_thread()) /* The C library then ends the process, from this thread. */
            break;
        links_tend();
        tend_at_ns = clock_monotonic_ns() +
                     (keeper.retry_ms ? keeper.retry_ms : UPTIME_READ_EVERY_MS) * NS_PER_MS;
    }
    keeper.is_running = keeper.members != NULL;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static int keeper_start(void)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&keeper.wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    keeper.retry_ms = 0;
    int err = thread_start(&keeper.thread, keeper_run, NULL);
    if (err)
        return err;
    pthread_detach(keeper.thread);
    keeper.is_running = true;
    return 0;
}

static int errand_send(struct member *m, bool holds)
{
    /* A thread cancelled in the wait below would leave its stack on the list. */
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    struct errand errand = { .member = m, .holds = holds };
    pthread_mutex_lock(&lock);
    errand.err = keeper.is_running ? 0 : keeper_start();
    if (!errand.err) {
        errand.next = keeper.errands;
        keeper.errands = &errand;
        if (pthread_equal(pthread_self(), keeper.thread)) /* In an exit handler. */
            errands_run();
        pthread_cond_signal(&keeper.wake);
        while (!errand.is_done)
            pthread_cond_wait(&errand_done, &lock);
    }
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
    return errand.err; /* NOLINT(clang-analyzer-core.StackAddressEscape): done means unlisted. */
}

muster_code keeper_hold(struct member *m)
{
    int err = errand_send(m, true);
    if (err == ENOLCK)
        return error_set(MUSTER_E_LIMIT,
                         "this process holds %d seats, which is the most; close some", MOST_SEATS);
    if (err == EBUSY)
        return error_set(MUSTER_E_TAKEN,
                         "rank %u of %s/%s was taken meanwhile; give each rank to one "
                         "process",
                         m->settings.rank, m->settings.job, m->settings.name);
    return err ? error_set_exhausted("start the library's thread", err) : MUSTER_OK;
}

void keeper_release(struct member *m)
{
    errand_send(m, false);
}

void keeper_attach(struct member *m, const struct backend *backend, void *gpu)
{
    pthread_mutex_lock(&lock);
    m->backend = backend;
    m->gpu = gpu;
    keeper.backends++;
    pthread_cond_signal(&keeper.wake);
    pthread_mutex_unlock(&lock);
}

uint64_t keeper_uptime_ms(void)
{
    return uptime_ms();
}

void keeper_lock(void)
{
    pthread_mutex_lock(&lock);
}

void keeper_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void keeper_add(struct chore *chore)
{
    chore->next = keeper.chores;
    keeper.chores = chore;
    chore_run(chore);
    if (!chore->is_done)
        pthread_cond_signal(&keeper.wake);
}

void keeper_remove(struct chore *chore)
{
    for (struct chore **place = &keeper.chores; *place; place = &(*place)->next) {
        if (*place == chore) {
            *place = chore->next;
            return;
        }
    }
}

/* The child has no thread and no seats. Its copies of the links would hide the parent's death. */
static void fork_forget(void)
{
    for (struct member *m = keeper.members; m; m = m->next) {
        m->is_forked = true;
        link_close(&m->link);
    }
    for (struct chore *chore = keeper.chores; chore; chore = chore->next)
        chore->member = NULL;
    keeper = (typeof(keeper)){ 0 };
    pthread_cond_init(&errand_done, NULL);
    keeper_unlock();
}

/* Tells a process that exits without closing from one that is killed. */
void binding_note_exit(int status)
{
    /* exit() may be called from a signal handler that has interrupted the lock's holder. */
    struct timespec until = clock_timespec(clock_wall_ns() + EXIT_PATIENCE_NS);
    if (pthread_mutex_timedlock(&lock, &until) != 0)
        return;
    /* Linux's mark on the seat comes later, and observe_seat() acquires that. */
    for (const struct member *m = keeper.members; m; m = m->next)
        __atomic_store_n(&m->segment.seat[m->settings.rank].exit_status_after,
                         (uint32_t)(status & 0xff) + 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock);
}

static void on_process_exit(int status, void *unused)
{
    (void)unused;
    binding_note_exit(status);
}

__attribute__((constructor)) static void keeper_init(void)
{
    on_exit(on_process_exit, NULL);
    pthread_atfork(keeper_lock, keeper_unlock, fork_forget);
}
