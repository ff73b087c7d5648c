#include "daemon/tally.h"

struct tally tally;

void tally_code(uint64_t counts[TALLY_CODES], muster_code code)
{
    if ((unsigned)code < TALLY_CODES)
        counts[code]++;
}
