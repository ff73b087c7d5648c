/* A one-shot all-reduce, as inference engines use for small tensors: every rank reads all ranks'
 * inputs, and adds them up. Block k of each rank meets block k of the others on channel k, once so
 * that all inputs are written, and once so that none is overwritten too soon.
 *
 *     muster run -n 4 -- ./allreduce-cuda [STEPS]
 *
 * Each step has other inputs, and every sum is checked. */
#include <muster/device.h>
#include <muster/gpu.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr int most_ranks = 8;
constexpr int blocks = 4;
constexpr int threads = 256;
constexpr int values = blocks * threads;

struct inputs {
    float *of_rank[most_ranks];
    int rank;
    int ranks;
};

static __global__ void all_reduce(muster_device first, inputs in, float *out)
{
    const muster_device d = muster_device_channel(first, blockIdx.x);
    const int at = blockIdx.x * threads + threadIdx.x;
    if (muster_sync_block(d) != MUSTER_OK)
        return;
    float sum = 0;
    for (int rank = 0; rank < most_ranks; rank++)
        sum += rank < in.ranks ? in.of_rank[rank][at] : 0;
    if (muster_sync_block(d) == MUSTER_OK)
        out[at] = sum;
}

static __global__ void produce(float *own, int rank, int step)
{
    const int at = blockIdx.x * threads + threadIdx.x;
    own[at] = (float)((rank + 1) * ((at + step) % 1000));
}

static __global__ void check(const float *out, int ranks, int step, unsigned *wrong)
{
    const int at = blockIdx.x * threads + threadIdx.x;
    if (out[at] != (float)(ranks * (ranks + 1) / 2 * ((at + step) % 1000)))
        atomicAdd(wrong, 1);
}

static void must(bool is_fine, const char *error)
{
    if (is_fine)
        return;
    fprintf(stderr, "%s\n", error);
    exit(1);
}

static void must(muster_code code)
{
    must(code == MUSTER_OK, muster_last_error());
}

static void must(cudaError_t error)
{
    must(error == cudaSuccess, cudaGetErrorString(error));
}

/* Gives each rank an input that the others can read. The handles travel a word at a time. */
static inputs inputs_share(muster_barrier *barrier, int rank, int ranks)
{
    inputs in = { {}, rank, ranks };
    cudaIpcMemHandle_t handles[most_ranks];
#ifdef __HIPCC__ /* HIP keeps hipMalloc's memory coherent between cards only at a synchronize. */
    must(hipExtMallocWithFlags((void **)&in.of_rank[rank], values * sizeof(float),
                               hipDeviceMallocFinegrained));
#else
    must(cudaMalloc((void **)&in.of_rank[rank], values * sizeof(float)));
#endif
    must(cudaIpcGetMemHandle(&handles[rank], in.of_rank[rank]));
    for (size_t at = 0; at < sizeof handles[0]; at += sizeof(uint64_t)) {
        uint64_t word, words[most_ranks];
        memcpy(&word, (char *)&handles[rank] + at, sizeof word);
        must(muster_exchange(barrier, "share", word, words, most_ranks, NULL));
        for (int other = 0; other < ranks; other++)
            memcpy((char *)&handles[other] + at, &words[other], sizeof word);
    }
    for (int other = 0; other < ranks; other++)
        if (other != rank)
            must(cudaIpcOpenMemHandle((void **)&in.of_rank[other], handles[other],
                                      cudaIpcMemLazyEnablePeerAccess));
    return in;
}

int main(int argc, char **argv)
{
    const int steps = argc > 1 ? atoi(argv[1]) : 100;
    must(steps > 0, "usage: allreduce [STEPS], with at least one step");
    int device;
    muster_info info;
    muster_device d;
    muster_barrier *barrier;
    muster_options options = MUSTER_OPTIONS_INIT;
    options.channels = blocks;
    must(muster_gpu_open(&options, MUSTER_GPU_BY_RANK, &barrier));
    must(muster_info_get(barrier, &info));
    must(info.ranks <= most_ranks, "this example takes at most 8 ranks");
    must(muster_gpu_ordinal(barrier, &device));
    must(cudaSetDevice(device));

    float *out;
    unsigned *wrong, wrong_here;
    must(cudaMalloc((void **)&out, values * sizeof *out));
    must(cudaMalloc((void **)&wrong, sizeof *wrong));
    must(cudaMemset(wrong, 0, sizeof *wrong));
    const inputs in = inputs_share(barrier, info.rank, info.ranks);
    must(muster_gpu_device(barrier, &d));
    for (int step = 0; step < steps; step++) {
        produce<<<blocks, threads>>>(in.of_rank[info.rank], info.rank, step);
        all_reduce<<<blocks, threads>>>(d, in, out);
        check<<<blocks, threads>>>(out, info.ranks, step, wrong);
    }
    must(cudaMemcpy(&wrong_here, wrong, sizeof wrong_here, cudaMemcpyDefault));
    must(muster_check(barrier));

    int64_t wrong_in_all;
    must(muster_sum(barrier, wrong_here, &wrong_in_all));
    if (info.rank == 0)
        printf("%d all-reduces by %d ranks: %lld wrong sums\n", steps, info.ranks,
               (long long)wrong_in_all);
    muster_close(barrier);
    return wrong_in_all != 0;
}
