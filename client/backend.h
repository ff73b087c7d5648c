/* A caller's options, checked and with nothing left unset. */
#ifndef CLIENT_BACKEND_H
#define CLIENT_BACKEND_H

#include <pthread.h>
#include <signal.h>
#include <sys/types.h>

#include "client/error.h"
#include "common/ipc/socket.h"
#include "common/shm/shm.h"
#include "common/util/clock.h"

struct settings {
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    char socket[CALL_PATH_SIZE]; /* Empty until the first connection has found it. */
    uint32_t rank;               /* The seat. */
    uint32_t job_rank;           /* What users call this rank. On one host it is the seat. */
    struct family family;
    bool is_one_launch; /* No other launch has this job and family. */
    uint32_t node;      /* Its place among the job's nodes, of which several may share a daemon. */
    uint32_t script_depth; /* See binding_open_for_script(), or 0. */
    struct segment_shape shape;
    muster_mode mode;
    bool is_fatal;
    bool recovers;
    bool has_ranges;
    uint64_t timeout_ms; /* 0 until the daemon has given its default. */
    uint64_t after_incarnation;
    int32_t group;
    int32_t groups;
};

muster_code settings_resolve(const muster_options *options, struct settings *out)
    SHARED_WITH_GPU(settings_resolve);

/* Checks rank and size against each other and the limits, and sets them. */
muster_code settings_place(struct settings *settings, int32_t rank, int32_t ranks);

/* A seat's connection to the daemon. No wait uses it. */

struct link {
    pthread_mutex_t lock;
    int fd;       /* -1 while the daemon is away. */
    int inbox_fd; /* The device inbox's descriptor, or -1. A new daemon gets it again. */
    uint64_t identity, inbox_identity; /* Of those two: see descriptor.h. */
    uint32_t replies_due;              /* To the requests that handed the seat back. */
    uint32_t pid;                      /* This process's as the daemon sees it, or 0. */
    uint64_t incarnation;
};

/* Asks for a seat, and completes *settings from the answer. On MUSTER_OK the caller owns
 * *segment_fd, and ends the link with link_close(). */
muster_code link_open(struct link *link, struct settings *settings, int *segment_fd);

void link_close(struct link *link);

/* The pid of this process's nearest ancestor whose program's name holds `program`, as the daemon at
 * `socket`, which may be NULL, sees it. 0: it sees none. -1: it does not answer. */
pid_t link_find_ancestor(const char *socket, const char *program);

/* As link_close(), after an open that failed half way. The seat is then free for another. */
void link_withdraw(struct link *link);

/* Takes inbox_fd, and offers it to the other ranks through this daemon or the next. */
void link_share(struct link *link, int inbox_fd) SHARED_WITH_GPU(link_share);

/* Another rank's inbox descriptor, which the caller closes; or -1 if it cannot be had just now. */
int link_fetch(struct link *link, uint32_t rank) SHARED_WITH_GPU(link_fetch);

/* For the library's thread: hands the seat back to a restarted daemon, a step at a time and without
 * waiting. `events` is what poll() says of link->fd. False: call it again soon. */
bool link_tend(struct link *link, struct settings *settings, const struct segment *segment,
               int events);

/* A process maps a segment once, however many of its ranks it holds. That saves descriptors, lets
 * a GPU pin it once, and shows ThreadSanitizer that threads which meet there are ordered. */

struct mapping {
    struct segment segment;
    ino_t inode;
    uint32_t users;
    struct mapping *next;
};

/* Always takes fd. Returns 0, and the caller gives *out to mapping_release(); or -errno. */
int mapping_acquire(int fd, const struct segment_shape *shape, struct mapping **out);

void mapping_retain(struct mapping *mapping) SHARED_WITH_GPU(mapping_retain);
void mapping_release(struct mapping *mapping) SHARED_WITH_GPU(mapping_release);

/* Labels and call sites. An arrival carries a label's hash and a site's id. The text behind the id
 * goes into the rank's seat once, so a wait copies no text. */

#define SITE_CACHE_SIZE 256

