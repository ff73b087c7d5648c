/* The release path across hosts. Once this host's ranks have all arrived, the proxy submits their
 * partial result to the store. It arrives in its own seat once the store has merged the partial
 * results of all hosts. */
#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/internal.h"

void proxy_arrive(const struct segment *s, uint64_t generation, const struct partial *result)
{
    seat_id seat = shape_proxy_seat(&s->shape);
    struct muster_wire_slot *slot = &segment_record(s, 0, seat)->slot[generation & 1];
    struct muster_wire_entry *entry =
        &segment_journal(s, 0, seat)[generation & (s->journal_length - 1)];
    /* The proxy's payload is empty, which matches any call of the local ranks. */
    uint64_t stamp = result->stamp | MUSTER_WIRE_HAS_PAYLOAD;
    uint64_t now_ns = clock_wall_ns();

    /* The release store in slot_write() publishes the reductions. */
    s->cluster->reductions[generation & 1] = result->reductions;
    slot_write(slot, generation, (struct arrival){ .stamp = stamp }, 0);
    entry_write(entry, generation, stamp, now_ns, 0);
    futex_wake_sleepers(&s->sleepers[0].futex[generation & 1]);
}

void proxy_take_result(struct proxy *proxy, uint64_t generation, const char *bytes, size_t size)
{
    struct partial result;
    if (!proxy->partial.size || generation <= proxy->done)
        return;
    if (generation > proxy->done + 1) {
        /* The other hosts are more than one generation ahead, which is possible only if all local
         * ranks have dropped. Then this host's last partial result has been counted, and its work
         * is done. */
        if (!proxy->stays) {
            proxy->partial.size = 0;
            proxy->done++;
            proxy->active_hosts = 0;
        }
        return;
    }
    if (!partial_unpack(bytes, size, &result))
        return;
    if (!partial_range_is_one(&result.calls) || !partial_range_is_one(&result.labels)) {
        proxy_fail_on_mismatch(proxy, &result);
        return;
    }
    if (result.calls.highest.key == SPLIT_CALL_ID && proxy->stays &&
        !split_words_to_segment(&proxy->membership, &proxy->segment, generation)) {
        /* A heartbeat brings the other hosts' states, and this result again. */
        if (proxy->lacked_words_at != generation)
            proxy_request_heartbeat(proxy);
        proxy->lacked_words_at = generation;
        return;
    }
    proxy->done = generation;
    proxy->active_hosts = result.hosts_staying;
    proxy->result.size = size;
    memcpy(proxy->result.bytes, bytes, size);
    progress_save_result(proxy);
    proxy_arrive(&proxy->segment, generation, &result);
    proxy->partial.size = 0;
    proxy->is_submitted = false;
    spin_start(proxy);
}

const redisReply *proxy_reply(struct proxy *proxy, const redisAsyncContext *context,
                              const void *raw, size_t strings, size_t lists)
{
    proxy->calls_out--;
    const redisReply *reply = store_reply(context, raw, REDIS_REPLY_ARRAY);
    if (!reply || reply->elements != strings + lists)
        return NULL;
    for (size_t item = 0; item < reply->elements; item++)
        if (reply->element[item]->type != (item < strings ? REDIS_REPLY_STRING : REDIS_REPLY_ARRAY))
            return NULL;
    return reply;
}

uint64_t reply_number(const redisReply *reply, size_t item)
{
    return strtoull(reply->element[item]->str, NULL, 10);
}

bool proxy_send_timed(struct proxy *proxy, struct store_call *call, redisCallbackFn *on_reply)
{
    proxy->sent_ns = clock_monotonic_ns();
    proxy->sent_wall_ns = clock_wall_ns();
    bool is_sent = store_send(proxy->store, call, on_reply, proxy);
    proxy->calls_out += is_sent;
    return is_sent;
}

/* The store read its clock between the sending of the call and now. The midpoint is the best guess,
 * and half the round trip bounds the error. */
struct clock_offset reply_clock_offset(const redisReply *reply, size_t item, uint64_t sent_ns,
                                       uint64_t sent_wall_ns)
{
    uint64_t store_ns =
        reply_number(reply, item) * NS_PER_S + reply_number(reply, item + 1) * NS_PER_US;
    uint64_t now_ns = clock_monotonic_ns(), error_ns = (now_ns - sent_ns) / 2;
    return (struct clock_offset){ (int64_t)(sent_wall_ns + error_ns - store_ns), error_ns, now_ns };
}

void proxy_clock_take(struct proxy *proxy, const redisReply *reply, size_t item)
{
    struct clock_offset clock =
        reply_clock_offset(reply, item, proxy->sent_ns, proxy->sent_wall_ns);
    proxy->clock_offset_ns = clock.offset_ns;
    proxy->clock_error_ns = clock.error_ns;
}

void proxy_step_fill(const struct proxy *proxy, struct store_call *call)
{
    store_call_text(call, proxy->name);
    store_call_number(call, proxy->done);
    store_call_number(call, proxy->active_hosts);
    store_call_bytes(call, proxy->partial.bytes, proxy->partial.size);
}

/* Whether the barrier broke at a generation that has passed here. Kernels check the verdict only
 * now and then, so they may go on arriving, and those arrivals must not be submitted. */
static bool is_past_verdict(const struct proxy *proxy)
{
    struct verdict verdict;
    return verdict_read(&proxy->segment, &verdict) && verdict.is_settled &&
           verdict.failure.generation <= proxy->done;
}

void proxy_submit(struct proxy *proxy)
{
    struct partial partial;
    if (!proxy->partial.size && !is_past_verdict(proxy) &&
        proxy_thread_partial(&proxy->thread, proxy->done + 1, &partial)) {
        partial_pack(&partial, &proxy->partial);
        proxy->stays = partial.hosts_staying;
        if (partial.calls.highest.key == SPLIT_CALL_ID)
            proxy->split_generation = proxy->done + 1;
    }
    if (!proxy->partial.size || !proxy->active_hosts || proxy->is_submitted)
        return;
    if (!proxy->stays || proxy->split_generation > proxy->done) {
        /* This host's last partial result goes with a heartbeat, whose host state shows the drops.
         * So other hosts learn of both at once, and never take this host's later silence for a
         * failure. So does one for a split, whose words are in the host state. */
        proxy->is_submitted = true;
        proxy_request_heartbeat(proxy);
        return;
    }
    /* If this call is lost, the next heartbeat carries the partial result again. */
    struct store_call call = store_call_start(proxy->store, STORE_STEP);
    store_call_text(&call, proxy->merge_key);
    proxy_step_fill(proxy, &call);
    proxy->is_submitted = store_post(proxy->store, &call);
    if (proxy->is_submitted)
        spin_start(proxy);
}

void proxy_receive_result(struct proxy *proxy, const char *message, size_t size)
{
    char *result;
    uint64_t generation = strtoull(message, &result, 10);
    if (*result == ' ')
        proxy_take_result(proxy, generation, result + 1, (size_t)(message + size - result - 1));
}

void proxy_poll_segment(struct proxy *proxy)
{
    proxy_submit(proxy);
    if (proxy->lookups_seen != mark_lookups_started(&proxy->segment))
        mark_lookups_poll(proxy);
}
