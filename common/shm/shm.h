/* A mapped segment, and all that the library and the daemon both do with one.
 *
 * Any rank can scribble on the mapping. So struct segment, which is private to each process, holds
 * the shape and every address, and no function here indexes or loops by a value found in the
 * mapping. Returned text is NUL-terminated, but is escaped only where a comment says so. */
#ifndef COMMON_SHM_SHM_H
#define COMMON_SHM_SHM_H

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/shm/ranks.h"
#include "common/shm/slot.h"
#include "common/util/clock.h"

/* segment.c: making and mapping a segment */

struct segment {
    int fd;
    uint64_t identity; /* descriptor_identity() of fd. */
    void *base;
    size_t size;
    struct segment_shape shape;
    uint32_t journal_length; /* A power of two. */

    struct segment_header *header;
    struct muster_wire_liveness *liveness; /* [seat] */
    struct segment_sleepers *sleepers;     /* [channel] */
    struct muster_wire_record *records;    /* [channel][seat] */
    struct segment_proposal *proposal;     /* [seat], and one more for the daemon */
    uint64_t *inboxes;                     /* [seat][channel] */
    struct muster_wire_entry *journals;    /* [channel][seat][journal_length] */
    struct segment_seat *seat;             /* [seat] */

    /* The remaining pointers are NULL unless the barrier spans hosts. */
    struct segment_cluster *cluster;
    struct segment_remote_rank *remote; /* [rank] */
    struct rank_set *missing_ranks; /* [proposer]: its proposal's missing ranks, on all hosts. */
    struct mark_lookup *lookups;    /* [seat][SEGMENT_LOOKUPS] */
    struct segment_proxy *proxy;
    struct segment_job_rank *job_rank; /* [rank] */

    struct segment_watch *watch; /* NULL unless the segment is a watched rank's. */
};

bool segment_shapes_agree(const struct segment_shape *a, const struct segment_shape *b);

/* The bytes that a segment of this shape takes, or 0 if the shape is beyond a limit. */
size_t segment_size(const struct segment_shape *shape);

/* Makes a mapped segment, sealed so that no rank can shrink it under a reader. Returns 0, and the
 * caller frees *s with segment_destroy(); or -errno, with nothing held. */
int segment_create(struct segment *s, const struct segment_shape *shape, uint64_t incarnation);

/* Maps a segment that came from another process. Returns 0, and *s owns fd; or -errno, and the
 * caller still owns it. -EPROTO: it is no sealed memfd of this shape and version. */
int segment_adopt(struct segment *s, int fd, const struct segment_shape *shape);

/* Sets the pointers of *s for a segment at `base`, which is aligned to 64 and has
 * segment_size(shape) bytes. s->fd becomes -1. */
void segment_view(struct segment *s, void *base, const struct segment_shape *shape);

void segment_destroy(struct segment *s);

/* Marks a seat that its rank will never open as MUSTER_WIRE_LEFT or _LOST. Returns false, and
 * changes nothing, if the seat was opened or marked already. */
bool segment_mark_gone(const struct segment *s, seat_id seat, enum muster_wire_presence how);

/* Across hosts: whether the daemon has ended, and no new one has taken the proxy's seat yet. */
bool segment_lacks_daemon(const struct segment *s);

/* Gives up on such a seat, so that waits for it fail. */
void segment_lose_proxy(const struct segment *s);

static inline struct muster_wire_record *segment_record(const struct segment *s, uint32_t channel,
                                                        seat_id seat)
{
    return &s->records[(size_t)channel * s->shape.seats + seat];
}

static inline struct muster_wire_entry *segment_journal(const struct segment *s, uint32_t channel,
                                                        seat_id seat)
{
    return &s->journals[((size_t)channel * s->shape.seats + seat) * s->journal_length];
}

/* The seat's inbox for channel 0. Those of its other channels follow. */
static inline uint64_t *segment_inbox(const struct segment *s, seat_id seat)
{
    return &s->inboxes[(size_t)seat * s->shape.channels * muster_wire_inbox_words(s->shape.seats)];
}

static inline pthread_mutex_t *segment_mutex(const struct segment *s, seat_id seat)
{
    return (pthread_mutex_t *)(void *)s->liveness[seat].mutex;
}

/* These copy whole 64-bit words out of or into the segment, while others may be using those words.
 * The accesses are relaxed, so they give no order. */
