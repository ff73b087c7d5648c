#include "daemon/history.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/util/hash.h"

/* Each is shared among the ranks, so that a large barrier costs no more than a small one. */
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

bool history_is_empty(const struct history *history)
{
    uint64_t pushed = history->rows.pushed;
    for (seat_id seat = 0; seat < history->seats; seat++)
        pushed |= history->seat[seat].marks.pushed;
    return !pushed;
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

/* Keeps the generation only if every member's arrival is still there. */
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

/* Passes over all but the newest `most` of those up to `count`. Returns how many that was. */
static uint64_t backlog_skip(uint64_t *read, uint64_t count, uint64_t most)
{
    uint64_t skipped = count > *read && count - *read > most ? count - *read - most : 0;
    *read += skipped;
    return skipped;
}

/* Returns whether the channel had news. */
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

    bool has_news = *read < complete;
    history->lost += backlog_skip(read, complete, most);
    for (; *read < complete; ++*read) {
        if (row_copy(history, segment, channel, first + *read, latest))
            continue;
        if (*read + 1 == complete) /* Its journal entries may still be on their way. */
            break;
        history->lost++;
    }
    return has_news;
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
        /* The count runs ahead of the entries, so only one that it has lapped is lost. */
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
    /* A long run of a few channels tells more than a moment of all. So once the ring is full, the
     * first that have news stand for the rest. */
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
