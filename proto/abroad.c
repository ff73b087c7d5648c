#include "proto/abroad.h"

#include <string.h>

/* All of this only shapes reports, and no wait depends on it. So every access is relaxed. */

uint32_t abroad_job_rank(const struct segment *s, uint32_t seat)
{
    if (!s->abroad)
        return seat;
    if (seat >= abroad_envoy(&s->shape))
        return LIMIT_RANKS;
    uint32_t rank = __atomic_load_n(&s->abroad->job_rank_after[seat], __ATOMIC_RELAXED) - 1;
    return rank < s->shape.job_ranks ? rank : LIMIT_RANKS;
}

void abroad_seat_write(const struct segment *s, uint32_t seat, uint32_t job_rank)
{
    __atomic_store_n(&s->abroad->job_rank_after[seat], job_rank + 1, __ATOMIC_RELAXED);
}

uint32_t abroad_seat(const struct segment *s, uint32_t job_rank)
{
    for (uint32_t seat = 0; seat < abroad_host_ranks(&s->shape); seat++)
        if (abroad_job_rank(s, seat) == job_rank)
            return seat;
    return LIMIT_RANKS;
}

struct rank_set abroad_job_set(const struct segment *s, const struct rank_set *seats)
{
    struct rank_set ranks = { 0 };
    RANK_SET_FOR_EACH (seat, seats) {
        uint32_t rank = abroad_job_rank(s, seat);
        if (rank < LIMIT_RANKS)
            rank_set_add(&ranks, rank);
    }
    return ranks;
}

void abroad_rank_read(const struct segment *s, uint32_t job_rank, struct segment_far_rank *out)
{
    const uint64_t *from = (const uint64_t *)&s->abroad->rank[job_rank];
    for (size_t i = 0; i < sizeof *out / sizeof *from; i++) {
        uint64_t word = __atomic_load_n(&from[i], __ATOMIC_RELAXED);
        memcpy((char *)out + i * sizeof word, &word, sizeof word);
    }
    out->host[sizeof out->host - 1] = '\0';
}

void abroad_rank_write(const struct segment *s, uint32_t job_rank,
                       const struct segment_far_rank *far)
{
    uint64_t *to = (uint64_t *)&s->abroad->rank[job_rank];
    for (size_t i = 0; i < sizeof *far / sizeof *to; i++) {
        uint64_t word;
        memcpy(&word, (const char *)far + i * sizeof word, sizeof word);
        __atomic_store_n(&to[i], word, __ATOMIC_RELAXED);
    }
}

/* A release is newer than the last heartbeat, and then stands in for the rank's own stamp. */
static struct sighting latest_of(const struct segment *s, uint32_t job_rank,
                                 const struct sighting *release)
{
    uint32_t seat = abroad_seat(s, job_rank);
    if (seat < LIMIT_RANKS) {
        struct sighting latest = observe_latest(s, 0, seat);
        observe_arrival(s, 0, seat, latest.number, &latest); /* For its time. */
        return latest;
    }
    struct segment_far_rank far;
    abroad_rank_read(s, job_rank, &far);
    struct sighting heard = { .number = far.generation,
                              .stamp = far.stamp & MUSTER_WIRE_STAMP_MASK,
                              .drops = (far.stamp & MUSTER_WIRE_DROPS) != 0 };
    return heard.drops || heard.number >= release->number ? heard : *release;
}

struct rank_set abroad_missing(const struct segment *s, uint64_t generation)
{
    struct sighting release = observe_latest(s, 0, abroad_envoy(&s->shape));
    struct rank_set missing = { 0 };
    for (uint32_t rank = 0; rank < s->shape.job_ranks; rank++) {
        struct sighting latest = latest_of(s, rank, &release);
        if (!latest.drops && latest.number < generation)
            rank_set_add(&missing, rank);
    }
    return missing;
}

void abroad_snapshot(const struct segment *s, struct snapshot *out)
{
    struct sighting release = observe_latest(s, 0, abroad_envoy(&s->shape));
    out->generation = release.number;
    out->members = out->missing = (struct rank_set){ 0 };
    for (uint32_t rank = 0; rank < s->shape.job_ranks; rank++) {
        out->arrival[rank] = latest_of(s, rank, &release);
        if (out->arrival[rank].number > release.number)
            out->generation = release.number + 1;
    }
    for (uint32_t rank = 0; rank < s->shape.job_ranks; rank++) {
        struct sighting *arrival = &out->arrival[rank];
        bool is_behind = arrival->number < out->generation || !arrival->stamp;
        if (!is_behind || !arrival->drops)
            rank_set_add(&out->members, rank);
        if (is_behind && !arrival->drops)
            rank_set_add(&out->missing, rank);
        if (is_behind)
            *arrival = (struct sighting){ 0 };
    }
    out->is_complete = release.stamp && out->generation == release.number;
}
