/* The daemon's barriers: who holds which seat, how far the ranks have got, and what went wrong.
 * Everything here runs on the loop's thread.
 *
 * The core knows nothing of other hosts. daemon/cluster/ adds them through struct cluster_hooks. */
#ifndef DAEMON_CORE_CORE_H
#define DAEMON_CORE_CORE_H

#include <sys/queue.h>
#include <uv.h>

#include "common/ipc/socket.h"
#include "common/shm/shm.h"
#include "common/util/process.h"
#include "config/config.h"
#include "daemon/core/accounts.h"
#include "daemon/core/history.h"

struct core;

/* barrier.c: one incarnation of a barrier */

/* Ties a connection to its seat. It is a field of the connection's struct session. */
struct seat_ref {
    struct barrier *barrier; /* NULL without a seat. */
    seat_id seat;
};

/* The daemon's view of who has a seat. State files store these values, so never renumber them. */
enum seat_claim {
    CLAIM_NONE,   /* The seat was never given out. */
    CLAIM_MEMBER, /* Its holder is connected, or is expected to reconnect. */
    CLAIM_ENDED   /* Its holder has left or died. */
};

/* What the daemon knows of a seat, beyond what the segment says. */
struct seat_info {
    enum seat_claim claim;
    int inbox_fd; /* The rank's device inbox, or -1. */
    struct process holder;
    struct seat_ref *ref;    /* NULL while the holder is not connected. */
    uint64_t give_up_at_ns;  /* When to stop expecting the holder to reconnect. */
    uint64_t check_again_ns; /* When to check next that an unconnected holder runs. */
    uint64_t gone_ns;        /* When the claim was first seen to have ended. */
    /* 1 for the barrier's first connection to end, 2 for the next, and so on. 0: it has not
     * ended. */
    uint64_t hang_up;
    /* The holder's pidfd, kept from the end of its connection until its exit status is known. Or
     * -1. */
    int pid_fd;
    int wait_status_plus_one; /* The holder's status, as wait() gives it. 0: unknown. */
    uint64_t newest_stamp;
    /* Where ranks only mark: how many marks it has made, when the newest was first seen
     * (monotonic), and how long that one took. */
    uint64_t mark_count, marked_ns, mark_gap_ns;
    int64_t clock_skew_ns;
};

/* The current wait at one channel. */
/* The progress of a barrier whose ranks only mark. */
struct marking {
    bool is_on;
    uint64_t count;         /* The marks that every rank which marks has made. */
    uint64_t late_since_ns; /* Not 0: a rank has made no mark for too long, since this time. */
};

struct channel {
    uint64_t generation; /* 0: nobody waits. */
    uint64_t since_ns;
    bool is_late;
};

/* The last long wait, as in the protocol's Stall but by seat. Times are wall times. */
struct stall {
    uint32_t channel;
    uint64_t generation; /* 0: there has been none. */
    uint64_t since_ns, until_ns;
    struct seat_set waiting, missing, enqueued;
};

struct barrier_name {
    uid_t uid;
    const char *job;
    const char *name;
    uint32_t node;
};

struct barrier {
    struct core *core;
    TAILQ_ENTRY(barrier) in_registry;
    TAILQ_ENTRY(barrier) in_name;
    struct name_entry *name_entry;
    const struct barrier_name *id; /* Points into name_entry. */
    struct account *account;

    uint64_t incarnation;
    struct family family; /* The family numbers that all its ranks so far share. */
    bool is_one_launch;   /* No other launch has its job and family. */
    char slurm_job[SLURM_JOB_SIZE];
    /* The timeout of the rank that opened first, which is how long the barrier lingers once it is
     * deserted. Each rank waits by a timeout of its own. */
    uint64_t first_timeout_ms;
    struct segment_shape shape;
    struct segment segment;        /* Unmapped while barrier_is_recovering(). */
    struct state_file *state_file; /* NULL while the barrier is not saved. */

    /* A barrier whose members have all gone is deserted. If it has unused seats, it lingers for its
     * timeout, and only processes that had started by last_alive may still join. */
    bool was_deserted;
    struct process last_alive; /* process_newest(), just before a member was last seen alive. */
    uint64_t linger_until_ns;  /* 0 while it has a member. */

