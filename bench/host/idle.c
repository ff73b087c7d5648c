/* The suite "idle": what a long wait costs, and a daemon with no barrier open. */
#include <glob.h>

#include "bench/host/host.h"
#include "common/util/clock.h"

#define IDLE_MS 2000
#define SETTLE_MS 500

enum figure {
    WAITER_CPU,
    DAEMON_CPU,
    DAEMON_MEMORY,
    DAEMON_WAKES,
    FIGURES
};

/* The number after `key` in a status file of /proc. */
static double status_field(const char *path, const char *key)
{
    char text[8192];
    const char *line = strstr(path_read_start(path, text, sizeof text), key);
    return line ? strtod(line + strlen(key), NULL) : 0;
}

static double context_switches(pid_t pid)
{
    char pattern[64];
    glob_t threads;
    double sum = 0;
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/status", pid);
    if (glob(pattern, 0, NULL, &threads) != 0)
        return 0;
    for (size_t i = 0; i < threads.gl_pathc; i++)
        sum += status_field(threads.gl_pathv[i], "\nvoluntary_ctxt_switches:") +
               status_field(threads.gl_pathv[i], "\nnonvoluntary_ctxt_switches:");
    globfree(&threads);
    return sum;
}

static double percent_since(clockid_t clock, uint64_t start_ns)
{
    return 100.0 * (double)(clock_read_ns(clock) - start_ns) / (IDLE_MS * NS_PER_MS);
}

/* This process holds both seats, and arrives at only one. The library's thread is counted too. */
static bool measure_wait(const struct test_daemon *daemon, double figures[FIGURES])
{
    clockid_t daemon_clock;
    muster_token token;
    muster_barrier *waiter = rank_open(daemon->socket, "idle", 0, 2);
    muster_barrier *absent = rank_open(daemon->socket, "idle", 1, 2);
    bool succeeded = waiter && absent && clock_getcpuclockid(daemon->pid, &daemon_clock) == 0 &&
                     is_ok(muster_arrive(waiter, NULL, &token));
    if (succeeded) {
        uint64_t own_ns = clock_read_ns(CLOCK_PROCESS_CPUTIME_ID);
        uint64_t daemon_ns = clock_read_ns(daemon_clock);
        succeeded = muster_try_await(waiter, token, IDLE_MS, NULL) == MUSTER_PENDING;
        figures[WAITER_CPU] = percent_since(CLOCK_PROCESS_CPUTIME_ID, own_ns);
        figures[DAEMON_CPU] = percent_since(daemon_clock, daemon_ns);
        succeeded = succeeded && is_ok(muster_wait(absent, NULL, NULL)) &&
                    is_ok(muster_await(waiter, token, NULL));
    }
    muster_close(waiter);
    muster_close(absent);
    return succeeded;
}

static void measure_idle_daemon(pid_t pid, double figures[FIGURES])
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    clock_sleep(SETTLE_MS * NS_PER_MS);
    double before = context_switches(pid);
    clock_sleep(IDLE_MS * NS_PER_MS);
    figures[DAEMON_WAKES] = (context_switches(pid) - before) * 1000 / IDLE_MS;
    figures[DAEMON_MEMORY] = status_field(path, "\nVmRSS:") / 1024;
}

bool suite_idle(const struct bench *bench)
{
    static const char *const names[FIGURES][2] = {
        [WAITER_CPU] = { "a long wait", "% of a core" },
        [DAEMON_CPU] = { "daemon during a long wait", "% of a core" },
        [DAEMON_MEMORY] = { "daemon's memory, no barrier", "MiB" },
        [DAEMON_WAKES] = { "daemon's wake-ups, no barrier", "per s" },
    };
    size_t rounds = (size_t)bench->rounds;
    struct test_daemon daemon;
    if (!test_daemon_start(&daemon))
        return false;
    double *samples = calloc(FIGURES * rounds, sizeof *samples);
    bool succeeded = samples;
    for (size_t round = 0; succeeded && round < rounds; round++) {
        double figures[FIGURES] = { 0 };
        succeeded = measure_wait(&daemon, figures);
        measure_idle_daemon(daemon.pid, figures);
        for (size_t i = 0; i < FIGURES; i++)
            samples[i * rounds + round] = figures[i];
    }
    for (size_t i = 0; succeeded && i < FIGURES; i++)
        bench_print_form(bench, &(struct bench_form){ .suite = "idle", .name = names[i][0] },
                         names[i][1], &samples[i * rounds], bench->rounds);
    free(samples);
    test_daemon_stop(&daemon);
    return succeeded;
}
