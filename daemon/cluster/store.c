/* The link to the store: its address, hiredis on the loop, connecting, and calls. */
#include <errno.h>
#include <fcntl.h>
#include <hiredis/async.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <uv.h>

#include "common/util/clock.h"
#include "daemon/cluster/store.h"
#include "daemon/core/log.h"

/* The scripts, which the build embeds from this folder's Lua files. */
extern const char join_lua[];
extern const char step_lua[];
extern const char heartbeat_lua[];

static const struct {
    const char *text, *keys;
} scripts[STORE_SCRIPTS] = {
    [STORE_JOIN] = { join_lua, "2" },
    [STORE_STEP] = { step_lua, "1" },
    [STORE_HEARTBEAT] = { heartbeat_lua, "3" },
};

/* The address */

#define PASSWORD_SIZE 1024
#define FORMS "give HOST:PORT, rediss://HOST:PORT for TLS, or a socket's path"

static const struct scheme {
    const char *prefix;
    bool uses_tls;
} schemes[] = {
    { "rediss://", true },  { "valkeys://", true }, { "redis://", false },
    { "valkey://", false }, { "", false },
};

/* Called for every connection, so that a new password needs no restart. On failure it returns
 * false, with errno set. */
static bool password_read(const char *path, char password[PASSWORD_SIZE])
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, password, PASSWORD_SIZE - 1);
    close(fd);
    password[length > 0 ? length : 0] = '\0';
    password[strcspn(password, "\r\n")] = '\0';
    return length >= 0;
}

static bool password_check(const struct config_store *config)
{
    char password[PASSWORD_SIZE];
    if (config->user[0] && !config->password_file[0]) {
        log_error("store.user needs a password; set store.password_file");
        return false;
    }
    if (config->password_file[0] && !password_read(config->password_file, password)) {
        log_error("store.password_file: cannot read %s: %s; let musterd's user read it",
                  config->password_file, strerror(errno));
        return false;
    }
    explicit_bzero(password, sizeof password);
    return true;
}

static bool host_port_parse(struct store_address *address, const char *text)
{
    if (strchr(text, '@')) { /* The message leaves the address out: it may hold a password. */
        log_error(
            "store.address takes no user or password; set store.user and store.password_file, or "
            "beside MUSTER_STORE the variable MUSTER_STORE_PASSWORD_FILE");
        return false;
    }
    const char *colon = strrchr(text, ':');
    char *end = NULL;
    unsigned long port = colon ? strtoul(colon + 1, &end, 10) : 0;
    if (colon == text || port < 1 || port > UINT16_MAX || *end || strpbrk(text, "/ ")) {
        log_error("store.address: \"%s\" is no address; " FORMS, text);
        return false;
    }
    int bracket = text[0] == '[' && colon[-1] == ']';
    snprintf(address->host, sizeof address->host, "%.*s", (int)(colon - text) - 2 * bracket,
             text + bracket);
    address->port = (uint16_t)port;
    return true;
}

static bool address_init(struct store_address *address, const struct config_store *config)
{
    const struct scheme *scheme = schemes;
    while (strncasecmp(config->address, scheme->prefix, strlen(scheme->prefix)) != 0)
        scheme++;
    if (!password_check(config) ||
        (config->address[0] != '/' &&
         !host_port_parse(address, config->address + strlen(scheme->prefix))))
        return false;
    if (scheme->uses_tls) {
        address->tls = tls_create(config, address->host);
        return address->tls;
    }
    /* Whoever sets store.tls_* expects TLS, so a plain address is refused instead of silently going
     * unencrypted. */
    if (config->tls_ca_file[0] || config->tls_cert_file[0] || config->tls_key_file[0] ||
        config->tls_server_name[0]) {
        log_error("store.address asks for no TLS, but keys store.tls_* are set; write it as "
                  "rediss://HOST:PORT, or remove them");
        return false;
    }
    return true;
}

/* Runs one hiredis connection on the loop. hiredis 0.14 has its own adapter for libuv, but that
 * ignores a socket's errors, and so never notices a refused connection. */
