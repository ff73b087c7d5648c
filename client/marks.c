/* Marks: making them, and waiting for one by blocking or by a watch. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/client.h"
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
    struct segment_marks *ring = &m->segment.seat[m->settings.seat].marks[SEGMENT_MARKS_OF_HOST];
    uint64_t now_ns = clock_wall_ns();
    muster_stamp made = stamp_next(barrier, now_ns, 0);

    /* The atomic add gives each thread an entry of its own. Readers verify an entry by its check
     * word, so its words need no order among themselves. The fence pairs with the one in
     * ring_read(): whoever reads the entry also sees the count, the site, and all that this thread
     * wrote before. */
    uint64_t number = __atomic_add_fetch(&ring->count, 1, __ATOMIC_RELAXED);
    struct muster_wire_entry *entry = &ring->entry[number % SEGMENT_MARKS];
    __atomic_thread_fence(__ATOMIC_RELEASE);
    entry_write(entry, number, made, now_ns, tag.site);
    futex_wake_sleepers(&m->segment.header->mark_futex);
    if (stamp)
        *stamp = made;
    return MUSTER_OK;
}

muster_code(muster_mark)(muster_barrier *barrier, const char *label, muster_stamp *stamp)
{
    return muster_mark_at(barrier, label, stamp, NULL, 0);
}

/* Lookups ask the daemon about the marks of other hosts. A lookup outlasts the call that started
 * it, so a caller with a limit of 0 gets its answer in a later call. */

/* A wait reads its lookup every few milliseconds, so one that is unread for this long may be
 * reused. */
#define ABANDONED_AFTER_NS NS_PER_S

enum lookup_state {
    LOOKUP_NONE_FREE,
    LOOKUP_SENT,
    LOOKUP_NO_MATCH_YET, /* No host had such a mark when it was first asked. */
    LOOKUP_ANSWERED
};

