/* The names of the doctor's kernels, and the one argument that they all take. */
#ifndef CLI_WORKERS_DOCTOR_KERNELS_H
#define CLI_WORKERS_DOCTOR_KERNELS_H

#include <muster/detail/handle.h>

#define VISIBILITY_WORDS 1024
#define KERNEL_THREADS 128

enum kernel_id {
    KERNEL_WRITE,
    KERNEL_CHECK,
    KERNEL_ROUNDS,  /* Writes and checks `count` rounds from `round` on, waiting between. */
    KERNEL_LATENCY, /* Reports the mean time of `count` waits. */
    KERNEL_TIMER,   /* Reports the card's own time. */
    KERNEL_COUNT
};

#define KERNEL_NAMES                                                                               \
    "doctor_write", "doctor_check", "doctor_rounds", "doctor_latency", "doctor_timer"

/* Memory for testing that writes are visible after a wait. Its owner and one other rank each write
 * the round's number into every word of their half. */
struct visibility_area {
    uint32_t by_owner[VISIBILITY_WORDS];
    uint32_t by_other[VISIBILITY_WORDS];
};

/* What a rank's kernels tell the host. It is in pinned memory. */
struct kernel_report {
    uint32_t has_stale_read; /* This rank did not see others->by_owner written. */
    uint32_t has_lost_write; /* This rank did not see own->by_other written. */
    uint64_t ns;
};

struct kernel_arguments {
    muster_device device;
    struct visibility_area *own;
    struct visibility_area *others;
    struct kernel_report *report;
    uint32_t round;
    uint32_t count; /* Of rounds or waits. */
};

#endif
