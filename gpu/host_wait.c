/* Host calls on a GPU handle. Only agents may write a GPU rank's record and channel state. So for a
 * host wait one agent arrives and ends at once, the host thread does the waiting, and a second
 * agent then passes. Such a wait sleeps, can be cancelled, and holds no part of the card. */
#include "gpu/host.h"

/* Agents keep their own deadlines. The host gives them this much longer, so that they fail
 * first. */
#define GRACE_NS NS_PER_S

static bool card_is_alive(const struct card *card)
{
    struct vendor_saved saved;
    muster_code code = vendor_enter(&card->vendor, true, &saved);
    if (code == MUSTER_OK) {
        code = vendor_stream_query(card->stream);
        vendor_leave(&saved);
    }
    return code == MUSTER_OK || code == MUSTER_PENDING;
}

/* Breaks the barrier if the card's context has died. */
static muster_code card_check(muster_barrier *b)
{
    if (card_is_alive(gpu_rank_of(b)->card))
        return MUSTER_OK;
    /* The context is dead, so nothing that is queued will arrive. */
    struct seat_set missing = { 0 };
    seat_set_add(&missing, b->member->settings.seat);
    return failure_give_up(b, MUSTER_E_GPU, own_latest(b->member, b->channel).number + 1, &missing);
}

static muster_code cancel_take(muster_barrier *b)
{
    if (!barrier_takes_cancel(b))
        return MUSTER_OK;
    return error_set(MUSTER_E_CANCELLED,
                     "this call was cancelled while earlier waits on the GPU were "
                     "still running; they go on, so try again");
}

/* The deadline of a host that waits for its own GPU. */
struct watchdog {
    uint64_t progress;
    uint64_t moved_ns;
    uint64_t broken_ns;
};

/* Aborts the barrier with `reason` once `progress` has not changed within the timeout. Gives the
 * verdict once the barrier has been broken, and `progress` unchanged, for GRACE_NS. Until then it
 * gives MUSTER_OK. */
static muster_code watchdog_check(muster_barrier *b, struct watchdog *watchdog, uint64_t progress,
                                  const char *reason)
{
    const struct member *m = b->member;
    uint64_t now_ns = service_uptime_ms() * NS_PER_MS;
    if (progress != watchdog->progress || !watchdog->moved_ns)
        watchdog->moved_ns = now_ns;
    watchdog->progress = progress;
    if (!watchdog->broken_ns && verdict_is_set(&m->segment))
        watchdog->broken_ns = now_ns;

    uint64_t still_ns = now_ns - watchdog->moved_ns;
    /* Any of the rank's waits may be in the way, so the longest timeout counts. The word carries no
     * other data. */
    uint64_t timeout_ms = __atomic_load_n(
        &segment_record(&m->segment, 0, m->settings.seat)->longest_timeout_ms, __ATOMIC_RELAXED);
    if (still_ns >= timeout_ms * NS_PER_MS + GRACE_NS)
        muster_abort(b, reason);
    bool is_over =
        watchdog->broken_ns && now_ns - watchdog->broken_ns >= GRACE_NS && still_ns >= GRACE_NS;
    return is_over ? muster_check(b) : MUSTER_OK;
}

/* A number that grows while the stream moves. It counts the arrivals on all channels, since waits
 * on any of them may be queued ahead of a step. */
static uint64_t stream_progress(const muster_barrier *b)
{
    uint64_t progress = step_served(b);
    for (uint32_t channel = 0; channel < b->member->settings.shape.channels; channel++)
        progress += own_latest(b->member, channel).number;
    return progress;
}

/* Waits until every enqueued step has been served. */
static muster_code served_await(muster_barrier *b, bool can_be_cancelled)
{
    uint64_t started_ns = clock_monotonic_ns();
    while (step_served(b) < step_enqueued(b) && clock_monotonic_ns() - started_ns < SPIN_NS)
        thread_pause();

    struct watchdog watchdog = { 0 };
    for (uint64_t sleep_ns = 0; step_served(b) < step_enqueued(b);) {
        muster_code code = card_check(b);
        if (code == MUSTER_OK && can_be_cancelled)
            code = cancel_take(b);
        if (code == MUSTER_OK)
            code = watchdog_check(b, &watchdog, stream_progress(b),
                                  "its stream did not get to a queued wait within the timeout");
        if (code != MUSTER_OK)
            return code;
        backoff_sleep(b, &sleep_ns);
    }
    return MUSTER_OK;
}

