/* The suite "allreduce", with Muster and with hand-written flags. */
#include <muster/hold.h>

#include "bench/gpu/allreduce.h"

using namespace allreduce;
using namespace muster_detail;

constexpr int calls = 400;
constexpr int flags_in_row = 16; /* A cache line. */

/* What inference engines write by hand. It has no stamps, and cannot say who is missing. */
static __device__ void flags_sync(const peers &all, uint64_t generation)
{
    __syncthreads();
    if ((int)threadIdx.x < all.ranks) {
        const uint64_t row = (blockIdx.x * 2 + (generation & 1)) * flags_in_row;
        const uint64_t *own = all.flags[all.rank] + row + threadIdx.x;
        release();
        store(all.flags[threadIdx.x] + row + all.rank, generation);
#pragma unroll 1
        for (uint32_t polls = 1; poll(own) < generation; polls++)
            if (flag_gives_up(polls, all.stalled))
                break;
        acquire_polled(); /* Pairs with release() in the peer. */
    }
    __syncthreads();
}

static __global__ void with_flags(IN_PLACE peers all, uint64_t *generations, float4 *out, int count)
{
    const uint64_t generation = generations[blockIdx.x];
    flags_sync(all, generation + 1);
    sum(all, out, count);
    flags_sync(all, generation + 2);
    if (threadIdx.x == 0)
        generations[blockIdx.x] = generation + 2;
}

/* The host checks the barrier after each batch, so the kernels ignore their last code. */
static __global__ void with_muster(IN_PLACE peers all, muster_device first, float4 *out, int count)
{
    const muster_device d = muster_device_channel(first, blockIdx.x);
    if (muster_sync_block(d) != MUSTER_OK)
        return;
    sum(all, out, count);
    [[maybe_unused]] const muster_code code = muster_sync_block(d);
}

static __global__ void with_hold(IN_PLACE peers all, muster_device first, float4 *out, int count)
{
    muster::hold hold(muster_device_channel(first, blockIdx.x), MUSTER_BLOCK);
    if (hold.sync() != MUSTER_OK)
        return;
    sum(all, out, count);
    [[maybe_unused]] const muster_code code = hold.sync();
}

static peers peers_share(worker &w)
{
    peers all = {};
    all.rank = w.job.rank;
    all.ranks = w.job.ranks;
    all.stalled = w.stalled;
    const std::vector<float4 *> in = job_share<float4>(w.job, vectors);
    const std::vector<uint64_t *> flags = job_share<uint64_t>(w.job, blocks * 2 * flags_in_row);
    std::copy(in.begin(), in.end(), all.in);
    std::copy(flags.begin(), flags.end(), all.flags);
    const std::vector<float> own(4 * vectors, (float)all.rank + 1);
    must(cudaMemcpy(in[all.rank], own.data(), sizeof(float4) * vectors, cudaMemcpyDefault));
    must(cudaDeviceSynchronize());
    return all;
}

bool allreduce::is_wanted(const worker &w)
{
    return bench_wants(&w.bench, "allreduce") && w.job.ranks <= most_ranks && w.has_peer_access;
}

const buffers &allreduce::buffers_of(worker &w)
{
    static const buffers shared = { peers_share(w), device_copy(std::vector<float4>(vectors)) };
    return shared;
}

void allreduce::form_add(worker &w, const char *name, bench_role role,
                         const std::function<void()> &launch, std::vector<const char *> against)
{
    float4 *out = buffers_of(w).out;
    const cudaGraphExec_t graph = w.capture([&] {
        for (int call = 0; call < calls; call++)
            launch();
    });
    auto batch = [&w, name, out, graph] {
        must(cudaMemsetAsync(out, 0, sizeof(float4) * vectors, w.stream));
        must(cudaStreamSynchronize(w.stream));
        const double call_ns = w.time_batch(calls, [&] { must(cudaGraphLaunch(graph, w.stream)); });
        std::vector<float> found(4 * vectors);
        must(cudaMemcpy(found.data(), out, sizeof(float4) * vectors, cudaMemcpyDefault));
        const float expected = (float)(w.job.ranks * (w.job.ranks + 1) / 2);
        if (std::count(found.begin(), found.end(), expected) == (ptrdiff_t)found.size())
            return call_ns;
        fprintf(stderr, "the all-reduce with %s gave a wrong sum\n", name);
        return -1.0;
    };
    w.add("allreduce", name, role, batch, against);
}

void allreduce_suite_add(worker &w)
{
    if (!is_wanted(w))
        return;
    const peers &all = buffers_of(w).all;
    float4 *out = buffers_of(w).out;
    uint64_t *generations = device_copy(std::vector<uint64_t>(blocks));
    muster_device d;
    w.open("allreduce", MUSTER_MODE_AUTO, &d, blocks);

    form_add(w, "flags", BENCH_PEER,
             [&] { with_flags<<<blocks, threads, 0, w.stream>>>(all, generations, out, vectors); });
    form_add(w, "muster", BENCH_MUSTER,
             [&] { with_muster<<<blocks, threads, 0, w.stream>>>(all, d, out, vectors); },
             { "flags", "NCCL" });
    form_add(w, "muster held", BENCH_MUSTER,
             [&] { with_hold<<<blocks, threads, 0, w.stream>>>(all, d, out, vectors); },
             { "flags", "muster" });
}
