/* The inner header of daemon/cluster/. */
#ifndef DAEMON_CLUSTER_INTERNAL_H
#define DAEMON_CLUSTER_INTERNAL_H

#include <linux/futex.h>
#include <semaphore.h>
#include <sys/param.h>
#include <uv.h>

#include "common/ipc/socket.h"
#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/cluster/partial.h"
#include "daemon/cluster/store.h"
#include "daemon/core/core.h"
#include "proto/muster.pb-c.h"

/* The thread that holds the envoy's seat and watches this host's arrivals. When it ends, or the
 * daemon does, the ranks see that seat as dead. */

struct proxy_thread {
    const struct segment *segment;
    uv_async_t *signal;
    pthread_t handle;
    struct robust_list_head robust_head;
    struct robust_list robust_entry;
    sem_t is_seated;
    bool must_stop; /* Atomic. */

    pthread_mutex_t lock;    /* For the rest. */
    uint64_t generation;     /* The newest at which all of this host's members have arrived, */
    struct partial partial;  /* what they brought, */
    struct seat_set members; /* and who of them goes on. */
};

/* Sends `signal` whenever this host completes a generation, or a rank draws a ticket. Returns 0 or
 * -errno. */
int proxy_thread_start(struct proxy_thread *thread, const struct segment *segment,
                       uv_async_t *signal);
void proxy_thread_stop(struct proxy_thread *thread);

/* False unless this host has completed that generation. */
bool proxy_thread_partial(struct proxy_thread *thread, uint64_t generation, struct partial *out);

/* The hosts of one barrier, as their heartbeats tell. Every change in kind of a host's view is read
 * here: ranks that open, drop, stop or go. Where its ranks stand is read only now and then. */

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

/* One barrier's dealings with the store. All of it runs on the loop.
 *
 * An envoy joins a party (party.h), learns the roster from the party's heartbeats (heartbeat.h),
 * and then submits this host's share of each generation. It arrives in its seat only with the
 * store's result. */

#define PROXY_KEY_SIZE 192
#define PROXY_KEEP_MS 600000 /* How long keys outlast the last heartbeat. */
#define PROXY_SUSPECTS 2     /* As in heartbeat.lua. */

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
    struct cluster *cluster;
    struct store *store;
    struct segment segment; /* A mapping of its own, since it outlives the barrier. */
    struct proxy_thread thread;
    struct membership membership;
    struct proxy_identity identity;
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
    uint64_t saved_ns;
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

/* What this host tells the others about its ranks. */

#define RANKS_TEXT_SIZE (6 * LIMIT_SEATS + 1)

struct own_state {
    uint8_t *packed; /* The caller frees it. */
    size_t length;
    uint64_t version; /* Changes with all that every host must learn, and not with each arrival. */
    size_t opened;
    bool is_finished;
    char arrivals[RANKS_TEXT_SIZE]; /* The ranks that are past the last result. */
};

/* False: out of memory. */
bool own_state_pack(const struct proxy *proxy, uint64_t beat, struct own_state *out);

/* Notes whether a rank lives, and gives a number that changes when one comes or goes, or with the
 * verdict. */
uint64_t proxy_digest(struct proxy *proxy);

/* 0 if a rank is alive. */
uint64_t proxy_deserted_for_ms(struct proxy *proxy);

uint64_t proxy_opener_age_ms(const struct proxy *proxy);

/* The ranks that have opened so far, as in "0 2 ". Returns text. */
char *proxy_ranks_text(const struct proxy *proxy, char text[RANKS_TEXT_SIZE]);

/* Verdicts that come from, or go to, the other hosts. */

#define PACKED_VERDICT_SIZE (SEGMENT_CAUSE_TEXT_SIZE + LIMIT_REASON + 3 * LIMIT_RANKS + 64)

/* Breaks the barrier at the generation that has no result yet, unless it is broken. */
__attribute__((format(printf, 3, 4))) void proxy_fail(const struct proxy *proxy, muster_code code,
                                                      const char *cause, ...);

/* For a result with two labels. */
void proxy_fail_on_mismatch(const struct proxy *proxy, const struct partial *result);

/* Breaks the barrier if a rank here waits for one that is gone, or for a host that is silent. Only
 * right after a heartbeat's answer, which has brought any result first. */
void proxy_check_hosts(const struct proxy *proxy);

/* Breaks the barrier if a rank here waits, and the store has been silent for too long. */
void proxy_check_store(const struct proxy *proxy);

/* Packs this host's verdict, and gives the length: 0 if there is none. */
size_t proxy_export_verdict(const struct proxy *proxy, uint8_t packed[PACKED_VERDICT_SIZE]);
void proxy_import_verdict(const struct proxy *proxy, const void *packed, size_t length);

