/* The calls of MPI behind <muster/mpi.h>. */
#ifndef MUSTER_DETAIL_MPI_H
#define MUSTER_DETAIL_MPI_H

#include <mpi.h>
#include <muster/detail/communicator.h>

static inline int muster_detail_mpi_is_running(void)
{
    int is_initialized = 0;
    int is_finalized = 0;
    MPI_Initialized(&is_initialized);
    MPI_Finalized(&is_finalized);
    return is_initialized && !is_finalized;
}

/* MPI has no call that only makes progress, but a probe that finds nothing does. MPICH makes none
 * for a probe of MPI_COMM_SELF. */
static inline void muster_detail_mpi_progress(void)
{
    const int unlikely_tag = 32749;
    int rank = 0;
    int is_found = 0;
    if (!muster_detail_mpi_is_running())
        return;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Iprobe(rank, unlikely_tag, MPI_COMM_WORLD, &is_found, MPI_STATUS_IGNORE);
}

static inline int muster_detail_mpi_broadcast(void *comm, void *data, int size, int root)
{
    return MPI_Bcast(data, size, MPI_BYTE, root, *(MPI_Comm *)comm);
}

static inline int muster_detail_mpi_minimum(void *comm, int *value)
{
    const int own = *value;
    return MPI_Allreduce(&own, value, 1, MPI_INT, MPI_MIN, *(MPI_Comm *)comm);
}

/* Fills in who this rank is. Gives NULL, or why the communicator can have no barrier. */
static inline const char *muster_detail_mpi_place(MPI_Comm comm, muster_detail_communicator *c)
{
    int is_inter = 0;
    int level = MPI_THREAD_SINGLE;
    MPI_Comm host = MPI_COMM_NULL;
    if (!muster_detail_mpi_is_running())
        return "MPI is not running; open the barrier between MPI_Init() and MPI_Finalize()";
    if (comm == MPI_COMM_NULL)
        return "the communicator is MPI_COMM_NULL; open the barrier only on ranks that have one";
    MPI_Comm_test_inter(comm, &is_inter);
    if (is_inter)
        return "this is an intercommunicator; make one group of it with MPI_Intercomm_merge()";
    if (MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host) != MPI_SUCCESS)
        return "MPI_Comm_split_type() failed; free communicators that are not in use";
    MPI_Comm_rank(comm, &c->rank);
    MPI_Comm_size(comm, &c->ranks);
    MPI_Comm_rank(host, &c->host_rank);
    MPI_Comm_size(host, &c->host_ranks);
    MPI_Allreduce(&c->rank, &c->first_on_host, 1, MPI_INT, MPI_MIN, host);
    MPI_Comm_free(&host);
    MPI_Query_thread(&level);
    c->is_for_any_thread = level >= MPI_THREAD_SERIALIZED;
    return NULL;
}

static inline muster_code muster_detail_mpi_open(MPI_Comm comm, const muster_options *options,
                                                 muster_detail_gpu_open *gpu_open, int device,
                                                 muster_barrier **barrier)
{
    char name[MPI_MAX_OBJECT_NAME] = "";
    int length = 0;
    muster_detail_communicator c;
    c.refusal = muster_detail_mpi_place(comm, &c);
    if (!c.refusal)
        MPI_Comm_get_name(comm, name, &length);
    c.name = name;
    c.comm = &comm;
    c.broadcast = muster_detail_mpi_broadcast;
    c.minimum = muster_detail_mpi_minimum;
    c.progress = muster_detail_mpi_progress;
    return muster_detail_communicator_open(&c, options, gpu_open, device, barrier);
}

#endif