static void lookup_start(struct member *m, struct mark_lookup *lookup,
                         const struct mark_query *query)
{
    /* A sequence lock. The fence and the release store of the id pair with the fence and the
     * acquire load in the daemon's lookup_serve(). */
    __atomic_store_n(&lookup->id, 0, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    shm_copy_in(&lookup->query, query, sizeof *query);
    __atomic_store_n(&lookup->is_wanted, 1, __ATOMIC_RELAXED);
    __atomic_store_n(&lookup->id, ++m->last_lookup_id, __ATOMIC_RELEASE);
    /* Pairs with mark_lookups_started(). */
    __atomic_add_fetch(&m->segment.cluster->lookups_started, 1, __ATOMIC_RELEASE);
    futex_wake_sleepers(&m->segment.cluster->proxy_futex);
}

/* Finds this query's lookup, or starts one in place of the least recently used. NULL if all are in
 * use. Only this rank writes id and query, under lookup_lock, so plain reads of them are safe. */
static struct mark_lookup *lookup_find(struct member *m, const struct mark_query *query,
                                       uint64_t now_ns)
{
    struct mark_lookup *own = &m->segment.lookups[(size_t)m->settings.seat * SEGMENT_LOOKUPS];
    struct mark_lookup *oldest = own;
    for (struct mark_lookup *lookup = own; lookup < own + SEGMENT_LOOKUPS; lookup++) {
        if (lookup->id && memcmp(&lookup->query, query, sizeof *query) == 0)
            return lookup;
        if (lookup->used_ns < oldest->used_ns)
            oldest = lookup;
    }
    if (oldest->id && now_ns - oldest->used_ns < ABANDONED_AFTER_NS)
        return NULL;
    lookup_start(m, oldest, query);
    return oldest;
}

static enum lookup_state lookup_read(struct mark_lookup *lookup, uint64_t now_ns,
                                     struct mark_match *answer)
{
    /* Pairs with the release store in the daemon's lookup_serve(), which publishes the match. The
     * other words publish nothing. */
    if (__atomic_load_n(&lookup->answered_id, __ATOMIC_ACQUIRE) == lookup->id) {
        shm_copy_out(answer, &lookup->match, sizeof *answer);
        __atomic_store_n(&lookup->id, 0, __ATOMIC_RELAXED);
        lookup->used_ns = 0;
        return LOOKUP_ANSWERED;
    }
    lookup->used_ns = now_ns;
    __atomic_store_n(&lookup->is_wanted, 1, __ATOMIC_RELAXED);
    return __atomic_load_n(&lookup->no_match_id, __ATOMIC_RELAXED) == lookup->id
               ? LOOKUP_NO_MATCH_YET
               : LOOKUP_SENT;
}

/* Does not block. Call it again and again while the answer is wanted. Any thread. */
static enum lookup_state lookup_ask(struct member *m, const struct mark_query *query,
                                    struct mark_match *answer)
{
    pthread_mutex_lock(&m->lookup_lock);
    uint64_t now_ns = clock_monotonic_ns();
    struct mark_lookup *lookup = lookup_find(m, query, now_ns);
    enum lookup_state state = lookup ? lookup_read(lookup, now_ns, answer) : LOOKUP_NONE_FREE;
    pthread_mutex_unlock(&m->lookup_lock);
    return state;
}

/* One wait for a mark: among this host's ranks, and by a lookup among the others. */
struct search {
    struct mark_scan scan;
    uint64_t started_ns;    /* Monotonic. */
    muster_code remote;     /* The other hosts' mark_scan_status(). Final unless it is PENDING. */
    bool have_all_answered; /* Every other host has answered at least once. */
    bool is_cut_off;        /* The search ended in DIED only because a rank could not be asked. */
};

/* Checks the caller's arguments, and sets up *search. */
static muster_code search_start(struct search *search, const muster_barrier *b, int32_t rank,
                                const char *label, muster_stamp after)
{
    uint64_t hash;
    muster_code code = handle_check(b);
    if (code == MUSTER_OK)
        code = site_hash(label, &hash); /* Only to check the label's length. */
    if (code != MUSTER_OK)
        return code;
    uint32_t ranks = shape_ranks(&b->member->settings.shape);
    if (rank < MUSTER_ANY_RANK || rank >= (int32_t)ranks)
        return error_set(MUSTER_E_INVALID, "rank %d is out of range; use 0 to %u, or %s", rank,
                         ranks - 1, error_term(TERM_ANY_RANK));
    *search = (struct search){ .scan.query = { .rank = rank, .after = after },
                               .started_ns = clock_monotonic_ns(),
                               .remote = b->member->segment.cluster ? MUSTER_PENDING : MUSTER_OK };
    if (label)
        memcpy(search->scan.query.label, label, strlen(label) + 1);
    return MUSTER_OK;
}

static enum lookup_state remote_step(struct search *search, struct member *m)
{
    const struct segment *s = &m->segment;
    const struct mark_query *query = &search->scan.query;
    if (search->remote != MUSTER_PENDING)
        return LOOKUP_ANSWERED;
    /* The wanted rank may have opened on this host since the last step. Then no lookup is
     * needed. */
    if (query->rank != MUSTER_ANY_RANK && rank_to_seat(s, (rank_id)query->rank) < NO_SEAT) {
        search->remote = MUSTER_OK;
        return LOOKUP_ANSWERED;
    }
    /* Read the proxy's seat before the lookup, so that an answer which the daemon gave just before
     * it ended is not missed. */
    bool has_daemon = observe_seat(s, shape_proxy_seat(&s->shape)) == SEAT_OPEN;
    struct mark_match match = { .code = MUSTER_E_BROKEN };
    enum lookup_state state = lookup_ask(m, query, &match);
    if (state != LOOKUP_ANSWERED && has_daemon)
        return state;
    mark_match_merge(&search->scan.match, &match);
    search->remote = mark_match_is_found(&match) ? MUSTER_OK : (muster_code)match.code;
    return LOOKUP_ANSWERED;
}

/* Looks for the mark once. Gives MUSTER_PENDING, or how the search has ended: OK, LIMIT, DIED,
 * LEFT, UNSUPPORTED, or BROKEN for a verdict. Unless is_last, a mark that was found is held back
 * until the other hosts have answered, since they may have an earlier one. */
static muster_code search_step(struct search *search, muster_barrier *b, bool is_last)
{
    struct member *m = b->member;
    const struct mark_match *match = &search->scan.match;
    if (wait_policy_has_gpus(wait_policy_get(m)))
        failure_collect(m);
    /* Marks are read after the failures, so one that a rank made before it died is found. */
    bool is_broken = verdict_is_set(&m->segment);
    enum lookup_state remote = remote_step(search, m);
    muster_code status = mark_status_merge(
        search->remote, mark_scan_status(&search->scan.query, &m->segment, m->settings.seat));
    mark_scan_step(&search->scan, &m->segment);

    search->have_all_answered |= remote != LOOKUP_SENT;
    if (!search->have_all_answered && !is_last && !is_broken)
        return MUSTER_PENDING;
    if (match->stamp) {
        stamp_next(b, 0, match->stamp - 1); /* Puts this rank's next stamps after the mark's. */
        metrics_count_point(m, search->started_ns);
        return MUSTER_OK;
    }
    if (match->lost_until)
        return MUSTER_E_LIMIT;
    if (is_broken)
        return MUSTER_E_BROKEN;
    if (remote == LOOKUP_NONE_FREE)
        return MUSTER_E_UNSUPPORTED;
    if (search->remote == MUSTER_E_BROKEN && status == MUSTER_PENDING)
        /* Ask the other hosts again: the store may come back while this host's ranks are
         * awaited. */
        search->remote = MUSTER_PENDING;
    search->is_cut_off = status == MUSTER_E_BROKEN;
    if (search->is_cut_off)
        return MUSTER_E_DIED;
    return status == MUSTER_OK ? MUSTER_PENDING : status;
}

static muster_code gone_report(const struct search *search, const struct settings *settings,
                               muster_code code)
{
    const struct mark_query *query = &search->scan.query;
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

/* Fills in *point, which may be NULL, sets the error line for the outcome, and returns the code for
 * the library's caller. */
static muster_code search_report(const struct search *search, muster_barrier *b,
                                 muster_code outcome, muster_point *point)
{
    const struct settings *settings = &b->member->settings;
    const struct mark_match *match = &search->scan.match;
    if (point && outcome == MUSTER_OK) {
        *point = (muster_point){ .stamp = match->stamp,
                                 .time_ns = match->time_ns,
                                 .rank = (int32_t)match->rank,
                                 .is_from_gpu = match->is_from_gpu,
                                 .is_overrun = match->lost_until != 0 };
    } else if (point && outcome == MUSTER_E_LIMIT) {
        *point = (muster_point){ .stamp = match->lost_until,
                                 .rank = (int32_t)match->lost_rank,
                                 .is_overrun = 1 };
    }
    switch (outcome) {
    case MUSTER_E_BROKEN:
        return muster_check(b);
    case MUSTER_E_DIED:
    case MUSTER_E_LEFT:
        return gone_report(search, settings, outcome);
    case MUSTER_E_LIMIT:
        return error_set(
            outcome,
            "marks of rank %u of %s/%s were overwritten unread, and \"%s\" may have been "
            "one; a rank keeps %d marks and %d labels, so wait sooner, or only for marks "
            "after a later stamp",
            match->lost_rank, settings->job, settings->name, search->scan.query.label,
            SEGMENT_MARKS, SEGMENT_SITES);
    case MUSTER_E_UNSUPPORTED:
        return error_set(outcome,
                         "rank %u of %s/%s waits for %d different marks of other hosts already, "
                         "which is the most; wait for fewer at once, or use %s",
                         settings->rank, settings->job, settings->name, SEGMENT_LOOKUPS,
                         error_term(TERM_ANY_RANK));
    default:
        return outcome;
    }
}

static muster_code sleep_until_found(struct search *search, muster_barrier *b, uint64_t limit_ms)
{
    struct member *m = b->member;
    uint32_t *futex = &m->segment.header->mark_futex;
    uint64_t until_ns =
        limit_ms > LIMIT_TIMEOUT_MS ? UINT64_MAX : search->started_ns + limit_ms * NS_PER_MS;
    for (uint64_t sleep_ns = 0;;) {
        uint64_t now_ns = clock_monotonic_ns();
        uint32_t announced = now_ns < until_ns ? futex_announce(futex) : 0;
        muster_code code = search_step(search, b, now_ns >= until_ns);
        if (code != MUSTER_PENDING || now_ns >= until_ns)
            return code;
        if (barrier_takes_cancel(b))
            return error_set(MUSTER_E_CANCELLED, "the wait for a mark of %s/%s was cancelled",
                             m->settings.job, m->settings.name);
        sleep_ns = barrier_before_sleep(b, wait_policy_get(m), sleep_ns);
        futex_sleep(futex, announced, sleep_ns < until_ns - now_ns ? sleep_ns : until_ns - now_ns);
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
    /* Look once before announcing a sleep, which would cost the next muster_mark() a system
     * call. */
    code = search_step(&search, barrier, !limit_ms);
    if (code == MUSTER_PENDING)
        barrier_drives_mpi(barrier); /* The caller may do nothing but test in a loop. */
    if (code == MUSTER_PENDING && limit_ms)
        code = sleep_until_found(&search, barrier, limit_ms);
    return search_report(&search, barrier, code, point);
}

/* Watches are searches that the service thread runs for an event loop. */

/* The service thread's lock guards every field but fd. */
struct muster_watch {
    struct task task; /* First, so that its address is the watch's. */
    muster_barrier *barrier;
    int fd;
    muster_code outcome;
    struct search search;
};

static bool watch_run(struct task *task)
{
    muster_watch *watch = (muster_watch *)task;
    watch->outcome =
        task->member ? search_step(&watch->search, watch->barrier, false) : MUSTER_E_INVALID;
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
    fresh->task = (struct task){ .member = barrier->member, .run = watch_run };
    service_lock();
    service_add(&fresh->task);
    service_unlock();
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
    service_lock();
    muster_code code = MUSTER_E_INVALID;
    if (watch->task.member)
        code = search_report(&watch->search, watch->barrier, watch->outcome, point);
    else
        error_say("the watch's barrier was closed, or opened before a fork; close the watch");
    service_unlock();
    return code;
}

void muster_watch_close(muster_watch *watch)
{
    if (!watch)
        return;
    service_lock();
    service_remove(&watch->task);
    service_unlock();
    close(watch->fd);
    free(watch);
}
