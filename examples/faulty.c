/* An MPI job that never calls Muster, in which rank 3 hangs. Run it with:
 * muster exec -- mpirun -n 4 ./faulty */
#include <mpi.h>
#include <unistd.h>

static void read_mesh(int rank, int step)
{
    if (rank == 3 && step == 42)
        sleep(3600);
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 100; step++) {
        double residual = 1, total;
        read_mesh(rank, step);
        MPI_Allreduce(&residual, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    MPI_Finalize();
    return 0;
}
