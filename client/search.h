/* Looks for a mark in the ranks' rings, as often as needed, reading each mark about once. */
#ifndef CLIENT_SEARCH_H
#define CLIENT_SEARCH_H

#include "client/member.h"

struct search {
    int32_t rank; /* Or MUSTER_ANY_RANK. */
    char label[LIMIT_LABEL + 1];
    muster_stamp after;
    uint64_t started_ns; /* Monotonic. */

    uint64_t read[LIMIT_RANKS][SEGMENT_MARK_SOURCES]; /* How many marks are dealt with. */
    muster_stamp lost_until; /* 0, or no lost mark that might have matched is later than this. */
    uint32_t lost_rank;
    muster_point found;
};

/* Checks the caller's arguments. */
muster_code search_start(struct search *search, const muster_barrier *b, int32_t rank,
                         const char *label, muster_stamp after);

/* MUSTER_PENDING, or how the search has ended: OK, LIMIT, DIED, LEFT, or BROKEN for a verdict. */
muster_code search_step(struct search *search, muster_barrier *b);

/* Gives the caller of the library the point, and the code with its line. point may be NULL. */
muster_code search_tell(const struct search *search, muster_barrier *b, muster_code outcome,
                        muster_point *point);

#endif
