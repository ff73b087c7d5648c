/* Who has arrived at a generation and who is missing, on this host and in the whole job. */
#include <string.h>

#include "common/shm/shm.h"

#define SNAPSHOT_TRIES 8 /* Ranks at full speed can overwrite what is being read. */

/* The generation that someone waits at, or else the last complete one. */
static uint64_t generation_at_hand(const struct event *latest, uint32_t seats)
{
    uint64_t lowest = UINT64_MAX;
    uint64_t highest = 0;
    for (seat_id seat = 0; seat < seats; seat++) {
        if (!latest[seat].drops && latest[seat].number < lowest)
            lowest = latest[seat].number;
        if (latest[seat].number > highest)
            highest = latest[seat].number;
    }
    return highest > lowest ? lowest + 1 : highest;
}

/* Ranks keep running while their seats are read. So this picks a generation first, and then looks
 * up each seat's arrival at it. False if an arrival was overwritten before it could be read. */
static bool snapshot_try(const struct segment *s, uint32_t channel, struct snapshot *out)
{
    uint32_t seats = s->shape.seats;
    bool is_whole = true;
    for (seat_id seat = 0; seat < seats; seat++)
        out->arrival[seat] = observe_latest(s, channel, seat);
    out->generation = generation_at_hand(out->arrival, seats);
    out->members = out->missing = (struct seat_set){ 0 };

    for (seat_id seat = 0; seat < seats; seat++) {
        struct event latest = out->arrival[seat];
        out->arrival[seat] = (struct event){ 0 };
        if (latest.drops && latest.number < out->generation)
            continue;
        seat_set_add(&out->members, seat);
        if (observe_arrival(s, channel, seat, out->generation, &out->arrival[seat]))
            continue;
        seat_set_add(&out->missing, seat);
        latest = observe_latest(s, channel, seat);
        if (latest.stamp && latest.number >= out->generation)
            is_whole = false;
    }
    out->is_complete = seat_set_is_empty(&out->missing);
    return is_whole;
}

void snapshot_take(const struct segment *s, uint32_t channel, struct snapshot *out)
{
    for (int tries = 0; tries < SNAPSHOT_TRIES; tries++)
        if (snapshot_try(s, channel, out))
            return;
}

bool snapshot_take_with_joining(const struct segment *s, uint32_t channel, struct snapshot *out)
{
    snapshot_take(s, channel, out);
    if (out->is_complete)
        return false;
    if (channel == 0 && out->generation <= s->shape.first_generation) {
        struct seat_set joining = observe_joining(s);
        SEAT_SET_FOR_EACH (seat, &joining) {
            out->generation = s->shape.first_generation;
            seat_set_remove(&out->missing, seat);
        }
    }
    return out->generation >= s->shape.first_generation;
}

/* Only reports depend on the remote ranks, and no wait does, so their accesses are relaxed. */
uint64_t remote_rank_generation(const struct segment *s, rank_id rank)
{
    return __atomic_load_n(&s->remote[rank].generation, __ATOMIC_RELAXED);
}

void remote_rank_read(const struct segment *s, rank_id rank, struct segment_remote_rank *out)
{
    shm_copy_out(out, &s->remote[rank], sizeof *out);
    out->host[sizeof out->host - 1] = '\0';
}

void remote_rank_write(const struct segment *s, rank_id rank,
                       const struct segment_remote_rank *remote)
{
    shm_copy_in(&s->remote[rank], remote, sizeof *remote);
}

/* What latest_of() needs to find the newest arrival of any rank of a barrier that spans hosts. */
struct directory {
    const struct segment *segment;
    struct rank_set local;
    struct event release;
};

static struct directory directory_of(const struct segment *s)
{
    struct seat_set seats = seat_set_full(shape_proxy_seat(&s->shape));
    return (struct directory){ s, seats_to_ranks(s, &seats),
                               observe_latest(s, 0, shape_proxy_seat(&s->shape)) };
}

/* A rank's newest arrival. If a remote rank's heartbeat is behind the last release, the rank must
 * have arrived there since, so the release stands in for its arrival. */
static struct event latest_of(const struct directory *directory, rank_id rank)
{
    const struct segment *s = directory->segment;
    seat_id seat = rank_set_has(&directory->local, rank) ? rank_to_seat(s, rank) : NO_SEAT;
    if (seat < NO_SEAT) {
        struct event latest = observe_latest(s, 0, seat);
        observe_arrival(s, 0, seat, latest.number, &latest); /* Adds the journal's time_ns. */
        return latest;
    }
    uint64_t generation = remote_rank_generation(s, rank);
    uint64_t stamp = __atomic_load_n(&s->remote[rank].stamp, __ATOMIC_RELAXED);
    struct event reported = { .number = generation,
                              .stamp = stamp & MUSTER_WIRE_STAMP_MASK,
                              .drops = (stamp & MUSTER_WIRE_DROPS) != 0 };
    return reported.drops || reported.number >= directory->release.number ? reported
                                                                          : directory->release;
}

static bool has_arrived(struct event latest, uint64_t generation)
{
    return latest.stamp && latest.number >= generation;
}

struct rank_set snapshot_missing(const struct segment *s, uint64_t generation,
                                 const struct seat_set *seats)
{
    if (!s->cluster)
        return seats_to_ranks(s, seats);
    struct directory directory = directory_of(s);
    struct rank_set missing = { 0 };
    for (rank_id rank = 0; rank < s->shape.job_ranks; rank++) {
        struct event latest = latest_of(&directory, rank);
        rank_set_put(&missing, rank, !has_arrived(latest, generation) && !latest.drops);
    }
    for (seat_id seat = 0; seats && seat < shape_local_seats(&s->shape); seat++) {
        rank_id rank = seat_to_rank(s, seat);
        if (rank < NO_RANK)
            rank_set_put(&missing, rank, seat_set_has(seats, seat));
    }
    return missing;
}

static void hosts_snapshot(const struct segment *s, struct job_snapshot *out, struct event *arrival)
{
    struct directory directory = directory_of(s);
    const struct event *release = &directory.release;
    *out = (struct job_snapshot){ .generation = release->number };
    for (rank_id rank = 0; rank < s->shape.job_ranks; rank++)
        if (latest_of(&directory, rank).number > release->number)
            out->generation = release->number + 1;
    for (rank_id rank = 0; rank < s->shape.job_ranks; rank++) {
        struct event latest = latest_of(&directory, rank);
        bool is_behind = !has_arrived(latest, out->generation);
        rank_set_put(&out->members, rank, !is_behind || !latest.drops);
        rank_set_put(&out->missing, rank, is_behind && !latest.drops);
        if (arrival)
            arrival[rank] = is_behind ? (struct event){ 0 } : latest;
    }
    out->is_complete = release->stamp && out->generation == release->number;
}

void snapshot_job(const struct segment *s, const struct snapshot *local, struct job_snapshot *out,
                  struct event *arrival)
{
    if (s->cluster) {
        hosts_snapshot(s, out, arrival);
        return;
    }
    *out = (struct job_snapshot){ local->generation, seats_to_ranks(s, &local->members),
                                  seats_to_ranks(s, &local->missing), local->is_complete };
    if (arrival)
        memcpy(arrival, local->arrival, s->shape.seats * sizeof *arrival);
}