struct adapter {
    uv_poll_t poll;
    redisAsyncContext **owner; /* Where the context is kept. NULL once hiredis has freed it. */
    struct tls *handshake;     /* NULL without TLS, and once the handshake is over. */
    int events;                /* The libuv events that hiredis waits for. */
};

static void on_socket_ready(uv_poll_t *poll, int status, int events)
{
    struct adapter *adapter = poll->data;
    if (status < 0 || (events & UV_READABLE))
        redisAsyncHandleRead(*adapter->owner);
    if (adapter->owner && status < 0)
        redisAsyncFree(*adapter->owner);
    else if (adapter->owner && (events & UV_WRITABLE))
        redisAsyncHandleWrite(*adapter->owner);
}

static void on_handshake(uv_poll_t *poll, int status, int events)
{
    (void)events;
    struct adapter *adapter = poll->data;
    redisAsyncContext *context = *adapter->owner;
    int wanted = tls_handshake(adapter->handshake, &context->c);
    if (wanted < 0 || (wanted && status < 0)) {
        context->err = context->c.err;
        context->errstr = context->c.errstr;
        redisAsyncFree(context);
    } else if (wanted) {
        uv_poll_start(poll, wanted, on_handshake);
    } else {
        adapter->handshake = NULL;
        uv_poll_start(poll, adapter->events, on_socket_ready);
    }
}

static void events_change(struct adapter *adapter, int added, int removed)
{
    int events = (adapter->events | added) & ~removed;
    if (events != adapter->events && !adapter->handshake)
        uv_poll_start(&adapter->poll, events, on_socket_ready);
    adapter->events = events;
}

static void read_add(void *adapter)
{
    events_change(adapter, UV_READABLE, 0);
}

static void read_remove(void *adapter)
{
    events_change(adapter, 0, UV_READABLE);
}

static void write_add(void *adapter)
{
    events_change(adapter, UV_WRITABLE, 0);
}

static void write_remove(void *adapter)
{
    events_change(adapter, 0, UV_WRITABLE);
}

static void on_adapter_closed(uv_handle_t *poll)
{
    free(poll->data);
}

static void adapter_end(void *data)
{
    struct adapter *adapter = data;
    if (!adapter->owner)
        return;
    *adapter->owner = NULL;
    adapter->owner = NULL;
    uv_close((uv_handle_t *)&adapter->poll, on_adapter_closed);
}

/* Takes over the context, and keeps it in *owner until hiredis frees it: then *owner is NULL. With
 * tls, commands are held back until the server's certificate has been verified. */
static bool adapter_attach(uv_loop_t *loop, redisAsyncContext *context, struct tls *tls,
                           redisAsyncContext **owner)
{
    struct adapter *adapter = calloc(1, sizeof *adapter);
    if (!adapter || uv_poll_init(loop, &adapter->poll, context->c.fd)) {
        free(adapter);
        redisAsyncFree(context);
        return false;
    }
    adapter->poll.data = adapter;
    adapter->owner = owner;
    *owner = context;
    context->ev.data = adapter;
    context->ev.addRead = read_add;
    context->ev.delRead = read_remove;
    context->ev.addWrite = write_add;
    context->ev.delWrite = write_remove;
    context->ev.cleanup = adapter_end;
    adapter->handshake = tls;
    if (tls)
        uv_poll_start(&adapter->poll, UV_WRITABLE, on_handshake);
    return true;
}

/* The link */

#define RETRY_NS (100 * NS_PER_MS)
#define PROBE_FRESH_NS NS_PER_S
#define CHANNEL_SIZE 32

static void store_fail(struct store *store, const char *why)
{
    if (store->has_failed)
        return;
    store->has_failed = true;
    store->failed_ns = clock_monotonic_ns();
    store->failures += !store->error[0];
    if (!store->error[0])
        log_error("the store at %s fails: %s; trying again while barriers need it",
                  store->config->address, why);
    snprintf(store->error, sizeof store->error, "%s", why);
}

bool store_init(struct store *store)
{
    store->lookup.data = store;
    return store->locate || address_init(&store->address, store->config);
}

bool store_is_ready(const struct store *store)
{
    return store->calls && store->messages && !store->has_failed && store->is_subscribed &&
           store->scripts_loaded == STORE_SCRIPTS;
}

