/* Merges the hosts' parts into a barrier's description, so that it reads like that of a barrier on
 * one host. All times are then by the clock of the host that described the barrier. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/analysis.h"

/* A time by the describing host's clock, or 0, and the bound on its error. */
struct bounded_time {
    uint64_t ns, error_ns;
};

/* Converts a time from the clock of the part's host to that of the host that described the
 * barrier. */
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

/* Of two times, the one whose latest possible value is earlier. */
static struct bounded_time earlier(struct bounded_time a, struct bounded_time b)
{
    return !b.ns || (a.ns && a.ns + a.error_ns <= b.ns + b.error_ns) ? a : b;
}

/* Replaces the barrier's Seat for one rank with the part's. In a broken barrier, the rank keeps the
 * state and the last call site that it had at the break. */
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

/* Takes ranks that have arrived off the list of missing ones. The daemon made that list from each
 * host's last heartbeat, and the parts are newer. */
static void missing_update(Muster__Generation *current)
{
    size_t kept = 0;
    for (size_t i = 0; i < current->n_missing; i++)
        if (!current->arrivals[current->missing[i]]->stamp)
            current->missing[kept++] = current->missing[i];
    current->n_missing = kept;
}

/* Returns when the first rank of any host began the current wait, and sets waited_ms from that.
 * Makes the barrier late if any host finds it late. */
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
    *list = reallocate(*list, *count + more_count, sizeof **list);
    for (size_t i = 0; i < more_count; i++)
        (*list)[(*count)++] = more[i];
}

/* Merges the hosts' Stalls into the barrier's, and returns when the stall began. Each host lists
 * only its own ranks as waiting or enqueued, and a host whose ranks were all missing has no
 * Stall. */
static struct bounded_time stall_merge(Muster__Barrier *barrier, const struct parts *parts)
{
    const Muster__Stall *own = barrier->stall;
    Muster__Stall *all = allocate(1, sizeof *all);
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

/* The history */

#define NO_ROW SIZE_MAX

static size_t row_find(const Muster__History *history, uint64_t generation)
{
    size_t low = 0, high = history->n_generations;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (history->generations[middle] < generation)
            low = middle + 1;
        else
            high = middle;
    }
    return low < history->n_generations && history->generations[low] == generation ? low : NO_ROW;
}

/* The history of the first host whose ranks have not all dropped, or else of the host whose ranks
 * dropped last. NULL if no part has a history. */
static const Muster__History *longest_history(const struct parts *parts)
{
    const Muster__Part *best = NULL;
    for (size_t i = 0; i < parts->count; i++) {
        const Muster__Part *part = parts->all[i];
        if (part->history && (!best || (best->dropped_at && (!part->dropped_at ||
                                                             part->dropped_at > best->dropped_at))))
            best = part;
    }
    return best ? best->history : NULL;
}

/* Whether every host that has rows, and had not yet dropped out, has a row for the generation.
 * Hosts copy their journals at different moments, and so may have lost different generations. */
static bool all_have(const struct parts *parts, uint64_t generation)
{
    for (size_t i = 0; i < parts->count; i++) {
        const Muster__Part *part = parts->all[i];
        if (part->history && part->history->n_generations &&
            (!part->dropped_at || generation <= part->dropped_at) &&
            row_find(part->history, generation) == NO_ROW)
            return false;
    }
    return true;
}

/* Gives `merged` those of the newest `most` rows of `longest` that all hosts have. A generation
 * that is left out between two kept ones counts as lost. */
static void rows_choose(Muster__History *merged, const Muster__History *longest,
                        const struct parts *parts, size_t most)
{
    size_t rows = MIN(longest->n_generations, most);
    merged->generations = allocate(rows, sizeof *merged->generations);
    merged->releases = allocate(rows, sizeof *merged->releases);
    merged->channels = allocate(rows, sizeof *merged->channels);
    merged->complete_count = longest->complete_count;
    merged->lost_count = longest->lost_count;
    size_t kept = 0, gap = 0;
    for (size_t row = longest->n_generations - rows; row < longest->n_generations; row++) {
        if (!all_have(parts, longest->generations[row])) {
            gap += kept != 0;
            continue;
        }
        merged->lost_count += gap;
        gap = 0;
        merged->generations[kept] = longest->generations[row];
        merged->releases[kept++] = longest->releases[row];
    }
    merged->n_generations = merged->n_releases = merged->n_channels = kept;
}

