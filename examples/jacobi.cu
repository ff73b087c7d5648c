/* The Jacobi iteration for heat in a square plate whose edges are held at fixed temperatures. Each
 * rank has a strip of rows, and writes its outer rows straight into its neighbours' halo rows. It
 * prints a digest of the result, which is the same for any number of ranks.
 *
 *     muster run -n 4 -- ./jacobi-cuda [stream|persistent|no-barrier] [SIZE] [STEPS]
 *     mpirun -n 4 ./jacobi-cuda
 *
 * no-barrier shows what goes wrong without one. */
#include <inttypes.h>
#include <muster/launch.h>
#include <muster/multi_grid.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vector>

constexpr int block_threads = 256;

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

/* Rough temperatures, so that every cell changes at every step. */
static __global__ void start(strip s)
{
    for (int cell = blockIdx.x * blockDim.x + threadIdx.x; cell < (s.rows + 2) * s.width;
         cell += gridDim.x * blockDim.x) {
        uint32_t place = (uint32_t)(s.first_row * s.width + cell);
        s.own[cell] = s.own[s.copy_size + cell] = (float)(place * 2654435761U >> 22);
    }
}

static __device__ void relax(const strip &s, int step)
{
    for (int cell = blockIdx.x * blockDim.x + threadIdx.x; cell < s.rows * s.columns;
         cell += gridDim.x * blockDim.x) {
        const int row = 1 + cell / s.columns, column = cell % s.columns;
        const float *old = s.own + step % 2 * s.copy_size + row * s.width + column;
        const float value = 0.25f * ((old[-1] + old[1]) + (old[-s.width] + old[s.width]));
        const size_t target = (step + 1) % 2 * s.copy_size + column;
        s.own[target + row * s.width] = value;
        if (row == 1 && s.halo_above)
            s.halo_above[target] = value;
        if (row == s.rows && s.halo_below)
            s.halo_below[target] = value;
    }
}

/* A barrier on the stream must follow. */
static __global__ void one_step(strip s, int step)
{
    relax(s, step);
}

/* One kernel that stays on the card. */
static __global__ void __launch_bounds__(block_threads, 4)
    all_steps(muster_device d, strip s, int steps)
{
    muster::multi_grid_group all = muster::this_multi_grid(d);
    for (int step = 0; step < steps; step++) {
        relax(s, step);
        if (all.sync() != MUSTER_OK)
            return;
    }
}

/* The other ranks need no message: their next wait fails, and names this rank. */
static void fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void must(muster_code code)
{
    if (code != MUSTER_OK)
        fail(muster_last_error());
}

static void must(cudaError_t error)
{
    if (error != cudaSuccess)
        fail(cudaGetErrorString(error));
}

/* Allocates this rank's strip, and maps its neighbours'. `host` carries the handles, a word at a
 * time. */
static strip strip_create(muster_barrier *host, int rank, int ranks, int size)
{
    const auto first_row_of = [=](int other) { return (int)((int64_t)size * other / ranks); };
    strip s = {};
    s.columns = size;
    s.width = (size + 31) / 32 * 32 + 32;
    s.copy_size = (size_t)(size / ranks + 3) * s.width;
    s.first_row = first_row_of(rank);
    s.rows = first_row_of(rank + 1) - s.first_row;
    const size_t bytes = 2 * s.copy_size * sizeof(float);
#ifdef __HIPCC__ /* HIP keeps hipMalloc's memory coherent between cards only at a synchronize. */
    must(hipExtMallocWithFlags((void **)&s.own, bytes, hipDeviceMallocFinegrained));
#else
    must(cudaMalloc((void **)&s.own, bytes));
#endif

    std::vector<cudaIpcMemHandle_t> handles(ranks);
    std::vector<uint64_t> words(ranks);
    must(cudaIpcGetMemHandle(&handles[rank], s.own));
    for (size_t at = 0; at < sizeof handles[0]; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, (char *)&handles[rank] + at, sizeof word);
        must(muster_exchange(host, "gather", word, words.data(), words.size(), NULL));
        for (int other = 0; other < ranks; other++)
            memcpy((char *)&handles[other] + at, &words[other], sizeof word);
    }

    const unsigned flags = cudaIpcMemLazyEnablePeerAccess;
    if (rank > 0) {
        must(cudaIpcOpenMemHandle((void **)&s.halo_above, handles[rank - 1], flags));
        s.halo_above += (size_t)(s.first_row - first_row_of(rank - 1) + 1) * s.width;
    }
    if (rank + 1 < ranks)
        must(cudaIpcOpenMemHandle((void **)&s.halo_below, handles[rank + 1], flags));
    return s;
}

