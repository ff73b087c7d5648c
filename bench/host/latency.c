/* The suites that time calls back to back: "host", "scale", "crowded" and "open". */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench/host/host.h"
#include "common/util/clock.h"

#define SPINNING_BATCH 10000
#define SLEEPING_BATCH 500
#define SCALE_ARRIVALS 25600 /* In a batch, by all ranks together. */

#define PTHREAD "pthread barrier"
#define MPI "MPI_Barrier"
#define ALLREDUCE "MPI_Allreduce"
#define MPI_SHARED "MPI_Barrier, coll sm"

struct loop {
    bool (*call)(void *barrier);
    void *barrier;
    int count;
};

struct barriers {
    muster_barrier *muster;
    pthread_barrier_t *pthread;
};

static bool call_wait(void *barrier)
{
    return is_ok(muster_wait(barrier, NULL, NULL));
}

static bool call_labelled_wait(void *barrier)
{
    return is_ok(muster_wait(barrier, "step", NULL));
}

static bool call_any(void *barrier)
{
    int any;
    return is_ok(muster_any(barrier, 0, &any));
}

static bool call_sum(void *barrier)
{
    int64_t sum;
    return is_ok(muster_sum(barrier, 1, &sum));
}

static bool call_mark(void *barrier)
{
    return is_ok(muster_mark(barrier, "step", NULL));
}

static bool call_pthread(void *barrier)
{
    int result = pthread_barrier_wait(barrier);
    return result == 0 || result == PTHREAD_BARRIER_SERIAL_THREAD;
}

static bool repeat(const struct loop *loop, int count)
{
    while (count-- > 0) {
        if (!loop->call(loop->barrier))
            return false;
    }
    return true;
}

static double batch(void *context)
{
    const struct loop *loop = context;
    if (!repeat(loop, loop->count / 20)) /* Wakes all ranks, and brings them into step. */
        return -1;
    uint64_t start_ns = clock_monotonic_ns();
    if (!repeat(loop, loop->count))
        return -1;
    return (double)(clock_monotonic_ns() - start_ns) / loop->count;
}

