#include "client/search.h"

#include <string.h>

#include "client/failure.h"
#include "client/manner.h"
#include "client/metrics.h"
#include "client/stamp.h"
#include "proto/observe.h"
#include "proto/verdict.h"

muster_code search_start(struct search *search, const muster_barrier *b, int32_t rank,
                         const char *label, muster_stamp after)
{
    uint64_t hash;
    muster_code code = handle_check_one_host(b, "waits for marks");
    if (code == MUSTER_OK)
        code = site_hash(label, &hash); /* For its length. */
    if (code != MUSTER_OK)
        return code;
    uint32_t ranks = b->member->settings.shape.ranks;
    if (rank < MUSTER_ANY_RANK || rank >= (int32_t)ranks)
        return error_set(MUSTER_E_INVALID,
                         "rank %d is out of range; use 0 to %u, or MUSTER_ANY_RANK", rank,
                         ranks - 1);
    *search = (struct search){ .rank = rank, .after = after, .started_ns = clock_monotonic_ns() };
    if (label)
        memcpy(search->label, label, strlen(label) + 1);
    return MUSTER_OK;
}

static void loss_note(struct search *search, uint32_t rank, muster_stamp until)
{
    if (until > search->after && until > search->lost_until) {
        search->lost_until = until;
        search->lost_rank = rank;
    }
}

static void mark_weigh(struct search *search, const struct segment *s, uint32_t rank,
                       enum segment_mark_source source, const struct sighting *mark)
{
    if (mark->stamp <= search->after || (search->found.stamp && mark->stamp >= search->found.stamp))
        return;
    if (search->label[0]) {
        struct segment_site site;
        if (!observe_site(s, rank, mark->site, &site)) {
            if (mark->site)
                loss_note(search, rank, mark->stamp);
            return;
        }
        if (strcmp(site.label, search->label) != 0)
            return;
    }
    search->found = (muster_point){ .stamp = mark->stamp,
                                    .time_ns = mark->time_ns,
                                    .rank = (int32_t)rank,
                                    .is_from_gpu = source == SEGMENT_MARKS_OF_GPU };
}

static void ring_read(struct search *search, const struct segment *s, uint32_t rank,
                      enum segment_mark_source source)
{
    uint64_t *read = &search->read[rank][source];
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
                loss_note(search, rank, mark.stamp - 1);
            has_gap = false;
            mark_weigh(search, s, rank, source, &mark);
            *read = is_held_up ? *read : number;
        } else if (observe_mark_count(s, rank, source) - number >= SEGMENT_MARKS) {
            has_gap = true;
        } else {
            is_held_up = true; /* It is being written. The next step starts there. */
        }
    }
}

/* Why no such mark will come, or MUSTER_OK. */
static muster_code trouble_find(const struct search *search, struct member *m)
{
    if (manner_has_gpus(manner_get(m)))
        failure_collect(m);
    if (verdict_is_set(&m->segment))
        return MUSTER_E_BROKEN;
    struct rank_set awaited = { 0 };
    for (uint32_t rank = 0; rank < m->settings.shape.ranks; rank++) {
        if (search->rank == MUSTER_ANY_RANK ? rank == m->settings.rank
                                            : rank != (uint32_t)search->rank)
            continue;
        enum seat_state state = observe_seat(&m->segment, rank);
        if (state != SEAT_DEAD && state != SEAT_LEFT)
            return MUSTER_OK;
        rank_set_add(&awaited, rank);
    }
    return failure_find_gone(&m->segment, &awaited);
}

muster_code search_step(struct search *search, muster_barrier *b)
{
    struct member *m = b->member;
    /* Marks are read after the trouble, so one that a rank made before it died is found. */
    muster_code trouble = trouble_find(search, m);
    for (uint32_t rank = 0; rank < m->settings.shape.ranks; rank++) {
        if (search->rank != MUSTER_ANY_RANK && rank != (uint32_t)search->rank)
            continue;
        ring_read(search, &m->segment, rank, SEGMENT_MARKS_OF_HOST);
        ring_read(search, &m->segment, rank, SEGMENT_MARKS_OF_GPU);
    }
    if (search->found.stamp) {
        stamp_next(b, 0, search->found.stamp - 1); /* This rank's later stamps are later. */
        metrics_count_point(m, search->started_ns);
        return MUSTER_OK;
    }
    if (search->lost_until)
        return MUSTER_E_LIMIT;
    return trouble == MUSTER_OK ? MUSTER_PENDING : trouble;
}

static muster_code gone_tell(const struct search *search, const struct settings *settings,
                             muster_code code)
{
    const char *how = code == MUSTER_E_DIED ? "died" : "left";
    if (search->rank == MUSTER_ANY_RANK)
        return error_set(code, "all other ranks of %s/%s are gone, and none made the mark \"%s\"",
                         settings->job, settings->name, search->label);
    return error_set(code, "rank %d of %s/%s %s without making the mark \"%s\"", search->rank,
                     settings->job, settings->name, how, search->label);
}

muster_code search_tell(const struct search *search, muster_barrier *b, muster_code outcome,
                        muster_point *point)
{
    const struct settings *settings = &b->member->settings;
    if (point && outcome == MUSTER_OK) {
        *point = search->found;
        point->is_overrun = search->lost_until != 0;
    } else if (point && outcome == MUSTER_E_LIMIT) {
        *point = (muster_point){ .stamp = search->lost_until,
                                 .rank = (int32_t)search->lost_rank,
                                 .is_overrun = 1 };
    }
    switch (outcome) {
    case MUSTER_E_BROKEN:
        return muster_check(b);
    case MUSTER_E_DIED:
    case MUSTER_E_LEFT:
        return gone_tell(search, settings, outcome);
    case MUSTER_E_LIMIT:
        return error_set(
            outcome,
            "marks of rank %u of %s/%s were overwritten unread, and \"%s\" may have been "
            "one; a rank keeps %d marks and %d labels, so wait sooner, or after a later stamp",
            search->lost_rank, settings->job, settings->name, search->label, SEGMENT_MARKS,
            SEGMENT_SITES);
    default:
        return outcome;
    }
}
