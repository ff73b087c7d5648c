/* A worker of `muster doctor`: for the host, or with ON_GPU, for either vendor. See trial.h. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/workers/doctor.h"
#include "common/util/clock.h"

#define MODE_ROUNDS 100

static int mode_test(muster_mode mode, int ranks, int cards)
{
    struct team team = { .ranks = ranks };
    for (int rank = 0; rank < ranks; rank++)
        team.card[rank] = rank % cards;
    int status = team_open(&team, mode);
    if (status == TEST_PASSED)
        status = team_test(&team, MODE_ROUNDS);
    if (status == TEST_PASSED)
        printf("%d ranks, %d rounds: nobody passed early, and all stamps agree\n", ranks,
               MODE_ROUNDS);
    team_close(&team);
    return status;
}

#ifdef ON_GPU
#include <muster/gpu.h>

#include "gpu/timer.h"

#define RATE_BASELINE_NS (500 * NS_PER_MS)
#define READINGS 20
#define CLOCK_SLACK_NS (100 * NS_PER_US)

/* The card's time minus the host's, and how far that may be off. */
struct reading {
    int64_t offset_ns;
    uint64_t error_ns;
};

static muster_code reading_take(struct kernels *kernels, struct reading *best)
{
    muster_code code = MUSTER_OK;
    best->error_ns = UINT64_MAX;
    for (int i = 0; i < READINGS && code == MUSTER_OK; i++) {
        uint64_t before_ns = clock_monotonic_ns();
        code = kernel_run(kernels, KERNEL_TIMER);
        uint64_t error_ns = (clock_monotonic_ns() - before_ns) / 2;
        if (error_ns < best->error_ns)
            *best =
                (struct reading){ (int64_t)(kernels->report->ns - before_ns - error_ns), error_ns };
    }
    return code;
}

/* The library follows any drift once it has measured it, but deadlines go by the card's own rate.
 * The error bound of a card that was just opened covers the timer's tick. */
static int rate_test(muster_barrier *barrier, int card)
{
    struct kernels kernels;
    struct reading first, last;
    muster_info info;
    muster_code code = muster_info_get(barrier, &info);
    if (code == MUSTER_OK)
        code = kernels_open(&kernels, card);
    if (code == MUSTER_OK)
        code = muster_gpu_device(barrier, &kernels.arguments.device);
    uint64_t started_ns = clock_monotonic_ns();
    if (code == MUSTER_OK)
        code = reading_take(&kernels, &first);
    clock_sleep(RATE_BASELINE_NS);
    if (code == MUSTER_OK)
        code = reading_take(&kernels, &last);
    if (code != MUSTER_OK)
        return test_error(code);
    double ppm_of_ns = 1e6 / (double)(clock_monotonic_ns() - started_ns);
    double drift_ppm = (double)llabs(last.offset_ns - first.offset_ns) * ppm_of_ns;
    double error_ppm = (double)(first.error_ns + last.error_ns + info.clock_error_ns) * ppm_of_ns;
    if (drift_ppm - error_ppm <= TIMER_MOST_DRIFT_PPM)
        return TEST_PASSED;
    printf("its timer drifts from the host's clock by %.0f parts in a million; Muster allows %d\n",
           drift_ppm, TIMER_MOST_DRIFT_PPM);
    return TEST_FAILED;
}

/* A stamp made on the card must lie between two readings of the host's clock. */
static int clock_test(muster_barrier *barrier)
{
    muster_result result;
    muster_info info;
    uint64_t before_ns = clock_wall_ns();
    muster_code code = muster_wait(barrier, NULL, &result);
    uint64_t after_ns = clock_wall_ns();
    if (code == MUSTER_OK)
        code = muster_info_get(barrier, &info);
    if (code != MUSTER_OK)
        return test_error(code);
    uint64_t nearest_ns = MIN(MAX(result.arrival, before_ns), after_ns);
    uint64_t off_ns = MAX(nearest_ns, result.arrival) - MIN(nearest_ns, result.arrival);
    double bound_us = (double)info.clock_error_ns / NS_PER_US;
    if (off_ns > info.clock_error_ns + CLOCK_SLACK_NS) {
        printf("its clock is %.1f us off the host's, and should be within %.1f us\n",
               (double)off_ns / NS_PER_US, bound_us);
        return TEST_FAILED;
    }
    printf("auto chooses %s%s%s; its clock is within %.1f us of the host's\n",
           muster_mode_name(info.mode), info.note[0] ? ", since " : "", info.note, bound_us);
    return TEST_PASSED;
}

static int card_test(int card)
{
    struct team team = { .ranks = 1, .card = { card } };
    int status = team_open(&team, MUSTER_MODE_AUTO);
    if (status == TEST_PASSED)
        status = rate_test(team.barrier[0], card);
    if (status == TEST_PASSED)
        status = clock_test(team.barrier[0]);
    team_close(&team);
    return status == TEST_PASSED ? status : TEST_FAILED; /* Mode auto has to work. */
}

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

/* Returns -1 if there is no such trial. */
static int test_run(int count, char **words)
{
    int cards;
    muster_code code = muster_gpu_count(&cards);
    if (code != MUSTER_OK)
        return test_error(code);
    if (count == 1 && !strcmp(words[0], "count")) {
        printf("%d\n", cards);
        return TEST_PASSED;
    }
    if (count == 2 && !strcmp(words[0], "card"))
        return card_test(number(words[1]));
    if (count == 3 && !strcmp(words[0], "pair"))
        return pair_test(number(words[1]), number(words[2]));
    for (muster_mode mode = MUSTER_MODE_PEER; count == 2 && mode <= MUSTER_MODE_PARKED; mode++)
        if (!strcmp(words[0], "mode") && !strcmp(words[1], muster_mode_name(mode)))
            return mode_test(mode, MIN(MAX(cards, 2), TEST_RANKS_MAX), cards);
    return -1;
}
#else
#define HOST_RANKS 4

static int test_run(int count, char **words)
{
    if (count == 2 && !strcmp(words[0], "mode") && !strcmp(words[1], "host"))
        return mode_test(MUSTER_MODE_HOST, HOST_RANKS, 1);
    return -1;
}
#endif

int main(int argc, char **argv)
{
    alarm(TEST_TIMEOUT_S);
    int status = test_run(argc - 1, argv + 1);
    if (status >= 0)
        return status;
    fputs("This is a part of 'muster doctor'.\n", stderr);
    return 2;
}
