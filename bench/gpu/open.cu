/* The suite "gpu-open": making a barrier and closing it again, by ranks that have a context. No
 * other GPU barrier is open, so each open sets up the card's timer, and each close frees all. */
#include <string>

#include "bench/gpu/gpu.h"
#include "common/util/clock.h"

/* How long the slowest rank took over each part of a barrier's life. The first wait is slow, since
 * it maps the peers' inboxes. */
struct lifetime {
    double open_ns;
    double wait_ns;
    double close_ns;
    double whole_ns;
};

static lifetime lifetime_measure(worker &w, int serial, bool waits)
{
    const std::string name = "open-" + std::to_string(serial);
    const muster_options options = worker_options(name.c_str(), MUSTER_MODE_AUTO);
    muster_barrier *barrier;
    must(muster_wait(w.job.host, "open", NULL));
    const uint64_t started_ns = clock_monotonic_ns();
    must(muster_gpu_open(&options, w.job.device, &barrier));
    /* Each slowest_ns() adds a host barrier. That takes microseconds, and the parts
     * milliseconds. */
    const double opened_ns = w.slowest_ns(started_ns);
    if (waits)
        must(muster_wait(barrier, NULL, NULL));
    const double waited_ns = w.slowest_ns(started_ns);
    muster_close(barrier);
    const double whole_ns = w.slowest_ns(started_ns);
    return { opened_ns, waited_ns - opened_ns, whole_ns - waited_ns, whole_ns };
}

static void print(const worker &w, const char *name, const std::vector<lifetime> &lifetimes,
                  double lifetime::*part)
{
    std::vector<double> samples;
    for (const lifetime &each : lifetimes)
        samples.push_back(each.*part);
    const bench_form form = { "gpu-open", name, BENCH_MUSTER, NULL, NULL, {} };
    bench_print_form(&w.bench, &form, NULL, samples.data(), (int)samples.size());
}

void open_suite_run(worker &w)
{
    if (!bench_wants(&w.bench, "gpu-open"))
        return;
    int serial = 0;
    /* The first open is reported apart, since it also loads the library's kernels. */
    const lifetime first = lifetime_measure(w, serial++, true);
    std::vector<lifetime> unused;
    std::vector<lifetime> used;
    for (int round = 0; round < w.bench.rounds; round++) {
        unused.push_back(lifetime_measure(w, serial++, false));
        used.push_back(lifetime_measure(w, serial++, true));
    }
    print(w, "open and close", unused, &lifetime::whole_ns);
    print(w, "open, first wait and close", used, &lifetime::whole_ns);
    print(w, "of that, the open", used, &lifetime::open_ns);
    print(w, "of that, the first wait", used, &lifetime::wait_ns);
    print(w, "of that, the close", used, &lifetime::close_ns);
    print(w, "all three, first in the process", { first }, &lifetime::whole_ns);
}
