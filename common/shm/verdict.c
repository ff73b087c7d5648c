/* A verdict has a cause (the code, and an abort's reason) and failure info (the generation and the
 * missing ranks). A proposer writes them into its own area of the segment and then points the
 * verdict word there by compare-and-swap, so a proposer that dies half way leaves no half verdict.
 *
 * Only a rank whose wait has failed, and which so never arrives again, supplies the failure info.
 * That is why nobody passes a later generation than the verdict's. An abort has no failure info
 * until a rank runs into it. */
#include <stdio.h>

#include "common/shm/shm.h"

/* The verdict word, from the low bits up: the code, the cause's proposer, and the failure info's
 * proposer plus one, which is 0 while there is no failure info. */
#define CAUSE_SHIFT 8
#define FAILURE_SHIFT 20
#define CODE_MASK 0xffU
#define PROPOSER_MASK 0xfffU

static uint32_t word_load(const struct segment *s)
{
    /* Pairs with word_swap(): the proposals that the word points to are visible. */
    return __atomic_load_n(&s->header->verdict, __ATOMIC_ACQUIRE);
}

static bool word_swap(const struct segment *s, uint32_t from, uint32_t to)
{
    /* Publishes this proposer's area, for word_load() and verdict_is_set(). */
    if (!__atomic_compare_exchange_n(&s->header->verdict, &from, to, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE))
        return false;
    for (uint32_t channel = 0; channel < s->shape.channels; channel++) {
        futex_wake_sleepers(&s->sleepers[channel].futex[0]);
        futex_wake_sleepers(&s->sleepers[channel].futex[1]);
    }
    futex_wake_sleepers(&s->header->mark_futex);
    return true;
}

void verdict_abort(const struct segment *s, seat_id proposer, const char *reason)
{
    if (word_load(s))
        return;
    struct failure_cause *cause = &s->proposal[proposer].cause;
    snprintf(cause->reason, sizeof cause->reason, "%s", reason);
    word_swap(s, 0, MUSTER_E_ABORTED | proposer << CAUSE_SHIFT);
}

static void failure_complete(const struct segment *s, muster_code code,
                             struct failure_info *failure)
{
    struct segment_profile reporter;
    observe_profile(s, failure->reporter, &reporter);
    failure->timeout_ms = failure->timeout_ms ? failure->timeout_ms : reporter.timeout_ms;
    failure->gone = (struct seat_set){ 0 };

    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        if (seat_set_has(&failure->missing, seat) &&
            observe_seat(s, seat) == (code == MUSTER_E_LEFT ? SEAT_LEFT : SEAT_DEAD))
            seat_set_add(&failure->gone, seat);

    struct seat_set joining = observe_joining(s);
    SEAT_SET_FOR_EACH (seat, &joining)
        seat_set_remove(&failure->missing, seat);
}

void verdict_propose(const struct segment *s, seat_id proposer, muster_code code,
                     const struct failure_info *failure)
{
    /* The word changes at most twice: by an abort, and by the failure info that completes it. */
    for (int tries = 0; tries < 2; tries++) {
        uint32_t word = word_load(s);
        if (word >> FAILURE_SHIFT)
            return;
        struct failure_info whole = *failure;
        /* The proxy has filled in its s->missing_ranks itself. */
        if (!s->cluster || whole.reporter != shape_proxy_seat(&s->shape)) {
            failure_complete(s, code, &whole);
            if (s->cluster)
                s->missing_ranks[proposer] = snapshot_missing(s, whole.generation, &whole.missing);
        }
        s->proposal[proposer].failure = whole;
        uint32_t cause = word ? word : (uint32_t)code | proposer << CAUSE_SHIFT;
        if (word_swap(s, word, cause | (proposer + 1) << FAILURE_SHIFT))
            return;
    }
}

/* Works out from a seat's device error where it failed, who is missing there, and the cause. */
static muster_code device_error_explain(const struct segment *s, uint32_t error,
                                        struct failure_info *failure)
{
    const struct muster_wire_record *record =
        segment_record(s, failure->channel, failure->reporter);
    const struct muster_wire_record *first = segment_record(s, 0, failure->reporter);
    muster_code code = (muster_code)(error & CODE_MASK);
    bool has_arrived = !(error & (MUSTER_WIRE_ERROR_NOT_ARRIVED | MUSTER_WIRE_ERROR_OWN_FAULT));
    failure->generation =
        observe_latest(s, failure->channel, failure->reporter).number + !has_arrived;
    /* The caller's load of the error has ordered these. */
    failure->timeout_ms = __atomic_load_n(&record->failed_after_ms, __ATOMIC_RELAXED);
    if (!failure->timeout_ms)
        failure->timeout_ms = __atomic_load_n(&first->timeout_ms, __ATOMIC_RELAXED);
    struct seat_set others = seat_set_full(s->shape.seats);
    seat_set_remove(&others, failure->reporter);
    if (error & MUSTER_WIRE_ERROR_CONFLICT) {
        /* The unit that got the lock has failed at its arrival, if others are missing there. If
         * none is, that unit may be about to make the next. */
        struct seat_set late =
            observe_missing(s, failure->channel, failure->generation - 1, &others);
        failure->generation -= !seat_set_is_empty(&late);
        return code;
    }
    if (error & MUSTER_WIRE_ERROR_OWN_FAULT) {
        seat_set_add(&failure->missing, failure->reporter);
        return code;
    }

