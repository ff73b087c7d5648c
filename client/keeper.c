#include "client/keeper.h"

#include <errno.h>

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/thread.h"
#include "proto/clock.h"
#include "proto/observe.h"

/* When a thread dies, Linux marks no more than 2,048 of its robust mutexes. */
#define MOST_SEATS 2000
#define TICK_MS 20
#define CHORE_MS 1
#define FIRST_RETRY_MS 2
#define LAST_RETRY_MS 100
#define EVENTS_AT_ONCE 64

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

/* Guarded by the lock, which the thread holds except while it sleeps. */
static struct {
    bool is_running;
    int epoll_fd;
    int bell_fd;
    struct errand *errands;
    struct member *members;
    struct chore *chores;
    uint32_t seats;
    uint32_t backends;
    int retry_ms; /* 0 while no link is down. */
} keeper;

static void link_watch(struct member *m, int operation)
{
    /* Other replies are read by the thread that asked. */
    struct epoll_event event = { .events = EPOLLRDHUP | (m->link.replies_due ? EPOLLIN : 0),
                                 .data.ptr = m };
    epoll_ctl(keeper.epoll_fd, operation, m->link.fd, &event);
}

static void link_react(struct member *m)
{
    /* Whoever holds the lock is about to meet the same hang-up, and the event comes again. */
    if (pthread_mutex_trylock(&m->link.lock) != 0)
        return;
    if (m->link.replies_due && link_take_reply(&m->link)) {
        link_watch(m, EPOLL_CTL_MOD);
    } else {
        link_watch(m, EPOLL_CTL_DEL);
        close(m->link.fd);
        m->link.fd = -1;
        /* A daemon that refused the segment would refuse it again just as fast. */
        keeper.retry_ms = keeper.retry_ms ? keeper.retry_ms : FIRST_RETRY_MS;
    }
    pthread_mutex_unlock(&m->link.lock);
}

static void links_mend(void)
{
    bool all_are_up = true;
    for (struct member *m = keeper.members; m; m = m->next) {
        if (pthread_mutex_trylock(&m->link.lock) != 0) {
            all_are_up = false;
            continue;
        }
        if (m->link.fd < 0 && link_hand_back(&m->link, &m->settings, m->segment.fd))
            link_watch(m, EPOLL_CTL_ADD);
        all_are_up &= m->link.fd >= 0 && !m->link.replies_due;
        pthread_mutex_unlock(&m->link.lock);
    }
    int longer_ms = 2 * keeper.retry_ms < LAST_RETRY_MS ? 2 * keeper.retry_ms : LAST_RETRY_MS;
    keeper.retry_ms = all_are_up ? 0 : longer_ms;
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
    link_watch(m, EPOLL_CTL_ADD);
    return 0;
}

static int seat_release(struct member *m)
{
    /* Pairs with the acquire load in observe_seat(). The closing thread's arrivals came before it
     * took the keeper's lock, so whoever sees LEFT sees them too. */
    __atomic_store_n(&m->segment.pulse[m->settings.rank].presence, MUSTER_WIRE_LEFT,
                     __ATOMIC_RELEASE);
    pthread_mutex_unlock(segment_mutex(&m->segment, m->settings.rank));
    if (m->link.fd >= 0)
        link_watch(m, EPOLL_CTL_DEL);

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

static void keeper_sleep(void)
{
    int timeout_ms = keeper.retry_ms ? keeper.retry_ms : -1;
    if (keeper.backends && (timeout_ms < 0 || timeout_ms > TICK_MS))
        timeout_ms = TICK_MS;
    if (chores_run())
        timeout_ms = CHORE_MS;

    struct epoll_event events[EVENTS_AT_ONCE];
    pthread_mutex_unlock(&lock);
    int count = epoll_wait(keeper.epoll_fd, events, EVENTS_AT_ONCE, timeout_ms);
    pthread_mutex_lock(&lock);

    eventfd_t rings;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            link_react(events[i].data.ptr);
        else
            eventfd_read(keeper.bell_fd, &rings);
    }
}

static void keeper_stop(void)
{
    close(keeper.epoll_fd);
    close(keeper.bell_fd);
    keeper = (typeof(keeper)){ 0 };
}

static void *keeper_run(void *unused)
{
    (void)unused;
    pthread_setname_np(pthread_self(), "muster");
    uint64_t retried_ns = 0;
    pthread_mutex_lock(&lock);
    for (errands_run(); keeper.members; errands_run()) {
        keeper_sleep();
        if (keeper.retry_ms &&
            clock_monotonic_ns() - retried_ns >= (uint64_t)keeper.retry_ms * NS_PER_MS) {
            links_mend();
            retried_ns = clock_monotonic_ns();
        }
        for (struct member *m = keeper.members; m && keeper.backends; m = m->next)
            if (m->backend)
                m->backend->tick(m);
    }
    keeper_stop();
    pthread_mutex_unlock(&lock);
    return NULL;
}

static int keeper_start(void)
{
    struct epoll_event bell = { .events = EPOLLIN };
    keeper.epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    keeper.bell_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int err = keeper.epoll_fd < 0 || keeper.bell_fd < 0 ||
                      epoll_ctl(keeper.epoll_fd, EPOLL_CTL_ADD, keeper.bell_fd, &bell) < 0
                  ? errno
                  : 0;
    pthread_t thread;
    if (!err)
        err = thread_start(&thread, keeper_run, NULL);
    if (err) {
        keeper_stop();
        return err;
    }
    pthread_detach(thread);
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
        eventfd_write(keeper.bell_fd, 1);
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
    eventfd_write(keeper.bell_fd, 1);
    pthread_mutex_unlock(&lock);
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
        eventfd_write(keeper.bell_fd, 1);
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
    if (keeper.is_running)
        keeper_stop();
    pthread_cond_init(&errand_done, NULL);
    keeper_unlock();
}

__attribute__((constructor)) static void keeper_init(void)
{
    pthread_atfork(keeper_lock, keeper_unlock, fork_forget);
}
