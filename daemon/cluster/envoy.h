/* One barrier's dealings with the store. All of it runs on the loop.
 *
 * An envoy joins a party, learns the roster from the party's heartbeats, and then submits this
 * host's share of each generation. It arrives in its seat only with the store's result. */
#ifndef DAEMON_CLUSTER_ENVOY_H
#define DAEMON_CLUSTER_ENVOY_H

#include "daemon/barrier.h"
#include "daemon/cluster/lookout.h"
#include "daemon/cluster/roster.h"
#include "daemon/cluster/store.h"

#define ENVOY_KEY_SIZE 192

struct envoy {
    TAILQ_ENTRY(envoy) link;
    struct store *store;
    struct segment segment; /* A mapping of its own, since it outlives the barrier. */
    struct lookout lookout;
    struct roster roster;
    uid_t uid;
    uint64_t token;
    uint64_t timeout_ms;
    uint64_t opener_started_ns; /* By CLOCK_BOOTTIME. Other times are monotonic. */
    char me[40];                /* The daemon's id and the token. */
    char tag[64];               /* What all its keys begin with. */
    char lobby[ENVOY_KEY_SIZE];
    char views[ENVOY_KEY_SIZE]; /* Empty until it has joined. */
    char run[ENVOY_KEY_SIZE];
    struct rank_set seated;
    uint32_t job_rank[LIMIT_RANKS]; /* Of those seats. */
    struct process holder[LIMIT_RANKS];

    uint64_t done; /* The last generation with a result. */
    char result[SHARE_TEXT_SIZE];
    char share[SHARE_TEXT_SIZE]; /* Of the next one. Empty until this host has completed it. */
    bool is_submitted, stays;
    uint64_t hosts; /* That take part in the next one. */

    unsigned calls_out;
    bool is_beating, is_poked, was_heard;
    uint64_t beats, beat_ns, beat_wall_ns;
    uint64_t news_sent, news_stored; /* Digests of what cannot wait for the next heartbeat. */
    uint64_t answered_ns, alive_ns, dismissed_ns;
    int64_t clock_offset_ns;
    uint64_t clock_error_ns;
};

/* The time between heartbeats. */
static inline uint64_t envoy_period_ns(const struct envoy *envoy)
{
    return envoy->store->config->lost_after_ms * 1000000 / 25;
}

void envoy_join(struct envoy *envoy);

/* Sends this host's share, if it is complete and was not sent yet. */
void envoy_submit(struct envoy *envoy);

/* Sends a heartbeat, if one is due. */
void envoy_beat(struct envoy *envoy);

/* What the store published for this envoy: a roster's id, a generation and its result, or nothing
 * for "ask me". */
void envoy_hear(struct envoy *envoy, const char *news);

/* Whether it has been dismissed, and has nothing more to do. */
bool envoy_is_finished(struct envoy *envoy);

#endif
