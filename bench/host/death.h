/* The death suites, for host ranks and for the GPU worker's. */
#ifndef BENCH_HOST_DEATH_H
#define BENCH_HOST_DEATH_H

#include <muster.h>

#include "bench/rounds.h"

/* How the ranks open, and wait for the victim. */
struct death_ranks {
    const char *suite;
    muster_barrier *(*open)(const char *socket, const char *name, int rank, int ranks);
    muster_code (*wait)(muster_barrier *barrier);
};

bool suite_death_of(const struct bench *bench, const struct death_ranks *kind);

#endif