void shm_copy_out(void *to, const void *shared, size_t size);
void shm_copy_in(void *shared, const void *from, size_t size);

/* segment.c: converting between seats and ranks. No other code does that. */

static inline seat_id shape_proxy_seat(const struct segment_shape *shape)
{
    return (seat_id)(shape->seats - 1);
}

/* How many seats ranks can take: all but the proxy's. */
static inline uint32_t shape_local_seats(const struct segment_shape *shape)
{
    return shape->seats - (shape->job_ranks != 0);
}

/* How many ranks the barrier has, on all hosts together. */
static inline uint32_t shape_ranks(const struct segment_shape *shape)
{
    return shape->job_ranks ? shape->job_ranks : shape->seats;
}

/* NO_RANK for the proxy's seat, and across hosts for a seat that nobody has taken. */
rank_id seat_to_rank(const struct segment *s, seat_id seat);

/* NO_SEAT for a rank that has no seat on this host. */
seat_id rank_to_seat(const struct segment *s, rank_id rank);

struct rank_set seats_to_ranks(const struct segment *s, const struct seat_set *seats);

/* For the daemon, when a rank takes a seat of a barrier that spans hosts. */
void seat_assign_rank(const struct segment *s, seat_id seat, rank_id rank);

/* Sleeping on a futex word of the segment. Bit 0 says that someone sleeps. A wake adds one to the
 * word, which clears that bit, and makes a sleep that was about to start return at once. */

