/* Joining and leaving a group: the incarnations, one on each host, that form one barrier. */
#include <inttypes.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/hash.h"
#include "daemon/cluster/internal.h"

enum joined_item {
    JOINED_GROUP,
    JOINED_SECONDS,
    JOINED_MICROSECONDS,
    JOINED_ITEMS
};

static void on_joined(redisAsyncContext *context, void *raw, void *data)
{
    struct proxy *proxy = data;
    const redisReply *reply = proxy_reply(proxy, context, raw, JOINED_ITEMS, 0);
    if (!reply)
        return;
    proxy_record_reply(proxy);
    proxy_clock_take(proxy, reply, JOINED_SECONDS);
    snprintf(proxy->group_key, sizeof proxy->group_key, "%s", reply->element[JOINED_GROUP]->str);
    progress_save_group(proxy);
    proxy_request_heartbeat(proxy);
}

void group_join(struct proxy *proxy)
{
    const struct segment_shape *shape = &proxy->segment.shape;
    char assignment[PROXY_KEY_SIZE];
    char shape_text[48];
    char ranks[RANKS_TEXT_SIZE];
    if (proxy->calls_out)
        return;
    private_store_tell_use(proxy->cluster);
    snprintf(assignment, sizeof assignment, "%s:assignment:%s", proxy->identity.key_prefix,
             proxy->name);
    snprintf(shape_text, sizeof shape_text, "%u/%" PRIu64, shape->job_ranks,
             shape->first_generation);

    struct store_call call = store_call_start(proxy->store, STORE_JOIN);
    store_call_text(&call, proxy->pending_key);
    store_call_text(&call, assignment);
    store_call_text(&call, proxy->name);
    store_call_number(&call, PROXY_KEEP_MS);
    store_call_text(&call, shape_text);
    store_call_text(&call, proxy_ranks_text(proxy, ranks));
    store_call_number(&call, shape_proxy_seat(shape));
    store_call_number(&call, shape->job_ranks);
    store_call_number(&call, proxy->store->config->lost_after_ms);
    store_call_number(&call, proxy_opener_age_ms(proxy));
    store_call_number(&call, proxy_deserted_for_ms(proxy));
    proxy_send_timed(proxy, &call, on_joined);
}

uint64_t group_id(const struct proxy *proxy)
{
    return proxy->group_key[0] ? hash_bytes(proxy->group_key, strlen(proxy->group_key)) | 1 : 0;
}

bool group_is_younger_job(struct proxy *proxy, const struct host *host)
{
    uint64_t deserted_ms = proxy_deserted_for_ms(proxy);
    uint64_t since_read_ms = (clock_monotonic_ns() - host->read_ns) / NS_PER_MS;
    return host->proxy_id != proxy->identity.proxy_id &&
           host->state->opener_age_ms + since_read_ms < deserted_ms;
}

void group_subscribe(struct proxy *proxy)
{
    snprintf(proxy->merge_key, sizeof proxy->merge_key, "%s:merge:%016" PRIx64,
             proxy->identity.key_prefix, proxy->membership.id);
    store_subscribe(proxy->store, proxy->merge_key);
}

void group_review(struct proxy *proxy)
{
    const char *conflict = membership_complete(&proxy->membership, &proxy->segment.shape);
    if (conflict)
        proxy_fail(proxy, MUSTER_E_MISMATCH, ": the hosts disagree on %s", conflict);
    if (!proxy->membership.id)
        return;
    group_subscribe(proxy);
    for (uint32_t index = 0; index < proxy->membership.count; index++) {
        if (group_is_younger_job(proxy, &proxy->membership.host[index])) {
            proxy_fail(proxy, MUSTER_E_DIED,
                       ": the ranks of host %s had ended before others started",
                       proxy->store->config->host_name);
            return;
        }
    }
    progress_save_membership(proxy);
    proxy->active_hosts = proxy->membership.count;
    proxy_submit(proxy);
}