struct tag {
    uint64_t label; /* As in cargo. site_tag() leaves the call 0. */
    uint32_t site;  /* 0: none. */
};

/* Keys are a hash of label, file and line, with the site's id in the low bits. */
struct site_table {
    pthread_mutex_t lock;
    struct segment_site *published;
    uint32_t newest_id;
    uint64_t key[SEGMENT_SITES];
    uint64_t cache[SITE_CACHE_SIZE]; /* By hash, and read without the lock. */
};

/* 0 for NULL and for "". MUSTER_E_LIMIT if the label is too long. */
muster_code site_hash(const char *label, uint64_t *out);

/* label and file may be NULL. Any thread. */
muster_code site_tag(struct site_table *table, const char *label, const char *file, int line,
                     struct tag *out) SHARED_WITH_GPU(site_tag);

/* What lies behind a handle. A member is one rank's hold on its seat, and has one handle for each
 * channel. */

struct member;

/* What an arrival says besides its stamp. */
struct arrival {
    struct tag tag;
    uint64_t word;
    bool has_word;
    bool drops;
};

/* How a GPU library takes part in the host calls on its handles. Only agents write such a rank's
 * record, so they arrive for it, while the waiting stays with the host. */
struct backend {
    /* Runs an agent behind the handle's earlier waits, and brings the handle's view up to date:
     * generation, threshold, arrival and members. */
    muster_code (*arrive)(muster_barrier *b, const struct arrival *arrival);
    /* Lets the agent pass the generation that the host has seen complete. */
    muster_code (*pass)(muster_barrier *b);
    /* Raises the agents' clock to at least *stamp, and then *stamp to theirs. */
    muster_code (*merge)(muster_barrier *b, muster_stamp *stamp);
    /* Reads what the agents have counted on all channels. They count every wait on a GPU handle. */
    muster_code (*costs)(const struct member *m, struct muster_wire_costs costs[MUSTER_WIRE_KINDS]);
    /* Opens another member on the same device. */
    muster_code (*open_like)(const struct member *like, const struct settings *settings,
                             muster_barrier **out);
    /* Called from the library's thread, which must stay out of the driver. */
    void (*tick)(struct member *m);
    /* Called before the seat is left, and after. */
    void (*drain)(struct member *m);
    void (*close)(struct member *m);
};

/* A member's arrival, as a waiter read it. */
struct seen {
    uint64_t stamp; /* With its flags. */
    uint64_t label;
    uint64_t word;
};

enum phase {
    PHASE_BETWEEN, /* It may arrive. */
    PHASE_ARRIVED, /* It must await. */
    PHASE_ARRIVED_ON_STREAM,
    PHASE_DROPPED,
    PHASE_FAILED
};

/* Only the thread that holds is_busy touches what is not marked atomic. */
struct muster_barrier {
    _Alignas(64) struct member *member;
    struct muster_wire_record *records; /* This channel's, by rank. */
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
    struct rank_set members;
    struct rank_set passed; /* The members of the generation just passed, or empty. */
    uint32_t vain_spins;    /* In a row. */
    uint32_t spins_to_skip;
    bool is_timed;         /* The caller wants to know how long it waited. */
    const char *next_file; /* Atomic, as is the next. From muster_at(). */
    int next_line;
    struct seen *seen; /* By rank: what the wait at hand, or else the last one, read. */
    struct muster_wire_costs *costs; /* Atomic. Of a host rank's waits on this channel. */
};

struct member {
    struct settings settings;
    struct segment segment; /* A copy of the mapping's. */
    struct mapping *mapping;
    const struct backend *backend; /* NULL for a host rank. */
    void *gpu;                     /* The backend's own. */
    bool is_announced;
    bool is_forked;
    uint64_t timeout_ms; /* Atomic. The settings', until muster_set_timeout(). */
    uint32_t manner;     /* Atomic. How to wait: see manner.h. */
    muster_stamp floor;  /* Atomic. The newest stamp that a mark or a merge made. */
    pthread_mutex_t proposal_lock;
    pthread_mutex_t ticket_lock; /* For its tickets in the segment, and the next: */
    uint64_t last_ticket_id;
    struct site_table sites;
    struct link link;
    struct member *next; /* The keeper's. */
    int (*should_cancel)(void *context);
    void *cancel_context;
    struct muster_wire_costs *costs; /* By channel, and then one for the waits for marks. */
    muster_barrier channel[];
};

