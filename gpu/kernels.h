/* The library's own kernels: their names, and the one argument that each takes. A step is one
 * launch that runs an agent on a stream. */
#ifndef GPU_KERNELS_H
#define GPU_KERNELS_H

#include <muster/detail/handle.h>
#include <stdbool.h>

#define KERNEL_LIST(X)                                                                             \
    X(quick_wait)                                                                                  \
    X(wait) X(step) X(count_threads) X(mark) X(merge) X(probe) X(timer_sample) X(word_set)

#define KERNEL_NAME(name) "muster_kernel_" #name,
#define KERNEL_ENUMERATOR(name) KERNEL_##name,
enum kernel {
    KERNEL_LIST(KERNEL_ENUMERATOR) KERNEL_COUNT
};

/* The kernels in KERNEL_LIST up to this one run steps. Launched with WARM_UP_THREADS threads, they
 * do nothing. */
#define KERNEL_LAST_STEP KERNEL_count_threads
#define WARM_UP_THREADS 1

enum step_kind {
    STEP_WAIT,
    STEP_ARRIVE,
    STEP_AWAIT,
    STEP_DROP,
    STEP_REPORT,       /* Only tells the host that no agent is at work. */
    STEP_COUNT_THREADS /* A wait whose words are the sizes of the ranks' next grids. */
};

/* The argument of the kernels wait, step and count_threads. The kernel wait does only STEP_WAIT,
 * and so stays small. */
struct step_launch {
    muster_device device;
    uint64_t after; /* If not 0: start only once this many steps have been served. */
    uint64_t limit_ns;
    uint64_t timeout_ms;
    uint64_t word;
    uint32_t *outcome;
    uint32_t kind;
    bool has_word;
    bool is_counted; /* The step is in no graph, so the host has counted it as enqueued. */
    /* The step is part of a host wait, which reads the record once the step is served. */
    bool is_host_wait;
    bool is_broken; /* The host has seen a verdict. */
};

/* The argument for the usual STEP_WAIT: a warp has a lane for each seat, and no step on another
 * stream has to go first. The fields are narrow, since a launch with a larger argument takes the
 * host longer. */
struct quick_launch {
    struct muster_detail_rank *shared;
    struct muster_wire_record *record;
    struct muster_wire_entry *journal;
    uint64_t *inboxes;
    const uint64_t *timer_offset;
    uint64_t label;
    uint32_t inbox_stride;
    uint32_t timeout_ms;
    uint16_t site;
    uint16_t channel;
    uint8_t seat;
    uint8_t seats;
    uint8_t flags;         /* The muster_device's flags, and QUICK_IS_COUNTED. */
    uint8_t journal_shift; /* The journal's length is 2 to the power of this. */
};

#define QUICK_IS_COUNTED 0x80U

/* In pinned memory. A failed step asks the service thread for the verdict's line, to print with its
 * assert. The assert ends the context, so one assert_text for each card is enough. */
#define ASSERT_TEXT_SIZE 1024

struct assert_text {
    uint64_t requester; /* The address of the failed step's muster_detail_rank. */
    uint32_t is_written;
    char text[ASSERT_TEXT_SIZE];
};

/* Raises the rank's clock to *stamp, and then *stamp to the rank's clock. */
struct merge_launch {
    muster_device device;
    uint64_t *stamp;
};

/* A device inbox starts with words for the probe: its owner's magic number, and then a cell for
 * each seat's test write. */
#define INBOX_HEADER_WORDS 512

struct probe {
    /* Where to look for the magic number, or null. The kernel sets this pointer to null if it finds
     * the number. */
    const uint64_t *word;
    uint64_t magic;
    uint64_t *cell; /* If not null, the kernel copies the number here once it has found it. */
};

struct probe_launch {
    struct probe *probes; /* By seat. */
    uint32_t seats;
};

/* In pinned memory. For a few microseconds, host and GPU each keep storing their clock in a cache
 * line of their own, and reading the other's. */
struct timer_exchange {
    uint64_t host_ns;
    uint64_t unused_by_host[15];
    uint64_t gpu_ns;
    uint64_t unused_by_gpu[15];
    uint64_t least_offset_ns; /* Signed: the host's clock minus the GPU's is at least this. */
    uint64_t tick_ns;
    uint64_t round; /* A copy of timer_launch.round, stored last to show that the results are in. */
};

struct timer_launch {
    struct timer_exchange *exchange;
    uint64_t scale;
    uint64_t round;
};

struct word_launch {
    uint64_t *word;
    uint64_t value;
};

#endif