static muster_code step_try(muster_barrier *b, void *stream, struct step_launch *launch)
{
    struct gpu_rank *g = gpu_rank_of(b);
    struct vendor_saved saved;
    muster_code code = vendor_enter(&g->card->vendor, false, &saved);
    if (code != MUSTER_OK)
        return code;
    launch->is_host_wait = true;
    /* After an abort the agent still runs, so that it fails for this rank and supplies the
     * verdict's failure info. */
    launch->is_broken = verdict_is_set(&b->member->segment);
    launch->outcome = &launch->device.record->outcome;
    code = step_enqueue(b, stream, false, launch);
    vendor_leave(&saved);
    if (code != MUSTER_OK)
        return card_is_alive(g->card) ? code : card_check(b);
    code = served_await(b, false);
    if (code != MUSTER_OK)
        return code;
    /* step_served() has ordered these loads. */
    code = (muster_code)__atomic_load_n(&own_record(b)->outcome, __ATOMIC_RELAXED);
    if (code != MUSTER_PENDING)
        g->queue[b->channel].may_be_running = false;
    return own_has_device_error(b->member) ? muster_check(b) : code;
}

/* Runs a step to its end. An earlier step, a graph or a user's kernel may have the channel lock,
 * and then the step gives PENDING. Each try is a launch, so the tries are spaced by growing
 * sleeps. */
static muster_code step_run(muster_barrier *b, void *stream, struct step_launch *launch,
                            bool can_be_cancelled)
{
    struct watchdog watchdog = { 0 };
    muster_code code = served_await(b, can_be_cancelled);
    for (uint64_t sleep_ns = 0; code == MUSTER_OK;) {
        code = step_try(b, stream, launch);
        if (code != MUSTER_PENDING)
            break;
        code = can_be_cancelled ? cancel_take(b) : MUSTER_OK;
        if (code == MUSTER_OK)
            code = watchdog_check(b, &watchdog, own_latest(b->member, b->channel).number,
                                  "a kernel held its channel for longer than the timeout");
        backoff_sleep(b, &sleep_ns);
    }
    return code;
}

/* Waits until the handle's steps have ended, by running one more behind them that only reports. */
static muster_code report_await(muster_barrier *b, bool can_be_cancelled)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    if (!g->queue[b->channel].may_be_running)
        return own_has_device_error(b->member) ? muster_check(b) : MUSTER_OK;
    struct step_launch launch = step_prepare(b, STEP_REPORT, (struct tag){ 0 });
    return step_run(b, g->card->stream, &launch, can_be_cancelled);
}

muster_code host_wait_drain(muster_barrier *b)
{
    return report_await(b, true);
}

void host_wait_drain_for_close(muster_barrier *b)
{
    /* A parked rank keeps waiting even after a failure, until all its steps are served, however
     * long the stream's other work takes. Only the service thread can free a parked stream, and it
     * does so only for an open rank. */
    const struct gpu_rank *g = gpu_rank_of(b);
    while (report_await(b, false) != MUSTER_OK && gpu_rank_is_connected(g) && g->is_parked &&
           step_served(b) < step_enqueued(b) && card_is_alive(g->card))
        continue;
}

/* Brings the handle up to date: graphs and kernels may have passed any number of generations since
 * the host last read the record. */
static void handle_refresh(muster_barrier *b)
{
    const struct muster_wire_record *record = own_record(b);
    struct event own = own_latest(b->member, b->channel);
    b->generation = own.number;
    b->arrival = own.stamp;
    /* The rank's previous arrival serves as the threshold for the slots of this parity: it is later
     * than all that they held before, and earlier than every arrival at this generation.
     * step_served() has ordered these loads. */
    b->threshold = slot_stamp(&record->slot[(own.number - 1) & 1]);
    /* A drop at an earlier generation comes before this rank's arrival at the one after it. */
    struct seat_set members = b->members;
    SEAT_SET_FOR_EACH (seat, &members) {
        const struct muster_wire_slot *slot = b->records[seat].slot;
        if (slot_has_dropped(&slot[own.number & 1], b->threshold) ||
            slot_has_dropped(&slot[(own.number - 1) & 1], own.stamp - 1))
            seat_set_remove(&b->members, seat);
    }
}

