/* What the parts of the doctor's workers share. */
#ifndef CLI_WORKERS_DOCTOR_H
#define CLI_WORKERS_DOCTOR_H

#include <muster.h>

#include "cli/workers/protocol.h"

/* The ranks of one of the doctor's tests, all in this process. Without ON_GPU they are host ranks.
 */

#define TEST_RANKS_MAX 16
#define WAIT_TIMEOUT_MS 10000
#define SET_UP_TIMEOUT_MS 60000 /* For a driver to start in another process. */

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

#ifdef ON_GPU
#include "cli/workers/doctor_kernels.h"
#include "gpu/vendor.h"

/* The doctor's kernels. They go through the library's vendor layer, so a worker links no runtime
 * and runs on every card that the library does. */

/* One rank's. What it holds goes with the process: after a failure, freeing could hang. */
struct kernels {
    struct vendor_card card;
    void *functions[KERNEL_COUNT];
    void *stream;
    const struct kernel_report *report; /* Whole once the stream has finished. */
    struct kernel_arguments arguments;  /* The caller fills in all but the report. */
};

/* Leaves the card entered, for the vendor layer's calls. Open it while no wait is queued: the
 * driver may wait for the whole card. */
muster_code kernels_open(struct kernels *kernels, int device);

/* Zeroed host memory that every card can use. */
muster_code pinned_allocate(size_t size, void **host);

/* Launches the kernel, and waits for the stream. */
muster_code kernel_run(struct kernels *kernels, enum kernel_id kernel);

/* Writes the round, waits on the stream, and checks the round. It blocks until that has run. */
muster_code visibility_round(struct kernels *kernels, muster_barrier *barrier, uint32_t round);

/* The doctor's test of two cards, or of one. Each of two processes is a rank, as in a real job. */

/* Returns a test_status. Rank 0 prints the line, unless only the other knows of a failure. */
int pair_test(int first_card, int second_card);

#endif

#endif
