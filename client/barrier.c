#include "client/backend.h"

#include <inttypes.h>
#include <sys/param.h>

#include "client/client.h"
#include "common/shm/shm.h"
#include "common/util/clock.h"

/* What a waiter has read of one generation so far. */
struct tally {
    struct rank_set missing;
    muster_stamp release;
    uint64_t flags; /* All stamps read, or-ed together. */
    /* The labels read, and their complements, or-ed together. They overlap if any two differ. */
    uint64_t label_ones, label_zeros;
};

static uint32_t *sleepers_word(const muster_barrier *b)
{
    return &b->member->segment.sleepers[b->channel].futex[b->generation & 1];
}

static void record_arrive(muster_barrier *b, const struct arrival *arrival)
{
    const struct member *m = b->member;
    uint64_t generation = ++b->generation;
    struct muster_wire_slot *slot = &b->records[m->settings.rank].slot[generation & 1];
    struct muster_wire_entry *entry = &b->journal[generation & (m->segment.journal_length - 1)];

    thread_prepare_write(slot); /* The line is on its way while the clock is read. */

    /* The floor stands alone, and a merge that must come first is ordered by its caller. */
    muster_stamp floor = __atomic_load_n(&m->floor, __ATOMIC_RELAXED);
    uint64_t now_ns = clock_wall_ns();
    b->arrival = muster_wire_stamp(now_ns, floor > b->threshold ? floor : b->threshold);
    bool has_cargo = arrival->tag.label || arrival->has_word;
    uint64_t stamp = b->arrival | (has_cargo ? MUSTER_WIRE_HAS_CARGO : 0) |
                     (arrival->drops ? MUSTER_WIRE_DROPS : 0);
    uint64_t seal = muster_wire_seal(stamp, arrival->tag.label, arrival->word);
    uint64_t check = muster_wire_check(stamp, 0, generation, arrival->tag.site);

    /* Only this rank writes the slot. The release store pairs with the acquire loads of
     * tally_update() and of the agents: whoever reads this stamp also sees the cargo, and all that
     * this rank wrote before. Observers check the other words against each other. */
    if (has_cargo) {
        __atomic_store_n(&slot->cargo.label, arrival->tag.label, __ATOMIC_RELAXED);
        __atomic_store_n(&slot->cargo.word, arrival->word, __ATOMIC_RELAXED);
        __atomic_store_n(&slot->cargo.seal, seal, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&slot->generation, generation, __ATOMIC_RELAXED);
    __atomic_store_n(&slot->check, check, __ATOMIC_RELAXED);
    __atomic_store_n(&slot->bell, generation, __ATOMIC_RELAXED);
    __atomic_store_n(&slot->stamp, stamp, __ATOMIC_RELEASE); /* Last, or the line moves twice. */

    check = muster_wire_check(stamp, now_ns, generation, arrival->tag.site);
    __atomic_store_n(&entry->stamp, stamp, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->time_ns, now_ns, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->number, generation, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->check, check, __ATOMIC_RELAXED);
}

/* A GPU's cargo may land after its stamp. The seal tells, so no order is needed. */
static inline bool cargo_take(const struct muster_wire_cargo *cargo, struct seen *seen)
{
    seen->label = seen->word = 0;
    if (!(seen->stamp & MUSTER_WIRE_HAS_CARGO))
        return true;
    seen->label = __atomic_load_n(&cargo->label, __ATOMIC_RELAXED);
    seen->word = __atomic_load_n(&cargo->word, __ATOMIC_RELAXED);
    return __atomic_load_n(&cargo->seal, __ATOMIC_RELAXED) ==
           muster_wire_seal(seen->stamp, seen->label, seen->word);
}

/* Reads the records of those still missing at this generation. True once nobody is. */
static inline bool tally_update(muster_barrier *b, uint64_t generation, struct tally *tally)
{
    const struct muster_wire_record *records = b->records;
    muster_stamp threshold = b->threshold;
    uint32_t words = (b->member->settings.shape.ranks + 63) / 64;
    uint64_t anyone_missing = 0;

    for (uint32_t word = 0; word < words; word++) {
        for (uint64_t bits = tally->missing.word[word]; bits; bits &= bits - 1) {
            uint32_t rank = 64 * word + (uint32_t)__builtin_ctzll(bits);
            /* Pairs with the release in record_arrive(), or with an agent's fence. A stamp above
             * the threshold means that the peer has arrived, and that its earlier writes are
             * visible here. It cannot be of a later generation before this rank arrives again. */
            const struct muster_wire_slot *slot = &records[rank].slot[generation & 1];
            struct seen seen = { .stamp = __atomic_load_n(&slot->stamp, __ATOMIC_ACQUIRE) };
            muster_stamp stamp = seen.stamp & MUSTER_WIRE_STAMP_MASK;
            if (stamp <= threshold || !cargo_take(&slot->cargo, &seen))
                continue;
            b->seen[rank] = seen;
            tally->release = stamp > tally->release ? stamp : tally->release;
            tally->flags |= seen.stamp;
            tally->label_ones |= seen.label;
            tally->label_zeros |= ~seen.label;
            rank_set_remove(&tally->missing, rank);
        }
        anyone_missing |= tally->missing.word[word];
    }
    return !anyone_missing;
}

/* For arrivals that are not all alike, since no label and a drop go with any. */
static bool arrivals_agree(const muster_barrier *b)
{
    uint64_t label = 0;
    uint32_t call = 0;
    bool differ = false;
    for (uint32_t rank = 0; rank < b->member->settings.shape.ranks; rank++) {
        if (!rank_set_has(&b->members, rank))
            continue;
        uint64_t its_label = b->seen[rank].label & MUSTER_WIRE_LABEL_MASK;
        uint32_t its_call = muster_wire_call_after(b->seen[rank].stamp, b->seen[rank].label);
        differ |=
            (label && its_label && label != its_label) || (call && its_call && call != its_call);
        label |= its_label;
        call |= its_call;
    }
    return !differ;
}

static muster_code generation_pass(muster_barrier *b, const struct tally *tally)
{
    /* Every rank that sees the generation complete does this, so the last arrival needs no fence
     * of its own before it starts to read. */
    futex_wake_sleepers(sleepers_word(b));
    if ((tally->label_ones & tally->label_zeros) && !arrivals_agree(b))
        return failure_give_up(b, MUSTER_E_MISMATCH, b->generation, &tally->missing);

    b->passed = b->members;
    if (tally->flags & MUSTER_WIRE_DROPS) {
        RANK_SET_FOR_EACH (rank, &b->passed)
            if (b->seen[rank].stamp & MUSTER_WIRE_DROPS)
                rank_set_remove(&b->members, rank);
    }
    b->threshold = tally->release;
    /* Read by merges, for which it stands alone. */
    __atomic_store_n(&b->last, tally->release, __ATOMIC_RELAXED);
    b->phase = PHASE_BETWEEN;
    if (b->member->backend)
        return b->member->backend->pass(b);
    metrics_count_pass(b);
    return MUSTER_OK;
}

static bool spin_until_complete(muster_barrier *b, struct tally *tally)
{
    /* The clock is slow next to a poll, and most waits end before it is needed. */
    for (uint64_t started_ns = 0;;) {
        for (int polls = 0; polls < MANNER_POLLS_PER_CLOCK; polls++) {
            if (tally_update(b, b->generation, tally))
                return true;
            thread_pause();
        }
        uint64_t now_ns = clock_monotonic_ns();
        started_ns = started_ns ? started_ns : now_ns;
        if (now_ns - started_ns >= MANNER_SPIN_NS)
            return false;
    }
}

/* The scheduler may put two ranks on one core, where each spin only keeps the other from arriving.
 * So after a few that fail in a row, ever more waits sleep at once. */
static bool spin_unless_in_vain(muster_barrier *b, struct tally *tally)
{
    if (b->spins_to_skip) {
        b->spins_to_skip--;
        return false;
    }
    bool is_complete = spin_until_complete(b, tally);
    b->vain_spins = is_complete ? 0 : b->vain_spins + (b->vain_spins < MANNER_MOST_VAIN_SPINS);
    b->spins_to_skip = (1U << b->vain_spins) / 8;
    return is_complete;
}

/* Why waiting longer is no use, or MUSTER_OK. */
static muster_code trouble_find(muster_barrier *b, const struct tally *tally, enum manner manner,
                                bool is_overdue)
{
    if (manner_has_gpus(manner))
        failure_collect(b->member);
    if (verdict_is_set(&b->member->segment))
        return MUSTER_E_BROKEN;
    muster_code gone = failure_find_gone(&b->member->segment, &tally->missing);
    return gone == MUSTER_OK && is_overdue ? MUSTER_E_TIMEOUT : gone;
}

static muster_code sleep_until_complete(muster_barrier *b, struct tally *tally, enum manner manner,
                                        uint64_t limit_ms)
{
    uint64_t now_ns = clock_monotonic_ns();
    b->arrived_ns = b->arrived_ns ? b->arrived_ns : now_ns;
    b->arrived_uptime_ms = b->arrived_uptime_ms ? b->arrived_uptime_ms : uptime_ms();
    uint64_t limit_ns = limit_ms > LIMIT_TIMEOUT_MS ? UINT64_MAX : now_ns + limit_ms * NS_PER_MS;

    for (uint64_t nap_ns = 0;; now_ns = clock_monotonic_ns()) {
        uint32_t announced = now_ns < limit_ns ? futex_announce(sleepers_word(b)) : 0;
        /* The uptime leaves out pauses, and the clock is the finer of the two. */
        uint64_t timeout_ms = handle_timeout_ms(b);
        uint64_t deadline_ns = b->arrived_ns + timeout_ms * NS_PER_MS;
        bool is_overdue =
            now_ns >= deadline_ns && uptime_ms() - b->arrived_uptime_ms + 1 >= timeout_ms;
        muster_code trouble = trouble_find(b, tally, manner, is_overdue);
        struct rank_set suspects = tally->missing;
        /* Arrivals are read after the trouble: a rank that arrived and then died fails nobody
         * here, and a generation that anyone passed is passed by all who still wait at it. */
        if (tally_update(b, b->generation, tally))
            return MUSTER_OK;
        /* Across hosts, the daemon takes over once only its own seat is missing. */
        if (b->member->segment.abroad && rank_set_count(&tally->missing) == 1)
            futex_wake_sleepers(&b->member->segment.abroad->bell);
        /* The rank that is gone may be one that has just turned out to have arrived. */
        if ((trouble == MUSTER_E_DIED || trouble == MUSTER_E_LEFT) &&
            rank_set_count(&suspects) != rank_set_count(&tally->missing))
            continue;
        if (trouble != MUSTER_OK)
            return failure_give_up(b, trouble, b->generation, &tally->missing);
        if (now_ns >= limit_ns)
            return MUSTER_PENDING;
        if (barrier_takes_cancel(b))
            return error_set(MUSTER_E_CANCELLED,
                             "the wait at generation %" PRIu64 " of %s/%s was cancelled; the "
                             "arrival stands, so await it or close",
                             b->generation, b->member->settings.job, b->member->settings.name);

        nap_ns = manner_next_nap_ns(manner, nap_ns);
        uint64_t until_ns = now_ns < deadline_ns ? MIN(deadline_ns, limit_ns) : limit_ns;
        futex_sleep(sleepers_word(b), announced, MIN(nap_ns, until_ns - now_ns));
        if (tally_update(b, b->generation, tally))
            return MUSTER_OK;
    }
}

muster_code barrier_await(muster_barrier *b, uint64_t limit_ms)
{
    struct tally tally = { .missing = b->members };
    b->passed = (struct rank_set){ 0 };
    if (!tally_update(b, b->generation, &tally)) {
        enum manner manner = manner_get(b->member);
        if (b->is_timed && !b->arrived_ns)
            b->arrived_ns = clock_monotonic_ns();
        if (!limit_ms || !manner_spins(manner) || !spin_unless_in_vain(b, &tally)) {
            muster_code code = sleep_until_complete(b, &tally, manner, limit_ms);
            if (code != MUSTER_OK)
                return code;
        }
    }
    return generation_pass(b, &tally);
}

muster_code barrier_refuse(muster_barrier *b)
{
    if (b->phase == PHASE_ARRIVED)
        return error_set(MUSTER_E_INVALID,
                         "rank %u has arrived at generation %" PRIu64 " already; await that first",
                         b->member->settings.job_rank, b->generation);
    if (b->phase == PHASE_ARRIVED_ON_STREAM)
        return error_set(MUSTER_E_INVALID,
                         "rank %u has arrived on a stream already; call muster_gpu_await() first",
                         b->member->settings.job_rank);
    if (b->phase == PHASE_DROPPED)
        return error_set(MUSTER_E_INVALID,
                         "rank %u has dropped out; close the barrier, or reset it",
                         b->member->settings.job_rank);
    return failure_give_up(b, MUSTER_E_BROKEN, b->generation, &b->members);
}

/* The barrier was broken before this rank got here. */
static muster_code arrival_decline(muster_barrier *b)
{
    struct tally tally = { .missing = b->members };
    b->passed = (struct rank_set){ 0 };
    tally_update(b, b->generation + 1, &tally);
    rank_set_remove(&tally.missing, b->member->settings.rank);
    return failure_give_up(b, MUSTER_E_BROKEN, b->generation + 1, &tally.missing);
}

muster_code barrier_arrive(muster_barrier *b, const struct arrival *arrival, bool leaves)
{
    const struct member *m = b->member;
    if (b->phase != PHASE_BETWEEN)
        return barrier_refuse(b);
    if (m->backend) {
        muster_code code = m->backend->arrive(b, arrival);
        if (code != MUSTER_OK)
            return code;
    } else if (verdict_is_set(&m->segment)) {
        return arrival_decline(b);
    } else {
        record_arrive(b, arrival);
    }
    /* Read by merges, for which it stands alone. */
    __atomic_store_n(&b->last, b->arrival, __ATOMIC_RELAXED);
    b->phase = arrival->drops ? PHASE_DROPPED : PHASE_ARRIVED;
    b->arrived_ns = b->arrived_uptime_ms = 0;
    if (!leaves)
        return MUSTER_OK;

    /* If this arrival was the last, nobody else is awake to wake the sleepers. The fence pairs with
     * the same one in other ranks, and with that in futex_announce(): of two that arrive at once,
     * one sees the other. */
    b->arrived_ns = clock_monotonic_ns();
    b->arrived_uptime_ms = uptime_ms();
    b->passed = (struct rank_set){ 0 };
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    struct tally tally = { .missing = b->members };
    if (tally_update(b, b->generation, &tally))
        futex_wake_sleepers(sleepers_word(b));
    else if (m->segment.abroad)
        futex_wake_sleepers(&m->segment.abroad->bell);
    return MUSTER_OK;
}
