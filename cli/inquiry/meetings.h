/* Points that every rank passes, as rows of physical times: a barrier's generations, or marks that
 * belong together. Times by a clock that is off are left out. */
#ifndef CLI_INQUIRY_MEETINGS_H
#define CLI_INQUIRY_MEETINGS_H

#include <stdbool.h>

#include "proto/muster.pb-c.h"

struct timings {
    const Muster__Barrier *barrier;
    size_t rows;
    size_t ranks;
    size_t channels;    /* In the rows. One late rank makes a late row in each. */
    uint64_t *time_ns;  /* [row][rank]. 0: none. */
    uint64_t *error_ns; /* [row][rank]: the bound on that time's error. */
    bool *is_skewed;    /* [rank] */
    bool is_sample;     /* Some went by unseen. */
};

/* Its rows are those of the barrier's History. */
struct timings timings_of_generations(const Muster__Barrier *barrier);

/* The nth mark with one label meets the other ranks' nth. */
struct timings timings_of_marks(const Muster__Barrier *barrier, const struct timings *generations);

/* The median of a rank's bounds. They differ from row to row only across hosts. */
uint64_t timings_median_error_ns(const struct timings *timings, size_t rank);

void timings_free(struct timings *timings);

/* Sorts the values, and returns the one at that percentile by nearest rank, or 0 for none. */
uint64_t percentile(uint64_t *values, size_t count, unsigned percent);

#endif
