/* One barrier's dealings with the store. All of it runs on the loop.
 *
 * An envoy joins a party (party.h), learns the roster from the party's heartbeats (heartbeat.h),
 * and then submits this host's share of each generation. It arrives in its seat only with the
 * store's result. */
#ifndef DAEMON_CLUSTER_ENVOY_H
#define DAEMON_CLUSTER_ENVOY_H

#include <sys/param.h>

#include "common/util/clock.h"
#include "daemon/barrier.h"
#include "daemon/cluster/lookout.h"
#include "daemon/cluster/roster.h"
#include "daemon/cluster/store.h"

#define ENVOY_KEY_SIZE 192
#define ENVOY_KEEP_MS 600000 /* How long keys outlast the last heartbeat. */
#define ENVOY_SUSPECTS 2     /* As in heartbeat.lua. */

/* Which incarnation an envoy stands for, and who is in it. It is also written to disk. */
struct origin {
    uint64_t token;
    uid_t uid;
    uint64_t timeout_ms;
    uint64_t admitted_ns;
    uint64_t alive_ns;          /* When a rank was last seen alive. */
    uint64_t opener_started_ns; /* By CLOCK_BOOTTIME. Other times are monotonic. */
    char tag[64];               /* What all its keys begin with. */
    struct seat_set seated;
    uint32_t job_rank[LIMIT_SEATS]; /* Of those seats. */
    struct process holder[LIMIT_SEATS];
};

/* Only heartbeat.c writes this, but for is_poked. */
struct heartbeat {
    bool is_out, is_poked;
    uint64_t count, answered_count;
    uint64_t sent_done;
    uint64_t news_sent, news_stored; /* Digests of what cannot wait for the next heartbeat. */
    uint64_t cursor;                 /* Up to where the party's news has been read. */
    bool store_has_verdict, owes_roll;
    uint32_t next_laggard;
    char spent[ENVOY_SUSPECTS * ROSTER_NAME_SIZE + 1];
    uint64_t survey_asked_ns, surveyed_ns; /* The first is 0 unless one is under way. */
    bool survey_has_begun;
};

struct envoy {
    TAILQ_ENTRY(envoy) link;
    struct store *store;
    struct segment segment; /* A mapping of its own, since it outlives the barrier. */
    struct lookout lookout;
    struct roster roster;
    struct origin origin;
    char me[ROSTER_NAME_SIZE];
    char lobby[ENVOY_KEY_SIZE];
    char views[ENVOY_KEY_SIZE]; /* Empty until it has joined. */
    char run[ENVOY_KEY_SIZE];

    uint64_t done; /* The last generation with a result. */
    char result[SHARE_TEXT_SIZE];
    char share[SHARE_TEXT_SIZE]; /* Of the next one. Empty until this host has completed it. */
    bool is_submitted, stays;
    uint64_t hosts; /* That take part in the next one. */

    /* Waits for marks: this host's (seeker.h), and those of other hosts (finder.h). */
    LIST_HEAD(, quest) quests;
    void *quests_by_key; /* For tsearch(). */
    uint32_t tickets_seen, next_ticket;
    uint64_t queries_sent, queries_out;
    uint64_t found_ns; /* When a query was last answered, or all were given up. */
    LIST_HEAD(, vigil) vigils;

    unsigned calls_out;
    uint64_t sent_ns, sent_wall_ns; /* Of the last join or heartbeat. */
    struct heartbeat heartbeat;
    bool was_heard;
    struct departure first_far_loss; /* The first rank of another host that did not end well. */
    uint64_t answered_ns, answered_uptime_ms, dismissed_ns;
    uint64_t noted_ns; /* Not 0: its origin is on disk. */
    int64_t clock_offset_ns;
    uint64_t clock_error_ns;
};

/* The time between heartbeats: 200 ms by default. A long lost_after spares the store, and a short
 * one needs enough heartbeats to go by. */
static inline uint64_t envoy_period_ns(const struct envoy *envoy)
{
    uint64_t lost_after_ns = envoy->store->config->lost_after_ms * NS_PER_MS;
    return MIN(lost_after_ns / 25, MAX(lost_after_ns / 150, 200 * NS_PER_MS));
}

static inline bool envoy_finds_too_long(const struct envoy *envoy, uint64_t silence_ns)
{
    return silence_ns > envoy->store->config->lost_after_ms * NS_PER_MS;
}

/* The daemon's own pause is no silence of the store's. The last answer may be a period older than
 * the silence. */
static inline bool envoy_has_lost_store(const struct envoy *envoy)
{
    uint64_t since_ns = (uptime_ms() - envoy->answered_uptime_ms) * NS_PER_MS;
    return envoy_finds_too_long(envoy, since_ns - MIN(since_ns, envoy_period_ns(envoy)));
}

static inline void envoy_note_answer(struct envoy *envoy)
{
    envoy->answered_ns = clock_monotonic_ns();
    envoy->answered_uptime_ms = uptime_ms();
}

/* Has a heartbeat sent once the loop is free. */
static inline void envoy_poke(struct envoy *envoy)
{
    envoy->heartbeat.is_poked = true;
    uv_async_send(envoy->lookout.signal);
}

/* Sends this host's share, if it is complete and was not sent yet. */
void envoy_submit(struct envoy *envoy);

/* What the store published: a roster's id, a generation and its result. */
void envoy_hear_result(struct envoy *envoy, const char *news);

/* Starts a call of step.lua, with the share and the last result. */
void envoy_step_fill(const struct envoy *envoy, struct store_call *call);

/* Begins the callback of any script. NULL unless the answer is that many strings, and then that
 * many lists. */
const redisReply *envoy_answer(struct envoy *envoy, const redisAsyncContext *context,
                               const void *reply, size_t strings, size_t lists);
uint64_t envoy_answer_number(const redisReply *answer, size_t part);

/* What every answer of step.lua starts with. */
enum step_part {
    STEP_DONE,
    STEP_RESULT,
    STEP_PARTS
};

/* Takes in those parts. */
void envoy_step_take(struct envoy *envoy, const redisReply *answer);

/* For calls that give the store's time, in two parts of the answer. One is out at a time. */
bool envoy_send_timed(struct envoy *envoy, struct store_call *call, redisCallbackFn *on_answer);
void envoy_clock_take(struct envoy *envoy, const redisReply *answer, size_t part);

#endif
