/* The suite "jacobi": the time for one step of the Jacobi iteration for heat in a square plate.
 * Each rank has a strip of rows, and writes its outer rows straight into its neighbours' halo rows.
 * examples/jacobi.cu computes the same, with a kernel that is written for reading and not for
 * speed. */
#include <muster/launch.h>
#include <muster/multi_grid.h>

#include "bench/gpu/gpu.h"

constexpr int jacobi_block = 256;

/* A tile is the block of cells that one thread updates at a time. The thread loads all of it before
 * it stores any. That keeps the memory busy even with the few threads of a grid that must fit on
 * the card at once. */
constexpr int tile_rows = 4;
constexpr int tile_columns = 4;

/* Two copies of the strip take turns as source and target. Each has a halo row at either end. A row
 * is padded to whole cache lines, and the padding holds its right edge and the next row's left. */
struct strip {
    float *own;
    float *halo_above; /* In copy 0 of the neighbours' strips. Null at the plate's edge. */
    float *halo_below;
    size_t copy_size;
    int columns;
    int width; /* With the padding. */
    int rows;
    int first_row;
};

inline int strip_start(int size, int rank, int ranks)
{
    return (int)((int64_t)size * rank / ranks);
}

inline int strip_width(int size)
{
    return (size + 31) / 32 * 32 + 32;
}

inline size_t strip_copy_size(int size, int ranks)
{
    return (size_t)(size / ranks + 3) * strip_width(size);
}

__host__ __device__ inline int strip_tiles_across(const strip &s)
{
    return (s.columns + tile_columns - 1) / tile_columns;
}

__host__ __device__ inline int strip_tiles(const strip &s)
{
    return (s.rows + tile_rows - 1) / tile_rows * strip_tiles_across(s);
}

/* memory has two copies for each rank. */
inline strip strip_of(const job &own, int size, const std::vector<float *> &memory)
{
    strip s;
    s.own = memory[own.rank];
    s.copy_size = strip_copy_size(size, own.ranks);
    s.columns = size;
    s.width = strip_width(size);
    s.first_row = strip_start(size, own.rank, own.ranks);
    s.rows = strip_start(size, own.rank + 1, own.ranks) - s.first_row;
    size_t rows_above = s.first_row - strip_start(size, own.rank - 1, own.ranks);
    s.halo_above = own.rank > 0 ? memory[own.rank - 1] + (rows_above + 1) * s.width : NULL;
    s.halo_below = own.rank + 1 < own.ranks ? memory[own.rank + 1] : NULL;
    return s;
}

/* Fills the strip with pseudo-random values, so that every cell changes at every step. */
static __global__ void jacobi_start(strip s)
{
    for (int cell = blockIdx.x * blockDim.x + threadIdx.x; cell < (s.rows + 2) * s.width;
         cell += gridDim.x * blockDim.x) {
        uint32_t place = (uint32_t)(s.first_row * s.width + cell);
        s.own[cell] = s.own[s.copy_size + cell] = (float)(place * 2654435761U >> 22);
    }
}

__device__ inline float jacobi_mean(float left, float right, float above, float below)
{
    return 0.25f * ((left + right) + (above + below));
}

__device__ inline void jacobi_relax_tile(const strip &s, int step, int top, int column)
{
    const float *from = s.own + step % 2 * s.copy_size + column;
    const size_t target = (step + 1) % 2 * s.copy_size + column;
    float4 cells[tile_rows + 2];
    float left[tile_rows];
    float right[tile_rows];
#pragma unroll
    for (int i = 0; i < tile_rows + 2; i++) {
        const float *start = from + min(top - 1 + i, s.rows + 1) * s.width;
        cells[i] = *(const float4 *)start;
        if (i >= 1 && i <= tile_rows) {
            left[i - 1] = start[-1];
            right[i - 1] = start[tile_columns];
        }
    }
#pragma unroll
    for (int i = 0; i < tile_rows; i++) {
        const int row = top + i;
        const float4 above = cells[i], old = cells[i + 1], below = cells[i + 2];
        /* What lies beyond the last column keeps its value. */
        float4 value;
        value.x = jacobi_mean(left[i], old.y, above.x, below.x);
        value.y = column + 1 < s.columns ? jacobi_mean(old.x, old.z, above.y, below.y) : old.y;
        value.z = column + 2 < s.columns ? jacobi_mean(old.y, old.w, above.z, below.z) : old.z;
        value.w = column + 3 < s.columns ? jacobi_mean(old.z, right[i], above.w, below.w) : old.w;
        if (row <= s.rows)
            *(float4 *)(s.own + target + row * s.width) = value;
        if (row == 1 && s.halo_above)
            *(float4 *)(s.halo_above + target) = value;
        if (row == s.rows && s.halo_below)
            *(float4 *)(s.halo_below + target) = value;
    }
}

