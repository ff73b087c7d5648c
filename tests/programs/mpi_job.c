/* An MPI program of four ranks that knows nothing of Muster. $MPI_JOB names what it does. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RANKS 4
#define WORLD MPI_COMM_WORLD

static int rank;

static void sum_check(MPI_Comm comm, int expected)
{
    int sum = 0;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    if (sum != expected) {
        fprintf(stderr, "rank %d got the sum %d, not %d\n", rank, sum, expected);
        MPI_Abort(WORLD, 99);
    }
}

static MPI_Comm row_new(void)
{
    MPI_Comm row;
    MPI_Comm_split(WORLD, rank / 2, -rank, &row);
    MPI_Comm_set_name(row, "row");
    return row;
}

static int row_sum(void)
{
    return rank < 2 ? 1 : 5;
}

/* Ranks describe the same data in different ways, and give nonsense where MPI ignores it. */
static void arguments_vary(void)
{
    int in[2 * RANKS] = { 0 }, out[2 * RANKS] = { 0 };
    int counts[RANKS] = { 0, 1, 2, 2 }, places[RANKS] = { 0, 0, 1, 3 };
    MPI_Datatype pair, none = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    MPI_Bcast(in, rank ? 2 : 1, rank ? MPI_INT : pair, 0, WORLD);
    if (rank == 0) {
        MPI_Gather(MPI_IN_PLACE, 77, none, out, 1, pair, 0, WORLD);
        MPI_Scatter(in, 1, pair, MPI_IN_PLACE, 77, none, 0, WORLD);
    } else {
        MPI_Gather(in, 2, MPI_INT, NULL, 77, none, 0, WORLD);
        MPI_Scatter(NULL, 77, none, out, 2, MPI_INT, 0, WORLD);
    }
    MPI_Allgather(MPI_IN_PLACE, rank, none, out, 1, MPI_INT, WORLD);
    MPI_Gatherv(in, counts[rank], MPI_INT, out, counts, places, MPI_INT, 0, WORLD);
    MPI_Request request;
    MPI_Iallreduce(in, out, 3, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Type_free(&pair);
}

static void *thread_run(void *comm)
{
    for (int i = 0; i < 20; i++)
        sum_check(*(MPI_Comm *)comm, 6);
    return NULL;
}

static void threads_run(void)
{
    MPI_Comm copies[2];
    MPI_Request request;
    pthread_t thread;
    MPI_Comm_dup(WORLD, &copies[0]);
    MPI_Comm_idup(WORLD, &copies[1], &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE); /* NOLINT: the checker does not know that call. */
    pthread_create(&thread, NULL, thread_run, &copies[0]);
    thread_run(&copies[1]);
    pthread_join(thread, NULL);
}

/* Only its members know of such a communicator. */
static void ends_meet(void)
{
    MPI_Group world, ends;
    MPI_Comm comm;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 2, (int[]){ 0, 3 }, &ends);
    for (int i = 0; i < 2 && rank % 3 == 0; i++) {
        MPI_Comm_create_group(WORLD, ends, 5, &comm);
        sum_check(comm, 3);
    }
}

static void tour(void)
{
    arguments_vary();
    ends_meet();
    threads_run();
    MPI_Comm row = row_new(), freed, between, few;
    MPI_Comm_dup(row, &freed);
    MPI_Comm_free(&freed);
    MPI_Intercomm_create(row, 0, WORLD, rank < 2 ? 3 : 1, 0, &between); /* May reuse the handle. */
    sum_check(between, 6 - row_sum());
    sum_check(MPI_COMM_SELF, rank);
    MPI_Comm_split(WORLD, rank ? 0 : MPI_UNDEFINED, 0, &few);

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    if (MPI_Barrier(MPI_COMM_NULL) == MPI_SUCCESS)
        MPI_Abort(WORLD, 98);

    int got = -1, other = rank % 2; /* The row has its ranks in reverse. */
    MPI_Sendrecv(&rank, 1, MPI_INT, other, 0, &got, 1, MPI_INT, other, 0, row, MPI_STATUS_IGNORE);
    if (got != (rank ^ 1))
        MPI_Abort(WORLD, 97);
}

__attribute__((noinline)) static void solve_forever(void)
{
    while (getppid() > 0)
        sleep(1);
}

int main(void)
{
    const char *given = getenv("MPI_JOB"), *job = given ? given : "";
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    if (strcmp(job, "tour") == 0) {
        tour();
    } else {
        MPI_Comm row = row_new();
        sum_check(row, row_sum());
        if (strcmp(job, "hang") == 0 && rank == 3)
            solve_forever();
        if (strcmp(job, "abort") == 0 && rank == 3)
            MPI_Abort(WORLD, 42);
        sum_check(row, row_sum());
        MPI_Barrier(WORLD);
    }
    return MPI_Finalize();
}
