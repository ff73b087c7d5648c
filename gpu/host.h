/* The host side of libmuster-cuda and libmuster-hip, which are backends of libmuster. It opens GPU
 * ranks, and launches the agents that arrive for them. Each section below is one file, and uses
 * only the sections before it. open.c and stream.c, with the public calls, use them all. */
#ifndef GPU_HOST_H
#define GPU_HOST_H

#include <muster/gpu.h>

#include "client/backend.h"
#include "gpu/kernels.h"
#include "gpu/timer.h"
#include "gpu/vendor.h"

/* Cards */

struct card;
typedef void (*card_task)(struct card *card);

/* The mapping of a card's timer to the host's clock, and the thread that renews it. */
struct timer {
    uint64_t *offset_on_device; /* Agents add this offset to their timer, to get the host's time. */
    struct timer_bound bound;   /* Written atomically, for timer_error_ns(). */
    uint64_t rounds;            /* How many measurements have been launched. */

    bool has_thread;
    pthread_t thread;
    uint32_t futex;   /* The thread sleeps on it. */
    bool is_stopping; /* Atomic, as is `task`. */
    card_task task;
};

/* Pinned memory through which the library's kernels answer. */
struct card_scratch {
    struct timer_exchange exchange; /* Used by the timer thread. */
    uint64_t stamp;                 /* For a merge. The card's lock guards it and `probes`. */
    struct probe probes[LIMIT_SEATS];
    struct assert_text assert_text; /* Used by the service thread. */
};

/* What the ranks of one process share on one device. A card is "entered" between vendor_enter() and
 * vendor_leave(). */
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

/* Launches on the card's own stream, and waits. The card must be entered. */
static inline muster_code card_run(const struct card *card, enum kernel kernel, uint32_t threads,
                                   void *argument)
{
    muster_code code =
        vendor_launch(card->functions[kernel], threads, card->stream, argument, false);
    return code == MUSTER_OK ? vendor_stream_finish(card->stream) : code;
}

/* GPU ranks */

/* What the host knows of one channel's steps. */
struct queue {
    /* Only the thread that has entered the handle uses these three. */
    void *last_stream;
    bool may_be_running; /* A step on a user's stream is not known to have ended. */
    /* In mode parked: the generation of the newest arrival enqueued. It may be too low. */
    uint64_t expected;

    /* Atomic. In mode parked: the shortest timeout of the steps that are still to run. */
    uint64_t shortest_timeout_ms;

    /* For the service thread. See deadlines.c. */
    uint64_t timed; /* The generation of the newest arrival that it has seen. */
    uint64_t timed_since_ms;
    uint64_t waited_ms;
    bool is_hopeless; /* A rank has gone without arriving there. */
};

/* What this library keeps beside a member. It may outlive the member, because device memory cannot
 * always be freed at once. Siblings are the ranks of one barrier in one process. */
struct gpu_rank {
    struct member *member; /* NULL before the member is announced, and once it is closed. */
    seat_id seat;
    uint32_t seats;
    struct card *card;
    struct mapping *mapping;  /* The segment's mapping. If not NULL, it is pinned. */
    struct segment on_device; /* The segment, at the addresses that kernels use. */

    struct muster_detail_rank *shared; /* In device memory, followed by the channels' states. */
    muster_device device;              /* For channel 0. Complete once the rank is connected. */

    char *inboxes; /* A range of device addresses, with room for every seat's inbox; or NULL. */
    size_t inbox_size;
    struct seat_set mapped; /* The inboxes that are mapped into that range. */
    /* A sibling on the same card whose range this rank uses, or NULL. Mapping every inbox again
     * would take long, and crowd the card's address cache. */
    struct gpu_rank *inbox_source;
    uint32_t inbox_sharers; /* How many ranks have this one as their inbox_source. */
    uint32_t probe_stage;

    /* Set when the rank connects, at its first wait. See connect.c. */
    uint32_t is_connected; /* Atomic. */
    uint32_t siblings;     /* Counting this rank. */
    uint32_t siblings_on_card;
    bool is_parked;

    uint32_t has_untracked_waits; /* Atomic. Graphs or users' kernels may wait at any time. */
    bool is_closed;
    struct gpu_rank *next;
    struct queue queue[]; /* By channel. */
};

extern const struct backend gpu_backend;

static inline struct gpu_rank *gpu_rank_of(const muster_barrier *b)
{
    return b->member->gpu;
}

static inline bool gpu_rank_is_connected(const struct gpu_rank *g)
{
    /* Pairs with the release store in rank_connect(), which may have run in a sibling's thread. */
    return __atomic_load_n(&g->is_connected, __ATOMIC_ACQUIRE);
}

