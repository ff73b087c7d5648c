#include "daemon/tally.h"

#include "common/util/clock.h"

struct tally tally;

const uint64_t tally_spread_bound_ns[TALLY_SPREAD_BOUNDS] = {
    NS_PER_US,       10 * NS_PER_US, 100 * NS_PER_US, NS_PER_MS,      10 * NS_PER_MS,
    100 * NS_PER_MS, NS_PER_S,       10 * NS_PER_S,   100 * NS_PER_S,
};

void tally_code(uint64_t counts[TALLY_CODES], muster_code code)
{
    if ((unsigned)code < TALLY_CODES)
        counts[code]++;
}
