/* The suite "death": the time from SIGKILL of one rank, the victim, until the last sleeping waiter
 * has returned. It is compared with the time until waitpid() returns in the victim's parent, which
 * is also when a pidfd or a socket would tell of the death. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/host/host.h"
#include "common/util/clock.h"
#include "proto/limit.h"

#define LARGE_BYTES (2ULL << 30)
#define SETTLE_NS (150 * NS_PER_MS) /* Time for the waiters' sleeps to reach full length. */
#define JITTER_NS (20 * NS_PER_MS)  /* So that the kill comes anywhere in a sleep. */

struct scenario {
    const char *name;
    const char *peer_name;
    size_t victim_bytes;
    bool has_daemon;
};

static const struct scenario scenarios[] = {
    { "small victim", "waitpid, small victim", 0, true },
    { "small victim, no daemon", NULL, 0, false },
    { "2 GiB victim", "waitpid, 2 GiB victim", LARGE_BYTES, true },
    { "2 GiB victim, no daemon", NULL, LARGE_BYTES, false },
};

#define SCENARIOS (sizeof scenarios / sizeof *scenarios)

/* Rank 0 is the victim. Each rank writes a byte to ready_fd after the first wait. */
static int rank_main(const struct death_ranks *kind, const struct scenario *scenario,
                     const char *socket, int rank, int ranks, int ready_fd, uint64_t *returned_ns)
{
    if (rank == 0 && scenario->victim_bytes &&
        mmap(NULL, scenario->victim_bytes, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) == MAP_FAILED) {
        perror("the victim's memory");
        return 1;
    }
    muster_barrier *barrier = kind->open(socket, "death", rank, ranks);
    if (!barrier || !is_ok(muster_wait(barrier, NULL, NULL)) || write(ready_fd, "", 1) != 1)
        return 1;
    close(ready_fd);
    if (rank == 0)
        return pause(); /* Until it is killed. */
    muster_code code = kind->wait(barrier);
    *returned_ns = clock_monotonic_ns();
    if (code != MUSTER_E_DIED)
        fprintf(stderr, "rank %d got %s for a death\n", rank, muster_code_name(code));
    return code != MUSTER_E_DIED;
}

/* Forks the ranks. Returns whether all of them passed their first wait. */
static bool start_ranks(const struct death_ranks *kind, const struct scenario *scenario,
                        const char *socket, int ranks, pid_t *pids, uint64_t *returned_ns)
{
    int ready[2], count = 0;
    if (pipe(ready) < 0) {
        perror("pipe");
        exit(1);
    }
    for (int rank = 0; rank < ranks; rank++) {
        pids[rank] = child_fork();
        if (pids[rank] == 0)
            _exit(rank_main(kind, scenario, socket, rank, ranks, ready[1], &returned_ns[rank]));
    }
    close(ready[1]);
    for (char byte; read(ready[0], &byte, 1) == 1;)
        count++;
    close(ready[0]);
    return count == ranks;
}

static bool scenario_run(const struct death_ranks *kind, const struct scenario *scenario, int ranks,
                         uint64_t *returned_ns, double *muster_ns, double *peer_ns)
{
    struct test_daemon daemon;
    pid_t pids[LIMIT_SEATS] = { 0 };
    if (!test_daemon_start(&daemon))
        return false;
    bool succeeded = start_ranks(kind, scenario, daemon.socket, ranks, pids, returned_ns);
    if (!scenario->has_daemon) {
        child_kill(daemon.pid);
        daemon.pid = 0;
    }
    clock_sleep(SETTLE_NS + clock_monotonic_ns() % JITTER_NS);

    uint64_t killed_ns = clock_monotonic_ns(), last_ns = killed_ns;
    child_kill(pids[0]);
    *peer_ns = (double)(clock_monotonic_ns() - killed_ns);
    for (int rank = 1; rank < ranks; rank++) {
        int status;
        succeeded &= waitpid(pids[rank], &status, 0) > 0 && status == 0;
        if (returned_ns[rank] > last_ns)
            last_ns = returned_ns[rank];
    }
    *muster_ns = (double)(last_ns - killed_ns);
    test_daemon_stop(&daemon);
    return succeeded;
}

/* samples is [2 * SCENARIOS][rounds]: Muster's times in each scenario, and then waitpid()'s. */
static void print_scenarios(const struct bench *bench, const char *suite, const double *samples)
{
    size_t rounds = (size_t)bench->rounds;
    for (size_t i = 0; i < SCENARIOS; i++) {
        struct bench_form form = { .suite = suite,
                                   .name = scenarios[i].name,
                                   .against = { scenarios[i].peer_name } };
        struct bench_form peer = { .suite = suite,
                                   .name = scenarios[i].peer_name,
                                   .role = BENCH_PEER };
        bench_print_form(bench, &form, NULL, &samples[i * rounds], bench->rounds);
        if (peer.name)
            bench_print_form(bench, &peer, NULL, &samples[(SCENARIOS + i) * rounds], bench->rounds);
    }
}

bool suite_death_of(const struct bench *bench, const struct death_ranks *kind)
{
    size_t rounds = (size_t)bench->rounds, size = LIMIT_SEATS * sizeof(uint64_t);
    uint64_t *returned_ns =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    double *samples = calloc(2 * SCENARIOS * rounds, sizeof *samples);
    bool succeeded =
        samples && returned_ns != MAP_FAILED && bench->ranks > 1 && bench->ranks <= LIMIT_SEATS;
    for (size_t round = 0; round < rounds; round++) {
        for (size_t i = 0; succeeded && i < SCENARIOS; i++)
            succeeded = scenario_run(kind, &scenarios[i], bench->ranks, returned_ns,
                                     &samples[i * rounds + round],
                                     &samples[(SCENARIOS + i) * rounds + round]);
    }
    if (succeeded)
        print_scenarios(bench, kind->suite, samples);
    free(samples);
    munmap(returned_ns, size);
    return succeeded;
}

static muster_code host_wait(muster_barrier *barrier)
{
    return muster_wait(barrier, NULL, NULL);
}

bool suite_death(const struct bench *bench)
{
    static const struct death_ranks on_host = { "death", rank_open, host_wait };
    return suite_death_of(bench, &on_host);
}
