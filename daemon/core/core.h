/* The daemon's barriers. */
#ifndef DAEMON_CORE_CORE_H
#define DAEMON_CORE_CORE_H

#include <muster/code.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>
#include <uv.h>

#include "common/ipc/socket.h"
#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/process.h"
#include "config/config.h"
#include "daemon/core/accounts.h"
#include "daemon/core/history.h"
#include "proto/muster.pb-c.h"

/* What has happened since the daemon started, for its metrics. Only the loop's thread uses it. */

#define COUNTERS_CODES (MUSTER_E_CANCELLED + 1)
#define COUNTERS_SPREAD_BOUNDS 9

struct counters {
    uint64_t started_wall_ns;
    uint64_t barriers_opened;
    uint64_t late_waits;
    uint64_t generations;
    uint64_t
        spreads[COUNTERS_SPREAD_BOUNDS + 1]; /* By the first bound that each is within, if any. */
    double spread_sum_s;
    uint64_t verdicts[COUNTERS_CODES];
    uint64_t refusals[COUNTERS_CODES];
    uint64_t log_lines_lost;
    bool reload_has_failed;
};

extern struct counters counters;
extern const uint64_t counters_spread_bound_ns[COUNTERS_SPREAD_BOUNDS];

/* The code may come from a segment, and so be anything. */
void counters_code(uint64_t counts[COUNTERS_CODES], muster_code code);

/* One incarnation of a barrier, as the daemon knows it. */

/* What ties a connection to its seat. The session owns it, and barrier is NULL without a seat. */
struct seat_ref {
    struct barrier *barrier;
    seat_id seat;
};

enum seat_claim {
    CLAIM_NONE,   /* Never given out. */
    CLAIM_MEMBER, /* Its holder is connected, or is expected to connect again. */
    CLAIM_ENDED
};

/* A rank's going, as far as it is known. */
struct departure {
    rank_id rank;
    uint64_t seen_ns;                /* 0: it is still there. */
    char how[SEGMENT_END_TEXT_SIZE]; /* As in "exit status 3". Empty: unknown, or well. */
};

struct seat_info {
    enum seat_claim claim;
    int inbox_fd; /* Or -1. */
    struct process holder;
    struct seat_ref *ref;     /* NULL while the holder is not connected. Then: */
    uint64_t give_up_at_ns;   /* when to stop expecting it, */
    uint64_t check_again_ns;  /* and when to ask Linux about it next. */
    uint64_t gone_ns;         /* When it was first seen to be over. */
    uint64_t hang_up;         /* Its connection was the nth of this barrier's to end, or 0. */
    int pid_fd;               /* From then on, until the process's status is known. Or -1. */
    int wait_status_plus_one; /* As wait() gives it, plus one; or 0. */
    uint64_t newest_stamp;
    int64_t clock_skew_ns;
};

/* The wait at one channel. */
struct channel {
    uint64_t generation; /* 0: nobody waits. */
    uint64_t since_ns;
    bool is_late;
};

/* As the protocol's Stall, with wall times and seats. */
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
    TAILQ_ENTRY(barrier) in_registry;
    TAILQ_ENTRY(barrier) in_name;
    struct name_entry *name_entry;
    const struct barrier_name *id; /* The lineage's. */
    struct account *account;

    uint64_t incarnation;
    struct family family; /* What all its ranks so far share. */
    bool is_one_launch;   /* No other launch has its job and family. */
    uint64_t timeout_ms;
    struct segment_shape shape;
    struct segment segment; /* See barrier_is_away(). */
    uint64_t note;          /* The number of its note on disk, or 0. */

    struct process last_alive; /* Taken just before a member was last seen alive. */
    bool was_deserted;         /* From then on, only processes started by last_alive may join. */
    uint64_t linger_until_ns;  /* Not 0: it has no member, but seats that were never used. */
    uint64_t sampled_ns;       /* When its progress was last read, or 0 before that. */
    uint64_t sampled_wall_ns;
    uint64_t verdict_seen_ns; /* Or 0. */

    uint64_t opened_ns, broken_ns, ended_ns; /* Wall times, or 0. */
    bool incident_is_final;
    bool has_postmortem;        /* It has an incident file, though no verdict. */
    uint64_t postmortem_digest; /* Of what that file says. */
    bool awaits_statuses;       /* It stays until it is known how its ranks ended, */
    bool is_daemon_stopping;    /* unless the daemon stops. */
    uint64_t hang_ups;
    struct stall stall;
    struct rank_set *stall_missing; /* The stall's on all hosts. NULL on one host. */
    struct history *history;
    struct clock_offset clock; /* If it spans hosts: as of the last look. */
    struct proxy *proxy;       /* If it spans hosts, and this daemon has made it. */

    struct channel *channel; /* [shape.channels] */
    struct seat_info seat[]; /* [shape.seats] */
};

