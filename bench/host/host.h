/* The host worker's suites, and what they share. A suite that fails prints why, and returns false.
 * This header is valid as C and C++, since the GPU worker uses the death suite. */
#ifndef BENCH_HOST_HOST_H
#define BENCH_HOST_HOST_H

#include <limits.h>
#include <muster.h>
#include <sys/types.h>

#include "bench/worker.h"

/* mpi is NULL without MPI. */
bool suite_host(const struct bench *bench, const struct mpi_peers *mpi);
bool suite_crowded(const struct bench *bench);
bool suite_scale(const struct bench *bench);
bool suite_open(const struct bench *bench);
bool suite_death(const struct bench *bench);
bool suite_idle(const struct bench *bench);
bool suite_watch(const struct bench *bench);

/* How the ranks of a death suite open their barrier, and how they wait for the rank that is killed.
 * The host worker and the GPU worker each supply one. */
struct death_ranks {
    const char *suite;
    muster_barrier *(*open)(const char *socket, const char *name, int rank, int ranks);
    muster_code (*wait)(muster_barrier *barrier);
};

bool suite_death_of(const struct bench *bench, const struct death_ranks *kind);

/* Whether the code is MUSTER_OK. If not, prints the library's error. */
bool is_ok(muster_code code);

/* Opens one rank of a host barrier. socket may be NULL. On failure, prints why and returns NULL. */
muster_barrier *rank_open(const char *socket, const char *name, int rank, int ranks);

/* Pins this thread to one of its allowed hardware threads, chosen by rank, as mpirun's "--bind-to
 * hwthread" does. If mpirun has pinned it already, nothing changes. */
void bind_to_core(int rank);

/* fork(), for a child that does not outlive this process. Exits if it cannot. */
pid_t child_fork(void);
void child_kill(pid_t pid);

/* A daemon for a suite to kill or to measure. */
struct test_daemon {
    pid_t pid;
    char folder[PATH_MAX];
    char socket[PATH_MAX];
};

bool test_daemon_start(struct test_daemon *daemon);
void test_daemon_stop(struct test_daemon *daemon);

#endif
