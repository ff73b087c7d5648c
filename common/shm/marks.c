/* Looks for a mark in the rings of one host's ranks, reading each mark about once. */
#include <string.h>

#include "common/shm/shm.h"

void mark_match_merge(struct mark_match *into, const struct mark_match *other)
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

static void loss_note(struct mark_scan *scan, const struct segment *s, seat_id seat, uint64_t until)
{
    struct mark_match loss = { .lost_until = until, .lost_rank = seat_to_rank(s, seat) };
    if (until > scan->query.after)
        mark_match_merge(&scan->match, &loss);
}

static void mark_consider(struct mark_scan *scan, const struct segment *s, seat_id seat,
                          enum segment_mark_source source, const struct event *mark)
{
    if (mark->stamp <= scan->query.after || (scan->match.stamp && mark->stamp >= scan->match.stamp))
        return;
    if (scan->query.label[0]) {
        struct segment_site site;
        if (!observe_site(s, seat, mark->site, &site)) {
            if (mark->site)
                loss_note(scan, s, seat, mark->stamp);
            return;
        }
        if (strcmp(site.label, scan->query.label) != 0)
            return;
    }
    struct mark_match found = { .stamp = mark->stamp,
                                .time_ns = mark->time_ns,
                                .rank = seat_to_rank(s, seat),
                                .is_from_gpu = source == SEGMENT_MARKS_OF_GPU };
    mark_match_merge(&scan->match, &found);
}

static void ring_read(struct mark_scan *scan, const struct segment *s, seat_id seat,
                      enum segment_mark_source source)
{
    uint64_t *read = &scan->read[seat][source];
    uint64_t count = observe_mark_count(s, seat, source);
    if (count <= *read)
        return;
    bool has_gap = count - *read > SEGMENT_MARKS;
    bool is_stuck = false;
    for (uint64_t left = has_gap ? SEGMENT_MARKS : count - *read; left > 0; left--) {
        struct event mark;
        uint64_t number = count - left + 1;
        bool is_whole = observe_mark(s, seat, source, number, &mark);
        /* Pairs with the fence in muster_mark_at(), or an agent's: the mark's site, the count, and
         * what its thread wrote before are visible. */
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        if (is_whole) {
            if (has_gap)
                loss_note(scan, s, seat, mark.stamp - 1);
            has_gap = false;
            mark_consider(scan, s, seat, source, &mark);
            *read = is_stuck ? *read : number;
        } else if (observe_mark_count(s, seat, source) - number >= SEGMENT_MARKS) {
            has_gap = true;
        } else {
            is_stuck = true; /* This mark is being written, so the next step reads it again. */
        }
    }
}

static bool is_about(const struct mark_query *query, const struct segment *s, seat_id seat)
{
    return query->rank == MARK_ANY_RANK || seat_to_rank(s, seat) == (rank_id)query->rank;
}

void mark_scan_step(struct mark_scan *scan, const struct segment *s)
{
    for (seat_id seat = 0; seat < shape_local_seats(&s->shape); seat++) {
        if (is_about(&scan->query, s, seat)) {
            ring_read(scan, s, seat, SEGMENT_MARKS_OF_HOST);
            ring_read(scan, s, seat, SEGMENT_MARKS_OF_GPU);
        }
    }
}

muster_code mark_status_merge(muster_code a, muster_code b)
{
    return a == MUSTER_PENDING || b == MUSTER_PENDING ? MUSTER_PENDING : verdict_first_cause(a, b);
}

muster_code mark_scan_status(const struct mark_query *query, const struct segment *s, seat_id own)
{
    muster_code status = MUSTER_OK;
    for (seat_id seat = 0; seat < shape_local_seats(&s->shape); seat++) {
        if (!is_about(query, s, seat) || (query->rank == MARK_ANY_RANK && seat == own))
            continue;
        muster_code gone = seat_state_failure(observe_seat(s, seat));
        status = mark_status_merge(status, gone == MUSTER_OK ? MUSTER_PENDING : gone);
    }
    return status;
}