/* How many seats are in each condition. Away, those that are over count as left. */
struct seat_counts {
    uint32_t unused, members, left, dead;
};

/* What a barrier of this shape is charged. */
struct usage barrier_cost(const struct segment_shape *shape);

/* Charges the user whatever the limits. The barrier starts away. NULL: out of memory. */
struct barrier *barrier_new(struct accounts *accounts, uid_t uid,
                            const struct segment_shape *shape);
void barrier_free(struct barrier *barrier);

/* Known only from a note: its segment has not been handed back yet. */
static inline bool barrier_is_recovering(const struct barrier *barrier)
{
    return !barrier->segment.base;
}

/* As observe_seat(). Away, every seat reads as unused. */
enum seat_state barrier_seat_state(const struct barrier *barrier, seat_id seat);

/* The holder's pid in the daemon's namespace, else the one it gave itself, else 0. */
pid_t barrier_seat_pid(const struct barrier *barrier, seat_id seat);

struct seat_counts barrier_count_seats(const struct barrier *barrier);

/* Makes a member of the ticket's connection. One that held the seat before loses it. */
void barrier_seat(struct barrier *barrier, seat_id seat, struct process holder,
                  struct seat_ref *ref);

/* The seat has a holder but no connection. It stays a member for a short while. */
void barrier_expect(struct barrier *barrier, seat_id seat);

/* Frees the ticket's seat. False if its rank has taken hold of it. */
bool barrier_withdraw(struct seat_ref *ref);

/* The ticket's connection has closed. */
void barrier_unseat(struct seat_ref *ref);

/* Brings a seat's claim up to date. True if it changed. */
bool barrier_review_seat(struct barrier *barrier, seat_id seat, uint64_t now_ns);

/* Takes over fd as the seat's device inbox, or with -1 only drops the one it has. */
void barrier_keep_inbox(struct barrier *barrier, seat_id seat, int fd);

/* The same for a descriptor of the holder's process. */
void barrier_keep_pid_fd(struct barrier *barrier, seat_id seat, int fd);

/* Drops the inboxes once no rank can need them. They pin device memory. */
void barrier_review_inboxes(struct barrier *barrier);

/* The last word on barriers that have ended, kept for a while in bounded memory. Old ones go when
 * the list is next used, so it never wakes the daemon. */

#define ENDED_KEEP_NS (3600 * NS_PER_S)

struct ended_barrier {
    TAILQ_ENTRY(ended_barrier) link;
    uint64_t number; /* Grows along the list, from 1. */
    uint64_t expires_ns;
    uid_t uid;
    uint64_t incarnation, party;
    const char *job;
    size_t size;
    uint8_t packed[]; /* A Barrier. */
};

struct ended {
    TAILQ_HEAD(ended_list, ended_barrier) all;
    uint64_t last_number;
    size_t bytes;
};

void ended_init(struct ended *ended);
void ended_add(struct ended *ended, const Muster__Barrier *barrier);

/* The first after that number, or NULL. It lasts until the next call. */
const struct ended_barrier *ended_after(struct ended *ended, uint64_t number);

/* The incident files on disk: one folder for each user. These calls block, and log nothing. */

