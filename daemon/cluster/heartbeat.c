/* A proxy's regular call to the store. It writes this host's state, repeats what the store may have
 * lost, and reads a bounded number of other hosts' states. heartbeat.lua is the other end. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/cluster/internal.h"
#include "daemon/core/log.h"

#define LAGGARDS_AT_ONCE 4

/* A long gap between two of the store's replies may be the store's fault, and then other hosts
 * could not reach it either. So one gap adds at most this many periods to another host's
 * silence. */
#define GAP_MOST_PERIODS 10

/* The items of heartbeat.lua's reply. */
enum reply_item {
    REPLY_DONE,
    REPLY_RESULT,
    REPLY_SECONDS,
    REPLY_MICROSECONDS,
    REPLY_HAS_ASSIGNMENT,
    REPLY_CURSOR,
    REPLY_HAS_MORE,
    REPLY_HAS_VERDICT,
    REPLY_VERDICT,
    REPLY_HOST_LIST,
    REPLY_SUSPECTS,
    REPLY_SUSPECTS_COUNTED,
    REPLY_ARRIVED,
    REPLY_STATES
};

/* Appends the name of the host's proxy and a space. Returns the new end of the list. */
static char *name_append(char *at, const struct host *host)
{
    char name[PROXY_NAME_SIZE];
    return at + sprintf(at, "%s ", proxy_name(host->state->daemon_id, host->proxy_id, name));
}

/* Remembers the first remote rank that ended badly, for the postmortem. If one state shows several,
 * a rank that gave a reason or an exit status is the likelier cause of the others. */
static void first_loss_record(struct proxy *proxy, const Muster__HostState *state)
{
    struct departure *first = &proxy->first_remote_loss;
    if (first->seen_ns || state->proxy_id == proxy->identity.proxy_id)
        return;
    for (size_t i = 0; i < state->n_ranks && !first->how[0]; i++) {
        const Muster__RankState *rank = state->ranks[i];
        if (!rank_is_gone(rank) || rank->ended_well || rank->drops ||
            rank->rank >= proxy->membership.job_ranks || (first->seen_ns && !rank->bad_end[0]))
            continue;
        *first = (struct departure){ .rank = rank->rank, .seen_ns = clock_monotonic_ns() };
        snprintf(first->how, sizeof first->how, "%s", rank->bad_end);
    }
}

static void state_take(struct proxy *proxy, const redisReply *packed)
{
    uint64_t max_skew_ns = proxy->store->config->max_clock_skew_ms * NS_PER_MS;
    struct host *host = packed->type == REDIS_REPLY_STRING
                            ? membership_update(&proxy->membership, packed->str, packed->len)
                            : NULL;
    if (!host)
        return;
    first_loss_record(proxy, host->state);
    host_state_to_segment(host_newest_state(host), &proxy->segment, max_skew_ns);
    progress_save_host(proxy, host);
    int64_t skew_ns = host_skew_ns(host->state, max_skew_ns);
    char amount[TEXT_DURATION_SIZE];
    if (!skew_ns || host->clock_is_logged)
        return;
    host->clock_is_logged = true;
    log_error("the clock of host %s is %s %s the store's; synchronize them", host->state->host,
              text_duration((uint64_t)llabs(skew_ns | 1), amount),
              skew_ns > 0 ? "ahead of" : "behind");
}

/* Times the silence of the suspects that the store has named. If a suspect is finished, or is
 * outside the membership, the next heartbeat removes it from the store's list, so that the store
 * names another host. */
static void suspects_take(struct proxy *proxy, const char *names, const char *are_counted,
                          uint64_t gap_ns)
{
    char *finished = proxy->heartbeat.finished;
    size_t left = strlen(names);
    proxy->membership.round++;
    for (int i = 0; i < PROXY_SUSPECTS && left >= PROXY_NAME_SIZE - 1; i++) {
        struct host *host = membership_find(&proxy->membership, proxy_id_of_name(names));
        /* The store has a counted host's partial result for the next generation. */
        bool is_counted = strlen(are_counted) > (size_t)i && are_counted[i] == '1';
        if (host ? host_is_finished(host->state, proxy->done) ||
                       (is_counted && host_has_dropped(host->state))
                 : proxy->membership.id != 0) {
            finished += sprintf(finished, "%.*s ", PROXY_NAME_SIZE - 1, names);
        } else if (host) {
            membership_suspect(&proxy->membership, host,
                               MIN(gap_ns, GAP_MOST_PERIODS * proxy_period_ns(proxy)));
            proxy_excuse_if_suspended(proxy, host);
            progress_save_host(proxy, host);
        }
        names += MIN(left, PROXY_NAME_SIZE);
        left -= MIN(left, PROXY_NAME_SIZE);
    }
}

