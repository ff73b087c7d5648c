/* What has happened since the daemon started, for its metrics. Only the loop's thread uses it. */
#ifndef DAEMON_COUNTERS_H
#define DAEMON_COUNTERS_H

#include <muster/code.h>
#include <stdbool.h>
#include <stdint.h>

#define COUNTERS_CODES (MUSTER_E_CANCELLED + 1)
#define COUNTERS_SPREAD_BOUNDS 9

struct counters {
    uint64_t started_wall_ns;
    uint64_t barriers_opened;
    uint64_t late_waits;
    uint64_t generations;
    uint64_t
        spreads[COUNTERS_SPREAD_BOUNDS + 1]; /* By the first bound that each is within, if any. */
    double spread_sum_s;
    uint64_t verdicts[COUNTERS_CODES];
    uint64_t refusals[COUNTERS_CODES];
    uint64_t log_lines_lost;
    bool reload_has_failed;
};

extern struct counters counters;
extern const uint64_t counters_spread_bound_ns[COUNTERS_SPREAD_BOUNDS];

/* The code may come from a segment, and so be anything. */
void counters_code(uint64_t counts[COUNTERS_CODES], muster_code code);

#endif