struct incident_file {
    uid_t uid;
    uint64_t incarnation;
    bool is_ending; /* Then NULL for bytes removes the file. */
    bool replaces;  /* Else a file that is there stays: an earlier daemon knew more. */
    uint8_t *bytes;
    size_t size;
};

/* Writes the file whole or not at all. Returns 0 or -errno. *is_private is set if the file system
 * gives no way to let the user read it. */
int incident_folder_write(const struct config *config, const struct incident_file *file,
                          bool *is_private);

/* Removes what is too old or too much. Returns the milliseconds until the next file is too old,
 * or 0 if none is left. */
uint64_t incident_folder_sweep(const struct config *config);

/* Makes the state folder if it is missing. Returns a descriptor or -errno. */
int incident_folder_open_state(const char *state_dir);

/* Writes and removes incident files off the loop, one batch at a time. A disk that is slow or full
 * costs incidents, and nothing else. */

STAILQ_HEAD(incident_queue, incident_job);

struct incident_writer {
    const struct config *config;
    uv_timer_t expiry;
    struct incident_queue waiting;
    bool is_busy;
    bool has_warned_of_privacy;

    /* While it is busy, these are the worker's. It posts `done` when it has finished. */
    uv_work_t work;
    uv_sem_t done;
    struct config settings;
    struct incident_queue batch;
    uint64_t next_expiry_ms;
};

void incident_writer_init(struct incident_writer *writer, uv_loop_t *loop,
                          const struct config *config);

/* Whether an incident of this user would be taken. If the disk is too far behind, it logs that. */
bool incident_writer_has_room(const struct incident_writer *writer, uid_t uid);

/* Takes over file.bytes. */
void incident_writer_add(struct incident_writer *writer, struct incident_file file);

/* For when the loop has stopped: blocks until all is on disk. */
void incident_writer_finish(struct incident_writer *writer);

/* What outlives a barrier: an incident file if it broke or ended badly, and for a while its last
 * description. */

struct incidents {
    struct ended ended;
    struct incident_writer writer;
};

void incidents_init(struct incidents *incidents, uv_loop_t *loop, const struct config *config);

/* Call it at each review of a broken barrier. It writes the incident at once, and again when a rank
 * has run into an abort. `first` starts the registry's list. */
void incident_record_verdict(struct incidents *incidents, struct barrier *barrier, bool is_settled,
                             const struct barrier *first);

/* Call it at each review. It writes an incident for a barrier without a verdict once that has ended
 * badly, or has been stuck for so long that it may be killed together with the daemon; and takes
 * that back if all turns out well. */
void incident_record_postmortem(struct incidents *incidents, struct barrier *barrier,
                                bool daemon_stops, const struct barrier *first);

/* Call it just before a barrier is freed. */
void ended_record(struct incidents *incidents, struct barrier *barrier);

/* Writes and removes the files beside the socket off the loop, since that disk may be slow. Each
 * user has a queue of their own, in which writes go first, so nobody waits for another's. */

#define NOTE_NAME_SIZE 32

/* Starts zeroed. */
struct write_waiter {
    LIST_ENTRY(write_waiter) link;
    uint64_t until; /* 0: it does not wait. */
    void (*done)(struct write_waiter *waiter);
};

/* The folder is borrowed. */
void note_queue_start(uv_loop_t *loop, int folder);

/* Copies the bytes. is_new: the file has not been written before. A failure is logged. */
void note_queue_write(uid_t uid, const char *name, const void *bytes, size_t size, bool is_new);
void note_queue_remove(uid_t uid, const char *name);

/* Has waiter->done() called once the user's writes so far are over. False: they are over now. */
bool note_queue_await(uid_t uid, struct write_waiter *waiter);
void note_queue_cancel(struct write_waiter *waiter);

/* For when the loop has stopped: blocks until all is done. */
void note_queue_finish(void);

/* Notes on disk of who holds which seat, one file per barrier. They tell a restarted daemon which
 * segments are still to be handed back. */

