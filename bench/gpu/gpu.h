/* What the GPU suites share. Each suite adds its forms, and main() runs them interleaved. */
#ifndef BENCH_GPU_GPU_H
#define BENCH_GPU_GPU_H

#include <algorithm>
#include <deque>
#include <functional>
#include <muster/device.h>
#include <muster/gpu.h>
#include <unistd.h>
#include <vector>

#include "bench/worker.h"

/* Exits on an error. The other ranks' next wait then fails, and names this rank. */
inline void must(muster_code code)
{
    if (code == MUSTER_OK)
        return;
    fprintf(stderr, "%s\n", muster_last_error());
    exit(1);
}

inline void must(cudaError_t error)
{
    if (error == cudaSuccess)
        return;
    fprintf(stderr, "%s\n", cudaGetErrorString(error));
    exit(1);
}

struct job {
    muster_barrier *host; /* For set-up. */
    int rank;
    int ranks;
    int device;
    int devices;
};

/* Opens the host barrier for set-up, and selects this rank's card. Ranks take the cards in turn. */
inline job job_join(uint64_t timeout_ms)
{
    job own;
    muster_info info;
    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = "set-up";
    options.timeout_ms = timeout_ms;
    must(muster_gpu_count(&own.devices));
    must(muster_open(&options, &own.host));
    must(muster_info_get(own.host, &info));
    own.rank = info.rank;
    own.ranks = info.ranks;
    own.device = own.rank % own.devices;
    must(cudaSetDevice(own.device));
    return own;
}

/* Returns every rank's `value`, by rank. The values travel over the host barrier, a word at a
 * time. */
template <class T> std::vector<T> job_gather(const job &own, const T &value)
{
    static_assert(sizeof(T) % sizeof(uint64_t) == 0, "only whole words can be carried");
    std::vector<T> all(own.ranks);
    std::vector<uint64_t> words(own.ranks);
    for (size_t at = 0; at < sizeof value; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, (const char *)&value + at, sizeof word);
        must(muster_exchange(own.host, "gather", word, words.data(), words.size(), NULL));
        for (int rank = 0; rank < own.ranks; rank++)
            memcpy((char *)&all[rank] + at, &words[rank], sizeof word);
    }
    return all;
}

/* Allocates zeroed device memory on every rank, and returns a pointer to each rank's, by rank. The
 * memory is never freed. */
template <class T> std::vector<T *> job_share(const job &own, size_t count)
{
    std::vector<T *> memory(own.ranks);
    cudaIpcMemHandle_t handle;
#ifdef __HIPCC__ /* HIP keeps hipMalloc's memory coherent between cards only at a synchronize. */
    must(hipExtMallocWithFlags((void **)&memory[own.rank], count * sizeof(T),
                               hipDeviceMallocFinegrained));
#else
    must(cudaMalloc((void **)&memory[own.rank], count * sizeof(T)));
#endif
    must(cudaMemset(memory[own.rank], 0, count * sizeof(T)));
    must(cudaDeviceSynchronize());
    must(cudaIpcGetMemHandle(&handle, memory[own.rank]));
    std::vector<cudaIpcMemHandle_t> handles = job_gather(own, handle);
    for (int rank = 0; rank < own.ranks; rank++)
        if (rank != own.rank)
            must(cudaIpcOpenMemHandle((void **)&memory[rank], handles[rank],
                                      cudaIpcMemLazyEnablePeerAccess));
    return memory;
}

/* The timeout of a worker's GPU barriers. Waits end by themselves, so no worker has to be
 * killed. */
constexpr uint64_t worker_timeout_ms = 15000;

/* MPI and NCCL have no timeout, so while this exists, SIGALRM ends a rank that waits too long. Use
 * one only where no kernel waits at a barrier, since a rank under MPS must not die while its
 * kernels run. */
struct setup_deadline {
    setup_deadline()
    {
        alarm(4 * worker_timeout_ms / 1000);
    }
    ~setup_deadline()
    {
        alarm(0);
    }
};

