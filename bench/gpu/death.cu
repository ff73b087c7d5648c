/* The suite "gpu-death": from SIGKILL until the host sees that a waiting kernel has returned. */
#include <muster/device.h>
#include <sys/wait.h>

#include "bench/gpu/gpu.h"

extern "C" {
#include "bench/host/host.h"
}

constexpr size_t device_bytes = 2ULL << 30; /* Every rank holds this much on the card. */

static __global__ void wait_and_report(muster_device d, uint32_t *has_returned)
{
    /* The code is ignored, since kernel_wait() gets it from muster_check(). */
    [[maybe_unused]] const muster_code code = muster_sync_block(d);
    muster_detail::store(has_returned, 1U);
}

static muster_barrier *gpu_rank_open(const char *socket, const char *name, int rank, int ranks)
{
    muster_barrier *barrier;
    muster_options options = MUSTER_OPTIONS_INIT;
    void *held;
    options.socket = socket;
    options.name = name;
    options.rank = rank;
    options.ranks = ranks;
    options.mode = MUSTER_MODE_PINNED;
    options.timeout_ms = worker_timeout_ms;
    must(cudaMalloc(&held, device_bytes));
    must(cudaMemset(held, 1, device_bytes));
    must(muster_gpu_open(&options, 0, &barrier));
    return barrier;
}

static muster_code kernel_wait(muster_barrier *barrier)
{
    muster_device d;
    uint32_t *has_returned;
    must(cudaHostAlloc((void **)&has_returned, sizeof *has_returned, cudaHostAllocMapped));
    must(muster_gpu_device(barrier, &d));
    *has_returned = 0;
    wait_and_report<<<1, 128>>>(d, has_returned);
    must(cudaGetLastError());
    /* Pairs with nothing: the host reads nothing else that the kernel wrote. */
    while (!__atomic_load_n(has_returned, __ATOMIC_RELAXED))
        continue;
    return muster_check(barrier);
}

/* Prints the card's name from a child process, since a process that has used the card cannot fork
 * ranks that use it. */
static void print_card(const struct bench &bench)
{
    const pid_t child = fork();
    if (child == 0) {
        cudaDeviceProp card;
        if (cudaGetDeviceProperties(&card, 0) == cudaSuccess)
            bench_print_hardware(&bench, card.name, 1);
        _exit(0);
    }
    if (child > 0)
        waitpid(child, NULL, 0);
}

bool death_suite_run(const struct bench &bench)
{
    print_card(bench);
    static const death_ranks in_kernels = { "gpu-death", gpu_rank_open, kernel_wait };
    return suite_death_of(&bench, &in_kernels);
}
