/* What the GPU libraries of this very version may use of libmuster. They are its backends: a GPU
 * rank is an ordinary member, whose arrivals an agent makes. */
#ifndef CLIENT_BACKEND_H
#define CLIENT_BACKEND_H

#include <signal.h>

#include "client/error.h"
#include "common/ipc/socket.h"
#include "common/shm/shm.h"

/* A caller's options, checked and with nothing left unset. */
struct settings {
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    char socket[SOCKET_PATH_SIZE]; /* Empty until the first connection has found it. */
    seat_id seat;
    rank_id rank;
    struct family family;
    bool is_one_launch; /* No other launch has this job and family. */
    uint32_t node;      /* Its place among the job's nodes, of which several may share a daemon. */
    uint32_t script_depth; /* See binding_open_for_script(), or 0. */
    struct segment_shape shape;
    muster_mode mode;
    bool is_fatal;
    bool recovers;
    bool has_nvtx;
    uint64_t timeout_ms; /* 0 until the daemon has given its default. */
    uint64_t after_incarnation;
    int32_t group;
    int32_t groups;
};

/* A seat's connection to the daemon. No wait uses it. */
struct connection {
    pthread_mutex_t lock;
    int fd;       /* -1 while the daemon is away. */
    int inbox_fd; /* The device inbox's descriptor, or -1. A new daemon gets it again. */
    uint64_t identity, inbox_identity; /* descriptor_identity() of those two. */
    uint32_t replies_due;              /* To the requests that handed the seat back. */
    uint32_t pid;                      /* This process's as the daemon sees it, or 0. */
    uint64_t incarnation;
};

/* A process maps a segment once, however many of its seats it holds. That saves descriptors, lets
 * a GPU pin it once, and shows ThreadSanitizer that threads which meet there are ordered. */
struct mapping {
    struct segment segment;
    ino_t inode;
    uint32_t users;
    struct mapping *next;
};

/* An arrival carries a label's hash and a call site's id. The text behind the id goes into the
 * rank's seat once, so a wait copies no text. */
struct tag {
    uint64_t label; /* As in a payload. site_tag() leaves the call 0. */
    uint32_t site;  /* 0: none. */
};

/* Keys are a hash of label, file and line, with the site's id in the low bits. */
#define SITE_CACHE_SIZE 256
struct site_table {
    pthread_mutex_t lock;
    struct segment_site *published;
    uint32_t newest_id;
    uint64_t key[SEGMENT_SITES];
    uint64_t cache[SITE_CACHE_SIZE]; /* By hash, and read without the lock. */
};

/* What a caller wants its arrival to say. */
struct arrival_request {
    struct tag tag;
    uint64_t word;
    bool has_word;
    bool drops;
};

enum phase {
    PHASE_BETWEEN, /* It may arrive. */
    PHASE_ARRIVED, /* It must await. */
    PHASE_ARRIVED_ON_STREAM,
    PHASE_DROPPED,
    PHASE_FAILED
};

/* A handle: one channel of a member. Only the thread that has set is_busy touches what is not
 * marked atomic. */
struct muster_barrier {
    _Alignas(64) struct member *member;
    struct muster_wire_record *records; /* This channel's, by seat. */
    struct muster_wire_entry *journal;
    uint32_t channel;
    enum phase phase;
    uint32_t is_busy;      /* Atomic. */
    uint32_t is_cancelled; /* Atomic. */

    uint64_t generation;    /* Of the newest arrival. */
    muster_stamp threshold; /* Arrivals at the generation to pass are above it, and no others. */
    muster_stamp arrival;
    muster_stamp last;          /* Atomic. The newest stamp made or seen on this channel. */
    uint64_t arrived_ns;        /* Monotonic. 0 until the clock was needed. */
    uint64_t arrived_uptime_ms; /* Set with it, unless the wait has only spun so far. Else 0. */
    uint64_t timeout_ms;        /* Of this handle's next waits, or 0 for the member's. */
    struct seat_set members;    /* Those that have not dropped out. */
    struct seat_set passed;     /* The members of the generation just passed, or empty. */
    uint32_t failed_spins;      /* In a row. */
    uint32_t spins_to_skip;
    bool is_timed;         /* The caller wants to know how long it waited. */
    const char *next_file; /* Atomic, as is next_line. From muster_at(). */
    int next_line;
    struct arrival *arrivals; /* By seat: what the wait at hand, or else the last one, read. */
    struct muster_wire_costs *costs; /* Atomic. Of a host rank's waits on this channel. */
};

