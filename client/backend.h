/* What the GPU libraries of this very version may use of libmuster. They are its backends: a GPU
 * rank is an ordinary member, whose arrivals an agent makes. */
#ifndef CLIENT_BACKEND_H
#define CLIENT_BACKEND_H

#include <signal.h>

#include "client/error.h"
#include "common/ipc/socket.h"
#include "common/shm/shm.h"
#include "common/util/spin.h"

/* Who a watched process is in its job. */
struct watch_settings {
    rank_id rank;
    uint32_t ranks;
    uint64_t monitor; /* The id of its `muster exec`, or 0. */
};

/* How a barrier from <muster/mpi.h> drives MPI. */
struct mpi_settings {
    void (*progress)(void); /* NULL for any other barrier. */
    pthread_t opener;
    bool is_for_any_thread;
};

/* A caller's options, checked and with nothing left unset. */
struct settings {
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    char socket[SOCKET_PATH_SIZE];  /* Empty until the first connection has found it. */
    char slurm_job[SLURM_JOB_SIZE]; /* connection_open() fills it in. */
    bool expects_daemon; /* If none listens, it is restarting, so the open waits a while. */
    seat_id seat;
    rank_id rank;
    struct family family;
    bool is_one_launch; /* No other launch has this job and family. */
    /* The number of this rank's node in the job. Several nodes may share a daemon. */
    uint32_t node;
    uint32_t script_depth; /* The depth given to binding_open_for_script(), or 0. */
    struct segment_shape shape;
    muster_mode mode;
    bool is_fatal;
    bool recovers;
    bool has_nvtx;
    uint64_t timeout_ms; /* 0 until the daemon has given its default. */
    uint64_t after_incarnation;
    int32_t group;
    int32_t groups;
    struct mpi_settings mpi;
    struct watch_settings watch; /* Only with shape.is_watch. */
};

/* A seat's connection to the daemon. No wait uses it. */
struct connection {
    pthread_mutex_t lock;
    int fd;       /* -1 while the daemon is away. */
    int inbox_fd; /* The device inbox's descriptor, or -1. A new daemon gets it again. */
    uint64_t identity, inbox_identity; /* descriptor_identity() of fd and of inbox_fd. */
    uint32_t replies_due;              /* How many replies to a hand back are still unread. */
    uint32_t pid;                      /* This process's pid as the daemon sees it, or 0. */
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
    uint64_t label; /* As in muster_wire_payload. site_tag() fills in only the label's hash. */
    uint32_t site;  /* 0: none. */
};

/* The sites that a rank has published in its seat. A key is a hash of label, file and line, with
 * the site's id in the low bits. */
#define SITE_CACHE_SIZE 256
struct site_table {
    pthread_mutex_t lock;
    struct segment_site *published;
    uint32_t newest_id;
    uint64_t key[SEGMENT_SITES];
    uint64_t cache[SITE_CACHE_SIZE]; /* Keys, by the hash's top byte. Read without the lock. */
};

/* What a caller wants its arrival to say. */
struct arrival_request {
    struct tag tag;
    uint64_t word;
    bool has_word;
    bool drops;
};

enum phase {
    PHASE_BETWEEN, /* Between generations: the rank may arrive. */
    PHASE_ARRIVED, /* The rank has arrived, and must await next. */
    PHASE_ARRIVED_ON_STREAM,
    PHASE_DROPPED,
    PHASE_FAILED
};

/* A handle: one channel of a member. Only the thread that has set is_busy touches the fields that
 * are not marked atomic. */
struct muster_barrier {
    _Alignas(64) struct member *member;
    struct muster_wire_record *records; /* This channel's, by seat. */
    struct muster_wire_entry *journal;
    uint32_t channel;
    enum phase phase;
    uint32_t is_busy;      /* Atomic. */
    uint32_t is_cancelled; /* Atomic. */

    uint64_t generation;    /* Of the newest arrival. */
    muster_stamp threshold; /* A stamp above this is an arrival at the generation to pass next. */
    muster_stamp arrival;
    muster_stamp last;          /* Atomic. The newest stamp made or seen on this channel. */
    uint64_t arrived_ns;        /* When the wait began. Monotonic. 0 until a wait needs it. */
    uint64_t arrived_uptime_ms; /* The same by the uptime. 0 while the wait has only spun. */
    uint64_t timeout_ms;        /* Of this handle's next waits, or 0 for the member's. */
    struct seat_set members;    /* The seats that have not dropped out. */
    struct seat_set passed;     /* The members of the generation just passed, or empty. */
    struct spin_backoff backoff;
    bool is_timed;         /* The caller wants to know how long it waited. */
    const char *next_file; /* Atomic, as is next_line. From muster_at(). */
    int next_line;
    struct arrival *arrivals;        /* By seat: the arrivals that the current or last wait read. */
    struct muster_wire_costs *costs; /* Atomic. Of a host rank's waits on this channel. */
};

