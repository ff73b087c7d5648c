/* The doctor's correctness test, for host ranks and GPU ranks. It checks that no rank passes early,
 * that generations and stamps agree, and on GPUs that writes are visible after a wait. */
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/param.h>

#include "cli/workers/doctor.h"
#include "common/util/clock.h"

#define ROUNDS 100
#define DELAY_NS NS_PER_MS
#define WAIT_TIMEOUT_MS 10000

struct test {
    const struct ranks *ranks;
    int entered[TEST_RANKS_MAX]; /* Each rank stores the round here just before its host wait. */
    muster_result results[ROUNDS + 1][TEST_RANKS_MAX]; /* Rounds count from 1. */
    bool has_failed;
};

struct rank_thread {
    pthread_t thread;
    struct test *test;
    int rank;
};

muster_options test_options(void)
{
    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = "test";
    options.timeout_ms = WAIT_TIMEOUT_MS;
    /* A failed stream wait must not fault: under MPS, that ends other programs on the card. */
    options.recover = 1;
    return options;
}

int test_error(muster_code code)
{
    puts(muster_last_error());
    return code == MUSTER_E_UNSUPPORTED ? TEST_UNSUPPORTED : TEST_FAILED;
}

int test_usage(void)
{
    fputs("This is a part of 'muster doctor'.\n", stderr);
    return 2;
}

void ranks_close(const struct ranks *ranks)
{
    for (int rank = 0; rank < ranks->count; rank++)
        muster_close(ranks->barrier[rank]);
}

/* Fails the test. Only the first call prints its cause, and aborts the barrier so that the other
 * ranks stop waiting. Always returns false. */
__attribute__((format(printf, 2, 3))) static bool test_fail(struct test *test, const char *format,
                                                            ...)
{
    /* Pairs with nothing: the exchange only picks the thread that prints. */
    if (__atomic_exchange_n(&test->has_failed, true, __ATOMIC_RELAXED))
        return false;
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
    muster_abort(test->ranks->barrier[0], "a test of muster doctor failed");
    return false;
}

static void delay_if_late(const struct test *test, int rank, int round)
{
    if (round % test->ranks->count == rank)
        clock_sleep(DELAY_NS);
}

static bool stream_round(struct test *test, int rank, int round)
{
    bool is_visible;
    delay_if_late(test, rank, round);
    if (test->ranks->stream_round(test->ranks->barrier[rank], rank, round, &is_visible) !=
        MUSTER_OK)
        return test_fail(test, "rank %d in round %d: %s", rank, round, muster_last_error());
    return is_visible || test_fail(test,
                                   "the stream of rank %d passed round %d and did not see what its "
                                   "neighbours wrote",
                                   rank, round);
}

static bool host_round(struct test *test, int rank, int round)
{
    delay_if_late(test, rank, round);
    /* This store and the loads below are relaxed: only the barrier under test may order them. */
    __atomic_store_n(&test->entered[rank], round, __ATOMIC_RELAXED);
    if (muster_wait(test->ranks->barrier[rank], "host", &test->results[round][rank]) != MUSTER_OK)
        return test_fail(test, "rank %d in round %d: %s", rank, round, muster_last_error());
    for (int other = 0; other < test->ranks->count; other++)
        if (__atomic_load_n(&test->entered[other], __ATOMIC_RELAXED) < round)
            return test_fail(test, "rank %d passed round %d before rank %d had arrived", rank,
                             round, other);
    return true;
}

static void *rank_main(void *context)
{
    const struct rank_thread *own = context;
    for (int round = 1; round <= ROUNDS; round++)
        if ((own->test->ranks->stream_round && !stream_round(own->test, own->rank, round)) ||
            !host_round(own->test, own->rank, round))
            break;
    return NULL;
}

static void threads_run(struct test *test)
{
    struct rank_thread threads[TEST_RANKS_MAX];
    int started = 0;
    for (; started < test->ranks->count; started++) {
        threads[started] = (struct rank_thread){ .test = test, .rank = started };
        if (pthread_create(&threads[started].thread, NULL, rank_main, &threads[started])) {
            test_fail(test, "cannot start a thread; raise 'ulimit -u'");
            break;
        }
    }
    while (started--)
        pthread_join(threads[started].thread, NULL);
}

static bool round_agrees(struct test *test, int round)
{
    const muster_result *results = test->results[round];
    muster_stamp last_release = test->results[round - 1][0].release, largest = 0;
    int generation = test->ranks->stream_round ? 2 * round : round;
    for (int rank = 0; rank < test->ranks->count; rank++)
        largest = MAX(largest, results[rank].arrival);
    for (int rank = 0; rank < test->ranks->count; rank++) {
        if (results[rank].generation != (uint64_t)generation)
            return test_fail(test, "rank %d got generation %" PRIu64 " instead of %d", rank,
                             results[rank].generation, generation);
        if (results[rank].release != largest || results[rank].arrival <= last_release)
            return test_fail(test,
                             "the stamps of rank %d in round %d do not agree with the others'",
                             rank, round);
    }
    return true;
}

int rounds_test(const struct ranks *ranks)
{
    struct test test = { .ranks = ranks };
    threads_run(&test);
    for (int round = 1; !test.has_failed && round <= ROUNDS; round++)
        round_agrees(&test, round);
    if (test.has_failed)
        return TEST_FAILED;
    printf("%d ranks, %d rounds: nobody passed early, and all stamps agree\n", ranks->count,
           ROUNDS);
    return TEST_PASSED;
}
