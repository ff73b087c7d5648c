/* The link to the store, which is Valkey or Redis. It has two connections: one for calls, and one
 * that is subscribed to the messages for this daemon. */
#ifndef DAEMON_CLUSTER_STORE_H
#define DAEMON_CLUSTER_STORE_H

#include <hiredis/async.h>
#include <uv.h>

#include "config/config.h"

/* Every key and pub/sub channel begins with this prefix, which common.lua repeats. Raise the number
 * with any change to the store's contents that an older daemon could misread: daemons with
 * different numbers share nothing. */
#define STORE_PREFIX "muster:3:"
#define STORE_CHANNEL_OF_ALL STORE_PREFIX "all" /* Every daemon subscribes to this channel. */
#define STORE_WORDS_MAX 30
#define STORE_PASSWORD_SIZE 33

struct cluster;

/* tls.c */

struct tls;

/* Keeps `config` and `host`, so both must outlive the result. NULL, with the cause logged: the TLS
 * settings cannot work. */
struct tls *tls_create(const struct config_store *config, const char *host);

/* Takes a connection's handshake a step further. Call it first when the socket becomes writable.
 * Returns the libuv event to wait for before the next call; or 0, and from then on hiredis reads
 * and writes through TLS; or -1, with the context's error set. Freeing the context also frees its
 * TLS session. */
int tls_handshake(struct tls *tls, redisContext *context);

/* store.c */

enum store_script {
    STORE_JOIN,      /* join.lua */
    STORE_STEP,      /* step.lua */
    STORE_HEARTBEAT, /* step.lua, followed by heartbeat.lua */
    STORE_SCRIPTS
};

struct store_address {
    char host[CONFIG_TEXT_SIZE];
    uint16_t port;   /* 0 for a Unix socket. */
    struct tls *tls; /* NULL without TLS. It is never freed. */
};

struct store {
    /* cluster.c sets the fields from here to on_ready. */
    uv_loop_t *loop;
    const struct config_store *config;
    uint64_t daemon_id; /* Names the channel on which this daemon gets its messages. */
    struct cluster *cluster;
    /* Gets each published message. A NUL follows its `size` bytes. */
    void (*on_message)(struct cluster *cluster, const char *message, size_t size);
    /* The same for a channel of store_subscribe(). NULL for a message: the subscription holds now.
     */
    void (*on_channel)(struct cluster *cluster, const char *channel, const char *message,
                       size_t size);
    void (*on_ready)(struct cluster *cluster); /* Called each time that the link has come up. */
    /* For a private store, else NULL. Sets `address` and `password` before each try to connect.
     * Returns NULL, or why there is no store to connect to, or "" while the store starts. */
    const char *(*locate)(struct cluster *cluster);

    struct store_address address;
    char password[STORE_PASSWORD_SIZE]; /* Only that of a private store is kept. */
    uv_getaddrinfo_t lookup;
    bool is_looking_up;
    unsigned attempts;                   /* Chooses which IP address is tried next. */
    redisAsyncContext *calls, *messages; /* The two connections. NULL while closed. */
    char sha[STORE_SCRIPTS][41];         /* The hashes by which EVALSHA names the scripts. */
    unsigned scripts_loaded;
    bool is_subscribed;
    bool may_skip_replies; /* The store lets this user call CLIENT REPLY. */
    bool has_failed;       /* The next store_poll() closes both connections. */
    unsigned replies_due;
    uint64_t progress_ns; /* Since when the link has waited for its next reply, or to connect. */
    uint64_t message_ns;  /* When the last message came or the last keepalive was sent. */
    bool awaits_keepalive;
    uint64_t retry_ns; /* No new connection is tried before this time. */
    uint64_t probe_passed_ns, failed_ns;
    bool probe_is_out;
    char error[512];   /* Why the link last failed. Empty once it works again. */
    uint64_t failures; /* How often `error` has turned from empty to set. */
};

/* A command and its arguments. It points to the bytes and texts that it is given, so they must last
 * until store_send(). */
struct store_call {
    int count;
    const char *word[STORE_WORDS_MAX];
    size_t length[STORE_WORDS_MAX];
    char number[STORE_WORDS_MAX][24];
};

/* Checks the settings, and does not connect. False, with the cause logged: they cannot work. */
bool store_init(struct store *store);

/* Connects, or gives up on a silent connection. Call it often while the store is needed. */
void store_poll(struct store *store);

/* Tests whether the store runs scripts. MUSTER_OK: it did within the last second. MUSTER_PENDING:
 * ask again. MUSTER_E_UNSUPPORTED: it failed, and store->error says why. */
muster_code store_probe(struct store *store);

bool store_is_ready(const struct store *store);

/* Whether the store can tell this daemon from a stranger. */
static inline bool store_is_authenticated(const struct store *store)
{
    return store->locate || store->config->password_file[0] || store->config->tls_cert_file[0];
}

/* Begins a call of a script. The caller adds the script's keys, and then its arguments. */
struct store_call store_call_start(const struct store *store, enum store_script script);
void store_call_bytes(struct store_call *call, const void *bytes, size_t length);
void store_call_text(struct store_call *call, const char *text);
void store_call_number(struct store_call *call, uint64_t number);

/* If this returns true, on_reply is called once, later, also if the connection is lost. on_reply
 * must begin with store_reply() or store_any_reply(). */
bool store_send(struct store *store, struct store_call *call, redisCallbackFn *on_reply,
                void *data);

/* As store_send(), for a call whose reply nobody needs. It is written to the socket at once. */
bool store_post(struct store *store, struct store_call *call);

/* A subscription ends with the link, so on_ready() must make it again. */
void store_subscribe(struct store *store, const char *channel);
void store_unsubscribe(struct store *store, const char *channel);

/* Publishes a message on one daemon's channel. Even if this returns true, the message can get lost.
 */
bool store_publish(struct store *store, uint64_t daemon_id, const void *message, size_t size);

/* Returns the reply if it has this type. Otherwise returns NULL, and the next store_poll()
 * reconnects. */
const redisReply *store_reply(const redisAsyncContext *context, const void *reply, int type);

/* As store_reply(), but it also returns an error reply, and keeps the link. It is for calls that
 * barriers do not depend on. */
const redisReply *store_any_reply(const redisAsyncContext *context, const void *raw);

#endif