static void verdict_take(struct proxy *proxy, const redisReply *reply)
{
    struct heartbeat *beat = &proxy->heartbeat;
    const redisReply *verdict = reply->element[REPLY_VERDICT];
    bool was_left_out = beat->store_has_verdict;
    beat->store_has_verdict = reply_number(reply, REPLY_HAS_VERDICT);
    /* If the store had a verdict and has lost it, clearing digest_stored makes this host send its
     * own verdict at once. */
    beat->digest_stored = was_left_out && !beat->store_has_verdict ? 0 : beat->digest_sent;
    if (verdict->len)
        proxy_import_verdict(proxy, verdict->str, verdict->len);
}

static void on_heartbeat_reply(redisAsyncContext *context, void *raw, void *data)
{
    struct proxy *proxy = data;
    struct heartbeat *beat = &proxy->heartbeat;
    beat->is_out = false;
    const redisReply *reply = proxy_reply(proxy, context, raw, REPLY_STATES, 1);
    if (!reply)
        return;
    uint64_t gap_ns = clock_monotonic_ns() - proxy->replied_ns;
    proxy_record_reply(proxy);
    beat->replied_count = beat->count;
    beat->cursor = reply_number(reply, REPLY_CURSOR);
    proxy_clock_take(proxy, reply, REPLY_SECONDS);

    const redisReply *states = reply->element[REPLY_STATES];
    for (size_t i = 0; i < states->elements; i++)
        state_take(proxy, states->element[i]);
    const redisReply *result = reply->element[REPLY_RESULT];
    proxy_take_result(proxy, reply_number(reply, REPLY_DONE), result->str, result->len);
    const redisReply *arrived = reply->element[REPLY_ARRIVED];
    arrivals_to_segment(&proxy->segment, reply_number(reply, REPLY_DONE) + 1, arrived->str,
                        arrived->len);
    verdict_take(proxy, reply);

    const char *host_list = reply->element[REPLY_HOST_LIST]->str;
    beat->owes_host_list = proxy->membership.id && strcmp(host_list, "wanted") == 0;
    beat->finished[0] = '\0';
    if (strcmp(host_list, "listed") == 0)
        suspects_take(proxy, reply->element[REPLY_SUSPECTS]->str,
                      reply->element[REPLY_SUSPECTS_COUNTED]->str, gap_ns);

    bool has_more = reply_number(reply, REPLY_HAS_MORE);
    if (!has_more) {
        beat->caught_up_count = beat->count;
        /* Pairs with the acquire load in a split's remote_partners_look(). */
        __atomic_store_n(&proxy->segment.proxy->caught_up_beat, beat->count, __ATOMIC_RELEASE);
    }
    if (!has_more && !proxy->membership.id)
        group_review(proxy);
    if (!proxy->membership.id && !reply_number(reply, REPLY_HAS_ASSIGNMENT))
        proxy_fail(proxy, MUSTER_E_DIED, ": the store lost its data before all hosts had joined");
    if (!proxy->identity.is_announced) {
        proxy->identity.is_announced = true;
        proxy_save(proxy, NULL);
    }
    proxy_check_hosts(proxy);
    beat->is_requested |= has_more || beat->owes_host_list;
    if (beat->is_requested)
        heartbeat_send(proxy);
}

/* Whether the host has a live rank that is not known to have arrived at the current generation. */
static bool is_behind(const struct proxy *proxy, const struct host *host)
{
    for (size_t i = 0; i < host->state->n_ranks; i++) {
        const Muster__RankState *rank = host->state->ranks[i];
        if (!rank->drops && !rank_is_gone(rank) && rank->rank < proxy->membership.job_ranks &&
            remote_rank_generation(&proxy->segment, rank->rank) <= proxy->done)
            return true;
    }
    return false;
}

/* Names a few hosts whose states this heartbeat is to read, going on where the last call stopped.
 * If no generation has passed since the last heartbeat (stands_still), it names hosts with a
 * missing rank, so that a verdict can say where that rank was last seen. It also names hosts that
 * did not answer a status refresh. */
static void laggards_name(struct proxy *proxy, bool stands_still, char *names)
{
    const struct membership *membership = &proxy->membership;
    for (uint32_t looked = 0, named = 0; looked < membership->count && named < LAGGARDS_AT_ONCE;
         looked++) {
        struct host *host = &membership->host[proxy->heartbeat.next_laggard++ % membership->count];
        if (host->refresh == REFRESH_FROM_STORE) {
            host->refresh = REFRESH_DONE;
            proxy->refresh.beat = proxy->heartbeat.count;
        } else if (!stands_still || host->proxy_id == proxy->identity.proxy_id ||
                   !is_behind(proxy, host)) {
            continue;
        }
        names = name_append(names, host);
        named++;
    }
}

/* The names of all proxies of the membership, if the store has asked for them. Otherwise NULL. The
 * caller frees the text. */
static char *host_list_text(const struct proxy *proxy)
{
    const struct membership *membership = &proxy->membership;
    char *host_list = proxy->heartbeat.owes_host_list
                          ? calloc((size_t)membership->count + 1, PROXY_NAME_SIZE)
                          : NULL;
    char *at = host_list;
    for (uint32_t index = 0; host_list && index < membership->count; index++)
        at = name_append(at, &membership->host[index]);
    return host_list;
}

