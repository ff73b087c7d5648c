/* Making marks, and blocking until one comes. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/backend.h"
#include "client/client.h"
#include "common/shm/shm.h"
#include "common/util/process.h"

muster_code muster_mark_at(muster_barrier *barrier, const char *label, muster_stamp *stamp,
                           const char *file, int line)
{
    struct tag tag;
    muster_code code = handle_check(barrier);
    if (code == MUSTER_OK)
        code = site_tag(&barrier->member->sites, label, file, line, &tag);
    if (code != MUSTER_OK)
        return code;
    const struct member *m = barrier->member;
    struct segment_marks *ring = &m->segment.seat[m->settings.rank].marks[SEGMENT_MARKS_OF_HOST];
    uint64_t now_ns = clock_wall_ns();
    muster_stamp made = stamp_next(barrier, now_ns, 0);

    /* The count gives each thread an entry of its own. Readers check an entry's words against each
     * other, so they need no order. The fence pairs with the one in ring_read(): whoever reads
     * them also sees the count, the site, and all that this thread wrote before. */
    uint64_t number = __atomic_add_fetch(&ring->count, 1, __ATOMIC_RELAXED);
    struct muster_wire_entry *entry = &ring->entry[number % SEGMENT_MARKS];
    __atomic_thread_fence(__ATOMIC_RELEASE);
    __atomic_store_n(&entry->stamp, made, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->time_ns, now_ns, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->number, number, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->check, muster_wire_check(made, now_ns, number, tag.site),
                     __ATOMIC_RELAXED);
    futex_wake_sleepers(&m->segment.header->mark_bell);
    if (stamp)
        *stamp = made;
    return MUSTER_OK;
}

muster_code(muster_mark)(muster_barrier *barrier, const char *label, muster_stamp *stamp)
{
    return muster_mark_at(barrier, label, stamp, NULL, 0);
}

static muster_code sleep_until_found(struct search *search, muster_barrier *b, uint64_t limit_ms)
{
    struct member *m = b->member;
    uint32_t *bell = &m->segment.header->mark_bell;
    uint64_t until_ns =
        limit_ms > LIMIT_TIMEOUT_MS ? UINT64_MAX : search->started_ns + limit_ms * NS_PER_MS;
    for (uint64_t nap_ns = 0;;) {
        uint64_t now_ns = clock_monotonic_ns();
        uint32_t announced = now_ns < until_ns ? futex_announce(bell) : 0;
        muster_code code = search_step(search, b, now_ns >= until_ns);
        if (code != MUSTER_PENDING || now_ns >= until_ns)
            return code;
        if (barrier_takes_cancel(b))
            return error_set(MUSTER_E_CANCELLED, "the wait for a mark of %s/%s was cancelled",
                             m->settings.job, m->settings.name);
        nap_ns = manner_next_nap_ns(manner_get(m), nap_ns);
        futex_sleep(bell, announced, nap_ns < until_ns - now_ns ? nap_ns : until_ns - now_ns);
    }
}

muster_code muster_mark_wait(muster_barrier *barrier, int32_t rank, const char *label,
                             muster_stamp after, uint64_t limit_ms, muster_point *point)
{
    struct search search;
    if (point)
        *point = (muster_point){ 0 };
    muster_code code = search_start(&search, barrier, rank, label, after);
    if (code != MUSTER_OK)
        return code;
    /* An announced sleep costs the next marker a system call, so look first. */
    code = search_step(&search, barrier, !limit_ms);
    if (code == MUSTER_PENDING && limit_ms)
        code = sleep_until_found(&search, barrier, limit_ms);
    return search_tell(&search, barrier, code, point);
}

/* A wait looks at its ticket every few milliseconds. */
#define ABANDONED_AFTER_NS NS_PER_S

