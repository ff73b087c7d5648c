/* The GPU puppet: the host puppet's commands, and these files' on top. Commands that launch return
 * at once. `finish` waits for the stream, and answers with what the last kernel reported. */
#ifndef TESTS_GPU_RANK_H
#define TESTS_GPU_RANK_H

#include <muster/gpu.h>
#include <muster/hold.h>

#include <initializer_list>
#include <vector>

#include "tests/programs/puppet.h"

constexpr int payload_words = 1024;
constexpr int report_values = MUSTER_WIRE_SEATS_MAX;

/* In device memory, zeroed before each kernel that reports. */
struct report {
    uint32_t codes; /* A bit for each code that any thread got. */
    uint32_t faults;
    muster_result result;
    uint64_t digest; /* Of every release stamp. */
    uint64_t values[report_values];
};

/* Made at open, because allocating can wait for a sibling's spinning kernel. */
struct gpu_rank {
    muster_barrier **barrier;
    int device;
    cudaStream_t streams[2];
    cudaGraphExec_t graph;
    report *reported;
    uint32_t *payload;
};

gpu_rank &rank_at(uint64_t handle);
/* Also makes the rank's device the thread's current one. */
gpu_rank &rank_of(puppet_call *call);
cudaStream_t stream_of(puppet_call *call);
muster_unit unit_of(puppet_call *call);
void must(cudaError_t error);

/* The handle with label=, relaxed= and on_channel= applied, and the shape from threads= and
 * blocks=. */
struct launch_plan {
    muster_code code;
    muster_device d;
    muster_unit unit;
    unsigned blocks;
    unsigned threads;
    cudaStream_t stream;
    report *reported;
};

launch_plan plan_of(puppet_call *call);

/* A file's commands and kernels. The kernels are loaded at the first open, so that only the
 * library's own loading is under test. */
struct part {
    part(std::initializer_list<puppet_command> commands,
         std::initializer_list<const void *> kernels);
};

__device__ inline bool is_first_thread()
{
    return threadIdx.x == 0 && threadIdx.y == 0 && blockIdx.x == 0;
}

/* Gives whether the code is MUSTER_OK. */
__device__ inline bool note(report *reported, muster_code code)
{
    atomicOr(&reported->codes, 1U << code);
    return code == MUSTER_OK;
}

/* Spins for up to longest_ns, one time in eight, by a seeded choice. */
__device__ inline void pause_at_random(const muster_device &d, uint64_t seed, uint64_t longest_ns)
{
    uint64_t random = muster_wire_checksum(seed, muster_device_rank(d), seed >> 3);
    random = (random ^ random >> 31) * 0x9e3779b97f4a7c15ULL;
    uint64_t until_ns = muster_detail::timer_ns(d.timer_scale) + (random >> 20) % (longest_ns + 1);
    while (longest_ns && random >> 61 == 0 && muster_detail::timer_ns(d.timer_scale) < until_ns)
        continue;
}

#endif