#define NOTE_VERSION 2
#define NOTE_BOOT_ID_SIZE 40

struct note_seat {
    uint64_t start_ticks;
    int32_t pid;
    uint32_t claim;
};

/* A file is this, cut after the last rank's seat. */
struct note {
    char magic[12];
    uint32_t version;
    char boot_id[NOTE_BOOT_ID_SIZE];
    uint64_t incarnation;
    uint64_t timeout_ms;
    struct segment_shape shape;
    uint32_t uid;
    uint32_t node;
    struct family family;
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    struct note_seat seat[LIMIT_SEATS];
};

struct notes {
    int folder; /* Borrowed. */
    uint64_t last_number;
    char boot_id[NOTE_BOOT_ID_SIZE];
};

/* Empty if Linux does not tell. */
void notes_boot_id(char out[NOTE_BOOT_ID_SIZE]);

typedef void note_found_fn(void *context, const struct note *note, uint64_t number);

/* Calls found() for each sound note of this boot, and removes the others. */
void notes_load(struct notes *notes, int folder, note_found_fn *found, void *context);

/* Both only queue the change: see note_queue.h. */
void notes_write(struct notes *notes, struct barrier *barrier);
void notes_remove(struct barrier *barrier);

/* All barriers, by name and by age, from their first member to their end. */

/* A place in a walk over all barriers that goes on over several turns of the loop. */
struct cursor {
    LIST_ENTRY(cursor) link;
    struct barrier *next;
    bool is_open;
};

struct registry {
    struct accounts *accounts;
    struct notes notes;
    struct incidents incidents;
    void *names; /* A tsearch() tree. */
    TAILQ_HEAD(, barrier) all;
    LIST_HEAD(, cursor) cursors;
    uint64_t last_incarnation;
};

/* Starts with the barriers that an earlier daemon noted in that folder. */
void registry_init(struct registry *registry, struct accounts *accounts, int state_folder);

/* The oldest incarnation of a name, or NULL. TAILQ_NEXT() by in_lineage gives the others. */
struct barrier *registry_oldest(const struct registry *registry, const struct barrier_name *id);

/* Whether the user may have one more barrier. Those that only linger give way to it. */
bool registry_make_room(struct registry *registry, struct account *account,
                        const struct segment_shape *shape, struct outcome *outcome);

/* Adds a barrier that is away and has no member yet. NULL: out of memory. */
struct barrier *registry_add(struct registry *registry, const struct barrier_name *id,
                             const struct segment_shape *shape, uint64_t incarnation);

void registry_remove(struct registry *registry, struct barrier *barrier);

/* Takes in who has gone and any verdict, and ends the barrier when its time has come. `newest` is
 * process_newest() from before this call, or NULL. False: the barrier has been freed. */
bool registry_review(struct registry *registry, struct barrier *barrier,
                     const struct process *newest);

/* For when the loop has stopped: looks for verdicts once more, and writes every incident. */
void registry_finish(struct registry *registry);

/* For when the notes' folder has been made anew. */
void registry_note_again(struct registry *registry);

void cursor_open(struct cursor *cursor, struct registry *registry);

/* NULL at the end, where the cursor closes itself. */
struct barrier *cursor_next(struct cursor *cursor);
void cursor_close(struct cursor *cursor);

/* Looks at every barrier ten times a second, and sleeps while none has a member. */

struct watch {
    struct registry *registry;
    uv_timer_t timer;
    struct cursor cursor;
};

void watch_init(struct watch *watch, uv_loop_t *loop, struct registry *registry);

/* Call it when a barrier may have got a member. */
void watch_wake(struct watch *watch);

/* One look, now. `newest` is as for registry_review(). False: the barrier has been freed. */
bool barrier_sample(struct watch *watch, struct barrier *barrier, const struct process *newest);

/* Decides which incarnation an open joins, and takes seats back after a restart. */

struct requester {
    struct account *account;
    struct process process;
    struct seat_ref *ref; /* Gets the seat. */
};

