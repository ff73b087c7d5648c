#include "cli/workers/doctor.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/util/clock.h"

#ifdef ON_GPU
#include <muster/gpu.h>

#define WAITS_PER_ROUND 2
#else
#define WAITS_PER_ROUND 1
#endif

#define DELAY_NS NS_PER_MS

struct test {
    const struct team *team;
    int rounds;
    struct kernels *kernels;     /* By rank. */
    int entered[TEST_RANKS_MAX]; /* The round at whose host wait each rank is about to arrive. */
    muster_result *results;      /* [rounds][ranks] */
    bool has_failed;
};

struct player {
    pthread_t thread;
    struct test *test;
    int rank;
};

int test_error(muster_code code)
{
    puts(muster_last_error());
    return code == MUSTER_E_UNSUPPORTED ? TEST_UNSUPPORTED : TEST_FAILED;
}

/* Prints only the first cause, and frees the other ranks from their waits. Returns false. */
__attribute__((format(printf, 2, 3))) static bool test_fail(struct test *test, const char *format,
                                                            ...)
{
    /* It only picks who prints, so relaxed is enough. */
    if (__atomic_exchange_n(&test->has_failed, true, __ATOMIC_RELAXED))
        return false;
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
    muster_abort(test->team->barrier[0], "a test of muster doctor failed");
    return false;
}

static void rank_dawdle(const struct test *test, int rank, int round)
{
    if (round % test->team->ranks == rank)
        clock_sleep(DELAY_NS);
}

#ifdef ON_GPU
static muster_code seat_open(const muster_options *options, int card, muster_barrier **barrier)
{
    return muster_gpu_open(options, card, barrier);
}

static muster_code seat_connect(muster_barrier *barrier)
{
    muster_device unused;
    return muster_gpu_device(barrier, &unused);
}

/* The ranks form a ring. Their areas are in host memory, which every card reaches in every mode. */
static bool streams_open(struct test *test)
{
    static struct kernels kernels[TEST_RANKS_MAX];
    const int ranks = test->team->ranks;
    struct visibility_area *areas = NULL;
    muster_code code = MUSTER_OK;
    test->kernels = kernels;
    for (int rank = 0; rank < ranks && code == MUSTER_OK; rank++) {
        struct kernel_arguments *arguments = &kernels[rank].arguments;
        code = kernels_open(&kernels[rank], test->team->card[rank]);
        if (code == MUSTER_OK && !areas)
            code = pinned_allocate((size_t)ranks * sizeof *areas, (void **)&areas);
        if (code == MUSTER_OK)
            code = vendor_pinned_address(&areas[rank], (void **)&arguments->own);
        if (code == MUSTER_OK)
            code = vendor_pinned_address(&areas[(rank + 1) % ranks], (void **)&arguments->others);
    }
    return code == MUSTER_OK ||
           test_fail(test, "cannot set up the test's kernels: %s", muster_last_error());
}

static bool stream_round(struct test *test, int rank, int round)
{
    struct kernels *kernels = &test->kernels[rank];
    rank_dawdle(test, rank, round);
    if (visibility_round(kernels, test->team->barrier[rank], (uint32_t)round) != MUSTER_OK)
        return test_fail(test, "rank %d in round %d: %s", rank, round, muster_last_error());
    if (kernels->report->has_stale_read || kernels->report->has_lost_write)
        return test_fail(test,
                         "the stream of rank %d passed round %d and did not see what its "
                         "neighbours wrote",
                         rank, round);
    return true;
}
#else
static muster_code seat_open(const muster_options *options, int card, muster_barrier **barrier)
{
    (void)card;
    return muster_open(options, barrier);
}

static muster_code seat_connect(muster_barrier *barrier)
{
    return muster_check(barrier);
}

static bool streams_open(struct test *test)
{
    (void)test;
    return true;
}

static bool stream_round(struct test *test, int rank, int round)
{
    (void)test, (void)rank, (void)round;
    return true;
}
#endif