/* Whether another host still has a live rank that takes part. A host's heartbeats alone do not
 * count, or two proxies whose ranks have all gone would keep each other running forever. False as
 * soon as one host is lost: only a few hosts are suspects at a time, so the others may be lost too
 * without this proxy knowing. */
static bool other_hosts_go_on(const struct proxy *proxy)
{
    bool has_live_rank = false;
    if (proxy_has_lost_store(proxy))
        return false;
    for (uint32_t index = 0; index < proxy->membership.count; index++) {
        const struct host *host = &proxy->membership.host[index];
        if (host->proxy_id == proxy->identity.proxy_id ||
            host_is_finished(host->state, proxy->done))
            continue;
        if (proxy_is_past_lost_after(proxy, membership_silence_ns(&proxy->membership, host)))
            return false;
        has_live_rank |= host_has_live_rank(host->state);
    }
    return has_live_rank;
}

static bool have_all_gone(const struct membership *membership)
{
    bool have_gone = membership->id != 0;
    for (uint32_t index = 0; index < membership->count; index++)
        have_gone &= !host_has_live_rank(membership->host[index].state);
    return have_gone;
}

static bool has_marks(const struct proxy *proxy)
{
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated)
        if (observe_has_marks(&proxy->segment, seat))
            return true;
    return false;
}

bool group_can_go_on(struct proxy *proxy)
{
    for (uint32_t index = 0; index < proxy->membership.count; index++) {
        const Muster__HostState *state = proxy->membership.host[index].state;
        for (size_t i = 0; i < state->n_ranks; i++)
            if (rank_is_gone(state->ranks[i]) && !state->ranks[i]->drops &&
                state->ranks[i]->generation <= proxy->done)
                return false;
    }
    return !verdict_is_set(&proxy->segment) && !proxy_deserted_for_ms(proxy);
}

bool group_is_owed_news(struct proxy *proxy)
{
    proxy_submit(proxy);
    if (!proxy_deserted_for_ms(proxy) || private_store_is_hopeless(proxy->cluster) ||
        proxy_has_lost_store(proxy))
        return false;
    if (proxy->partial.size && !verdict_is_set(&proxy->segment))
        return !have_all_gone(&proxy->membership);
    /* The first host ends its store once no barrier can go on. */
    return proxy->heartbeat.digest_stored != proxy_digest(proxy) &&
           !(proxy->identity.is_announced && proxy->store->error[0]);
}

bool group_can_leave(struct proxy *proxy)
{
    if (proxy->detached_ns && !proxy->calls_out && seat_set_is_empty(&proxy->identity.seated))
        return true;
    /* A proxy stays until the store has its first heartbeat. Otherwise the hosts that wait for its
     * incarnation would meet this host's next incarnation instead. */
    if (!proxy->detached_ns || proxy->calls_out || !proxy->identity.is_announced)
        return false;
    uint64_t since_ms = (clock_monotonic_ns() - proxy->detached_ns) / NS_PER_MS;
    bool is_whole = !verdict_is_set(&proxy->segment);
    bool is_overdue = since_ms > proxy->identity.timeout_ms;
    /* The local ranks arrived before they went. If the store loses their partial result, only this
     * proxy can send it again. */
    if (is_whole && proxy->partial.size && !have_all_gone(&proxy->membership))
        return is_overdue && !other_hosts_go_on(proxy);
    /* Only this proxy can answer queries about its ranks' marks. So it stays while other hosts go
     * on, or may still join. */
    if (is_whole && has_marks(proxy) &&
        ((!proxy->membership.id && !is_overdue) || other_hosts_go_on(proxy)))
        return false;
    /* The proxy's last duty is to tell the store how the local ranks ended. */
    return proxy->heartbeat.digest_stored == proxy_digest(proxy) ||
           since_ms > proxy->store->config->lost_after_ms;
}
