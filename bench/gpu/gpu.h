/* What the GPU suites share. Each suite adds its forms, and main() runs them interleaved. */
#ifndef BENCH_GPU_GPU_H
#define BENCH_GPU_GPU_H

#include <algorithm>
#include <deque>
#include <functional>
#include <unistd.h>

#include "bench/worker.h"
#include "examples/job.h"

/* Every wait in a worker is bounded by this, so none ever has to be killed. */
constexpr uint64_t worker_timeout_ms = 15000;

/* MPI has no timeout, so SIGALRM ends a rank that waits there in vain. Hold one only where no
 * kernel waits, since a rank under MPS must not die while its kernels run. */
struct mpi_deadline {
    mpi_deadline()
    {
        alarm(4 * worker_timeout_ms / 1000);
    }
    ~mpi_deadline()
    {
        alarm(0);
    }
};

struct worker {
    struct bench bench;
    struct job job;
    cudaStream_t stream;
    bool has_peer_access;        /* Between all cards in use. job_share() needs it. */
    const struct mpi_peers *mpi; /* Null unless mpirun has started the ranks. */
    std::vector<bench_form> forms;
    std::deque<std::function<double()>> batches;

    /* A barrier on this rank's card, connected, and closed at the end. */
    muster_barrier *open(const char *name, muster_mode mode, muster_device *d = NULL);

    /* A form whose batch gives its own cost. */
    void add(const char *suite, const char *name, bench_role role, std::function<double()> batch,
             std::vector<const char *> against = {});

    /* A form whose batch enqueues `count` barriers on the stream, and is timed until they have run.
     * All ranks start together, and the sample is the slowest rank's. */
    void add_timed(const char *suite, const char *name, bench_role role, int count,
                   std::function<void()> enqueue, std::vector<const char *> against = {});

    /* One batch of such a form. */
    double time_batch(int count, const std::function<void()> &enqueue);

    /* A form that replays a graph of what `enqueue` puts on the stream. */
    void add_graph(const char *name, bench_role role, int count, std::function<void()> enqueue,
                   std::vector<const char *> against = {});

    /* The longest that any rank has taken since its own start. It is a barrier, too. */
    double slowest_ns(uint64_t started_ns);

    /* Runs and prints the forms, closes the barriers, and forgets both. Exits if a batch fails. */
    void run();

    std::vector<muster_barrier *> barriers;
};

muster_options worker_options(const char *name, muster_mode mode);

/* How many barriers a batch has. */
constexpr int batch_in_kernel = 5000;
constexpr int batch_on_stream = 1000;

/* It is never freed. The copy has landed when this returns. */
template <class T> T *device_copy(const std::vector<T> &values)
{
    T *copy;
    must(cudaMalloc((void **)&copy, values.size() * sizeof(T)));
    must(cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
    must(cudaDeviceSynchronize());
    return copy;
}

/* The work between barriers, in the forms that have some. */
void small_kernel_launch(cudaStream_t stream);

void flag_forms_add(worker &w);
void kernel_suite_add(worker &w);
void grid_suite_add(worker &w);
void stream_suites_add(worker &w);
void jacobi_suite_add(worker &w);

/* These run by themselves, and need all other GPU barriers closed. */
void open_suite_run(worker &w);
void scale_suite_run(worker &w);

/* It makes its own ranks. False: it failed, and has said why. */
bool death_suite_run(const struct bench &bench);

/* In a worker that is built without NVSHMEM, these do nothing and the function is empty. */
void nvshmem_forms_add(worker &w);
std::function<void()> nvshmem_barrier_on(cudaStream_t stream);
void nvshmem_finish();

#endif
