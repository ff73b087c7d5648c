/* The adapter for NCCL and RCCL: a profiler plugin.
 *
 * NCCL reports a collective from the thread that launches it, or from a thread of CUDA's when a
 * graph is replayed. It reports nothing while a graph is captured. Kernel events come later, from
 * one thread for each communicator, which polls the GPU. */
#include <inttypes.h>
#include <muster/collectives.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/nccl_profiler.h"
#include "common/util/hash.h"

#define KERNELS_VARIABLE "MUSTER_NCCL_KERNELS"
#define KERNELS_BY_DEFAULT true
#define COMMUNICATOR_BITS 8
#define COMMUNICATORS (1 << COMMUNICATOR_BITS)
#define RUNNING 64    /* The newest collectives whose channels are counted. */
#define TIMES_KEPT 32 /* The GPU keeps 64 start times for each channel. This leaves a margin. */
#define FUNCTIONS 16
#define LABEL_SIZE 64

struct communicator {
    bool is_open;
    bool is_job;          /* Its ranks have the job's numbers. */
    bool replays_differ;  /* Only some ranks hear of a graph's replays. */
    bool follows_kernels; /* Atomic. */
    muster_group *group;  /* Atomic. NULL if it is not watched, or no longer. */
    int transfers_open;   /* Atomic. */

    /* Atomic. Up to this collective, later work may have replaced the start time on the GPU. */
    uint64_t overwritten;

    /* Of the thread that reports collectives. */
    uint64_t entered;
    bool launch_is_new;
    struct {
        const char *function;
        uint64_t sequence;
    } newest[FUNCTIONS];

    /* Of the thread that reports kernels. */
    uint64_t start_ns[UINT8_MAX + 1]; /* Each channel's newest start. */
    struct running {
        uint64_t number;
        unsigned channels_done;
    } running[RUNNING];
};

enum handle_kind {
    HANDLE_OF_NOTHING,
    HANDLE_OF_LAUNCH,
    HANDLE_OF_COLLECTIVE,
    HANDLE_OF_SEND,
    HANDLE_OF_RECEIVE
};

/* NCCL never says when it is done with a handle. So a handle holds its facts, and points nowhere.
 */
union handle {
    void *pointer;
    struct {
        uint64_t kind : 3;
        uint64_t is_kernel : 1;
        uint64_t is_first : 1; /* Of its launch. */
        uint64_t communicator : COMMUNICATOR_BITS;
        uint64_t channels : 8;
        uint64_t number : 43; /* A collective's number, or a transfer's peer plus one. */
    };
};
#define NUMBER_MASK ((1ULL << 43) - 1)
_Static_assert(sizeof(union handle) == sizeof(void *), "NCCL runs only on 64-bit processors");

/* Never freed: where communicators share a thread, kernel events can come after finalize(). All
 * atomics here are relaxed, since NCCL itself orders init() before the events. */