    uint64_t sampled_ns, sampled_wall_ns;    /* When progress_sample() last ran, or 0. */
    uint64_t verdict_seen_ns;                /* When the daemon first saw the verdict, or 0. */
    uint64_t opened_ns, broken_ns, ended_ns; /* Wall times, or 0. */
    bool incident_is_final;
    bool has_postmortem;        /* It has an incident file, though no verdict. */
    uint64_t postmortem_digest; /* A hash of the postmortem's text, to notice a change. */
    bool awaits_statuses;       /* An exit status may still come, so the barrier is not freed. */
    uint64_t hang_ups;
    struct stall stall;
    struct marking marking;
    struct history *history;
    struct watched_rank *watched; /* Not NULL: it is a watched rank's segment. See jobs.h. */

    /* Only for a barrier that spans hosts. */
    struct proxy *proxy; /* NULL if an earlier daemon left no state file. */
    /* Names the proxy group, as Part.party does. 0: not joined yet. */
    uint64_t group_id;
    struct clock_offset clock;      /* The offset from the store's clock at the last sample. */
    struct rank_set *stall_missing; /* The stall's missing ranks, on all hosts. */

    struct channel *channel; /* [shape.channels] */
    struct seat_info seat[]; /* [shape.seats] */
};

struct seat_counts {
    uint32_t unused, members, left, dead;
};

/* What a user's account is charged for a barrier of this shape. */
struct usage barrier_cost(const struct segment_shape *shape);

/* Makes a barrier that has no segment yet, and charges the user's account without checking its
 * limits. NULL: out of memory. */
struct barrier *barrier_new(struct core *core, uid_t uid, const struct segment_shape *shape);
void barrier_free(struct barrier *barrier);

/* Whether the barrier is known only from a state file: no rank has handed its segment back yet. */
static inline bool barrier_is_recovering(const struct barrier *barrier)
{
    return !barrier->segment.base;
}

/* As observe_seat(). While the barrier is recovering, every seat reads as unused. */
enum seat_state barrier_seat_state(const struct barrier *barrier, seat_id seat);

/* The holder's pid in the daemon's namespace, else the pid that the rank gave, else 0. */
pid_t barrier_seat_pid(const struct barrier *barrier, seat_id seat);

/* While the barrier is recovering, dead ranks count as left. */
struct seat_counts barrier_count_seats(const struct barrier *barrier);

/* Gives the seat to the connection that owns ref. A connection that held it before loses it. */
void barrier_seat(struct barrier *barrier, seat_id seat, struct process holder,
                  struct seat_ref *ref);

/* Keeps a holder that has no connection as a member for a short while, so that it can reconnect. */
void barrier_expect(struct barrier *barrier, seat_id seat);

/* Makes the seat unused again. False if its rank has already taken hold of it in the segment. */
bool barrier_withdraw(struct seat_ref *ref);

/* Call it when the seat's connection has closed. */
void barrier_unseat(struct seat_ref *ref);

/* Brings a seat's claim up to date. True if the claim changed. */
bool barrier_review_seat(struct barrier *barrier, seat_id seat, uint64_t now_ns);

/* These take over fd as the seat's inbox_fd or pid_fd, and close the old one. fd may be -1. */
void barrier_keep_inbox(struct barrier *barrier, seat_id seat, int fd);
void barrier_keep_pid_fd(struct barrier *barrier, seat_id seat, int fd);

/* Closes the inboxes once no rank can need them, since they pin device memory. */
void barrier_review_inboxes(struct barrier *barrier);

/* progress.c */

#define COUNTED_CODES (MUSTER_E_CANCELLED + 1)
#define SPREAD_BOUNDS 9

/* What has happened since the daemon started, for its metrics. */
struct counters {
    uint64_t barriers_opened;
    uint64_t late_waits;
    uint64_t generations;
    /* A histogram of the time from a generation's first arrival to its last. Each bucket ends at
     * its spread_bound_ns, and the last has no end. */
    uint64_t spreads[SPREAD_BOUNDS + 1];
    double spread_sum_s;
    uint64_t verdicts[COUNTED_CODES];
    uint64_t refusals[COUNTED_CODES];
};

extern const uint64_t spread_bound_ns[SPREAD_BOUNDS];

/* Checks the range, since the code may come from a segment, on which any rank can scribble. */
static inline void counters_add_code(uint64_t counts[COUNTED_CODES], muster_code code)
{
    if ((unsigned)code < COUNTED_CODES)
        counts[code]++;
}

/* Reads every channel once, and brings the history up to date. Logs a wait when it first lasts
 * longer than the setting warn_after. */
void progress_sample(struct barrier *barrier);

/* postmortem.c */

