/* What the doctor's host worker and GPU workers share, from doctor_rounds.c. Each test prints one
 * line for `muster doctor` to show, and returns a test_status. */
#ifndef CLI_WORKERS_DOCTOR_H
#define CLI_WORKERS_DOCTOR_H

#include <muster.h>
#include <stdbool.h>

#include "cli/workers/protocol.h"

#define TEST_RANKS_MAX 16

/* All ranks of one barrier, in this process. */
struct ranks {
    int count;
    muster_barrier *barrier[TEST_RANKS_MAX];
    /* One round on the rank's stream, or NULL for host ranks. It writes the round's number, waits
     * at the barrier, and sets *is_visible to whether the rank then saw its neighbours' writes. */
    muster_code (*stream_round)(muster_barrier *barrier, int rank, int round, bool *is_visible);
};

/* The options that all of the doctor's barriers start from. */
muster_options test_options(void);

/* Prints the library's last error, and gives the test_status for the call's code. */
int test_error(muster_code code);

/* Says that the program is not for users to run, and gives the exit status for that. */
int test_usage(void);

/* The correctness test. It runs the ranks as threads, and delays a different rank in each round. */
int rounds_test(const struct ranks *ranks);

void ranks_close(const struct ranks *ranks);

#endif