/* The handle of b's channel, for marks and merges, which any thread may make at any time. */
static inline muster_device gpu_device_so_far(const muster_barrier *b)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    const muster_device *d = &g->device;
    if (gpu_rank_is_connected(g))
        return muster_detail_on_channel(*d, b->channel);
    return (muster_device){ .timer_scale = d->timer_scale,
                            .timer_offset = d->timer_offset,
                            .shared = d->shared,
                            .state = d->state + b->channel };
}

static inline muster_code gpu_handle_check(const muster_barrier *b)
{
    muster_code code = handle_check(b);
    if (code == MUSTER_OK && b->member->backend != &gpu_backend)
        return error_set(MUSTER_E_INVALID, "this barrier has no GPU of this kind; open it with %s",
                         error_term(TERM_GPU_OPEN));
    return code;
}

static inline struct muster_wire_record *own_record(const muster_barrier *b)
{
    return &b->records[b->member->settings.seat];
}

static inline struct event own_latest(const struct member *m, uint32_t channel)
{
    return observe_latest(&m->segment, channel, m->settings.seat);
}

/* Whether an agent of this rank has failed. */
static inline bool own_has_device_error(const struct member *m)
{
    /* Relaxed, since this is only a hint: verdict_collect() reads the word again with acquire. */
    return __atomic_load_n(&m->segment.liveness[m->settings.seat].device_error, __ATOMIC_RELAXED);
}

/* Sleeps between two polls, each time longer. *sleep_ns starts as 0. */
static inline void backoff_sleep(const muster_barrier *b, uint64_t *sleep_ns)
{
    *sleep_ns = barrier_before_sleep(b, WAIT_POLICY_UNKNOWN, *sleep_ns);
    clock_sleep(*sleep_ns);
}

/* How many steps have been put on streams, and how many of those have got the channel lock. */
static inline uint64_t step_enqueued(const muster_barrier *b)
{
    /* Relaxed: only the thread that has entered the handle writes the count. */
    return __atomic_load_n(&own_record(b)->enqueued, __ATOMIC_RELAXED);
}

static inline uint64_t step_served(const muster_barrier *b)
{
    /* Pairs with the fence in step_run() of kernels.cu, for the steps of host waits. */
    return __atomic_load_n(&own_record(b)->served, __ATOMIC_ACQUIRE);
}

/* The first word of a seat's device inbox, by which the probe recognizes it. Never 0. */
static inline uint64_t inbox_magic(uint64_t incarnation, seat_id seat)
{
    return muster_wire_checksum(incarnation, seat, 1) | 1;
}

/* A seat's device inbox for channel 0, at the address that g's agents use. */
static inline uint64_t *device_inbox(const struct gpu_rank *g, seat_id seat)
{
    char *inboxes = g->inbox_source ? g->inbox_source->inboxes : g->inboxes;
    return (uint64_t *)(void *)(inboxes + seat * g->inbox_size) + INBOX_HEADER_WORDS;
}

/* timer_thread.c: a card's clock */

/* The card must be entered. timer_finish() is also safe if timer_init() failed or never ran. */
muster_code timer_init(struct card *card);
void timer_finish(struct card *card);

/* Has the timer thread run the task soon, once. Does not block. */
void timer_thread_call(struct timer *timer, card_task task);

/* Ends the thread, unless it is stuck in the driver. */
void timer_stop(struct timer *timer);

/* How far the card's time may be from the host's, from now until the service thread's next tick. */
uint64_t timer_error_ns(const struct timer *timer);

/* registry.c: this process's cards and GPU ranks */

void registry_lock(void);
bool registry_try_lock(void);
void registry_unlock(void);

/* The other functions of registry.c need the registry's lock. */

/* Counts one more user of the card, and sets the card up for its first user. */
muster_code card_acquire(int ordinal, struct card **out);

/* The first of this process's GPU ranks, which are linked by `next`. The list includes closed ranks
 * that are not freed yet. */
struct gpu_rank *registry_first(void);
void registry_add(struct gpu_rank *g);

/* Pins the member's segment for g, unless a sibling has. The card must be entered. */
muster_code registry_pin(struct gpu_rank *g, struct mapping *mapping);

/* Takes over g and all that it holds, and frees what can be freed now. */
void registry_retire(struct gpu_rank *g);

/* probe.c: mapping and testing the device inboxes */

enum probe_state {
    PROBE_UNASKED,
    PROBE_ASKED,
    PROBE_PASSED,
    /* The other states say why there are no peer writes. In the next two, a rank is the cause. */
    PROBE_GONE,
    PROBE_UNANSWERED,
    /* From here on, the machine is the cause. */
    PROBE_NO_ACCESS,
    PROBE_NO_ATOMICS,
    PROBE_HIDDEN,
    PROBE_NOT_PASSED_ON,
    PROBE_NOT_MAPPED,
    PROBE_LOST,
    PROBE_STATES
};