/* When and how a rank went. */
struct departure {
    rank_id rank;
    uint64_t seen_ns;                /* When the daemon saw the rank gone. 0: not yet. */
    char how[SEGMENT_END_TEXT_SIZE]; /* As in "exit status 3". Empty: unknown, or it ended well. */
};

struct postmortem {
    muster_code code;
    uint32_t channel;
    uint64_t generation;
    struct rank_set missing;
    bool has_first;
    struct departure first; /* The rank that went first. */
    char text[VERDICT_TEXT_SIZE];
};

/* Call it as a seat's connection ends. The order of the hang-ups tells which rank went first. */
void postmortem_record_hang_up(struct barrier *barrier, seat_id seat, int socket);

/* Asks Linux for the exit statuses of the ranks that have gone. True while a status that could
 * change the postmortem may still come. */
bool postmortem_collect(struct barrier *barrier);

/* Whether the seat's rank is known to have ended badly. *out then says how. */
bool postmortem_seat_ended_badly(const struct barrier *barrier, seat_id seat,
                                 struct departure *out);

/* For a barrier that broke for a death or a close, and lost several ranks: finds the rank that went
 * first, and so may have brought the others down. False if no rank stands out. */
bool postmortem_first_to_go(const struct barrier *barrier, struct departure *out);

/* Works out what went wrong with a barrier that has no verdict. False if nothing did. A wait that
 * still goes on counts as a failure once it has lasted for stuck_after_ns. */
bool postmortem_make(const struct barrier *barrier, uint64_t stuck_after_ns,
                     struct postmortem *out);

/* report.c */

/* Describes a barrier that has just been sampled. `history` is the most generations, and marks of
 * each rank, to include. If the barrier has no verdict, the message's `ending` comes from
 * `postmortem`, or from postmortem_make() if that is NULL. The caller frees the message with
 * report_free() before the next sample. NULL: out of memory. */
Muster__Barrier *report_new(const struct barrier *barrier, size_t history,
                            const struct postmortem *postmortem);
void report_free(Muster__Barrier *message);

/* Describes a seat's newest arrival or mark in *out, whose label and file point into *site. Returns
 * out, or NULL if the seat has neither. */
Muster__Arrival *report_last_seen(const struct segment *segment, uint32_t channel, seat_id seat,
                                  struct segment_site *site, Muster__Arrival *out);

/* The protocol's state of a seat that was given out. */
Muster__Seat__State report_seat_state(enum seat_state observed, struct process holder);

/* incident_files.c */

enum incident_kind {
    INCIDENT_OF_VERDICT,
    INCIDENT_OF_ENDING, /* A barrier's postmortem, or a watched job that is late or ended badly. */
    INCIDENT_OF_SUMMARY /* A watched job that ended well. */
};

struct incident_file {
    uid_t uid;
    uint64_t incarnation;
    enum incident_kind kind; /* Unless it is of a verdict, NULL for bytes removes the file. */
    /* False keeps an existing file, which an earlier daemon wrote when the barrier broke. */
    bool replaces;
    uint8_t *bytes;
    size_t size;
};

STAILQ_HEAD(incident_queue, incident_job);

struct incident_writer {
    const struct config *config;
    uv_timer_t expiry;
    struct incident_queue waiting;
    bool is_busy;
    bool has_warned_of_privacy;

    /* While is_busy, a worker thread owns the fields below. It posts `done` when it has
     * finished. */
    uv_work_t work;
    uv_sem_t done;
    struct config settings;
    struct incident_queue batch;
    uint64_t next_expiry_ms;
};

/* Opens the config's state_dir, and makes it if it is missing. Returns a descriptor or -errno. */
int state_dir_open(const char *state_dir);

void incident_writer_init(struct incident_writer *writer, uv_loop_t *loop,
                          const struct config *config);

/* Whether an incident of this user would be written. False without a state_dir, and also, with an
 * error logged, if too many of the user's incidents still wait for the disk. */
bool incident_writer_has_room(const struct incident_writer *writer, uid_t uid);

/* Takes over file.bytes. */
void incident_writer_add(struct incident_writer *writer, struct incident_file file);

/* For when the loop has stopped: blocks until every incident is on disk. */
void incident_writer_finish(struct incident_writer *writer);

/* incidents.c */

#define ENDED_KEEP_NS (3600 * NS_PER_S)

