#ifndef COMMON_SHM_SHM_H
#define COMMON_SHM_SHM_H

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "proto/segment.h"

struct segment {
    int fd;
    uint64_t identity; /* Of fd: see descriptor.h. */
    void *base;
    size_t size;
    struct segment_shape shape;
    uint32_t journal_length; /* A power of two. */

    struct segment_header *header;
    struct muster_wire_pulse *pulse;    /* [rank] */
    struct segment_sleepers *sleepers;  /* [channel] */
    struct muster_wire_record *records; /* [channel][rank] */
    struct segment_proposal *proposal;  /* [rank], and one more for the daemon */
    uint64_t *inboxes;                  /* [rank][channel] */
    struct muster_wire_entry *journals; /* [channel][rank][journal_length] */
    struct segment_seat *seat;          /* [rank] */

    /* NULL on one host. */
    struct segment_abroad *abroad;
    struct segment_far_rank *far;   /* [the job's rank] */
    struct job_set *job_missing;    /* [proposer]: its scene's missing ranks, on all hosts. */
    struct segment_ticket *tickets; /* [rank][SEGMENT_TICKETS] */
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

/* Points *s into segment_size(shape) bytes at base, which are aligned to 64. Sets no fd. */
void segment_view(struct segment *s, void *base, const struct segment_shape *shape);

void segment_destroy(struct segment *s);

/* Ends a seat that its rank will never open, as MUSTER_WIRE_LEFT or _LOST. False if it has. */
bool segment_mark_gone(const struct segment *s, uint32_t rank, enum muster_wire_presence how);

static inline struct muster_wire_record *segment_record(const struct segment *s, uint32_t channel,
                                                        uint32_t rank)
{
    return &s->records[(size_t)channel * s->shape.ranks + rank];
}

static inline struct muster_wire_entry *segment_journal(const struct segment *s, uint32_t channel,
                                                        uint32_t rank)
{
    return &s->journals[((size_t)channel * s->shape.ranks + rank) * s->journal_length];
}

/* The rank's inbox for channel 0. Those of its other channels follow. */
static inline uint64_t *segment_inbox(const struct segment *s, uint32_t rank)
{
    return &s->inboxes[(size_t)rank * s->shape.channels * muster_wire_inbox_words(s->shape.ranks)];
}

static inline pthread_mutex_t *segment_mutex(const struct segment *s, uint32_t rank)
{
    return (pthread_mutex_t *)(void *)s->pulse[rank].mutex;
}

/* Sleeping on a word of the segment. Bit 0 says that someone sleeps, and a wake adds one, which
 * clears that bit and makes any sleep that was about to start return. */

/* Announces a sleep. The caller looks at its condition once more, and then calls futex_sleep(). */
static inline uint32_t futex_announce(uint32_t *word)
{
    /* The fence pairs with the one in futex_wake_sleepers(): either the waker sees this bit, or the
     * caller's next look sees what the waker saw. It alone gives the order. */
    uint32_t announced = __atomic_or_fetch(word, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return announced;
}

static inline void futex_sleep(uint32_t *word, uint32_t announced, uint64_t longest_ns)
{
    struct timespec longest = clock_timespec(longest_ns);
    syscall(SYS_futex, word, FUTEX_WAIT, announced, &longest, NULL, 0);
}

/* Call it once the sleepers' condition is true. Safe in a signal handler, but for errno. */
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

/* Reads a segment while its ranks run. Every function ends in bounded time and stays inside the
 * mapping, whatever the segment holds. Text comes back NUL-terminated but not escaped. */

enum seat_state {
    SEAT_UNUSED,
    SEAT_OPENING, /* Its mutex is held, but its profile is not written yet. */
    SEAT_OPEN,
    SEAT_LEFT,
    SEAT_DEAD
};

/* An arrival or a mark. */
struct sighting {
    uint64_t number;  /* The generation, or the mark's count. */
    uint64_t stamp;   /* 0: there is none. */
    uint64_t time_ns; /* Physical time, or 0 where only the record was read. */
    uint32_t site;    /* For observe_site(). 0: none. */
    bool drops;
};

/* One generation of one channel. */
struct snapshot {
    uint64_t
        generation; /* The one waited at, else the last complete one: first - 1 at the start. */
    struct rank_set members; /* All but those that dropped at an earlier generation. */
    struct rank_set missing;
    bool is_complete; /* False too while nobody has ever arrived; then all members are missing. */
    struct sighting arrival[LIMIT_RANKS];
};

enum seat_state observe_seat(const struct segment *s, uint32_t rank);

/* Whether every seat has been opened, though its rank may have gone since. */
bool observe_all_opened(const struct segment *s);

/* The GPU ranks that would arrive, but must first wait for others to open. */
struct rank_set observe_joining(const struct segment *s);

void observe_profile(const struct segment *s, uint32_t rank, struct segment_profile *out);

/* The mode of all ranks that have chosen one, MIXED if they differ, and AUTO if none has. */
muster_mode observe_mode(const struct segment *s);

/* The rank's newest arrival. Before the first, the stamp is 0 and the number is first - 1. */
struct sighting observe_latest(const struct segment *s, uint32_t channel, uint32_t rank);

/* The rank's arrival at one generation. False if that is still to come, or was overwritten. */
bool observe_arrival(const struct segment *s, uint32_t channel, uint32_t rank, uint64_t generation,
                     struct sighting *out);

/* muster_wire_call_after() of the rank's arrival at a generation that nobody has passed. */
uint32_t observe_call(const struct segment *s, uint32_t channel, uint32_t rank,
                      uint64_t generation);

/* How a rank that is gone ended, if the segment shows that it did not end well: the reason that it
 * gave, or its exit status. Otherwise "". Returns text. */
char *observe_bad_end(const struct segment *s, uint32_t rank, char text[SEGMENT_END_TEXT_SIZE]);

/* Whether it closed without giving a reason, or exited with 0. A kill shows neither. */
bool observe_good_end(const struct segment *s, uint32_t rank);

/* Marks count from 1. False if that one is still to come, or was overwritten. */
uint64_t observe_mark_count(const struct segment *s, uint32_t rank,
                            enum segment_mark_source source);
bool observe_mark(const struct segment *s, uint32_t rank, enum segment_mark_source source,
                  uint64_t number, struct sighting *out);

bool observe_has_marks(const struct segment *s, uint32_t rank);

/* False if the id is 0, or newer sites have pushed it out. */
bool observe_site(const struct segment *s, uint32_t rank, uint32_t id, struct segment_site *out);

/* Whether steps that the rank put on a stream are still to run. */
bool observe_is_enqueued(const struct segment *s, uint32_t channel, uint32_t rank);

void observe_snapshot(const struct segment *s, uint32_t channel, struct snapshot *out);

/* A barrier that spans hosts. Its segment has a seat for each of this host's ranks, and a last one
 * for the daemon's envoy. Waiting knows only seats; whatever is shown to users is put in terms of
 * the job's ranks here. As in observe.h, nothing in the segment is trusted. */

static inline uint32_t abroad_envoy(const struct segment_shape *shape)
{
    return shape->ranks - 1;
}

/* These two are for any barrier: the seats that ranks can take, and the ranks on all hosts. */
static inline uint32_t abroad_host_ranks(const struct segment_shape *shape)
{
    return shape->ranks - (shape->job_ranks != 0);
}

static inline uint32_t abroad_job_ranks(const struct segment_shape *shape)
{
    return shape->job_ranks ? shape->job_ranks : shape->ranks;
}

static inline uint32_t abroad_tickets_drawn(const struct segment *s)
{
    /* Pairs with the release in ticket_draw(): the tickets are visible. */
    return __atomic_load_n(&s->abroad->tickets_drawn, __ATOMIC_ACQUIRE);
}

/* The job's number for the rank in a seat, or LIMIT_JOB_RANKS. On one host, the seat. */
uint32_t abroad_job_rank(const struct segment *s, uint32_t seat);

/* The other way round: LIMIT_RANKS for a rank that has no seat here. */
uint32_t abroad_seat(const struct segment *s, uint32_t job_rank);

struct job_set abroad_job_set(const struct segment *s, const struct rank_set *seats);

/* The job's ranks that are not known to have arrived at a generation, or to have dropped. */
struct job_set abroad_missing(const struct segment *s, uint64_t generation);

/* As a snapshot, but of the job's ranks. */
struct job_snapshot {
    uint64_t generation;
    struct job_set members;
    struct job_set missing;
    bool is_complete;
};

/* For any barrier. `here` is a snapshot of its seats. Unless arrival is NULL, it has room for each
 * of the job's ranks. */
void abroad_snapshot(const struct segment *s, const struct snapshot *here, struct job_snapshot *out,
                     struct sighting *arrival);

/* Copy whole words to or from the segment while others may use them. They give no order. */
void abroad_copy_out(void *to, const void *shared, size_t size);
void abroad_copy_in(void *shared, const void *from, size_t size);

uint64_t abroad_far_generation(const struct segment *s, uint32_t job_rank);
void abroad_rank_read(const struct segment *s, uint32_t job_rank, struct segment_far_rank *out);

/* For the daemon. */
void abroad_rank_write(const struct segment *s, uint32_t job_rank,
                       const struct segment_far_rank *far);
void abroad_seat_write(const struct segment *s, uint32_t seat, uint32_t job_rank);

/* Looks for a mark in the rings of one host's ranks, as often as needed, reading each mark about
 * once. The library does it for its own waits, and the daemon for those of other hosts. */

#define SCAN_ANY_RANK (-1) /* As MUSTER_ANY_RANK. */

struct scan {
    struct segment_query query;
    struct segment_find find;
    uint64_t read[LIMIT_RANKS][SEGMENT_MARK_SOURCES]; /* By seat: how many marks are dealt with. */
};

/* Brings the find up to date, but for its code. */
void scan_step(struct scan *scan, const struct segment *s);

/* Of the ranks here that the query is about: PENDING if one may still make a mark, else DIED if
 * one died, else LEFT. OK if there are none. A query about any rank is not about the seat `own`. */
muster_code scan_prospect(const struct segment_query *query, const struct segment *s, uint32_t own);

/* The same for two groups of ranks together. BROKEN stands for ranks that cannot be asked. */
muster_code scan_prospect_merge(muster_code a, muster_code b);

/* Keeps the earlier mark and the later loss, and leaves the code alone. */
void scan_find_merge(struct segment_find *into, const struct segment_find *other);

/* Whether it has a mark, or a loss that may have been one. */
static inline bool scan_has_found(const struct segment_find *find)
{
    return find->stamp || find->lost_until;
}

/* The one verdict of a broken barrier.
 *
 * A verdict has a cause (the code, and an abort's reason) and a scene (the generation and the
 * missing ranks). A proposer writes them into its own area of the segment and then points the
 * verdict word there by compare-and-swap, so a proposer that dies half way leaves no half verdict.
 *
 * Only a rank that has failed, and so never arrives again, supplies the scene. That is why nobody
 * passes a later generation than the verdict's. An abort has no scene until a rank runs into it.
 *
 * A scene is in terms of seats. Across hosts, the proposer also fills in its s->job_missing.
 *
 * A proposer is a rank, or verdict_daemon(). Calls for one proposer must not overlap. */

#define VERDICT_TEXT_SIZE 4096

struct verdict {
    muster_code code;
    uint32_t proposer; /* Of the cause. */
    bool is_settled;   /* False: the scene is only how things stand now. */
    struct segment_cause cause;
    struct segment_scene scene;
    struct job_set missing; /* The scene's, as the job's ranks. */
};

static inline uint32_t verdict_daemon(const struct segment *s)
{
    return s->shape.ranks;
}

static inline bool verdict_is_set(const struct segment *s)
{
    /* Pairs with the compare-and-swap in verdict.c: whoever sees the verdict also sees the
     * arrivals that its proposer had seen. */
    return __atomic_load_n(&s->header->verdict, __ATOMIC_ACQUIRE) != 0;
}

/* Breaks the barrier unless it is broken, and wakes the sleepers. */
void verdict_abort(const struct segment *s, uint32_t proposer, const char *reason);

/* Reports that scene->witness has failed. Of code and scene, only what the verdict still lacks is
 * taken. The scene's gone is worked out here, and so is job_missing, unless the witness is the
 * envoy. A timeout_ms of 0 stands for the one that the witness opened with. */
void verdict_propose(const struct segment *s, uint32_t proposer, muster_code code,
                     const struct segment_scene *scene);

/* Turns a GPU agent's complaint, if there is one, into the verdict. */
void verdict_collect(const struct segment *s, uint32_t proposer);

/* False while the barrier is whole. */
bool verdict_read(const struct segment *s, struct verdict *out);

/* One line with users' text escaped, as in "train-7/step timed out at generation 42 after 60 s:
 * ranks 1,5 missing". Returns text. */
char *verdict_text(const struct segment *s, const struct verdict *v, const char *job,
                   const char *name, char text[VERDICT_TEXT_SIZE]);

/* The part of that line after the generation and before the missing ranks, not escaped. */
char *verdict_cause_text(const struct segment *s, const struct verdict *v,
                         char text[SEGMENT_CAUSE_TEXT_SIZE]);

#endif
