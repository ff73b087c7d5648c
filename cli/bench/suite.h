/* The suites of `muster bench`. */
#ifndef CLI_BENCH_SUITE_H
#define CLI_BENCH_SUITE_H

#define SUITE_RANK_COUNTS 16
#define SUITE_CROWD (-1) /* As a rank count: four for each core. */

/* How a suite's ranks are run. Suites that agree in this, in ranks and in rounds share one run. */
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

#endif
