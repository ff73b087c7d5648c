/* What the service thread works out for a rank's agents, so that they need only look at one word:
 * how long they have waited, and whether a missing rank is gone. Agents could not keep the time
 * themselves, since a kernel runs on while its process is stopped. */
#include <sys/param.h>

#include "gpu/host.h"

void deadlines_publish_uptime(const struct member *m)
{
    /* Relaxed: the word carries no other data. */
    __atomic_store_n(&segment_record(&m->segment, 0, m->settings.seat)->uptime_ms,
                     service_uptime_ms(), __ATOMIC_RELAXED);
}

/* `gone` was read first and the arrivals are read now, so a rank that arrived and then died fails
 * nobody at that generation. */
static void channel_publish(const struct member *m, uint32_t channel, const struct seat_set *gone,
                            uint64_t now_ms)
{
    struct queue *queue = &((struct gpu_rank *)m->gpu)->queue[channel];
    struct muster_wire_record *record = segment_record(&m->segment, channel, m->settings.seat);
    struct event own = own_latest(m, channel);
    if (!own.stamp)
        return;
    if (own.number != queue->timed) {
        queue->timed = own.number;
        queue->timed_since_ms = now_ms;
        queue->is_hopeless = false;
    }
    queue->waited_ms = MIN(now_ms - queue->timed_since_ms, MUSTER_WIRE_FOR_EVER_MS);

    /* A dead rank's kernel may still arrive. An agent may have given up by then, so the set stays
     * as it was for the verdict. */
    if (!queue->is_hopeless) {
        struct seat_set lost = observe_missing(&m->segment, channel, own.number, gone);
        queue->is_hopeless = !seat_set_is_empty(&lost);
        shm_copy_in(record->gone, lost.word, sizeof record->gone);
    }
    uint64_t waited_ms = queue->is_hopeless ? MUSTER_WIRE_FOR_EVER_MS : queue->waited_ms;
    /* Pairs with the acquire in the agents' await_slowly(). Their report passes `gone` on to
     * verdict_collect(). */
    __atomic_store_n(&record->waited, own.number << MUSTER_WIRE_WAITED_BITS | waited_ms,
                     __ATOMIC_RELEASE);
}

void deadlines_publish(const struct member *m)
{
    struct seat_set gone = observe_gone_seats(&m->segment);
    deadlines_publish_uptime(m);
    uint64_t now_ms = service_uptime_ms();
    for (uint32_t channel = 0; channel < m->settings.shape.channels; channel++)
        channel_publish(m, channel, &gone, now_ms);
}
