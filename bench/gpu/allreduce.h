/* The suite "allreduce": the kernel of examples/allreduce.cu, which waits twice for each launch, as
 * most real kernels wait once or twice. The launches are replayed in a graph. */
#ifndef BENCH_GPU_ALLREDUCE_H
#define BENCH_GPU_ALLREDUCE_H

#include "bench/gpu/gpu.h"

namespace allreduce
{

constexpr int most_ranks = 8;
constexpr int blocks = 12;
constexpr int threads = 512;
constexpr int vectors = 1024; /* 16 KiB, as in a step of decoding. */

struct peers {
    const float4 *in[most_ranks];
    uint64_t *flags[most_ranks]; /* For each block, a row for each parity. */
    uint32_t *stalled;
    int rank;
    int ranks;
};

/* Lets the kernels index their argument, with no copy on the stack. */
#ifdef __HIPCC__
#define IN_PLACE const
#else
#define IN_PLACE const __grid_constant__
#endif

inline __device__ void sum(const peers &all, float4 *out, int count)
{
    for (int i = blockIdx.x * threads + threadIdx.x; i < count; i += blocks * threads) {
        float4 total = {};
        for (int rank = 0; rank < all.ranks; rank++) {
            const float4 part = all.in[rank][i];
            total = { total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w };
        }
        out[i] = total;
    }
}

struct buffers {
    peers all;
    float4 *out;
};

bool is_wanted(const worker &w);

/* All forms use the same buffers. All ranks must make the first call together. */
const buffers &buffers_of(worker &w);

/* Adds a form that replays what `launch` enqueues, and checks the sum. */
void form_add(worker &w, const char *name, bench_role role, const std::function<void()> &launch,
              std::vector<const char *> against = {});

} // namespace allreduce

#endif