/* Serves both kinds of Open. To keep a handed-back segment, it sets *segment_fd to -1. */
bool admission_open(struct registry *registry, const struct requester *requester,
                    const Muster__Open *open, int *segment_fd, struct outcome *outcome);

uint64_t admission_timeout_ms(const struct registry *registry, const Muster__Open *open);

/* Ranks that are scripts. Each `muster wait` is a process and a barrier of its own, so between two
 * of them nothing would be there for an abort to break. These remember the scripts instead. */

/* Call it for every open. If the opener's script was aborted since its last wait, this gives the
 * reason, once, which lasts until the next call. Else NULL. */
const char *script_ranks_record(uid_t uid, struct process opener, const Muster__Open *open,
                                uint64_t timeout_ms);

/* Has the next wait of each of the job's scripts fail. False if it has none that still runs. */
bool script_ranks_abort(uid_t uid, const Muster__Abort *abort);

/* That process is in a wait that the abort has broken, so its script needs no second telling. */
void script_ranks_clear_abort(struct process opener);

/* Follows a barrier's generations: who waits since when, who is late, and whose clock is off. */

/* Reads every channel once, and brings the history up to date. Logs each wait that has passed
 * warn_after, once. */
void progress_sample(struct barrier *barrier, uint64_t warn_after_ms);

/* Counts generations, and how far apart their arrivals were, for the metrics. */

/* history_look(), with what it finds added to the tally. */
void history_sample_and_count(struct history *history, const struct segment *segment);

/* What went wrong with a barrier that has no verdict. Most jobs on a cluster are killed by their
 * launcher or their scheduler, before any rank has had the time to break the barrier. */

struct postmortem {
    muster_code code;
    uint32_t channel;
    uint64_t generation;
    struct rank_set missing;
    bool has_first;
    struct departure first; /* To go. */
    char text[VERDICT_TEXT_SIZE];
};

/* Call it as a seat's connection ends. The order of those tells who went first. */
void postmortem_record_hang_up(struct barrier *barrier, seat_id seat, int socket);

/* Asks Linux how the processes ended. True while that may still change what is found. */
bool postmortem_collect(struct barrier *barrier);

/* The rank whose going may explain the others'. False if none ended badly, or all went together. */
bool postmortem_first_to_go(const struct barrier *barrier, struct departure *out);

/* False if nothing is wrong. A wait that still goes on counts once it is `stuck_after_ns` old. */
bool postmortem_make(const struct barrier *barrier, uint64_t stuck_after_ns,
                     struct postmortem *out);

/* Describes a barrier in the protocol's terms. Users' text is passed on as it is, unescaped. */

struct report;

/* For a barrier that is not away and has just been looked at. NULL: out of memory. The caller
 * frees the report with report_free(), before the next look. `history` is as in a Status. */
struct report *report_new(const struct barrier *barrier, size_t history);
Muster__Barrier *report_message(struct report *report);
/* As report_new(), with this for the barrier's ending unless it is NULL. */
struct report *report_new_with(const struct barrier *barrier, size_t history,
                               const struct postmortem *postmortem);
void report_free(struct report *report);

/* Fills in a seat's newest arrival or mark, whose text is in *site. Gives out, or NULL for none. */
Muster__Arrival *report_last_seen(const struct segment *segment, uint32_t channel, seat_id seat,
                                  struct segment_site *site, Muster__Arrival *out);

/* Describes what only this host knows of a barrier that spans hosts. */

/* `whole` describes the barrier, and `history` is by seat, or NULL. The part points into both, and
 * puts the history in terms of its own ranks. The caller frees it with free(). NULL: out of memory.
 */
Muster__Part *part_new(const struct barrier *barrier, const Muster__Barrier *whole,
                       Muster__History *history);

/* Packs the part with only as much of its history as was asked for. The caller frees the bytes.
 * NULL: out of memory. */
uint8_t *part_pack(const Muster__Part *part, const Muster__Canvass *asked, size_t *size);

#endif
