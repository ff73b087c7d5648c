/* A profiling tool of the usual kind, which shares a program with the MPI adapter. */
#include <mpi.h>
#include <stdio.h>

static int calls;

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
{
    calls++;
    return PMPI_Allreduce(in, out, count, type, op, comm);
}

int MPI_Finalize(void)
{
    printf("the tool saw %d\n", calls);
    return PMPI_Finalize();
}
