/* The GPU worker of `muster bench`: one process for each rank. */
#include "proto/clock.h"
#include "worker.h"

muster_barrier *worker::open(const char *name, muster_mode mode, muster_device *d)
{
    muster_barrier *barrier;
    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = name;
    options.mode = mode;
    options.timeout_ms = worker_timeout_ms;
    must(muster_gpu_open(&options, job.device, &barrier));
    must(muster_wait(barrier, NULL, NULL));
    if (d)
        must(muster_gpu_device(barrier, d));
    barriers.push_back(barrier);
    return barrier;
}

void worker::add(const char *suite, const char *name, bench_role role,
                 std::function<double()> batch, std::vector<const char *> against)
{
    batches.push_back(batch);
    bench_form form = {};
    form.suite = suite;
    form.name = name;
    form.role = role;
    form.batch = [](void *context) { return (*(std::function<double()> *)context)(); };
    form.context = &batches.back();
    std::copy(against.begin(), against.end(), form.against);
    forms.push_back(form);
}

void worker::add_timed(const char *suite, const char *name, bench_role role, int count,
                       std::function<void()> enqueue, std::vector<const char *> against)
{
    /* Not timed by events: one that is queued behind a running kernel doubles the cost of that
     * kernel's system-scope fences, once four processes share a card. */
    auto batch = [this, count, enqueue] {
        must(muster_wait(job.host, "batch", NULL));
        uint64_t started_ns = clock_monotonic_ns();
        enqueue();
        must(cudaGetLastError());
        must(cudaStreamSynchronize(stream));
        int64_t slowest_ns;
        must(muster_max(job.host, (int64_t)(clock_monotonic_ns() - started_ns), &slowest_ns));
        for (muster_barrier *barrier : barriers)
            must(muster_check(barrier));
        return (double)slowest_ns / count;
    };
    add(suite, name, role, batch, against);
}

void worker::add_graph(const char *name, bench_role role, int count, std::function<void()> enqueue,
                       std::vector<const char *> against)
{
    if (!bench_wants(&bench, "graph"))
        return;
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue();
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    add_timed(
        "graph", name, role, count, [this, ready] { must(cudaGraphLaunch(ready, stream)); },
        against);
}

int main(int argc, char **argv)
{
    if (argc == 2 && !strcmp(argv[1], "--cards")) {
        int cards;
        muster_gpu_count(&cards);
        printf("%d\n", cards);
        return 0;
    }
    worker w;
    w.bench = bench_parse(argc, argv);
    if (bench_wants(&w.bench, "gpu-death"))
        return !death_suite_run(w.bench);

    cudaDeviceProp card;
    w.job = job_join(4 * worker_timeout_ms);
    if (bench_wants(&w.bench, "shared")) {
        w.job.device = 0;
        w.job.devices = 1;
        must(cudaSetDevice(0));
    }
    must(cudaGetDeviceProperties(&card, w.job.device));
    must(cudaStreamCreateWithFlags(&w.stream, cudaStreamNonBlocking));

    bench_print_hardware(&w.bench, card.name, std::min(w.job.ranks, w.job.devices));

    kernel_suite_add(w);
    grid_suite_add(w);
    stream_suites_add(w);
    jacobi_suite_add(w);
    nvshmem_forms_add(w);
    bool is_fine = bench_run(&w.bench, w.forms.data(), (int)w.forms.size());

    must(muster_wait(w.job.host, "end", NULL));
    nvshmem_finish();
    for (muster_barrier *barrier : w.barriers)
        muster_close(barrier);
    muster_close(w.job.host);
    return !is_fine;
}