muster_options test_options(void)
{
    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = "test";
    options.timeout_ms = WAIT_TIMEOUT_MS;
    options.recover = 1; /* Under MPS, a fault would take other programs on the card with it. */
    return options;
}

int team_open(struct team *team, muster_mode mode)
{
    muster_options options = test_options();
    options.ranks = team->ranks;
    options.mode = mode;
    muster_code code = MUSTER_OK;
    for (options.rank = 0; code == MUSTER_OK && options.rank < team->ranks; options.rank++)
        code = seat_open(&options, team->card[options.rank], &team->barrier[options.rank]);
    for (int rank = 0; code == MUSTER_OK && rank < team->ranks; rank++)
        code = seat_connect(team->barrier[rank]);
    return code == MUSTER_OK ? TEST_PASSED : test_error(code);
}

void team_close(struct team *team)
{
    for (int rank = 0; rank < team->ranks; rank++)
        muster_close(team->barrier[rank]);
}

static muster_result *results_of(const struct test *test, int round)
{
    return test->results + (size_t)(round - 1) * (size_t)test->team->ranks;
}

static bool host_round(struct test *test, int rank, int round)
{
    rank_dawdle(test, rank, round);
    /* Both are relaxed, since only the barrier under test may order them. */
    __atomic_store_n(&test->entered[rank], round, __ATOMIC_RELAXED);
    if (muster_wait(test->team->barrier[rank], "host", &results_of(test, round)[rank]) != MUSTER_OK)
        return test_fail(test, "rank %d in round %d: %s", rank, round, muster_last_error());
    for (int other = 0; other < test->team->ranks; other++)
        if (__atomic_load_n(&test->entered[other], __ATOMIC_RELAXED) < round)
            return test_fail(test, "rank %d passed round %d before rank %d had arrived", rank,
                             round, other);
    return true;
}

static void *rank_play(void *context)
{
    const struct player *player = context;
    for (int round = 1; round <= player->test->rounds; round++)
        if (!stream_round(player->test, player->rank, round) ||
            !host_round(player->test, player->rank, round))
            break;
    return NULL;
}

static void ranks_play(struct test *test)
{
    struct player players[TEST_RANKS_MAX];
    int started = 0;
    for (; started < test->team->ranks; started++) {
        players[started] = (struct player){ .test = test, .rank = started };
        if (pthread_create(&players[started].thread, NULL, rank_play, &players[started])) {
            test_fail(test, "cannot start a thread; raise 'ulimit -u'");
            break;
        }
    }
    while (started--)
        pthread_join(players[started].thread, NULL);
}

static bool round_agrees(struct test *test, int round)
{
    const muster_result *results = results_of(test, round);
    muster_stamp last_release = round > 1 ? results_of(test, round - 1)->release : 0;
    muster_stamp largest = 0;
    for (int rank = 0; rank < test->team->ranks; rank++)
        largest = MAX(largest, results[rank].arrival);
    for (int rank = 0; rank < test->team->ranks; rank++) {
        if (results[rank].generation != (uint64_t)round * WAITS_PER_ROUND)
            return test_fail(test, "rank %d got generation %" PRIu64 " instead of %d", rank,
                             results[rank].generation, round * WAITS_PER_ROUND);
        if (results[rank].release != largest || results[rank].arrival <= last_release)
            return test_fail(test,
                             "the stamps of rank %d in round %d do not agree with the others'",
                             rank, round);
    }
    return true;
}

int team_test(const struct team *team, int rounds)
{
    struct test test = { .team = team, .rounds = rounds };
    test.results = calloc((size_t)rounds * (size_t)team->ranks, sizeof *test.results);
    if (!test.results) {
        puts("out of memory");
        return TEST_FAILED;
    }
    if (streams_open(&test))
        ranks_play(&test);
    for (int round = 1; !test.has_failed && round <= rounds; round++)
        round_agrees(&test, round);
    free(test.results);
    return test.has_failed ? TEST_FAILED : TEST_PASSED;
}