struct ended_barrier {
    TAILQ_ENTRY(ended_barrier) link;
    uint64_t number; /* Grows along the list, from 1. */
    uint64_t expires_ns;
    uid_t uid;
    uint64_t incarnation, group_id;
    const char *job;
    char slurm_job[SLURM_JOB_SIZE];
    size_t size;
    bool is_job;
    uint8_t packed[]; /* A Barrier message, or with is_job a WatchedJob. */
};

/* Barriers that ended a short while ago. Expired ones go when the list is next used, so the list
 * never wakes the daemon. */
struct ended {
    TAILQ_HEAD(ended_list, ended_barrier) all;
    uint64_t last_number;
    size_t bytes;
};

/* Keeps the description of a barrier that is about to be freed. */
void ended_record(struct barrier *barrier);
void ended_record_job(struct core *core, const Muster__WatchedJob *job);

/* The entry's Barrier, which the caller frees with muster__barrier__free_unpacked(). */
Muster__Barrier *ended_unpack(const struct ended_barrier *entry, bool with_history);

/* The first ended barrier whose number is above `number`, or NULL. The pointer lasts until the next
 * call. */
const struct ended_barrier *ended_after(struct ended *ended, uint64_t number);

/* Call it at each registry_review() of a broken barrier. It writes the incident at once, and again
 * when the verdict has its failure info. An abort gets that only when a rank runs into it. */
void incident_record_verdict(struct barrier *barrier, bool is_settled);

/* Call it at each registry_review(). A barrier without a verdict gets an incident once it has ended
 * badly, or has been stuck for so long that it may be killed together with the daemon. The incident
 * is removed if the barrier then goes on. */
void incident_record_postmortem(struct barrier *barrier);

/* state_files.c. state_save_*() and state_drop_*() only queue a change on disk. If that change
 * fails, the barrier still works. */

#define BOOT_ID_SIZE 40
#define KEY_PREFIX_SIZE 64

/* The part of a proxy that is saved: which incarnation it stands for, and who has a seat there. */
struct proxy_identity {
    uint64_t daemon_id;
    uint64_t proxy_id; /* The launcher's node number in the top 16 bits, and random below. */
    uid_t uid;
    uint64_t timeout_ms;
    struct segment_shape shape;
    uint64_t alive_ns;                /* When one of its ranks was last seen alive. Monotonic. */
    uint64_t opener_started_ns;       /* When its first rank's process began, by CLOCK_BOOTTIME. */
    char key_prefix[KEY_PREFIX_SIZE]; /* Begins each of the barrier's keys in the store. */
    bool is_announced;                /* The store has replied to a heartbeat of this proxy. */
    struct seat_set seated;
    rank_id rank[LIMIT_SEATS];          /* By seat. */
    struct process holder[LIMIT_SEATS]; /* By seat. */
    struct state_file *state_file;      /* NULL while the proxy is not saved. */
};

struct state_files {
    uv_loop_t *loop;
    int folder;                 /* The state folder. The caller keeps it open. */
    char boot_id[BOOT_ID_SIZE]; /* Empty if Linux does not tell. */
    uint64_t last_number;
    LIST_HEAD(, user_queue) users;
    bool is_failing;
};

/* Waits for a user's state files to be written. Starts zeroed. */
struct write_waiter {
    LIST_ENTRY(write_waiter) link;
    uint64_t until; /* The number of the last write that it waits for. 0: it does not wait. */
    void (*done)(struct write_waiter *waiter);
};

void state_files_init(struct state_files *files, uv_loop_t *loop, int folder);

typedef struct barrier *barrier_add_fn(struct core *core, const struct barrier_name *id,
                                       const struct segment_shape *shape, uint64_t incarnation);

/* Restores the barriers and proxies that an earlier daemon saved since the boot, oldest first.
 * Removes every other state file. */
void state_files_load(struct core *core, barrier_add_fn *add);

void state_save_barrier(struct barrier *barrier);
void state_drop_barrier(struct barrier *barrier);

/* The proxy shares the barrier's file. With NULL for `barrier`, it stays where it is. */
void state_save_proxy(struct core *core, struct proxy_identity *proxy,
                      const struct barrier *barrier);
void state_drop_proxy(struct core *core, struct proxy_identity *proxy);

/* Arranges for waiter->done() to be called once the user's queued writes have ended. Returns false,
 * and calls nothing, if there are none. */
bool state_files_await(struct state_files *files, uid_t uid, struct write_waiter *waiter);
void write_waiter_cancel(struct write_waiter *waiter);

/* For when the loop has stopped: blocks until every change is made. */
void state_files_finish(struct state_files *files);

