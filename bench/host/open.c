/* The suite "open": making a barrier, and closing it again. */
#include "bench/host/host.h"
#include "common/util/clock.h"

#define OPEN_BATCH 20

static double open_batch(void *unused)
{
    (void)unused;
    uint64_t start_ns = clock_monotonic_ns();
    for (int i = 0; i < OPEN_BATCH; i++) {
        muster_barrier *barrier = rank_open(NULL, "open", 0, 1);
        if (!barrier)
            return -1;
        muster_close(barrier);
    }
    return (double)(clock_monotonic_ns() - start_ns) / OPEN_BATCH;
}

bool suite_open(const struct bench *bench)
{
    const struct bench_form form = {
        "open", "open and close", BENCH_MUSTER, open_batch, NULL, { 0 }
    };
    return bench_run(bench, &form, 1);
}
