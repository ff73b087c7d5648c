#include "daemon/spread.h"

#include <sys/param.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/tally.h"
#include "proto/limit.h"

/* No sound barrier comes near these. They keep a scribbled one from swamping the host's totals. */
#define LOST_PER_SAMPLE_MAX 100000000
#define SPREAD_MAX_NS (LIMIT_TIMEOUT_MS * NS_PER_MS)

static void row_count(const struct history_row *row, uint32_t seats)
{
    uint64_t first_ns = UINT64_MAX;
    uint64_t last_ns = 0;
    uint32_t members = 0;
    for (seat_id seat = 0; seat < seats; seat++) {
        if (!row->arrival[seat].stamp)
            continue;
        first_ns = MIN(first_ns, row->arrival[seat].time_ns);
        last_ns = MAX(last_ns, row->arrival[seat].time_ns);
        members++;
    }
    if (members < 2 || last_ns - first_ns > SPREAD_MAX_NS)
        return;
    size_t bucket = 0;
    while (bucket < COUNTERS_SPREAD_BOUNDS && last_ns - first_ns > counters_spread_bound_ns[bucket])
        bucket++;
    counters.spreads[bucket]++;
    counters.spread_sum_s += (double)(last_ns - first_ns) / NS_PER_S;
}

void history_sample_and_count(struct history *history, const struct segment *segment)
{
    uint64_t pushed = history->rows.pushed;
    uint64_t lost = history->lost;
    history_sample(history, segment);
    counters.generations +=
        history->rows.pushed - pushed + MIN(history->lost - lost, LOST_PER_SAMPLE_MAX);
    const struct history_row *row;
    for (uint64_t number = history->rows.pushed;
         number > pushed && (row = ring_item(&history->rows, number)); number--)
        row_count(row, shape_local_seats(&segment->shape));
}