/* One rank's hold on its seat. */
struct member {
    struct settings settings;
    struct segment segment; /* A copy of the mapping's. */
    struct mapping *mapping;
    const struct backend *backend; /* NULL for a host rank. */
    void *gpu;                     /* The backend's private state. */
    bool is_announced;
    bool is_forked;
    uint64_t timeout_ms; /* Atomic. settings.timeout_ms, until muster_set_timeout() changes it. */
    uint32_t policy;     /* Atomic. An enum wait_policy. */
    muster_stamp floor;  /* Atomic. The newest stamp that a mark or a merge made. */
    pthread_mutex_t proposal_lock;
    pthread_mutex_t lookup_lock; /* Guards the rank's lookups in the segment, and last_lookup_id. */
    uint64_t last_lookup_id;
    struct site_table sites;
    struct connection connection;
    uint64_t daemon_lost_ms; /* Across hosts: the uptime since which no daemon serves it, or 0. */
    struct member *next;     /* In the service thread's list. */
    int (*should_cancel)(void *context);
    void *cancel_context;
    struct muster_wire_costs *costs; /* One for each channel, and a last one for waits for marks. */
    muster_barrier channel[];
};

/* How a GPU library takes part in host calls on its handles. Only agents write a GPU rank's record,
 * so an agent makes the arrival, while the host thread does the waiting. */
struct backend {
    /* Runs an agent behind the handle's earlier waits, and updates the handle's
     * generation, threshold, arrival and members. */
    muster_code (*arrive)(muster_barrier *b, const struct arrival_request *arrival);
    /* Lets the agent pass the generation that the host has seen complete. */
    muster_code (*pass)(muster_barrier *b);
    /* Raises the agents' hybrid logical clock to at least *stamp, and then *stamp to that clock. */
    muster_code (*merge)(muster_barrier *b, muster_stamp *stamp);
    /* Reads what the agents have counted on all channels. They count every wait on a GPU handle. */
    muster_code (*costs)(const struct member *m, struct muster_wire_costs costs[MUSTER_WIRE_KINDS]);
    /* Opens another member on the same device. */
    muster_code (*open_like)(const struct member *like, const struct settings *settings,
                             muster_barrier **out);
    /* Called periodically by the service thread. Must not call the GPU driver, which can block. */
    void (*tick)(struct member *m);
    /* member_close() calls drain before it leaves the seat, and close afterwards. */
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

/* As handle_check(), but also refuses a barrier that spans hosts. `what` names the refused feature
 * in the error, in the plural. */
static inline muster_code handle_check_one_host(const muster_barrier *b, const char *what)
{
    muster_code code = handle_check(b);
    if (code == MUSTER_OK && b->member->segment.cluster)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "%s do not cross hosts; use a barrier with %s for them", what,
                         error_term(TERM_THIS_HOST));
    return code;
}

/* Makes the calling thread the handle's only user, until handle_leave(). */
static inline muster_code handle_enter(muster_barrier *b)
{
    muster_code code = handle_check(b);
    /* Pairs with handle_leave(): the last user's changes to the handle are visible. */
    if (code == MUSTER_OK && __atomic_exchange_n(&b->is_busy, 1, __ATOMIC_ACQUIRE))
        return error_set(MUSTER_E_INVALID, "another thread is using this barrier; give each thread "
                                           "its own rank or channel");
    return code;
}

/* Lets other threads use the handle. Returns `code`, for `return handle_leave(b, code)`. */
static inline muster_code handle_leave(muster_barrier *b, muster_code code)
{
    /* Pairs with handle_enter(). */
    __atomic_store_n(&b->is_busy, 0, __ATOMIC_RELEASE);
    return code;
}

/* Whether the wait should be cancelled: muster_cancel() was called, or the should_cancel hook says
 * so. A muster_cancel() counts only once, since this clears its flag. */
