/* A GPU rank connects at its first wait: it waits for all ranks to open, runs the probe if peer
 * writes may work, and gives its agents the routes to the other ranks. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "gpu/host.h"

#define NOTE_SIZE sizeof((struct segment_profile){ 0 }.note)

/* What a rank works out about its peers. */
struct plan {
    struct muster_detail_rank shared;
    struct segment_profile profile[LIMIT_SEATS];
    char obstacle[NOTE_SIZE]; /* Why peer writes are not even tested, or empty. */
};

static struct seat_set others_missing(const muster_barrier *b)
{
    const struct segment *s = &b->member->segment;
    struct seat_set missing = { 0 };
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        if (seat != b->member->settings.seat && !observe_latest(s, b->channel, seat).stamp)
            seat_set_add(&missing, seat);
    return missing;
}

static muster_code first_wait_fail(muster_barrier *b, muster_code cause)
{
    struct seat_set missing = others_missing(b);
    return failure_give_up(b, cause, b->member->segment.shape.first_generation, &missing);
}

static muster_code others_await(muster_barrier *b)
{
    const struct member *m = b->member;
    const struct segment *s = &m->segment;
    uint64_t started_ms = service_uptime_ms();
    for (uint64_t sleep_ns = 0;;
         clock_sleep(sleep_ns = wait_policy_next_sleep_ns(WAIT_POLICY_UNKNOWN, sleep_ns))) {
        muster_code failure =
            service_uptime_ms() - started_ms > handle_timeout_ms(b) ? MUSTER_E_TIMEOUT : MUSTER_OK;
        bool all_opened = true;
        for (seat_id seat = 0; seat < s->shape.seats; seat++) {
            /* Failures first and arrivals second, as in every wait. */
            enum seat_state state = observe_seat(s, seat);
            all_opened &= state != SEAT_UNUSED && state != SEAT_OPENING;
            if (seat == m->settings.seat || observe_latest(s, b->channel, seat).stamp)
                continue;
            if (state == SEAT_DEAD || (state == SEAT_LEFT && failure != MUSTER_E_DIED))
                failure = state == SEAT_DEAD ? MUSTER_E_DIED : MUSTER_E_LEFT;
        }
        if (all_opened)
            return MUSTER_OK;
        if (failure != MUSTER_OK || verdict_is_set(s))
            return first_wait_fail(b, failure != MUSTER_OK ? failure : MUSTER_E_BROKEN);
        if (barrier_takes_cancel(b))
            return error_set(MUSTER_E_CANCELLED, "the wait for the other ranks to open was "
                                                 "cancelled before this one arrived; try again");
    }
}

/* Whether a seat's mode is parked. Every rank can work this out for every other, so they agree
 * without talking. Where processes get time slices of a card, a spinning kernel would use up its
 * whole slice. */
static bool seat_parks(const struct plan *plan, uint32_t seats, seat_id seat)
{
    const uint32_t needs = SEGMENT_GPU_TAKES_TURNS | SEGMENT_GPU_CAN_PARK;
    const struct segment_profile *own = &plan->profile[seat];
    if (own->asked_mode != MUSTER_MODE_AUTO || (own->gpu_traits & needs) != needs)
        return own->asked_mode == MUSTER_MODE_PARKED;
    for (seat_id peer = 0; peer < seats; peer++) {
        const struct segment_profile *other = &plan->profile[peer];
        if (other->gpu_vendor && other->process != own->process &&
            memcmp(other->gpu_uuid, own->gpu_uuid, sizeof own->gpu_uuid) == 0)
            return true;
    }
    return false;
}

static void obstacle_find(struct plan *plan, uint32_t seats)
{
    uint32_t gpu_seats = 0;
    plan->obstacle[0] = '\0';
    for (seat_id seat = 0; seat < seats && !plan->obstacle[0]; seat++) {
        const struct segment_profile *other = &plan->profile[seat];
        if (!other->gpu_vendor)
            continue;
        gpu_seats++;
        if (other->asked_mode == MUSTER_MODE_PINNED || other->asked_mode == MUSTER_MODE_PARKED)
            snprintf(plan->obstacle, NOTE_SIZE, "rank %u asked for mode %s", seat,
                     mode_name((muster_mode)other->asked_mode));
        else if (seat_parks(plan, seats, seat))
            snprintf(plan->obstacle, NOTE_SIZE, "processes share the card of rank %u without MPS",
                     seat);
        else if (!(other->gpu_traits & SEGMENT_GPU_HAS_INBOX))
            snprintf(plan->obstacle, NOTE_SIZE,
                     "rank %u got no device memory that processes can share coherently", seat);
    }
    if (!plan->obstacle[0] && gpu_seats == 1 && seats > 1)
        snprintf(plan->obstacle, NOTE_SIZE, "no other rank on this host has a GPU");
}

