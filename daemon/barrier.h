/* One incarnation of a barrier, as the daemon knows it. */
#ifndef DAEMON_BARRIER_H
#define DAEMON_BARRIER_H

#include "common/ipc/socket.h"
#include "common/shm/shm.h"
#include "common/util/process.h"
#include "daemon/account.h"
#include "daemon/history.h"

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

#endif
