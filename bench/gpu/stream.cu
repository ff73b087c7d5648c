/* Barriers between kernels: the suites "stream", "graph" and "shared". */
#include "bench/gpu/gpu.h"

/* The batch of the suite "shared". It is small because processes take turns on the card there, so
 * that a spinning wait costs milliseconds. */
constexpr int batch_in_turns = 20;

static __global__ void small_kernel()
{
}

void small_kernel_launch(cudaStream_t stream)
{
    small_kernel<<<1, 32, 0, stream>>>();
}

static std::function<void()> waits(worker &w, muster_barrier *barrier, int count, bool has_kernels)
{
    return [&w, barrier, count, has_kernels] {
        for (int i = 0; i < count; i++) {
            if (has_kernels)
                small_kernel_launch(w.stream);
            must(muster_gpu_wait(barrier, w.stream, NULL));
        }
    };
}

void stream_suites_add(worker &w)
{
    if (bench_wants(&w.bench, "stream") || bench_wants(&w.bench, "graph")) {
        muster_barrier *barrier = w.open("stream", MUSTER_MODE_AUTO);
        auto alone = waits(w, barrier, batch_on_stream, false);
        auto with_kernels = waits(w, barrier, batch_on_stream, true);
        w.add_timed("stream", "muster", BENCH_MUSTER, batch_on_stream, alone,
                    { "NVSHMEM", "bare flag" });
        w.add_timed("stream", "muster + kernel", BENCH_MUSTER, batch_on_stream, with_kernels,
                    { "NVSHMEM + kernel" });
        w.add_graph("muster", BENCH_MUSTER, batch_on_stream, alone, { "NVSHMEM", "bare flag" });
        w.add_graph("muster + kernel", BENCH_MUSTER, batch_on_stream, with_kernels,
                    { "NVSHMEM + kernel" });
    }
    if (bench_wants(&w.bench, "shared")) {
        w.add_timed("shared", "muster auto + kernel", BENCH_MUSTER, batch_in_turns,
                    waits(w, w.open("auto", MUSTER_MODE_AUTO), batch_in_turns, true),
                    { "spinning + kernel" });
        w.add_timed("shared", "spinning + kernel", BENCH_PEER, batch_in_turns,
                    waits(w, w.open("spinning", MUSTER_MODE_PINNED), batch_in_turns, true));
    }
}
