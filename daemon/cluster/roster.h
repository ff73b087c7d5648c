/* The hosts of one barrier, as their heartbeats tell. Every change in kind of a host's view is read
 * here: ranks that open, drop, stop or go. Where its ranks stand is read only now and then. */
#ifndef DAEMON_CLUSTER_MEMBERSHIP_H
#define DAEMON_CLUSTER_MEMBERSHIP_H

#include "common/ipc/socket.h"
#include "common/shm/shm.h"

#define PROXY_NAME_SIZE (2 * 16 + 2)

struct host {
    uint64_t proxy_id;
    Muster__HostState *state; /* The newest that was read, */
    uint64_t read_ns;         /* and when that first was. */
    uint64_t mark_answer_ns;  /* When it last answered a query about marks. */
    bool clock_is_logged;

    /* See roster_suspect(). */
    uint64_t suspected_in, suspected_beat, silent_ns;
};

struct membership {
    /* Not 0 once every rank is known. It is made of the hosts' tokens and never changes, so only
     * incarnations that have all accepted each other ever count towards one release. */
    uint64_t id;
    uint32_t count;
    struct host *host; /* A host keeps its index. */
    uint32_t job_ranks;
    uint16_t *host_plus_one; /* By the job's rank: the index plus one, or 0. */
    uint64_t round;          /* Counts the times that the store has named suspects. */
};

/* False: out of memory. */
bool membership_init(struct membership *membership, uint32_t job_ranks);
void membership_finish(struct membership *membership);

/* What the store calls a host's incarnation. Returns name. */
char *proxy_name(uint64_t daemon_id, uint64_t proxy_id, char name[PROXY_NAME_SIZE]);
uint64_t proxy_id_of_name(const char *name);

/* These give NULL for what is not known. Hosts may move in memory at roster_hear(). */
struct host *membership_find(const struct membership *membership, uint64_t proxy_id);
struct host *membership_host_of(const struct membership *membership, rank_id rank);
const Muster__RankState *membership_rank(const struct membership *membership, rank_id rank);

/* Takes in a packed view, and gives its host if that is news. Views of strangers to a complete
 * roster are ignored. */
struct host *membership_update(struct membership *membership, const void *packed, size_t length);

/* Sets the id if the roster is complete. Gives why the hosts cannot form one barrier, or NULL. */
const char *membership_complete(struct membership *membership, const struct segment_shape *shape);

/* In this round, the store has named the host as one of those that it heard longest ago. A silent
 * host is named in every round, with the same view, and only then does the time count. */
void membership_suspect(const struct membership *membership, struct host *host,
                        uint64_t elapsed_ns);

/* How long the host is known to have been silent, as of the last round. */
uint64_t membership_silence_ns(const struct membership *membership, const struct host *host);

static inline bool rank_is_gone(const Muster__RankState *rank)
{
    return rank->state == MUSTER__SEAT__STATE__DEAD || rank->state == MUSTER__SEAT__STATE__LEFT;
}

/* Whether no generation after `done` can get a share from that host. Its silence says nothing. */
bool host_is_finished(const Muster__HostState *state, uint64_t done);

/* Copies what a view says of its ranks into the segment. */
void host_state_to_segment(const Muster__HostState *state, const struct segment *s,
                           uint64_t max_skew_ns);

/* Notes in the segment that the ranks in the store's bit string have arrived at a generation. */
void arrivals_to_segment(const struct segment *s, uint64_t generation, const char *bits,
                         size_t length);

/* The host's clock minus the store's, if that is surely more than the bound. Otherwise 0. */
int64_t host_skew_ns(const Muster__HostState *state, uint64_t max_skew_ns);

#endif
