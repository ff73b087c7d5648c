/* The doctor's kernels. They go through the library's vendor layer, so a worker links no runtime
 * and runs on every card that the library does. */
#ifndef CLI_DOCTOR_PAYLOAD_H
#define CLI_DOCTOR_PAYLOAD_H

#include "cli/doctor/kernels.h"
#include "gpu/vendor.h"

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

#endif
