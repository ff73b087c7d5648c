/* Muster: a barrier that stamps every arrival, never hangs in silence, and says who is late.
 *
 * Calls give a muster_code. After an error, muster_last_error() has one line about it. The library
 * never prints, exits or installs a signal handler. In a forked child all handles are invalid.
 *
 * One thread at a time may arrive or wait on a handle; a second gets MUSTER_E_INVALID. Calls marked
 * "Any thread" may run beside it. No call may overlap muster_close() or muster_reset(). */
#ifndef MUSTER_H
#define MUSTER_H

#include <stddef.h>

#include <muster/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* One rank's handle of a barrier. */
typedef struct muster_barrier muster_barrier;

/* Opening and closing */

typedef struct muster_options {
    uint32_t size; /* Set by MUSTER_OPTIONS_INIT. */
    int32_t rank;  /* -1: from the launcher. */
    int32_t ranks; /* 0: from the launcher. At most 256, or 16,384 across hosts. */
    muster_mode mode;
    const char *name;    /* NULL: "default". Text is copied. */
    const char *job;     /* NULL: the launcher's. Without one, only close kin meet: see below. */
    const char *socket;  /* NULL: $MUSTER_SOCKET, else the system's daemon, else the user's. */
    uint64_t timeout_ms; /* For each wait. 0: the daemon's default, which is 10 minutes. */
    uint64_t first_generation; /* 0: 1. All ranks must agree. */
    uint32_t channels;  /* Independent barriers under this name. 0: 1. All ranks must agree. */
    uint32_t this_host; /* Not 0: in a job that spans hosts, meet only this host's ranks. */
    uint32_t fatal;    /* Not 0: a failed wait in a kernel traps too, instead of giving its code. */
    uint32_t recover;  /* Not 0: work behind a failed stream wait runs, and the context lives. */
    int32_t host_rank; /* With the next: this rank's place among the ranks on its host. */
    int32_t host_ranks; /* 0: from the launcher. Fewer than ranks: the barrier spans hosts. */
    uint64_t launch_id; /* Ranks that give different ones never meet. 0: from the launcher. */
    uint64_t node; /* Tells hosts apart that share a daemon. Below 16,384. 0: the launcher's. */
} muster_options;

#define MUSTER_OPTIONS_INIT                                                                        \
    {                                                                                              \
        sizeof(muster_options), -1, 0, MUSTER_MODE_AUTO, NULL, NULL, NULL, 0, 0, 0, 0, 0, 0, 0, 0, \
            0, 0                                                                                   \
    }

/* Joins a barrier, without waiting for the other ranks. Ranks with neither a job nor a launcher
 * meet only within one process and its children, or among the children of one parent. options may
 * be NULL. The caller frees *barrier with muster_close(); after an error it is NULL. Fails with
 * INVALID, TAKEN, MISMATCH, NO_DAEMON, DENIED, LIMIT or UNSUPPORTED; or with TIMEOUT if a restarted
 * daemon holds the name for longer than the timeout. Any thread. */
MUSTER_MUST_CHECK muster_code muster_open(const muster_options *options, muster_barrier **barrier);

/* Leaves, and frees the handle with its channels. Ranks that then wait for this one get
 * MUSTER_E_LEFT. Needs no daemon. A GPU handle first waits for its queued stream waits. NULL is
 * fine. */
void muster_close(muster_barrier *barrier);

/* Replaces *barrier, broken or not, with a handle of a fresh barrier that has the same options.
 * Pass -1 and 0 to keep rank and size. After an error *barrier is as it was. */
MUSTER_MUST_CHECK muster_code muster_reset(muster_barrier **barrier, int32_t rank, int32_t ranks);

/* Changes this rank's timeout, on all channels. 0 gives the open's again. A wait on a stream keeps
 * the timeout under which it was enqueued or captured. Other waits follow at once. Any thread. */
muster_code muster_set_timeout(muster_barrier *barrier, uint64_t timeout_ms);

/* The handle of one channel, which works wherever a barrier does. Channel 0 is the barrier itself.
 * It belongs to the barrier: closing it does nothing, unless it is channel 0. Any thread. */
