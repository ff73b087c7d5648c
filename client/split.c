/* Splitting a barrier's ranks into groups. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MUSTER_NO_CALL_SITES
#include "client/client.h"

/* The word that a rank sends in a split. The high half is the colour plus one, so 0 means no group,
 * and a rank that has dropped, whose word reads as 0, is in none. The low half is the key with its
 * sign bit flipped, so that a group's words sort by key. */
static uint64_t word_make(int32_t colour, int32_t key)
{
    return (uint64_t)((uint32_t)colour + 1) << 32 | ((uint32_t)key ^ 0x80000000U);
}

static uint32_t word_group(uint64_t word)
{
    return (uint32_t)(word >> 32);
}

/* A rank of the caller's group. */
struct partner {
    rank_id rank; /* In the parent. */
    seat_id seat; /* In the group, or NO_SEAT if the rank is on another host. */
};

struct split {
    muster_barrier *parent;
    uint64_t *words;         /* By the parent's rank. */
    struct partner *partner; /* By the group's rank. It has room for all of the parent's. */
    uint32_t count;
    uint32_t gone_rank_plus_one; /* See remote_partners_look(), as for the next. */
    uint64_t gone_at_beat;
};

static int partner_compare(const void *left, const void *right, void *context)
{
    const uint64_t *words = context;
    rank_id a = ((const struct partner *)left)->rank, b = ((const struct partner *)right)->rank;
    return words[a] != words[b] ? (words[a] > words[b] ? 1 : -1) : (int)a - (int)b;
}

/* Lists the caller's group in its order, and counts the groups. */
static void partners_find(struct split *split, struct settings *settings)
{
    uint32_t ranks = shape_ranks(&settings->shape), own = word_group(split->words[settings->rank]);
    for (rank_id rank = 0; rank < ranks; rank++)
        split->partner[rank].rank = rank;
    qsort_r(split->partner, ranks, sizeof *split->partner, partner_compare, split->words);
    settings->group = settings->groups = 0;
    for (uint32_t index = 0, last = 0; index < ranks; index++) {
        uint32_t group = word_group(split->words[split->partner[index].rank]);
        settings->groups += group != last;
        settings->group += group != last && group < own;
        last = group;
        if (group == own)
            split->partner[split->count++] = split->partner[index];
    }
}

/* A group whose ranks are all on one host is a barrier of that host, and needs no store. */
static muster_code group_place(struct split *split, struct settings *settings)
{
    const struct segment *parent = &split->parent->member->segment;
    int32_t rank = 0, host_ranks = 0;
    partners_find(split, settings);
    for (uint32_t index = 0; index < split->count; index++) {
        struct partner *partner = &split->partner[index];
        bool is_here = rank_to_seat(parent, partner->rank) != NO_SEAT;
        partner->seat = is_here ? (seat_id)host_ranks++ : NO_SEAT;
        rank = partner->rank == settings->rank ? (int32_t)index : rank;
    }
    return host_ranks == (int32_t)split->count
               ? settings_place(settings, rank, host_ranks)
               : settings_place_across_hosts(settings, rank, (int32_t)split->count,
                                             (int32_t)split->partner[rank].seat, host_ranks);
}

/* Appends a suffix to the parent's name. No two barriers share an incarnation or a membership, so
 * the suffix alone is unique. The parent's name is only for people. */
static void group_name(struct settings *settings, const muster_barrier *parent, int32_t colour,
                       uint64_t generation)
{
    const struct member *m = parent->member;
    char suffix[80];
    snprintf(suffix, sizeof suffix, "/%d@%" PRIx64 ".%u.%" PRIu64, colour,
             m->segment.proxy ? m->segment.proxy->membership_id : m->connection.incarnation,
             parent->channel, generation);
    name_append(settings->name, suffix);
}

/* A rank that dies or closes between the split's wait and its open leaves no trace in the group's
 * segment, but only in the parent's. So its partners watch it in the parent, and tell the group.
 * This and the next give MUSTER_PENDING while there is more to wait for, MUSTER_OK once all have
 * opened, and MUSTER_E_BROKEN if one never will. */
static muster_code local_partners_look(const struct split *split, const struct segment *group)
{
    const struct segment *parent = &split->parent->member->segment;
    muster_code code = observe_all_opened(group) ? MUSTER_OK : MUSTER_PENDING;
    for (rank_id rank = 0; rank < split->count; rank++) {
        const struct partner *partner = &split->partner[rank];
        seat_id seat = partner->seat == NO_SEAT ? NO_SEAT : rank_to_seat(parent, partner->rank);
        enum seat_state state = seat == NO_SEAT ? SEAT_OPEN : observe_seat(parent, seat);
        if (state <= SEAT_OPEN)
            continue;
        if (group->cluster)
            seat_assign_rank(group, partner->seat, rank);
        if (segment_mark_gone(group, partner->seat,
                              state == SEAT_LEFT ? MUSTER_WIRE_LEFT : MUSTER_WIRE_LOST))
            code = MUSTER_E_BROKEN;
    }
    return code;
}

/* A rank that has finished its split may close the parent at once. But by then the store has told
 * it of all ranks, itself included. So a rank that is gone from the parent is absent only if a
 * heartbeat that was sent afterwards has not found it in the group. */