/* A number that changes when a rank opens, drops, stops or goes, at a split, or when the host's
 * clock turns out to be off, but not with other arrivals. When it changes, all other hosts read
 * this host's state. */
static uint64_t state_version(const struct proxy *proxy, const Muster__HostState *state)
{
    uint64_t version =
        host_skew_ns(state, proxy->store->config->max_clock_skew_ms * NS_PER_MS) != 0;
    version += 2 * state->split_generation;
    for (size_t i = 0; i < state->n_ranks; i++) {
        const Muster__RankState *rank = state->ranks[i];
        version = muster_wire_checksum(version, rank->rank, 2ULL * rank->state + !!rank->drops);
    }
    return version;
}

/* The ranks that have arrived beyond generation `done`, as in "0 2 ". Returns text. */
static char *arrivals_text(const Muster__HostState *state, uint64_t done,
                           char text[RANKS_TEXT_SIZE])
{
    text[0] = '\0';
    for (size_t i = 0; i < state->n_ranks; i++)
        if (state->ranks[i]->generation > done)
            text_append(text, RANKS_TEXT_SIZE, "%u ", state->ranks[i]->rank);
    return text;
}

/* Sends one heartbeat. `packed` is `state` in packed form. heartbeat.lua lists the call's arguments
 * in the same order. */
static void beat_send(struct proxy *proxy, const Muster__HostState *state, const uint8_t *packed,
                      size_t length, bool is_urgent)
{
    struct heartbeat *beat = &proxy->heartbeat;
    uint8_t verdict[PACKED_VERDICT_SIZE];
    size_t verdict_length = beat->store_has_verdict ? 0 : proxy_export_verdict(proxy, verdict);
    /* The partial result is gathered after the state and the verdict were read. So if they show
     * that a rank is gone, this heartbeat also carries any partial result that the host completed
     * before the rank went. */
    proxy_submit(proxy);

    char ranks[RANKS_TEXT_SIZE], arrivals[RANKS_TEXT_SIZE];
    char laggards[LAGGARDS_AT_ONCE * PROXY_NAME_SIZE + 1] = "";
    char finished[sizeof beat->finished + PROXY_NAME_SIZE];
    char *host_list = host_list_text(proxy);
    bool stands_still = beat->sent_done == proxy->done;
    laggards_name(proxy, stands_still, laggards);
    snprintf(finished, sizeof finished, "%s%s", beat->finished,
             host_is_finished(state, proxy->done) ? proxy->name : "");

    struct store_call call = store_call_start(proxy->store, STORE_HEARTBEAT);
    store_call_text(&call, proxy->merge_key);
    store_call_text(&call, proxy->pending_key);
    store_call_text(&call, proxy->group_key);
    proxy_step_fill(proxy, &call);
    store_call_number(&call, PROXY_KEEP_MS);
    store_call_bytes(&call, proxy->result.bytes, proxy->result.size);
    store_call_bytes(&call, packed, length);
    store_call_number(&call, beat->count);
    store_call_number(&call, beat->replied_count);
    store_call_number(&call, beat->cursor);
    store_call_number(&call, state_version(proxy, state));
    store_call_number(&call, state->n_ranks);
    store_call_number(&call, proxy->segment.shape.job_ranks);
    store_call_bytes(&call, verdict, verdict_length);
    store_call_number(&call, !verdict_is_set(&proxy->segment));
    store_call_number(&call, is_urgent);
    store_call_number(&call, proxy_period_ns(proxy) / NS_PER_MS + 1);
    store_call_number(&call, proxy_deserted_for_ms(proxy));
    store_call_text(&call, proxy->membership.id ? "" : proxy_ranks_text(proxy, ranks));
    store_call_text(&call, arrivals_text(state, proxy->done, arrivals));
    store_call_number(&call, stands_still);
    store_call_text(&call, laggards);
    store_call_text(&call, finished);
    store_call_text(&call, host_list ? host_list : "");
    beat->sent_done = proxy->done;
    beat->is_out = proxy_send_timed(proxy, &call, on_heartbeat_reply);
    free(host_list);
}

void heartbeat_send(struct proxy *proxy)
{
    struct heartbeat *beat = &proxy->heartbeat;
    uint64_t digest = proxy_digest(proxy);
    bool is_urgent = digest != beat->digest_stored;
    bool is_due = is_urgent || beat->is_requested ||
                  clock_monotonic_ns() - proxy->sent_ns >= proxy_period_ns(proxy);
    if (!is_due || beat->is_out || !proxy->group_key[0] || !store_is_ready(proxy->store))
        return;
    struct own_state state;
    own_state_fill(proxy, beat->count + 1, &state);
    uint8_t *packed = malloc(muster__host_state__get_packed_size(&state.message));
    if (!packed)
        return;
    /* A split reads this. The call to the store comes later, so relaxed is enough. */
    __atomic_store_n(&proxy->segment.proxy->beat, ++beat->count, __ATOMIC_RELAXED);
    beat->digest_sent = digest;
    beat->is_requested = false;
    beat_send(proxy, &state.message, packed, muster__host_state__pack(&state.message, packed),
              is_urgent);
    free(packed);
}