/* registry.c */

/* A position in the list of all barriers. It stays valid even if barriers are freed meanwhile. */
struct cursor {
    LIST_ENTRY(cursor) link;
    struct barrier *next;
    bool is_open;
};

#define CLUSTER_BARRIERS_PER_USER 256 /* Each one's proxy takes a thread. */

struct cluster;
struct canvass;

struct store_health {
    bool is_up, is_authenticated;
    uint64_t failures;
};

/* What daemon/cluster/ does for barriers that span hosts. */
struct cluster_hooks {
    /* Called once this daemon has locked the state folder, before any restore(). */
    void (*start)(struct cluster *cluster);

    /* Takes up a proxy that an earlier daemon saved, as the proxy of `barrier` unless that is NULL.
     * Returns the proxy's copy of `saved`, or NULL. */
    struct proxy_identity *(*restore)(struct cluster *cluster, const struct proxy_identity *saved,
                                      struct barrier *barrier);

    /* Sets barrier->proxy, before any rank has the segment. Returns 0 or -errno: -EDQUOT past
     * CLUSTER_BARRIERS_PER_USER. */
    int (*attach)(struct cluster *cluster, struct barrier *barrier, struct process opener);

    /* The hooks below that take a barrier are called only if that barrier has a proxy. */
    void (*resume)(struct barrier *barrier); /* A rank has handed its segment back. */
    void (*seat_taken)(struct barrier *barrier, seat_id seat, rank_id rank);
    void (*seat_withdrawn)(struct barrier *barrier, seat_id seat);

    /* Updates the barrier's group_id and clock. */
    void (*sample)(struct barrier *barrier);

    /* Asks the other hosts where their ranks stand. True: answers are due, so call again soon. */
    bool (*refresh)(const struct barrier *barrier);

    /* Where a remote rank was last seen, or NULL. It lasts until the loop runs again. */
    Muster__Arrival *(*last_seen)(const struct barrier *barrier, rank_id rank);

    /* The first remote rank that was heard to have ended badly, or NULL. */
    const struct departure *(*first_loss)(const struct barrier *barrier);

    /* The barrier is about to be freed. Its proxy stays while other hosts need it. */
    void (*detach)(struct barrier *barrier);

    /* Whether any proxy runs, with or without its barrier. */
    bool (*has_proxies)(const struct cluster *cluster);

    /* A watched job may have ranks on other hosts. Stays in touch with the store, so that those can
     * ask about it, and updates core->store_clock. Call it at each sample. */
    void (*keep_store)(struct cluster *cluster);

    /* Call it at each round of samples. Stays in touch with the store, if other hosts may ask about
     * barriers of this host alone. */
    void (*tick)(struct cluster *cluster);

    /* Whether other hosts need this daemon, though its own ranks have gone. */
    bool (*is_needed)(struct cluster *cluster);

    /* Runs the job's private store if the monitor asks for that. Sets reply->hosts_store, and
     * returns why the job has no store, or "". */
    const char *(*serve_monitor)(struct cluster *cluster, const Muster__Monitor *request,
                                 Muster__Monitored *reply);

    /* Starts a test of the store, and tells what is known so far. */
    struct store_health (*health)(struct cluster *cluster);

    /* The daemon is about to exit. */
    void (*finish)(struct cluster *cluster);

    /* Sets the outcome to the reply to a Probe. */
    void (*probe)(struct cluster *cluster, struct outcome *outcome);

    /* These serve Canvass and Collect, for a client that may see the barrier. canvass_open() gives
     * NULL and sets the outcome if it refuses. The pieces last until the loop runs again. */
    struct canvass *(*canvass_open)(struct cluster *cluster, const Muster__Canvass *asked,
                                    uid_t asker, struct outcome *outcome);
    Muster__Pieces *(*canvass_collect)(struct canvass *canvass);
    void (*canvass_close)(struct canvass *canvass);
};

struct core {
    uv_loop_t *loop;
    const struct config *config; /* A reload changes it in place, so keep no copies. */
    struct accounts accounts;
    struct counters counters;
    struct state_files state_files;
    struct incident_writer incident_writer;
    struct ended ended;
    TAILQ_HEAD(, job) jobs; /* The watched ones. */
    LIST_HEAD(, monitor) monitors;
    LIST_HEAD(, script_rank) script_ranks; /* Newest first. */

