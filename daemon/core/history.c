/* Copies a barrier's generations and marks out of its segment, and turns them into a History
 * message. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/util/hash.h"
#include "daemon/core/history.h"

/* Returns the place for a new item. In a full ring that is the oldest item's. NULL: out of
 * memory. */
static void *ring_push(struct ring *ring)
{
    if (ring->pushed == ring->room && ring->room < ring->capacity) {
        size_t room = MIN(4 * ring->room + 4, ring->capacity);
        char *items = reallocarray(ring->items, room, ring->item_size);
        if (!items)
            return NULL;
        ring->items = items;
        ring->room = room;
    }
    return ring_item(ring, ++ring->pushed);
}

static size_t ring_count(const struct ring *ring)
{
    return MIN(ring->pushed, ring->capacity);
}

void *ring_item(const struct ring *ring, uint64_t number)
{
    if (number > ring->pushed || number <= ring->pushed - ring_count(ring))
        return NULL;
    return ring->items + (number - 1) % ring->capacity * ring->item_size;
}

static void ring_free(struct ring *ring)
{
    free(ring->items);
}

/* ARRIVALS_KEPT, MARKS_KEPT and ARRIVALS_PER_SAMPLE are divided among a barrier's seats, so that
 * memory and work stay bounded however many ranks it has. */
#define ARRIVALS_KEPT 32768
#define MARKS_KEPT 16384
#define ARRIVALS_PER_SAMPLE 8192
#define ROWS_MOST 2048
#define MARKS_MOST 1024
#define BUSY_CHANNELS_MOST 4

static struct ring rows_ring(uint32_t seats)
{
    return (struct ring){ .item_size =
                              sizeof(struct history_row) + seats * sizeof(struct history_event),
                          .capacity = MIN(ROWS_MOST, ARRIVALS_KEPT / seats) };
}

static struct ring marks_ring(uint32_t seats)
{
    return (struct ring){ .item_size = sizeof(struct history_mark),
                          .capacity = MIN(MARKS_MOST, MARKS_KEPT / seats) };
}

static size_t fixed_size(const struct segment_shape *shape)
{
    return sizeof(struct history) + shape->seats * sizeof(struct history_seat) +
           shape->channels * sizeof(uint64_t);
}

size_t history_size(const struct segment_shape *shape)
{
    struct ring rows = rows_ring(shape->seats);
    struct ring marks = marks_ring(shape->seats);
    return fixed_size(shape) + rows.capacity * rows.item_size +
           shape->seats * marks.capacity * marks.item_size +
           HISTORY_SITES * sizeof(struct history_site);
}

struct history *history_new(const struct segment_shape *shape, const struct clock_offset *clock)
{
    struct history *history = calloc(1, fixed_size(shape));
    if (!history)
        return NULL;
    history->clock = clock;
    history->seats = shape->seats;
    history->read = (uint64_t *)&history->seat[shape->seats];
    history->rows = rows_ring(shape->seats);
    history->sites =
        (struct ring){ .item_size = sizeof(struct history_site), .capacity = HISTORY_SITES };
    for (seat_id seat = 0; seat < shape->seats; seat++)
        history->seat[seat].marks = marks_ring(shape->seats);
    return history;
}

void history_free(struct history *history)
{
    if (!history)
        return;
    for (seat_id seat = 0; seat < history->seats; seat++)
        ring_free(&history->seat[seat].marks);
    ring_free(&history->rows);
    ring_free(&history->sites);
    free(history);
}

static uint64_t site_intern(struct ring *sites, const struct segment_site *text)
{
    uint64_t label_hash = hash_bytes(text->label, strlen(text->label));
    uint64_t hash =
        muster_wire_checksum(label_hash, hash_bytes(text->file, strlen(text->file)), text->line);
    struct history_site *site;
    for (uint64_t number = sites->pushed; (site = ring_item(sites, number)); number--)
        if (site->hash == hash)
            return number;
    site = ring_push(sites);
    if (!site)
        return 0;
    *site = (struct history_site){ .hash = hash, .label_hash = label_hash, .text = *text };
    return sites->pushed;
}

static uint32_t clock_error_us(const struct history *history, const struct event *observed)
{
    return history->clock && observed->time_ns
               ? clock_offset_error_us(history->clock, observed->time_ns)
               : 0;
}

static struct history_event event_of(struct history *history, const struct segment *segment,
                                     seat_id seat, const struct event *observed)
{
    struct history_event event = { .stamp = observed->stamp, .time_ns = observed->time_ns };
    if (history->clock && event.time_ns)
        event.time_ns -= (uint64_t)history->clock->offset_ns;
    if (!observed->site)
        return event;
    uint32_t *id = &history->seat[seat].site_id[observed->site % SEGMENT_SITES];
    uint64_t *number = &history->seat[seat].site_number[observed->site % SEGMENT_SITES];
    if (*id != observed->site || !ring_item(&history->sites, *number)) {
        struct segment_site text;
        if (!observe_site(segment, seat, observed->site, &text))
            return event;
        *id = observed->site;
        *number = site_intern(&history->sites, &text);
    }
    event.site = *number;
    return event;
}

/* Copies one generation into a new row. False if a member's arrival is not in its journal, or for
 * lack of memory. */
