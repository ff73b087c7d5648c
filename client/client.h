/* What the files of libmuster share, beyond what its backends may use too. */
#ifndef CLIENT_CLIENT_H
#define CLIENT_CLIENT_H

#include "client/backend.h"

/* barrier.c. The caller has entered the handle. */

/* With `is_split`, the caller will not await straight away. */
muster_code barrier_arrive(muster_barrier *b, const struct arrival_request *request, bool is_split);

/* After MUSTER_OK, b->threshold is the release stamp, and b->arrivals has every member's. */
#define BARRIER_NO_LIMIT UINT64_MAX
muster_code barrier_await(muster_barrier *b, uint64_t limit_ms);

/* wait.c and words.c */

/* Arrives and awaits, on a handle that the caller has entered. result may be NULL. */
muster_code wait_whole(muster_barrier *b, const struct arrival_request *request,
                       muster_result *result);

/* muster_exchange(), as one of the muster_wire_call. */
muster_code words_exchange(muster_barrier *b, uint32_t call, const char *label, uint64_t word,
                           uint64_t *words, size_t count, muster_result *result);

/* wait_policy.c: whether a host thread spins before it sleeps */

/* Adds this process's CPU quota to its seat, before the member is announced. */
void wait_policy_note_quota(const struct member *m);

/* Works the policy out from the ranks' profiles, and keeps it once all have opened. */
enum wait_policy wait_policy_learn(struct member *m);

static inline enum wait_policy wait_policy_get(struct member *m)
{
    /* Every thread that learns it stores the same, so relaxed is enough. */
    enum wait_policy policy = (enum wait_policy)__atomic_load_n(&m->policy, __ATOMIC_RELAXED);
    return policy != WAIT_POLICY_UNKNOWN ? policy : wait_policy_learn(m);
}

/* With more ranks than cores, a spinner holds the core that a late rank needs. Yielding is worse
 * still: beside busy processes it costs a time slice. */
static inline bool wait_policy_spins(enum wait_policy policy)
{
    return policy & WAIT_POLICY_HAS_ROOM;
}

/* stamp.c and site.c */

/* Makes a stamp that is later than `seen` and than all of this rank's so far. Any thread. */
muster_stamp stamp_next(muster_barrier *b, uint64_t now_ns, muster_stamp seen);

/* 0 for NULL and for "". MUSTER_E_LIMIT if the label is too long. */
muster_code site_hash(const char *label, uint64_t *out);

/* MUSTER_E_UNSUPPORTED if NVTX ranges are asked for and this build has none. */
muster_code nvtx_is_wanted(bool *is_wanted);

/* metrics.c. No word of the costs publishes other data, so all access is relaxed. */

void metrics_time_pass(muster_barrier *b);

/* A host rank has passed a generation. Only the handle's user writes the channel's costs. */
static inline void metrics_count_pass(muster_barrier *b)
{
    __atomic_store_n(&b->costs->count, b->costs->count + 1, __ATOMIC_RELAXED);
    if (muster_wire_is_sampled(b->generation - 1))
        metrics_time_pass(b);
}

/* A wait for a mark, begun at this monotonic time, has succeeded. Any thread. */
void metrics_count_point(struct member *m, uint64_t started_ns);

/* options.c and open.c */

/* Checks rank and size of a barrier on one host, and sets them. */
muster_code settings_place(struct settings *settings, int32_t rank, int32_t ranks);

/* The settings for a barrier that takes after this one. */
struct settings member_settings(const struct member *m);

/* Opens a member of the same kind as `like`: on the host, or on its GPU. */
muster_code member_open_like(const struct member *like, const struct settings *settings,
                             muster_barrier **out);

/* connection.c */

/* Asks for a seat, and completes *settings from the answer. On MUSTER_OK the caller owns
 * *segment_fd, and calls connection_close(). */
muster_code connection_open(struct connection *connection, struct settings *settings,
                            int *segment_fd);

void connection_close(struct connection *connection);

/* As connection_close(), after an open that failed half way. The seat is then free for another. */
void connection_withdraw(struct connection *connection);

/* For the service thread: hands the seat back to a restarted daemon, a step at a time and without
 * waiting. `events` is what poll() says of connection->fd. False: call it again soon. */
bool connection_tend(struct connection *connection, struct settings *settings,
                     const struct segment *segment, int events);

/* The pid of this process's nearest ancestor whose program's name holds `program`, as the daemon at
 * `socket`, which may be NULL, sees it. 0: it sees none. -1: it does not answer. */
pid_t connection_find_ancestor(const char *socket, const char *program);

/* service_thread.c */

/* Claims the member's seat. MUSTER_E_TAKEN if it was ever used. */
muster_code service_hold(struct member *m);

/* Marks the seat as left, or as unused again if the member was never announced. The thread does not
 * touch the member afterwards. */
void service_release(struct member *m);

/* Something that the thread runs every millisecond, until it is done. */
struct task {
    struct member *member; /* NULL once the seat is left, and in a forked child. */
    /* Called with the lock held; for the last time when member is NULL. True if it is done. */
    bool (*run)(struct task *task);
    bool is_done;
    struct task *next;
};

/* The lock guards every task, and adding or removing one needs it. */
void service_lock(void);
void service_unlock(void);
void service_add(struct task *task);
void service_remove(struct task *task);

#endif
