#include <string.h>

#include "common/shm/shm.h"

void scan_find_merge(struct segment_find *into, const struct segment_find *other)
{
    if (other->stamp && (!into->stamp || other->stamp < into->stamp)) {
        into->stamp = other->stamp;
        into->time_ns = other->time_ns;
        into->rank = other->rank;
        into->is_from_gpu = other->is_from_gpu;
    }
    if (other->lost_until > into->lost_until) {
        into->lost_until = other->lost_until;
        into->lost_rank = other->lost_rank;
    }
}

static void loss_note(struct scan *scan, const struct segment *s, uint32_t rank, uint64_t until)
{
    struct segment_find loss = { .lost_until = until, .lost_rank = abroad_job_rank(s, rank) };
    if (until > scan->query.after)
        scan_find_merge(&scan->find, &loss);
}

static void mark_weigh(struct scan *scan, const struct segment *s, uint32_t rank,
                       enum segment_mark_source source, const struct sighting *mark)
{
    if (mark->stamp <= scan->query.after || (scan->find.stamp && mark->stamp >= scan->find.stamp))
        return;
    if (scan->query.label[0]) {
        struct segment_site site;
        if (!observe_site(s, rank, mark->site, &site)) {
            if (mark->site)
                loss_note(scan, s, rank, mark->stamp);
            return;
        }
        if (strcmp(site.label, scan->query.label) != 0)
            return;
    }
    struct segment_find found = { .stamp = mark->stamp,
                                  .time_ns = mark->time_ns,
                                  .rank = abroad_job_rank(s, rank),
                                  .is_from_gpu = source == SEGMENT_MARKS_OF_GPU };
    scan_find_merge(&scan->find, &found);
}

static void ring_read(struct scan *scan, const struct segment *s, uint32_t rank,
                      enum segment_mark_source source)
{
    uint64_t *read = &scan->read[rank][source];
    uint64_t count = observe_mark_count(s, rank, source);
    if (count <= *read)
        return;
    bool has_gap = count - *read > SEGMENT_MARKS;
    bool is_held_up = false;
    for (uint64_t left = has_gap ? SEGMENT_MARKS : count - *read; left > 0; left--) {
        struct sighting mark;
        uint64_t number = count - left + 1;
        bool is_whole = observe_mark(s, rank, source, number, &mark);
        /* Pairs with the fence in muster_mark_at(), or an agent's: the mark's site, the count, and
         * what its thread wrote before are visible. */
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        if (is_whole) {
            if (has_gap)
                loss_note(scan, s, rank, mark.stamp - 1);
            has_gap = false;
            mark_weigh(scan, s, rank, source, &mark);
            *read = is_held_up ? *read : number;
        } else if (observe_mark_count(s, rank, source) - number >= SEGMENT_MARKS) {
            has_gap = true;
        } else {
            is_held_up = true; /* It is being written. The next step starts there. */
        }
    }
}

static bool is_about(const struct segment_query *query, const struct segment *s, uint32_t seat)
{
    return query->rank == SCAN_ANY_RANK || abroad_job_rank(s, seat) == (uint32_t)query->rank;
}

void scan_step(struct scan *scan, const struct segment *s)
{
    for (uint32_t seat = 0; seat < abroad_host_ranks(&s->shape); seat++) {
        if (is_about(&scan->query, s, seat)) {
            ring_read(scan, s, seat, SEGMENT_MARKS_OF_HOST);
            ring_read(scan, s, seat, SEGMENT_MARKS_OF_GPU);
        }
    }
}

muster_code scan_prospect_merge(muster_code a, muster_code b)
{
    const muster_code by_weight[] = { MUSTER_PENDING, MUSTER_E_BROKEN, MUSTER_E_DIED,
                                      MUSTER_E_LEFT };
    for (size_t i = 0; i < sizeof by_weight / sizeof *by_weight; i++)
        if (a == by_weight[i] || b == by_weight[i])
            return by_weight[i];
    return MUSTER_OK;
}

muster_code scan_prospect(const struct segment_query *query, const struct segment *s, uint32_t own)
{
    muster_code prospect = MUSTER_OK;
    for (uint32_t seat = 0; seat < abroad_host_ranks(&s->shape); seat++) {
        if (!is_about(query, s, seat) || (query->rank == SCAN_ANY_RANK && seat == own))
            continue;
        enum seat_state state = observe_seat(s, seat);
        if (state <= SEAT_OPEN)
            return MUSTER_PENDING;
        prospect =
            scan_prospect_merge(prospect, state == SEAT_DEAD ? MUSTER_E_DIED : MUSTER_E_LEFT);
    }
    return prospect;
}