static inline bool barrier_takes_cancel(muster_barrier *b)
{
    /* The flag carries no data. futex_announce() orders it against a sleep. */
    if (__atomic_load_n(&b->is_cancelled, __ATOMIC_RELAXED) &&
        __atomic_exchange_n(&b->is_cancelled, 0, __ATOMIC_RELAXED))
        return true;
    return b->member->should_cancel && b->member->should_cancel(b->member->cancel_context);
}

/* For a handle whose phase is not PHASE_BETWEEN: sets the error that says why it cannot arrive, and
 * returns its code. */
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

/* Takes ownership of inbox_fd, and offers it to the other ranks through the daemon, also after the
 * daemon restarts. */
void connection_share(struct connection *connection, int inbox_fd) PRIVATE_EXPORT(connection_share);

/* Another seat's inbox descriptor, which the caller closes; or -1 if it cannot be had just now. */
int connection_fetch(struct connection *connection, seat_id seat) PRIVATE_EXPORT(connection_fetch);

/* Sets the member's backend, whose tick the service thread then calls every few milliseconds. */
void service_attach(struct member *m, const struct backend *backend, void *gpu)
    PRIVATE_EXPORT(service_attach);

/* libmuster's uptime_ms(). A GPU library links its own copy of that clock, but must not use it,
 * since no thread reads that copy often enough. */
uint64_t service_uptime_ms(void) PRIVATE_EXPORT(service_uptime_ms);

/* Failing */

/* Turns a device error, if an agent has left one, into the verdict. */
void failure_collect(struct member *m) PRIVATE_EXPORT(failure_collect);

/* The rank gives up at this generation, and never arrives again. Breaks the barrier with `cause`,
 * unless it is broken already. Gives the verdict's code, and sets the error line. */
muster_code failure_give_up(muster_barrier *b, muster_code cause, uint64_t generation,
                            const struct seat_set *missing) PRIVATE_EXPORT(failure_give_up);

/* Labels */

/* Makes the tag for a label, file and line, and publishes the site if it is new. label and file may
 * be NULL. Any thread. */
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

/* Deaths and GPUs wake no futex, so every sleep has a limit. */
#define WAIT_POLICY_FIRST_SLEEP_NS (50 * NS_PER_US)
#define WAIT_POLICY_LONGEST_SLEEP_NS (10 * NS_PER_MS)

enum wait_policy {
    WAIT_POLICY_UNKNOWN = 0, /* Not all ranks have opened. */
    WAIT_POLICY_KNOWN = 1,
    WAIT_POLICY_HAS_ROOM = 2, /* Spin: each rank can have a core, also within its CPU quota. */
    WAIT_POLICY_ONLY_HOSTS = 4
};

static inline bool wait_policy_has_gpus(enum wait_policy policy)
{
    return !(policy & WAIT_POLICY_ONLY_HOSTS);
}

/* How long to sleep after a sleep of last_ns, which is 0 at first. Host ranks wake each other, so
 * without GPUs every sleep is the longest: Linux takes more time to set a timer that ends before
 * its next tick. GPUs wake nobody, so with them sleeps start short and grow by a quarter. An
 * arrival is then seen late by about a quarter of the time waited, at most. */
static inline uint64_t wait_policy_next_sleep_ns(enum wait_policy policy, uint64_t last_ns)
{
    uint64_t next_ns = last_ns ? last_ns + last_ns / 4 : WAIT_POLICY_FIRST_SLEEP_NS;
    return wait_policy_has_gpus(policy) && next_ns < WAIT_POLICY_LONGEST_SLEEP_NS
               ? next_ns
               : WAIT_POLICY_LONGEST_SLEEP_NS;
}

/* Lets MPI make progress, if the barrier has one and this thread may call it. Gives whether it did.
 */
static inline bool barrier_drives_mpi(const muster_barrier *b)
{
    const struct mpi_settings *mpi = &b->member->settings.mpi;
    if (!mpi->progress || !(mpi->is_for_any_thread || pthread_equal(mpi->opener, pthread_self())))
        return false;
    mpi->progress();
    return true;
}

/* A thread that is blocked on a barrier calls this before each sleep, and is told for how long. A
 * late rank may be waiting for a transfer of MPI, which moves only piece by piece and only while
 * MPI is called. So with MPI every sleep is the shortest. */
static inline uint64_t barrier_before_sleep(const muster_barrier *b, enum wait_policy policy,
                                            uint64_t last_ns)
{
    return barrier_drives_mpi(b) ? WAIT_POLICY_FIRST_SLEEP_NS
                                 : wait_policy_next_sleep_ns(policy, last_ns);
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
