/* The form "bare flag": the least that a barrier can cost if it makes writes visible. Each lane
 * raises this rank's flag in one other rank's memory, and waits for that rank's flag. It has no
 * stamps, keeps no record, and cannot say who is missing. */
#include <muster/device.h>

#include "bench/gpu/gpu.h"

using namespace muster_detail;

struct flags {
    uint64_t *const *of_rank;
    uint32_t rank;
    uint32_t ranks;
    uint32_t *stalled;
};

struct lane_flags {
    uint64_t *theirs;
    const uint64_t *own;
    bool has_peer;
};

static __device__ lane_flags lane_flags_of(const flags &all)
{
    const uint32_t peer = threadIdx.x % all.ranks;
    return { all.of_rank[peer] + all.rank, all.of_rank[all.rank] + peer,
             threadIdx.x < all.ranks && peer != all.rank };
}

/* False: it gave up, after some ten seconds. The whole warp takes every branch, which is a tenth
 * faster than if each lane polled by itself. */
static __device__ bool flags_sync(const lane_flags &lane, uint64_t generation, uint32_t *stalled)
{
    uint32_t polls = 40000000;
    release();
    store_if(lane.has_peer, lane.theirs, generation);
    bool has_all;
#pragma unroll 1
    do {
        has_all = warp_all((poll(lane.own) >= generation) | !lane.has_peer);
        polls--;
    } while (!has_all & (polls != 0));
    acquire_polled(); /* Pairs with release() in the peer. */
    if (polls == 0)
        store(stalled, 1U);
    return polls != 0;
}

static __global__ void flags_in_kernel(flags all, uint64_t first)
{
    const lane_flags lane = lane_flags_of(all);
#pragma unroll 1
    for (uint64_t generation = first; generation < first + batch_in_kernel; generation++)
        if (!flags_sync(lane, generation, all.stalled))
            return;
}

/* A graph replays with the same arguments, so the generation cannot be one. It is kept in the
 * rank's flag in its own memory, which no other rank uses. */
static __global__ void flags_on_stream(flags all)
{
    const lane_flags lane = lane_flags_of(all);
    uint64_t *count = all.of_rank[all.rank] + all.rank;
    stream_order_keep();
    const uint64_t generation = load_device(count) + 1;
    if (warp_all(!load(all.stalled))) /* A stall ends the whole batch. */
        flags_sync(lane, generation, all.stalled);
    store_device(count, generation);
}

static flags flags_share(worker &w, unsigned warp)
{
    return { device_copy(job_share<uint64_t>(w.job, warp)), (uint32_t)w.job.rank,
             (uint32_t)w.job.ranks, w.stalled };
}

/* Launches the kernel as Muster launches its stream waits. */
static void step_launch(const flags &all, const cudaDeviceProp &card, cudaStream_t stream)
{
#ifdef __HIPCC__
    flags_on_stream<<<1, card.warpSize, 0, stream>>>(all);
#else
    cudaLaunchAttribute dependent = {};
    dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = { 1,          (unsigned)card.warpSize, 0, stream,
                                        &dependent, card.major >= 9 };
    must(cudaLaunchKernelEx(&config, flags_on_stream, all));
#endif
}

void flag_forms_add(worker &w)
{
    cudaDeviceProp card;
    must(cudaGetDeviceProperties(&card, w.job.device));
    const unsigned warp = card.warpSize;
    if (w.job.ranks > (int)warp || !w.has_peer_access)
        return;
    if (bench_wants(&w.bench, "kernel")) {
        const flags all = flags_share(w, warp);
        uint64_t first = 1;
        w.add_timed("kernel", "bare flag", BENCH_PEER, batch_in_kernel,
                    [&w, all, first, warp]() mutable {
                        flags_in_kernel<<<1, warp, 0, w.stream>>>(all, first);
                        first += batch_in_kernel;
                    });
    }
    if (bench_wants(&w.bench, "stream") || bench_wants(&w.bench, "graph")) {
        const flags all = flags_share(w, warp);
        auto enqueue = [&w, all, card] {
            for (int i = 0; i < batch_on_stream; i++)
                step_launch(all, card, w.stream);
        };
        w.add_timed("stream", "bare flag", BENCH_PEER, batch_on_stream, enqueue);
        w.add_graph("bare flag", BENCH_PEER, batch_on_stream, enqueue);
    }
}
