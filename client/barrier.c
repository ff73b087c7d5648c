/* The release path on the host: arrive, then wait until every member's stamp is above the last
 * release. */
#include "client/client.h"

#include <inttypes.h>
#include <sys/param.h>

#define POLLS_PER_CLOCK 128

/* Starts to take a cache line from the cores that share it. On x86, __builtin_prefetch() would need
 * a newer -march to emit prefetchw. */
static inline void prefetch_for_write(const void *line)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" ::"m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* What a waiter has read of one generation so far. */
struct progress {
    struct seat_set missing;
    muster_stamp release;
    uint64_t flags; /* All stamps read, or-ed together. */
    /* All labels read, or-ed together, and the same of their complements. The two have a bit in
     * common if any labels differ. */
    uint64_t label_ones, label_zeros;
};

static uint32_t *sleepers_word(const muster_barrier *b)
{
    return &b->member->segment.sleepers[b->channel].futex[b->generation & 1];
}

static void record_arrive(muster_barrier *b, const struct arrival_request *request)
{
    const struct member *m = b->member;
    uint64_t generation = ++b->generation;
    struct muster_wire_slot *slot = &b->records[m->settings.seat].slot[generation & 1];
    struct muster_wire_entry *entry = &b->journal[generation & (m->segment.journal_length - 1)];

    prefetch_for_write(slot); /* The line is on its way while the clock is read. */

    /* Relaxed: the floor publishes no other data. A caller that needs a muster_stamp_merge() to
     * come before this arrival orders the two calls itself. */
    muster_stamp floor = __atomic_load_n(&m->floor, __ATOMIC_RELAXED);
    uint64_t now_ns = clock_wall_ns();
    b->arrival = muster_wire_stamp(now_ns, floor > b->threshold ? floor : b->threshold);
    bool has_payload = request->tag.label || request->has_word;
    uint64_t stamp = b->arrival | (has_payload ? MUSTER_WIRE_HAS_PAYLOAD : 0) |
                     (request->drops ? MUSTER_WIRE_DROPS : 0);
    slot_write(slot, generation, (struct arrival){ stamp, request->tag.label, request->word },
               request->tag.site);
    entry_write(entry, generation, stamp, now_ns, request->tag.site);
}

/* Reads the records of the seats still missing at this generation. True once none is missing. */
static inline bool arrivals_poll(muster_barrier *b, uint64_t generation, struct progress *progress)
{
    const struct muster_wire_record *records = b->records;
    muster_stamp threshold = b->threshold;
    uint32_t words = (b->member->settings.shape.seats + 63) / 64;
    uint64_t anyone_missing = 0;

    for (uint32_t word = 0; word < words; word++) {
        for (uint64_t bits = progress->missing.word[word]; bits; bits &= bits - 1) {
            seat_id seat = 64 * word + (uint32_t)__builtin_ctzll(bits);
            /* A stamp above the threshold is of this generation: it cannot be of a later one before
             * this rank arrives again. */
            struct arrival seen;
            if (!slot_read(&records[seat].slot[generation & 1], threshold, &seen))
                continue;
            muster_stamp stamp = seen.stamp & MUSTER_WIRE_STAMP_MASK;
            b->arrivals[seat] = seen;
            progress->release = stamp > progress->release ? stamp : progress->release;
            progress->flags |= seen.stamp;
            progress->label_ones |= seen.label;
            progress->label_zeros |= ~seen.label;
            seat_set_remove(&progress->missing, seat);
        }
        anyone_missing |= progress->missing.word[word];
    }
    return !anyone_missing;
}

/* Whether arrivals whose label fields differ still agree. An arrival without a label matches any
 * label, and a drop matches any call. */
static bool arrivals_agree(const muster_barrier *b)
{
    uint64_t label = 0;
    uint32_t call = 0;
    bool differ = false;
    for (seat_id seat = 0; seat < b->member->settings.shape.seats; seat++) {
        if (!seat_set_has(&b->members, seat))
            continue;
        uint64_t its_label = b->arrivals[seat].label & MUSTER_WIRE_LABEL_MASK;
        uint32_t its_call = muster_wire_call_id(b->arrivals[seat].stamp, b->arrivals[seat].label);
        differ |=
            (label && its_label && label != its_label) || (call && its_call && call != its_call);
        label |= its_label;
        call |= its_call;
    }
    return !differ;
}

