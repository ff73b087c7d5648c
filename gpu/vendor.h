/* All that differs between CUDA and HIP on the host. Calls that can fail give MUSTER_E_GPU or
 * MUSTER_E_LIMIT and set the last error. Calls that are declared after vendor_enter() act on the
 * card that the thread has entered. */
#ifndef GPU_VENDOR_H
#define GPU_VENDOR_H

#include <dlfcn.h>

#include "client/error.h"
#include "common/shm/shm.h"

/* Device inboxes are whole multiples of this, which every card's page size divides. */
#define VENDOR_INBOX_UNIT (2U << 20)

#define VENDOR_HANDLE_WORDS 8

enum vendor_link {
    VENDOR_LINK_FULL,
    VENDOR_LINK_NO_ACCESS,
    VENDOR_LINK_NO_ATOMICS,
    VENDOR_LINK_HIDDEN /* This process can learn nothing of the other card. */
};

struct vendor_card;

/* Device inboxes. They are mapped into a range of addresses that is reserved first. */
struct vendor_inboxes {
    enum vendor_link (*link_to)(const struct vendor_card *card, const uint8_t uuid[16]);
    muster_code (*range_reserve)(size_t size, void **range);
    void (*range_free)(void *range, size_t size);
    /* The caller closes *fd. The memory is not zeroed. */
    muster_code (*create)(const struct vendor_card *card, void *at, size_t size, int *fd);
    muster_code (*import)(const struct vendor_card *card, void *at, size_t size, int fd);
    void (*unmap)(void *at, size_t size);
};

struct vendor_card {
    int device;
    void *context;
    uint64_t context_id; /* Differs between devices, and with CUDA after a reset. */
    uint32_t vendor;
    uint32_t traits;                      /* Bits of enum segment_gpu_trait, except HAS_INBOX. */
    const struct vendor_inboxes *inboxes; /* NULL if the card cannot have device inboxes. */
    uint8_t uuid[16];
    char pci[16];
    uint32_t warp_size;
    bool has_dependent_launch;
    bool runs_one_grid_at_a_time; /* A process's cooperative launches never overlap. */
    uint64_t timer_scale;         /* Nanoseconds in 2^32 ticks, or 0 if it must be measured. */
};

/* The thread's device and capture mode from before vendor_enter(), which vendor_leave()
 * restores. */
struct vendor_saved {
    int previous;
    bool has_switched;
    bool is_relaxed;
    int capture_mode;
};

muster_code vendor_count(int *count);

/* Makes the device's primary context if need be, and keeps it. */
muster_code vendor_card_open(int device, struct vendor_card *out);

/* The name of the environment variable that makes launches block, if it is set. Else NULL. */
const char *vendor_blocking_variable(void);

/* How many of a process's streams can wait side by side on a card. *variable gets the name of the
 * environment variable that sets this number. */
uint32_t vendor_queue_count(const char **variable);

/* Whether kernels on the first device can use memory of the second. */
bool vendor_can_access(int device, int peer);

/* Calls the function with the device current, and touches no other device. */
muster_code vendor_run_on(int device, void (*function)(void *), void *argument);

/* Makes the card the thread's current device. With `sets_up`, the thread may also allocate and
 * synchronize while a graph is being captured. */
muster_code vendor_enter(const struct vendor_card *card, bool sets_up, struct vendor_saved *saved);
void vendor_leave(const struct vendor_saved *saved);

/* Loads every kernel now. A load at the first launch would wait for a peer's spinning agent. */
muster_code vendor_module_load(const void *image, const char *const *names, int count,
                               void **functions);

muster_code vendor_stream_create(void **stream);
void vendor_stream_destroy(void *stream);
muster_code vendor_stream_finish(void *stream);
/* Gives MUSTER_PENDING while the stream has work. */
muster_code vendor_stream_query(void *stream);
muster_code vendor_stream_is_captured(void *stream, bool *is_captured);
/* Whether this is the per-thread default stream, which is a different stream in each thread. */
bool vendor_stream_is_per_thread(const void *stream);
/* The stream goes on once each word, compared as signed, has reached the value. */
muster_code vendor_stream_wait(void *stream, uint64_t *const *words, uint32_t count,
                               uint64_t value);
/* Waits for all of this process's work on the card. */
void vendor_finish_all(void);

/* Launches one block. With `is_dependent`, it may start before the previous kernel has ended. */
muster_code vendor_launch(void *function, uint32_t threads, void *stream, void *argument,
                          bool is_dependent);

muster_code vendor_allocate(size_t size, void **memory);
/* Memory that the vendor keeps coherent between cards while kernels run. */
muster_code vendor_allocate_coherent(size_t size, void **memory);
void vendor_free(void *memory);
/* Lets another process map an allocation, with vendor_share_open(). That mapping lasts until its
 * process exits. */
muster_code vendor_share(void *memory, uint64_t handle[VENDOR_HANDLE_WORDS]);
muster_code vendor_share_open(const uint64_t handle[VENDOR_HANDLE_WORDS], void **memory);
/* These three are enqueued. The host's memory must stay as it is until the stream has finished. */
muster_code vendor_zero(void *memory, size_t size, void *stream);
muster_code vendor_copy_in(void *memory, const void *from, size_t size, void *stream);
muster_code vendor_copy_out(void *to, const void *memory, size_t size, void *stream);

/* Pins host memory for every card. The address that kernels use may differ from card to card. */
muster_code vendor_pin(void *host, size_t size);
muster_code vendor_pinned_address(void *host, void **address);
void vendor_unpin(void *host);

/* For the two vendor.c files. A vendor's library is loaded on first use, so that Muster also loads
 * on a machine without that library, and works with any version of it. */

struct symbol {
    const char *name;
    void **address;
};

/* The vendors' headers define many names as macros for their newest versions, such as cuMemAlloc
 * for cuMemAlloc_v2. A name that reaches SYMBOL_TEXT through another macro is expanded first, so
 * the right symbol is loaded. */
#define SYMBOL_TEXT(name) #name
#define SYMBOL_FIELD(name) typeof(name) *(name);

/* Looks up each symbol in the list, which ends with a null name. Gives the first name that the
 * library lacks, or NULL. */
static inline const char *symbols_load(void *library, const struct symbol *symbols)
{
    while (symbols->name && (*symbols->address = dlsym(library, symbols->name)))
        symbols++;
    return symbols->name;
}

#endif
