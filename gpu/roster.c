#include "gpu/roster.h"

#include <stdlib.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"

/* With this many closed ranks, it is enough that no agent is seen to wait just now. */
#define MOST_DEFERRED 64
#define QUIET_NS NS_PER_S /* For a card's thread to get out of the driver, at exit. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gpu_rank *ranks;

void roster_lock(void)
{
    pthread_mutex_lock(&lock);
}

bool roster_try_lock(void)
{
    return pthread_mutex_trylock(&lock) == 0;
}

void roster_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

/* The lock can be held for as long as the driver takes, so a fork does not wait for it. */
static void roster_forget(void)
{
    pthread_mutex_init(&lock, NULL);
    ranks = NULL;
    cards_forget();
}

static void roster_quiet(void)
{
    struct timespec limit = clock_timespec(clock_wall_ns() + QUIET_NS);
    if (pthread_mutex_timedlock(&lock, &limit) != 0)
        return;
    cards_quiet();
    roster_unlock();
}

struct gpu_rank *roster_first(void)
{
    return ranks;
}

void roster_add(struct gpu_rank *g)
{
    /* The driver is loaded by now, so this exit handler runs before the driver's. */
    static bool has_handlers;
    if (!has_handlers)
        has_handlers = pthread_atfork(NULL, NULL, roster_forget) == 0 && atexit(roster_quiet) == 0;
    g->next = ranks;
    ranks = g;
}

static const struct gpu_rank *sibling_of(const struct gpu_rank *g, const struct mapping *mapping,
                                         bool must_be_open)
{
    const struct gpu_rank *other = ranks;
    while (other && (other == g || other->mapping != mapping || (must_be_open && other->is_closed)))
        other = other->next;
    return other;
}

muster_code roster_pin(struct gpu_rank *g, struct mapping *mapping)
{
    const struct segment *s = &mapping->segment;
    void *base = NULL;
    muster_code code = sibling_of(g, mapping, false) ? MUSTER_OK : vendor_pin(s->base, s->size);
    if (code != MUSTER_OK)
        return code;
    mapping_retain(mapping);
    g->mapping = mapping;
    code = vendor_pinned_address(s->base, &base);
    segment_view(&g->on_device, base, &s->shape);
    return code;
}

static bool is_waiting(const struct member *m)
{
    const struct segment *s = &m->segment;
    for (uint32_t channel = 0; channel < s->shape.channels; channel++) {
        if (observe_is_enqueued(s, channel, m->settings.seat))
            return true;
        uint64_t generation = observe_latest(s, channel, m->settings.seat).number;
        for (uint32_t rank = 0; rank < s->shape.seats; rank++) {
            struct event peer = observe_latest(s, channel, rank);
            if (peer.number < generation && !peer.drops)
                return true;
        }
    }
    return false;
}

static bool is_safe_to_free(void)
{
    uint32_t closed = 0;
    for (const struct gpu_rank *g = ranks; g; g = g->next)
        closed += g->is_closed;
    for (const struct gpu_rank *g = ranks; g; g = g->next) {
        /* The flag is only ever set, and a late sight of it is no worse than a late call. */
        bool has_unseen_work = __atomic_load_n(&g->has_unseen_work, __ATOMIC_RELAXED);
        bool has_sibling = g->mapping && sibling_of(g, g->mapping, true);
        bool may_start_waiting =
            g->member ? has_unseen_work || has_sibling : has_unseen_work && has_sibling;
        if ((may_start_waiting && closed < MOST_DEFERRED) || (g->member && is_waiting(g->member)))
            return false;
    }
    return true;
}

/* g is off the list. */
static void gpu_rank_free(struct gpu_rank *g)
{
    struct vendor_visit visit;
    if (vendor_enter(&g->card->vendor, true, &visit) != MUSTER_OK)
        return; /* The driver is gone, and has taken the memory with it. */
    vendor_finish_all();
    const struct vendor_inboxes *inboxes = g->card->vendor.inboxes;
    SEAT_SET_FOR_EACH (rank, &g->mapped)
        inboxes->unmap(g->inboxes + rank * g->inbox_size, g->inbox_size);
    if (g->inboxes)
        inboxes->range_free(g->inboxes, g->ranks * g->inbox_size);
    if (g->shared)
        vendor_free(g->shared);
    if (g->mapping) {
        if (!sibling_of(g, g->mapping, false))
            vendor_unpin(g->mapping->segment.base);
        mapping_release(g->mapping);
    }
    card_release(g->card);
    vendor_leave(&visit);
    free(g);
}

void roster_retire(struct gpu_rank *g)
{
    g->is_closed = true;
    g->member = NULL;
    if (!is_safe_to_free())
        return;
    for (struct gpu_rank **place = &ranks; *place;) {
        struct gpu_rank *closed = *place;
        if (!closed->is_closed || closed->borrowers) {
            place = &closed->next;
            continue;
        }
        *place = closed->next;
        if (closed->lender && --closed->lender->borrowers == 0)
            place = &ranks; /* The lender may have been passed over. */
        gpu_rank_free(closed);
    }
}