__device__ inline void jacobi_relax(const strip &s, int step)
{
    const int across = strip_tiles_across(s);
#pragma unroll 1
    for (int tile = blockIdx.x * blockDim.x + threadIdx.x; tile < strip_tiles(s);
         tile += gridDim.x * blockDim.x)
        jacobi_relax_tile(s, step, 1 + tile / across * tile_rows, tile % across * tile_columns);
}

/* One step. A barrier on the stream must follow. */
static __global__ void jacobi_step(strip s, int step)
{
    jacobi_relax(s, step);
}

/* All steps, in one kernel that stays on the card. The launch bounds limit registers so that four
 * blocks fit on a multiprocessor, which slows the barrier's rare paths. */
static __global__ void __launch_bounds__(jacobi_block, 4)
    jacobi_steps(muster_device d, strip s, int steps)
{
    muster::multi_grid_group all = muster::this_multi_grid(d);
    for (int step = 0; step < steps; step++) {
        jacobi_relax(s, step);
        if (all.sync() != MUSTER_OK)
            return;
    }
}

struct plate {
    int size;
    int steps;
    const char *persistent;
    const char *on_stream;
    const char *by_nvshmem;
    const char *by_host;
    const char *by_mpi;
};

static const plate plates[] = {
    { 256, 200, "256: persistent", "256: stream", "256: NVSHMEM", "256: sync + host barrier",
      "256: sync + MPI_Barrier" },
    { 8192, 20, "8192: persistent", "8192: stream", "8192: NVSHMEM", "8192: sync + host barrier",
      "8192: sync + MPI_Barrier" },
};

static unsigned jacobi_blocks(const worker &w, const strip &s, bool is_resident)
{
    uint64_t most = UINT32_MAX;
    if (is_resident) {
        must(muster::largest_grid(w.job.device, jacobi_steps, jacobi_block, 0, &most));
        /* If MPS was told each rank's share of the card, `most` is for that share already.
         * Otherwise divide it among the card's ranks. */
        if (!getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"))
            most /= (w.job.ranks + w.job.devices - 1) / w.job.devices;
        /* The ranks' shares under MPS overlap, so if each grid filled its share, they would not all
         * fit on the card at once. */
        if (w.job.ranks > w.job.devices)
            most /= 2;
    }
    const uint64_t useful = (strip_tiles(s) + jacobi_block - 1) / jacobi_block;
    return (unsigned)std::max<uint64_t>(1, std::min(most, useful));
}

void jacobi_suite_add(worker &w)
{
    if (!bench_wants(&w.bench, "jacobi") || !w.has_peer_access)
        return;
    muster_barrier *barrier = w.open("jacobi", MUSTER_MODE_AUTO);
    for (const plate &p : plates) {
        const strip s = strip_of(w.job, p.size,
                                 job_share<float>(w.job, 2 * strip_copy_size(p.size, w.job.ranks)));
        const unsigned blocks = jacobi_blocks(w, s, false);
        const muster::grid_launch launch = { barrier, jacobi_blocks(w, s, true), jacobi_block, 0,
                                             w.stream };
        jacobi_start<<<blocks, jacobi_block, 0, w.stream>>>(s);

        auto steps = [&w, &p, s, blocks](std::function<void()> between) {
            return [&w, &p, s, blocks, between] {
                for (int step = 0; step < p.steps; step++) {
                    jacobi_step<<<blocks, jacobi_block, 0, w.stream>>>(s, step);
                    between();
                }
            };
        };
        w.add_timed("jacobi", p.persistent, BENCH_MUSTER, p.steps,
                    [launch, s, &p] { must(muster::launch(launch, jacobi_steps, s, p.steps)); },
                    { p.by_nvshmem, p.by_mpi });
        w.add_timed("jacobi", p.on_stream, BENCH_MUSTER, p.steps,
                    steps([&w, barrier] { must(muster_gpu_wait(barrier, w.stream, NULL)); }),
                    { p.by_nvshmem, p.by_mpi });
        w.add_timed("jacobi", p.by_host, BENCH_MUSTER, p.steps, steps([&w] {
                        must(cudaStreamSynchronize(w.stream));
                        must(muster_wait(w.job.host, NULL, NULL));
                    }),
                    { p.by_mpi });
        const std::function<void()> mpi_steps = steps([&w] {
            must(cudaStreamSynchronize(w.stream));
            if (!w.mpi->barrier(NULL))
                exit(1);
        });
        if (w.mpi)
            w.add("jacobi", p.by_mpi, BENCH_PEER, [&w, &p, mpi_steps] {
                const setup_deadline deadline;
                return w.time_batch(p.steps, mpi_steps);
            });
        if (nvshmem_barrier_on(w.stream))
            w.add_timed("jacobi", p.by_nvshmem, BENCH_PEER, p.steps,
                        steps(nvshmem_barrier_on(w.stream)));
    }
}