static const redisReply *reply_check(const redisAsyncContext *context, const redisReply *reply,
                                     int type)
{
    struct store *store = context->data;
    if (reply && reply->type == type)
        return reply;
    if (!reply) {
        store_fail(store, context->err ? context->errstr : "the connection was closed");
        return NULL;
    }
    store_fail(store, reply->type == REDIS_REPLY_ERROR ? reply->str : "an unexpected answer");
    /* If the store has refused to skip a reply, the next one has no callback, and hiredis would
     * abort. This makes it read no further. */
    redisAsyncFree((redisAsyncContext *)context);
    return NULL;
}

const redisReply *store_reply(const redisAsyncContext *context, const void *reply, int type)
{
    struct store *store = context->data;
    store->replies_due--;
    store->progress_ns = clock_monotonic_ns();
    const redisReply *checked = reply_check(context, reply, type);
    if (checked && store->error[0] && !store->has_failed) {
        store->error[0] = '\0';
        log_info("the store at %s works again", store->config->address);
    }
    return checked;
}

const redisReply *store_any_reply(const redisAsyncContext *context, const void *raw)
{
    const redisReply *reply = raw;
    bool may_be_for_skip = reply && reply->type == REDIS_REPLY_ERROR &&
                           (!strncmp(reply->str, "BUSY", 4) || strcasestr(reply->str, "'client"));
    return store_reply(context, reply, reply && !may_be_for_skip ? reply->type : 0);
}

static void on_authenticated(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    reply_check(context, reply, REDIS_REPLY_STATUS);
}

static void on_reply_mode(redisAsyncContext *context, void *raw, void *unused)
{
    (void)unused;
    const redisReply *reply = raw;
    ((struct store *)context->data)->may_skip_replies = reply && reply->type == REDIS_REPLY_STATUS;
}

static void on_loaded(redisAsyncContext *context, void *reply, void *sha)
{
    struct store *store = context->data;
    const redisReply *checked = reply_check(context, reply, REDIS_REPLY_STRING);
    if (!checked)
        return;
    snprintf(sha, sizeof store->sha[0], "%s", checked->str);
    store->scripts_loaded++;
    if (store_is_ready(store))
        store->on_ready(store->cluster);
}

static void on_message(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    struct store *store = context->data;
    const redisReply *message = reply_check(context, reply, REDIS_REPLY_ARRAY);
    if (!message || message->elements != 3)
        return;
    store->message_ns = clock_monotonic_ns();
    store->awaits_keepalive = false;
    if (message->element[2]->type == REDIS_REPLY_STRING) {
        store->on_message(store->cluster, message->element[2]->str, message->element[2]->len);
        return;
    }
    /* This reply confirms a SUBSCRIBE, and gives the number of channels subscribed to so far. There
     * are two: the daemon's own, and STORE_CHANNEL_OF_ALL. */
    store->is_subscribed = message->element[2]->integer == 2;
    if (store_is_ready(store))
        store->on_ready(store->cluster);
}

/* A message has its kind, its channel, and then its text or the number of subscriptions. */
static void on_channel_message(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    struct store *store = context->data;
    const redisReply *message = reply_check(context, reply, REDIS_REPLY_ARRAY);
    if (message && message->elements == 3 && message->element[1]->type == REDIS_REPLY_STRING)
        store->on_channel(store->cluster, message->element[1]->str, message->element[2]->str,
                          message->element[2]->len);
}

void store_subscribe(struct store *store, const char *channel)
{
    if (store_is_ready(store))
        redisAsyncCommand(store->messages, on_channel_message, NULL, "SUBSCRIBE %s", channel);
}

void store_unsubscribe(struct store *store, const char *channel)
{
    if (store_is_ready(store))
        redisAsyncCommand(store->messages, NULL, NULL, "UNSUBSCRIBE %s", channel);
}

