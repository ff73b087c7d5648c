/* One barrier's dealings with the store. All of it runs on the loop.
 *
 * An envoy joins a party (party.h), learns the roster from the party's heartbeats (heartbeat.h),
 * and then submits this host's share of each generation. It arrives in its seat only with the
 * store's result. */
#ifndef DAEMON_CLUSTER_PROXY_H
#define DAEMON_CLUSTER_PROXY_H

#include <sys/param.h>

#include "common/util/clock.h"
#include "daemon/barrier.h"
#include "daemon/cluster/lookout.h"
#include "daemon/cluster/roster.h"
#include "daemon/cluster/store.h"

#define PROXY_KEY_SIZE 192
#define PROXY_KEEP_MS 600000 /* How long keys outlast the last heartbeat. */
#define PROXY_SUSPECTS 2     /* As in heartbeat.lua. */

/* Which incarnation an envoy stands for, and who is in it. It is also written to disk. */
struct identity {
    uint64_t proxy_id;
    uid_t uid;
    uint64_t timeout_ms;
    uint64_t admitted_ns;
    uint64_t alive_ns;          /* When a rank was last seen alive. */
    uint64_t opener_started_ns; /* By CLOCK_BOOTTIME. Other times are monotonic. */
    char key_prefix[64];        /* What all its keys begin with. */
    struct seat_set seated;
    rank_id rank[LIMIT_SEATS]; /* Of those seats. */
    struct process holder[LIMIT_SEATS];
};

/* Only heartbeat.c writes this, but for is_poked. */
struct heartbeat {
    bool is_out, is_requested;
    uint64_t count, replied_count;
    uint64_t sent_done;
    uint64_t digest_sent, digest_stored; /* Digests of what cannot wait for the next heartbeat. */
    uint64_t cursor;                     /* Up to where the party's news has been read. */
    bool store_has_verdict, owes_host_list;
    uint32_t next_laggard;
    char finished[PROXY_SUSPECTS * PROXY_NAME_SIZE + 1];
    uint64_t survey_asked_ns, surveyed_ns; /* The first is 0 unless one is under way. */
    bool survey_has_begun;
};

struct proxy {
    TAILQ_ENTRY(proxy) link;
    struct store *store;
    struct segment segment; /* A mapping of its own, since it outlives the barrier. */
    struct proxy_thread thread;
    struct membership membership;
    struct identity identity;
    char name[PROXY_NAME_SIZE];
    char pending_key[PROXY_KEY_SIZE];
    char group_key[PROXY_KEY_SIZE]; /* Empty until it has joined. */
    char generation_key[PROXY_KEY_SIZE];

    uint64_t done; /* The last generation with a result. */
    char result[PARTIAL_TEXT_SIZE];
    char partial[PARTIAL_TEXT_SIZE]; /* Of the next one. Empty until this host has completed it. */
    bool is_submitted, stays;
    uint64_t active_hosts; /* That take part in the next one. */

    /* Waits for marks: this host's (seeker.h), and those of other hosts (finder.h). */
    LIST_HEAD(, search) searches;
    void *searches_by_key; /* For tsearch(). */
    uint32_t lookups_seen, next_lookup;
    uint64_t queries_sent, queries_out;
    uint64_t mark_answer_ns; /* When a query was last answered, or all were given up. */
    LIST_HEAD(, subscription) subscriptions;

    unsigned calls_out;
    uint64_t sent_ns, sent_wall_ns; /* Of the last join or heartbeat. */
    struct heartbeat heartbeat;
    bool is_announced;
    struct departure first_remote_loss; /* The first rank of another host that did not end well. */
    uint64_t replied_ns, replied_uptime_ms, detached_ns;
    uint64_t noted_ns; /* Not 0: its origin is on disk. */
    int64_t clock_offset_ns;
    uint64_t clock_error_ns;
};

/* The time between heartbeats: 200 ms by default. A long lost_after spares the store, and a short
 * one needs enough heartbeats to go by. */
static inline uint64_t proxy_period_ns(const struct proxy *proxy)
{
    uint64_t lost_after_ns = proxy->store->config->lost_after_ms * NS_PER_MS;
    return MIN(lost_after_ns / 25, MAX(lost_after_ns / 150, 200 * NS_PER_MS));
}

static inline bool proxy_is_past_lost_after(const struct proxy *proxy, uint64_t silence_ns)
{
    return silence_ns > proxy->store->config->lost_after_ms * NS_PER_MS;
}

/* The daemon's own pause is no silence of the store's. The last answer may be a period older than
 * the silence. */
static inline bool proxy_has_lost_store(const struct proxy *proxy)
{
    uint64_t since_ns = (uptime_ms() - proxy->replied_uptime_ms) * NS_PER_MS;
    return proxy_is_past_lost_after(proxy, since_ns - MIN(since_ns, proxy_period_ns(proxy)));
}

static inline void proxy_record_reply(struct proxy *proxy)
{
    proxy->replied_ns = clock_monotonic_ns();
    proxy->replied_uptime_ms = uptime_ms();
}

/* Has a heartbeat sent once the loop is free. */
static inline void proxy_request_heartbeat(struct proxy *proxy)
{
    proxy->heartbeat.is_requested = true;
    uv_async_send(proxy->thread.signal);
}

/* Sends this host's share, if it is complete and was not sent yet. */
void proxy_submit(struct proxy *proxy);

/* What the store published: a roster's id, a generation and its result. */
void proxy_receive_result(struct proxy *proxy, const char *message);

/* Starts a call of step.lua, with the share and the last result. */
void proxy_step_fill(const struct proxy *proxy, struct store_call *call);

/* Begins the callback of any script. NULL unless the answer is that many strings, and then that
 * many lists. */
const redisReply *proxy_reply(struct proxy *proxy, const redisAsyncContext *context,
                              const void *raw, size_t strings, size_t lists);
uint64_t reply_number(const redisReply *reply, size_t part);

/* What every answer of step.lua starts with. */
enum step_part {
    STEP_DONE,
    STEP_RESULT,
    STEP_PARTS
};

/* Takes in those parts. */
void proxy_step_take(struct proxy *proxy, const redisReply *reply);

/* For calls that give the store's time, in two parts of the answer. One is out at a time. */
bool proxy_send_timed(struct proxy *proxy, struct store_call *call, redisCallbackFn *on_reply);
void proxy_clock_take(struct proxy *proxy, const redisReply *reply, size_t part);

#endif
