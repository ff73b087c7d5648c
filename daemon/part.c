#include "daemon/part.h"

#include <stdlib.h>
#include <sys/param.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/cluster/cluster.h"

struct block {
    Muster__Part part; /* First, so that freeing it frees all. */
    uint32_t ranks[LIMIT_SEATS];
    Muster__Seat *seats[LIMIT_SEATS];
    Muster__Arrival *arrivals[LIMIT_SEATS];
    Muster__Seat seat[]; /* [this host's ranks] */
};

/* The barrier's seat has the host's clock mixed in, which a part tells apart. */
static Muster__Seat seat_of(const struct barrier *barrier, seat_id seat, Muster__Seat described)
{
    struct segment_profile profile = { 0 };
    if (described.process)
        observe_profile(&barrier->segment, seat, &profile);
    described.clock_error_ns = profile.clock_error_ns;
    described.clock_skew_ns = barrier->seat[seat].clock_skew_ns;
    described.host = (char *)protobuf_c_empty_string;
    return described;
}

static uint64_t dropped_at(const struct barrier *barrier)
{
    uint64_t generation = 0;
    for (seat_id seat = 0; seat < shape_local_seats(&barrier->shape); seat++) {
        struct event latest = observe_latest(&barrier->segment, 0, seat);
        if (!latest.drops)
            return 0;
        generation = MAX(generation, latest.number);
    }
    return generation;
}

Muster__Part *part_new(const struct barrier *barrier, const Muster__Barrier *whole,
                       Muster__History *history)
{
    uint32_t seats = shape_local_seats(&barrier->shape);
    struct block *block = malloc(sizeof *block + seats * sizeof *block->seat);
    if (!block)
        return NULL;
    Muster__Part *part = &block->part;
    muster__part__init(part);
    size_t count = 0;
    for (seat_id seat = 0; seat < seats; seat++) {
        rank_id rank = seat_to_rank(&barrier->segment, seat);
        if (rank >= whole->n_seats)
            continue;
        block->ranks[count] = rank;
        block->seat[count] = seat_of(barrier, seat, *whole->seats[rank]);
        block->seats[count] = &block->seat[count];
        block->arrivals[count] = whole->current->arrivals[rank];
        if (history)
            history->tracks[count] = history->tracks[seat];
        count++;
    }
    if (history) {
        /* The envoy is no rank. It arrives with the job's release. */
        history->releases = history->tracks[shape_proxy_seat(&barrier->shape)]->stamps;
        history->n_releases = history->n_generations;
        history->n_tracks = count;
    }
    part->party = barrier->clock.party;
    part->host = (char *)cluster_host_name();
    part->clock_offset_ns = barrier->clock.offset_ns;
    part->clock_error_us = clock_offset_error_us(&barrier->clock, whole->described_ns);
    part->ranks = block->ranks;
    part->seats = block->seats;
    part->arrivals = block->arrivals;
    part->n_ranks = part->n_seats = part->n_arrivals = count;
    part->generation = whole->current->generation;
    if (barrier->channel[0].generation == part->generation && part->generation)
        part->waiting_since_ns = whole->described_ns - whole->current->waited_ms * NS_PER_MS;
    part->is_late = whole->state == MUSTER__BARRIER__STATE__LATE;
    part->dropped_at = dropped_at(barrier);
    part->stall = whole->stall;
    part->history = history;
    return part;
}

static Muster__Track track_cut(Muster__Track track, size_t first, size_t rows, size_t marks)
{
    if (rows) {
        track.stamps += first;
        track.times_ns += first;
        track.sites += first;
        track.clock_errors_us += first;
    }
    track.n_stamps = track.n_times_ns = track.n_sites = track.n_clock_errors_us = rows;
    if (track.n_marks > marks) {
        track.marks += track.n_marks - marks;
        track.n_marks = marks;
    }
    return track;
}

static uint8_t *packed(const Muster__Part *part, size_t *size)
{
    *size = muster__part__get_packed_size(part);
    uint8_t *bytes = malloc(*size + 1);
    if (bytes)
        muster__part__pack(part, bytes);
    return bytes;
}

uint8_t *part_pack(const Muster__Part *part, const Muster__Canvass *asked, size_t *size)
{
    Muster__Part cut = *part;
    cut.history = NULL;
    if (!part->history || !asked->generations)
        return packed(&cut, size);

    Muster__History history = *part->history;
    size_t end = history.n_generations;
    while (end && asked->until_generation && history.generations[end - 1] > asked->until_generation)
        end--;
    size_t rows = MIN(end, asked->generations), first = end - rows;
    if (rows) {
        history.generations += first;
        history.channels += first;
        history.releases += first;
    }
    history.n_generations = history.n_channels = history.n_releases = rows;
    Muster__Track track[LIMIT_SEATS];
    Muster__Track *tracks[LIMIT_SEATS];
    for (size_t i = 0; i < history.n_tracks; i++) {
        track[i] = track_cut(*history.tracks[i], first, rows, asked->marks);
        tracks[i] = &track[i];
    }
    history.tracks = tracks;
    cut.history = &history;
    return packed(&cut, size);
}