/* Whether a hand-written flag gives up after so many polls: some ten seconds. A trap would end
 * other programs under MPS. So it sets worker::stalled, which makes all later waits give up too.
 * That word carries no other data. */
inline __device__ bool flag_gives_up(uint32_t polls, uint32_t *stalled)
{
    if (!MUSTER_RARELY(polls % 4096 == 0))
        return false;
    if (polls >= 40000000)
        muster_detail::store(stalled, 1U);
    return muster_detail::load(stalled) != 0;
}

struct worker {
    struct bench bench;
    struct job job;
    cudaStream_t stream;
    bool has_peer_access;        /* Between all cards in use. job_share() needs it. */
    const struct mpi_peers *mpi; /* Null unless mpirun has started the ranks. */
    uint32_t *stalled;           /* In device memory. Not 0: a peer's barrier has timed out. */
    std::vector<bench_form> forms;
    std::deque<std::function<double()>> batches;

    /* Opens a barrier on this rank's card, and waits there once to connect the ranks. run() closes
     * it. If d is not null, *d gets the handle for kernels. */
    muster_barrier *open(const char *name, muster_mode mode, muster_device *d = NULL,
                         uint32_t channels = 1);

    /* Adds a form whose batch times itself, and returns the mean cost of one barrier in ns. */
    void add(const char *suite, const char *name, bench_role role, std::function<double()> batch,
             std::vector<const char *> against = {});

    /* Adds a form whose batch enqueues `count` barriers on the stream, and is timed until they have
     * run. All ranks start together, and the sample is the slowest rank's. */
    void add_timed(const char *suite, const char *name, bench_role role, int count,
                   std::function<void()> enqueue, std::vector<const char *> against = {});

    /* Runs one batch as add_timed() describes, and returns the mean cost of one barrier in ns. */
    double time_batch(int count, const std::function<void()> &enqueue);

    /* Gives a graph of what `enqueue` puts on the stream. It is never freed. */
    cudaGraphExec_t capture(const std::function<void()> &enqueue);

    /* Adds a form to the suite "graph", which replays a graph of what `enqueue` puts on the
     * stream. */
    void add_graph(const char *name, bench_role role, int count, std::function<void()> enqueue,
                   std::vector<const char *> against = {});

    /* The longest time that any rank has taken since its own started_ns. It waits for all ranks. */
    double slowest_ns(uint64_t started_ns);

    /* Runs and prints the forms, closes the barriers, and clears both lists. Exits if a batch
     * fails. */
    void run();

    std::vector<muster_barrier *> barriers;
};

muster_options worker_options(const char *name, muster_mode mode);

/* How many barriers a batch has. */
constexpr int batch_in_kernel = 5000;
constexpr int batch_on_stream = 1000;

constexpr int block_threads = 128; /* Of the forms that wait as a block. */

/* Copies the values to device memory, which is never freed, and waits for the copy. */
template <class T> T *device_copy(const std::vector<T> &values)
{
    T *copy;
    must(cudaMalloc((void **)&copy, values.size() * sizeof(T)));
    must(cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
    must(cudaDeviceSynchronize());
    return copy;
}

/* Launches an empty kernel. It stands for the work between barriers in the "+ kernel" forms. */
void small_kernel_launch(cudaStream_t stream);

void flag_forms_add(worker &w);
void kernel_suite_add(worker &w);
void allreduce_suite_add(worker &w);
void grid_suite_add(worker &w);
void stream_suites_add(worker &w);
void jacobi_suite_add(worker &w);

/* These two suites measure at once, instead of adding forms for main() to interleave. Call them
 * with all other GPU barriers closed. */
void open_suite_run(worker &w);
void scale_suite_run(worker &w);

/* This suite forks its own ranks. False: it failed, and has said why. */
bool death_suite_run(const struct bench &bench);

/* In a worker built without their library, these do nothing, and nvshmem_barrier_on() returns an
 * empty std::function. */
void nccl_forms_add(worker &w);
void nccl_finish();
void nvshmem_forms_add(worker &w);
std::function<void()> nvshmem_barrier_on(cudaStream_t stream);
void nvshmem_finish();

#endif
