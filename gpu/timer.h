/* The arithmetic of a card's clock: how far its timer, once mapped to the host's clock, can be from
 * that clock. timer_thread.c takes the measurements. */
#ifndef GPU_TIMER_H
#define GPU_TIMER_H

#include <muster/detail/wire.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/util/clock.h"

/* The drift that is assumed until it is measured. It is also the fastest that NTP slews a clock. */
#define TIMER_MOST_DRIFT_PPM 500
/* Added to a measured drift. It is over twice what an H100 shows. */
#define TIMER_DRIFT_MARGIN_PPB 2000

#define TIMER_SHORTEST_INTERVAL_NS (100 * NS_PER_MS)
#define TIMER_LONGEST_INTERVAL_NS (2 * NS_PER_S)
/* How much the error may grow between two measurements. */
#define TIMER_ALLOWED_GROWTH_NS (10 * NS_PER_US)

/* One measurement of the host's clock minus the GPU's. */
struct timer_estimate {
    int64_t offset_ns;
    uint64_t error_ns;
};

/* The estimate in use, and how fast its error grows. All 0 before the first measurement. */
struct timer_bound {
    int64_t offset_ns;
    uint64_t error_ns;
    uint64_t drift_ppb;
    uint64_t measured_ns; /* Monotonic. */
};

/* The estimate for an offset that lies between two limits. The error also allows for a reading that
 * lags by one of the timer's ticks, and for the low bits that a stamp gives up to its counter. */
static inline struct timer_estimate timer_estimate_between(int64_t least_ns, int64_t most_ns,
                                                           uint64_t tick_ns)
{
    int64_t width_ns = (int64_t)((uint64_t)most_ns - (uint64_t)least_ns);
    return (struct timer_estimate){
        .offset_ns = (int64_t)((uint64_t)least_ns + (uint64_t)(width_ns / 2)),
        .error_ns = (uint64_t)llabs(width_ns) / 2 + tick_ns + MUSTER_WIRE_COUNTER_MASK,
    };
}

static inline uint64_t timer_bound_error_ns(const struct timer_bound *bound, uint64_t now_ns)
{
    return bound->error_ns + (now_ns - bound->measured_ns) / NS_PER_MS * bound->drift_ppb / 1000;
}

/* Gives a new upper bound on the drift. Two estimates, `moved_ns` apart, bound the drift from both
 * sides. The old bound stays if it is tighter, unless the estimates show a larger drift, as when a
 * time daemon starts to slew the host's clock. */
static inline uint64_t timer_drift_ppb(uint64_t old_ppb, uint64_t moved_ns, uint64_t errors_ns,
                                       uint64_t elapsed_ns)
{
    double ppb_of_ns = (double)NS_PER_S / (double)elapsed_ns;
    double most_ppb = (double)(moved_ns + errors_ns) * ppb_of_ns + TIMER_DRIFT_MARGIN_PPB;
    double least_ppb = ((double)moved_ns - (double)errors_ns) * ppb_of_ns;
    return (uint64_t)MIN(most_ppb, (double)(least_ppb > (double)old_ppb ? NS_PER_S : old_ppb));
}

/* Takes in a new estimate. Gives false, and changes nothing, if the estimate agrees with the old
 * one but has a larger error, as on a busy card. */
static inline bool timer_bound_update(struct timer_bound *bound, struct timer_estimate estimate,
                                      uint64_t now_ns)
{
    uint64_t drift_ppb = TIMER_MOST_DRIFT_PPM * UINT64_C(1000);
    if (bound->measured_ns) {
        uint64_t moved_ns = (uint64_t)llabs(estimate.offset_ns - bound->offset_ns);
        uint64_t old_error_ns = timer_bound_error_ns(bound, now_ns);
        if (estimate.error_ns > old_error_ns && moved_ns <= estimate.error_ns + old_error_ns)
            return false;
        drift_ppb = timer_drift_ppb(bound->drift_ppb, moved_ns, estimate.error_ns + bound->error_ns,
                                    now_ns - bound->measured_ns);
    }
    *bound = (struct timer_bound){ estimate.offset_ns, estimate.error_ns, drift_ppb, now_ns };
    return true;
}

/* How long until the next measurement: the time in which the error grows by
 * TIMER_ALLOWED_GROWTH_NS, or doubles if it is larger than that already. */
static inline uint64_t timer_bound_interval_ns(const struct timer_bound *bound)
{
    uint64_t ns = MAX(TIMER_ALLOWED_GROWTH_NS, bound->error_ns) * NS_PER_S / bound->drift_ppb;
    return MIN(MAX(ns, TIMER_SHORTEST_INTERVAL_NS), TIMER_LONGEST_INTERVAL_NS);
}

#endif
