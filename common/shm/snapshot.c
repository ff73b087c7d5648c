#include <string.h>

#include "common/shm/shm.h"

/* All of this only shapes reports, and no wait depends on it. So every access is relaxed. */

uint32_t abroad_job_rank(const struct segment *s, uint32_t seat)
{
    if (!s->abroad)
        return seat;
    if (seat >= abroad_envoy(&s->shape))
        return LIMIT_JOB_RANKS;
    uint32_t rank = __atomic_load_n(&s->abroad->job_rank_after[seat], __ATOMIC_RELAXED) - 1;
    return rank < s->shape.job_ranks ? rank : LIMIT_JOB_RANKS;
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

struct job_set abroad_job_set(const struct segment *s, const struct rank_set *seats)
{
    struct job_set ranks = { 0 };
    RANK_SET_FOR_EACH (seat, seats) {
        uint32_t rank = abroad_job_rank(s, seat);
        if (rank < LIMIT_JOB_RANKS)
            job_set_put(&ranks, rank, true);
    }
    return ranks;
}

uint64_t abroad_far_generation(const struct segment *s, uint32_t job_rank)
{
    return __atomic_load_n(&s->far[job_rank].generation, __ATOMIC_RELAXED);
}

void abroad_copy_out(void *to, const void *shared, size_t size)
{
    for (size_t i = 0; i < size / sizeof(uint64_t); i++) {
        uint64_t word = __atomic_load_n((const uint64_t *)shared + i, __ATOMIC_RELAXED);
        memcpy((char *)to + i * sizeof word, &word, sizeof word);
    }
}

void abroad_copy_in(void *shared, const void *from, size_t size)
{
    for (size_t i = 0; i < size / sizeof(uint64_t); i++) {
        uint64_t word;
        memcpy(&word, (const char *)from + i * sizeof word, sizeof word);
        __atomic_store_n((uint64_t *)shared + i, word, __ATOMIC_RELAXED);
    }
}

void abroad_rank_read(const struct segment *s, uint32_t job_rank, struct segment_far_rank *out)
{
    abroad_copy_out(out, &s->far[job_rank], sizeof *out);
    out->host[sizeof out->host - 1] = '\0';
}

void abroad_rank_write(const struct segment *s, uint32_t job_rank,
                       const struct segment_far_rank *far)
{
    abroad_copy_in(&s->far[job_rank], far, sizeof *far);
}

/* Where each of the job's ranks is looked up. */
struct directory {
    const struct segment *segment;
    struct job_set near;
    struct sighting release;
};

static struct directory directory_of(const struct segment *s)
{
    struct rank_set seats = rank_set_full(abroad_envoy(&s->shape));
    return (struct directory){ s, abroad_job_set(s, &seats),
                               observe_latest(s, 0, abroad_envoy(&s->shape)) };
}

/* A release is newer than the last heartbeat, and then stands in for the rank's own stamp. */
static struct sighting latest_of(const struct directory *directory, uint32_t job_rank)
{
    const struct segment *s = directory->segment;
    uint32_t seat =
        job_set_has(&directory->near, job_rank) ? abroad_seat(s, job_rank) : LIMIT_RANKS;
    if (seat < LIMIT_RANKS) {
        struct sighting latest = observe_latest(s, 0, seat);
        observe_arrival(s, 0, seat, latest.number, &latest); /* For its time. */
        return latest;
    }
    uint64_t generation = abroad_far_generation(s, job_rank);
    uint64_t stamp = __atomic_load_n(&s->far[job_rank].stamp, __ATOMIC_RELAXED);
    struct sighting heard = { .number = generation,
                              .stamp = stamp & MUSTER_WIRE_STAMP_MASK,
                              .drops = (stamp & MUSTER_WIRE_DROPS) != 0 };
    return heard.drops || heard.number >= directory->release.number ? heard : directory->release;
}

struct job_set abroad_missing(const struct segment *s, uint64_t generation)
{
    struct directory directory = directory_of(s);
    struct job_set missing = { 0 };
    for (uint32_t rank = 0; rank < s->shape.job_ranks; rank++) {
        struct sighting latest = latest_of(&directory, rank);
        job_set_put(&missing, rank, !latest.drops && latest.number < generation);
    }
    return missing;
}

static void hosts_snapshot(const struct segment *s, struct job_snapshot *out,
                           struct sighting *arrival)
{
    struct directory directory = directory_of(s);
    const struct sighting *release = &directory.release;
    *out = (struct job_snapshot){ .generation = release->number };
    for (uint32_t rank = 0; rank < s->shape.job_ranks; rank++)
        if (latest_of(&directory, rank).number > release->number)
            out->generation = release->number + 1;
    for (uint32_t rank = 0; rank < s->shape.job_ranks; rank++) {
        struct sighting latest = latest_of(&directory, rank);
        bool is_behind = latest.number < out->generation || !latest.stamp;
        job_set_put(&out->members, rank, !is_behind || !latest.drops);
        job_set_put(&out->missing, rank, is_behind && !latest.drops);
        if (arrival)
            arrival[rank] = is_behind ? (struct sighting){ 0 } : latest;
    }
    out->is_complete = release->stamp && out->generation == release->number;
}

void abroad_snapshot(const struct segment *s, const struct snapshot *here, struct job_snapshot *out,
                     struct sighting *arrival)
{
    if (s->abroad) {
        hosts_snapshot(s, out, arrival);
        return;
    }
    *out = (struct job_snapshot){ here->generation, abroad_job_set(s, &here->members),
                                  abroad_job_set(s, &here->missing), here->is_complete };
    if (arrival)
        memcpy(arrival, here->arrival, s->shape.ranks * sizeof *arrival);
}
