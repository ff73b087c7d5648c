/* The GPU worker of `muster bench`: one process for each rank. */
#include <dlfcn.h>

#include "bench/gpu/gpu.h"
#include "common/util/clock.h"

muster_options worker_options(const char *name, muster_mode mode)
{
    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = name;
    options.mode = mode;
    options.timeout_ms = worker_timeout_ms;
    /* A failed stream wait must not fault: under MPS, that ends other programs on the card. */
    options.recover = 1;
    return options;
}

muster_barrier *worker::open(const char *name, muster_mode mode, muster_device *d,
                             uint32_t channels)
{
    muster_barrier *barrier;
    muster_options options = worker_options(name, mode);
    options.channels = channels;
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

/* Timed on the host and not by CUDA events. Once four processes share a card, an event that is
 * queued behind a running kernel doubles the cost of that kernel's system-scope fences. */
double worker::time_batch(int count, const std::function<void()> &enqueue)
{
    must(muster_wait(job.host, "batch", NULL));
    uint64_t started_ns = clock_monotonic_ns();
    enqueue();
    must(cudaGetLastError());
    must(cudaStreamSynchronize(stream));
    double batch_ns = slowest_ns(started_ns);
    for (muster_barrier *barrier : barriers)
        must(muster_check(barrier));
    uint32_t has_stalled;
    must(cudaMemcpy(&has_stalled, stalled, sizeof has_stalled, cudaMemcpyDefault));
    if (has_stalled) {
        fprintf(stderr, "a flag or NCCL's barrier timed out, so the figures mean nothing\n");
        exit(1);
    }
    return batch_ns / count;
}

void worker::add_timed(const char *suite, const char *name, bench_role role, int count,
                       std::function<void()> enqueue, std::vector<const char *> against)
{
    add(
        suite, name, role, [this, count, enqueue] { return time_batch(count, enqueue); }, against);
}

cudaGraphExec_t worker::capture(const std::function<void()> &enqueue)
{
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue();
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    return ready;
}

void worker::add_graph(const char *name, bench_role role, int count, std::function<void()> enqueue,
                       std::vector<const char *> against)
{
    if (!bench_wants(&bench, "graph"))
        return;
    const cudaGraphExec_t ready = capture(enqueue);
    add_timed(
        "graph", name, role, count, [this, ready] { must(cudaGraphLaunch(ready, stream)); },
        against);
}

double worker::slowest_ns(uint64_t started_ns)
{
    int64_t slowest;
    must(muster_max(job.host, (int64_t)(clock_monotonic_ns() - started_ns), &slowest));
    return (double)slowest;
}

void worker::run()
{
    if (!bench_run(&bench, forms.data(), (int)forms.size()))
        exit(1);
    must(muster_wait(job.host, "end", NULL));
    for (muster_barrier *barrier : barriers)
        muster_close(barrier);
    barriers.clear();
    forms.clear();
    batches.clear();
}

static void print_versions(const struct bench &bench)
{
    char text[64];
#ifdef __HIPCC__
    snprintf(text, sizeof text, "%d.%d", HIP_VERSION_MAJOR, HIP_VERSION_MINOR);
    bench_print_version(&bench, "HIP", text);
#else
    snprintf(text, sizeof text, "%d.%d", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    bench_print_version(&bench, "CUDA", text);
    if (FILE *file = fopen("/sys/module/nvidia/version", "r")) {
        if (fscanf(file, "%63s", text) == 1)
            bench_print_version(&bench, "NVIDIA driver", text);
        fclose(file);
    }
#endif
}

static bool find_peer_access(const job &own)
{
    int reaches = 1;
    for (int device = 0; reaches && device < std::min(own.ranks, own.devices); device++)
        if (device != own.device)
            must(cudaDeviceCanAccessPeer(&reaches, own.device, device));
    must(muster_all(own.host, reaches, &reaches));
    if (!reaches && own.rank == 0)
        fprintf(stderr, "these cards cannot write each other's memory, so the bare flag, NCCL, "
                        "NVSHMEM and the suites 'allreduce' and 'jacobi' are left out\n");
    return reaches;
}

/* Loads and starts MPI, or returns NULL if mpirun did not start this rank. MPI is a module, so that
 * one build of the worker runs with it and without. */
static const struct mpi_peers *mpi_start(const struct bench &bench)
{
    const char *path = getenv(BENCH_MPI_VARIABLE);
    if (!path)
        return NULL;
    const setup_deadline deadline;
    void *module = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    auto *mpi = (const struct mpi_peers *)(module ? dlsym(module, "mpi_peers") : NULL);
    if (mpi && mpi->start(&bench))
        return mpi;
    fprintf(stderr, "cannot start MPI: %s\n", mpi ? "MPI_Init failed" : dlerror());
    exit(1);
}

int main(int argc, char **argv)
{
    if (argc == 2 && !strcmp(argv[1], "--cards")) {
        int cards;
        muster_gpu_count(&cards);
        printf("%d\n", cards);
        return 0;
    }
    worker w = {};
    w.bench = bench_parse(argc, argv);
    if (bench_wants(&w.bench, "gpu-death"))
        return !death_suite_run(w.bench);

    cudaDeviceProp card;
    w.mpi = mpi_start(w.bench);
    w.job = job_join(4 * worker_timeout_ms);
    if (bench_wants(&w.bench, "shared")) {
        w.job.device = 0;
        w.job.devices = 1;
        must(cudaSetDevice(0));
    }
    must(cudaGetDeviceProperties(&card, w.job.device));
    must(cudaStreamCreateWithFlags(&w.stream, cudaStreamNonBlocking));
    w.stalled = device_copy(std::vector<uint32_t>(1));
    w.has_peer_access = find_peer_access(w.job);

    bench_print_hardware(&w.bench, card.name, std::min(w.job.ranks, w.job.devices));
    print_versions(w.bench);

    open_suite_run(w);

    flag_forms_add(w);
    kernel_suite_add(w);
    allreduce_suite_add(w);
    grid_suite_add(w);
    stream_suites_add(w);
    jacobi_suite_add(w);
    nvshmem_forms_add(w);
    nccl_forms_add(w);
    w.run();
    nccl_finish();
    nvshmem_finish();

    scale_suite_run(w);

    muster_close(w.job.host);
    const setup_deadline deadline;
    return w.mpi && !w.mpi->finish();
}