/* One rank's hold on its seat. */
struct member {
    struct settings settings;
    struct segment segment; /* A copy of the mapping's. */
    struct mapping *mapping;
    const struct backend *backend; /* NULL for a host rank. */
    void *gpu;                     /* The backend's own. */
    bool is_announced;
    bool is_forked;
    uint64_t timeout_ms; /* Atomic. The settings', until muster_set_timeout(). */
    uint32_t policy;     /* Atomic. An enum wait_policy. */
    muster_stamp floor;  /* Atomic. The newest stamp that a mark or a merge made. */
    pthread_mutex_t proposal_lock;
    pthread_mutex_t lookup_lock; /* Guards its lookups in the segment, and last_lookup_id. */
    uint64_t last_lookup_id;
    struct site_table sites;
    struct connection connection;
    struct member *next; /* In the service thread's list. */
    int (*should_cancel)(void *context);
    void *cancel_context;
    struct muster_wire_costs *costs; /* By channel, and then one for the waits for marks. */
    muster_barrier channel[];
};

/* How a GPU library takes part in the host calls on its handles. Only agents write such a rank's
 * record, so they arrive for it, while the waiting stays with the host. */
struct backend {
    /* Runs an agent behind the handle's earlier waits, and updates the handle's
     * generation, threshold, arrival and members. */
    muster_code (*arrive)(muster_barrier *b, const struct arrival_request *arrival);
    /* Lets the agent pass the generation that the host has seen complete. */
    muster_code (*pass)(muster_barrier *b);
    /* Raises the agents' clock to at least *stamp, and then *stamp to theirs. */
    muster_code (*merge)(muster_barrier *b, muster_stamp *stamp);
    /* Reads what the agents have counted on all channels. They count every wait on a GPU handle. */
    muster_code (*costs)(const struct member *m, struct muster_wire_costs costs[MUSTER_WIRE_KINDS]);
    /* Opens another member on the same device. */
    muster_code (*open_like)(const struct member *like, const struct settings *settings,
                             muster_barrier **out);
    /* Called from the service thread, which must stay out of the driver. */
    void (*tick)(struct member *m);
    /* Called before the seat is left, and after. */
    void (*drain)(struct member *m);
    void (*close)(struct member *m);
};

/* Handles */

static inline uint64_t handle_timeout_ms(const muster_barrier *b)
{
    /* Relaxed: the word publishes no other data. */
    return b->timeout_ms ? b->timeout_ms
                         : __atomic_load_n(&b->member->timeout_ms, __ATOMIC_RELAXED);
}

static inline muster_code handle_check(const muster_barrier *b)
{
    if (!b)
        return error_set(MUSTER_E_INVALID, "the barrier is NULL; pass what muster_open() gave");
    if (b->member->is_forked)
        return error_set(
            MUSTER_E_INVALID,
            "this barrier was opened before a fork; open it in the process that waits");
    return MUSTER_OK;
}

/* As handle_check(), for calls that need every rank to be on this host. */
static inline muster_code handle_check_one_host(const muster_barrier *b, const char *what)
{
    muster_code code = handle_check(b);
    if (code == MUSTER_OK && b->member->segment.cluster)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "%s do not cross hosts; use a barrier with the option this_host for them",
                         what);
    return code;
}

/* Makes the calling thread the handle's only user, until handle_leave(). */
static inline muster_code handle_enter(muster_barrier *b)
{
    muster_code code = handle_check(b);
    /* Pairs with handle_leave(): the last user's changes to the handle are visible. */
    if (code == MUSTER_OK && __atomic_exchange_n(&b->is_busy, 1, __ATOMIC_ACQUIRE))
        return error_set(MUSTER_E_INVALID, "another thread is using this handle; give each thread "
                                           "its own rank or channel");
    return code;
}

/* Gives back the code. */
static inline muster_code handle_leave(muster_barrier *b, muster_code code)
{
    /* Pairs with handle_enter(). */
    __atomic_store_n(&b->is_busy, 0, __ATOMIC_RELEASE);
    return code;
}

/* Whether muster_cancel() was called since this last said so, or the caller's hook says to stop. */
static inline bool barrier_takes_cancel(muster_barrier *b)
{
    /* The flag carries no data. futex_announce() orders it against a sleep. */
    if (__atomic_load_n(&b->is_cancelled, __ATOMIC_RELAXED) &&
        __atomic_exchange_n(&b->is_cancelled, 0, __ATOMIC_RELAXED))
        return true;
    return b->member->should_cancel && b->member->should_cancel(b->member->cancel_context);
}

/* Sets the error that says why a handle that is not between generations cannot arrive. */
muster_code barrier_refuse(muster_barrier *b) PRIVATE_EXPORT(barrier_refuse);

/* Opening and closing */

muster_code settings_resolve(const muster_options *options, struct settings *out)
    PRIVATE_EXPORT(settings_resolve);

