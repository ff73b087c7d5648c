/* How a barrier spans hosts. docs/reference/hosts.md has the same for users.
 *
 * On each host the barrier's segment has one extra seat, which the daemon's *proxy* holds. To the
 * local ranks the proxy is one more rank, and it arrives only once all other hosts have. The
 * proxies meet in the *store*, a Valkey or Redis server that runs the Lua scripts of this folder. A
 * proxy:
 *
 *   1. joins a *group*: the proxies of one run of the barrier, one from each host (group.c);
 *   2. sends *heartbeats*, which write its *host state* and read the others' (heartbeat.c);
 *   3. learns from those states the *membership*: which proxy has which ranks (membership.c);
 *   4. for each generation, submits a *partial result* once its own ranks have arrived, and arrives
 *      in its seat when the store has merged those of all hosts (proxy.c);
 *   5. breaks the barrier if a remote rank, a host or the store fails (failures.c).
 *
 * Hosts also ask each other for status and marks (messages.c). Those messages never release a wait
 * at the barrier. A *reply* comes from the store, and an *answer* from another host.
 *
 * Everything but the proxy's thread runs on the loop. */
#ifndef DAEMON_CLUSTER_INTERNAL_H
#define DAEMON_CLUSTER_INTERNAL_H

#include <linux/futex.h>
#include <semaphore.h>
#include <sys/param.h>

#include "common/util/spin.h"
#include "daemon/cluster/partial.h"
#include "daemon/cluster/store.h"
#include "daemon/core/core.h"

#define PROXY_NAME_SIZE (2 * 16 + 2)
#define PROXY_KEY_SIZE 192
/* How long a barrier's keys in the store outlast its last heartbeat. */
#define PROXY_KEEP_MS 600000
#define PROXY_SUSPECTS 2 /* Must equal SUSPECTS in heartbeat.lua. */
#define RANKS_TEXT_SIZE (6 * LIMIT_SEATS + 1)

/* What the current status refresh still needs from one host. See status.c. */
enum host_refresh {
    REFRESH_DONE,
    REFRESH_TO_ASK,
    REFRESH_ASKED,
    REFRESH_FROM_STORE /* No usable answer has come, so a heartbeat is to read the host's state. */
};

/* One host of the barrier, as this proxy knows it. */
struct host {
    uint64_t proxy_id;
    Muster__HostState *state; /* The newest that a heartbeat has read. Decisions use only this. */
    uint64_t read_ns;         /* When that state was first read. */
    /* A newer state that the host gave in answer to a request, or NULL. It is only for display. */
    Muster__HostState *answered_state;
    enum host_refresh refresh;
    uint64_t asked_ns;       /* When the current refresh asked this host. */
    uint64_t mark_answer_ns; /* The uptime at the host's last answer about a mark. */
    bool clock_is_logged;    /* The log has said that the host's clock is off. */

    /* The last membership.round in which the host was a suspect, the number of its newest heartbeat
     * at that time, and how long it had been silent. See membership_suspect(). */
    uint64_t suspected_in, suspected_beat, silent_ns;
};

/* The hosts of the barrier, including this one. */
struct membership {
    /* 0 until every rank's host is known. Then it is a hash of those hosts' proxy ids, and never
     * changes. Partial results are merged under a key that holds this id, so only proxies that
     * agree on the whole membership ever count towards one release. */
    uint64_t id;
    uint32_t count;
    struct host *host; /* The array only grows, so a host keeps its index. */
    uint32_t job_ranks;
    uint16_t *host_plus_one; /* By rank: its host's index plus one, or 0 if that is unknown. */
    uint64_t round;          /* Counts the heartbeat replies that named suspects. */
};

/* The thread that holds the proxy's seat and watches this host's arrivals. When the thread ends,
 * as it does with the daemon, the ranks wait for a new daemon. */
