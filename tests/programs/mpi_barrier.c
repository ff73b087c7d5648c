/* Uses <muster/mpi.h> in the way that its first argument names. Each rank prints one line. */
#include <inttypes.h>
#include <muster/mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank;
static muster_options options = MUSTER_OPTIONS_INIT;

static void must(muster_code code)
{
    if (code == MUSTER_OK)
        return;
    fprintf(stderr, "rank %d: %s\n", rank, muster_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static muster_barrier *open_on(MPI_Comm comm)
{
    muster_barrier *b;
#ifdef ON_GPU
    must(muster_mpi_gpu_open(comm, &options, 0, &b));
#else
    must(muster_mpi_open(comm, &options, &b));
#endif
    return b;
}

/* Prints "RANK/RANKS,HOST_RANKS=SUM", where world rank r adds bit r. */
static void describe(muster_barrier *b)
{
    muster_info info;
    int64_t sum;
    must(muster_info_get(b, &info));
    must(muster_sum(b, 1LL << rank, &sum));
    printf(" %d/%d,%d=%" PRId64, info.rank, info.ranks, info.host_ranks, sum);
}

/* The world, rows of two, columns in reverse order, and each host's ranks, all open at once. */
static void grid(void)
{
    MPI_Comm row;
    MPI_Comm column;
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &row);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &column);
    muster_barrier *all[4];
    all[0] = open_on(MPI_COMM_WORLD);
    all[1] = open_on(row);
    all[2] = open_on(column);
    options.this_host = 1;
    all[3] = open_on(MPI_COMM_WORLD);
    MPI_Comm_free(&row);
    MPI_Comm_free(&column);
    for (int i = 0; i < 4; i++)
        describe(all[i]);
    for (int i = 0; i < 4; i++)
        muster_close(all[i]);
}

static void names(void)
{
    muster_info info;
    muster_barrier *b = open_on(MPI_COMM_WORLD);
    must(muster_info_get(b, &info));
    printf(" %s %s", info.job, info.name);
    must(muster_wait(b, NULL, NULL));
    muster_close(b);
}

static void meet(muster_barrier *b, const char *how)
{
    muster_token token;
    muster_code code;
    if (strcmp(how, "test") == 0) {
        must(muster_arrive(b, NULL, &token));
        while ((code = muster_try_await(b, token, 0, NULL)) == MUSTER_PENDING)
            continue;
        must(code);
    } else if (strstr(how, "mark") && rank == 0) {
        must(muster_mark(b, "sent", NULL));
    } else if (strcmp(how, "mark") == 0) {
        must(muster_mark_wait(b, 0, "sent", 0, options.timeout_ms, NULL));
    } else if (strcmp(how, "test mark") == 0) {
        while ((code = muster_mark_wait(b, 0, "sent", 0, 0, NULL)) == MUSTER_PENDING)
            continue;
        must(code);
    } else {
        must(muster_wait(b, NULL, NULL));
    }
}

/* Rank 0 cannot arrive until rank 1, which is waiting, has let MPI receive. */
static void transfer(const char *how)
{
    static char message[16 << 20];
    muster_barrier *b = open_on(MPI_COMM_WORLD);
    muster_barrier *parent = NULL;
    if (strcmp(how, "reset") == 0)
        must(muster_reset(&b, -1, 0));
    if (strcmp(how, "split") == 0) {
        parent = b;
        must(muster_split(parent, 0, 0, &b));
    }
    if (rank == 0) {
        memset(message, 7, sizeof message);
        MPI_Send(message, sizeof message, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        meet(b, how);
    } else {
        MPI_Request request;
        MPI_Irecv(message, sizeof message, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
        meet(b, how);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    printf(" %d", message[sizeof message - 1]);
    muster_close(b);
    muster_close(parent);
}

static _Thread_local int probes;

/* Takes the place of MPI's, to count the calls. */
int MPI_Iprobe(int source, int tag, MPI_Comm comm, int *flag, MPI_Status *status)
{
    probes++;
    return PMPI_Iprobe(source, tag, comm, flag, status);
}

/* Waits for a mark that never comes, and prints whether that called MPI. */
static void *probes_show(void *b)
{
    probes = 0;
    muster_code code = muster_mark_wait(b, 0, "never", 0, 1, NULL);
    printf(" %s", code != MUSTER_PENDING ? "failed" : probes ? "calls" : "refrains");
    return NULL;
}

/* From the main thread, from another, and after MPI has ended. */
static void threads(void)
{
    pthread_t thread;
    muster_barrier *b = open_on(MPI_COMM_WORLD);
    probes_show(b);
    pthread_create(&thread, NULL, probes_show, b);
    pthread_join(thread, NULL);
    MPI_Finalize();
    probes_show(b);
    must(muster_wait(b, NULL, NULL));
    muster_close(b);
}

static void refuse(const char *fault)
{
    MPI_Comm comm = MPI_COMM_WORLD;
    if (strcmp(fault, "null") == 0)
        comm = MPI_COMM_NULL;
    else if (strcmp(fault, "inter") == 0)
        MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, 1 - rank, 0, &comm);
    else if (strcmp(fault, "ended") == 0)
        MPI_Finalize();
    else if (strcmp(fault, "rank") == 0 && rank == 1)
        options.rank = 0;
    else if (strcmp(fault, "name") == 0)
        options.name = "";
    else if (strcmp(fault, "daemon") == 0 && rank == 1)
        options.socket = "nobody.sock";
    muster_barrier *b;
    muster_code code = muster_mpi_open(comm, &options, &b);
    printf(" %s %s %s", muster_code_name(code), b ? "handle" : "NULL", muster_last_error());
}

int main(int argc, char **argv)
{
    const char *way = argc > 1 ? argv[1] : "";
    const char *detail = argc > 2 ? argv[2] : "";
    int level = strcmp(detail, "multiple") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED;
    MPI_Init_thread(NULL, NULL, level, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    options.timeout_ms = 20000;
    options.name = getenv("NAME");
    static char line[4096];
    setvbuf(stdout, line, _IOFBF, sizeof line); /* So that the ranks' lines do not mix. */

    printf("rank %d:", rank);
    if (strcmp(way, "grid") == 0)
        grid();
    else if (strcmp(way, "names") == 0)
        names();
    else if (strcmp(way, "transfer") == 0)
        transfer(detail);
    else if (strcmp(way, "threads") == 0)
        threads();
    else
        refuse(detail);
    printf("\n");
    fflush(stdout);
    int is_finalized;
    MPI_Finalized(&is_finalized);
    if (!is_finalized)
        MPI_Finalize();
    return 0;
}
