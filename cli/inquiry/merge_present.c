#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/inquiry/merge.h"
#include "cli/print.h"
#include "common/util/clock.h"

/* A time by the describing host's clock, or 0. */
struct bounded_time {
    uint64_t ns, error_ns;
};

static struct bounded_time local_time(const Muster__Barrier *barrier, const Muster__Part *part,
                                      uint64_t time_ns)
{
    const Muster__Part *own = barrier->part;
    if (!time_ns || (own->n_ranks && part->ranks[0] == own->ranks[0]))
        return (struct bounded_time){ time_ns, 0 };
    return (struct bounded_time){
        time_ns - (uint64_t)part->clock_offset_ns + (uint64_t)own->clock_offset_ns,
        ((uint64_t)part->clock_error_us + own->clock_error_us) * NS_PER_US
    };
}

/* The one that was surely earlier, or else the one that is better known. */
static struct bounded_time earlier(struct bounded_time a, struct bounded_time b)
{
    return !b.ns || (a.ns && a.ns + a.error_ns <= b.ns + b.error_ns) ? a : b;
}

/* A broken barrier's seats keep the state and the place that they had at the break. */
static void seat_merge(Muster__Barrier *barrier, Muster__Part *part, size_t index)
{
    Muster__Seat *known = barrier->seats[part->ranks[index]], *theirs = part->seats[index];
    if (*known->host && barrier->verdict)
        theirs->state = known->state;
    if (theirs->host != protobuf_c_empty_string)
        free(theirs->host);
    theirs->host = allocated(strdup(part->host));
    if (theirs->last_seen)
        theirs->last_seen->time_ns = local_time(barrier, part, theirs->last_seen->time_ns).ns;
    if (barrier->verdict && known->last_seen) {
        Muster__Arrival *later = theirs->last_seen;
        theirs->last_seen = known->last_seen;
        known->last_seen = later;
    }
    barrier->seats[part->ranks[index]] = theirs;
    part->seats[index] = known;
}

static void arrival_merge(Muster__Barrier *barrier, Muster__Part *part, size_t index)
{
    Muster__Generation *current = barrier->current;
    Muster__Arrival *known = current->arrivals[part->ranks[index]], *theirs = part->arrivals[index];
    if (part->generation != current->generation || !theirs->stamp)
        return;
    theirs->time_ns = local_time(barrier, part, theirs->time_ns).ns;
    current->arrived_count += !known->stamp;
    current->arrivals[part->ranks[index]] = theirs;
    part->arrivals[index] = known;
}

/* A part is newer than the heartbeat by which a rank was missing. */
static void missing_update(Muster__Generation *current)
{
    size_t kept = 0;
    for (size_t i = 0; i < current->n_missing; i++)
        if (!current->arrivals[current->missing[i]]->stamp)
            current->missing[kept++] = current->missing[i];
    current->n_missing = kept;
}

static struct bounded_time wait_merge(Muster__Barrier *barrier, const struct parts *parts)
{
    struct bounded_time since = { 0 };
    for (size_t i = 0; i < parts->count; i++) {
        const Muster__Part *part = parts->all[i];
        if (part->generation != barrier->current->generation)
            continue;
        since = earlier(since, local_time(barrier, part, part->waiting_since_ns));
        if (part->is_late && barrier->state == MUSTER__BARRIER__STATE__WAITING)
            barrier->state = MUSTER__BARRIER__STATE__LATE;
    }
    if (since.ns && since.ns < barrier->described_ns)
        barrier->current->waited_ms = (barrier->described_ns - since.ns) / NS_PER_MS;
    if (since.error_ns)
        since.error_ns += 2 * NS_PER_MS; /* Both hosts count whole milliseconds. */
    return since;
}

static void list_append(uint32_t **list, size_t *count, const uint32_t *more, size_t more_count)
{
    *list = allocated(reallocarray(*list, *count + more_count + 1, sizeof **list));
    for (size_t i = 0; i < more_count; i++)
        (*list)[(*count)++] = more[i];
}

/* Each host notes only its own ranks as waiting or enqueued, and none where all were missing. */
static struct bounded_time stall_merge(Muster__Barrier *barrier, const struct parts *parts)
{
    const Muster__Stall *own = barrier->stall;
    Muster__Stall *all = allocated(malloc(sizeof *all));
    muster__stall__init(all);
    if (barrier->verdict)
        all->generation = barrier->verdict->generation;
    else
        all->generation = own ? own->generation : barrier->current->generation;
    struct bounded_time since = { 0 };
    for (size_t i = 0; i < parts->count; i++) {
        const Muster__Part *part = parts->all[i];
        const Muster__Stall *stall = part->stall;
        if (!stall || stall->generation != all->generation)
            continue;
        if (!all->n_missing)
            list_append(&all->missing, &all->n_missing, stall->missing, stall->n_missing);
        list_append(&all->waiting, &all->n_waiting, stall->waiting, stall->n_waiting);
        list_append(&all->enqueued, &all->n_enqueued, stall->enqueued, stall->n_enqueued);
        since = earlier(since, local_time(barrier, part, stall->since_ns));
        all->until_ns = MAX(all->until_ns, local_time(barrier, part, stall->until_ns).ns);
    }
    all->since_ns = since.ns;
    Muster__Stall *spare = since.ns ? barrier->stall : all;
    if (since.ns)
        barrier->stall = all;
    muster__stall__free_unpacked(spare, NULL);
    return since;
}

uint64_t parts_merge_state(Muster__Barrier *barrier, struct parts *parts)
{
    uint64_t widest_ns = 0;
    for (size_t i = 0; i < parts->count; i++) {
        Muster__Part *part = parts->all[i];
        for (size_t index = 0; index < part->n_ranks; index++) {
            seat_merge(barrier, part, index);
            arrival_merge(barrier, part, index);
        }
        widest_ns = MAX(widest_ns, local_time(barrier, part, barrier->described_ns).error_ns);
    }
    missing_update(barrier->current);
    struct bounded_time stall = stall_merge(barrier, parts);
    struct bounded_time since = barrier->verdict ? stall : wait_merge(barrier, parts);
    return since.ns ? since.error_ns : widest_ns;
}