struct proxy_thread {
    const struct segment *segment;
    /* Wakes the loop when all local ranks have arrived, or a rank starts a mark lookup. */
    uv_async_t *signal;
    pthread_t handle;
    struct robust_list_head robust_head;
    struct robust_list robust_entry;
    bool is_running;
    sem_t is_seated;
    bool must_stop; /* Atomic: the loop sets it, and the thread reads it. */

    pthread_mutex_t lock; /* Guards the fields below. */
    bool is_paused;       /* The loop polls the segment itself, so ranks need wake nobody. */
    pthread_cond_t unpaused;
    uint64_t generation;     /* The newest generation at which all local ranks have arrived. */
    struct partial partial;  /* This host's partial result for that generation. */
    struct seat_set members; /* The seats whose ranks have not dropped. */
};

struct heartbeat {
    bool is_out;            /* A heartbeat has been sent, and its reply is still to come. */
    bool is_requested;      /* Send the next heartbeat at once, without waiting out the period. */
    uint64_t count;         /* The number of the last heartbeat that was sent. */
    uint64_t replied_count; /* The number of the last heartbeat that got a reply. */
    /* The number of the last heartbeat after which no changed host state was left to read. */
    uint64_t caught_up_count;
    uint64_t sent_done; /* The proxy's `done` when the last heartbeat was sent. */
    /* proxy_digest() as of the last heartbeat sent, and as of the last heartbeat that the store is
     * known to have. */
    uint64_t digest_sent, digest_stored;
    uint64_t cursor; /* How far this proxy has read the store's list of changed host states. */
    bool store_has_verdict;
    bool owes_host_list;   /* The store has asked this proxy for the names of all hosts. */
    uint32_t next_laggard; /* The index of the host at which laggards_name() goes on. */
    /* The names of finished hosts, which the next heartbeat removes from the store's suspects. */
    char finished[PROXY_SUSPECTS * PROXY_NAME_SIZE + 1];
};

struct spin {
    uint64_t until_ns; /* 0: the loop does not spin for this proxy. */
    struct spin_backoff backoff;
    bool knows_cores, has_core;
};

/* A round of asking all other hosts where their ranks stand. */
struct refresh {
    uint64_t started_ns; /* Also serves as the id of the refresh's requests. */
    uint64_t waited_ns;  /* When a client was last told to wait for the refresh. */
    /* The refresh is not over until heartbeat.caught_up_count has reached this number. */
    uint64_t beat;
};

/* A proxy from a state file has a blank segment and no thread until a rank hands the real one back.
 * See restart.c. */
enum proxy_origin {
    PROXY_LIVE,
    PROXY_RECOVERING, /* It waits for its segment, and does nothing. */
    PROXY_ORPHANED    /* Its segment is gone. It only tells other hosts that its daemon ended. */
};

struct proxy {
    TAILQ_ENTRY(proxy) link;
    struct cluster *cluster;
    struct store *store;
    struct segment segment; /* A mapping of its own, since a proxy can outlive its barrier. */
    struct proxy_thread thread;
    struct spin spin;
    struct membership membership;
    struct proxy_identity identity;
    enum proxy_origin origin;
    uint64_t saved_ns;    /* When the identity was last written to its state file. */
    uint64_t detached_ns; /* When the barrier was freed on this host, or 0. */

    char name[PROXY_NAME_SIZE];       /* See proxy_name(). */
    char pending_key[PROXY_KEY_SIZE]; /* The key of the groups that still lack hosts. */
    char group_key[PROXY_KEY_SIZE];   /* Empty until the proxy has joined a group. */
    char merge_key[PROXY_KEY_SIZE];   /* Where step.lua merges, and its channel. */

    uint64_t done;                /* The last generation whose result this proxy has. */
    struct packed_partial result; /* The result of generation `done`. */
    /* This host's partial result for done + 1. Empty until all local ranks have arrived there. */
    struct packed_partial partial;
    bool is_submitted;     /* `partial` has been sent to the store. */
    bool stays;            /* Some local rank is still a member after generation done + 1. */
    uint64_t active_hosts; /* How many hosts take part in done + 1. 0: this host must not submit. */
    /* The newest split for which this host had a partial result, and for which it lacked words. */
    uint64_t split_generation, lacked_words_at;

