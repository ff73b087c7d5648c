/* A barrier's recent generations and marks, and the clock offset that puts their times on one
 * scale. */
#ifndef DAEMON_CORE_HISTORY_H
#define DAEMON_CORE_HISTORY_H

#include <stddef.h>
#include <stdint.h>

#include "common/shm/shm.h"
#include "proto/muster.pb-c.h"

/* clock_offset.c */

/* This host's clock minus the store's. All hosts of a barrier measure against the store. */
struct clock_offset {
    int64_t offset_ns;
    uint64_t error_ns;    /* The true offset is within this of offset_ns. */
    uint64_t measured_ns; /* The monotonic time of the measurement. 0: there is none. */
};

/* Narrows the known offset to where its error interval overlaps that of a new measurement. So one
 * slow round trip, with its wide interval, does not make the offset less precise. */
void clock_offset_update(struct clock_offset *known, struct clock_offset newest);

/* The bound on the offset's error at the moment wall_ns, in microseconds. It grows with the
 * distance from the measurement, since clocks drift. UINT32_MAX: there is no measurement. */
uint32_t clock_offset_error_us(const struct clock_offset *clock, uint64_t wall_ns);

/* history.c */

/* Keeps the newest `capacity` items, and takes memory only as it fills. */
struct ring {
    size_t item_size;
    size_t capacity;
    size_t room;
    uint64_t pushed;
    char *items;
};

/* Items are numbered from 1 as they are pushed. NULL if the item with this number has been
 * overwritten, or is still to come. */
void *ring_item(const struct ring *ring, uint64_t number);

#define HISTORY_SITES 256
#define HISTORY_MARK_LABELS 32

struct history_site {
    uint64_t hash;
    uint64_t label_hash;
    struct segment_site text;
};

struct history_event {
    uint64_t stamp; /* 0: the rank had dropped out. */
    uint64_t time_ns;
    uint64_t site; /* Its number in the ring of sites, or 0. */
};

struct history_row {
    uint64_t generation;
    uint32_t channel;
    uint32_t clock_error_us;
    struct history_event arrival[]; /* [seat] */
};

struct history_mark {
    struct history_event event;
    uint64_t number;
    uint64_t occurrence; /* Counts the rank's marks with this label, from 1. 0: unknown. */
    enum segment_mark_source source;
    uint32_t clock_error_us;
};

struct history_seat {
    struct ring marks;
    uint64_t marks_read[SEGMENT_MARK_SOURCES];
    uint64_t marks_lost;
    uint64_t occurrences[HISTORY_MARK_LABELS];
    bool has_lost_count; /* A mark with an unknown label was missed, so occurrences are unknown. */
    /* A cache from the rank's site ids in the segment to their numbers in the ring of sites. */
    uint32_t site_id[SEGMENT_SITES];
    uint64_t site_number[SEGMENT_SITES];
};

struct history {
    /* NULL on one host. Across hosts, times are converted to the store's clock, and each row and
     * mark keeps the error bound that held when it was copied. */
    const struct clock_offset *clock;
    struct ring rows;
    struct ring sites;
    uint64_t lost;  /* Complete generations that never became a row. */
    uint64_t *read; /* [channel]: how many generations have been copied or counted as lost. */
    uint64_t mark_label[HISTORY_MARK_LABELS];
    uint32_t seats;
    struct history_seat seat[];
};

/* The most memory that a history of this shape takes. */
size_t history_size(const struct segment_shape *shape);

/* NULL: out of memory. history_free() accepts NULL. */
struct history *history_new(const struct segment_shape *shape, const struct clock_offset *clock);
void history_free(struct history *history);

/* Copies what is new in the seats' journals and marks before it is overwritten, and counts what was
 * missed. The work is bounded however fast the ranks run. */
void history_sample(struct history *history, const struct segment *segment);

/* A History message with the newest `most` generations, and the newest `most` marks of each seat.
 * The caller frees it with free(), before the next sample. NULL: out of memory. */
Muster__History *history_report(const struct history *history, size_t most);

#endif
