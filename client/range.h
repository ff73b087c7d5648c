/* Shows waits as NVTX ranges, for Nsight and other profilers, when $MUSTER_NVTX is 1. */
#ifndef CLIENT_RANGE_H
#define CLIENT_RANGE_H

#include "client/member.h"

/* MUSTER_E_UNSUPPORTED if ranges are asked for and this build has none. */
muster_code range_is_wanted(bool *is_wanted);

void range_push(const struct member *m, uint32_t site) SHARED_WITH_GPU(range_push);
void range_pop(void) SHARED_WITH_GPU(range_pop);

/* site gives the label, and may be 0. */
static inline void range_begin(const struct member *m, uint32_t site)
{
    if (m->settings.has_ranges)
        range_push(m, site);
}

static inline void range_end(const struct member *m)
{
    if (m->settings.has_ranges)
        range_pop();
}

#endif