/* Which incarnations on the other hosts an envoy's own belongs with. */

/* Asks the store for the party, unless that is under way. */
void group_join(struct proxy *proxy);

/* Lets the envoy submit if its roster has become complete, or breaks the barrier if it cannot. */
void group_review(struct proxy *proxy);

/* Whether that host's ranks may have started after all of this one's had gone. The store checks
 * that too, but a request that was held up can mislead it. Here a delay errs on the safe side. */
bool group_is_younger_job(struct proxy *proxy, const struct host *host);

/* Whether the envoy has been dismissed, and the other hosts need nothing more from it. */
bool group_can_leave(struct proxy *proxy);

/* An envoy's regular call, in which it writes its own view and reads a bounded number of others. */

/* Sends one, if one is due. */
void heartbeat_send(struct proxy *proxy);

/* Reads every host's view, unless that has just been done. True while it is worth waiting for. */
bool heartbeat_survey(struct proxy *proxy);

/* Queries about marks, and their answers, as one envoy sends them to another. The store only
 * passes them on, so they can get lost. A query is known by its key, which is made of all of it. */

/* What a letter's text begins with. */
#define LETTER_QUERY '?'
#define LETTER_FIND '!'

uint64_t letter_key(const struct mark_query *query);

/* False: the link is down or has no room, so try again. */
bool letter_send_query(struct proxy *proxy, const struct host *to, const struct mark_query *query);
void letter_send_find(struct proxy *proxy, const struct host *to, uint64_t key,
                      const struct mark_match *match);

/* These take what follows the first character, and give the sender. NULL: it is not of the roster,
 * or the text is no such letter. */
struct host *letter_read_query(const struct proxy *proxy, const char *text,
                               struct mark_query *query);
struct host *letter_read_find(const struct proxy *proxy, const char *text, uint64_t *key,
                              struct mark_match *match);

/* Answers other hosts' queries about the marks of this host's ranks. Each query is answered at
 * once. If the mark is still to come, it is answered again when that has changed. */

void mark_request_receive(struct proxy *proxy, const char *letter);
void mark_subscriptions_poll(struct proxy *proxy);
void finder_finish(struct proxy *proxy);

/* Serves the tickets with which this host's ranks wait for marks of other hosts. It sends each
 * query to the hosts that it is about, and again in every period, until it has the answer. */

void mark_answer_receive(struct proxy *proxy, const char *letter);
void mark_searches_poll(struct proxy *proxy);
void seeker_finish(struct proxy *proxy);

/* How one daemon asks the others for their parts of a barrier, and how they answer.
 *
 * A question is published to all daemons. Those that have a part push it, piece by piece, onto a
 * list that the asker empties. Each side has one small piece under way at a time, so a barrier's
 * own calls, which share the link, never queue behind a whole answer. */

#define QUESTION_SIGN '?' /* What it begins with, unlike other news. */
#define QUESTION_TEXT_SIZE 160
#define QUESTION_KEEP_MS 10000 /* How long its keys outlast their last use. */
#define QUESTION_PIECE_BYTES (32U << 10)

struct question {
    uint64_t id; /* Random. */
    Muster__Canvass asked;
};

void question_write(const struct question *question, char text[QUESTION_TEXT_SIZE]);
bool question_read(const char *text, struct question *out);

struct question_keys {
    char room[48];   /* How many bytes the answers may still take. Gone once nobody listens. */
    char pieces[48]; /* The list. */
};

/* A call of that script with these two keys, which it names in *keys. */
struct store_call question_call(const struct question *question, const char *script,
                                struct question_keys *keys);

/* As store_answer(), but a refusal does not cost the barriers their link. */
const redisReply *question_answer(const redisAsyncContext *context, const void *reply);

/* Answers other hosts' questions with this host's part of a barrier, open or ended. */

void respondent_start(struct store *store, struct core *core);

/* Takes any news from the store. False if it is no question. */
bool respondent_hear(const char *message);

/* A barrier has ended. Keeps the link up for as long as its part is kept. */
void respondent_linger(void);

void canvass_use(struct store *store);
struct canvass *canvass_open(struct cluster *cluster, const Muster__Canvass *asked, uid_t asker,
                             struct outcome *outcome);
Muster__Pieces *canvass_collect(struct canvass *canvass);
void canvass_close(struct canvass *canvass);

uint64_t group_id(const struct proxy *proxy);

struct cluster {
    struct core *core;
    struct config_store config;
    struct store store;
    uv_timer_t timer;
    uv_async_t wakeup;
    TAILQ_HEAD(, proxy) proxies;
    unsigned subscription_count;
};

#endif
