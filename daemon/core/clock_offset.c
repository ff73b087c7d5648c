/* Tracks the offset between this host's clock and the store's, with a bound on its error. */
#include <sys/param.h>

#include "common/util/clock.h"
#include "daemon/core/history.h"

/* Two clocks are taken to drift apart by at most 100 parts in a million. */
#define NS_PER_NS_OF_DRIFT 10000

/* No real offset or error is larger than this, and adding a few such values cannot overflow. */
#define SANE_NS (INT64_MAX / 4)

void clock_offset_update(struct clock_offset *known, struct clock_offset newest)
{
    if (newest.measured_ns <= known->measured_ns || newest.error_ns > SANE_NS / 4 ||
        newest.offset_ns > SANE_NS || newest.offset_ns < -SANE_NS)
        return;
    uint64_t drift_ns = (newest.measured_ns - known->measured_ns) / NS_PER_NS_OF_DRIFT;
    int64_t old_ns = (int64_t)(known->error_ns + drift_ns), new_ns = (int64_t)newest.error_ns;
    int64_t least_ns = MAX(known->offset_ns - old_ns, newest.offset_ns - new_ns);
    int64_t most_ns = MIN(known->offset_ns + old_ns, newest.offset_ns + new_ns);
    /* If the two intervals do not overlap, a clock has been set, so only the new measurement
     * counts. */
    if (known->measured_ns && least_ns <= most_ns) {
        newest.offset_ns = least_ns + (most_ns - least_ns) / 2;
        newest.error_ns = (uint64_t)(most_ns - newest.offset_ns);
    }
    *known = newest;
}

uint32_t clock_offset_error_us(const struct clock_offset *clock, uint64_t wall_ns)
{
    if (!clock->measured_ns)
        return UINT32_MAX;
    uint64_t then_ns = clock_wall_ns() - (clock_monotonic_ns() - clock->measured_ns);
    uint64_t drift_ns = (MAX(wall_ns, then_ns) - MIN(wall_ns, then_ns)) / NS_PER_NS_OF_DRIFT;
    /* Adds 1 µs to round up, and 1 µs because the store tells its time in whole microseconds. */
    return (uint32_t)MIN((clock->error_ns + drift_ns) / NS_PER_US + 2, UINT32_MAX);
}
