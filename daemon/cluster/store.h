/* The link to the store, which is Valkey or Redis: one connection for calls, and one that is
 * subscribed to this daemon's messages. */
#ifndef DAEMON_CLUSTER_STORE_H
#define DAEMON_CLUSTER_STORE_H

#include <hiredis/async.h>
#include <muster/code.h>
#include <stdbool.h>
#include <uv.h>

#include "config/config.h"

/* TLS under a hiredis connection, by OpenSSL. hiredis_ssl is not used: up to 1.3 it does not check
 * the name in the server's certificate, and not every package of hiredis has it. */

struct tls;

/* Keeps both pointers. NULL, with the cause logged: the settings cannot work. */
struct tls *tls_create(const struct config_store *config, const char *host);

/* Takes a connection's handshake a step further, from when its socket is first writable. Gives the
 * libuv event to wait for; or 0, and from then on hiredis reads and writes through TLS; or -1, with
 * the context's error set. Freeing the context frees what this adds to it. */
int tls_handshake(struct tls *tls, redisContext *context);

/* Where the store is, and how the daemon gets in. */

#define PASSWORD_SIZE 1024

struct store_address {
    char host[CONFIG_TEXT_SIZE];
    const char *port; /* Points into the config. NULL for a Unix socket. */
    struct tls *tls;  /* NULL without TLS. It lasts as long as the daemon. */
};

/* False, with the cause logged: the settings cannot work. */
bool address_init(struct store_address *address, const struct config_store *config);

/* Call it at every connection, so that a new password needs no restart. False sets errno. */
bool password_read(const char *path, char password[PASSWORD_SIZE]);

/* The link to Valkey or Redis: one connection for calls, and one on which news comes. */

#define STORE_WORDS_MAX 30
#define STORE_CHANNEL_OF_ALL "muster:1:all" /* News for every daemon. */

enum store_script {
    STORE_JOIN,
    STORE_STEP,
    STORE_SCRIPTS
};

struct store {
    uv_loop_t *loop;
    const struct config_store *config;
    uint64_t daemon_id; /* Random. News for this daemon comes on a channel named after it. */
    struct cluster *cluster;
    void (*on_message)(struct cluster *cluster, const char *message);
    void (*on_ready)(struct cluster *cluster);

    struct store_address address;
    uv_getaddrinfo_t lookup;
    bool is_looking_up;
    unsigned attempts;
    redisAsyncContext *calls, *messages;
    char sha[STORE_SCRIPTS][41];
    unsigned scripts_loaded;
    bool is_subscribed, has_failed;
    unsigned replies_due;
    uint64_t progress_ns; /* The last answer, or the first question since. */
    uint64_t message_ns;  /* The last news, or the probe since. */
    bool awaits_keepalive;
    uint64_t retry_ns;
    uint64_t probe_passed_ns, failed_ns;
    bool probe_is_out;
    char error[256]; /* Why it last failed. Empty while all is well. */
};

/* A script's keys and arguments. It owns none of them. */
struct store_call {
    int count;
    const char *word[STORE_WORDS_MAX];
    size_t length[STORE_WORDS_MAX];
    char number[STORE_WORDS_MAX][24];
};

/* Fill in the first five fields before. False, with the cause logged: the settings cannot work. */
bool store_init(struct store *store);

/* Connects, or gives up on a silent connection. Call it often while the store is needed. */
void store_poll(struct store *store);

/* Whether the store has run a script just now: OK, PENDING while that is tried, or UNSUPPORTED with
 * the cause in `trouble`. */
muster_code store_probe(struct store *store);

bool store_is_ready(const struct store *store);

struct store_call store_call_start(const struct store *store, enum store_script script);
void store_call_bytes(struct store_call *call, const void *bytes, size_t length);
void store_call_text(struct store_call *call, const char *text);
void store_call_number(struct store_call *call, uint64_t number);

/* If this gives true, on_answer is called once, later, and must begin with store_answer(). */
bool store_send(struct store *store, struct store_call *call, redisCallbackFn *on_reply,
                void *data);

/* Sends news to a daemon. Even if this gives true, it can get lost. */
bool store_publish(struct store *store, uint64_t daemon_id, const char *message);

/* The reply if it is of this type. Otherwise NULL, and the link will be made anew. */
const redisReply *store_reply(const redisAsyncContext *context, const void *reply, int type);

#endif