/* Announces a sleep. The caller looks at its condition once more, and then calls futex_sleep(). */
static inline uint32_t futex_announce(uint32_t *word)
{
    /* The fence pairs with the one in futex_wake_sleepers(): either the waker sees this bit, or the
     * caller's next look sees what the waker saw. The fence gives all the order, so the `or` is
     * relaxed. */
    uint32_t announced = __atomic_or_fetch(word, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return announced;
}

static inline void futex_sleep(uint32_t *word, uint32_t announced, uint64_t longest_ns)
{
    struct timespec longest = clock_timespec(longest_ns);
    syscall(SYS_futex, word, FUTEX_WAIT, announced, &longest, NULL, 0);
}

/* Call it once the sleepers' condition is true. Safe in a signal handler, but may change errno. */
static inline void futex_wake_sleepers(uint32_t *word)
{
    /* Pairs with the fence in futex_announce(). The word carries no data, so relaxed is enough.
     * If the swap fails, another waker got there first. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    uint32_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    if ((seen & 1) && __atomic_compare_exchange_n(word, &seen, seen + 1, false, __ATOMIC_RELAXED,
                                                  __ATOMIC_RELAXED))
        syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* observe.c: reading a seat while its rank runs */

enum seat_state {
    SEAT_UNUSED,
    SEAT_OPENING, /* The seat's mutex is held, but its profile is not published yet. */
    SEAT_OPEN,
    SEAT_LEFT,
    SEAT_DEAD
};

/* The code with which a wait fails if a seat in this state is missing. MUSTER_OK if the seat's rank
 * may still arrive. */
static inline muster_code seat_state_failure(enum seat_state state)
{
    return state == SEAT_DEAD ? MUSTER_E_DIED : state == SEAT_LEFT ? MUSTER_E_LEFT : MUSTER_OK;
}

enum seat_state observe_seat(const struct segment *s, seat_id seat);

/* The code with which a wait fails if these seats are missing: DIED if any is dead, else LEFT if
 * any has left, else MUSTER_OK. */
muster_code observe_gone(const struct segment *s, const struct seat_set *seats);

/* The seats whose ranks have died or left. */
struct seat_set observe_gone_seats(const struct segment *s);

/* Whether every seat has been opened, though its rank may have gone since. */
bool observe_all_opened(const struct segment *s);

/* Whether every seat's process can have a core, also within the CPU quota of the seat `own`. Call
 * it only after observe_all_opened(). */
bool observe_has_cores(const struct segment *s, seat_id own);

/* The GPU ranks that would arrive, but must first wait for others to open. */
struct seat_set observe_joining(const struct segment *s);

void observe_profile(const struct segment *s, seat_id seat, struct segment_profile *out);

/* The mode of all ranks that have chosen one, MIXED if they differ, and AUTO if none has. */
muster_mode observe_mode(const struct segment *s);

/* The seat's newest arrival. If it has none, the stamp is 0 and the number is first_generation -
 * 1. */
struct event observe_latest(const struct segment *s, uint32_t channel, seat_id seat);

/* Those of these seats that have neither arrived at the generation nor dropped out. */
struct seat_set observe_missing(const struct segment *s, uint32_t channel, uint64_t generation,
                                const struct seat_set *seats);

/* The seat's arrival at one generation. False if that is still to come, or was overwritten. */
bool observe_arrival(const struct segment *s, uint32_t channel, seat_id seat, uint64_t generation,
                     struct event *out);

/* muster_wire_call_id() of the seat's arrival at a generation, or 0 if its slot holds no such
 * arrival. Only reliable while nobody has passed that generation, since slots are reused. */
uint32_t observe_call(const struct segment *s, uint32_t channel, seat_id seat, uint64_t generation);

/* Describes the bad end of a rank that is gone: the reason that it gave, or else an exit status
 * other than 0. Writes "" if the segment shows neither. Returns text. */
#define SEGMENT_END_TEXT_SIZE (LIMIT_REASON + 3)
char *observe_bad_end(const struct segment *s, seat_id seat, char text[SEGMENT_END_TEXT_SIZE]);

/* Whether the rank closed or exited with 0, and observe_bad_end() finds nothing. A rank that was
 * killed has neither a good end nor a bad one. */
bool observe_good_end(const struct segment *s, seat_id seat);

uint64_t observe_mark_count(const struct segment *s, seat_id seat, enum segment_mark_source source);

/* Reads the mark with this number, counted from 1. False if it is still to come, or overwritten. */
bool observe_mark(const struct segment *s, seat_id seat, enum segment_mark_source source,
                  uint64_t number, struct event *out);

bool observe_has_marks(const struct segment *s, seat_id seat);

/* Reads the site with this id. False if the id is 0, or a newer site has overwritten it. */
bool observe_site(const struct segment *s, seat_id seat, uint32_t id, struct segment_site *out);

/* Whether steps that the rank put on a stream are still to run. */
bool observe_is_enqueued(const struct segment *s, uint32_t channel, seat_id seat);

/* snapshot.c: who has arrived, and who is missing */

/* One generation of one channel, among this host's seats. */
struct snapshot {
    /* The generation that ranks wait at, else the last complete one, else first_generation - 1. */
    uint64_t generation;
    struct seat_set members; /* All seats but those that dropped at an earlier generation. */
    struct seat_set missing;
    bool is_complete; /* False before the first arrival too, when all members count as missing. */
    struct event arrival[LIMIT_SEATS];
};

/* A snapshot among all of the job's ranks. Across hosts, its generation may be ahead of this
 * host's. */
struct job_snapshot {
    uint64_t generation;
    struct rank_set members;
    struct rank_set missing;
    bool is_complete;
};

void snapshot_take(const struct segment *s, uint32_t channel, struct snapshot *out);

/* As snapshot_take(), but GPU ranks that wait for the others to open count as waiting at the first
 * generation. Returns whether anyone waits. */
bool snapshot_take_with_joining(const struct segment *s, uint32_t channel, struct snapshot *out);

/* Widens a snapshot of this host to the whole job. `arrival` gets each rank's arrival, so it must
 * have room for all of the job's ranks, or be NULL. */
void snapshot_job(const struct segment *s, const struct snapshot *local, struct job_snapshot *out,
                  struct event *arrival);

/* The job's ranks that are missing at a generation: the ranks in `seats`, and the ranks of other
 * hosts that are not known to have arrived or dropped. Across hosts `seats` may be NULL, and then
 * this host's missing ranks are read from the segment. */
struct rank_set snapshot_missing(const struct segment *s, uint64_t generation,
                                 const struct seat_set *seats);

/* The daemon copies other hosts' heartbeats into the segment, so that a rank can name the missing
 * ranks without asking the daemon. */
uint64_t remote_rank_generation(const struct segment *s, rank_id rank);
void remote_rank_read(const struct segment *s, rank_id rank, struct segment_remote_rank *out);
void remote_rank_write(const struct segment *s, rank_id rank,
                       const struct segment_remote_rank *remote);

/* marks.c: looking for a mark among one host's ranks. The library scans for its own waits, and the
 * daemon for the waits of other hosts. */

struct mark_scan {
    struct mark_query query;
    struct mark_match match;
    uint64_t read[LIMIT_SEATS][SEGMENT_MARK_SOURCES]; /* Each ring is done up to this mark. */
};

/* Reads the marks made since the last call, and updates every field of scan->match but `code`. */
void mark_scan_step(struct mark_scan *scan, const struct segment *s);

/* Whether this host's ranks that the query names can still make the mark: PENDING if one can, else
 * DIED if one died, else LEFT. OK if the query names no rank here. A query for MARK_ANY_RANK leaves
 * out `own`, the asker's seat. */
muster_code mark_scan_status(const struct mark_query *query, const struct segment *s, seat_id own);

/* Combines the mark_scan_status() of two sets of ranks. BROKEN stands for ranks that cannot be
 * asked. */
muster_code mark_status_merge(muster_code a, muster_code b);

/* Keeps the earlier of the two marks and the later of the two lost_until. Leaves into->code
 * alone. */
void mark_match_merge(struct mark_match *into, const struct mark_match *other);

/* Whether a mark was found, or marks that might have matched were overwritten. */
static inline bool mark_match_is_found(const struct mark_match *match)
{
    return match->stamp || match->lost_until;
}

static inline uint32_t mark_lookups_started(const struct segment *s)
{
    /* Pairs with the release in the library's lookup_start(): the lookups are visible. */
    return __atomic_load_n(&s->cluster->lookups_started, __ATOMIC_ACQUIRE);
}

/* verdict.c: the one verdict of a broken barrier. A proposer is a seat, or verdict_daemon(). Calls
 * for one proposer must not overlap. */

struct verdict {
    muster_code code;
    seat_id proposer; /* Who proposed the cause. */
    bool is_settled;  /* False: no wait has failed yet, and `failure` is how things stand now. */
    struct failure_cause cause;
    struct failure_info failure;
    struct rank_set missing; /* On all hosts. */
};

static inline seat_id verdict_daemon(const struct segment *s)
{
    return (seat_id)s->shape.seats;
}

static inline bool verdict_is_set(const struct segment *s)
{
    /* Pairs with the compare-and-swap in verdict.c: whoever sees the verdict also sees the
     * arrivals that its proposer had seen. */
    return __atomic_load_n(&s->header->verdict, __ATOMIC_ACQUIRE) != 0;
}

/* Breaks the barrier unless it is broken, and wakes the sleepers. */
void verdict_abort(const struct segment *s, seat_id proposer, const char *reason);

/* Reports that a wait of failure->reporter has failed. `code` counts only if the verdict has no
 * cause yet, and `failure` only if it has no failure info yet. Unless the reporter is the proxy,
 * this call works out failure->gone and s->missing_ranks itself. A failure->timeout_ms of 0 stands
 * for the timeout that the reporter opened with. */
void verdict_propose(const struct segment *s, seat_id proposer, muster_code code,
                     const struct failure_info *failure);

/* Turns a device error, if an agent has left one, into the verdict. */
void verdict_collect(const struct segment *s, seat_id proposer);

/* False if the barrier is not broken. */
bool verdict_read(const struct segment *s, struct verdict *out);

/* Gives whichever of two failures a wait should report. An existing verdict (BROKEN) comes first,
 * then a death, a close, and a timeout. MUSTER_OK means no failure. */
static inline muster_code verdict_first_cause(muster_code a, muster_code b)
{
    if (a == MUSTER_E_BROKEN || b == MUSTER_E_BROKEN)
        return MUSTER_E_BROKEN;
    if (a == MUSTER_E_DIED || b == MUSTER_E_DIED)
        return MUSTER_E_DIED;
    return a == MUSTER_OK || b == MUSTER_E_LEFT ? b : a;
}

/* verdict_text.c */

/* One escaped line, as in "train-7/step timed out at generation 42 after 60 s: ranks 1,5 missing".
 * Returns text. */
#define VERDICT_TEXT_SIZE 4096
char *verdict_text(const struct segment *s, const struct verdict *v, const char *job,
                   const char *name, char text[VERDICT_TEXT_SIZE]);

/* The part of verdict_text()'s line between the generation and the missing ranks, not escaped. */
char *verdict_cause_text(const struct segment *s, const struct verdict *v,
                         char text[SEGMENT_CAUSE_TEXT_SIZE]);

#endif
