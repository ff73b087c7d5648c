/* Barriers of an MPI communicator's ranks. All of this is compiled into the program, so libmuster
 * links no MPI, and works with any that has MPI 3. */
#ifndef MUSTER_MPI_H
#define MUSTER_MPI_H

#include <mpi.h>
#include <muster.h>

#include <muster/detail/mpi.h>

/* As muster_open(), for the ranks of an intracommunicator. All of them call it, and all get a
 * barrier or all an error. The communicator says who is who: leave rank, ranks, host_rank,
 * host_ranks and node unset. It may be freed afterwards. The name is rank 0's, with an id added, so
 * every call makes a new barrier.
 *
 * While a host thread waits at the barrier, MPI's transfers go on, as in MPI_Barrier(). So under
 * MPI_THREAD_SERIALIZED every call on it that may block counts as a call of MPI. */
MUSTER_MUST_CHECK static inline muster_code
muster_mpi_open(MPI_Comm comm, const muster_options *options, muster_barrier **barrier)
{
    return muster_detail_mpi_open(comm, options, NULL, 0, barrier);
}

/* The same, as muster_gpu_open(). Waits on streams and in kernels do not drive MPI. */
MUSTER_MUST_CHECK static inline muster_code muster_mpi_gpu_open(MPI_Comm comm,
                                                                const muster_options *options,
                                                                int device,
                                                                muster_barrier **barrier)
{
    return muster_detail_mpi_open(comm, options, muster_gpu_open, device, barrier);
}

#endif
