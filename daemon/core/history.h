/* A barrier's recent generations and marks, and the clock offset that puts their times on one
 * scale. */
#ifndef DAEMON_CORE_HISTORY_H
#define DAEMON_CORE_HISTORY_H

#include <stddef.h>
#include <stdint.h>

#include "common/shm/shm.h"
#include "proto/muster.pb-c.h"

/* Where this host stands among those of a barrier that spans hosts: which of their incarnations
 * belong with its own, and how its clock relates to the store's, which they all share. */

struct clock_offset {

    int64_t offset_ns;    /* This host's clock minus the store's, */
    uint64_t error_ns;    /* give or take this, */
    uint64_t measured_ns; /* at this monotonic time. 0: never. */
};

/* Narrows what is known by the newest measurement, so that one slow round trip spoils nothing. */
void clock_offset_update(struct clock_offset *known, struct clock_offset newest);

/* The bound on the offset's error for a time that this host's clock gave, in microseconds.
 * UINT32_MAX: none is known. */
uint32_t clock_offset_error_us(const struct clock_offset *clock, uint64_t wall_ns);

/* Keeps the newest items, and takes memory only as it fills. */

/* Set the first two fields, and leave the rest zero. */
struct ring {
    size_t item_size;
    size_t capacity;
    size_t room;
    uint64_t pushed;
    char *items;
};

/* The place for a new item, perhaps the oldest one's. NULL: out of memory. */
void *ring_push(struct ring *ring);

size_t ring_count(const struct ring *ring);

/* Items are numbered from 1 as they are pushed. NULL if that one is gone, or still to come. */
void *ring_item(const struct ring *ring, uint64_t number);

void ring_free(struct ring *ring);

/* A barrier's recent generations and marks, copied from the ranks' journals before they are
 * overwritten. What could not be copied is counted. */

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
    struct history_event arrival[]; /* [rank] */
};

struct history_mark {
    struct history_event event;
    uint64_t number;
    uint64_t occurrence; /* As in the protocol's Mark. */
    enum segment_mark_source source;
    uint32_t clock_error_us;
};

struct history_seat {
    struct ring marks;
    uint64_t marks_read[SEGMENT_MARK_SOURCES];
    uint64_t marks_lost;
    uint64_t occurrences[HISTORY_MARK_LABELS];
    bool has_lost_count; /* A mark went by whose label is unknown. */
    /* The rank's own site ids, and what they are in the ring of sites. */
    uint32_t site_id[SEGMENT_SITES];
    uint64_t site_number[SEGMENT_SITES];
};

struct history {
    /* Not NULL across hosts. Then times are by the store's clock, and each row and mark has the
     * bound that held when it was copied. */
    const struct clock_offset *clock;
    struct ring rows;
    struct ring sites;
    uint64_t lost;  /* Complete generations that never became a row. */
    uint64_t *read; /* [channel]: how many generations are dealt with. */
    uint64_t mark_label[HISTORY_MARK_LABELS];
    uint32_t seats;
    struct history_seat seat[];
};

/* The most memory that a history of this shape takes. */
size_t history_size(const struct segment_shape *shape);

/* NULL: out of memory. history_free() takes that too. */
struct history *history_new(const struct segment_shape *shape, const struct clock_offset *clock);
void history_free(struct history *history);

/* Copies what is new. The work is bounded however fast the ranks run. */
void history_sample(struct history *history, const struct segment *segment);

bool history_is_empty(const struct history *history);

/* Describes a history in the protocol's terms. */

/* With at most that many generations, and marks of each rank. The caller frees it with free(),
 * before the next look. NULL: out of memory. */
Muster__History *history_report(const struct history *history, size_t most);

#endif
