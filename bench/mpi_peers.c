/* MPI's barrier and all-reduce, for the workers to compare Muster with. */
#include <mpi.h>
#include <stdint.h>

#include "bench/worker.h"

static bool start(const struct bench *bench)
{
    char about[MPI_MAX_LIBRARY_VERSION_STRING]; /* As in "Open MPI v4.1.6, package: ...". */
    int length;
    if (MPI_Init(NULL, NULL) != MPI_SUCCESS || MPI_Get_library_version(about, &length))
        return false;
    about[strcspn(about, ",")] = '\0';
    bench_print_version(bench, "Open MPI", about + strcspn(about, "0123456789"));
    return true;
}

static bool barrier(void *unused)
{
    (void)unused;
    return MPI_Barrier(MPI_COMM_WORLD) == MPI_SUCCESS;
}

static bool sum_one_word(void *unused)
{
    (void)unused;
    int64_t one = 1;
    int64_t sum;
    return MPI_Allreduce(&one, &sum, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD) == MPI_SUCCESS;
}

static bool finish(void)
{
    return MPI_Finalize() == MPI_SUCCESS;
}

const struct mpi_peers mpi_peers = { start, barrier, sum_one_word, finish };
