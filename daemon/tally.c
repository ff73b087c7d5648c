#include "daemon/tally.h"

#include "common/util/clock.h"

struct counters counters;

const uint64_t counters_spread_bound_ns[COUNTERS_SPREAD_BOUNDS] = {
    NS_PER_US,       10 * NS_PER_US, 100 * NS_PER_US, NS_PER_MS,      10 * NS_PER_MS,
    100 * NS_PER_MS, NS_PER_S,       10 * NS_PER_S,   100 * NS_PER_S,
};

void counters_code(uint64_t counts[COUNTERS_CODES], muster_code code)
{
    if ((unsigned)code < COUNTERS_CODES)
        counts[code]++;
}
