#include "gpu/hosted.h"

#include "client/backend.h"
#include "common/shm/shm.h"
#include "gpu/connect.h"
#include "gpu/step.h"

/* Agents keep their own deadline, and get this much longer to reach their own verdict. */
#define GRACE_NS NS_PER_S

static bool card_is_alive(const struct card *card)
{
    struct vendor_visit visit;
    muster_code code = vendor_enter(&card->vendor, true, &visit);
    if (code == MUSTER_OK) {
        code = vendor_stream_query(card->stream);
        vendor_leave(&visit);
    }
    return code == MUSTER_OK || code == MUSTER_PENDING;
}

static muster_code card_check(muster_barrier *b)
{
    if (card_is_alive(gpu_rank_of(b)->card))
        return MUSTER_OK;
    /* The context is dead, so nothing that is queued will arrive. */
    struct seat_set missing = { 0 };
    uint32_t rank = b->member->settings.seat;
    seat_set_add(&missing, rank);
    return failure_give_up(b, MUSTER_E_GPU,
                           observe_latest(&b->member->segment, b->channel, rank).number + 1,
                           &missing);
}

static muster_code cancel_take(muster_barrier *b)
{
    if (!barrier_takes_cancel(b))
        return MUSTER_OK;
    return error_set(MUSTER_E_CANCELLED, "the wait for this handle's earlier waits on the GPU was "
                                         "cancelled, and they go on; try again");
}

/* The deadline of a host that waits for its own GPU. */
struct vigil {
    uint64_t progress;
    uint64_t moved_ns;
    uint64_t broken_ns;
};

/* Any change in `progress` moves the deadline. Gives MUSTER_OK to wait on. */
static muster_code vigil_keep(muster_barrier *b, struct vigil *vigil, uint64_t progress,
                              const char *reason)
{
    const struct member *m = b->member;
    uint64_t now_ns = service_uptime_ms() * NS_PER_MS;
    if (progress != vigil->progress || !vigil->moved_ns)
        vigil->moved_ns = now_ns;
    vigil->progress = progress;
    if (!vigil->broken_ns && verdict_is_set(&m->segment))
        vigil->broken_ns = now_ns;

    uint64_t still_ns = now_ns - vigil->moved_ns;
    /* Any of the rank's waits may be in the way. The word stands alone. */
    uint64_t timeout_ms = __atomic_load_n(
        &segment_record(&m->segment, 0, m->settings.seat)->longest_timeout_ms, __ATOMIC_RELAXED);
    if (still_ns >= timeout_ms * NS_PER_MS + GRACE_NS)
        muster_abort(b, reason);
    bool is_over =
        vigil->broken_ns && now_ns - vigil->broken_ns >= GRACE_NS && still_ns >= GRACE_NS;
    return is_over ? muster_check(b) : MUSTER_OK;
}

static uint64_t own_generation(const struct member *m, uint32_t channel)
{
    return observe_latest(&m->segment, channel, m->settings.seat).number;
}

/* What is ahead of a step on its stream may be waits on any channel. */
static uint64_t stream_progress(const muster_barrier *b)
{
    uint64_t progress = step_served(b);
    for (uint32_t channel = 0; channel < b->member->settings.shape.channels; channel++)
        progress += own_generation(b->member, channel);
    return progress;
}

static muster_code served_await(muster_barrier *b, bool can_be_cancelled)
{
    uint64_t started_ns = clock_monotonic_ns();
    while (step_served(b) < step_enqueued(b) &&
           clock_monotonic_ns() - started_ns < WAIT_POLICY_SPIN_NS)
        thread_pause();

    struct vigil vigil = { 0 };
    for (uint64_t sleep_ns = 0; step_served(b) < step_enqueued(b);) {
        muster_code code = card_check(b);
        if (code == MUSTER_OK && can_be_cancelled)
            code = cancel_take(b);
        if (code == MUSTER_OK)
            code = vigil_keep(b, &vigil, stream_progress(b),
                              "its stream did not get to a queued wait within the timeout");
        if (code != MUSTER_OK)
            return code;
        clock_sleep(sleep_ns = wait_policy_next_sleep_ns(WAIT_POLICY_UNKNOWN, sleep_ns));
    }
    return MUSTER_OK;
}

static muster_code step_try(muster_barrier *b, void *stream, struct step_launch *launch)
{
    struct gpu_rank *g = gpu_rank_of(b);
    struct vendor_visit visit;
    muster_code code = vendor_enter(&g->card->vendor, false, &visit);
    if (code != MUSTER_OK)
        return code;
    launch->is_host_wait = true;
    /* After an abort the agent still runs, to fail for this rank and so settle the verdict. */
    launch->checks_verdict = verdict_is_set(&b->member->segment);
    launch->outcome = &launch->device.record->outcome;
    code = step_enqueue(b, stream, false, launch);
    vendor_leave(&visit);
    if (code != MUSTER_OK)
        return card_is_alive(g->card) ? code : card_check(b);
    code = served_await(b, false);
    if (code != MUSTER_OK)
        return code;
    /* step_served() has ordered these loads. */
    code = (muster_code)__atomic_load_n(&own_record(b)->outcome, __ATOMIC_RELAXED);
    if (code != MUSTER_PENDING)
        g->queue[b->channel].is_unreported = false;
    if (__atomic_load_n(&b->member->segment.liveness[g->device.seat].device_error,
                        __ATOMIC_RELAXED))
        return muster_check(b);
    return code;
}

