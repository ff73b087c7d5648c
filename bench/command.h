/* The inner header of `muster bench`, which the `muster` program links. worker.h is for the
 * programs that it starts. */
#ifndef BENCH_COMMAND_H
#define BENCH_COMMAND_H

#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

#include "cli/lib/launch.h"

/* command.c: the suites. A suite measures several forms, which are different ways to do the same
 * thing. A form is either Muster's or a peer's, and a peer is what Muster is compared with, such as
 * MPI_Barrier. */

#define SUITE_RANK_COUNTS 16
#define SUITE_CROWD (-1) /* In suite.ranks: four ranks for each core. */

/* How a suite's ranks are started. Suites with the same setting and rank count share one run. */
enum setting {
    SETTING_OWN_CORES,  /* Host ranks, each on a core of its own; by mpirun if MPI is there. */
    SETTING_HOST,       /* Host ranks, wherever the system puts them. */
    SETTING_OWN_DAEMON, /* One host process, which starts its own ranks and daemon. */
    SETTING_OWN_DAEMON_ON_GPU, /* As SETTING_OWN_DAEMON, with GPU ranks, never under MPS. */
    SETTING_WITHOUT_MPS,       /* GPU ranks, never under MPS. */
    SETTING_GPU                /* GPU ranks, under a private MPS if they share an NVIDIA card. */
};

enum suite_flags {
    SUITE_ONLY_IF_NAMED = 1, /* The suite kills processes, hogs the machine or takes long. */
    SUITE_FIXED_RANKS = 2,   /* --ranks does not apply. */
};

struct suite {
    const char *name;
    enum setting setting;
    unsigned flags;
    int rounds;
    int ranks[SUITE_RANK_COUNTS]; /* The rank counts to measure at. A 0 ends the list. */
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

/* Sorts the results in the order of `suites`. Within a suite they keep their order. */
void report_sort(json_t *report);

void report_print_table(const json_t *report);

/* runner.c */

/* One launch of a worker program, which measures one or more suites at one rank count. */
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
    char gpu[PATH_MAX];            /* The GPU worker's path. */
    char gpu_with_peers[PATH_MAX]; /* The path of its build with NCCL or NVSHMEM, or "". */
    bool has_tried_mps;
    int mps_error;
    struct mps mps;
    char reason[1024]; /* Why the last run has no results. */
};

/* Prints an error and returns false on failure. After true, the caller calls runner_finish(). */
bool runner_init(struct runner *runner, json_t *report);
void runner_finish(struct runner *runner);

/* Does the run, and adds its results to the report, or else the reason why it has none. Returns
 * false if the run failed. A private MPS stays up from its first use, so the runs that need none
 * must come first: call this in order of setting, and then of ranks. */
bool runner_run(struct runner *runner, const struct run *run);

#endif