    unsigned calls_out; /* Script calls that await a reply. Their callbacks use the proxy. */
    uint64_t sent_ns, sent_wall_ns; /* When the last join or heartbeat was sent. */
    /* When the store last replied to a join or a heartbeat. */
    uint64_t replied_ns, replied_uptime_ms;
    int64_t clock_offset_ns; /* This host's clock minus the store's, as that reply showed. */
    uint64_t clock_error_ns; /* Half of that reply's round trip, which bounds the offset's error. */
    struct heartbeat heartbeat;
    struct departure first_remote_loss; /* The first rank of another host that ended badly. */
    struct refresh refresh;

    /* marks.c */
    LIST_HEAD(, search) searches;
    void *searches_by_key; /* A tsearch() tree of the same searches. */
    uint32_t lookups_seen; /* mark_lookups_started() at the last pass over the ranks' lookups. */
    uint32_t next_lookup;  /* The index at which the next pass begins. */
    /* Mark queries: how many were ever sent, and how many still await an answer. */
    uint64_t queries_sent, queries_out;
    uint64_t mark_answer_ns; /* The uptime when a query was last answered, or all were given up. */
    LIST_HEAD(, subscription) subscriptions;
};

#define PART_TASKS 256
#define CANVASS_PAUSE_SLOTS 64

/* Another host's request for the Part of one local incarnation. */
struct part_task {
    uint64_t id;            /* The id of the request. */
    Muster__Canvass *asked; /* Owned. */
    uint64_t incarnation;
    uint64_t received_ns;
};

/* Answers other hosts' requests for parts, one at a time. */
struct responder {
    struct part_task tasks[PART_TASKS]; /* A ring, of which the first task is being answered. */
    size_t first, count;
    uint8_t *part; /* The first task's packed Part, or NULL. */
    size_t size, sent;
    uv_timer_t timer;       /* Starts the next task. */
    uint64_t rest_until_ns; /* No task starts before this time. */
};

struct cluster {
    struct core *core;
    struct config_store config; /* A copy, with host_name filled in. */
    struct store store;
    struct private_store *private_store; /* NULL unless the store is one. */
    TAILQ_HEAD(, proxy) proxies;         /* Oldest first. */
    uv_timer_t timer;                    /* Polls the proxies, while there are any. */
    uv_async_t wakeup; /* Has the loop serve the proxies at once. Any thread may send it. */
    uv_idle_t spinner;
    uv_timer_t linger; /* Keeps the store connected after the last proxy has gone. */
    uint64_t linger_until_ns;
    uint64_t time_sent_ns, time_sent_wall_ns; /* When the store was last asked for its time. */
    bool awaits_time;
    unsigned subscription_count; /* The mark subscriptions of all proxies together. */
    LIST_HEAD(, canvass) canvasses;
    /* When each user last asked for parts, indexed by uid % CANVASS_PAUSE_SLOTS. */
    uint64_t canvass_sent_ns[CANVASS_PAUSE_SLOTS];
    struct responder responder;
};

/* The *period*, which is the time between heartbeats: 200 ms by default. With a short lost_after it
 * shrinks, so that at least 25 heartbeats fit into lost_after. With a long one it grows, to spare
 * the store. */
static inline uint64_t proxy_period_ns(const struct proxy *proxy)
{
    uint64_t lost_after_ns = proxy->store->config->lost_after_ms * NS_PER_MS;
    return MIN(lost_after_ns / 25, MAX(lost_after_ns / 150, 200 * NS_PER_MS));
}

static inline bool proxy_is_past_lost_after(const struct proxy *proxy, uint64_t silence_ns)
{
    return silence_ns > proxy->store->config->lost_after_ms * NS_PER_MS;
}