/* Without host ranks one route serves for all, and the agents find every inbox by arithmetic. */
static void routes_set(struct gpu_rank *g, struct plan *plan, enum muster_detail_route route)
{
    struct muster_detail_rank *shared = &plan->shared;
    bool is_near = route == MUSTER_DETAIL_BY_DEVICE;
    bool is_one_route = true;
    memset(shared, 0, sizeof *shared);
    for (seat_id seat = 0; seat < g->seats; seat++) {
        bool is_gpu = plan->profile[seat].gpu_vendor || seat == g->seat;
        is_one_route &= is_gpu;
        shared->route[seat] = (uint8_t)(is_gpu ? route : MUSTER_DETAIL_BY_RECORD);
        if (is_gpu)
            shared->inbox_of[seat] =
                is_near ? device_inbox(g, seat) : segment_inbox(&g->on_device, seat);
    }
    shared->own_inbox[route] = shared->inbox_of[g->seat];
    if (is_one_route) {
        g->device.inboxes = shared->inbox_of[0];
        g->device.flags = is_near ? MUSTER_DETAIL_DEVICE_INBOX : 0;
        g->device.inbox_stride =
            g->seats > 1 ? (uint64_t)(shared->inbox_of[1] - shared->inbox_of[0]) : 0;
    }
}

/* Writes the part of the rank's device state that agents only read. */
static muster_code shared_upload(const struct gpu_rank *g, struct muster_detail_rank *shared)
{
    const struct settings *settings = &g->member->settings;
    shared->seat = settings->seat;
    shared->seats = g->seats;
    shared->is_fatal = settings->is_fatal;
    shared->recovers = settings->recovers;
    shared->assert_text = &g->card->scratch_on_device->assert_text;
    shared->timeout_ns = settings->timeout_ms * NS_PER_MS;
    shared->timer_scale = g->device.timer_scale;
    shared->channels = g->device.state;
    shared->records = g->on_device.records;
    shared->liveness = g->on_device.liveness;
    shared->verdict = &g->on_device.header->verdict;
    shared->reductions = g->on_device.cluster ? g->on_device.cluster->reductions : NULL;

    size_t start = offsetof(struct muster_detail_rank, seat);
    muster_code code = vendor_copy_in((char *)g->shared + start, (char *)shared + start,
                                      sizeof *shared - start, g->card->stream);
    return code == MUSTER_OK ? vendor_stream_finish(g->card->stream) : code;
}

static void mode_announce(const struct gpu_rank *g, muster_mode mode, const char *note)
{
    struct segment_profile *profile = member_profile(g->member);
    if (mode != MUSTER_MODE_PEER && mode != g->member->settings.mode)
        snprintf(profile->note, sizeof profile->note, "%s", note);
    /* The mode pairs with the acquire load in observe_profile(), and publishes the note. */
    __atomic_store_n(&profile->mode, mode, __ATOMIC_RELEASE);
    /* The daemon reads this to drop the inboxes' descriptors. It has served this rank's last fetch
     * itself, so relaxed is enough. */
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
        probe_describe(outcome, note, sizeof note);
    if (outcome.state >= PROBE_NO_ACCESS && g->member->settings.mode == MUSTER_MODE_PEER)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "mode peer has %s; use mode auto, and see 'muster doctor'", note);

    struct vendor_visit saved;
    muster_code code = vendor_enter(&g->card->vendor, true, &saved);
    if (code != MUSTER_OK)
        return code;
    bool is_peer = outcome.state == PROBE_PASSED;
    routes_set(g, plan, is_peer ? MUSTER_DETAIL_BY_DEVICE : MUSTER_DETAIL_BY_SEGMENT);
    code = shared_upload(g, &plan->shared);
    vendor_leave(&saved);
    if (code != MUSTER_OK)
        return code;
    g->is_parked = seat_parks(plan, g->seats, g->seat);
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
    obstacle_find(plan, s->shape.seats);
    code = plan->obstacle[0] ? MUSTER_OK : probe_await(b);
    return code == MUSTER_E_BROKEN ? first_wait_fail(b, code) : code;
}

/* All siblings connect now, before any has an agent spinning that the driver would wait for. A
 * sibling that fails to connect tries again at its own first wait, and gets the error there. */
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
    struct plan *plan = malloc(sizeof *plan);
    if (!plan)
        return error_set_exhausted("connect to the other ranks", ENOMEM);
    /* The flag only keeps this rank from being named as missing, so relaxed is enough. */
    uint32_t *joining = &b->member->segment.liveness[b->member->settings.seat].joining;
    __atomic_store_n(joining, 1, __ATOMIC_RELAXED);
    muster_code code = plan_make(b, plan);
    __atomic_store_n(joining, 0, __ATOMIC_RELAXED);
    if (code == MUSTER_OK)
        code = siblings_connect(gpu_rank_of(b), plan);
    free(plan);
    return code;
}
