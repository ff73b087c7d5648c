/* A GPU rank connects at its first wait: it waits for all ranks to open, runs the probe if peer
 * writes may work, and tells its agents where the inboxes are. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/host.h"

/* What a rank works out about its peers. */
struct plan {
    struct segment_profile profile[LIMIT_SEATS];
    char obstacle[NOTE_SIZE]; /* Why peer writes are not even tested, or empty. */
};

/* The other seats that have not made their first arrival. */
static struct seat_set others_missing(const muster_barrier *b)
{
    struct snapshot now;
    snapshot_take(&b->member->segment, b->channel, &now);
    seat_set_remove(&now.missing, b->member->settings.seat);
    return now.missing;
}

static muster_code first_wait_fail(muster_barrier *b, muster_code cause)
{
    struct seat_set missing = others_missing(b);
    return failure_give_up(b, cause, b->member->segment.shape.first_generation, &missing);
}

/* Waits until every seat has been opened. */
static muster_code others_await(muster_barrier *b)
{
    const struct segment *s = &b->member->segment;
    uint64_t started_ms = service_uptime_ms();
    for (uint64_t sleep_ns = 0;; backoff_sleep(b, &sleep_ns)) {
        bool is_overdue = service_uptime_ms() - started_ms > handle_timeout_ms(b);
        struct seat_set suspects = others_missing(b);
        muster_code failure =
            verdict_first_cause(verdict_is_set(s) ? MUSTER_E_BROKEN : observe_gone(s, &suspects),
                                is_overdue ? MUSTER_E_TIMEOUT : MUSTER_OK);
        if (observe_all_opened(s))
            return MUSTER_OK;
        /* Arrivals are read after the failures, as in every wait: the rank that is gone may have
         * arrived first. */
        struct seat_set missing = others_missing(b);
        if (failure != MUSTER_OK && seat_set_count(&missing) == seat_set_count(&suspects))
            return first_wait_fail(b, failure);
        if (barrier_takes_cancel(b))
            return error_set(MUSTER_E_CANCELLED, "the wait for the other ranks to open was "
                                                 "cancelled before this one arrived; try again");
    }
}

static void inboxes_choose(struct gpu_rank *g, bool is_peer)
{
    uint64_t *first = is_peer ? device_inbox(g, 0) : segment_inbox(&g->on_device, 0);
    uint64_t *second = is_peer ? device_inbox(g, 1) : segment_inbox(&g->on_device, 1);
    g->device.inboxes = first;
    g->device.inbox_stride = (uint32_t)(second - first);
    g->device.flags = is_peer ? MUSTER_DETAIL_DEVICE_INBOX : 0;
}

/* Writes the channels' first state. No agent has run yet. */
static muster_code channels_upload(const struct gpu_rank *g, bool is_by_record)
{
    const struct segment_shape *shape = &g->member->settings.shape;
    struct muster_detail_channel *image = calloc(shape->channels, sizeof *image);
    if (!image)
        return error_set_exhausted("connect to the other ranks", ENOMEM);
    for (uint32_t channel = 0; channel < shape->channels; channel++) {
        image[channel].generation_word =
            (shape->first_generation - 1) | (is_by_record ? MUSTER_DETAIL_BY_RECORD : 0);
        image[channel].device = muster_detail_on_channel(g->device, channel);
    }
    muster_code code =
        vendor_copy_in(g->device.state, image, shape->channels * sizeof *image, g->card->stream);
    if (code == MUSTER_OK)
        code = vendor_stream_finish(g->card->stream);
    free(image);
    return code;
}

static void mode_announce(const struct gpu_rank *g, muster_mode mode, const char *note)
{
    struct segment_profile *profile = member_profile(g->member);
    if (mode != MUSTER_MODE_PEER && mode != g->member->settings.mode)
        snprintf(profile->note, sizeof profile->note, "%s", note);
    /* The mode pairs with the acquire load in observe_profile(), and publishes the note. */
    __atomic_store_n(&profile->mode, mode, __ATOMIC_RELEASE);
    /* Read by the daemon's seat_needs_inboxes(): once no rank needs the inboxes' descriptors, it
     * closes them. Relaxed is enough: the daemon itself replied to this rank's last Fetch request,
     * so that is over. */
    __atomic_store_n(&profile->connected, 1, __ATOMIC_RELAXED);
}