static pthread_barrier_t *map_pthread_barrier(const char *name, int flags)
{
    void *memory = MAP_FAILED;
    int fd = shm_open(name, O_RDWR | flags, 0600);
    if (fd >= 0 && ftruncate(fd, sizeof(pthread_barrier_t)) == 0)
        memory = mmap(NULL, sizeof(pthread_barrier_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        perror(name);
    if (fd >= 0)
        close(fd);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Rank 0 makes the barrier in shared memory, whose name exists only until the others have mapped
 * it. */
static pthread_barrier_t *share_pthread_barrier(const struct bench *bench, muster_barrier *muster)
{
    char name[NAME_MAX];
    muster_info info;
    if (!is_ok(muster_info_get(muster, &info)) || !call_wait(muster))
        return NULL;
    snprintf(name, sizeof name, "/muster-%s", info.job);

    pthread_barrier_t *barrier = NULL;
    if (bench->rank == 0) {
        pthread_barrierattr_t shared;
        pthread_barrierattr_init(&shared);
        pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
        barrier = map_pthread_barrier(name, O_CREAT | O_EXCL);
        if (!barrier)
            return NULL;
        pthread_barrier_init(barrier, &shared, (unsigned)bench->ranks);
    }
    if (call_wait(muster) && !barrier)
        barrier = map_pthread_barrier(name, 0);
    bool all_have_it = barrier && call_wait(muster);
    if (bench->rank == 0)
        shm_unlink(name);
    return all_have_it ? barrier : NULL;
}

static bool barriers_open(const struct bench *bench, const char *name, struct barriers *barriers)
{
    barriers->muster = rank_open(NULL, name, bench->rank, bench->ranks);
    barriers->pthread = barriers->muster ? share_pthread_barrier(bench, barriers->muster) : NULL;
    return barriers->pthread;
}

bool suite_host(const struct bench *bench, const struct mpi_peers *peers)
{
    struct barriers barriers;
    bind_to_core(bench->rank);
    if (!barriers_open(bench, "host", &barriers))
        return false;
    struct loop plain = { call_wait, barriers.muster, SPINNING_BATCH };
    struct loop labelled = { call_labelled_wait, barriers.muster, SPINNING_BATCH };
    struct loop pthread = { call_pthread, barriers.pthread, SLEEPING_BATCH };
    struct loop mpi = { peers ? peers->barrier : NULL, NULL, SPINNING_BATCH };
    struct loop shared = { peers ? peers->shared_barrier : NULL, NULL, SPINNING_BATCH };
    struct loop allreduce = { peers ? peers->allreduce : NULL, NULL, SPINNING_BATCH };
    struct loop any = { call_any, barriers.muster, SPINNING_BATCH };
    struct loop sum = { call_sum, barriers.muster, SPINNING_BATCH };
    struct loop mark = { call_mark, barriers.muster, SPINNING_BATCH };
    const struct bench_form forms[] = {
        { "host", "muster", BENCH_MUSTER, batch, &plain, { MPI, MPI_SHARED, PTHREAD } },
        { "host", "muster with a label", BENCH_MUSTER, batch, &labelled, { MPI, "muster" } },
        { "host", "muster_any", BENCH_MUSTER, batch, &any, { ALLREDUCE, "muster" } },
        { "host", "muster_sum", BENCH_MUSTER, batch, &sum, { ALLREDUCE, "muster" } },
        { "host", "muster_mark", BENCH_MUSTER, batch, &mark, { "muster" } },
        { "host", PTHREAD, BENCH_PEER, batch, &pthread, { 0 } },
        /* Keep the MPI forms last: those that this MPI lacks are left out from the end. */
        { "host", MPI, BENCH_PEER, batch, &mpi, { 0 } },
        { "host", ALLREDUCE, BENCH_PEER, batch, &allreduce, { 0 } },
        { "host", MPI_SHARED, BENCH_PEER, batch, &shared, { 0 } },
    };
    int count = sizeof forms / sizeof *forms;
    while (!((const struct loop *)forms[count - 1].context)->call)
        count--;
    bool succeeded = bench_run(bench, forms, count);
    muster_close(barriers.muster);
    return succeeded;
}

static bool run_crowd(const struct bench *bench, const struct barriers *barriers, const char *suite,
                      int count, const char *name, const char *peer_name)
{
    struct loop muster = { call_wait, barriers->muster, count };
    struct loop pthread = { call_pthread, barriers->pthread, count };
    const struct bench_form forms[] = {
        { suite, name, BENCH_MUSTER, batch, &muster, { peer_name } },
        { suite, peer_name, BENCH_PEER, batch, &pthread, { 0 } },
    };
    return bench_run(bench, forms, 2);
}

bool suite_scale(const struct bench *bench)
{
    struct barriers barriers;
    if (!barriers_open(bench, "scale", &barriers))
        return false;
    bool succeeded =
        run_crowd(bench, &barriers, "scale", SCALE_ARRIVALS / bench->ranks, "muster", PTHREAD);
    muster_close(barriers.muster);
    return succeeded;
}

static void spin(void)
{
    for (;;)
        continue;
}

bool suite_crowded(const struct bench *bench)
{
    struct barriers barriers;
    if (!barriers_open(bench, "crowded", &barriers))
        return false;
    bool succeeded = run_crowd(bench, &barriers, "crowded", SLEEPING_BATCH, "muster", PTHREAD);

    /* There are four ranks to a core, so a busy process from every fourth rank makes one for each
     * core. */
    pid_t neighbour = bench->rank % 4 == 0 ? child_fork() : -1;
    if (neighbour == 0)
        spin();
    succeeded = succeeded && run_crowd(bench, &barriers, "crowded", SLEEPING_BATCH,
                                       "muster, busy cores", PTHREAD ", busy cores");
    if (neighbour > 0)
        child_kill(neighbour);
    muster_close(barriers.muster);
    return succeeded;
}

/* The suite "open": making a barrier, and closing it again. */

#define OPEN_BATCH 20

static double open_batch(void *unused)
{
    (void)unused;
    uint64_t start_ns = clock_monotonic_ns();
    for (int i = 0; i < OPEN_BATCH; i++) {
        muster_barrier *barrier = rank_open(NULL, "open", 0, 1);
        if (!barrier)
            return -1;
        muster_close(barrier);
    }
    return (double)(clock_monotonic_ns() - start_ns) / OPEN_BATCH;
}

bool suite_open(const struct bench *bench)
{
    const struct bench_form form = {
        "open", "open and close", BENCH_MUSTER, open_batch, NULL, { 0 }
    };
    return bench_run(bench, &form, 1);
}
