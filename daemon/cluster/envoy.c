#include "daemon/cluster/envoy.h"

#include <stdlib.h>

#include "common/shm/shm.h"
#include "daemon/cluster/ruling.h"

/* Arrives as a host rank does, but with the job's release for its stamp. */
static void seat_arrive(const struct segment *s, uint64_t generation, const struct partial *result)
{
    seat_id seat = shape_proxy_seat(&s->shape);
    struct muster_wire_slot *slot = &segment_record(s, 0, seat)->slot[generation & 1];
    struct muster_wire_entry *entry =
        &segment_journal(s, 0, seat)[generation & (s->journal_length - 1)];
    uint64_t stamp = result->stamp | MUSTER_WIRE_HAS_PAYLOAD; /* Empty, it goes with any call. */
    uint64_t now_ns = clock_wall_ns();

    s->cluster->reductions[generation & 1] = result->reductions; /* The slot publishes them. */
    slot_write(slot, generation, (struct arrival){ .stamp = stamp }, 0);
    entry_write(entry, generation, stamp, now_ns, 0);
    futex_wake_sleepers(&s->sleepers[0].futex[generation & 1]);
}

static void result_take(struct proxy *proxy, uint64_t generation, const char *text)
{
    struct partial result;
    if (!proxy->partial[0] || generation <= proxy->done)
        return;
    if (generation > proxy->done + 1) {
        /* The others have gone on, as they can once all ranks here have dropped. */
        if (!proxy->stays) {
            proxy->partial[0] = '\0';
            proxy->done++;
            proxy->active_hosts = 0;
        }
        return;
    }
    if (!partial_read(text, &result))
        return;
    if (!partial_range_is_one(&result.calls) || !partial_range_is_one(&result.labels)) {
        proxy_fail_on_mismatch(proxy, &result);
        return;
    }
    seat_arrive(&proxy->segment, generation, &result);
    proxy->done = generation;
    proxy->active_hosts = result.hosts_staying;
    snprintf(proxy->result, sizeof proxy->result, "%s", text);
    proxy->partial[0] = '\0';
    proxy->is_submitted = false;
}

const redisReply *proxy_reply(struct proxy *proxy, const redisAsyncContext *context,
                              const void *raw, size_t strings, size_t lists)
{
    proxy->calls_out--;
    const redisReply *reply = store_reply(context, raw, REDIS_REPLY_ARRAY);
    if (!reply || reply->elements != strings + lists)
        return NULL;
    for (size_t part = 0; part < reply->elements; part++)
        if (reply->element[part]->type != (part < strings ? REDIS_REPLY_STRING : REDIS_REPLY_ARRAY))
            return NULL;
    return reply;
}

uint64_t reply_number(const redisReply *reply, size_t part)
{
    return strtoull(reply->element[part]->str, NULL, 10);
}

bool proxy_send_timed(struct proxy *proxy, struct store_call *call, redisCallbackFn *on_reply)
{
    proxy->sent_ns = clock_monotonic_ns();
    proxy->sent_wall_ns = clock_wall_ns();
    bool is_sent = store_send(proxy->store, call, on_reply, proxy);
    proxy->calls_out += is_sent;
    return is_sent;
}

/* The store read its clock between the call's start and now. */
void proxy_clock_take(struct proxy *proxy, const redisReply *reply, size_t part)
{
    uint64_t store_ns =
        reply_number(reply, part) * NS_PER_S + reply_number(reply, part + 1) * NS_PER_US;
    proxy->clock_error_ns = (clock_monotonic_ns() - proxy->sent_ns) / 2;
    proxy->clock_offset_ns = (int64_t)(proxy->sent_wall_ns + proxy->clock_error_ns - store_ns);
}

void proxy_step_take(struct proxy *proxy, const redisReply *reply)
{
    result_take(proxy, reply_number(reply, STEP_DONE), reply->element[STEP_RESULT]->str);
}

void proxy_step_fill(const struct proxy *proxy, struct store_call *call)
{
    store_call_text(call, proxy->pending_key);
    store_call_text(call, proxy->group_key);
    store_call_text(call, proxy->generation_key);
    store_call_text(call, proxy->name);
    store_call_number(call, PROXY_KEEP_MS);
    store_call_number(call, proxy->done);
    store_call_text(call, proxy->result);
    store_call_number(call, proxy->active_hosts);
    store_call_text(call, proxy->partial);
}

static void on_submitted(redisAsyncContext *context, void *raw, void *proxy)
{
    const redisReply *reply = proxy_reply(proxy, context, raw, STEP_PARTS, 0);
    if (reply)
        proxy_step_take(proxy, reply);
}

/* Kernels look at the verdict only now and then, so they may arrive beyond its generation. */
static bool is_past_verdict(const struct proxy *proxy)
{
    struct verdict verdict;
    return verdict_read(&proxy->segment, &verdict) && verdict.is_settled &&
           verdict.failure.generation <= proxy->done;
}

void proxy_submit(struct proxy *proxy)
{
    struct partial partial;
    if (!proxy->partial[0] && !is_past_verdict(proxy) &&
        proxy_thread_partial(&proxy->thread, proxy->done + 1, &partial)) {
        partial_write(&partial, proxy->partial);
        proxy->stays = partial.hosts_staying;
    }
    if (!proxy->partial[0] || !proxy->active_hosts || proxy->is_submitted)
        return;
    if (!proxy->stays) {
        /* A heartbeat brings the drops with the share, so the host is never missed afterwards. */
        proxy->is_submitted = true;
        proxy_request_heartbeat(proxy);
        return;
    }
    /* If this is lost, every heartbeat brings the share again. */
    struct store_call call = store_call_start(proxy->store, STORE_STEP);
    proxy_step_fill(proxy, &call);
    proxy->is_submitted = store_send(proxy->store, &call, on_submitted, proxy);
    proxy->calls_out += proxy->is_submitted;
}

void proxy_receive_result(struct proxy *proxy, const char *message)
{
    char *result;
    uint64_t membership_id = strtoull(message, &result, 16);
    uint64_t generation = strtoull(result, &result, 10);
    if (*result == ' ' && proxy->membership.id && membership_id == proxy->membership.id)
        result_take(proxy, generation, result + 1);
}