muster_code muster_channel(muster_barrier *barrier, uint32_t index, muster_barrier **channel);

typedef struct muster_info {
    const char *job; /* Text lasts as long as the handle. */
    const char *name;
    const char *note; /* Why auto did not choose peer, or "". */
    int32_t rank;
    int32_t ranks;
    muster_mode mode; /* On a GPU handle, AUTO until the first wait has chosen. */
    uint32_t channel;
    uint32_t channels;
    int32_t group;      /* After muster_split(): this group's place among its siblings, */
    int32_t groups;     /* and how many there are. Otherwise 0 of 1. */
    int32_t host_ranks; /* Those on this host: fewer than ranks if the barrier spans hosts. */
    uint64_t timeout_ms;
    uint64_t clock_error_ns; /* How far this rank's stamps may be from the host's clock. */
    uint64_t reserved[8];
} muster_info;

/* Any thread. */
muster_code muster_info_get(const muster_barrier *barrier, muster_info *info);

/* Waiting */

/* Arrives, and blocks until every member has. What any rank wrote before it arrived is then
 * visible. Ranks that give a label must give the same. label and result may be NULL.
 *
 * TIMEOUT, DIED, LEFT, ABORTED and MISMATCH break the barrier for good, and all ranks get the same.
 * After CANCELLED the arrival stands, and result->generation is the token for muster_await(). Only
 * a GPU handle can be cancelled before it has arrived: then result->arrival is 0. */
MUSTER_MUST_CHECK muster_code muster_wait(muster_barrier *barrier, const char *label,
                                          muster_result *result);

/* As muster_wait(), without the promise that earlier writes are visible. */
MUSTER_MUST_CHECK muster_code muster_wait_relaxed(muster_barrier *barrier, const char *label,
                                                  muster_result *result);

/* The first half of muster_wait(). Does not wait for other ranks. A second arrival before the first
 * was awaited is MUSTER_E_INVALID, and counts for nothing. */
MUSTER_MUST_CHECK muster_code muster_arrive(muster_barrier *barrier, const char *label,
                                            muster_token *token);

/* The second half. The timeout runs from the arrival. */
MUSTER_MUST_CHECK muster_code muster_await(muster_barrier *barrier, muster_token token,
                                           muster_result *result);

/* As muster_await(), but gives MUSTER_PENDING after limit_ms, and may then be called again. With
 * a limit of 0 it only tests. */
MUSTER_MUST_CHECK muster_code muster_try_await(muster_barrier *barrier, muster_token token,
                                               uint64_t limit_ms, muster_result *result);

/* Arrives for the last time, and does not wait. From the next generation on, the others go on
 * without this rank. It may then close or exit. */
MUSTER_MUST_CHECK muster_code muster_arrive_and_drop(muster_barrier *barrier, const char *label);

/* Every rank's stamp at the generation that a host wait has just passed, and 0 for ranks that had
 * dropped. Ask before arriving again. count is the room in stamps: at least the number of ranks. */
muster_code muster_arrivals(const muster_barrier *barrier, muster_stamp *stamps, size_t count);

/* The forms above pass their place in the source along, for `muster why` and for mismatches.
 * Wrappers and bindings call these to name their own caller. file may be NULL, and is told from
 * other files by its address. */
MUSTER_MUST_CHECK muster_code muster_wait_at(muster_barrier *barrier, const char *label,
                                             muster_result *result, const char *file, int line);
MUSTER_MUST_CHECK muster_code muster_arrive_at(muster_barrier *barrier, const char *label,
                                               muster_token *token, const char *file, int line);

/* Words
 *
 * Each of these is one wait that also carries a 64-bit word from every rank. They mix with their
 * twins in <muster/words.h>. All ranks must make the same call, or they get MUSTER_E_MISMATCH. A
 * rank that drops, or has dropped, reads as 0 and takes no part in votes, sums and the like. */

/* Names the place in the source of the handle's next such call, or split, and gives the handle
 * back. The calls do this by themselves. Wrappers and bindings define MUSTER_NO_CALL_SITES before
 * they include this header, and name their own caller. file is as for muster_wait_at(). */
