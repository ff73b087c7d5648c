/* What the files of libmuster share, and the GPU libraries may not use. backend.h has the rest. */
#ifndef CLIENT_CLIENT_H
#define CLIENT_CLIENT_H

#include "client/backend.h"

/* barrier.c. The caller has called handle_enter(). */

/* is_split means that the caller will not call barrier_await() straight away. */
muster_code barrier_arrive(muster_barrier *b, const struct arrival_request *request, bool is_split);

/* Waits for the other members, and gives MUSTER_PENDING after limit_ms. After MUSTER_OK,
 * b->threshold is the release, and b->arrivals has every member's arrival. */
#define BARRIER_NO_LIMIT UINT64_MAX
muster_code barrier_await(muster_barrier *b, uint64_t limit_ms);

/* wait.c and words.c */

/* Arrives and awaits, on a handle that the caller has entered. result may be NULL. */
muster_code wait_whole(muster_barrier *b, const struct arrival_request *request,
                       muster_result *result);

/* As muster_exchange() for a split, also across hosts. `words` has room for every rank. */
muster_code words_for_split(muster_barrier *b, uint64_t word, uint64_t *words,
                            muster_result *result);

/* wait_policy.c: whether a host thread spins before it sleeps */

/* Writes this process's CPU quota into the member's seat. Call it before member_announce(). */
void wait_policy_note_quota(const struct member *m);

/* Works the policy out from the ranks' profiles, and caches it in m->policy. Gives
 * WAIT_POLICY_UNKNOWN until all ranks have opened. */
enum wait_policy wait_policy_learn(struct member *m);

static inline enum wait_policy wait_policy_get(struct member *m)
{
    /* Every thread that works the policy out stores the same value, so relaxed is enough. */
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

/* Hashes a label. The hash is 0 only for NULL and "". MUSTER_E_LIMIT if the label is too long. */
muster_code site_hash(const char *label, uint64_t *out);

/* Reads $MUSTER_NVTX. MUSTER_E_UNSUPPORTED if it asks for NVTX ranges, and this build lacks
 * NVTX. */
muster_code nvtx_is_wanted(bool *is_wanted);

/* metrics.c. The counters in muster_wire_costs publish no other data, so all accesses are
 * relaxed. */

void metrics_time_pass(muster_barrier *b);

/* Counts a generation that a host rank has passed. Only the thread that has entered the handle
 * writes the channel's costs, so no atomic add is needed. */
static inline void metrics_count_pass(muster_barrier *b)
{
    __atomic_store_n(&b->costs->count, b->costs->count + 1, __ATOMIC_RELAXED);
    if (muster_wire_is_sampled(b->generation - 1))
        metrics_time_pass(b);
}

/* Counts a successful wait for a mark, which began at the monotonic time started_ns. Any thread. */
void metrics_count_point(struct member *m, uint64_t started_ns);

/* options.c and open.c */

/* Takes the options of a program of any release. `given` may be NULL. */
muster_code options_copy(const muster_options *given, muster_options *out);

/* Refuses text that is empty or too long. `what` names the option in the error. */
muster_code option_text_copy(const char *what, const char *text, char *out, size_t size);

/* The job that the user has named, in the options or else in $MUSTER_JOB. NULL: none. */
const char *options_job(const muster_options *o);

/* If the whole would be too long, the name is first cut at a UTF-8 character. */
void name_append(char name[LIMIT_NAME + 1], const char *suffix);

/* Checks the rank and the size of a barrier on one host, and stores them in *settings. */
muster_code settings_place(struct settings *settings, int32_t rank, int32_t ranks);

/* The same for a barrier that spans hosts, with this rank's place among those of its host. */
muster_code settings_place_across_hosts(struct settings *settings, int32_t rank, int32_t ranks,
                                        int32_t host_rank, int32_t host_ranks);

/* The member's settings with its current timeout, for a reset or a split to start from. */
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
 * waiting. `events` is poll()'s revents for connection->fd, and any event counts as a hang-up.
 * Returns false if there is more to do, and the caller should call again soon. */
bool connection_tend(struct connection *connection, struct settings *settings,
                     const struct segment *segment, int events);

/* Asks the daemon at `socket`, which may be NULL, for the pid of this process's nearest ancestor
 * whose name contains `program`. 0: the daemon sees no such ancestor. -1: it does not answer. */
pid_t connection_find_ancestor(const char *socket, const char *program, uint64_t timeout_ms);

/* service_thread.c */

/* Has the service thread lock the mutex of the member's seat. MUSTER_E_TAKEN if the seat was ever
 * used. */
muster_code service_hold(struct member *m);

/* Marks the seat as left, or as unused again if the member was never announced. The service thread
 * does not touch the member afterwards. */
void service_release(struct member *m);

/* Work that the service thread runs every millisecond, until it is done. */
struct task {
    struct member *member; /* NULL once the seat is left, and in a forked child. */
    /* Called under service_lock(), and returns true if the task is done. When the seat is left, an
     * unfinished task is called one last time, with `member` NULL. */
    bool (*run)(struct task *task);
    bool is_done;
    struct task *next;
};

/* The service thread's lock guards every task. Hold it to add or remove one. */
void service_lock(void);
void service_unlock(void);
void service_add(struct task *task);
void service_remove(struct task *task);

#endif
