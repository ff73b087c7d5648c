/* Barriers inside a kernel: the suites "kernel" and "grid". */
#include <muster/hold.h>
#include <muster/launch.h>
#include <muster/words.h>

#include "bench/gpu/gpu.h"

constexpr int grid_blocks_in_all = 96;
constexpr int grid_threads = 256;

template <muster_unit unit> static __global__ void syncs(muster_device d)
{
    for (int i = 0; i < batch_in_kernel; i++)
        if (muster_sync(d, unit, NULL) != MUSTER_OK)
            return;
}

template <muster_unit unit, bool is_relaxed> static __global__ void held_syncs(muster_device d)
{
    muster::hold hold(is_relaxed ? muster_device_relaxed(d) : d, unit);
    for (int i = 0; i < batch_in_kernel; i++)
        if (hold.sync() != MUSTER_OK)
            return;
}

template <muster_unit unit> static __global__ void relaxed_syncs(muster_device d)
{
    for (int i = 0; i < batch_in_kernel; i++)
        if (muster_sync(muster_device_relaxed(d), unit, NULL) != MUSTER_OK)
            return;
}

static __global__ void labelled_syncs(muster_device d, muster_label label)
{
    for (int i = 0; i < batch_in_kernel; i++)
        if (muster_sync_block(muster_device_labelled(d, label)) != MUSTER_OK)
            return;
}

static __global__ void sums(muster_device d)
{
    int64_t sum = 1;
    for (int i = 0; i < batch_in_kernel; i++)
        if (muster_device_sum(d, MUSTER_BLOCK, sum + i, &sum) != MUSTER_OK)
            return;
}

static __global__ void unfused_grid_syncs(muster_device d)
{
    cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    for (int i = 0; i < batch_in_kernel; i++) {
        grid.sync();
        /* The code is ignored, since after a failure all later waits fail at once. */
        if (grid.thread_rank() == 0) {
            [[maybe_unused]] const muster_code code = muster_sync_thread(d);
        }
        grid.sync();
    }
}

void kernel_suite_add(worker &w)
{
    if (!bench_wants(&w.bench, "kernel"))
        return;
    muster_device d;
    muster_device pinned;
    muster_label label;
    cudaDeviceProp card;
    must(cudaGetDeviceProperties(&card, w.job.device));
    must(muster_gpu_label(w.open("kernel", MUSTER_MODE_AUTO, &d), "step", __FILE__, __LINE__,
                          &label));
    w.open("kernel-pinned", MUSTER_MODE_PINNED, &pinned);

    auto add = [&w](const char *name, void (*kernel)(muster_device), muster_device handle,
                    unsigned threads, std::vector<const char *> against) {
        w.add_timed(
            "kernel", name, BENCH_MUSTER, batch_in_kernel,
            [&w, kernel, handle, threads] { kernel<<<1, threads, 0, w.stream>>>(handle); },
            against);
    };
    add("muster block", syncs<MUSTER_BLOCK>, d, block_threads,
        { "bare flag", "NCCL warp", "NCCL block", "NVSHMEM thread", "NVSHMEM warp",
          "NVSHMEM block" });
    add("muster warp", syncs<MUSTER_WARP>, d, card.warpSize,
        { "bare flag", "NCCL warp", "NVSHMEM warp" });
    add("muster thread", syncs<MUSTER_THREAD>, d, 1,
        { "bare flag", "NCCL thread", "NVSHMEM thread" });
    add("muster relaxed warp", relaxed_syncs<MUSTER_WARP>, d, card.warpSize,
        { "NCCL relaxed warp", "NCCL relaxed block", "NVSHMEM sync thread", "NVSHMEM sync warp",
          "NVSHMEM sync block" });
    add("muster relaxed", relaxed_syncs<MUSTER_BLOCK>, d, block_threads,
        { "NCCL relaxed warp", "NCCL relaxed block", "NVSHMEM sync thread", "NVSHMEM sync warp",
          "NVSHMEM sync block" });
    add("muster held block", held_syncs<MUSTER_BLOCK, false>, d, block_threads,
        { "bare flag", "NCCL warp", "NCCL block", "NVSHMEM thread", "NVSHMEM warp",
          "NVSHMEM block" });
    add("muster held warp", held_syncs<MUSTER_WARP, false>, d, card.warpSize,
        { "bare flag", "NCCL warp", "NCCL block", "NVSHMEM thread", "NVSHMEM warp",
          "NVSHMEM block" });
    add("muster held thread", held_syncs<MUSTER_THREAD, false>, d, 1,
        { "bare flag", "NCCL thread", "NVSHMEM thread" });
    add("muster held relaxed block", held_syncs<MUSTER_BLOCK, true>, d, block_threads,
        { "NCCL relaxed warp", "NCCL relaxed block", "NVSHMEM sync thread", "NVSHMEM sync warp",
          "NVSHMEM sync block" });
    add("muster held relaxed warp", held_syncs<MUSTER_WARP, true>, d, card.warpSize,
        { "NCCL relaxed warp", "NCCL relaxed block", "NVSHMEM sync thread", "NVSHMEM sync warp",
          "NVSHMEM sync block" });
    add("muster pinned", syncs<MUSTER_BLOCK>, pinned, block_threads, { "muster block" });
    add("muster sum", sums, d, block_threads,
        { "muster block", "NVSHMEM sum", "NVSHMEM sum warp" });
    w.add_timed("kernel", "muster label", BENCH_MUSTER, batch_in_kernel,
                [&w, d, label] { labelled_syncs<<<1, block_threads, 0, w.stream>>>(d, label); },
                { "muster block" });
}

void grid_suite_add(worker &w)
{
    if (!bench_wants(&w.bench, "grid"))
        return;
    const int sharing = (w.job.ranks + w.job.devices - 1) / w.job.devices;
    const muster::grid_launch launch = { w.open("grid", MUSTER_MODE_AUTO),
                                         (unsigned)std::max(1, grid_blocks_in_all / sharing),
                                         grid_threads, 0, w.stream };
    w.add_timed("grid", "muster grid", BENCH_MUSTER, batch_in_kernel,
                [launch] { must(muster::launch(launch, syncs<MUSTER_GRID>)); },
                { "grid.sync, thread, grid.sync" });
    w.add_timed("grid", "grid.sync, thread, grid.sync", BENCH_PEER, batch_in_kernel,
                [launch] { must(muster::launch(launch, unfused_grid_syncs)); });
}
