/* The suite "gpu-scale": 32 to 256 ranks in kernels. Each process runs its ranks as the blocks of
 * one kernel, which needs only one work queue. */
#include <muster/device.h>
#include <string>

#include "bench/gpu/gpu.h"
#include "common/util/clock.h"

using namespace muster_detail;

constexpr int most_ranks = MUSTER_WIRE_SEATS_MAX;
constexpr int peers_of_lane = most_ranks / 32;
constexpr int batch_on_device = 1000;
constexpr int pinned_arrivals = 12800; /* In a batch, by all ranks together. */

/* Each block is one rank. Its handle is not a kernel argument here, and so takes registers. The
 * launch bounds leave enough registers for that. */
static __global__ void __launch_bounds__(block_threads, 5)
    block_syncs(const muster_device *handles, int count)
{
    const muster_device d = handles[blockIdx.x];
    for (int i = 0; i < count; i++)
        if (muster_sync_block(d) != MUSTER_OK)
            return;
}

/* The bare flag of flag.cu, for more ranks than a warp has lanes. Each rank is one warp, in which
 * each lane serves several peers. */
static __global__ void wide_flags(uint64_t *const *flags_of_process, uint32_t process,
                                  uint32_t ranks, uint64_t first, uint32_t *stalled)
{
    const uint32_t rank = process * gridDim.x + blockIdx.x;
    const uint64_t *own = flags_of_process[process] + blockIdx.x * most_ranks + threadIdx.x;
    uint64_t *theirs[peers_of_lane];
#pragma unroll
    for (int i = 0; i < peers_of_lane; i++) {
        const uint32_t peer = i * blockDim.x + threadIdx.x;
        theirs[i] = peer < ranks
                        ? flags_of_process[peer / gridDim.x] + peer % gridDim.x * most_ranks + rank
                        : nullptr;
    }
    for (uint64_t generation = first; generation < first + batch_on_device; generation++) {
        release();
#pragma unroll
        for (int i = 0; i < peers_of_lane; i++)
            store_if(theirs[i] != nullptr, theirs[i], generation);
        for (uint32_t polls = 1;; polls++) {
            uint64_t seen[peers_of_lane];
            bool has_all = true;
#pragma unroll
            for (int i = 0; i < peers_of_lane; i++)
                seen[i] = theirs[i] ? poll(own + i * blockDim.x) : generation;
#pragma unroll
            for (int i = 0; i < peers_of_lane; i++)
                has_all &= seen[i] >= generation;
            if (warp_all(has_all) || warp_all(flag_gives_up(polls, stalled)))
                break;
        }
        acquire_polled(); /* Pairs with release() in the peers. */
    }
}

/* Opens and connects this process's ranks of one barrier. Gives whether all ranks write straight to
 * each other's device memory. */
static bool ranks_open(worker &w, const std::string &name, muster_mode mode,
                       std::vector<muster_device> &handles)
{
    const size_t before = w.barriers.size();
    muster_options options = worker_options(name.c_str(), mode);
    options.ranks = w.bench.ranks;
    for (size_t i = 0; i < handles.size(); i++) {
        muster_barrier *barrier;
        options.rank = (int32_t)(w.job.rank * handles.size() + i);
        must(muster_gpu_open(&options, w.job.device, &barrier));
        w.barriers.push_back(barrier);
    }
    must(muster_wait(w.job.host, "opened", NULL));
    int are_peers = 1;
    for (size_t i = 0; i < handles.size(); i++) {
        muster_info info;
        must(muster_gpu_device(w.barriers[before + i], &handles[i]));
        must(muster_info_get(w.barriers[before + i], &info));
        are_peers &= info.mode == MUSTER_MODE_PEER;
    }
    must(muster_all(w.job.host, are_peers, &are_peers));
    return are_peers;
}

/* Gives how long the ranks took to open and connect. */
static double muster_form_add(worker &w, muster_mode mode)
{
    const bool is_pinned = mode == MUSTER_MODE_PINNED;
    const unsigned blocks = w.bench.ranks / w.job.ranks;
    std::vector<muster_device> handles(blocks);
    const uint64_t started_ns = clock_monotonic_ns();
    const bool are_peers = ranks_open(
        w, (is_pinned ? "pinned-" : "peer-") + std::to_string(w.bench.ranks), mode, handles);
    const double open_ns = w.slowest_ns(started_ns);
    if (!is_pinned && !are_peers) {
        if (w.job.rank == 0)
            fprintf(stderr, "gpu-scale: %d ranks did not all get mode peer\n", w.bench.ranks);
        return open_ns;
    }
    const bench_form opening = { "gpu-scale",  is_pinned ? "opening, pinned" : "opening, peer",
                                 BENCH_MUSTER, NULL,
                                 NULL,         {} };
    bench_print_form(&w.bench, &opening, NULL, &open_ns, 1);

    const muster_device *on_device = device_copy(handles);
    const int count = is_pinned ? pinned_arrivals / w.bench.ranks : batch_on_device;
    w.add_timed("gpu-scale", is_pinned ? "muster pinned" : "muster block", BENCH_MUSTER, count,
                [&w, blocks, on_device, count] {
                    block_syncs<<<blocks, block_threads, 0, w.stream>>>(on_device, count);
                },
                { "bare flag" });
    return open_ns;
}

void scale_suite_run(worker &w)
{
    if (!bench_wants(&w.bench, "gpu-scale"))
        return;
    cudaDeviceProp card;
    must(cudaGetDeviceProperties(&card, w.job.device));
    const int processes = w.job.ranks;
    uint64_t **flags =
        w.has_peer_access
            ? device_copy(job_share<uint64_t>(w.job, most_ranks / processes * most_ranks))
            : NULL;
    uint64_t generation = 1;

    /* In mode peer each rank maps every other's inbox, so twice the ranks may take four times as
     * long to open. Mode peer is skipped once that estimate exceeds one second for each of
     * --rounds. */
    double peer_open_ns = 0;
    for (int ranks = 32; ranks <= most_ranks; ranks *= 2) {
        w.bench.ranks = ranks / processes * processes;
        peer_open_ns *= 4;
        if (peer_open_ns <= (double)NS_PER_S * w.bench.rounds)
            peer_open_ns = muster_form_add(w, MUSTER_MODE_AUTO);
        else if (w.job.rank == 0)
            fprintf(stderr,
                    "gpu-scale: mode peer at %d ranks needs some %.0f s to open; give at least as "
                    "many --rounds\n",
                    ranks, peer_open_ns / NS_PER_S + 0.5);
        muster_form_add(w, MUSTER_MODE_PINNED);
        if (flags)
            w.add_timed("gpu-scale", "bare flag", BENCH_PEER, batch_on_device, [&] {
                wide_flags<<<w.bench.ranks / processes, card.warpSize, 0, w.stream>>>(
                    flags, w.job.rank, w.bench.ranks, generation, w.stalled);
                generation += batch_on_device;
            });
        w.run();
    }
    w.bench.ranks = processes;
}