muster_code host_wait_arrive(muster_barrier *b, const struct arrival_request *arrival)
{
    muster_code code = connect_once(b);
    if (code != MUSTER_OK)
        return code;

    struct step_launch launch =
        step_prepare(b, arrival->drops ? STEP_DROP : STEP_ARRIVE, arrival->tag);
    launch.has_word = arrival->has_word;
    launch.word = arrival->word;
    code = step_run(b, gpu_rank_of(b)->card->stream, &launch, true);
    if (code == MUSTER_OK)
        handle_refresh(b);
    return code;
}

muster_code host_wait_pass(muster_barrier *b)
{
    struct step_launch launch = step_prepare(b, STEP_AWAIT, (struct tag){ 0 });
    return step_run(b, gpu_rank_of(b)->card->stream, &launch, false);
}

static bool is_unsettled(struct member *m)
{
    struct verdict verdict;
    failure_collect(m);
    return verdict_read(&m->segment, &verdict) && !verdict.is_settled;
}

static bool can_run_now(const struct gpu_rank *g, void *stream)
{
    struct vendor_saved saved;
    bool is_captured = true;
    if (vendor_enter(&g->card->vendor, false, &saved) != MUSTER_OK)
        return false;
    muster_code code = vendor_stream_is_captured(stream, &is_captured);
    vendor_leave(&saved);
    return code == MUSTER_OK && !is_captured;
}

/* Runs a step that will fail, if the verdict still lacks its failure info. */
static void step_fail(muster_barrier *b, void *stream, enum step_kind kind)
{
    if (!is_unsettled(b->member) || connect_once(b) != MUSTER_OK)
        return;
    struct step_launch launch = step_prepare(b, kind, (struct tag){ 0 });
    step_run(b, stream, &launch, false);
}

/* Only an agent can supply this rank's failure info, since the rank's queued waits may still
 * arrive. That agent runs on the caller's stream, behind those waits. */
muster_code host_wait_refuse(muster_barrier *b, void *stream)
{
    bool has_arrived = b->phase == PHASE_ARRIVED_ON_STREAM;
    if ((has_arrived || b->phase == PHASE_BETWEEN) && can_run_now(gpu_rank_of(b), stream)) {
        if (has_arrived)
            step_fail(b, stream, STEP_AWAIT);
        step_fail(b, stream, STEP_ARRIVE);
    }
    return muster_check(b);
}

muster_code host_wait_merge(muster_barrier *b, muster_stamp *stamp)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    struct card *card = g->card;
    struct merge_launch launch = { gpu_device_so_far(b), &card->scratch_on_device->stamp };
    struct vendor_saved saved;
    muster_code code = vendor_enter(&card->vendor, true, &saved);
    if (code != MUSTER_OK)
        return code;
    pthread_mutex_lock(&card->lock);
    card->scratch->stamp = *stamp;
    code = card_run(card, KERNEL_merge, 1, &launch);
    *stamp = card->scratch->stamp;
    pthread_mutex_unlock(&card->lock);
    vendor_leave(&saved);
    return code;
}

muster_code host_wait_costs(const struct member *m,
                            struct muster_wire_costs costs[MUSTER_WIRE_KINDS])
{
    const struct gpu_rank *g = m->gpu;
    struct vendor_saved saved;
    muster_code code = vendor_enter(&g->card->vendor, true, &saved);
    if (code != MUSTER_OK)
        return code;
    code = vendor_copy_out(costs, g->shared->costs, sizeof g->shared->costs, g->card->stream);
    if (code == MUSTER_OK)
        code = vendor_stream_finish(g->card->stream);
    vendor_leave(&saved);
    return code;
}