static struct communicator communicators[COMMUNICATORS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Guards is_open. */

static muster_group *group_of(const struct communicator *c)
{
    return __atomic_load_n(&c->group, __ATOMIC_RELAXED);
}

static bool follows_kernels(const struct communicator *c)
{
    return __atomic_load_n(&c->follows_kernels, __ATOMIC_RELAXED);
}

/* Communicators */

static bool kernels_are_wanted(void)
{
    const char *value = getenv(KERNELS_VARIABLE);
    if (!value || !value[0])
        return KERNELS_BY_DEFAULT;
    if (strcmp(value, "0") == 0 || strcmp(value, "1") == 0)
        return value[0] == '1';
    muster_collectives_notice(KERNELS_VARIABLE " is ignored; set it to 0 or 1");
    return KERNELS_BY_DEFAULT;
}

/* Takes the places in turn, so that a late event finds its place still empty. */
static struct communicator *communicator_take(void)
{
    static size_t next;
    struct communicator *found = NULL;
    pthread_mutex_lock(&lock);
    for (size_t tried = 0; tried < COMMUNICATORS && !found; tried++) {
        struct communicator *c = &communicators[next++ % COMMUNICATORS];
        if (!c->is_open) {
            *c = (struct communicator){ .is_open = true };
            found = c;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static int init(void **context, int *event_types, const char *name, uint64_t id, int hosts,
                int ranks, int rank, void *log)
{
    (void)log;
    *context = NULL;
    muster_code code = muster_collectives_watch(-1, 0);
    if (code == MUSTER_E_INVALID && ranks > 1)
        code = muster_collectives_watch(rank, ranks);
    /* A communicator of one rank has no events. All communicators share `event_types`. */
    if (code != MUSTER_OK || ranks < 2)
        return 0;
    bool wants_kernels = kernels_are_wanted();
    *event_types =
        NCCL_LAUNCH | NCCL_COLLECTIVE | NCCL_TRANSFER | (wants_kernels ? NCCL_KERNEL : 0);
    struct communicator *c = *context = communicator_take();
    if (!c)
        return 0;
    char own_name[32];
    snprintf(own_name, sizeof own_name, "nccl-%08" PRIx32, (uint32_t)id);
    c->is_job = muster_collectives_watch(rank, ranks) == MUSTER_OK;
    c->follows_kernels = wants_kernels;
    c->replays_differ = !wants_kernels && hosts > 1 && hosts < ranks;
    c->group = muster_group_open(hash_number(hash_bytes("nccl", 4), id),
                                 name && name[0] ? name : own_name, ranks, NULL);
    return 0;
}

static int finalize(void *context)
{
    struct communicator *c = context;
    if (!c)
        return 0;
    muster_group_close(__atomic_exchange_n(&c->group, NULL, __ATOMIC_RELAXED));
    /* The kernels of an aborted communicator never report their end. */
    for (int left = __atomic_exchange_n(&c->transfers_open, 0, __ATOMIC_RELAXED); left > 0; left--)
        muster_transfer_end();
    pthread_mutex_lock(&lock);
    c->is_open = false;
    pthread_mutex_unlock(&lock);
    return 0;
}

/* What the host enqueues */

/* Writes "AllReduce" as "all_reduce", in at most half a label. Returns the end. */
static char *name_append(char *out, const char *name)
{
    const char *end = out + LABEL_SIZE / 2 - 2;
    for (const char *at = name; *at && out < end; at++) {
        bool is_capital = *at >= 'A' && *at <= 'Z';
        if (is_capital && at != name)
            *out++ = '_';
        *out++ = (char)(is_capital ? *at - 'A' + 'a' : *at);
    }
    return out;
}

static void label_write(char label[LABEL_SIZE], const char *function, const char *datatype)
{
    /* NCCL has turned the counts of these two into bytes. */
    if (strcmp(function, "AllGather") == 0 || strcmp(function, "Broadcast") == 0)
        datatype = "ncclBytes";
    char *end = name_append(label, function);
    if (datatype && strncmp(datatype, "nccl", 4) == 0) {
        *end++ = ' ';
        end = name_append(end, datatype + 4);
    }
    *end = '\0';
}

/* Without kernel events, only ranks that use the network hear of a replay, and it does not move the
 * function's sequence number. So ranks agree if each counts a sequence number once. */
static bool sequence_repeats(struct communicator *c, const char *function, uint64_t sequence)
{
    size_t i = 0;
    while (i < FUNCTIONS - 1 && c->newest[i].function && c->newest[i].function != function)
        i++;
    bool repeats = c->newest[i].function == function && c->newest[i].sequence == sequence;
    c->newest[i].function = function;
    c->newest[i].sequence = sequence;
    if (repeats)
        muster_collectives_notice("NCCL's collectives in graphs are not watched; "
                                  "set " KERNELS_VARIABLE "=1");
    return repeats;
}

static union handle collective_enter(struct communicator *c, const struct nccl_event *event)
{
    const char *function = event->collective.function ? event->collective.function : "Collective";
    if (c->replays_differ && sequence_repeats(c, function, event->collective.sequence))
        return (union handle){ 0 };
    char label[LABEL_SIZE];
    label_write(label, function, event->collective.datatype);
    bool is_followed = follows_kernels(c), is_first = c->launch_is_new;
    c->launch_is_new = false;
    uint64_t number = muster_collective_enter(
        group_of(c), label, event->collective.count,
        is_followed ? MUSTER_COLLECTIVE_IS_ENQUEUED : MUSTER_COLLECTIVE_HAS_NO_END, NULL, 0);
    c->entered = number;
    if (number > __atomic_load_n(&c->overwritten, __ATOMIC_RELAXED) + TIMES_KEPT)
        __atomic_store_n(&c->overwritten, number - TIMES_KEPT, __ATOMIC_RELAXED);
    return (union handle){ .kind = is_followed ? HANDLE_OF_COLLECTIVE : HANDLE_OF_NOTHING,
                           .is_first = is_first,
                           .channels = event->collective.channels,
                           .number = number & NUMBER_MASK };
}

static void transfer_begin(union handle transfer)
{
    muster_transfer_begin(transfer.kind == HANDLE_OF_SEND ? "send" : "recv",
                          (int32_t)transfer.number - 1, NULL, 0);
}

static union handle transfer_enqueue(struct communicator *c, const struct nccl_event *event)
{
    bool is_send = event->transfer.function && strcmp(event->transfer.function, "Send") == 0;
    union handle transfer = { .kind = is_send ? HANDLE_OF_SEND : HANDLE_OF_RECEIVE,
                              .number = c->is_job ? (uint32_t)event->transfer.peer + 1 : 0 };
    __atomic_store_n(&c->overwritten, c->entered, __ATOMIC_RELAXED);
    transfer_begin(transfer);
    muster_transfer_end();
    return transfer;
}

/* What the GPU does */

/* Up to NCCL 2.30, a replay that follows a call outside the graph puts NCCL's count of kernels
 * behind the GPU's for good. It then reports old kernels as new ones, so their times go back. */
static void kernel_check(struct communicator *c, union handle work, const struct nccl_event *event)
{
    uint64_t *newest_ns = &c->start_ns[event->kernel.channel];
    if (work.is_first && *newest_ns && event->kernel.start_ns <= *newest_ns && follows_kernels(c)) {
        __atomic_store_n(&c->follows_kernels, false, __ATOMIC_RELAXED);
        muster_collectives_notice(
            "this NCCL reports kernels too early where graphs and other "
            "calls share a communicator, so only their enqueueing is watched");
    }
    if (work.number > __atomic_load_n(&c->overwritten, __ATOMIC_RELAXED))
        *newest_ns = event->kernel.start_ns;
}

static union handle kernel_start(struct communicator *c, const struct nccl_event *event)
{
    union handle work = { .pointer = event->parent };
    if (work.kind == HANDLE_OF_COLLECTIVE) {
        kernel_check(c, work, event);
        muster_collective_start(group_of(c), work.number);
    } else if (work.kind == HANDLE_OF_SEND || work.kind == HANDLE_OF_RECEIVE) {
        __atomic_add_fetch(&c->transfers_open, 1, __ATOMIC_RELAXED);
        transfer_begin(work);
    } else {
        return (union handle){ 0 };
    }
    work.is_kernel = true;
    return work;
}

/* A collective ends with its last channel. One that has lost its place ends with a later one. */
static void channel_end(struct communicator *c, union handle work)
{
    struct running *running = &c->running[work.number % RUNNING];
    if (running->number < work.number)
        *running = (struct running){ work.number, 0 };
    if (running->number == work.number && ++running->channels_done >= work.channels)
        muster_collective_leave(group_of(c), work.number);
}

static int start_event(void *context, void **handle, struct nccl_event *event)
{
    struct communicator *c = context;
    union handle made = { 0 };
    *handle = NULL;
    if (!c)
        return 0;
    if (event->type == NCCL_LAUNCH) {
        c->launch_is_new = true;
        made.kind = HANDLE_OF_LAUNCH; /* NCCL 2.27 reports nothing of a launch without a handle. */
    } else if (event->type == NCCL_COLLECTIVE) {
        made = collective_enter(c, event);
    } else if (event->type == NCCL_TRANSFER) {
        made = transfer_enqueue(c, event);
    } else if (event->type == NCCL_KERNEL) {
        made = kernel_start(c, event);
    }
    made.communicator = (size_t)(c - communicators) % COMMUNICATORS;
    *handle = made.kind == HANDLE_OF_NOTHING ? NULL : made.pointer;
    return 0;
}

static int stop_event(void *handle)
{
    union handle work = { .pointer = handle };
    struct communicator *c = &communicators[work.communicator];
    if (!work.is_kernel) /* The end of any other event means only that it is enqueued. */
        return 0;
    if (work.kind == HANDLE_OF_COLLECTIVE)
        channel_end(c, work);
    else if (__atomic_fetch_sub(&c->transfers_open, 1, __ATOMIC_RELAXED) > 0)
        muster_transfer_end();
    return 0;
}

static int record_state(void *handle, int state, void *details)
{
    (void)handle, (void)state, (void)details;
    return 0;
}

__attribute__((visibility("default")))
const struct nccl_profiler ncclProfiler_v4 = { "Muster",   init,         start_event,
                                               stop_event, record_state, finalize };
