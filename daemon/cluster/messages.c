/* Sends what hosts ask of each other. Every request is a HostRequest, every answer is a HostAnswer,
 * and the store carries both. cluster.c receives them.
 *
 * A message is published on the channel of the daemon that it is for. Nothing resends it, so a
 * requester asks again or gives up.
 *
 * The answers to a request for parts can be megabytes from each of many hosts. Published, they
 * would delay the barriers' results, which use the same connection. So they wait in an *answer
 * queue*, a list in the store, and the requester takes them out at its client's pace. Beside the
 * list is a key with the number of bytes that the answers may still take. */
#include <inttypes.h>
#include <stdlib.h>

#include "daemon/cluster/internal.h"

/* While more calls than this await the store's reply, messages are dropped, so that they cannot
 * hold up heartbeats. */
#define BACKLOG_MOST 2048

/* The scripts of an answer queue. KEYS[1] is its allowance: the bytes that answers may still take,
 * which bounds the store's memory. KEYS[2] is its list of answers. */

/* Makes the queue, publishes the request, and gives how many daemons got it. ARGV: the allowance in
 * bytes, how long to keep it in ms, the store's pub/sub channel, the packed request. */
static const char broadcast_script[] = "redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])\n"
                                       "return redis.call('PUBLISH', ARGV[3], ARGV[4])";

/* Appends an answer if the allowance covers it. ARGV: the packed answer, how long to keep the list
 * in ms. */
static const char enqueue_script[] = "if redis.call('EXISTS', KEYS[1]) == 0 or\n"
                                     "    redis.call('DECRBY', KEYS[1], #ARGV[1]) < 0 then\n"
                                     "    return 0\n"
                                     "end\n"
                                     "redis.call('RPUSH', KEYS[2], ARGV[1])\n"
                                     "return redis.call('PEXPIRE', KEYS[2], ARGV[2])";

/* Takes answers from the list. ARGV: the number of bytes after which to stop, how long to keep the
 * allowance in ms, the most answers to take. An answer that is too long to be one piece is thrown
 * away. */
static const char dequeue_script[] =
    "local most, taken, bytes = tonumber(ARGV[1]), {}, 0\n"
    "redis.call('PEXPIRE', KEYS[1], ARGV[2])\n"
    "for _ = 1, tonumber(ARGV[3]) do\n"
    "    local answer = bytes < most and redis.call('LPOP', KEYS[2])\n"
    "    if not answer then break end\n"
    "    bytes = bytes + #answer\n"
    "    if #answer < 2 * most then table.insert(taken, answer) end\n"
    "end\n"
    "return taken";

static const char delete_script[] = "return redis.call('DEL', KEYS[1], KEYS[2])";

/* Packs a message after the byte `first`, which is MESSAGE_REQUEST or MESSAGE_ANSWER. The caller
 * frees the bytes. NULL: out of memory. */
static uint8_t *message_pack(char first, const ProtobufCMessage *message, size_t *size)
{
    *size = 1 + protobuf_c_message_get_packed_size(message);
    uint8_t *bytes = malloc(*size);
    if (bytes) {
        bytes[0] = (uint8_t)first;
        protobuf_c_message_pack(message, bytes + 1);
    }
    return bytes;
}

static bool message_send(struct store *store, const struct host *to, char first,
                         const ProtobufCMessage *message)
{
    size_t size;
    uint8_t *bytes = store->replies_due > BACKLOG_MOST ? NULL : message_pack(first, message, &size);
    bool is_sent = bytes && store_publish(store, to->state->daemon_id, bytes, size);
    free(bytes);
    return is_sent;
}

bool request_send(const struct proxy *proxy, const struct host *to, Muster__HostRequest *request)
{
    request->from_proxy = proxy->identity.proxy_id;
    request->to_proxy = to->proxy_id;
    return message_send(proxy->store, to, MESSAGE_REQUEST, &request->base);
}

void answer_send(const struct proxy *proxy, const struct host *to, Muster__HostAnswer *answer)
{
    answer->from_proxy = proxy->identity.proxy_id;
    answer->to_proxy = to->proxy_id;
    message_send(proxy->store, to, MESSAGE_ANSWER, &answer->base);
}

/* A script call, with the two keys that it points to. */
struct queue_call {
    struct store_call call;
    char allowance[64], list[64];
};

static struct store_call *queue_call_start(struct queue_call *out, const char *script, uint64_t id)
{
    snprintf(out->allowance, sizeof out->allowance, STORE_PREFIX "{%016" PRIx64 "}:allowance", id);
    snprintf(out->list, sizeof out->list, STORE_PREFIX "{%016" PRIx64 "}:answers", id);
    out->call = (struct store_call){ 0 };
    store_call_text(&out->call, "EVAL");
    store_call_text(&out->call, script);
    store_call_text(&out->call, "2");
    store_call_text(&out->call, out->allowance);
    store_call_text(&out->call, out->list);
    return &out->call;
}

bool request_broadcast(struct store *store, const Muster__HostRequest *request,
                       redisCallbackFn *on_reply, void *data)
{
    size_t size;
    uint8_t *bytes = message_pack(MESSAGE_REQUEST, &request->base, &size);
    if (!bytes)
        return false;
    struct queue_call queue;
    struct store_call *call = queue_call_start(&queue, broadcast_script, request->id);
    store_call_number(call, LIMIT_CANVASS_BYTES);
    store_call_number(call, ANSWER_QUEUE_KEEP_MS);
    store_call_text(call, STORE_CHANNEL_OF_ALL);
    store_call_bytes(call, bytes, size);
    bool is_sent = store_send(store, call, on_reply, data);
    free(bytes);
    return is_sent;
}

bool answer_enqueue(struct store *store, const Muster__HostAnswer *answer,
                    redisCallbackFn *on_reply, void *data)
{
    size_t size;
    uint8_t *bytes = message_pack(MESSAGE_ANSWER, &answer->base, &size);
    if (!bytes)
        return false;
    struct queue_call queue;
    struct store_call *call = queue_call_start(&queue, enqueue_script, answer->id);
    /* The list holds only answers, so the byte MESSAGE_ANSWER is left out. */
    store_call_bytes(call, bytes + 1, size - 1);
    store_call_number(call, ANSWER_QUEUE_KEEP_MS);
    bool is_sent = store_send(store, call, on_reply, data);
    free(bytes);
    return is_sent;
}

bool answers_dequeue(struct store *store, uint64_t id, redisCallbackFn *on_reply, void *data)
{
    struct queue_call queue;
    struct store_call *call = queue_call_start(&queue, dequeue_script, id);
    store_call_number(call, PIECE_BYTES);
    store_call_number(call, ANSWER_QUEUE_KEEP_MS);
    store_call_number(call, PIECES_AT_ONCE);
    return store_send(store, call, on_reply, data);
}

static void on_deleted(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    store_any_reply(context, reply);
}

void answer_queue_delete(struct store *store, uint64_t id)
{
    /* If this call is lost, the queue's keys expire by themselves. */
    struct queue_call queue;
    store_send(store, queue_call_start(&queue, delete_script, id), on_deleted, NULL);
}
