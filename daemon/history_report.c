#include "daemon/history_report.h"

#include <stdlib.h>
#include <sys/param.h>

/* The message and all that it points to lie in one block, which is handed out piece by piece. */
static void *take(char **next, size_t count, size_t each)
{
    void *piece = *next;
    *next += roundup(count * each, sizeof(uint64_t));
    return piece;
}

static uint32_t site_index(const struct ring *sites, uint64_t number)
{
    return ring_item(sites, number) ? (uint32_t)(number - (sites->pushed - ring_count(sites))) : 0;
}

/* Of the newest `count` items, the one at this place. */
static void *newest(const struct ring *ring, size_t count, size_t place)
{
    return ring_item(ring, ring->pushed - count + place + 1);
}

static void sites_describe(const struct ring *sites, Muster__History *out, char **next)
{
    out->n_sites = ring_count(sites);
    out->sites = take(next, out->n_sites, sizeof(void *));
    for (size_t i = 0; i < out->n_sites; i++) {
        struct history_site *site = newest(sites, out->n_sites, i);
        out->sites[i] = take(next, 1, sizeof(Muster__Site));
        muster__site__init(out->sites[i]);
        out->sites[i]->label = site->text.label;
        out->sites[i]->file = site->text.file;
        out->sites[i]->line = site->text.line;
    }
}

static void marks_describe(const struct history *history, const struct history_seat *own,
                           size_t most, Muster__Track *out, char **next)
{
    out->mark_count = own->marks.pushed + own->marks_lost;
    out->lost_mark_count = own->marks_lost;
    out->n_marks = MIN(most, ring_count(&own->marks));
    out->marks = take(next, out->n_marks, sizeof(void *));
    for (size_t i = 0; i < out->n_marks; i++) {
        const struct history_mark *kept = newest(&own->marks, out->n_marks, i);
        Muster__Mark *mark = out->marks[i] = take(next, 1, sizeof *mark);
        muster__mark__init(mark);
        mark->stamp = kept->event.stamp;
        mark->time_ns = kept->event.time_ns;
        mark->site = site_index(&history->sites, kept->event.site);
        mark->number = kept->number;
        mark->occurrence = kept->occurrence;
        mark->clock_error_us = kept->clock_error_us;
        mark->is_from_gpu = kept->source == SEGMENT_MARKS_OF_GPU;
    }
}

static Muster__Track *track_describe(const struct history *history, seat_id seat, size_t rows,
                                     char **next)
{
    Muster__Track *out = take(next, 1, sizeof *out);
    muster__track__init(out);
    out->n_stamps = out->n_times_ns = out->n_sites = rows;
    out->stamps = take(next, rows, sizeof *out->stamps);
    out->times_ns = take(next, rows, sizeof *out->times_ns);
    out->sites = take(next, rows, sizeof *out->sites);
    out->n_clock_errors_us = history->clock ? rows : 0;
    out->clock_errors_us = take(next, out->n_clock_errors_us, sizeof *out->clock_errors_us);
    for (size_t i = 0; i < rows; i++) {
        const struct history_row *row = newest(&history->rows, rows, i);
        if (history->clock)
            out->clock_errors_us[i] = row->clock_error_us;
        out->stamps[i] = row->arrival[seat].stamp;
        out->times_ns[i] = row->arrival[seat].time_ns;
        out->sites[i] = site_index(&history->sites, row->arrival[seat].site);
    }
    return out;
}

static size_t block_size(const struct history *history, size_t rows, size_t most)
{
    size_t columns = 2 + (history->clock ? 4 : 3) * (size_t)history->seats;
    size_t size = sizeof(Muster__History) + columns * rows * sizeof(uint64_t) +
                  ring_count(&history->sites) * (sizeof(void *) + sizeof(Muster__Site));
    for (seat_id seat = 0; seat < history->seats; seat++) {
        size_t marks = MIN(most, ring_count(&history->seat[seat].marks));
        size += sizeof(void *) + sizeof(Muster__Track) +
                marks * (sizeof(void *) + sizeof(Muster__Mark));
    }
    return size;
}

Muster__History *history_report(const struct history *history, size_t most)
{
    size_t rows = MIN(most, ring_count(&history->rows));
    char *next = malloc(block_size(history, rows, most));
    if (!next)
        return NULL;
    Muster__History *out = take(&next, 1, sizeof *out);
    muster__history__init(out);
    out->complete_count = history->rows.pushed + history->lost;
    out->lost_count = history->lost;
    out->n_generations = out->n_channels = rows;
    out->generations = take(&next, rows, sizeof *out->generations);
    out->channels = take(&next, rows, sizeof *out->channels);
    for (size_t i = 0; i < rows; i++) {
        const struct history_row *row = newest(&history->rows, rows, i);
        out->generations[i] = row->generation;
        out->channels[i] = row->channel;
    }
    sites_describe(&history->sites, out, &next);
    out->n_tracks = history->seats;
    out->tracks = take(&next, out->n_tracks, sizeof(void *));
    for (seat_id seat = 0; seat < history->seats; seat++) {
        out->tracks[seat] = track_describe(history, seat, rows, &next);
        marks_describe(history, &history->seat[seat], most, out->tracks[seat], &next);
    }
    return out;
}
