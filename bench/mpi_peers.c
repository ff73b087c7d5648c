/* MPI's barrier and all-reduce, for the workers to compare Muster with. */
#include <mpi.h>
#include <stdint.h>

#include "bench/worker.h"

/* Open MPI 4.1 has collectives in shared memory, which are off by default, and lets a communicator
 * prefer them. Open MPI 5 lacks them. */
#define HAS_SHARED (OMPI_MAJOR_VERSION == 4 && OMPI_MINOR_VERSION >= 1)

static MPI_Comm prefers_shared;

static bool shared_start(void)
{
    MPI_Info info;
    return MPI_Info_create(&info) == MPI_SUCCESS &&
           MPI_Info_set(info, "ompi_comm_coll_preference", "sm") == MPI_SUCCESS &&
           MPI_Comm_dup_with_info(MPI_COMM_WORLD, info, &prefers_shared) == MPI_SUCCESS &&
           MPI_Info_free(&info) == MPI_SUCCESS;
}

static bool start(const struct bench *bench)
{
    char about[MPI_MAX_LIBRARY_VERSION_STRING]; /* As in "Open MPI v4.1.6, package: ...". */
    int length;
    /* The lowest priority that turns them on, so that MPI_COMM_WORLD keeps its defaults. */
    setenv("OMPI_MCA_coll_sm_priority", "1", 0);
    if (MPI_Init(NULL, NULL) != MPI_SUCCESS || MPI_Get_library_version(about, &length))
        return false;
    about[strcspn(about, ",")] = '\0';
    bench_print_version(bench, "Open MPI", about + strcspn(about, "0123456789"));
    return shared_start();
}

static bool barrier(void *unused)
{
    (void)unused;
    return MPI_Barrier(MPI_COMM_WORLD) == MPI_SUCCESS;
}

static bool shared_barrier(void *unused)
{
    (void)unused;
    return MPI_Barrier(prefers_shared) == MPI_SUCCESS;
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
    return MPI_Comm_free(&prefers_shared) == MPI_SUCCESS && MPI_Finalize() == MPI_SUCCESS;
}

const struct mpi_peers mpi_peers = { start, barrier, HAS_SHARED ? shared_barrier : NULL,
                                     sum_one_word, finish };