static muster_code remote_partners_look(struct split *split, const struct segment *group)
{
    const struct segment *parent = &split->parent->member->segment;
    if (observe_seat(group, shape_proxy_seat(&group->shape)) != SEAT_OPEN)
        return MUSTER_E_BROKEN;
    /* Pairs with the daemon's release store: the remote ranks are as new as this heartbeat. */
    uint64_t caught_up = __atomic_load_n(&group->proxy->caught_up_beat, __ATOMIC_ACQUIRE);
    muster_code code = MUSTER_OK;
    for (rank_id rank = 0; rank < split->count; rank++) {
        struct segment_remote_rank remote;
        remote_rank_read(group, rank, &remote);
        if (remote.state != MUSTER__SEAT__STATE__NEVER_JOINED)
            continue;
        code = MUSTER_PENDING;
        remote_rank_read(parent, split->partner[rank].rank, &remote);
        /* The flag publishes nothing, so relaxed is enough. */
        if (remote.state != MUSTER__SEAT__STATE__DEAD &&
            remote.state != MUSTER__SEAT__STATE__LEFT &&
            !__atomic_load_n(&parent->job_rank[split->partner[rank].rank].is_lost,
                             __ATOMIC_RELAXED))
            continue;
        if (split->gone_rank_plus_one != rank + 1) {
            split->gone_rank_plus_one = rank + 1;
            /* Keeps the load below after the look at the parent. It pairs with the system calls
             * that the daemon makes between counting a heartbeat and hearing more of the parent. */
            __atomic_thread_fence(__ATOMIC_ACQUIRE);
            split->gone_at_beat = __atomic_load_n(&group->proxy->beat, __ATOMIC_RELAXED);
        }
        if (caught_up <= split->gone_at_beat)
            return MUSTER_PENDING;
        remote.generation = remote.stamp = 0;
        remote_rank_write(group, rank, &remote);
        /* Pairs with the acquire load in the daemon's proxy_check_absent(). */
        __atomic_store_n(&group->proxy->absent_plus_one, rank + 1, __ATOMIC_RELEASE);
        return MUSTER_E_BROKEN;
    }
    return code;
}

/* Waits until the group's other ranks have opened it, or its first wait is bound to fail. */
static muster_code partners_await(struct split *split, const struct segment *group)
{
    muster_barrier *parent = split->parent;
    const struct member *m = parent->member;
    uint64_t until_ms = uptime_ms() + handle_timeout_ms(parent);
    for (uint64_t sleep_ns = 0;;) {
        muster_code code = local_partners_look(split, group);
        if (code == MUSTER_OK && group->cluster)
            code = remote_partners_look(split, group);
        if (code != MUSTER_PENDING || uptime_ms() > until_ms || verdict_is_set(group) ||
            verdict_is_set(&m->segment))
            return MUSTER_OK;
        if (barrier_takes_cancel(parent))
            return error_set(MUSTER_E_CANCELLED, "the split of %s/%s was cancelled",
                             m->settings.job, m->settings.name);
        clock_sleep(sleep_ns = barrier_before_sleep(parent, WAIT_POLICY_UNKNOWN, sleep_ns));
    }
}

static muster_code split_run(struct split *split, int32_t colour, int32_t key,
                             muster_barrier **group)
{
    muster_barrier *parent = split->parent;
    muster_result result;
    muster_code code = words_for_split(parent, word_make(colour, key), split->words, &result);
    if (code != MUSTER_OK || colour == MUSTER_NO_GROUP)
        return code;

    struct settings settings = member_settings(parent->member);
    settings.after_incarnation = 0;
    settings.expects_daemon = settings.shape.job_ranks != 0;
    settings.family = (struct family){ 0 }; /* The group's name is unique, so it needs no family. */
    settings.shape.first_generation = 1;
    group_name(&settings, parent, colour, result.generation);
    code = group_place(split, &settings);
    if (code == MUSTER_OK)
        code = member_open_like(parent->member, &settings, group);
    if (code != MUSTER_OK)
        return code;
    /* The count lets the daemon break the group if the store is lost. It publishes nothing. */
    const struct segment *s = &(*group)->member->segment;
    if (s->proxy)
        __atomic_add_fetch(&s->proxy->splits_waiting, 1, __ATOMIC_RELAXED);
    code = partners_await(split, s);
    if (s->proxy)
        __atomic_sub_fetch(&s->proxy->splits_waiting, 1, __ATOMIC_RELAXED);
    return code;
}

muster_code muster_split(muster_barrier *barrier, int32_t colour, int32_t key,
                         muster_barrier **group)
{
    if (!group)
        return error_set_no_place("barrier");
    *group = NULL;
    if (colour < MUSTER_NO_GROUP)
        return error_set(MUSTER_E_INVALID,
                         "colour %d is negative; use 0 or more, or MUSTER_NO_GROUP", colour);
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    uint32_t ranks = shape_ranks(&barrier->member->settings.shape);
    struct split split = { .parent = barrier,
                           .words = calloc(ranks, sizeof *split.words),
                           .partner = calloc(ranks, sizeof *split.partner) };
    if (split.words && split.partner)
        code = split_run(&split, colour, key, group);
    else
        code = error_set_exhausted("split a barrier", ENOMEM);
    free(split.words);
    free(split.partner);
    if (code != MUSTER_OK) {
        muster_close(*group);
        *group = NULL;
    }
    return code;
}
