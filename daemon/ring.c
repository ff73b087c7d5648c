#include "daemon/ring.h"

#include <stdlib.h>
#include <sys/param.h>

void *ring_push(struct ring *ring)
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

size_t ring_count(const struct ring *ring)
{
    return MIN(ring->pushed, ring->capacity);
}

void *ring_item(const struct ring *ring, uint64_t number)
{
    if (number > ring->pushed || number <= ring->pushed - ring_count(ring))
        return NULL;
    return ring->items + (number - 1) % ring->capacity * ring->item_size;
}

void ring_free(struct ring *ring)
{
    free(ring->items);
}