static bool row_copy(struct history *history, const struct segment *segment, uint32_t channel,
                     uint64_t generation, const struct event *latest)
{
    uint32_t seats = history->seats;
    struct event observed[LIMIT_SEATS];
    for (seat_id seat = 0; seat < seats; seat++) {
        if (latest[seat].drops && latest[seat].number < generation)
            observed[seat] = (struct event){ 0 };
        else if (!observe_arrival(segment, channel, seat, generation, &observed[seat]) ||
                 !observed[seat].time_ns)
            return false;
    }
    struct history_row *row = ring_push(&history->rows);
    if (!row)
        return false;
    row->generation = generation;
    row->channel = channel;
    row->clock_error_us = 0;
    for (seat_id seat = 0; seat < seats; seat++) {
        row->arrival[seat] = event_of(history, segment, seat, &observed[seat]);
        uint32_t error_us = clock_error_us(history, &observed[seat]);
        row->clock_error_us = MAX(row->clock_error_us, error_us);
    }
    return true;
}

/* Advances *read until it is at most `most` behind `count`. Returns how many items it skipped. */
static uint64_t backlog_skip(uint64_t *read, uint64_t count, uint64_t most)
{
    uint64_t skipped = count > *read && count - *read > most ? count - *read - most : 0;
    *read += skipped;
    return skipped;
}

/* Returns whether the channel had new complete generations. */
static bool channel_copy(struct history *history, const struct segment *segment, uint32_t channel,
                         uint64_t most)
{
    struct event latest[LIMIT_SEATS];
    uint64_t lowest = UINT64_MAX;
    uint64_t highest = 0;
    for (seat_id seat = 0; seat < history->seats; seat++) {
        latest[seat] = observe_latest(segment, channel, seat);
        highest = MAX(highest, latest[seat].number);
        if (!latest[seat].drops)
            lowest = MIN(lowest, latest[seat].number);
    }
    uint64_t first = segment->shape.first_generation;
    uint64_t complete = MIN(lowest, highest) - (first - 1);
    uint64_t *read = &history->read[channel];

    bool has_new = *read < complete;
    history->lost += backlog_skip(read, complete, most);
    for (; *read < complete; ++*read) {
        if (row_copy(history, segment, channel, first + *read, latest))
            continue;
        /* The newest generation's journal entries may still be on their way. */
        if (*read + 1 == complete)
            break;
        history->lost++;
    }
    return has_new;
}

static uint64_t occurrence_next(struct history *history, struct history_seat *own, uint64_t number)
{
    const struct history_site *site = ring_item(&history->sites, number);
    if (!site || own->has_lost_count) {
        own->has_lost_count = true;
        return 0;
    }
    for (size_t i = 0; i < HISTORY_MARK_LABELS; i++) {
        if (!history->mark_label[i])
            history->mark_label[i] = site->label_hash;
        if (history->mark_label[i] == site->label_hash)
            return ++own->occurrences[i];
    }
    return 0;
}

static void marks_copy(struct history *history, const struct segment *segment, seat_id seat,
                       enum segment_mark_source source)
{
    struct history_seat *own = &history->seat[seat];
    uint64_t count = observe_mark_count(segment, seat, source);
    uint64_t *read = &own->marks_read[source];
    own->marks_lost += backlog_skip(read, count, SEGMENT_MARKS);
    for (; *read < count; ++*read) {
        struct event observed;
        bool is_there = observe_mark(segment, seat, source, *read + 1, &observed);
        /* A seat's count of marks may run ahead of its entries. So a missing mark is lost only if
         * the ring has wrapped past it. */
        if (!is_there && observe_mark_count(segment, seat, source) - *read <= SEGMENT_MARKS)
            return;
        struct history_mark *mark = is_there ? ring_push(&own->marks) : NULL;
        own->marks_lost += !mark;
        own->has_lost_count |= own->marks_lost != 0;
        if (!mark)
            continue;
        *mark = (struct history_mark){ .event = event_of(history, segment, seat, &observed),
                                       .number = *read + 1,
                                       .source = source,
                                       .clock_error_us = clock_error_us(history, &observed) };
        mark->occurrence = occurrence_next(history, own, mark->event.site);
    }
}

void history_sample(struct history *history, const struct segment *segment)
{
    /* Many generations of a few channels tell more than a few generations of all. So once the ring
     * is full, only the first BUSY_CHANNELS_MOST channels that have new generations are copied. */
    uint32_t channels = segment->shape.channels;
    uint64_t rows = MIN(history->rows.capacity, ARRIVALS_PER_SAMPLE / history->seats);
    uint64_t most = MIN(rows / MIN(channels, BUSY_CHANNELS_MOST), segment->journal_length);
    for (uint32_t channel = 0, busy = 0; channel < channels; channel++) {
        bool is_copied = busy < BUSY_CHANNELS_MOST || history->rows.pushed < history->rows.capacity;
        busy += channel_copy(history, segment, channel, is_copied ? most : 0);
    }
    for (seat_id seat = 0; seat < history->seats; seat++) {
        marks_copy(history, segment, seat, SEGMENT_MARKS_OF_HOST);
        marks_copy(history, segment, seat, SEGMENT_MARKS_OF_GPU);
    }
}

/* Takes room for `count` items from *next. A History message and all that it points to lie in one
 * block, so that one free() releases them. */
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

/* One of the ring's newest `count` items. Place 0 is the oldest of them. */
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
