/* What one collective costs in each C adapter. It needs a daemon, and no GPU:
 *
 *     muster exec -- BUILD/bench/adapter-cost
 *
 * NCCL's events are played to the plugin. MPI is called with one rank, through the adapter and past
 * it in turn. */
#include <dlfcn.h>
#include <muster/collectives.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "adapters/nccl_profiler.h"

#define CALLS 20000
#define ROUNDS 51

static int double_compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The thread's own time, which other work on the host does not add to. */
static double call_ns(void (*call)(void))
{
    struct timespec start, end;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    for (int i = 0; call && i < CALLS; i++)
        call();
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
    return ((double)(end.tv_sec - start.tv_sec) * 1e9 + (double)(end.tv_nsec - start.tv_nsec)) /
           CALLS;
}

static void measure(const char *name, void (*watched)(void), void (*plain)(void))
{
    double cost_ns[ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        cost_ns[round] = call_ns(watched) - call_ns(plain);
    qsort(cost_ns, ROUNDS, sizeof cost_ns[0], double_compare);
    printf("%-44s %4.0f ns (quartiles %.0f to %.0f)\n", name, cost_ns[ROUNDS / 2],
           cost_ns[ROUNDS / 4], cost_ns[ROUNDS * 3 / 4]);
}

static const struct nccl_profiler *plugin;
static void *context;
static uint8_t channels;

static void nccl_all_reduce(void)
{
    static uint64_t timer_ns;
    void *launch, *work, *kernel;
    struct nccl_event event = { .type = NCCL_LAUNCH };
    plugin->start_event(context, &launch, &event);
    event = (struct nccl_event){ .type = NCCL_COLLECTIVE,
                                 .collective = { .function = "AllReduce",
                                                 .datatype = "ncclFloat32",
                                                 .count = 256,
                                                 .channels = channels } };
    plugin->start_event(context, &work, &event);
    plugin->stop_event(work);
    plugin->stop_event(launch);
    for (uint8_t channel = 0; channel < channels; channel++) {
        event = (struct nccl_event){ .type = NCCL_KERNEL,
                                     .parent = work,
                                     .kernel = { channel, ++timer_ns } };
        plugin->start_event(context, &kernel, &event);
        plugin->record_state(kernel, 0, NULL);
        plugin->stop_event(kernel);
    }
}

static void nccl_measure(const char *name, uint8_t kernel_channels)
{
    int event_types;
    channels = kernel_channels;
    setenv("MUSTER_NCCL_KERNELS", channels ? "1" : "0", 1);
    plugin->init(&context, &event_types, name, channels, 1, 2, 0, NULL);
    measure(name, nccl_all_reduce, NULL);
    plugin->finalize(context);
}

#ifdef WITH_MPI
#include <mpi.h>

static __typeof__(MPI_Allreduce) *own_all_reduce;
static MPI_Comm comm;
static double in, out;

static void mpi_watched(void)
{
    MPI_Allreduce(&in, &out, 1, MPI_DOUBLE, MPI_SUM, comm);
}

static void mpi_plain(void)
{
    own_all_reduce(&in, &out, 1, MPI_DOUBLE, MPI_SUM, comm);
}

static void mpi_measure(void)
{
    Dl_info mpi;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &mpi);
    own_all_reduce =
        (__typeof__(own_all_reduce))dlsym(dlopen(mpi.dli_fname, RTLD_LAZY), "PMPI_Allreduce");
    MPI_Init(NULL, NULL);
    comm = MPI_COMM_WORLD;
    measure("MPI, on MPI_COMM_WORLD", mpi_watched, mpi_plain);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    measure("MPI, on another communicator", mpi_watched, mpi_plain);
    MPI_Finalize();
}
#endif

int main(void)
{
    const char *path = getenv("NCCL_PROFILER_PLUGIN");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    plugin = library ? dlsym(library, NCCL_PROFILER_SYMBOL) : NULL;
    if (!plugin || muster_collectives_watch(0, 1) != MUSTER_OK) {
        fprintf(stderr, "adapter-cost: nothing is watched; run it under `muster exec`\n");
        return 1;
    }
    nccl_measure("NCCL, enqueue events", 0);
    nccl_measure("NCCL, with kernel events on 1 channel", 1);
    nccl_measure("NCCL, with kernel events on 16 channels", 16);
#ifdef WITH_MPI
    mpi_measure();
#endif
    return 0;
}