/* Whether the store has not replied for lost_after. This uses the uptime, so that a pause of the
 * daemon is not blamed on the store. One period is taken off, since a healthy store is silent for
 * that long between heartbeats. */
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

/* Asks for a heartbeat on the loop's next turn, without waiting out the period. */
static inline void proxy_request_heartbeat(struct proxy *proxy)
{
    proxy->heartbeat.is_requested = true;
    uv_async_send(&proxy->cluster->wakeup);
}

/* membership.c */

/* False: out of memory. */
bool membership_init(struct membership *membership, uint32_t job_ranks);
void membership_finish(struct membership *membership);

/* What the store calls a proxy: "DAEMON_ID.PROXY_ID" in hex. Returns name. */
char *proxy_name(uint64_t daemon_id, uint64_t proxy_id, char name[PROXY_NAME_SIZE]);
uint64_t proxy_id_of_name(const char *name);

/* These return NULL for an unknown host or rank. The pointer lasts only until membership_update(),
 * which may move the hosts in memory. */
struct host *membership_find(const struct membership *membership, uint64_t proxy_id);
struct host *membership_host_of(const struct membership *membership, rank_id rank);

/* Takes in a packed HostState from the store, and returns its host. Returns NULL if the state is
 * malformed, is no newer than the known one, or is of a host outside a complete membership. */
struct host *membership_update(struct membership *membership, const void *packed, size_t length);

/* Takes over the state that a host gave in an answer. Frees it and returns false if it is older
 * than the known state, or shows that a rank has since opened, dropped, stopped or gone. Only
 * heartbeats may bring such a change, so that a status never shows a change that this proxy has not
 * acted on. */
bool host_take_answer(struct host *host, Muster__HostState *state);

static inline const Muster__HostState *host_newest_state(const struct host *host)
{
    return host->answered_state ? host->answered_state : host->state;
}

/* Sets the membership's id if every rank now has a host. Returns what the hosts disagree on, if
 * they cannot form one barrier. Otherwise NULL. */
const char *membership_complete(struct membership *membership, const struct segment_shape *shape);

/* Records that the host is a *suspect* in this round: one of the hosts whose last heartbeat is the
 * oldest in the store. elapsed_ns is added to the host's silence if it was also a suspect in the
 * round before, and has sent no heartbeat since. Otherwise its silence starts again at 0. */
void membership_suspect(const struct membership *membership, struct host *host,
                        uint64_t elapsed_ns);

/* How long the host is known to have been silent. 0 unless it was a suspect in the last round. */
uint64_t membership_silence_ns(const struct membership *membership, const struct host *host);

static inline bool rank_is_gone(const Muster__RankState *rank)
{
    return rank->state == MUSTER__SEAT__STATE__DEAD || rank->state == MUSTER__SEAT__STATE__LEFT;
}

bool host_has_live_rank(const Muster__HostState *state);
bool host_has_dropped(const Muster__HostState *state); /* With all of its ranks. */

/* Whether all the host's ranks have dropped or gone without arriving beyond generation `done`. Such
 * a host submits nothing more, so its silence is no failure. */
bool host_is_finished(const Muster__HostState *state, uint64_t done);

/* The host's clock minus the store's, if the difference exceeds max_skew_ns even allowing for the
 * error of measurement. Otherwise 0. */
int64_t host_skew_ns(const Muster__HostState *state, uint64_t max_skew_ns);

/* Copies where a host's ranks stand into the segment. Local ranks and reports read the copy to name
 * who is missing. No wait passes because of it. */
void host_state_to_segment(const Muster__HostState *state, const struct segment *s,
                           uint64_t max_skew_ns);

/* Copies every rank's word for the split at a generation into the segment. False while the state of
 * some host is from before that split. */
bool split_words_to_segment(const struct membership *membership, const struct segment *s,
                            uint64_t generation);

/* Records in the segment that ranks have arrived at a generation. `bits` is a Redis bitmap by rank.
 */
