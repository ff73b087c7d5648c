/* How `muster doctor` and its workers talk. A worker takes one of these, prints one line, and
 * exits with a status from below:
 *
 *   count       how many cards there are, or why there are none
 *   card N      one rank on that card, and its clock
 *   pair N M    one of two ranks on those cards: the route, the latency and a payload
 *   mode NAME   the correctness test */
#ifndef CLI_DOCTOR_TRIAL_H
#define CLI_DOCTOR_TRIAL_H

enum test_status {
    TEST_PASSED = 0,
    TEST_FAILED = 1,
    TEST_UNSUPPORTED = 77 /* This cannot work here, or only slowly. */
};

#define TEST_RANKS_MAX 16
#define WAIT_TIMEOUT_MS 10000   /* For each wait. */
#define SET_UP_TIMEOUT_MS 60000 /* For a driver to start in another process. */
#define TEST_TIMEOUT_S 120      /* For the whole worker, in case a driver hangs. */

#endif