muster_barrier *muster_at(muster_barrier *barrier, const char *file, int line);

/* Stores every rank's word. count is the room in words: at least the number of ranks. label and
 * result may be NULL. */
MUSTER_MUST_CHECK muster_code muster_exchange(muster_barrier *barrier, const char *label,
                                              uint64_t word, uint64_t *words, size_t count,
                                              muster_result *result);

/* The word of rank `source`. All ranks name the same for a broadcast, and any for a shuffle. */
MUSTER_MUST_CHECK muster_code muster_broadcast(muster_barrier *barrier, uint64_t word,
                                               int32_t source, uint64_t *out);
MUSTER_MUST_CHECK muster_code muster_shuffle(muster_barrier *barrier, uint64_t word, int32_t source,
                                             uint64_t *out);

/* The word of rank - distance, rank + distance, or rank ^ mask; its own if there is no such rank.
 */
MUSTER_MUST_CHECK muster_code muster_shuffle_up(muster_barrier *barrier, uint64_t word,
                                                uint32_t distance, uint64_t *out);
MUSTER_MUST_CHECK muster_code muster_shuffle_down(muster_barrier *barrier, uint64_t word,
                                                  uint32_t distance, uint64_t *out);
MUSTER_MUST_CHECK muster_code muster_shuffle_xor(muster_barrier *barrier, uint64_t word,
                                                 uint32_t mask, uint64_t *out);

/* Whether any rank, or every rank, votes other than 0; and whether all give the same word. */
MUSTER_MUST_CHECK muster_code muster_any(muster_barrier *barrier, int vote, int *out);
MUSTER_MUST_CHECK muster_code muster_all(muster_barrier *barrier, int vote, int *out);
MUSTER_MUST_CHECK muster_code muster_match_all(muster_barrier *barrier, uint64_t word, int *out);

/* The ranks that vote other than 0, and those whose word is this rank's. Rank r is bit r % 64 of
 * bits[r / 64], and count is the room in bits. */
MUSTER_MUST_CHECK muster_code muster_ballot(muster_barrier *barrier, int vote, uint64_t *bits,
                                            size_t count);
MUSTER_MUST_CHECK muster_code muster_match_any(muster_barrier *barrier, uint64_t word,
                                               uint64_t *bits, size_t count);

/* A sum wraps around. */
MUSTER_MUST_CHECK muster_code muster_sum(muster_barrier *barrier, int64_t value, int64_t *out);
MUSTER_MUST_CHECK muster_code muster_min(muster_barrier *barrier, int64_t value, int64_t *out);
MUSTER_MUST_CHECK muster_code muster_max(muster_barrier *barrier, int64_t value, int64_t *out);

/* Groups */

#define MUSTER_NO_GROUP (-1)

/* One wait, after which the ranks that gave the same colour (0 or more) have a barrier of their
 * own, with this one's options and device. They are ranked by key, and then by their rank here. It
 * returns once they have all opened that, or one is gone. The caller frees *group with
 * muster_close(), before or after this barrier. For MUSTER_NO_GROUP, and after an error, it is
 * NULL. */
MUSTER_MUST_CHECK muster_code muster_split(muster_barrier *barrier, int32_t colour, int32_t key,
                                           muster_barrier **group);

/* Marks
 *
 * A mark is a labelled, stamped point in one rank's progress. Marks belong to the rank, whichever
 * channel's handle is used. A rank keeps its last 512 from the host and as many from its GPU, and
 * the labels of its last 64 call sites. */

/* Does not wait for other ranks, and works on a broken barrier too. label and stamp may be NULL.
 * Any thread. */
muster_code muster_mark(muster_barrier *barrier, const char *label, muster_stamp *stamp);
muster_code muster_mark_at(muster_barrier *barrier, const char *label, muster_stamp *stamp,
                           const char *file, int line);

#define MUSTER_ANY_RANK (-1)

/* A mark that was waited for. */
typedef struct muster_point {
    muster_stamp stamp;
    uint64_t time_ns; /* The marking rank's physical clock, in Unix nanoseconds. */
    int32_t rank;
    uint32_t is_from_gpu;
    uint32_t is_overrun; /* Marks that may have come after `after` were overwritten unread. */
    uint32_t unused;
    uint64_t reserved[4];
} muster_point;