void arrivals_to_segment(const struct segment *s, uint64_t generation, const char *bits,
                         size_t length);

/* host_state.c */

/* This host's HostState, with everything that the message points to. */
struct own_state {
    Muster__HostState message;
    Muster__RankState *ranks[LIMIT_SEATS];
    struct own_rank {
        Muster__RankState message;
        Muster__Arrival last_seen;
        Muster__SplitWord split[2], *splits[2];
        struct segment_site site;
        char bad_end[SEGMENT_END_TEXT_SIZE];
    } seat[LIMIT_SEATS];
};

void own_state_fill(const struct proxy *proxy, uint64_t beat, struct own_state *out);

/* A number that changes when a local rank opens or goes, or the barrier breaks. Other hosts must
 * hear of those at once. Also sets identity.alive_ns if a local rank is alive. */
uint64_t proxy_digest(struct proxy *proxy);

/* How long ago a local rank was last seen alive. 0 if one is alive now. */
uint64_t proxy_deserted_for_ms(struct proxy *proxy);

/* The age of the process that opened the barrier first on this host. */
uint64_t proxy_opener_age_ms(const struct proxy *proxy);

/* The local ranks that have opened so far, as in "0 2 ". Returns text. */
char *proxy_ranks_text(const struct proxy *proxy, char text[RANKS_TEXT_SIZE]);

/* failures.c */

#define PACKED_VERDICT_SIZE (SEGMENT_CAUSE_TEXT_SIZE + LIMIT_REASON + 3 * LIMIT_RANKS + 64)

/* Breaks the barrier at the first generation that has no result, unless it is broken already. */
__attribute__((format(printf, 3, 4))) void proxy_fail(const struct proxy *proxy, muster_code code,
                                                      const char *cause, ...);

/* Breaks the barrier for a result which shows that ranks gave different labels or calls. */
void proxy_fail_on_mismatch(const struct proxy *proxy, const struct partial *result);

/* Breaks the barrier if a local rank waits for a rank that is gone, or for a host that has been
 * silent for lost_after. Call it only after taking the result from a heartbeat's reply, so that a
 * generation at which all had arrived still passes. */
void proxy_check_hosts(const struct proxy *proxy);

/* Starts a suspect's silence afresh while all local ranks are stopped. In a suspended job, no rank
 * can hand its barrier to a restarted daemon. */
void proxy_excuse_if_suspended(const struct proxy *proxy, struct host *suspect);

/* Breaks the barrier if a split has found that one of its ranks will never open it. */
void proxy_check_absent(const struct proxy *proxy);

/* Breaks the barrier if a local rank waits, and the store has been silent for lost_after. */
void proxy_check_store(const struct proxy *proxy);

/* Packs this host's verdict for the other hosts. Returns its length, or 0 if there is none. */
size_t proxy_export_verdict(const struct proxy *proxy, uint8_t packed[PACKED_VERDICT_SIZE]);

/* Makes another host's verdict this host's, unless the barrier is broken here already. */
void proxy_import_verdict(const struct proxy *proxy, const void *packed, size_t length);

/* proxy_thread.c */

/* Returns 0 once the thread holds the proxy's seat, or -errno. It watches for generation done + 1.
 */
int proxy_thread_start(struct proxy_thread *thread, const struct segment *segment, uint64_t done,
                       uv_async_t *signal);
void proxy_thread_pause(struct proxy_thread *thread, bool is_paused);
void proxy_thread_stop(struct proxy_thread *thread);

/* Copies this host's partial result for a generation. False unless all local ranks have arrived at
 * that generation. */
bool proxy_thread_partial(struct proxy_thread *thread, uint64_t generation, struct partial *out);

/* spin.c */

/* Has the loop poll for the proxy's next arrivals or result for a moment, if that is worthwhile. */
void spin_start(struct proxy *proxy);

/* proxy.c */

/* Sends this host's partial result, if all local ranks have arrived and it was not sent yet. */
void proxy_submit(struct proxy *proxy);

