/* The suites that measure what Muster costs beside its barriers: "idle" and "watch". */
#include <glob.h>
#include <signal.h>
#include <unistd.h>

#include "bench/host/host.h"
#include "cli/lib/launch.h"

/* The suite "idle": what a long wait costs, and a daemon with no barrier open. */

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

/* Measures the CPU time of a long wait, in the waiter and in the daemon. This process opens both
 * ranks, and only one arrives meanwhile. The waiter's time includes the service thread's. */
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

/* The suite "watch": what the daemon's watching and history cost the ranks, and the daemon. */

#define BATCH_NS (300 * NS_PER_MS) /* The daemon reads the journals three times in a batch. */
#define PACED_RANKS 8
#define PACED_BARRIERS 1000
#define PACE_NS NS_PER_MS

#define UNWATCHED "daemon stopped"

struct full_speed {
    muster_barrier *barrier;
    pid_t daemon;
    int signal; /* Sent to the daemon before the batch: SIGSTOP or SIGCONT. */
};

static double batch(void *context)
{
    const struct full_speed *full_speed = context;
    kill(full_speed->daemon, full_speed->signal);
    uint64_t start_ns = clock_monotonic_ns(), count = 0;
    for (; count % 100 || clock_monotonic_ns() < start_ns + BATCH_NS; count++)
        if (!is_ok(muster_wait(full_speed->barrier, "step", NULL)))
            return -1;
    return (double)(clock_monotonic_ns() - start_ns) / (double)count;
}

static bool wait_all(muster_barrier *const *barriers)
{
    muster_token tokens[PACED_RANKS];
    bool succeeded = true;
    for (size_t rank = 0; rank < PACED_RANKS; rank++)
        succeeded = succeeded && is_ok(muster_arrive(barriers[rank], "step", &tokens[rank]));
    for (size_t rank = 0; rank < PACED_RANKS; rank++)
        succeeded = succeeded && is_ok(muster_await(barriers[rank], tokens[rank], NULL));
    return succeeded;
}

static bool paced_round(void *barriers)
{
    uint64_t start_ns = clock_monotonic_ns();
    for (uint64_t count = 1; count <= PACED_BARRIERS; count++) {
        struct timespec due = clock_timespec(start_ns + count * PACE_NS);
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        if (!wait_all(barriers))
            return false;
    }
    return true;
}

static bool full_speed_round(void *full_speed)
{
    return batch(full_speed) >= 0;
}

/* Prints the share of a core that the daemon takes during each round. */
static bool measure_daemon_cpu(const struct bench *bench, pid_t daemon, const char *name,
                               bool (*run_round)(void *context), void *context)
{
    clockid_t clock;
    double *samples = calloc((size_t)bench->rounds, sizeof *samples);
    bool succeeded = samples && clock_getcpuclockid(daemon, &clock) == 0;
    for (int round = 0; succeeded && round < bench->rounds; round++) {
        uint64_t start_ns = clock_monotonic_ns(), used_ns = clock_read_ns(clock);
        succeeded = run_round(context);
        samples[round] = 100.0 * (double)(clock_read_ns(clock) - used_ns) /
                         (double)(clock_monotonic_ns() - start_ns);
    }
    if (succeeded)
        bench_print_form(bench, &(struct bench_form){ .suite = "watch", .name = name },
                         "% of a core", samples, bench->rounds);
    free(samples);
    return succeeded;
}

static bool measure_full_speed(const struct bench *bench, const struct test_daemon *daemon)
{
    pid_t peer = child_fork();
    bind_to_core(peer == 0);
    muster_barrier *barrier = rank_open(daemon->socket, "full speed", peer == 0, 2);
    if (peer == 0) {
        while (barrier && muster_wait(barrier, "step", NULL) == MUSTER_OK)
            continue;
        _exit(0);
    }
    struct full_speed watched = { barrier, daemon->pid, SIGCONT };
    struct full_speed unwatched = { barrier, daemon->pid, SIGSTOP };
    const struct bench_form forms[] = {
        { "watch", "watched", BENCH_MUSTER, batch, &watched, { UNWATCHED } },
        { "watch", UNWATCHED, BENCH_PEER, batch, &unwatched, { 0 } },
    };
    bool succeeded = barrier && is_ok(muster_wait(barrier, NULL, NULL)) &&
                     bench_run(bench, forms, 2) &&
                     measure_daemon_cpu(bench, daemon->pid, "daemon, 2 ranks, full speed",
                                        full_speed_round, &watched);
    kill(daemon->pid, SIGCONT);
    child_kill(peer);
    muster_close(barrier);
    return succeeded;
}

static bool measure_paced(const struct bench *bench, const struct test_daemon *daemon)
{
    muster_barrier *barriers[PACED_RANKS] = { 0 };
    bool succeeded = true;
    for (int rank = 0; succeeded && rank < PACED_RANKS; rank++)
        succeeded = (barriers[rank] = rank_open(daemon->socket, "paced", rank, PACED_RANKS));
    succeeded =
        succeeded && measure_daemon_cpu(bench, daemon->pid, "daemon, 8 ranks, 1000 barriers/s",
                                        paced_round, barriers);
    for (size_t rank = 0; rank < PACED_RANKS; rank++)
        muster_close(barriers[rank]);
    return succeeded;
}

bool suite_watch(const struct bench *bench)
{
    struct test_daemon daemon;
    if (!test_daemon_start(&daemon))
        return false;
    bool succeeded = measure_full_speed(bench, &daemon) && measure_paced(bench, &daemon);
    test_daemon_stop(&daemon);
    return succeeded;
}
