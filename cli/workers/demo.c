/* One rank of `muster demo`. It waits on the host, or if built with ON_GPU, on a stream of either
 * vendor's card. The program's argument is the number of the rank that stalls. */
#include <muster.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/workers/protocol.h"

#define TIMEOUT_S 60

#ifdef ON_GPU
#include <muster/gpu.h>

static int count_cards(void)
{
    int cards;
    return muster_gpu_count(&cards) == MUSTER_OK ? cards : 0;
}

static muster_code open_barrier(const muster_options *options, muster_barrier **barrier)
{
    return muster_gpu_open(options, MUSTER_GPU_BY_RANK, barrier);
}

static muster_code step_wait(muster_barrier *barrier)
{
    muster_code code = muster_gpu_wait(barrier, NULL, "step");
    return code == MUSTER_OK ? muster_gpu_drain(barrier) : code;
}
#else
static int count_cards(void)
{
    return 0;
}

static muster_code open_barrier(const muster_options *options, muster_barrier **barrier)
{
    return muster_open(options, barrier);
}

static muster_code step_wait(muster_barrier *barrier)
{
    return muster_wait(barrier, "step", NULL);
}
#endif

int main(int argc, char **argv)
{
    const char *rank_text = getenv("MUSTER_RANK");
    if (argc == 2 && strcmp(argv[1], "--cards") == 0) {
        printf("%d\n", count_cards());
        return 0;
    }
    if (argc != 2 || !rank_text) {
        fputs("This is a part of 'muster demo'.\n", stderr);
        return 2;
    }
    sigset_t resume; /* Blocked before the GPU's driver starts threads that could get it. */
    sigemptyset(&resume);
    sigaddset(&resume, DEMO_RESUME_SIGNAL);
    sigprocmask(SIG_BLOCK, &resume, NULL);

    muster_options options = MUSTER_OPTIONS_INIT;
    options.name = "step";
    options.rank = (int32_t)strtol(rank_text, NULL, 10);
    options.timeout_ms = TIMEOUT_S * 1000;
    /* A failed stream wait must not fault: under MPS, that ends other programs on the card. */
    options.recover = 1;
    muster_barrier *barrier;
    muster_code code = open_barrier(&options, &barrier);
    for (int step = 1; code == MUSTER_OK && step <= DEMO_STEPS; step++) {
        if (step == DEMO_STALL_STEP && strcmp(argv[1], rank_text) == 0)
            sigtimedwait(&resume, NULL, &(struct timespec){ .tv_sec = TIMEOUT_S });
        code = step_wait(barrier);
    }
    if (code == MUSTER_OK)
        printf("  rank %d: passed all %d steps\n", options.rank, DEMO_STEPS);
    else
        printf("  rank %d: %s: %s\n", options.rank, muster_code_name(code), muster_last_error());
    muster_close(barrier);
    return code == MUSTER_OK || code == MUSTER_E_DIED ? 0 : 1;
}
