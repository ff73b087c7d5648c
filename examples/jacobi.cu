/* A Jacobi solver. It prints a digest of the result, which is the same for any number of ranks.
 *
 *     muster run -n 4 -- ./jacobi-cuda [stream|persistent|no-barrier] [SIZE] [STEPS]
 *     mpirun -n 4 ./jacobi-cuda
 *
 * no-barrier shows what goes wrong without one. */
#include <inttypes.h>
#include <muster/launch.h>

#include "jacobi.h"

static int count_parse(int argc, char **argv, int index, int otherwise, int most)
{
    char *end;
    long count = index < argc ? strtol(argv[index], &end, 10) : otherwise;
    if (count >= 1 && count <= most && (index >= argc || !*end))
        return (int)count;
    fprintf(stderr, "argument %d must be a number from 1 to %d\n", index, most);
    exit(2);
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

int main(int argc, char **argv)
{
    const char *way = argc > 1 ? argv[1] : "stream";
    const bool is_persistent = !strcmp(way, "persistent");
    const bool has_barrier = strcmp(way, "no-barrier") != 0;
    const int size = count_parse(argc, argv, 2, 512, 32768);
    const int steps = count_parse(argc, argv, 3, 200, 100000000);
    const job own = job_join(60000);
    if ((has_barrier && !is_persistent && strcmp(way, "stream") != 0) || size < own.ranks) {
        fprintf(stderr,
                "usage: jacobi [stream|persistent|no-barrier] [SIZE] [STEPS], with at least "
                "a row for each rank\n");
        return 2;
    }

    muster_barrier *barrier;
    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = "jacobi";
    options.timeout_ms = 60000;
    must(muster_gpu_open(&options, own.device, &barrier));

    /* Ranks that share a card share its room, too. */
    uint64_t most_blocks;
    must(muster::largest_grid(own.device, jacobi_steps, jacobi_block, 0, &most_blocks));
    const unsigned blocks =
        (unsigned)most_blocks / ((own.ranks + own.devices - 1) / own.devices) / 2 + 1;
    const strip s =
        strip_of(own, size, job_share<float>(own, 2 * strip_copy_size(size, own.ranks)));
    jacobi_start<<<blocks, jacobi_block>>>(s);
    must(muster_gpu_wait(barrier, NULL, "start"));

    if (is_persistent) {
        must(muster::launch({ barrier, blocks, jacobi_block, 0, NULL }, jacobi_steps, s, steps));
    } else {
        for (int step = 0; step < steps; step++) {
            jacobi_step<<<blocks, jacobi_block>>>(s, step);
            if (has_barrier)
                must(muster_gpu_wait(barrier, NULL, "step"));
        }
    }
    must(cudaDeviceSynchronize());
    must(muster_check(barrier));

    int64_t digest;
    must(muster_sum(own.host, (int64_t)strip_digest(s, steps), &digest));
    if (own.rank == 0)
        printf("%d steps on %d x %d cells: digest %016" PRIx64 "\n", steps, size, size,
               (uint64_t)digest);
    muster_close(barrier);
    muster_close(own.host);
    return 0;
}