/* Serves what the ranks have put in the segment: arrivals, and new mark lookups. */
void proxy_poll_segment(struct proxy *proxy);

/* Arrives in the proxy's seat, which releases the local ranks. The stamp is the largest of all
 * hosts, so every host computes the same release time. */
void proxy_arrive(const struct segment *s, uint64_t generation, const struct partial *result);

/* Handles the merged result of a generation. The proxy arrives only if this host has a partial
 * result for exactly that generation. */
void proxy_take_result(struct proxy *proxy, uint64_t generation, const char *bytes, size_t size);

/* The same for what step.lua publishes: the generation in digits, a space and the result. */
void proxy_receive_result(struct proxy *proxy, const char *message, size_t size);

/* Adds step.lua's arguments, with this host's partial result. */
void proxy_step_fill(const struct proxy *proxy, struct store_call *call);

/* The callback of each of a proxy's script calls must begin with this. It returns the reply if that
 * is a list of `strings` strings and then `lists` lists. Otherwise NULL. */
const redisReply *proxy_reply(struct proxy *proxy, const redisAsyncContext *context,
                              const void *raw, size_t strings, size_t lists);
uint64_t reply_number(const redisReply *reply, size_t item);

/* Sends a join or a heartbeat, and notes the time for proxy_clock_take(). Only one such call may
 * await its reply at a time. */
bool proxy_send_timed(struct proxy *proxy, struct store_call *call, redisCallbackFn *on_reply);

/* Measures the clock offset from the reply to proxy_send_timed(). The reply has the store's time:
 * seconds at `item`, and microseconds in the next item. */
void proxy_clock_take(struct proxy *proxy, const redisReply *reply, size_t item);

/* The same for any call that was sent at these monotonic and wall times. */
struct clock_offset reply_clock_offset(const redisReply *reply, size_t item, uint64_t sent_ns,
                                       uint64_t sent_wall_ns);

/* restart.c. Each step is saved in the segment before anyone else can act on it. */

/* Writes the proxy's identity to its state file, or removes it there if no later daemon needs it.
 * `barrier` may be NULL. */
void proxy_save(struct proxy *proxy, const struct barrier *barrier);

void progress_save_group(const struct proxy *proxy);
void progress_save_membership(const struct proxy *proxy);
void progress_save_host(const struct proxy *proxy, const struct host *host);
void progress_save_result(const struct proxy *proxy);

/* Takes up the progress that an earlier daemon saved in proxy->segment. False if it makes no sense.
 */
bool progress_load(struct proxy *proxy);

/* group.c */

/* Asks the store which group the proxy belongs to, unless a call is out already. */
void group_join(struct proxy *proxy);

/* A number for the proxy's group that is the same on all its hosts. 0 before the proxy has joined.
 */
uint64_t group_id(const struct proxy *proxy);

/* Names merge_key for the complete membership, and subscribes to its results. */
void group_subscribe(struct proxy *proxy);

/* Lets the proxy submit if the membership has become complete. Breaks the barrier if the hosts
 * cannot form one barrier. */
void group_review(struct proxy *proxy);

/* Whether that host's ranks may have started after all local ranks had gone, and so belong to a
 * later run of the job. join.lua checks this too, but a join that was delayed on its way can
 * mislead the script. In this check a delay can only make the other host look younger, which errs
 * towards refusing it. */
bool group_is_younger_job(struct proxy *proxy, const struct host *host);

/* Whether a local rank is alive, and no rank has gone that the barrier needs. */
bool group_can_go_on(struct proxy *proxy);

/* Whether the local ranks have gone, and other hosts have yet to get their last arrival or word of
 * their end. */
bool group_is_owed_news(struct proxy *proxy);

/* Whether the proxy can be freed: its barrier is gone, and no other host needs anything from it. */
bool group_can_leave(struct proxy *proxy);

/* heartbeat.c */

