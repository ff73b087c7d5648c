/* The inner header of `muster bench`, which the `muster` program links. worker.h is for the
 * programs that it starts. */
#ifndef BENCH_COMMAND_H
#define BENCH_COMMAND_H

#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

#include "cli/lib/launch.h"

/* command.c: the suites. A suite measures several forms, each of which is one way to do the same
 * thing: one of Muster's, or a peer's such as MPI_Barrier. */

#define SUITE_RANK_COUNTS 16
#define SUITE_CROWD (-1) /* As a rank count: four for each core. */

/* How a suite's ranks are run. Suites that agree in this and in their ranks share one run. */
enum setting {
    SETTING_OWN_CORES,  /* Host ranks, each on a core of its own; by mpirun if MPI is there. */
    SETTING_HOST,       /* Host ranks, wherever the system puts them. */
    SETTING_OWN_DAEMON, /* One host process, which starts its own ranks and daemon. */
    SETTING_OWN_DAEMON_ON_GPU, /* The same with GPU ranks, never under MPS. */
    SETTING_WITHOUT_MPS,       /* GPU ranks, never under MPS. */
    SETTING_GPU                /* GPU ranks, under a private MPS if they share an NVIDIA card. */
};

enum suite_flags {
    SUITE_ONLY_IF_NAMED = 1, /* It kills processes, hogs the machine or takes long. */
    SUITE_FIXED_RANKS = 2,   /* --ranks does not apply. */
};

struct suite {
    const char *name;
    enum setting setting;
    unsigned flags;
    int rounds;
    int ranks[SUITE_RANK_COUNTS]; /* Up to the first 0. */
};

/* Ends with a suite that has no name. */
extern const struct suite suites[];

/* report.c */

/* The caller owns the report. */
json_t *report_new(void);

/* Adds the results of one run, read from its output. Returns how many there were. */
size_t report_add_run(json_t *report, FILE *output, int ranks, bool is_under_mps);

/* Notes that these suites did not run at this many ranks. */
void report_add_skip(json_t *report, const char *suite_names, int ranks, const char *reason);

/* Orders the results by suite, and within one as they came. */
void report_sort(json_t *report);

void report_print_table(const json_t *report);

/* runner.c */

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