struct probe_outcome {
    enum probe_state state;
    seat_id from, to; /* After a failure: the writer, and the owner of the inbox. */
};

/* Starts the probe if no rank has, and blocks until it has an outcome, which all ranks share. Call
 * it once all ranks have opened, and each GPU rank has an inbox. Gives MUSTER_E_BROKEN, and sets no
 * error, if the barrier breaks first. */
muster_code probe_await(muster_barrier *b);

/* The probe's outcome for this rank. Call it after probe_await(), with the registry's lock. With
 * PROBE_PASSED, the rank has mapped every inbox. */
struct probe_outcome probe_outcome_for(struct gpu_rank *g);

/* Writes the profile's note for an outcome other than PROBE_PASSED. */
void probe_describe(const struct segment *s, struct probe_outcome outcome, char *text, size_t size);

/* For the service thread. While a probe is under way, this has the timer thread do the rank's part
 * of it. */
void probe_watch(const struct member *m);

/* routes.c: choosing modes. `profiles` has a copy of each seat's profile. */

#define NOTE_SIZE sizeof((struct segment_profile){ 0 }.note)

/* Whether a seat's mode is parked. */
bool routes_seat_parks(const struct segment_profile *profiles, uint32_t seats, seat_id seat);

/* Writes to `obstacle` why the profiles alone rule out peer writes, or "" if a probe is worth
 * running. */
void routes_find_obstacle(const struct segment *s, const struct segment_profile *profiles,
                          char obstacle[NOTE_SIZE]);

/* Whether a seat has no GPU. All agents then read the records, and use no inbox. */
bool routes_have_host_rank(const struct segment_profile *profiles, uint32_t seats);

/* connect.c: the first wait */

/* Waits for all ranks to open, and chooses the mode. The caller has entered the handle. */
muster_code connect_first(muster_barrier *b);

static inline muster_code connect_once(muster_barrier *b)
{
    return gpu_rank_is_connected(gpu_rank_of(b)) ? MUSTER_OK : connect_first(b);
}

/* deadlines.c: telling agents when to give up */

/* Call it once at the open, so that no agent finds the uptime unset. */
void deadlines_publish_uptime(const struct member *m);

/* For the service thread. */
void deadlines_publish(const struct member *m);

/* parked.c: streams that wait without a kernel */

/* Call it before each arrival is enqueued. */
void parked_count_arrival(muster_barrier *b);

/* Call it for each step, before the step is counted as enqueued. */
void parked_note_timeout(muster_barrier *b, uint64_t timeout_ms);

/* Parks the stream until all ranks have made the arrival that was counted last. If the driver
 * refuses, the next step spins instead. The card must be entered. */
void parked_enqueue(muster_barrier *b, void *stream);

/* For the service thread, after deadlines_publish(): wakes a parked stream whose wait is overdue or
 * can no longer succeed. */
void parked_watch(struct member *m);

/* step.c: putting one agent on a stream. The caller has entered the handle and the card, and the
 * rank is connected. */

/* A step of this kind, with no word and no limit. */
struct step_launch step_prepare(const muster_barrier *b, enum step_kind kind, struct tag tag);

muster_code step_enqueue(muster_barrier *b, void *stream, bool is_captured,
                         struct step_launch *launch);

/* host_wait.c: host calls on a GPU handle. Arrive, pass, merge and costs implement the functions of
 * those names in struct backend. */

muster_code host_wait_arrive(muster_barrier *b, const struct arrival_request *arrival);
muster_code host_wait_pass(muster_barrier *b);
muster_code host_wait_merge(muster_barrier *b, muster_stamp *stamp);
muster_code host_wait_costs(const struct member *m,
                            struct muster_wire_costs costs[MUSTER_WIRE_KINDS]);

/* Waits until the handle's enqueued steps have ended, and gives MUSTER_OK or the verdict. If the
 * steps make no progress for longer than the timeout, it breaks the barrier. host_wait_drain() can
 * be cancelled, and host_wait_drain_for_close() cannot. */
muster_code host_wait_drain(muster_barrier *b);
void host_wait_drain_for_close(muster_barrier *b);

/* Refuses a stream wait at a broken barrier, and gives the verdict. After an abort the verdict may
 * still lack its failure info. Then this first runs a step that fails and supplies it, so that all
 * ranks report the same verdict. */
muster_code host_wait_refuse(muster_barrier *b, void *stream);

#endif