static muster_code generation_pass(muster_barrier *b, const struct progress *progress)
{
    /* Every rank that sees the generation complete wakes the sleepers. So the last rank to arrive
     * needs no fence between its arrival and its poll. */
    futex_wake_sleepers(sleepers_word(b));
    if ((progress->label_ones & progress->label_zeros) && !arrivals_agree(b))
        return failure_give_up(b, MUSTER_E_MISMATCH, b->generation, &progress->missing);

    b->passed = b->members;
    if (progress->flags & MUSTER_WIRE_DROPS) {
        SEAT_SET_FOR_EACH (seat, &b->passed)
            if (b->arrivals[seat].stamp & MUSTER_WIRE_DROPS)
                seat_set_remove(&b->members, seat);
    }
    b->threshold = progress->release;
    /* Read by stamp_next(). It publishes no other data. */
    __atomic_store_n(&b->last, progress->release, __ATOMIC_RELAXED);
    b->phase = PHASE_BETWEEN;
    if (b->member->backend)
        return b->member->backend->pass(b);
    metrics_count_pass(b);
    return MUSTER_OK;
}

/* Across hosts, the one missing seat may be the proxy's. Then this wakes its thread, so that this
 * host's partial result is submitted at once. */
static void proxy_wake_if_last(const muster_barrier *b, const struct progress *progress)
{
    if (b->member->segment.cluster && seat_set_count(&progress->missing) == 1)
        futex_wake_sleepers(&b->member->segment.cluster->proxy_futex);
}

static bool spin_until_complete(muster_barrier *b, struct progress *progress)
{
    /* Of two ranks that arrive at once, each may have missed the other. Both look again below. */
    proxy_wake_if_last(b, progress);
    /* The clock is slow next to a poll, and most waits end before it is needed. */
    for (uint64_t started_ns = 0;;) {
        for (int polls = 0; polls < POLLS_PER_CLOCK; polls++) {
            if (arrivals_poll(b, b->generation, progress))
                return true;
            thread_pause();
        }
        if (!started_ns)
            proxy_wake_if_last(b, progress);
        uint64_t now_ns = clock_monotonic_ns();
        started_ns = started_ns ? started_ns : now_ns;
        if (now_ns - started_ns >= SPIN_NS)
            return false;
    }
}

static bool spin_with_backoff(muster_barrier *b, struct progress *progress)
{
    if (!spin_backoff_allows(&b->backoff))
        return false;
    bool is_complete = spin_until_complete(b, progress);
    spin_backoff_record(&b->backoff, is_complete);
    return is_complete;
}

/* The failure that ends this wait, or MUSTER_OK if it may go on. */
static muster_code failure_find(muster_barrier *b, const struct progress *progress,
                                enum wait_policy policy, bool is_overdue)
{
    if (wait_policy_has_gpus(policy))
        failure_collect(b->member);
    if (verdict_is_set(&b->member->segment))
        return MUSTER_E_BROKEN;
    return verdict_first_cause(observe_gone(&b->member->segment, &progress->missing),
                               is_overdue ? MUSTER_E_TIMEOUT : MUSTER_OK);
}

static muster_code sleep_until_complete(muster_barrier *b, struct progress *progress,
                                        enum wait_policy policy, uint64_t limit_ms)
{
    uint64_t now_ns = clock_monotonic_ns();
    b->arrived_ns = b->arrived_ns ? b->arrived_ns : now_ns;
    b->arrived_uptime_ms = b->arrived_uptime_ms ? b->arrived_uptime_ms : uptime_ms();
    uint64_t limit_ns = limit_ms > LIMIT_TIMEOUT_MS ? UINT64_MAX : now_ns + limit_ms * NS_PER_MS;

    for (uint64_t sleep_ns = 0;; now_ns = clock_monotonic_ns()) {
        uint32_t announced = now_ns < limit_ns ? futex_announce(sleepers_word(b)) : 0;
        /* A wait is overdue only when both clocks say so: the uptime leaves out pauses of the
         * process, and the monotonic clock is finer. */
        uint64_t timeout_ms = handle_timeout_ms(b);
        uint64_t deadline_ns = b->arrived_ns + timeout_ms * NS_PER_MS;
        bool is_overdue =
            now_ns >= deadline_ns && uptime_ms() - b->arrived_uptime_ms + 1 >= timeout_ms;
        muster_code failure = failure_find(b, progress, policy, is_overdue);
        struct seat_set missing_before = progress->missing;
        /* Arrivals are read after the failures: a rank that arrived and then died fails nobody
         * here, and a generation that anyone passed is passed by all who still wait at it. */
        if (arrivals_poll(b, b->generation, progress))
            return MUSTER_OK;
        proxy_wake_if_last(b, progress);
        /* The poll found new arrivals, perhaps of the rank that is gone. So look for failures
         * again. */
        if ((failure == MUSTER_E_DIED || failure == MUSTER_E_LEFT) &&
            seat_set_count(&missing_before) != seat_set_count(&progress->missing))
            continue;
        if (failure != MUSTER_OK)
            return failure_give_up(b, failure, b->generation, &progress->missing);
        /* Also where no sleep follows, since the caller may do nothing but test in a loop. */
        sleep_ns = barrier_before_sleep(b, policy, sleep_ns);
        if (now_ns >= limit_ns)
            return MUSTER_PENDING;
        if (barrier_takes_cancel(b))
            return error_set(MUSTER_E_CANCELLED,
                             "the wait at generation %" PRIu64 " of %s/%s was cancelled; the "
                             "arrival stands, so finish it with %s, or close the barrier",
                             b->generation, b->member->settings.job, b->member->settings.name,
                             error_term(TERM_AWAIT));

        uint64_t until_ns = now_ns < deadline_ns ? MIN(deadline_ns, limit_ns) : limit_ns;
        futex_sleep(sleepers_word(b), announced, MIN(sleep_ns, until_ns - now_ns));
        if (arrivals_poll(b, b->generation, progress))
            return MUSTER_OK;
    }
}

