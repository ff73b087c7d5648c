/* Mode parked. Between its arrival and its wait, a stream waits on words of host memory, which
 * holds no multiprocessor. The operand of such a wait must be known when it is enqueued. A
 * generation is known by then, and a stamp is not, so each slot has a second word for the
 * generation: the doorbell.
 *
 * Doorbells are only a hint. The step that follows on the stream runs the ordinary wait, and passes
 * or fails. A stream's memory wait has no deadline, so the service thread frees a stream by raising
 * the doorbells. That fakes no arrival, and if it comes too early the step only spins. */
#include "gpu/host.h"

/* Graphs and users' kernels arrive without the host knowing, so `expected` can be too low, but
 * never too high. */
void parked_count_arrival(muster_barrier *b)
{
    struct queue *queue = &gpu_rank_of(b)->queue[b->channel];
    uint64_t made = own_latest(b->member, b->channel).number;
    queue->expected = (made > queue->expected ? made : queue->expected) + 1;
}

/* Keeps the shortest timeout of the steps still to run. A stream that is woken too soon only spins
 * until its step's own deadline. */
void parked_note_timeout(muster_barrier *b, uint64_t timeout_ms)
{
    /* The service thread reads this word, which carries no other data, so relaxed is enough. */
    uint64_t *shortest = &gpu_rank_of(b)->queue[b->channel].shortest_timeout_ms;
    if (step_served(b) >= step_enqueued(b) ||
        timeout_ms < __atomic_load_n(shortest, __ATOMIC_RELAXED))
        __atomic_store_n(shortest, timeout_ms, __ATOMIC_RELAXED);
}

void parked_enqueue(muster_barrier *b, void *stream)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    uint64_t generation = g->queue[b->channel].expected;
    uint64_t *doorbells[LIMIT_SEATS];
    uint32_t count = 0;
    for (seat_id seat = 0; seat < g->seats; seat++)
        if (seat != g->seat)
            doorbells[count++] =
                &segment_record(&g->on_device, b->channel, seat)->slot[generation & 1].doorbell;
    vendor_stream_wait(stream, doorbells, count, generation);
}

/* This is the only place where a CPU writes a word that a GPU writes too. If the seat's own store
 * comes later and wins, the service thread's next tick raises the doorbell again. */
static void doorbells_raise(const struct segment *s, uint32_t channel, seat_id seat)
{
    for (int parity = 0; parity < 2; parity++)
        slot_raise_doorbell(&segment_record(s, channel, seat)->slot[parity]);
}

/* Whether the seat has arrived without writing its doorbell, as when its rank dies or is stopped
 * between the two stores. A doorbell that is only late counts too. Raising that one just makes a
 * stream spin once. */
static bool doorbell_lags(const struct segment *s, uint32_t channel, seat_id seat,
                          struct event latest)
{
    const struct muster_wire_slot *slot =
        &segment_record(s, channel, seat)->slot[latest.number & 1];
    return latest.stamp && slot_doorbell(slot) < latest.number;
}

/* Whether the rank's wait is overdue or misses a rank that is gone. On the way, it raises the
 * doorbells that their owners will not write. */
static bool must_wake(const struct member *m, uint32_t channel, const struct queue *queue)
{
    const struct segment *s = &m->segment;
    /* Relaxed: see parked_note_timeout(). */
    bool is_overdue =
        queue->waited_ms > __atomic_load_n(&queue->shortest_timeout_ms, __ATOMIC_RELAXED);
    bool must_fail = queue->is_hopeless;
    for (seat_id seat = 0; seat < s->shape.seats; seat++) {
        struct event latest = observe_latest(s, channel, seat);
        if (latest.drops || doorbell_lags(s, channel, seat, latest))
            doorbells_raise(s, channel, seat);
        must_fail |= is_overdue && !latest.drops && latest.number < queue->timed;
    }
    return must_fail;
}

void parked_watch(struct member *m)
{
    struct gpu_rank *g = m->gpu;
    const struct segment *s = &m->segment;
    if (!gpu_rank_is_connected(g) || !g->is_parked)
        return;
    for (uint32_t channel = 0; channel < s->shape.channels; channel++) {
        if (!verdict_is_set(s) && !(observe_is_enqueued(s, channel, m->settings.seat) &&
                                    must_wake(m, channel, &g->queue[channel])))
            continue;
        for (seat_id seat = 0; seat < s->shape.seats; seat++)
            doorbells_raise(s, channel, seat);
    }
}