/* A sum of scrambled cells does not depend on who adds which. */
static uint64_t strip_digest(const strip &s, int steps)
{
    std::vector<uint32_t> cells((size_t)s.rows * s.width);
    must(cudaMemcpy(cells.data(), s.own + steps % 2 * s.copy_size + s.width,
                    cells.size() * sizeof(float), cudaMemcpyDefault));
    uint64_t digest = 0;
    for (size_t cell = 0; cell < cells.size(); cell++) {
        uint64_t mixed = ((uint64_t)s.first_row * s.width + cell) << 32 | cells[cell];
        mixed *= 0x9e3779b97f4a7c15ULL;
        digest += (mixed ^ mixed >> 29) * 0xc2b2ae3d27d4eb4fULL;
    }
    return digest;
}

static int count_parse(int argc, char **argv, int index, int otherwise, int most)
{
    char *end;
    long count = index < argc ? strtol(argv[index], &end, 10) : otherwise;
    if (count >= 1 && count <= most && (index >= argc || !*end))
        return (int)count;
    fprintf(stderr, "argument %d must be a number from 1 to %d\n", index, most);
    exit(2);
}

int main(int argc, char **argv)
{
    const char *way = argc > 1 ? argv[1] : "stream";
    const bool is_persistent = !strcmp(way, "persistent");
    const bool has_barrier = strcmp(way, "no-barrier") != 0;
    const int size = count_parse(argc, argv, 2, 512, 32768);
    const int steps = count_parse(argc, argv, 3, 200, 100000000);

    int devices;
    muster_info info;
    muster_barrier *host, *barrier;
    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = "set-up";
    options.timeout_ms = 60000;
    must(muster_gpu_count(&devices));
    must(muster_open(&options, &host));
    must(muster_info_get(host, &info));
    if ((has_barrier && !is_persistent && strcmp(way, "stream") != 0) || size < info.ranks) {
        fprintf(stderr,
                "usage: jacobi [stream|persistent|no-barrier] [SIZE] [STEPS], with at least "
                "a row for each rank\n");
        return 2;
    }
    const int device = info.rank % devices;
    options.name = "jacobi";
    must(cudaSetDevice(device));
    must(muster_gpu_open(&options, device, &barrier));

    /* All grids must be resident at once, also where ranks share a card. */
    uint64_t most_blocks;
    must(muster::largest_grid(device, all_steps, block_threads, 0, &most_blocks));
    const unsigned blocks = (unsigned)most_blocks / ((info.ranks + devices - 1) / devices) / 2 + 1;
    const strip s = strip_create(host, info.rank, info.ranks, size);
    start<<<blocks, block_threads>>>(s);
    must(muster_gpu_wait(barrier, NULL, "start"));

    if (is_persistent) {
        must(muster::launch({ barrier, blocks, block_threads, 0, NULL }, all_steps, s, steps));
    } else {
        for (int step = 0; step < steps; step++) {
            one_step<<<blocks, block_threads>>>(s, step);
            if (has_barrier)
                must(muster_gpu_wait(barrier, NULL, "step"));
        }
    }
    must(cudaDeviceSynchronize());
    must(muster_check(barrier));

    int64_t digest;
    must(muster_sum(host, (int64_t)strip_digest(s, steps), &digest));
    if (info.rank == 0)
        printf("%d steps on %d x %d cells: digest %016" PRIx64 "\n", steps, size, size,
               (uint64_t)digest);
    muster_close(barrier);
    muster_close(host);
    return 0;
}