static void ticket_draw(struct member *m, struct segment_ticket *ticket,
                        const struct segment_query *query)
{
    /* A sequence lock. The fence and the second store pair with their twins in ticket_serve(). */
    __atomic_store_n(&ticket->id, 0, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    abroad_copy_in(&ticket->query, query, sizeof *query);
    __atomic_store_n(&ticket->is_wanted, 1, __ATOMIC_RELAXED);
    __atomic_store_n(&ticket->id, ++m->last_ticket_id, __ATOMIC_RELEASE);
    /* Pairs with abroad_tickets_drawn(). */
    __atomic_add_fetch(&m->segment.abroad->tickets_drawn, 1, __ATOMIC_RELEASE);
    futex_wake_sleepers(&m->segment.abroad->bell);
}

/* Only this rank writes id and query, under the lock, so it reads them as they are. */
static struct segment_ticket *ticket_find(struct member *m, const struct segment_query *query,
                                          uint64_t now_ns)
{
    struct segment_ticket *own = &m->segment.tickets[(size_t)m->settings.rank * SEGMENT_TICKETS];
    struct segment_ticket *oldest = own;
    for (struct segment_ticket *ticket = own; ticket < own + SEGMENT_TICKETS; ticket++) {
        if (ticket->id && memcmp(&ticket->query, query, sizeof *query) == 0)
            return ticket;
        if (ticket->used_ns < oldest->used_ns)
            oldest = ticket;
    }
    if (oldest->id && now_ns - oldest->used_ns < ABANDONED_AFTER_NS)
        return NULL;
    ticket_draw(m, oldest, query);
    return oldest;
}

static enum ticket_state ticket_read(struct segment_ticket *ticket, uint64_t now_ns,
                                     struct segment_find *answer)
{
    /* Pairs with the release in ticket_serve(), which publishes the find. The other words stand
     * alone. */
    if (__atomic_load_n(&ticket->answered_id, __ATOMIC_ACQUIRE) == ticket->id) {
        abroad_copy_out(answer, &ticket->find, sizeof *answer);
        __atomic_store_n(&ticket->id, 0, __ATOMIC_RELAXED);
        ticket->used_ns = 0;
        return TICKET_ANSWERED;
    }
    ticket->used_ns = now_ns;
    __atomic_store_n(&ticket->is_wanted, 1, __ATOMIC_RELAXED);
    return __atomic_load_n(&ticket->surveyed_id, __ATOMIC_RELAXED) == ticket->id ? TICKET_SURVEYED
                                                                                 : TICKET_ASKED;
}

enum ticket_state ticket_ask(struct member *m, const struct segment_query *query,
                             struct segment_find *answer)
{
    pthread_mutex_lock(&m->ticket_lock);
    uint64_t now_ns = clock_monotonic_ns();
    struct segment_ticket *ticket = ticket_find(m, query, now_ns);
    enum ticket_state state = ticket ? ticket_read(ticket, now_ns, answer) : TICKET_NONE_FREE;
    pthread_mutex_unlock(&m->ticket_lock);
    return state;
}

muster_code search_start(struct search *search, const muster_barrier *b, int32_t rank,
                         const char *label, muster_stamp after)
{
    uint64_t hash;
    muster_code code = handle_check(b);
    if (code == MUSTER_OK)
        code = site_hash(label, &hash); /* For its length. */
    if (code != MUSTER_OK)
        return code;
    uint32_t ranks = abroad_job_ranks(&b->member->settings.shape);
    if (rank < MUSTER_ANY_RANK || rank >= (int32_t)ranks)
        return error_set(MUSTER_E_INVALID,
                         "rank %d is out of range; use 0 to %u, or MUSTER_ANY_RANK", rank,
                         ranks - 1);
    *search = (struct search){ .scan.query = { .rank = rank, .after = after },
                               .started_ns = clock_monotonic_ns(),
                               .far = b->member->segment.abroad ? MUSTER_PENDING : MUSTER_OK };
    if (label)
        memcpy(search->scan.query.label, label, strlen(label) + 1);
    return MUSTER_OK;
}

static enum ticket_state far_step(struct search *search, struct member *m)
{
    const struct segment *s = &m->segment;
    const struct segment_query *query = &search->scan.query;
    if (search->far != MUSTER_PENDING)
        return TICKET_ANSWERED;
    /* A rank of this host may have opened since the last step. */
    if (query->rank != MUSTER_ANY_RANK && abroad_seat(s, (uint32_t)query->rank) < LIMIT_RANKS) {
        search->far = MUSTER_OK;
        return TICKET_ANSWERED;
    }
    /* The seat first: the daemon may have answered before it ended. */
    bool has_daemon = observe_seat(s, abroad_envoy(&s->shape)) == SEAT_OPEN;
    struct segment_find find = { .code = MUSTER_E_BROKEN };
    enum ticket_state state = ticket_ask(m, query, &find);
    if (state != TICKET_ANSWERED && has_daemon)
        return state;
    scan_find_merge(&search->scan.find, &find);
    search->far = scan_has_found(&find) ? MUSTER_OK : (muster_code)find.code;
    return TICKET_ANSWERED;
}

muster_code search_step(struct search *search, muster_barrier *b, bool is_last)
{
    struct member *m = b->member;
    const struct segment_find *find = &search->scan.find;
    if (manner_has_gpus(manner_get(m)))
        failure_collect(m);
    /* Marks are read after the trouble, so one that a rank made before it died is found. */
    bool is_broken = verdict_is_set(&m->segment);
    enum ticket_state far = far_step(search, m);
    muster_code prospect = scan_prospect_merge(
        search->far, scan_prospect(&search->scan.query, &m->segment, m->settings.rank));
    scan_step(&search->scan, &m->segment);

    search->was_surveyed |= far != TICKET_ASKED;
    if (!search->was_surveyed && !is_last && !is_broken)
        return MUSTER_PENDING;
    if (find->stamp) {
        stamp_next(b, 0, find->stamp - 1); /* This rank's later stamps are later. */
        metrics_count_point(m, search->started_ns);
        return MUSTER_OK;
    }
    if (find->lost_until)
        return MUSTER_E_LIMIT;
    if (is_broken)
        return MUSTER_E_BROKEN;
    if (far == TICKET_NONE_FREE)
        return MUSTER_E_UNSUPPORTED;
    if (search->far == MUSTER_E_BROKEN && prospect == MUSTER_PENDING)
        search->far = MUSTER_PENDING; /* While this host's ranks are waited for, it may heal. */
    search->is_cut_off = prospect == MUSTER_E_BROKEN;
    if (search->is_cut_off)
        return MUSTER_E_DIED;
    return prospect == MUSTER_OK ? MUSTER_PENDING : prospect;
}

static muster_code gone_tell(const struct search *search, const struct settings *settings,
                             muster_code code)
{
    const struct segment_query *query = &search->scan.query;
    const char *how = code == MUSTER_E_DIED ? "died" : "left";
    if (search->is_cut_off)
        return error_set(
            code,
            "the mark \"%s\" of %s/%s cannot be asked for: the marking rank's host, the "
            "store or this host's musterd was lost",
            query->label, settings->job, settings->name);
    if (query->rank == MUSTER_ANY_RANK)
        return error_set(code, "all other ranks of %s/%s are gone, and none made the mark \"%s\"",
                         settings->job, settings->name, query->label);
    return error_set(code, "rank %d of %s/%s %s without making the mark \"%s\"", (int)query->rank,
                     settings->job, settings->name, how, query->label);
}

muster_code search_tell(const struct search *search, muster_barrier *b, muster_code outcome,
                        muster_point *point)
{
    const struct settings *settings = &b->member->settings;
    const struct segment_find *find = &search->scan.find;
    if (point && outcome == MUSTER_OK) {
        *point = (muster_point){ .stamp = find->stamp,
                                 .time_ns = find->time_ns,
                                 .rank = (int32_t)find->rank,
                                 .is_from_gpu = find->is_from_gpu,
                                 .is_overrun = find->lost_until != 0 };
    } else if (point && outcome == MUSTER_E_LIMIT) {
        *point = (muster_point){ .stamp = find->lost_until,
                                 .rank = (int32_t)find->lost_rank,
                                 .is_overrun = 1 };
    }
    switch (outcome) {
    case MUSTER_E_BROKEN:
        return muster_check(b);
    case MUSTER_E_DIED:
    case MUSTER_E_LEFT:
        return gone_tell(search, settings, outcome);
    case MUSTER_E_LIMIT:
        return error_set(
            outcome,
            "marks of rank %u of %s/%s were overwritten unread, and \"%s\" may have been "
            "one; a rank keeps %d marks and %d labels, so wait sooner, or after a later stamp",
            find->lost_rank, settings->job, settings->name, search->scan.query.label, SEGMENT_MARKS,
            SEGMENT_SITES);
    case MUSTER_E_UNSUPPORTED:
        return error_set(outcome,
                         "rank %u of %s/%s waits for %d different marks of other hosts already, "
                         "which is the most; wait for fewer at once, or for MUSTER_ANY_RANK",
                         settings->job_rank, settings->job, settings->name, SEGMENT_TICKETS);
    default:
        return outcome;
    }
}

/* Waits for marks that the library's thread makes for an event loop. */

/* The keeper's lock guards all but fd. */
struct muster_watch {
    struct chore chore; /* First, so that its address is the watch's. */
    muster_barrier *barrier;
    int fd;
    muster_code outcome;
    struct search search;
};

static bool watch_run(struct chore *chore)
{
    muster_watch *watch = (muster_watch *)chore;
    watch->outcome =
        chore->member ? search_step(&watch->search, watch->barrier, false) : MUSTER_E_INVALID;
    if (watch->outcome != MUSTER_PENDING)
        eventfd_write(watch->fd, 1);
    return watch->outcome != MUSTER_PENDING;
}

muster_code muster_watch_open(muster_barrier *barrier, int32_t rank, const char *label,
                              muster_stamp after, muster_watch **watch)
{
    if (!watch)
        return error_set_no_place("watch");
    *watch = NULL;
    muster_watch *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return error_set_exhausted("allocate a watch", ENOMEM);
    muster_code code = search_start(&fresh->search, barrier, rank, label, after);
    if (code == MUSTER_OK) {
        descriptor_reserve_streams();
        fresh->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (fresh->fd < 0)
            code = error_set_exhausted("make a watch's descriptor", errno);
    }
    if (code != MUSTER_OK) {
        free(fresh);
        return code;
    }
    fresh->barrier = barrier;
    fresh->chore = (struct chore){ .member = barrier->member, .run = watch_run };
    keeper_lock();
    keeper_add(&fresh->chore);
    keeper_unlock();
    *watch = fresh;
    return MUSTER_OK;
}

int muster_watch_fd(const muster_watch *watch)
{
    return watch ? watch->fd : -1;
}

muster_code muster_watch_read(muster_watch *watch, muster_point *point)
{
    if (point)
        *point = (muster_point){ 0 };
    if (!watch)
        return error_set(MUSTER_E_INVALID, "the watch is NULL; pass what muster_watch_open() gave");
    keeper_lock();
    muster_code code = MUSTER_E_INVALID;
    if (watch->chore.member)
        code = search_tell(&watch->search, watch->barrier, watch->outcome, point);
    else
        error_say("the watch's barrier was closed, or opened before a fork; close the watch");
    keeper_unlock();
    return code;
}

void muster_watch_close(muster_watch *watch)
{
    if (!watch)
        return;
    keeper_lock();
    keeper_remove(&watch->chore);
    keeper_unlock();
    close(watch->fd);
    free(watch);
}