    /* Failures first and arrivals second, as in every wait. */
    struct seat_set gone = observe_gone_seats(s);
    failure->missing = observe_missing(s, failure->channel, failure->generation, &others);
    if (code != MUSTER_E_TIMEOUT)
        return code;

    /* Those that made the agent give up may have arrived since: the seats that its service thread
     * found gone, and the one that the agent names. Only the first give a cause. */
    struct seat_set lost;
    shm_copy_out(lost.word, record->gone, sizeof lost.word);
    SEAT_SET_FOR_EACH (seat, &others) {
        if (seat_set_has(&lost, seat) ||
            (seat_set_has(&gone, seat) && seat_set_has(&failure->missing, seat))) {
            seat_set_add(&failure->missing, seat);
            code = verdict_first_cause(code, seat_state_failure(observe_seat(s, seat)));
        }
        if (seat + 1 == (error >> MUSTER_WIRE_ERROR_SEAT_SHIFT & MUSTER_WIRE_ERROR_SEAT_MASK))
            seat_set_add(&failure->missing, seat);
    }
    return code;
}

void verdict_collect(const struct segment *s, seat_id proposer)
{
    for (seat_id seat = 0; seat < s->shape.seats && !(word_load(s) >> FAILURE_SHIFT); seat++) {
        /* Pairs with the fence in the agents' failure_publish(). */
        uint32_t error = __atomic_load_n(&s->liveness[seat].device_error, __ATOMIC_ACQUIRE);
        muster_code code = (muster_code)(error & CODE_MASK);
        struct failure_info failure = {
            .channel = (error >> MUSTER_WIRE_ERROR_CHANNEL_SHIFT) % LIMIT_CHANNELS, .reporter = seat
        };
        /* BROKEN only means that the agent saw another failure. It is no cause of its own. */
        if (!(error & MUSTER_WIRE_ERROR_FORMAT) || failure.channel >= s->shape.channels ||
            (code == MUSTER_E_BROKEN && !word_load(s)))
            continue;
        code = device_error_explain(s, error, &failure);
        verdict_propose(s, proposer, code, &failure);
        return;
    }
}

static void failure_from_snapshot(const struct segment *s, struct verdict *out)
{
    struct snapshot local;
    struct job_snapshot now;
    snapshot_take(s, 0, &local);
    snapshot_job(s, &local, &now, NULL);
    bool someone_waits = !now.is_complete && now.generation >= s->shape.first_generation;
    out->failure.generation = now.generation + !someone_waits;
    if (someone_waits)
        out->missing = now.missing;
}

static void failure_read(const struct segment *s, seat_id proposer, struct verdict *out)
{
    struct failure_info *failure = &out->failure;
    struct seat_set all = seat_set_full(s->shape.seats);
    *failure = s->proposal[proposer].failure;
    for (size_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++) {
        failure->missing.word[i] &= all.word[i];
        failure->gone.word[i] &= all.word[i];
    }
    failure->channel %= s->shape.channels;
    failure->reporter %= s->shape.seats;
    if (!s->cluster)
        out->missing = seats_to_ranks(s, &failure->missing);
    for (rank_id rank = 0; rank < s->shape.job_ranks; rank++)
        rank_set_put(&out->missing, rank, rank_set_has(&s->missing_ranks[proposer], rank));
}

static bool code_is_verdict(muster_code code)
{
    return (code >= MUSTER_E_TIMEOUT && code <= MUSTER_E_INVALID) || code == MUSTER_E_GPU;
}

bool verdict_read(const struct segment *s, struct verdict *out)
{
    uint32_t word = word_load(s);
    if (!word)
        return false;
    uint32_t cause = (word >> CAUSE_SHIFT) & PROPOSER_MASK;
    uint32_t failure = word >> FAILURE_SHIFT;

    *out = (struct verdict){ .code = (muster_code)(word & CODE_MASK), .proposer = cause };
    if (!code_is_verdict(out->code) || cause > verdict_daemon(s) ||
        failure > verdict_daemon(s) + 1) {
        *out = (struct verdict){ .code = MUSTER_E_BROKEN };
        failure = 0;
    }
    if (out->code == MUSTER_E_ABORTED)
        out->cause = s->proposal[cause].cause;
    out->cause.reason[LIMIT_REASON] = '\0';

    out->is_settled = failure != 0;
    if (out->is_settled)
        failure_read(s, failure - 1, out);
    else
        failure_from_snapshot(s, out);
    return true;
}