/* Blocks until `rank` has a mark with this label (NULL: any) and a stamp above `after`, and gives
 * the earliest. What the marking thread wrote before is then visible. point may be NULL.
 *
 * Without such a mark it gives PENDING after limit_ms (0 only tests), CANCELLED, the verdict, DIED
 * or LEFT when that rank is gone (for MUSTER_ANY_RANK: all others), or LIMIT when the mark may have
 * been overwritten. After LIMIT, point->stamp is an `after` from which to go on. None of these
 * breaks the barrier. Ranks of other hosts are asked through the daemon: that takes longer than a
 * limit of 0, and one that cannot be reached counts as dead. Any thread. */
MUSTER_MUST_CHECK muster_code muster_mark_wait(muster_barrier *barrier, int32_t rank,
                                               const char *label, muster_stamp after,
                                               uint64_t limit_ms, muster_point *point);

/* muster_mark_wait() for an event loop. These are for any thread. */
typedef struct muster_watch muster_watch;

/* The caller frees *watch with muster_watch_close(), before or after the barrier. After an error it
 * is NULL. */
muster_code muster_watch_open(muster_barrier *barrier, int32_t rank, const char *label,
                              muster_stamp after, muster_watch **watch);

/* A descriptor that turns readable, for good, when the wait has ended or the barrier is closed.
 * Only poll it: it belongs to the watch. -1 for NULL. */
int muster_watch_fd(const muster_watch *watch);

/* How the wait ended, or MUSTER_PENDING. Does not block. INVALID once the barrier is closed. */
muster_code muster_watch_read(muster_watch *watch, muster_point *point);

/* NULL is fine. */
void muster_watch_close(muster_watch *watch);

/* Status and metrics. All of these are for any thread, and none waits for other ranks. */

/* How one channel stood at one moment. It never changes, and may outlive its barrier. */
typedef struct muster_snapshot muster_snapshot;

typedef struct muster_status {
    uint64_t generation; /* The one waited at, else the last complete one: 0 before any arrival. */
    int32_t ranks;
    int32_t total_count; /* The ranks that had not dropped before this generation. */
    int32_t arrived_count;
    uint32_t is_complete;
    muster_mode mode; /* MIXED where the ranks differ. */
    uint32_t channel;
    uint64_t reserved[8];
} muster_status;

/* Needs no daemon. The caller frees *snapshot; after an error it is NULL. */
muster_code muster_snapshot_take(const muster_barrier *barrier, muster_snapshot **snapshot);
void muster_snapshot_free(muster_snapshot *snapshot);

/* The status, and one line for people. Both last as long as the snapshot. NULL gives NULL. */
const muster_status *muster_snapshot_status(const muster_snapshot *snapshot);
const char *muster_snapshot_text(const muster_snapshot *snapshot);

/* The rank's stamp at the snapshot's generation; 0 if it is missing, has dropped or is no rank. */
muster_stamp muster_snapshot_arrival(const muster_snapshot *snapshot, int32_t rank);

/* Whether that generation waits for the rank. */
int muster_snapshot_is_missing(const muster_snapshot *snapshot, int32_t rank);

/* Snapshots are equal if job, name, status and arrivals are, whichever ranks took them. Equal ones
 * hash alike within one release of the library. */
int muster_snapshot_equal(const muster_snapshot *a, const muster_snapshot *b);
uint64_t muster_snapshot_hash(const muster_snapshot *snapshot);

/* A sync costs the time from its arrival until it passes. Only the count is exact: costs are those
 * of a sample of one sync in eight (in 64 on a GPU handle), which includes generation 1. */
typedef struct muster_metrics {
    uint64_t count;   /* Syncs that succeeded. */
    uint64_t sampled; /* How many of them were timed. */
    uint64_t mean_ns;
    uint64_t p50_ns; /* These three are rounded up, by at most a quarter. */
    uint64_t p99_ns;
    uint64_t max_ns;
    uint64_t reserved[6];
} muster_metrics;

