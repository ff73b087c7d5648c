/* NVSHMEM's barriers, as peers in the same run. */
#include <nvshmem.h>
#include <nvshmemx.h>
#include <string>
#include <unistd.h>

#include "bench/gpu/gpu.h"

enum form {
    BY_THREAD,
    BY_WARP,
    BY_BLOCK,
    SYNC_THREAD,
    SYNC_WARP,
    SYNC_BLOCK,
    SUM,
    SUM_WARP
};

static bool is_starting;
static bool has_started;

template <form which> static __global__ void barriers(long *words)
{
    for (int i = 0; i < batch_in_kernel; i++) {
        if (which == BY_THREAD)
            nvshmem_barrier_all();
        else if (which == BY_WARP)
            nvshmemx_barrier_all_warp();
        else if (which == BY_BLOCK)
            nvshmemx_barrier_all_block();
        else if (which == SYNC_THREAD)
            nvshmem_sync_all();
        else if (which == SYNC_WARP)
            nvshmemx_sync_all_warp();
        else if (which == SYNC_BLOCK)
            nvshmemx_sync_all_block();
        else if (which == SUM_WARP)
            nvshmemx_long_sum_reduce_warp(NVSHMEM_TEAM_WORLD, words + 1, words, 1);
        else
            nvshmemx_long_sum_reduce_block(NVSHMEM_TEAM_WORLD, words + 1, words, 1);
    }
}

/* NVSHMEM's best settings for one host. Variables that the user has set stay. */
static void settings_choose(const job &own)
{
    setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 0);
    setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 0);
    setenv("NVSHMEM_DISABLE_NCCL", "1", 0);
    setenv("NVSHMEM_SYMMETRIC_SIZE", "64M", 0);
    /* Makes NVSHMEM's thread and warp barriers take one round of messages, as its block barriers
     * do. By default they take log2(ranks) rounds. */
    setenv("NVSHMEM_BARRIER_TG_DISSEM_KVAL", std::to_string(std::max(2, own.ranks)).c_str(), 0);
}

/* An atexit() handler, since NVSHMEM mostly calls exit() when it cannot start. It changes the
 * status to BENCH_EXIT_CANNOT_RUN, so that `muster bench` goes on without NVSHMEM. */
static void exit_as_cannot_run()
{
    if (!is_starting)
        return;
    fprintf(stderr, "NVSHMEM did not start; set NVSHMEM_DEBUG=WARN to see why\n");
    _exit(BENCH_EXIT_CANNOT_RUN);
}

static void start(const job &own)
{
    settings_choose(own);
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    if (own.rank == 0)
        nvshmemx_get_uniqueid(&id);
    id = job_gather(own, id)[0];
    nvshmemx_set_attr_uniqueid_args(own.rank, own.ranks, &id, &attributes);
    is_starting = atexit(exit_as_cannot_run) == 0;
    if (nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) != 0)
        exit(1);
    is_starting = false;
    has_started = true;
}

std::function<void()> nvshmem_barrier_on(cudaStream_t stream)
{
    return [stream] { nvshmemx_barrier_all_on_stream(stream); };
}

void nvshmem_forms_add(worker &w)
{
    if (!bench_wants(&w.bench, "kernel") && !bench_wants(&w.bench, "stream") &&
        !bench_wants(&w.bench, "graph") && !bench_wants(&w.bench, "jacobi"))
        return;
    if (!w.has_peer_access)
        return;
    start(w.job);
    int major, minor, patch;
    char version[48];
    nvshmemx_vendor_get_version_info(&major, &minor, &patch);
    snprintf(version, sizeof version, "%d.%d.%d", major, minor, patch);
    bench_print_version(&w.bench, "NVSHMEM", version);

    long *words = (long *)nvshmem_calloc(2, sizeof(long));
    auto add = [&w, words](const char *name, void (*kernel)(long *), unsigned threads) {
        w.add_timed("kernel", name, BENCH_PEER, batch_in_kernel,
                    [&w, kernel, threads, words] { kernel<<<1, threads, 0, w.stream>>>(words); });
    };
    /* NVSHMEM's block forms are fastest with one warp. */
    add("NVSHMEM thread", barriers<BY_THREAD>, 1);
    add("NVSHMEM warp", barriers<BY_WARP>, 32);
    add("NVSHMEM block", barriers<BY_BLOCK>, 32);

    add("NVSHMEM sync thread", barriers<SYNC_THREAD>, 1);
    add("NVSHMEM sync warp", barriers<SYNC_WARP>, 32);
    add("NVSHMEM sync block", barriers<SYNC_BLOCK>, 32);
    add("NVSHMEM sum", barriers<SUM>, 32);
    add("NVSHMEM sum warp", barriers<SUM_WARP>, 32);

    for (bool has_kernels : { false, true }) {
        const char *name = has_kernels ? "NVSHMEM + kernel" : "NVSHMEM";
        auto enqueue = [&w, has_kernels] {
            for (int i = 0; i < batch_on_stream; i++) {
                if (has_kernels)
                    small_kernel_launch(w.stream);
                nvshmemx_barrier_all_on_stream(w.stream);
            }
        };
        w.add_timed("stream", name, BENCH_PEER, batch_on_stream, enqueue);
        w.add_graph(name, BENCH_PEER, batch_on_stream, enqueue);
    }
}

void nvshmem_finish()
{
    if (has_started)
        nvshmem_finalize();
}
