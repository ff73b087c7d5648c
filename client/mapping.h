/* A process maps a segment once, however many of its ranks it holds. That saves descriptors, lets
 * a GPU pin it once, and shows ThreadSanitizer that threads which meet there are ordered. */
#ifndef CLIENT_MAPPING_H
#define CLIENT_MAPPING_H

#include <sys/types.h>

#include "client/error.h"
#include "proto/segment.h"

struct mapping {
    struct segment segment;
    ino_t inode;
    uint32_t users;
    struct mapping *next;
};

/* Always takes fd. Returns 0, and the caller gives *out to mapping_release(); or -errno. */
int mapping_acquire(int fd, const struct segment_shape *shape, struct mapping **out);

void mapping_retain(struct mapping *mapping) SHARED_WITH_GPU(mapping_retain);
void mapping_release(struct mapping *mapping) SHARED_WITH_GPU(mapping_release);

#endif