/* Sends a heartbeat if one is due and none is out. */
void heartbeat_send(struct proxy *proxy);

/* messages.c */

/* The first byte of a published message. The scripts' own messages begin with a hex digit. */
#define MESSAGE_REQUEST '?'
#define MESSAGE_ANSWER '!'

#define ANSWER_QUEUE_KEEP_MS 10000 /* How long an answer queue outlasts its last use. */
#define PIECE_BYTES (32U << 10)
#define PIECES_AT_ONCE 64

/* These fill in from_proxy and to_proxy, and publish the message. A published message can still get
 * lost. request_send() returns false if the store is disconnected or too far behind. */
bool request_send(const struct proxy *proxy, const struct host *to, Muster__HostRequest *request);
void answer_send(const struct proxy *proxy, const struct host *to, Muster__HostAnswer *answer);

/* If request_broadcast(), answer_enqueue() or answers_dequeue() returns true, on_reply is called
 * once, and must begin with store_any_reply(). */

/* Publishes a request to every daemon, and makes the queue for its answers. */
bool request_broadcast(struct store *store, const Muster__HostRequest *request,
                       redisCallbackFn *on_reply, void *data);

/* Adds an answer to the requester's answer queue. The store replies 0 if the requester has gone, or
 * the queue's allowance is used up. */
bool answer_enqueue(struct store *store, const Muster__HostAnswer *answer,
                    redisCallbackFn *on_reply, void *data);

/* Takes answers out of the answer queue of request `id`. The store replies with a list of packed
 * answers, of about PIECE_BYTES in all. */
bool answers_dequeue(struct store *store, uint64_t id, redisCallbackFn *on_reply, void *data);

void answer_queue_delete(struct store *store, uint64_t id);

/* marks.c */

void marks_poll(struct proxy *proxy);
void mark_lookups_poll(struct proxy *proxy);
void mark_request_receive(struct proxy *proxy, const struct host *sender,
                          const Muster__HostRequest *request);
void mark_answer_receive(struct proxy *proxy, struct host *sender,
                         const Muster__HostAnswer *answer);
void marks_finish(struct proxy *proxy);

/* status.c. struct cluster_hooks describes status_refresh(). */

bool status_refresh(const struct barrier *barrier);
void state_request_receive(const struct proxy *proxy, const struct host *sender, uint64_t id);

/* Handles a host's answer to a refresh. Takes ownership of answer->state and sets it to NULL, so
 * the caller frees only the rest of the answer. */
void state_answer_receive(struct proxy *proxy, struct host *sender, Muster__HostAnswer *answer);

/* canvass.c. struct cluster_hooks describes canvass_*(). */

struct canvass *canvass_open(struct cluster *cluster, const Muster__Canvass *asked, uid_t asker,
                             struct outcome *outcome);
Muster__Pieces *canvass_collect(struct canvass *canvass);
void canvass_close(struct canvass *canvass);
void part_request_receive(struct cluster *cluster, const Muster__HostRequest *request);

/* survey.c */

/* Packs the HostStatus for a Canvass that has a Status or an Abort. The caller frees the bytes.
 * NULL: out of memory. */
uint8_t *survey_answer(struct cluster *cluster, const Muster__Canvass *asked, size_t *size);

/* private_store.c. All but the first may be called for any store. */

bool private_store_init(struct cluster *cluster); /* False: out of memory. */
const char *private_store_serve_monitor(struct cluster *cluster, const Muster__Monitor *request,
                                        Muster__Monitored *reply);

/* Tells the store whether this host's barriers can go on, if that is due. */
void private_store_tell_use(struct cluster *cluster);

/* Whether the store's error is that the first host cannot run one. */
bool private_store_is_hopeless(const struct cluster *cluster);

/* Whether this host runs the store, and barriers of other hosts can go on. On another host:
 * whether it is just telling the store that its own cannot. */
bool private_store_is_used(struct cluster *cluster);
void private_store_finish(struct cluster *cluster);

#endif