static Muster__Track *track_new(size_t rows)
{
    Muster__Track *track = allocate(1, sizeof *track);
    muster__track__init(track);
    track->n_stamps = track->n_times_ns = track->n_sites = track->n_clock_errors_us = rows;
    track->stamps = allocate(rows, sizeof *track->stamps);
    track->times_ns = allocate(rows, sizeof *track->times_ns);
    track->sites = allocate(rows, sizeof *track->sites);
    track->clock_errors_us = allocate(rows, sizeof *track->clock_errors_us);
    return track;
}

/* What turns one part's times and site numbers into those of the merged history. */
struct shift {
    uint64_t time_ns;
    size_t sites_before, sites;
};

static uint64_t time_shifted(const struct shift *shift, uint64_t time_ns)
{
    return time_ns ? time_ns + shift->time_ns : 0;
}

static uint32_t site_shifted(const struct shift *shift, uint32_t site)
{
    return site && site <= shift->sites ? (uint32_t)(shift->sites_before + site) : 0;
}

static void marks_merge(Muster__Track *to, Muster__Track *from, const struct shift *shift,
                        size_t most)
{
    to->mark_count = from->mark_count;
    to->lost_mark_count = from->lost_mark_count;
    to->n_marks = MIN(from->n_marks, most);
    to->marks = allocate(to->n_marks, sizeof(void *));
    from->n_marks -= to->n_marks;
    for (size_t i = 0; i < to->n_marks; i++) {
        Muster__Mark *mark = to->marks[i] = from->marks[from->n_marks + i];
        mark->time_ns = time_shifted(shift, mark->time_ns);
        mark->site = site_shifted(shift, mark->site);
    }
}

static void part_history_merge(Muster__History *merged, Muster__Part *part, uint64_t offset_ns,
                               size_t marks)
{
    Muster__History *own = part->history;
    struct shift shift = { offset_ns, merged->n_sites, own->n_sites };
    merged->sites = reallocate(merged->sites, merged->n_sites + own->n_sites, sizeof(void *));
    for (size_t i = 0; i < own->n_sites; i++)
        merged->sites[merged->n_sites++] = own->sites[i];
    own->n_sites = 0;

    for (size_t row = 0; row < merged->n_generations; row++) {
        size_t found = row_find(own, merged->generations[row]);
        for (size_t i = 0; i < part->n_ranks && found != NO_ROW; i++) {
            const Muster__Track *from = own->tracks[i];
            Muster__Track *to = merged->tracks[part->ranks[i]];
            to->stamps[row] = from->stamps[found];
            to->times_ns[row] = time_shifted(&shift, from->times_ns[found]);
            to->sites[row] = site_shifted(&shift, from->sites[found]);
            to->clock_errors_us[row] = from->clock_errors_us[found];
        }
    }
    for (size_t i = 0; i < part->n_ranks; i++)
        marks_merge(merged->tracks[part->ranks[i]], own->tracks[i], &shift, marks);
}

void parts_merge_history(Muster__Barrier *barrier, struct parts *parts,
                         const Muster__Canvass *asked)
{
    const Muster__History *longest = longest_history(parts);
    if (!longest || barrier->history)
        return;
    Muster__History *merged = barrier->history = allocate(1, sizeof *merged);
    muster__history__init(merged);
    rows_choose(merged, longest, parts, asked->generations);
    merged->n_tracks = barrier->n_seats;
    merged->tracks = allocate(merged->n_tracks, sizeof(void *));
    for (rank_id rank = 0; rank < merged->n_tracks; rank++)
        merged->tracks[rank] = track_new(merged->n_generations);
    for (size_t i = 0; i < parts->count; i++)
        if (parts->all[i]->history)
            part_history_merge(merged, parts->all[i], (uint64_t)barrier->part->clock_offset_ns,
                               asked->marks);
}