/* Takes a seat, which other ranks do not count as open yet. The caller may add to the profile, and
 * then calls member_announce() or member_close(). */
muster_code member_open(const struct settings *settings, struct member **out)
    SHARED_WITH_GPU(member_open);
void member_announce(struct member *m) SHARED_WITH_GPU(member_announce);
void member_close(struct member *m) SHARED_WITH_GPU(member_close);

/* The settings for a barrier that takes after this one. */
struct settings member_settings(const struct member *m);

/* Opens a member of the same kind as `like`: on the host, or on its GPU. */
muster_code member_open_like(const struct member *like, const struct settings *settings,
                             muster_barrier **out);

static inline struct segment_profile *member_profile(const struct member *m)
{
    return &m->segment.seat[m->settings.rank].profile;
}

static inline uint64_t handle_timeout_ms(const muster_barrier *b)
{
    /* The word stands alone. */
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
    if (code == MUSTER_OK && b->member->segment.abroad)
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

/* The host barrier: arrive, then wait until every member's stamp is above the last release. The
 * caller has entered the handle. */

#define BARRIER_NO_LIMIT UINT64_MAX

/* With `leaves`, the caller will not wait straight away. */
muster_code barrier_arrive(muster_barrier *b, const struct arrival *arrival, bool leaves);

/* After MUSTER_OK, b->threshold is the release stamp, and b->seen has every member's arrival. */
muster_code barrier_await(muster_barrier *b, uint64_t limit_ms);

/* Tells why a handle that is not between generations cannot arrive. */
muster_code barrier_refuse(muster_barrier *b) SHARED_WITH_GPU(barrier_refuse);

/* Whether muster_cancel() was called since this last said so, or the caller's hook says to stop. */
static inline bool barrier_takes_cancel(muster_barrier *b)
{
    /* The flag carries no data. futex_announce() orders it against a sleep. */
    if (__atomic_load_n(&b->is_cancelled, __ATOMIC_RELAXED) &&
        __atomic_exchange_n(&b->is_cancelled, 0, __ATOMIC_RELAXED))
        return true;
    return b->member->should_cancel && b->member->should_cancel(b->member->cancel_context);
}

/* How a rank reaches a verdict, and tells its caller. */

/* Turns a GPU agent's complaint, if there is one, into the verdict. */
void failure_collect(struct member *m) SHARED_WITH_GPU(failure_collect);

/* DIED or LEFT if one of these ranks is gone, else MUSTER_OK. */
muster_code failure_find_gone(const struct segment *s, const struct rank_set *ranks);

/* The rank gives up at this generation, and never arrives again. If the barrier is not broken yet,
 * it is now, for this cause. Gives the verdict. */
muster_code failure_give_up(muster_barrier *b, muster_code cause, uint64_t generation,
                            const struct rank_set *missing) SHARED_WITH_GPU(failure_give_up);

/* The library's one thread, which sleeps with all signals blocked and ends with the last seat, or
 * with the program's last thread.
 *
 * It holds each seat's robust mutex, so Linux marks the seat when the process dies, whichever user
 * threads have come and gone. It also keeps the uptime, hands segments back to a restarted daemon,
 * and looks after GPU ranks, whose waits have no host thread, and after watches for marks. */

/* Claims the member's seat. MUSTER_E_TAKEN if it was ever used. */
muster_code keeper_hold(struct member *m);

/* Marks the seat as left, or as unused again if the member was never announced. The thread does not
 * touch the member afterwards. */
void keeper_release(struct member *m);

/* Sets the member's backend, whose tick is then called every few milliseconds. */
void keeper_attach(struct member *m, const struct backend *backend, void *gpu)
    SHARED_WITH_GPU(keeper_attach);

/* This library's uptime_ms(). Nobody keeps a GPU library's own copy running. */
uint64_t keeper_uptime_ms(void) SHARED_WITH_GPU(keeper_uptime_ms);

/* Something that the thread looks at every millisecond, until it is done. */
struct chore {
    struct member *member; /* NULL once the seat is left, and in a forked child. */
    /* Called with the lock held; for the last time when member is NULL. True if it is done. */
    bool (*run)(struct chore *chore);
    bool is_done;
    struct chore *next;
};

/* The lock guards every chore, and the two calls below need it. */
void keeper_lock(void);
void keeper_unlock(void);
void keeper_add(struct chore *chore);
void keeper_remove(struct chore *chore);

/* How a host thread waits: whether it spins first, and how long it naps. */

/* Longer than a sleeping peer takes to wake, or one sleep would make all the next waits sleep. */
#define MANNER_SPIN_NS (200 * NS_PER_US)
#define MANNER_POLLS_PER_CLOCK 128
#define MANNER_MOST_VAIN_SPINS 9 /* Then one wait in 65 tries again. */

/* Deaths and GPUs wake no futex, so every sleep is a nap. */
#define MANNER_FIRST_NAP_NS (50 * NS_PER_US)
#define MANNER_LONGEST_NAP_NS (10 * NS_PER_MS)

enum manner {
    MANNER_UNKNOWN = 0, /* Not all ranks have opened. */
    MANNER_KNOWN = 1,
    MANNER_HAS_ROOM = 2, /* There are as many cores as ranks, also within their quota. */
    MANNER_ONLY_HOSTS = 4
};

/* Adds this process's CPU quota to its seat, before the member is announced. */
void manner_note_quota(const struct member *m);

/* Works it out from the ranks' profiles, and keeps it once all have opened. */
enum manner manner_learn(struct member *m);

static inline enum manner manner_get(struct member *m)
{
    /* Every thread that learns it stores the same, so relaxed is enough. */
    enum manner manner = (enum manner)__atomic_load_n(&m->manner, __ATOMIC_RELAXED);
    return manner != MANNER_UNKNOWN ? manner : manner_learn(m);
}

/* With more ranks than cores, a spinner holds the core that a late rank needs. Yielding is worse
 * still: beside busy processes it costs a time slice. */
static inline bool manner_spins(enum manner manner)
{
    return manner & MANNER_HAS_ROOM;
}

static inline bool manner_has_gpus(enum manner manner)
{
    return !(manner & MANNER_ONLY_HOSTS);
}

/* Hosts wake each other, and a timer that ends before the next tick is dear to set. A GPU's arrival
 * is seen at most a quarter of the time waited late. */
static inline uint64_t manner_next_nap_ns(enum manner manner, uint64_t last_ns)
{
    uint64_t next_ns = last_ns ? last_ns + last_ns / 4 : MANNER_FIRST_NAP_NS;
    return manner_has_gpus(manner) && next_ns < MANNER_LONGEST_NAP_NS ? next_ns
                                                                      : MANNER_LONGEST_NAP_NS;
}

/* Shows waits as NVTX ranges, for Nsight and other profilers, when $MUSTER_NVTX is 1. */

/* MUSTER_E_UNSUPPORTED if ranges are asked for and this build has none. */
muster_code range_is_wanted(bool *is_wanted);

void range_push(const struct member *m, uint32_t site) SHARED_WITH_GPU(range_push);
void range_pop(void) SHARED_WITH_GPU(range_pop);

/* site gives the label, and may be 0. */
static inline void range_begin(const struct member *m, uint32_t site)
{
    if (m->settings.has_ranges)
        range_push(m, site);
}

static inline void range_end(const struct member *m)
{
    if (m->settings.has_ranges)
        range_pop();
}

/* Threads of the library's own. */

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

/* Starts to take a cache line from the cores that share it. gcc's own way needs a newer -march. */
static inline void thread_prepare_write(const void *line)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" ::"m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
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
