/* What `muster demo` and `muster doctor` agree on with the worker programs that they start. */
#ifndef CLI_WORKERS_PROTOCOL_H
#define CLI_WORKERS_PROTOCOL_H

#include <signal.h>

/* The demo's ranks take a few steps together. One of them stalls before DEMO_STALL_STEP, until it
 * gets DEMO_RESUME_SIGNAL or is killed. */
#define DEMO_RANKS 4
#define DEMO_STEPS 4
#define DEMO_STALL_STEP 3
#define DEMO_RESUME_SIGNAL SIGUSR1

/* A worker of the doctor runs the test that its arguments name, prints one line, and exits with a
 * test_status:
 *
 *   count       how many cards there are, or why there are none
 *   card N      one rank on that card, and its clock
 *   pair N M    one of two ranks on those cards: the mode, the latency, and whether data is visible
 *   mode NAME   the correctness test */
enum test_status {
    TEST_PASSED = 0,
    TEST_FAILED = 1,
    TEST_UNSUPPORTED = 77 /* What was tested cannot work on this host, or only slowly. */
};

#define TEST_TIMEOUT_S 120 /* Then SIGALRM ends the worker, in case a driver hangs. */

#endif
