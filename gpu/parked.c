#include "gpu/parked.h"

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "gpu/connect.h"
#include "gpu/step.h"

/* Above every generation, and still positive, since streams compare as signed. */
#define BELL_RAISED (1ULL << 62)

/* Graphs and users' kernels arrive unseen, so the count can be too low, but never too high. */
void parked_count_arrival(muster_barrier *b)
{
    struct queue *queue = &gpu_rank_of(b)->queue[b->channel];
    uint64_t made =
        observe_latest(&b->member->segment, b->channel, b->member->settings.seat).number;
    queue->expected = (made > queue->expected ? made : queue->expected) + 1;
}

/* A stream that is woken too soon only spins until its step's own deadline. */
void parked_note_timeout(muster_barrier *b, uint64_t timeout_ms)
{
    /* The word stands alone. */
    uint64_t *shortest = &gpu_rank_of(b)->queue[b->channel].shortest_timeout_ms;
    if (step_served(b) >= step_enqueued(b) ||
        timeout_ms < __atomic_load_n(shortest, __ATOMIC_RELAXED))
        __atomic_store_n(shortest, timeout_ms, __ATOMIC_RELAXED);
}

void parked_enqueue(muster_barrier *b, void *stream)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    uint64_t generation = g->queue[b->channel].expected;
    uint64_t *bells[LIMIT_SEATS];
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < g->ranks; rank++)
        if (rank != g->device.seat)
            bells[count++] =
                &segment_record(&g->on_device, b->channel, rank)->slot[generation & 1].doorbell;
    vendor_stream_wait(stream, bells, count, generation);
}

/* The one exception to "a word that a GPU writes has no other writer". If the owner's store comes
 * later and wins, the next tick raises the bell again. A bell carries no data. */
static void bells_raise(const struct segment *s, uint32_t channel, uint32_t rank)
{
    for (int parity = 0; parity < 2; parity++)
        __atomic_store_n(&segment_record(s, channel, rank)->slot[parity].doorbell, BELL_RAISED,
                         __ATOMIC_RELAXED);
}

/* A rank can die or be stopped between the stores of its arrival. A bell that is only late is
 * raised too, which makes a stream spin once. Relaxed: see bells_raise(). */
static bool has_not_rung(const struct segment *s, uint32_t channel, uint32_t rank,
                         struct event latest)
{
    const uint64_t *bell = &segment_record(s, channel, rank)->slot[latest.number & 1].doorbell;
    return latest.stamp && __atomic_load_n(bell, __ATOMIC_RELAXED) < latest.number;
}

static bool is_hopeless(const struct member *m, uint32_t channel, struct queue *queue)
{
    const struct segment *s = &m->segment;
    uint64_t generation = observe_latest(s, channel, m->settings.seat).number;
    uint64_t now_ns = clock_monotonic_ns();
    if (queue->watched != generation || !queue->watched_since_ns) {
        queue->watched = generation;
        queue->watched_since_ns = now_ns;
    }
    /* Relaxed: see parked_note_timeout(). */
    uint64_t timeout_ms = __atomic_load_n(&queue->shortest_timeout_ms, __ATOMIC_RELAXED);
    bool is_overdue = now_ns - queue->watched_since_ns >= timeout_ms * NS_PER_MS;
    bool has_no_hope = false;
    for (uint32_t rank = 0; rank < s->shape.seats; rank++) {
        enum seat_state state = observe_seat(s, rank);
        struct event latest = observe_latest(s, channel, rank);
        if (latest.drops || has_not_rung(s, channel, rank, latest))
            bells_raise(s, channel, rank);
        if (!latest.drops && latest.number < generation)
            has_no_hope |= is_overdue || state == SEAT_DEAD || state == SEAT_LEFT;
    }
    return has_no_hope;
}

void parked_watch(struct member *m)
{
    struct gpu_rank *g = m->gpu;
    const struct segment *s = &m->segment;
    if (!connect_is_done(g) || !g->is_parked)
        return;
    for (uint32_t channel = 0; channel < s->shape.channels; channel++) {
        if (!verdict_is_set(s) && !(observe_is_enqueued(s, channel, m->settings.seat) &&
                                    is_hopeless(m, channel, &g->queue[channel])))
            continue;
        for (uint32_t rank = 0; rank < s->shape.seats; rank++)
            bells_raise(s, channel, rank);
    }
}
