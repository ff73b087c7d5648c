/* Keeps the newest items, and takes memory only as it fills. */
#ifndef DAEMON_RING_H
#define DAEMON_RING_H

#include <stddef.h>
#include <stdint.h>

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

#endif
