/* Time for one step of the Jacobi example: the suite "jacobi". */
#include <muster/launch.h>

#include "bench/gpu/gpu.h"
#include "examples/jacobi.h"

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
        /* MPS has divided the card already where it was told each rank's share. */
        if (!getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"))
            most /= (w.job.ranks + w.job.devices - 1) / w.job.devices;
        /* Its shares overlap, so grids that fill theirs do not all fit. */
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
                const mpi_deadline deadline;
                return w.time_batch(p.steps, mpi_steps);
            });
        if (nvshmem_barrier_on(w.stream))
            w.add_timed("jacobi", p.by_nvshmem, BENCH_PEER, p.steps,
                        steps(nvshmem_barrier_on(w.stream)));
    }
}