static void siblings_count(struct gpu_rank *g)
{
    g->siblings = g->siblings_on_card = 0;
    for (const struct gpu_rank *other = registry_first(); other; other = other->next) {
        bool is_sibling = other->member && other->mapping == g->mapping;
        g->siblings += is_sibling;
        g->siblings_on_card += is_sibling && other->card == g->card;
    }
}

static muster_code rank_connect(struct gpu_rank *g, struct plan *plan)
{
    char note[NOTE_SIZE];
    struct probe_outcome outcome = { .state = PROBE_UNASKED };
    memcpy(note, plan->obstacle, sizeof note);
    if (!note[0] && (outcome = probe_outcome_for(g)).state != PROBE_PASSED)
        probe_describe(&g->member->segment, outcome, note, sizeof note);
    if (outcome.state >= PROBE_NO_ACCESS && g->member->settings.mode == MUSTER_MODE_PEER)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "mode peer has %s; use mode auto, and see 'muster doctor'", note);

    struct vendor_saved saved;
    muster_code code = vendor_enter(&g->card->vendor, true, &saved);
    if (code != MUSTER_OK)
        return code;
    bool is_peer = outcome.state == PROBE_PASSED;
    inboxes_choose(g, is_peer);
    code = channels_upload(g, routes_have_host_rank(plan->profile, g->seats));
    vendor_leave(&saved);
    if (code != MUSTER_OK)
        return code;
    g->is_parked = routes_seat_parks(plan->profile, g->seats, g->seat);
    muster_mode slower = g->is_parked ? MUSTER_MODE_PARKED : MUSTER_MODE_PINNED;
    mode_announce(g, is_peer ? MUSTER_MODE_PEER : slower, note);
    siblings_count(g);
    /* Pairs with the acquire load in gpu_rank_is_connected(). */
    __atomic_store_n(&g->is_connected, 1, __ATOMIC_RELEASE);
    return MUSTER_OK;
}

static muster_code plan_make(muster_barrier *b, struct plan *plan)
{
    const struct segment *s = &b->member->segment;
    muster_code code = others_await(b);
    if (code != MUSTER_OK)
        return code;
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        observe_profile(s, seat, &plan->profile[seat]);
    routes_find_obstacle(s, plan->profile, plan->obstacle);
    code = plan->obstacle[0] ? MUSTER_OK : probe_await(b);
    return code == MUSTER_E_BROKEN ? first_wait_fail(b, code) : code;
}

/* Connects all siblings now. Connecting calls the driver, which later might wait for a sibling's
 * spinning agent. A sibling that fails to connect tries again at its own first wait, and gets the
 * error there. */
static muster_code siblings_connect(struct gpu_rank *own, struct plan *plan)
{
    registry_lock();
    for (struct gpu_rank *g = registry_first(); g; g = g->next)
        if (g != own && g->member && g->mapping == own->mapping && !gpu_rank_is_connected(g))
            rank_connect(g, plan);
    muster_code code = gpu_rank_is_connected(own) ? MUSTER_OK : rank_connect(own, plan);
    registry_unlock();
    return code;
}

muster_code connect_first(muster_barrier *b)
{
    struct plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return error_set_exhausted("connect to the other ranks", ENOMEM);
    /* `joining` only keeps this rank from being named as missing, so relaxed is enough. */
    uint32_t *joining = &b->member->segment.liveness[b->member->settings.seat].joining;
    __atomic_store_n(joining, 1, __ATOMIC_RELAXED);
    muster_code code = plan_make(b, plan);
    __atomic_store_n(joining, 0, __ATOMIC_RELAXED);
    if (code == MUSTER_OK)
        code = siblings_connect(gpu_rank_of(b), plan);
    free(plan);
    return code;
}