static bool connection_open(struct store *store, const char *ip, redisAsyncContext **owner)
{
    const struct config_store *config = store->config;
    redisAsyncContext *context =
        ip ? redisAsyncConnect(ip, store->address.port) : redisAsyncConnectUnix(config->address);
    if (context && context->err) {
        store_fail(store, context->errstr);
        redisAsyncFree(context);
        return false;
    }
    if (!context || !adapter_attach(store->loop, context, store->address.tls, owner)) {
        store_fail(store, strerror(ENOMEM));
        return false;
    }
    context->data = store;
    if (store->locate)
        redisAsyncCommand(context, on_authenticated, NULL, "AUTH %s", store->password);
    if (!config->password_file[0])
        return true;
    char password[PASSWORD_SIZE];
    if (!password_read(config->password_file, password)) {
        store_fail(store, "store.password_file cannot be read");
        return false;
    }
    redisAsyncCommand(context, on_authenticated, NULL, "AUTH %s %s",
                      config->user[0] ? config->user : "default", password);
    explicit_bzero(password, sizeof password);
    return true;
}

static char *channel_name(uint64_t daemon_id, char channel[CHANNEL_SIZE])
{
    snprintf(channel, CHANNEL_SIZE, STORE_PREFIX "%016" PRIx64, daemon_id);
    return channel;
}

static void connections_open(struct store *store, const char *ip)
{
    char channel[CHANNEL_SIZE];
    store->progress_ns = clock_monotonic_ns();
    if (!connection_open(store, ip, &store->calls) || !connection_open(store, ip, &store->messages))
        return;
    redisAsyncCommand(store->calls, on_reply_mode, NULL, "CLIENT REPLY ON");
    for (int script = 0; script < STORE_SCRIPTS; script++)
        redisAsyncCommand(store->calls, on_loaded, store->sha[script], "SCRIPT LOAD %s",
                          scripts[script].text);
    redisAsyncCommand(store->messages, on_message, NULL, "SUBSCRIBE %s " STORE_CHANNEL_OF_ALL,
                      channel_name(store->daemon_id, channel));
}

/* If the store's name has several addresses, each attempt to connect tries the next one. */
static void on_looked_up(uv_getaddrinfo_t *lookup, int status, struct addrinfo *found)
{
    struct store *store = lookup->data;
    char ip[NI_MAXHOST];
    store->is_looking_up = false;
    const struct addrinfo *chosen = found;
    for (unsigned skips = store->attempts++ % 64; chosen && skips; skips--)
        chosen = chosen->ai_next ? chosen->ai_next : found;
    if (chosen &&
        !getnameinfo(chosen->ai_addr, chosen->ai_addrlen, ip, sizeof ip, NULL, 0, NI_NUMERICHOST))
        connections_open(store, ip);
    else
        store_fail(store, uv_strerror(status ? status : UV_EAI_FAIL));
    uv_freeaddrinfo(found);
}

/* The daemon never writes to the subscribed connection, so it would not notice that connection's
 * loss. When no message has come for a while, it publishes an empty one to itself, and fails the
 * link if that does not arrive. */
static void keepalive_check(struct store *store, uint64_t timeout_ns)
{
    uint64_t quiet_ns = clock_monotonic_ns() - store->message_ns;
    if (store->awaits_keepalive && quiet_ns > timeout_ns) {
        store_fail(store, "it passes no messages on");
    } else if (!store->awaits_keepalive && quiet_ns > timeout_ns / 2) {
        store->message_ns += quiet_ns;
        store->awaits_keepalive = store_publish(store, store->daemon_id, "", 0);
    }
}

void store_poll(struct store *store)
{
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t timeout_ns = store->config->lost_after_ms * NS_PER_MS / 3;
    bool is_stalled = now_ns - store->progress_ns > timeout_ns;
    bool is_open = store->calls || store->messages;
    bool expects_answer = store->replies_due || !store_is_ready(store);
    /* If a connection closed while no call was out, no callback has reported that. */
    if (is_open && !(store->calls && store->messages))
        store_fail(store, "the connection was closed");
    if (is_open && expects_answer && is_stalled)
        store_fail(store, "it does not answer");
    if (store->is_looking_up && is_stalled)
        store_fail(store, "its name takes too long to look up");
    if (store_is_ready(store))
        keepalive_check(store, timeout_ns);
    if (store->has_failed) {
        if (store->calls)
            redisAsyncFree(store->calls);
        if (store->messages)
            redisAsyncFree(store->messages);
        store->has_failed = store->is_subscribed = false;
        store->scripts_loaded = 0;
    }
    if (store->calls || store->messages || store->is_looking_up || now_ns < store->retry_ns)
        return;
    store->retry_ns = now_ns + RETRY_NS;
    store->progress_ns = now_ns;
    const struct addrinfo hints = { .ai_socktype = SOCK_STREAM };
    const char *lack = store->locate ? store->locate(store->cluster) : NULL;
    if (lack && !*lack)
        store->retry_ns = 0;
    else if (lack)
        store_fail(store, lack);
    else if (store->address.port)
        store->is_looking_up = !uv_getaddrinfo(store->loop, &store->lookup, on_looked_up,
                                               store->address.host, NULL, &hints);
    else
        connections_open(store, NULL);
}

