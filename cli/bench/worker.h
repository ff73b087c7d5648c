/* Runs the worker programs of `muster bench`. Only for the guard (see cli/guard.h). */
#ifndef CLI_BENCH_WORKER_H
#define CLI_BENCH_WORKER_H

#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

#include "cli/bench/suite.h"
#include "cli/mps.h"

/* One start of a worker's ranks. */
struct run {
    enum setting setting;
    int ranks;
    int rounds;

    char suite_names[256]; /* With commas between. */
};

/* What the runs of one `muster bench` share. Each part is set up when a run first needs it. */
struct runner {
    json_t *report;
    char folder[TEMP_DIR_SIZE];
    bool has_looked_for_gpu;
    int cards;
    bool is_cuda;
    char gpu[PATH_MAX];              /* The GPU worker, */
    char gpu_with_nvshmem[PATH_MAX]; /* and the same with NVSHMEM, or "". */
    bool has_tried_mps;
    int mps_error;
    struct mps mps;
    char reason[1024]; /* Why the last run has no results. */
};

/* Returns false, having said why; or true, and the caller calls runner_finish(). */
bool runner_init(struct runner *runner, json_t *report);
void runner_finish(struct runner *runner);

/* Adds the run's results to the report, or why it has none. Returns false if it failed. A private
 * MPS stays up from its first use, so runs must come in order of setting, and then of ranks. */
bool runner_run(struct runner *runner, const struct run *run);

#endif