    TAILQ_HEAD(, barrier) barriers; /* Oldest first. */
    void *names;                    /* A tsearch() tree of struct name_entry. */
    LIST_HEAD(, cursor) cursors;
    uint64_t last_incarnation;
    uv_timer_t sample_timer;
    struct cursor sample_cursor;
    bool is_stopping;

    /* Without a store, hooks is NULL and no_cluster_reason says why. */
    const struct cluster_hooks *hooks;
    struct cluster *cluster;
    const char *no_cluster_reason;
    struct clock_offset store_clock; /* For watched jobs: see keep_store(). */
    const char *host_name;           /* What other hosts call this one. */
};

/* Returns 0 or libuv's error. */
int core_init(struct core *core, uv_loop_t *loop, const struct config *config);

/* Call it once the state folder is locked. Restores what an earlier daemon saved there. */
void core_start(struct core *core, int state_folder);

/* For when the loop has stopped: looks for verdicts once more, and writes every pending file. */
void core_finish(struct core *core);

static inline bool core_has_proxies(const struct core *core)
{
    return core->hooks && core->hooks->has_proxies(core->cluster);
}

static inline bool core_is_needed(const struct core *core)
{
    return core->hooks && core->hooks->is_needed(core->cluster);
}

/* Breaks the user's barriers that the request names. Unless it is NULL, may_abort() must accept
 * each. Returns whether there was any. Sets the outcome if one cannot be broken yet. */
bool registry_abort(struct core *core, uid_t uid, const Muster__Abort *abort,
                    bool (*may_abort)(const struct barrier *, const Muster__Abort *),
                    struct outcome *outcome);

/* The oldest incarnation of a name, or NULL. TAILQ_NEXT() by in_name gives the others. */
struct barrier *registry_oldest(const struct core *core, const struct barrier_name *id);

/* Whether the user's limits allow one more barrier of this shape. If they do not, this first frees
 * the user's deserted barriers until they do. */
bool registry_make_room(struct core *core, struct account *account,
                        const struct segment_shape *shape, struct outcome *outcome);

/* Adds a barrier that has no segment and no member yet. NULL: out of memory. */
struct barrier *registry_add(struct core *core, const struct barrier_name *id,
                             const struct segment_shape *shape, uint64_t incarnation);

void registry_remove(struct barrier *barrier);

/* Updates the seats' claims, records any verdict or postmortem, and frees the barrier once it is
 * deserted and has finished lingering. `newest` is process_newest() from before this call, or NULL.
 * False: the barrier has been freed. */
bool registry_review(struct barrier *barrier, const struct process *newest);

/* registry_review(), and then progress_sample() unless the barrier is freed or recovering. */
bool registry_sample(struct barrier *barrier, const struct process *newest);

/* Call it when a barrier has got a member: sampling sleeps while no barrier has one. */
void registry_wake(struct core *core);

/* Writes the barriers' state files again, after the state folder was deleted and made anew. */
void registry_save_again(struct core *core);

void cursor_open(struct cursor *cursor, struct core *core);

/* The next barrier. After the last, it closes the cursor and returns NULL. */
struct barrier *cursor_next(struct cursor *cursor);
void cursor_close(struct cursor *cursor);

/* admission.c */

struct requester {
    struct account *account;
    struct process process;
    struct seat_ref *ref; /* admission_open() ties this to the seat that it gives. */
};

/* Serves an Open that asks for a seat, or one that hands a segment back. Sets *segment_fd to -1 if
 * it takes over that descriptor. False: the outcome says why it refuses. */
bool admission_open(struct core *core, const struct requester *requester, const Muster__Open *open,
                    int *segment_fd, struct outcome *outcome);

uint64_t admission_timeout_ms(const struct core *core, const Muster__Open *open);

/* script_ranks.c */

/* Call it for every open. If the opener is a script's `muster wait`, and the job was aborted since
 * that script's last wait, this returns the abort's reason, only once. Otherwise NULL. The text
 * lasts until the next call. */
const char *script_ranks_record(struct core *core, uid_t uid, struct process opener,
                                const Muster__Open *open, uint64_t timeout_ms);

/* Makes the next wait of each of the job's scripts fail. False if no such script still runs.
 * Another host must give Slurm's number, since it cannot see whose scripts have a name. */
bool script_ranks_abort(struct core *core, uid_t uid, const Muster__Abort *abort, bool is_remote);

/* Call it when an abort has broken the wait of `opener` itself. Its script then knows of the abort,
 * so the script's next wait need not fail. */
void script_ranks_clear_abort(struct core *core, struct process opener);

#endif
