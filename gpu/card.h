/* What the ranks of one process share on one device: kernels, a stream and a clock. */
#ifndef GPU_CARD_H
#define GPU_CARD_H

#include "gpu/kernels.h"
#include "gpu/timer.h"
#include "gpu/vendor.h"

/* Pinned memory through which the library's kernels answer. */
struct card_scratch {
    struct timer_exchange exchange; /* The timer's. */
    uint64_t stamp;                 /* Under the card's lock, as are the probes. */
    struct probe probes[LIMIT_SEATS];
    struct assert_text assert_text; /* The library's thread's. */
};

struct card {
    struct vendor_card vendor;
    int ordinal;
    void *const *functions; /* By enum kernel. */
    void *stream; /* For set-up and for host waits. Nothing on it waits for another rank. */
    pthread_mutex_t lock;
    struct card_scratch *scratch;
    struct card_scratch *scratch_on_device;
    struct timer timer;
    uint32_t users;
    struct card *next;
};

/* These need the roster's lock. The last release frees, so the card must have finished its work,
 * and be entered. */
muster_code card_acquire(int ordinal, struct card **out);
void card_release(struct card *card);

/* In a forked child, where no card can be used. */
void cards_forget(void);

/* At exit, so that no thread of the library is inside a driver that is being torn down. */
void cards_quiet(void);

/* Launches on the card's own stream, and waits. The card must be entered. */
muster_code card_run(const struct card *card, enum kernel kernel, uint32_t threads, void *argument);

#endif
