/* The ranks of one of the doctor's tests, all in this process. Without ON_GPU they are host ranks.
 */
#ifndef CLI_DOCTOR_TEAM_H
#define CLI_DOCTOR_TEAM_H

#include <muster.h>

#include "cli/doctor/trial.h"

struct team {
    int ranks;
    int card[TEST_RANKS_MAX];
    muster_barrier *barrier[TEST_RANKS_MAX];
};

/* What all of the doctor's barriers start from. */
muster_options test_options(void);

/* Opens every seat. On GPUs it also connects the ranks, which probes their peer writes. Returns a
 * test_status, having printed the cause of any but TEST_PASSED. Either way, close the team. */
int team_open(struct team *team, muster_mode mode);
void team_close(struct team *team);

/* Runs the ranks as threads, with one of them late in each round, and checks the promises. Returns
 * as team_open(). */
int team_test(const struct team *team, int rounds);

/* Prints the library's last error, and returns the test_status for the code. */
int test_error(muster_code code);

#endif
