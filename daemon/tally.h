/* What has happened since the daemon started, for its metrics. Only the loop's thread uses it. */
#ifndef DAEMON_TALLY_H
#define DAEMON_TALLY_H

#include <muster/code.h>
#include <stdbool.h>
#include <stdint.h>

#define TALLY_CODES (MUSTER_E_CANCELLED + 1)
#define TALLY_SPREAD_BOUNDS 9

struct tally {
    uint64_t started_wall_ns;
    uint64_t barriers_opened;
    uint64_t late_waits;
    uint64_t generations;
    uint64_t spreads[TALLY_SPREAD_BOUNDS + 1]; /* By the first bound that each is within, if any. */
    double spread_sum_s;
    uint64_t verdicts[TALLY_CODES];
    uint64_t refusals[TALLY_CODES];
    uint64_t log_lines_lost;
    bool reload_has_failed;
};

extern struct tally tally;
extern const uint64_t tally_spread_bound_ns[TALLY_SPREAD_BOUNDS];

/* The code may come from a segment, and so be anything. */
void tally_code(uint64_t counts[TALLY_CODES], muster_code code);

#endif