/* Takes a seat, which other ranks do not count as open yet. The caller may add to the profile, and
 * then calls member_announce() or member_close(). */
muster_code member_open(const struct settings *settings, struct member **out)
    PRIVATE_EXPORT(member_open);
void member_announce(struct member *m) PRIVATE_EXPORT(member_announce);
void member_close(struct member *m) PRIVATE_EXPORT(member_close);

static inline struct segment_profile *member_profile(const struct member *m)
{
    return &m->segment.seat[m->settings.seat].profile;
}

void mapping_retain(struct mapping *mapping) PRIVATE_EXPORT(mapping_retain);
void mapping_release(struct mapping *mapping) PRIVATE_EXPORT(mapping_release);

/* Takes inbox_fd, and offers it to the other ranks through this daemon or the next. */
void connection_share(struct connection *connection, int inbox_fd) PRIVATE_EXPORT(connection_share);

/* Another seat's inbox descriptor, which the caller closes; or -1 if it cannot be had just now. */
int connection_fetch(struct connection *connection, seat_id seat) PRIVATE_EXPORT(connection_fetch);

/* Sets the member's backend, whose tick the service thread then calls every few milliseconds. */
void service_attach(struct member *m, const struct backend *backend, void *gpu)
    PRIVATE_EXPORT(service_attach);

/* libmuster's uptime_ms(). No thread keeps a GPU library's own copy of that clock running. */
uint64_t service_uptime_ms(void) PRIVATE_EXPORT(service_uptime_ms);

/* Failing */

/* Turns a device error, if an agent has left one, into the verdict. */
void failure_collect(struct member *m) PRIVATE_EXPORT(failure_collect);

/* The rank gives up at this generation, and never arrives again. If the barrier is not broken yet,
 * it is now, for this cause. Gives the verdict. */
muster_code failure_give_up(muster_barrier *b, muster_code cause, uint64_t generation,
                            const struct seat_set *missing) PRIVATE_EXPORT(failure_give_up);

/* Labels */

/* label and file may be NULL. Any thread. */
muster_code site_tag(struct site_table *table, const char *label, const char *file, int line,
                     struct tag *out) PRIVATE_EXPORT(site_tag);

void nvtx_range_push(const struct member *m, uint32_t site) PRIVATE_EXPORT(nvtx_range_push);
void nvtx_range_pop(void) PRIVATE_EXPORT(nvtx_range_pop);

/* Shows a wait in Nsight and other profilers, if $MUSTER_NVTX is 1. site gives the label, or is 0.
 */
static inline void nvtx_range_begin(const struct member *m, uint32_t site)
{
    if (m->settings.has_nvtx)
        nvtx_range_push(m, site);
}

static inline void nvtx_range_end(const struct member *m)
{
    if (m->settings.has_nvtx)
        nvtx_range_pop();
}

/* Spinning and sleeping */

/* Longer than a sleeping peer takes to wake, or one sleep would make all the next waits sleep. */
#define WAIT_POLICY_SPIN_NS (200 * NS_PER_US)

/* Deaths and GPUs wake no futex, so every sleep has a limit. */
#define WAIT_POLICY_FIRST_SLEEP_NS (50 * NS_PER_US)
#define WAIT_POLICY_LONGEST_SLEEP_NS (10 * NS_PER_MS)

enum wait_policy {
    WAIT_POLICY_UNKNOWN = 0, /* Not all ranks have opened. */
    WAIT_POLICY_KNOWN = 1,
    WAIT_POLICY_HAS_ROOM = 2, /* There are as many cores as ranks, also within their quota. */
    WAIT_POLICY_ONLY_HOSTS = 4
};

static inline bool wait_policy_has_gpus(enum wait_policy policy)
{
    return !(policy & WAIT_POLICY_ONLY_HOSTS);
}

/* Host ranks wake each other, so they take the longest sleep: a timer that ends before the kernel's
 * next tick costs more to set. With GPUs, sleeps grow so that an arrival is seen at most a quarter
 * of the time waited late. */
static inline uint64_t wait_policy_next_sleep_ns(enum wait_policy policy, uint64_t last_ns)
{
    uint64_t next_ns = last_ns ? last_ns + last_ns / 4 : WAIT_POLICY_FIRST_SLEEP_NS;
    return wait_policy_has_gpus(policy) && next_ns < WAIT_POLICY_LONGEST_SLEEP_NS
               ? next_ns
               : WAIT_POLICY_LONGEST_SLEEP_NS;
}

/* Starts a thread that takes none of the program's signals. Returns 0 or a positive errno. */
static inline int thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int err = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return err;
}

/* Eases a spinning loop's load on the core's other thread and on the memory system. */
static inline void thread_pause(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
