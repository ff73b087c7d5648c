/* The Jacobi iteration for heat in a square plate whose edges are held at fixed temperatures. Each
 * rank has a strip of rows, and writes its outer rows straight into its neighbours' halo rows. */
#ifndef EXAMPLES_JACOBI_H
#define EXAMPLES_JACOBI_H

#include <muster/multi_grid.h>

#include "job.h"

constexpr int jacobi_block = 256;

/* Two copies of the strip take turns as source and target. Each has a halo row at either end. */
struct strip {
    float *own;
    float *halo_above; /* In copy 0 of the neighbours' strips. Null at the plate's edge. */
    float *halo_below;
    size_t copy_size;
    int width;
    int rows;
    int first_row;
};

inline int strip_start(int size, int rank, int ranks)
{
    return (int)((int64_t)size * rank / ranks);
}

inline size_t strip_copy_size(int size, int ranks)
{
    return (size_t)(size / ranks + 3) * (size + 2);
}

/* memory has two copies for each rank. */
inline strip strip_of(const job &own, int size, const std::vector<float *> &memory)
{
    strip s;
    s.own = memory[own.rank];
    s.copy_size = strip_copy_size(size, own.ranks);
    s.width = size + 2;
    s.first_row = strip_start(size, own.rank, own.ranks);
    s.rows = strip_start(size, own.rank + 1, own.ranks) - s.first_row;
    size_t rows_above = s.first_row - strip_start(size, own.rank - 1, own.ranks);
    s.halo_above = own.rank > 0 ? memory[own.rank - 1] + (rows_above + 1) * s.width : NULL;
    s.halo_below = own.rank + 1 < own.ranks ? memory[own.rank + 1] : NULL;
    return s;
}

/* A rough start, so that every cell changes at every step. */
static __global__ void jacobi_start(strip s)
{
    for (int cell = blockIdx.x * blockDim.x + threadIdx.x; cell < (s.rows + 2) * s.width;
         cell += gridDim.x * blockDim.x) {
        uint32_t place = (uint32_t)(s.first_row * s.width + cell);
        s.own[cell] = s.own[s.copy_size + cell] = (float)(place * 2654435761U >> 22);
    }
}

__device__ inline void jacobi_relax(const strip &s, int step)
{
    const float *from = s.own + step % 2 * s.copy_size;
    const size_t target = (step + 1) % 2 * s.copy_size;
    const int columns = s.width - 2;
    for (int cell = blockIdx.x * blockDim.x + threadIdx.x; cell < s.rows * columns;
         cell += gridDim.x * blockDim.x) {
        int row = 1 + cell / columns;
        int column = 1 + cell % columns;
        int at = row * s.width + column;
        float value =
            0.25f * ((from[at - 1] + from[at + 1]) + (from[at - s.width] + from[at + s.width]));
        s.own[target + at] = value;
        if (row == 1 && s.halo_above)
            s.halo_above[target + column] = value;
        if (row == s.rows && s.halo_below)
            s.halo_below[target + column] = value;
    }
}

/* One step. A barrier on the stream must follow. */
static __global__ void jacobi_step(strip s, int step)
{
    jacobi_relax(s, step);
}

/* All steps, in one kernel that stays on the card. The bounds leave room for four blocks on a
 * multiprocessor, at the cost of the barrier's rare paths. */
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

#endif
