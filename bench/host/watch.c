/* The suite "watch": what the daemon's watching and history cost the ranks, and the daemon. */
#include <signal.h>
#include <unistd.h>

#include "bench/host/host.h"
#include "proto/clock.h"

#define BATCH_NS (300 * NS_PER_MS) /* Three of the daemon's looks. */
#define PACED_RANKS 8
#define PACED_BARRIERS 1000
#define PACE_NS NS_PER_MS

#define UNWATCHED "daemon stopped"

struct race {
    muster_barrier *barrier;
    pid_t daemon;
    int signal; /* For the daemon, before the batch. */
};

static double batch(void *context)
{
    const struct race *race = context;
    kill(race->daemon, race->signal);
    uint64_t start_ns = clock_monotonic_ns(), count = 0;
    for (; count % 100 || clock_monotonic_ns() < start_ns + BATCH_NS; count++)
        if (!is_ok(muster_wait(race->barrier, "step", NULL)))
            return -1;
    return (double)(clock_monotonic_ns() - start_ns) / (double)count;
}

static bool weigh_ranks(const struct bench *bench, const struct test_daemon *daemon)
{
    pid_t peer = child_fork();
    bind_to_core(peer == 0);
    muster_barrier *barrier = seat_open(daemon->socket, "full speed", peer == 0, 2);
    if (peer == 0) {
        while (barrier && muster_wait(barrier, "step", NULL) == MUSTER_OK)
            continue;
        _exit(0);
    }
    struct race watched = { barrier, daemon->pid, SIGCONT };
    struct race unwatched = { barrier, daemon->pid, SIGSTOP };
    const struct bench_form forms[] = {
        { "watch", "watched", BENCH_MUSTER, batch, &watched, { UNWATCHED } },
        { "watch", UNWATCHED, BENCH_PEER, batch, &unwatched, { 0 } },
    };
    bool is_fine = barrier && is_ok(muster_wait(barrier, NULL, NULL)) && bench_run(bench, forms, 2);
    kill(daemon->pid, SIGCONT);
    child_kill(peer);
    muster_close(barrier);
    return is_fine;
}

static bool meet_all(muster_barrier *const *seats)
{
    muster_token tokens[PACED_RANKS];
    bool is_fine = true;
    for (size_t rank = 0; rank < PACED_RANKS; rank++)
        is_fine = is_fine && is_ok(muster_arrive(seats[rank], "step", &tokens[rank]));
    for (size_t rank = 0; rank < PACED_RANKS; rank++)
        is_fine = is_fine && is_ok(muster_await(seats[rank], tokens[rank], NULL));
    return is_fine;
}

/* The daemon's share of a core in percent, or a negative number. */
static double paced_round(muster_barrier *const *seats, clockid_t daemon_clock)
{
    uint64_t start_ns = clock_monotonic_ns(), used_ns = clock_read_ns(daemon_clock);
    for (uint64_t count = 1; count <= PACED_BARRIERS; count++) {
        struct timespec due = clock_timespec(start_ns + count * PACE_NS);
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        if (!meet_all(seats))
            return -1;
    }
    return 100.0 * (double)(clock_read_ns(daemon_clock) - used_ns) /
           (double)(clock_monotonic_ns() - start_ns);
}

static bool weigh_daemon(const struct bench *bench, const struct test_daemon *daemon)
{
    clockid_t daemon_clock;
    muster_barrier *seats[PACED_RANKS] = { 0 };
    double *samples = calloc((size_t)bench->rounds, sizeof *samples);
    bool is_fine = samples && clock_getcpuclockid(daemon->pid, &daemon_clock) == 0;
    for (int rank = 0; is_fine && rank < PACED_RANKS; rank++)
        is_fine = (seats[rank] = seat_open(daemon->socket, "paced", rank, PACED_RANKS));
    for (int round = 0; is_fine && round < bench->rounds; round++)
        is_fine = (samples[round] = paced_round(seats, daemon_clock)) >= 0;
    const struct bench_form form = { .suite = "watch", .name = "daemon, 8 ranks, 1000 barriers/s" };
    if (is_fine)
        bench_print_form(bench, &form, "% of a core", samples, bench->rounds);
    for (size_t rank = 0; rank < PACED_RANKS; rank++)
        muster_close(seats[rank]);
    free(samples);
    return is_fine;
}

bool suite_watch(const struct bench *bench)
{
    struct test_daemon daemon;
    if (!test_daemon_start(&daemon))
        return false;
    bool is_fine = weigh_ranks(bench, &daemon) && weigh_daemon(bench, &daemon);
    test_daemon_stop(&daemon);
    return is_fine;
}