struct store_call store_call_start(const struct store *store, enum store_script script)
{
    struct store_call call = { 0 };
    store_call_text(&call, "EVALSHA");
    store_call_text(&call, store->sha[script]);
    store_call_text(&call, scripts[script].keys);
    return call;
}

void store_call_bytes(struct store_call *call, const void *bytes, size_t length)
{
    call->word[call->count] = bytes;
    call->length[call->count++] = length;
}

void store_call_text(struct store_call *call, const char *text)
{
    store_call_bytes(call, text, strlen(text));
}

void store_call_number(struct store_call *call, uint64_t number)
{
    snprintf(call->number[call->count], sizeof call->number[0], "%" PRIu64, number);
    store_call_text(call, call->number[call->count]);
}

bool store_send(struct store *store, struct store_call *call, redisCallbackFn *on_reply, void *data)
{
    if (!store_is_ready(store) || redisAsyncCommandArgv(store->calls, on_reply, data, call->count,
                                                        call->word, call->length) != REDIS_OK)
        return false;
    if (!store->replies_due++)
        store->progress_ns = clock_monotonic_ns();
    return true;
}

static void on_posted(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    store_reply(context, reply, REDIS_REPLY_NIL);
}

bool store_post(struct store *store, struct store_call *call)
{
    if (!store_is_ready(store))
        return false;
    if (!store->may_skip_replies)
        return store_send(store, call, on_posted, NULL);
    /* Writing a reply is a quarter of the store's work for a step. hiredis expects one for each of
     * its own calls, so these two go straight into its buffer. */
    redisContext *context = &store->calls->c;
    int is_written = 0;
    if (redisAppendCommand(context, "CLIENT REPLY SKIP") != REDIS_OK ||
        redisAppendCommandArgv(context, call->count, call->word, call->length) != REDIS_OK ||
        redisBufferWrite(context, &is_written) != REDIS_OK)
        store_fail(store, context->errstr);
    else if (!is_written)
        write_add(store->calls->ev.data);
    return !store->has_failed;
}

static void on_published(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    store_reply(context, reply, REDIS_REPLY_INTEGER);
}

bool store_publish(struct store *store, uint64_t daemon_id, const void *message, size_t size)
{
    char channel[CHANNEL_SIZE];
    struct store_call call = { 0 };
    store_call_text(&call, "PUBLISH");
    store_call_text(&call, channel_name(daemon_id, channel));
    store_call_bytes(&call, message, size);
    return store_send(store, &call, on_published, NULL);
}

static void on_probed(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    struct store *store = context->data;
    store->probe_is_out = false;
    if (store_reply(context, reply, REDIS_REPLY_INTEGER))
        store->probe_passed_ns = clock_monotonic_ns();
}

muster_code store_probe(struct store *store)
{
    store_poll(store);
    if (!store->probe_is_out) {
        struct store_call call = { 0 };
        store_call_text(&call, "EVAL");
        store_call_text(&call, "return redis.call('PEXPIRE', KEYS[1], 1)");
        store_call_text(&call, "1");
        store_call_text(&call, "muster:probe");
        store->probe_is_out = store_send(store, &call, on_probed, NULL);
    }
    uint64_t now_ns = clock_monotonic_ns();
    if (store->error[0] && now_ns - store->failed_ns < PROBE_FRESH_NS)
        return MUSTER_E_UNSUPPORTED;
    return !store->error[0] && now_ns - store->probe_passed_ns < PROBE_FRESH_NS ? MUSTER_OK
                                                                                : MUSTER_PENDING;
}