/* This rank's syncs of one kind, on all channels. */
muster_code muster_metrics_get(const muster_barrier *barrier, muster_kind kind,
                               muster_metrics *metrics);

/* Failure */

/* MUSTER_OK, or the verdict. This is how errors on streams and in kernels reach the host. Does not
 * block. Any thread. */
MUSTER_MUST_CHECK muster_code muster_check(muster_barrier *barrier);

/* As muster_check(), with the verdict's generation and missing ranks. Stores the first `room` of
 * them in ascending order, and in *count how many there are. Any pointer may be NULL. */
muster_code muster_verdict(muster_barrier *barrier, uint64_t *generation, int32_t *missing,
                           size_t room, size_t *count);

/* Breaks the barrier for all ranks, unless it is broken. reason may be NULL. Any thread. */
muster_code muster_abort(muster_barrier *barrier, const char *reason);

/* Makes the host wait that is blocked on this handle, or else the next that would block, give
 * MUSTER_E_CANCELLED. Waits for marks count too, and of several waits it ends one. Breaks nothing.
 * Any thread, and safe in a signal handler. */
void muster_cancel(muster_barrier *barrier);

/* For runtimes that handle signals later, as Python does. A thread that is blocked on any of the
 * barrier's channels calls should_cancel about every 10 ms or more often, and is cancelled when
 * that gives other than 0. It may make the calls marked "Any thread". NULL removes it. A handle
 * from a split or a reset starts without one. No other call may overlap this one. */
muster_code muster_cancel_when(muster_barrier *barrier, int (*should_cancel)(void *context),
                               void *context);

/* One line about this thread's last error. Valid until the thread's next call. */
const char *muster_last_error(void);

/* "MUSTER_E_TIMEOUT" and so on, "peer" and so on, and the library's version. Static text. */
const char *muster_code_name(muster_code code);
const char *muster_mode_name(muster_mode mode);
const char *muster_version(void);

/* Stamps */

#define MUSTER_STAMP_TEXT_SIZE 48

/* Below, at or above 0 as a is before, the same as or after b. */
int muster_stamp_compare(muster_stamp a, muster_stamp b);

/* Writes UTC time and counter, as in "2026-12-25T09:20:00.000000032Z+1". Returns text. */
char *muster_stamp_text(muster_stamp stamp, char text[MUSTER_STAMP_TEXT_SIZE]);

/* Merges a stamp from outside, or with 0 none, into this rank's clock, and gives a new stamp that
 * is later than both. So are all of the rank's later ones. A stamp more than a minute ahead is
 * MUSTER_E_INVALID. merged may be NULL. Any thread. */
muster_code muster_stamp_merge(muster_barrier *barrier, muster_stamp outside, muster_stamp *merged);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#define muster_wait(barrier, label, result)                                                        \
    muster_wait_at(barrier, label, result, __FILE__, __LINE__)
#define muster_arrive(barrier, label, token)                                                       \
    muster_arrive_at(barrier, label, token, __FILE__, __LINE__)
#define muster_mark(barrier, label, stamp) muster_mark_at(barrier, label, stamp, __FILE__, __LINE__)

#ifndef MUSTER_NO_CALL_SITES
#define MUSTER_HERE(barrier) muster_at(barrier, __FILE__, __LINE__)
#define muster_exchange(barrier, ...) muster_exchange(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_broadcast(barrier, ...) muster_broadcast(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_shuffle(barrier, ...) muster_shuffle(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_shuffle_up(barrier, ...) muster_shuffle_up(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_shuffle_down(barrier, ...) muster_shuffle_down(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_shuffle_xor(barrier, ...) muster_shuffle_xor(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_any(barrier, ...) muster_any(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_all(barrier, ...) muster_all(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_match_all(barrier, ...) muster_match_all(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_ballot(barrier, ...) muster_ballot(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_match_any(barrier, ...) muster_match_any(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_sum(barrier, ...) muster_sum(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_min(barrier, ...) muster_min(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_max(barrier, ...) muster_max(MUSTER_HERE(barrier), __VA_ARGS__)
#define muster_split(barrier, ...) muster_split(MUSTER_HERE(barrier), __VA_ARGS__)
#endif

#endif