muster_code barrier_await(muster_barrier *b, uint64_t limit_ms)
{
    struct progress progress = { .missing = b->members };
    b->passed = (struct seat_set){ 0 };
    if (!arrivals_poll(b, b->generation, &progress)) {
        enum wait_policy policy = wait_policy_get(b->member);
        if (b->is_timed && !b->arrived_ns)
            b->arrived_ns = clock_monotonic_ns();
        if (!limit_ms || !wait_policy_spins(policy) || !spin_with_backoff(b, &progress)) {
            muster_code code = sleep_until_complete(b, &progress, policy, limit_ms);
            if (code != MUSTER_OK)
                return code;
        }
    }
    return generation_pass(b, &progress);
}

muster_code barrier_refuse(muster_barrier *b)
{
    if (b->phase == PHASE_ARRIVED)
        return error_set(MUSTER_E_INVALID,
                         "rank %u has arrived at generation %" PRIu64 " already; call %s first",
                         b->member->settings.rank, b->generation, error_term(TERM_AWAIT));
    if (b->phase == PHASE_ARRIVED_ON_STREAM)
        return error_set(MUSTER_E_INVALID, "rank %u has arrived on a stream already; call %s first",
                         b->member->settings.rank, error_term(TERM_STREAM_AWAIT));
    if (b->phase == PHASE_DROPPED)
        return error_set(MUSTER_E_INVALID,
                         "rank %u has dropped out; close the barrier, or reset it",
                         b->member->settings.rank);
    return failure_give_up(b, MUSTER_E_BROKEN, b->generation, &b->members);
}

/* Fails an arrival at a barrier that is broken already, without writing the arrival. */
static muster_code arrival_decline(muster_barrier *b)
{
    struct progress progress = { .missing = b->members };
    b->passed = (struct seat_set){ 0 };
    arrivals_poll(b, b->generation + 1, &progress);
    seat_set_remove(&progress.missing, b->member->settings.seat);
    return failure_give_up(b, MUSTER_E_BROKEN, b->generation + 1, &progress.missing);
}

muster_code barrier_arrive(muster_barrier *b, const struct arrival_request *request, bool is_split)
{
    const struct member *m = b->member;
    if (b->phase != PHASE_BETWEEN)
        return barrier_refuse(b);
    if (m->backend) {
        muster_code code = m->backend->arrive(b, request);
        if (code != MUSTER_OK)
            return code;
    } else if (verdict_is_set(&m->segment)) {
        return arrival_decline(b);
    } else {
        record_arrive(b, request);
    }
    /* Read by stamp_next(). It publishes no other data. */
    __atomic_store_n(&b->last, b->arrival, __ATOMIC_RELAXED);
    b->phase = request->drops ? PHASE_DROPPED : PHASE_ARRIVED;
    b->arrived_ns = b->arrived_uptime_ms = 0;
    if (!is_split)
        return MUSTER_OK;

    /* A split arrival does not go on to wait. So if it was the last, it must wake the sleepers
     * here. The fence pairs with the same one in other ranks, and with that in futex_announce(): of
     * two ranks that arrive at once, one sees the other. */
    b->arrived_ns = clock_monotonic_ns();
    b->arrived_uptime_ms = uptime_ms();
    b->passed = (struct seat_set){ 0 };
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    struct progress progress = { .missing = b->members };
    if (arrivals_poll(b, b->generation, &progress))
        futex_wake_sleepers(sleepers_word(b));
    else if (m->segment.cluster)
        futex_wake_sleepers(&m->segment.cluster->proxy_futex);
    return MUSTER_OK;
}