/* An earlier step, a graph or a user's kernel may have the channel, in a wait or by a hold.
 * Each try is a launch, so they are spaced like a sleeping waiter's looks. */
static muster_code step_run(muster_barrier *b, void *stream, struct step_launch *launch,
                            bool can_be_cancelled)
{
    struct vigil vigil = { 0 };
    muster_code code = served_await(b, can_be_cancelled);
    for (uint64_t sleep_ns = 0; code == MUSTER_OK;) {
        code = step_try(b, stream, launch);
        if (code != MUSTER_PENDING)
            break;
        code = can_be_cancelled ? cancel_take(b) : MUSTER_OK;
        if (code == MUSTER_OK)
            code = vigil_keep(b, &vigil, own_generation(b->member, b->channel),
                              "a kernel held its channel for longer than the timeout");
        clock_sleep(sleep_ns = wait_policy_next_sleep_ns(WAIT_POLICY_UNKNOWN, sleep_ns));
    }
    return code;
}

static muster_code report_await(muster_barrier *b, bool can_be_cancelled)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    /* A complaint is read again, in order, by muster_check(). */
    if (!g->queue[b->channel].is_unreported)
        return __atomic_load_n(&b->member->segment.liveness[g->device.seat].device_error,
                               __ATOMIC_RELAXED)
                   ? muster_check(b)
                   : MUSTER_OK;
    struct step_launch launch = step_prepare(b, STEP_REPORT, (struct tag){ 0 });
    return step_run(b, g->card->stream, &launch, can_be_cancelled);
}

muster_code hosted_drain(muster_barrier *b)
{
    return report_await(b, true);
}

void hosted_drain_for_close(muster_barrier *b)
{
    /* A parked stream needs the library's thread to the end, however long its other work takes. */
    const struct gpu_rank *g = gpu_rank_of(b);
    while (report_await(b, false) != MUSTER_OK && connect_is_done(g) && g->is_parked &&
           step_served(b) < step_enqueued(b) && card_is_alive(g->card))
        continue;
}

/* Graphs and kernels may have passed any number of generations since the host last looked. */
static void view_update(muster_barrier *b)
{
    const struct muster_wire_record *record = own_record(b);
    struct event own = observe_latest(&b->member->segment, b->channel, b->member->settings.seat);
    b->generation = own.number;
    b->arrival = own.stamp;
    /* This rank's arrival before this one serves as the threshold. It came after the release before
     * it, and no later than the last release. step_served() has ordered these loads. */
    b->threshold = slot_stamp(&record->slot[(own.number - 1) & 1]);
    for (size_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
        b->members.word[i] &= ~__atomic_load_n(&record->dropped[i], __ATOMIC_RELAXED);
}

muster_code hosted_arrive(muster_barrier *b, const struct arrival_request *arrival)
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
        view_update(b);
    return code;
}

muster_code hosted_pass(muster_barrier *b)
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
    struct vendor_visit visit;
    bool is_captured = true;
    if (vendor_enter(&g->card->vendor, false, &visit) != MUSTER_OK)
        return false;
    muster_code code = vendor_stream_is_captured(stream, &is_captured);
    vendor_leave(&visit);
    return code == MUSTER_OK && !is_captured;
}

static void step_fail(muster_barrier *b, void *stream, enum step_kind kind)
{
    if (!is_unsettled(b->member) || connect_once(b) != MUSTER_OK)
        return;
    struct step_launch launch = step_prepare(b, kind, (struct tag){ 0 });
    step_run(b, stream, &launch, false);
}

/* Only an agent can fail for this rank, since its queued waits may still arrive. It runs on the
 * caller's stream, so that the work before it still finds the barrier whole. */
muster_code hosted_refuse(muster_barrier *b, void *stream)
{
    bool has_arrived = b->phase == PHASE_ARRIVED_ON_STREAM;
    if ((has_arrived || b->phase == PHASE_BETWEEN) && can_run_now(gpu_rank_of(b), stream)) {
        if (has_arrived)
            step_fail(b, stream, STEP_AWAIT);
        step_fail(b, stream, STEP_ARRIVE);
    }
    return muster_check(b);
}

muster_code hosted_merge(muster_barrier *b, muster_stamp *stamp)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    struct card *card = g->card;
    struct merge_launch launch = { .shared = g->shared,
                                   .state = g->device.state + b->channel,
                                   .stamp = &card->scratch_on_device->stamp };
    struct vendor_visit visit;
    muster_code code = vendor_enter(&card->vendor, true, &visit);
    if (code != MUSTER_OK)
        return code;
    pthread_mutex_lock(&card->lock);
    card->scratch->stamp = *stamp;
    code = card_run(card, KERNEL_merge, 1, &launch);
    *stamp = card->scratch->stamp;
    pthread_mutex_unlock(&card->lock);
    vendor_leave(&visit);
    return code;
}

muster_code hosted_costs(const struct member *m, struct muster_wire_costs costs[MUSTER_WIRE_KINDS])
{
    const struct gpu_rank *g = m->gpu;
    struct vendor_visit visit;
    muster_code code = vendor_enter(&g->card->vendor, true, &visit);
    if (code != MUSTER_OK)
        return code;
    code = vendor_copy_out(costs, g->shared->costs, sizeof g->shared->costs, g->card->stream);
    if (code == MUSTER_OK)
        code = vendor_stream_finish(g->card->stream);
    vendor_leave(&visit);
    return code;
}
