/* Where this host stands among those of a barrier that spans hosts: which of their incarnations
 * belong with its own, and how its clock relates to the store's, which they all share. */
#ifndef DAEMON_CLOCK_H
#define DAEMON_CLOCK_H

#include <stdint.h>

struct clock_offset {
    uint64_t party;       /* The same on all of those hosts. 0: this one has not joined them. */
    int64_t offset_ns;    /* This host's clock minus the store's, */
    uint64_t error_ns;    /* give or take this, */
    uint64_t measured_ns; /* at this monotonic time. 0: never. */
};

/* Narrows what is known by the newest measurement, so that one slow round trip spoils nothing. */
void clock_offset_update(struct clock_offset *known, struct clock_offset newest);

/* The bound on the offset's error for a time that this host's clock gave, in microseconds.
 * UINT32_MAX: none is known. */
uint32_t clock_offset_error_us(const struct clock_offset *clock, uint64_t wall_ns);

#endif
