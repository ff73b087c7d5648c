/* Kernels that write a word before a stream's wait, and read every rank's behind it. Calls that
 * return text give NULL, or the vendor's static words for the error. */
#ifndef CLI_DOCTOR_PAYLOAD_H
#define CLI_DOCTOR_PAYLOAD_H

#ifdef __cplusplus
extern "C" {
#endif

struct payload;

/* Gives each rank a stream on its card. The caller closes *payload, also after an error. Open it
 * while no wait is queued: the driver may wait for the whole card. */
const char *payload_open(const int *cards, int ranks, struct payload **payload);
void payload_close(struct payload *payload);

void *payload_stream(const struct payload *payload, int rank);

/* Enqueues the write, and makes the rank's card the thread's current one. */
const char *payload_write(const struct payload *payload, int rank, int round);

/* Enqueues the reads, and blocks until they have run. Gives a rank whose word was old, or -1. */
const char *payload_check(const struct payload *payload, int rank, int round, int *stale_rank);

#ifdef __cplusplus
}
#endif

#endif
